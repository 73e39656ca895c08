"""Compares a live cluster's medians with the simulator's, for the same arrivals.

A shared machine's speed drifts, so short runs take turns with rounds of the profile. Each run is predicted from the
rounds before and after it, and nothing is fitted to the runs themselves.
"""

import json
import random
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import typer

from benchmarks.cluster.neighbours import Neighbours, noise_remarks
from benchmarks.cluster.servers import kvbaton_serve
from benchmarks.engine.workload import MODEL
from benchmarks.options import SMOKE_HELP, SMOKE_NOTICE, choose_output, fetch_model
from kvbaton.bench.cluster import Cluster, as_running
from kvbaton.bench.load_generator import LoadSpec, run_load
from kvbaton.bench.profiler import Profiler, Scope
from kvbaton.cli.flags import read_seconds
from kvbaton.cli.progress import run_until_stopped
from kvbaton.connection import Connection
from kvbaton.planner.layout import Layout
from kvbaton.planner.simulator.cluster import Options, simulate
from kvbaton.workloads.shapes import Lengths, Synthetic
from kvbaton.workloads.workload import Targets
from kvbaton_core.percentile import percentile
from kvbaton_core.settings import PlacementMode

TARGET = 0.1
_LOADS = (0.35, 0.7)  # of what the prefill worker can prefill
_PLACEMENTS: tuple[PlacementMode, ...] = ("split", "colocated")
_LEAST_REQUESTS = 4
_PROFILED_STREAMS = 8
_DRAWS = 1000


def live(
    rate: Annotated[list[float] | None, typer.Option(help="Requests a second. Default: 35% and 70% of P's.")] = None,
    address: Annotated[str | None, typer.Option(help="Of a cluster. Default: start one.")] = None,
    duration: Annotated[str, typer.Option(help="Of each run, before idle spells are skipped.")] = "14s",
    rounds: int = 7,
    prompt: int = 256,
    answer: int = 64,
    seed: int = 0,
    model: Annotated[str, typer.Option(help="A hub name or a folder, for the cluster that it starts.")] = MODEL,
    out: Annotated[Path | None, typer.Option(help="In place of benchmarks/results/planner.")] = None,
    smoke: Annotated[bool, typer.Option("--smoke", help=SMOKE_HELP)] = False,
) -> None:
    """Compares the simulator with `kvbaton serve`, with one worker in each pool, split and colocated."""
    streams = _PROFILED_STREAMS
    if smoke:
        print(SMOKE_NOTICE, flush=True)
        duration, rounds, streams = "100ms", 1, 1
    folder = choose_output(out, "planner", smoke, model)
    folder.mkdir(parents=True, exist_ok=True)
    shape, run_seconds = Synthetic("live", Lengths(prompt), Lengths(answer)), read_seconds(duration, "--duration")
    runs: list[dict[str, Any]] = []

    async def measure() -> None:
        async with AsyncExitStack() as stack:
            if address:
                cluster = await stack.enter_async_context(Cluster(Connection.to(address, None, None)))
            else:
                cluster = await stack.enter_async_context(kvbaton_serve(fetch_model(model), folder / "kvbaton.log"))
            async for run in _take_turns(cluster, shape, rate, run_seconds, range(seed, seed + rounds), streams):
                runs.append(run)

    try:
        run_until_stopped(measure())
    finally:
        document = {"format_version": 1, "smoke": smoke, "prompt": prompt, "answer": answer, "runs": runs}
        (folder / "live.json").write_text(json.dumps(document))
        _print(runs)


async def _take_turns(
    cluster: Cluster, shape: Synthetic, rates: list[float] | None, duration: float, seeds: range, streams: int
) -> AsyncIterator[dict[str, Any]]:
    await cluster.describe()
    status = await cluster.status()
    targets = Targets(status["targets"]["ttft_seconds"], status["targets"]["tpot_seconds"])
    most_prompt = 2 * max(round(shape.input.mean), status["workers"][0]["step_tokens"])
    scope = Scope(most_prompt=most_prompt, most_streams=streams)
    profiler = Profiler(cluster, status, scope, lambda _: None)
    before = await profiler.take_round()
    prefill_seconds = profiler.profile([before]).worker_kind().cost.seconds(shape.input.mean)
    cells = list(product(rates or [float(f"{share / prefill_seconds:.2g}") for share in _LOADS], _PLACEMENTS))
    for seed in seeds:
        measured, neighbours = [], Neighbours()
        for rate, placement in cells[:: -1 if seed % 2 else 1]:
            requests = shape.requests(max(_LEAST_REQUESTS, round(rate * duration)), rate, seed)
            async with cluster.pinned(placement):
                load = await run_load(cluster, LoadSpec(requests, None, targets, skips_idle=True), lambda _: None)
            if errors := [outcome.error for outcome in load.outcomes if outcome.error]:
                raise SystemExit(f"a request failed: {errors[0]}")
            measured.append((rate, placement, requests, load))
        after = await profiler.take_round()
        profile, before = profiler.profile([before, after]), after
        kind = as_running(profile.worker_kind(), status)
        for rate, placement, requests, load in measured:
            layout = replace(Layout(1, 1, kind, kind), placement=placement)
            sides = {
                "measured": load.outcomes,
                "simulated": simulate(layout, requests, Options(targets=targets)).outcomes,
            }
            times = {side: [(each.ttft, each.tpot) for each in outcomes] for side, outcomes in sides.items()}
            about = {"placement": placement, "rate": rate, "seed": seed, "generator": load.generator}
            yield about | times | {"profile": profile.model_dump(mode="json")}
        print(f"round {seed - seeds.start + 1} of {len(seeds)}", *noise_remarks(neighbours.cores), sep="; ", flush=True)


def _print(runs: list[dict[str, Any]]) -> None:
    cells = defaultdict(list)
    for run in runs:
        cells[run["placement"], run["rate"]].append(run)
    for (placement, rate), own in sorted(cells.items()):
        parts = [f"{placement:<9} {rate:g} req/s, {sum(len(run['measured']) for run in own)} requests"]
        for index, name in enumerate(("TTFT", "TPOT")):
            real, ours = _medians(own, index)
            low, high = _error_interval(own, index)
            verdict = "met" if abs(ours / real - 1) <= TARGET else "missed"
            error = f"{ours / real - 1:+.1%}, {verdict}; {low:+.0%} to {high:+.0%}"
            parts.append(f"{name} {real:,.1f} ms, simulated {ours:,.1f} ({error})")
        late = any(run["generator"]["saturated"] for run in own)
        print("; ".join(parts) + "; the load generator was saturated" * late)


def _medians(runs: list[dict[str, Any]], index: int) -> list[float]:
    """Returns the measured and the simulated median of one latency, in milliseconds."""
    return [1000 * median(times[index] for run in runs for times in run[side]) for side in ("measured", "simulated")]


def _error_interval(runs: list[dict[str, Any]], index: int) -> tuple[float, float]:
    """Returns the error's 90% bootstrap interval. Whole rounds are drawn, since their requests meet the same drift."""
    rng = random.Random(0)
    draws = (_medians(rng.choices(runs, k=len(runs)), index) for _ in range(_DRAWS))
    errors = [ours / real - 1 for real, ours in draws]
    return percentile(errors, 5), percentile(errors, 95)
