"""How long the simulator and the search take."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.options import SMOKE_HELP, SMOKE_NOTICE
from kvbaton.planner.cost import LinkCost
from kvbaton.planner.hardware.catalog import find_model
from kvbaton.planner.hardware.devices import find_device
from kvbaton.planner.hardware.workers import worker_kind
from kvbaton.planner.layout import Layout, Parallelism
from kvbaton.planner.simulator.cluster import simulate
from kvbaton.workloads.trace_files import read_trace

_PARTS = ("hour", "length", "search", "large", "agents", "mooncake")
_BUSY_RATE = 200
_AZURE_TARGETS, _MOONCAKE_TARGETS = "--ttft 2s --tpot 50ms", "--ttft 10s --tpot 100ms"
_SMALL_MODEL = "llama-3.1-8b", "h100"
_MOONCAKE_MODELS = (("llama-3.1-70b", "h200"), _SMALL_MODEL, ("minimax-m2.5", "h200"))


def speed(
    trace: Path,
    mooncake: Annotated[Path | None, typer.Option(help="The conversation trace of kvcache-ai/Mooncake.")] = None,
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
    azure, devices = ["--trace", str(trace), *_AZURE_TARGETS.split()], 1 if smoke else 16
    if "search" in parts:
        _time_plan("Azure", azure, *_SMALL_MODEL, devices)
    if "large" in parts and not smoke:
        _time_plan("Azure", azure, *_SMALL_MODEL, 1000)
    if "agents" in parts and not smoke:
        _time_plan("agents", ["--workload", "agents"], *_SMALL_MODEL, devices)
    if "mooncake" in parts and mooncake:
        for model, gpu in [_SMALL_MODEL] if smoke else _MOONCAKE_MODELS:
            _time_plan("Mooncake", ["--trace", str(mooncake), *_MOONCAKE_TARGETS.split()], model, gpu, devices)


def _time_plan(name: str, traffic: list[str], model: str, gpu: str, devices: int) -> None:
    """Runs the whole command, tier advice included, and prints its time and its verdict."""
    flags = [*traffic, "--model", model, "--gpu", gpu, "--gpus", str(devices), "--json"]
    before = os.times()
    done = subprocess.run([sys.executable, "-m", "kvbaton", "plan", *flags], check=True, stdout=subprocess.PIPE)
    after, plan = os.times(), json.loads(done.stdout)
    busy = after.children_user + after.children_system - before.children_user - before.children_system
    times = f"{after.elapsed - before.elapsed:.0f} s, and {busy:.0f} s of processor time"
    print(f"{name}, {model} on {devices:,} x {gpu}: {len(plan['layouts'])} layouts in {times}")
    print("  " + " ".join(plan["verdict"]), flush=True)
