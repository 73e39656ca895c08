"""What placement is worth on H100s with 100 Gb/s links, in simulation."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.options import SMOKE_HELP, SMOKE_NOTICE
from kvbaton.planner import devices, models
from kvbaton.planner.cost import LinkCost
from kvbaton.planner.estimate import MeanRequest, colocated_rate
from kvbaton.planner.layout import Layout, WorkerKind
from kvbaton.planner.roofline import worker_kind
from kvbaton.planner.simulator.cluster import Options, simulate
from kvbaton.workloads.outcome import attainment
from kvbaton.workloads.shapes import SHAPES
from kvbaton.workloads.trace_files import read_trace
from kvbaton.workloads.workload import Request, Targets, Workload
from kvbaton_core.settings import PlacementMode

_STEP_TOKENS = (256, 512, 1024, 2048, 8192)
_RESOLUTION = 1.02
_WARM_UP = 0.2  # the share of a run's requests that is not scored
_PHASES = ("documents", "writing", "documents")
_PHASE_SECONDS = 60
_SMOKE_PHASE_SECONDS, _SMOKE_REQUESTS = 2, 100


@dataclass(frozen=True)
class _Cluster:
    kind: WorkerKind
    workers: int

    def pools(self, prefill: int, placement: PlacementMode, moves_roles: bool = False) -> Layout:
        kind = replace(self.kind, gap_growth=2) if placement == "auto" else self.kind
        return Layout(prefill, self.workers - prefill, kind, kind, placement, moves_roles)

    def even_rate(self, workload: Workload, targets: Targets) -> float:
        demand = MeanRequest.of(workload.requests(2000, 1), workload.block_tokens, self.kind.context)
        return self.workers * colocated_rate(self.kind, demand, targets.tpot)


@dataclass(frozen=True)
class _Traffic:
    requests: Callable[[float], list[Request]]
    """Returns the requests for a mean rate."""
    options: Options
    guess: float
    """An estimate of the goodput, where searches start."""

    def meets_targets(self, layout: Layout, rate: float, round_robin: bool) -> bool:
        outcomes = simulate(layout, self.requests(rate), replace(self.options, round_robin=round_robin)).outcomes
        targets = self.options.targets
        return attainment(outcomes[int(len(outcomes) * _WARM_UP) :], targets) >= targets.attainment

    def goodput(self, layout: Layout, round_robin: bool = False, to_beat: float = 0) -> float:
        """Returns the layout's goodput, or 0 if it does not beat `to_beat`."""
        good, bad, rate, stride = 0.0, math.inf, to_beat * _RESOLUTION or self.guess, 1.08 if to_beat else 1.17
        while bad > good * _RESOLUTION * 1.001 and rate > self.guess / 10:
            good, bad = (rate, bad) if self.meets_targets(layout, rate, round_robin) else (good, rate)
            if to_beat and not good:
                break
            rate = bad / stride if not good else good * stride if bad == math.inf else math.sqrt(good * bad)
        return good

    def best(self, layouts: Sequence[Layout], start: int) -> tuple[float, Layout]:
        """Walks both ways from `start` for as long as goodput rises."""
        leader, most = layouts[start], self.goodput(layouts[start])
        for onward in (layouts[start + 1 :], layouts[:start][::-1]):
            for layout in onward:
                if not (rate := self.goodput(layout, to_beat=most)):
                    break
                leader, most = layout, rate
        return most, leader

    def best_ratio(self, cluster: _Cluster, placement: PlacementMode) -> tuple[float, Layout]:
        layouts = [cluster.pools(size, placement) for size in range(1, cluster.workers)]
        return self.best(layouts, len(layouts) // 2)


def _show(what: str, rate: float, baseline: float = 0, of: str = "") -> None:
    print(f"  {what:40} {rate:7.1f} req/s  {f'{rate / baseline:.2f}x {of}' if baseline else ''}", flush=True)


def _compare_modes(cluster: _Cluster, traffic: _Traffic) -> None:
    chunked = [Layout.colocated(cluster.workers, replace(cluster.kind, step_tokens=size)) for size in _STEP_TOKENS]
    colocated, tuned = traffic.best(chunked, len(chunked) // 2)
    _show(f"colocated, best step ({tuned.decode_kind.step_tokens})", colocated)
    traffic = replace(traffic, guess=colocated or traffic.guess)
    split, ratio = traffic.best_ratio(cluster, "split")
    _show(f"split, best ratio ({ratio.prefill}P + {ratio.decode}D)", split, colocated, "colocated")
    untuned = cluster.pools(cluster.workers // 2, "auto", moves_roles=True)
    _show("auto, moving roles", traffic.goodput(untuned), colocated, "colocated")
    if traffic.options.block_tokens:
        for name, layout, aware in (("colocated", tuned, colocated), ("split", ratio, split)):
            _show(f"{name}, round-robin", traffic.goodput(layout, round_robin=True), aware, "prefix-aware")


def _compare_ratios(cluster: _Cluster, targets: Targets, phase_seconds: float) -> None:
    """Each phase's rate is the same share of what the cluster could take of that kind of request."""
    full = [cluster.even_rate(SHAPES[name], targets) for name in _PHASES]
    mean = sum(full) / len(full)

    def requests(mean_rate: float) -> list[Request]:
        rates = [each * mean_rate / mean for each in full]
        return [
            request._replace(at=request.at + phase * phase_seconds)
            for phase, (name, rate) in enumerate(zip(_PHASES, rates, strict=True))
            for request in SHAPES[name].requests(round(rate * phase_seconds), rate, seed=phase)
        ]

    traffic = _Traffic(requests, Options(targets=targets), mean / 2)
    fixed, ratio = traffic.best_ratio(cluster, "split")
    _show(f"split, best fixed ratio ({ratio.prefill}P + {ratio.decode}D)", fixed)
    traffic, half = replace(traffic, guess=1.3 * fixed), cluster.workers // 2
    _show("split, moving roles", traffic.goodput(cluster.pools(half, "split", moves_roles=True)), fixed, "that")
    _show("auto, at that fixed ratio", traffic.goodput(cluster.pools(ratio.prefill, "auto")), fixed, "that")
    _show("auto, moving roles", traffic.goodput(cluster.pools(half, "auto", moves_roles=True)), fixed, "that")


def main(
    trace: Annotated[
        Path | None, typer.Option(help="Without one, traffic shifts between documents and writing.")
    ] = None,
    requests: Annotated[int, typer.Option(help="Of the trace, in each run.")] = 12_000,
    model: str = "llama-3.1-70b",
    gpus: int = 32,
    ttft: float = 2,
    tpot: float = 0.05,
    smoke: Annotated[bool, typer.Option("--smoke", help=SMOKE_HELP)] = False,
) -> None:
    phase_seconds = _PHASE_SECONDS
    if smoke:
        print(SMOKE_NOTICE)
        phase_seconds, requests = _SMOKE_PHASE_SECONDS, min(requests, _SMOKE_REQUESTS)
    link, targets = LinkCost(12.5e9, 1e-3), Targets(ttft, tpot)
    kinds = (worker_kind(models.PRESETS[model], devices.PRESETS["h100"], ranks, link) for ranks in (1, 4, 8))
    kind = next(filter(None, kinds))
    cluster = _Cluster(kind, gpus // kind.devices)
    name = trace.name if trace else ", ".join(_PHASES)
    print(f"Simulated: {name}; {model} on {gpus} H100s as {cluster.workers} workers; targets {ttft:g} s and {tpot:g} s")
    if trace:
        rows = read_trace(trace)
        options, guess = Options(rows.block_tokens, targets=targets), 0.75 * cluster.even_rate(rows, targets)
        _compare_modes(cluster, _Traffic(partial(rows.requests, requests), options, guess))
    else:
        _compare_ratios(cluster, targets, phase_seconds)


if __name__ == "__main__":
    typer.run(main)
