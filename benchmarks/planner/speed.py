"""How long the simulator and the search take."""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.options import SMOKE_HELP, SMOKE_NOTICE
from kvbaton.planner.cost import LinkCost
from kvbaton.planner.hardware.catalog import find_model
from kvbaton.planner.hardware.devices import find_device
from kvbaton.planner.hardware.workers import worker_kind
from kvbaton.planner.layout import Layout, Parallelism
from kvbaton.planner.simulator.cluster import simulate
from kvbaton.workloads.trace_files import read_trace

_PARTS = ("hour", "length", "search", "large")
_BUSY_RATE = 200
_SEARCHES, _SMOKE_SEARCHES = {"search": 16, "large": 1000}, {"search": 1}  # devices


def speed(
    trace: Path,
    part: Annotated[list[str] | None, typer.Option(help=", ".join(_PARTS))] = None,
    smoke: Annotated[bool, typer.Option("--smoke", help=SMOKE_HELP)] = False,
) -> None:
    """Times the planner on AzureLLMInferenceTrace_conv.csv from Azure/AzurePublicDataset, for Llama 3.1 8B on H100s."""
    if smoke:
        print(SMOKE_NOTICE, flush=True)
    parts, workload = part or _PARTS, read_trace(trace)
    kind = worker_kind(find_model("llama-3.1-8b"), find_device("h100"), Parallelism(), LinkCost(12.5e9, 1e-3))
    assert kind and workload.rate
    split = Layout(9, 7, kind, kind)

    def timed(layout: Layout, laps: int, rate: float) -> float:
        requests, began = workload.requests(laps * len(workload.rows), rate), time.perf_counter()
        simulate(layout, requests)
        return time.perf_counter() - began

    if "hour" in parts:
        for name, layout in (("9P + 7D", split), ("16 colocated", Layout.colocated(16, kind))):
            for rate in (workload.rate, _BUSY_RATE):
                print(f"{len(workload.rows):,} requests at {rate:.1f} req/s on {name}: {timed(layout, 1, rate):.1f} s")
    if "length" in parts:
        once, tenfold = timed(split, 1, workload.rate), timed(split, 10, workload.rate)
        print(f"ten times as many: {tenfold:.1f} s, which is {tenfold / once:.1f} times as long")
    for name, count in (_SMOKE_SEARCHES if smoke else _SEARCHES).items():
        if name in parts:
            began = time.perf_counter()
            plan = _plan(trace, count)
            print(f"{count:,} devices: {len(plan['layouts'])} layouts in {time.perf_counter() - began:.0f} s")
            print("  " + " ".join(plan["verdict"]))


def _plan(trace: Path, count: int) -> dict[str, Any]:
    flags = f"--model llama-3.1-8b --gpu h100 --gpus {count} --ttft 2s --tpot 50ms --json".split()
    command = [sys.executable, "-m", "kvbaton", "plan", "--trace", str(trace), *flags]
    return dict(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))
