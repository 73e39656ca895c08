"""What scaling saves over days of traffic, beside a fixed cluster that is sized for their peak."""

import math
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benchmarks.options import SMOKE_HELP, SMOKE_NOTICE
from kvbaton.planner.autoscaling import Bounds, Replay, replay, smallest_for, with_workers
from kvbaton.planner.cost import LinkCost
from kvbaton.planner.goodput import USUAL_SHARE, Scenario
from kvbaton.planner.hardware.catalog import find_model
from kvbaton.planner.hardware.devices import find_device
from kvbaton.planner.hardware.workers import worker_kind
from kvbaton.planner.layout import Layout, Parallelism
from kvbaton.planner.notation import describe
from kvbaton.planner.space import paced
from kvbaton.workloads.trace import Trace
from kvbaton.workloads.trace_files import read_trace
from kvbaton.workloads.workload import Request, Targets
from kvbaton_core.settings import MOST_WORKERS

_FOLD = 5
_SHARPNESS = 11.2  # the power that makes the mean a fifth of the peak, with a trough of a fifth of the mean
_SMOKE_HOURS, _SMOKE_PEAK, _SMOKE_START = 0.25, 12, 3


def scaling(
    trace: Path,
    model: str = "llama-3.1-70b",
    gpu: str = "h100",
    tensor_parallel: int = 4,
    ttft: Annotated[float, typer.Option(help="Seconds.")] = 2,
    tpot: Annotated[float, typer.Option(help="Seconds.")] = 0.05,
    peak: Annotated[float, typer.Option(min=0.01, help="Requests/s.")] = 50,
    over_mean: Annotated[bool, typer.Option(help="Make the peak five times the mean, and not the trough.")] = False,
    day_hours: Annotated[float, typer.Option(min=0.01, help="Starts and the policy are not sped up to match.")] = 24,
    days: Annotated[int, typer.Option(min=1)] = 1,
    start_seconds: Annotated[float, typer.Option(min=0, help="Of a worker, its host included.")] = 180,
    smoke: Annotated[bool, typer.Option("--smoke", help=SMOKE_HELP)] = False,
) -> None:
    """Shapes a trace, such as AzureLLMInferenceTrace_conv.csv, into days with a fivefold peak, and scales on it."""
    if smoke:
        print(SMOKE_NOTICE, flush=True)
        day_hours, peak, start_seconds = _SMOKE_HOURS, _SMOKE_PEAK, _SMOKE_START
    recorded = read_trace(trace)
    scenario = Scenario(recorded, Targets(ttft, tpot), trace_rows=len(recorded))
    kind = worker_kind(find_model(model), find_device(gpu), Parallelism(tensor_parallel), LinkCost(12.5e9, 1e-3))
    if not kind:
        raise typer.BadParameter(f"{model} does not fit on {tensor_parallel} x {gpu}")
    rates = peak * np.tile(day_shape(round(3600 * day_hours), over_mean), days)
    requests = shaped(recorded, rates)
    print(f"{len(requests):,} requests in {days} x {day_hours:g} hours, at {rates.min():.1f} to {peak:g} req/s")

    # The trace repeats, so one pass of it at the highest rate stands for the peak's requests.
    at_peak, found = recorded.requests(len(recorded), peak), list[tuple[Layout, float]]()
    for family in (paced(Layout.colocated(1, kind)), paced(Layout(3, 1, kind, kind)), Layout(3, 1, kind, kind)):
        workers = math.ceil(family.workers * peak / (USUAL_SHARE * scenario.estimate(family)))
        if smallest := smallest_for(scenario, at_peak, with_workers(family, found[0][0].workers if found else workers)):
            print(f"  {describe(smallest[0])} meets the targets for {smallest[1]:.1%} at the peak", flush=True)
            found.append(smallest)
    if not found:
        raise typer.BadParameter("no cluster meets these targets")
    layout, met = min(found, key=lambda each: (each[0].workers, -each[1]))
    fixed = Replay.fixed(layout, requests[-1].at, met)
    print(f"fixed, {describe(layout)}: {fixed.device_hours:,.1f} device-hours, {fixed.host_hours:,.1f} host-hours")

    start = with_workers(layout, math.ceil(layout.workers * rates[0] / peak))
    scaled = replay(scenario, requests, start, Bounds(1, MOST_WORKERS, start_seconds))
    sizes = [each.workers for each, _ in scaled.spans]
    print(
        f"scaled, {min(sizes)} to {max(sizes)} workers in {len(scaled.decisions)} changes: "
        f"{scaled.device_hours:,.1f} device-hours, {scaled.host_hours:,.1f} host-hours"
    )
    short = sum(each < scenario.targets.attainment for each in scaled.hourly)
    print(
        f"{min(scaled.hourly):.1%} meet the targets in the worst hour, and under "
        f"{scenario.targets.attainment:.0%} in {short} of {len(scaled.hourly)} hours"
    )
    devices, hosts = 1 - scaled.device_hours / fixed.device_hours, 1 - scaled.host_hours / fixed.host_hours
    saving = f"{devices:.1%} fewer device-hours and {hosts:.1%} fewer host-hours"
    print(f"{scaled.attainment:.1%} of requests meet the targets, with {saving}")


def day_shape(seconds: int, over_mean: bool) -> np.ndarray:
    """Returns each second's rate as a share of the peak: a cosine from one trough to the next, or a power of it."""
    wave = (1 - np.cos(2 * np.pi * (np.arange(seconds) + 0.5) / seconds)) / 2
    if over_mean:
        floor = 1 / _FOLD**2
        return np.asarray(floor + (1 - floor) * wave**_SHARPNESS)
    return np.asarray(1 / _FOLD + (1 - 1 / _FOLD) * wave)


def shaped(trace: Trace, rates: np.ndarray) -> list[Request]:
    """Repeats the trace, sped up or slowed down to each second's rate with its bursts, as `plan` replays one."""
    due = np.append(0, rates.cumsum())
    requests = trace.requests(int(due[-1]), 1)
    times = np.interp([request.at for request in requests], due, np.arange(len(due)))
    return [request._replace(at=at) for request, at in zip(requests, times.tolist(), strict=True)]
