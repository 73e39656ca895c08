"""Replays LLMServingSim's recordings of vLLM from device figures. Nothing was fitted to them."""

import json
from dataclasses import replace
from pathlib import Path
from statistics import mean

from benchmarks.planner.errors import error_line
from kvbaton.planner.cost import LinkCost
from kvbaton.planner.hardware.catalog import find_model
from kvbaton.planner.hardware.devices import find_device
from kvbaton.planner.hardware.workers import worker_kind
from kvbaton.planner.layout import Layout, Parallelism
from kvbaton.planner.simulator.cluster import Options, simulate
from kvbaton.workloads.outcome import PERCENTILES
from kvbaton.workloads.workload import Request
from kvbaton_core.percentile import percentile


def vllm_run(folder: Path, gpu: str) -> None:
    """Replays a folder of meta.json and requests.jsonl from casys-kaist/LLMServingSim, on a GPU as `plan` names it."""
    meta = json.loads((folder / "meta.json").read_text())
    rows = sorted(
        map(json.loads, (folder / "requests.jsonl").read_text().splitlines()), key=lambda row: row["queued_ts"]
    )
    kind = worker_kind(find_model("llama-3.1-8b"), find_device(gpu), Parallelism(), LinkCost(1))
    assert kind is not None
    kind = replace(
        kind,
        step_tokens=meta["engine_kwargs"]["max_num_batched_tokens"],
        max_running=meta["engine_kwargs"]["max_num_seqs"],
        kv_tokens=meta.get("kv_cache", {}).get("num_kv_tokens", kind.kv_tokens),
    )
    requests = [Request(row["queued_ts"] - rows[0]["queued_ts"], row["input_toks"], row["output_toks"]) for row in rows]
    # With a block size, a preempted request can find its own pages in the cache again, as it does in vLLM.
    options = Options(block_tokens=16, queue_seconds=None, exact_pages=True)
    outcomes = simulate(Layout.colocated(1, kind), requests, options).outcomes
    ttfts = [row["first_token_ts"] - row["queued_ts"] for row in rows]
    tpots = [(row["last_token_ts"] - row["first_token_ts"]) / (row["output_toks"] - 1) for row in rows]
    _compare("TPOT", tpots, [outcome.tpot for outcome in outcomes], 0.1)
    _compare("TTFT", ttfts, [outcome.ttft for outcome in outcomes], 0.2)


def _compare(name: str, measured: list[float], simulated: list[float], target: float) -> None:
    figures = {"mean": (mean(measured), mean(simulated))}
    figures |= {f"p{each}": (percentile(measured, each), percentile(simulated, each)) for each in PERCENTILES}
    for label, (real, ours) in figures.items():
        print(
            f"{name}, {label}: measured {real * 1000:,.1f} ms, simulated {ours * 1000:,.1f} ms, {ours / real - 1:+.1%}"
        )
    errors = [ours / real - 1 for real, ours in zip(measured, simulated, strict=True)]
    print(error_line(f"{name}, request by request", errors, target))
