"""What placement is worth on CPU cores, and on H100s with 100 Gb/s links, in simulation."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from benchmarks.options import SMOKE_HELP, SMOKE_NOTICE
from kvbaton.planner.cost import Curve, LinkCost, StepCost
from kvbaton.planner.estimate import MeanRequest, colocated_rate, decode_rate, prefill_rate
from kvbaton.planner.hardware.catalog import find_model
from kvbaton.planner.hardware.devices import find_device
from kvbaton.planner.hardware.workers import worker_kind
from kvbaton.planner.layout import Layout, Parallelism, WorkerKind
from kvbaton.planner.profile import Profile
from kvbaton.planner.simulator.cluster import Options, simulate
from kvbaton.workloads.outcome import attainment
from kvbaton.workloads.shapes import SHAPES, USUAL_TARGETS, Lengths, Synthetic
from kvbaton.workloads.trace_files import read_trace
from kvbaton.workloads.workload import Request, Targets, Workload
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.settings import PlacementMode

TARGET = 0.97
_LINK = LinkCost(12.5e9, 1e-3)
_STEP_TOKENS, _CPU_STEP_TOKENS = (256, 512, 1024, 2048, 8192), (16, 32, 64, 128, 256)
_RESOLUTION = 1.02
_WARM_UP = 0.2  # the share of a run's requests that is not scored
_PHASES = ("documents", "writing", "documents")
_PHASE_SECONDS = 60
_SMOKE_PHASE_SECONDS, _SMOKE_REQUESTS = 2, 100

# Round figures for SmolLM2-135M in bfloat16 on one Zen 5 core.
_ROUND_CPU = WorkerKind(
    device="cpu",
    cost=StepCost(
        prompts=Curve((1, 8, 16, 32, 64, 256), (0.015, 0.017, 0.022, 0.034, 0.058, 0.208)),
        per_pair=3.3e-7,
        streams=Curve((1, 4, 8, 16, 32), (0.0153, 0.0165, 0.019, 0.026, 0.044)),
        per_context_token=1.4e-6,
    ),
    link=LinkCost(4e8, 0.002),
    kv_format=KvFormat("", "", "builtin", "bfloat16", 16, 368_640, ""),
    kv_tokens=32_768,
    max_context=8192,
    step_tokens=256,
    crowding=(0.15, 0.2),
)
_PROFILES = Path(__file__).with_name("profiles")
_CPUS = {
    "cpu": _ROUND_CPU,
    "cpu, uncrowded": replace(_ROUND_CPU, link=LinkCost(3e9, 0.001), crowding=(0, 0)),
    "cpu, measured": Profile.load(_PROFILES / "steady.json").worker_kind(),
    # Drift in the host's speed left dips at 32 and 128 tokens in this one's prefill curve, and its link is slow.
    "cpu, drifting": Profile.load(_PROFILES / "drifting.json").worker_kind(),
}


@dataclass(frozen=True)
class Prefixed:
    """Requests that each start with one of several long prefixes, drawn at random."""

    prefixes: int
    prefix_tokens: int
    input: Lengths
    output: Lengths
    block_tokens: float | None = 512

    @property
    def name(self) -> str:
        return f"{self.prefixes} x {self.prefix_tokens} shared + {self.input.mean:g} / {self.output.mean:g}"

    def requests(self, count: int, rate: float, seed: int = 0) -> list[Request]:
        blocks, source = int(self.prefix_tokens // (self.block_tokens or 1)), random.Random(seed)
        names = [tuple(range(prefix * blocks, (prefix + 1) * blocks)) for prefix in range(self.prefixes)]
        return [
            each._replace(input_tokens=self.prefix_tokens + each.input_tokens, blocks=source.choice(names))
            for each in Synthetic("", self.input, self.output).requests(count, rate, seed)
        ]


def _about(mean: int) -> Lengths:
    return Lengths(mean, "lognormal", 0.6)


class _Case(NamedTuple):
    model: str
    workers: int
    workload: Workload
    targets: Targets
    requests: int


_8B, _70B = "llama-3.1-8b", "llama-3.1-70b"
_CASES = (
    *(
        _Case(cpu, 2, SHAPES[name], USUAL_TARGETS[name], 1000)
        for cpu in _CPUS
        for name in ("chat", "documents", "writing", "turns")
    ),
    _Case("cpu", 2, Prefixed(1, 4096, Lengths(32), Lengths(32)), Targets(2, 0.1), 1000),
    _Case("cpu", 4, Prefixed(4, 2048, Lengths(64), Lengths(64)), Targets(3, 0.1), 1000),
    _Case(_8B, 3, Synthetic("1000 / 200", _about(1000), _about(200)), Targets(0.5, 0.02), 2000),
    _Case(_8B, 4, Prefixed(1, 8192, Lengths(1000), Lengths(256)), Targets(2, 0.05), 1500),
    _Case(_8B, 4, Prefixed(200, 4096, _about(200), _about(100)), Targets(1, 0.03), 2000),
    _Case(_8B, 8, Prefixed(16, 32_768, _about(500), _about(200)), Targets(5, 0.05), 1200),
    _Case(_8B, 16, Prefixed(8, 8192, Lengths(100), Lengths(30)), Targets(0.5, 0.05), 3000),
    _Case(_70B, 2, Prefixed(8, 2048, _about(200), _about(200)), Targets(2, 0.05), 2000),
    _Case(_70B, 4, Synthetic("4000 / 150", _about(4000), _about(150)), Targets(2, 0.05), 1000),
    _Case(_70B, 4, Prefixed(1, 8192, Lengths(1000), Lengths(256)), Targets(2, 0.05), 1200),
    _Case(_70B, 4, Synthetic("8192 shared + 6 turns", _about(1500), _about(200), 8192, 6), Targets(3, 0.05), 1200),
)
_SMOKE_CASES = [each for each in _CASES if each.model == "cpu"][3:5]


def kind_of(model: str) -> WorkerKind:
    """Returns a CPU worker, or the model on the fewest H100s that hold it."""
    if model in _CPUS:
        return _CPUS[model]
    kinds = (worker_kind(find_model(model), find_device("h100"), Parallelism(ranks), _LINK) for ranks in (1, 4, 8))
    return next(filter(None, kinds))


@dataclass(frozen=True)
class _Cluster:
    kind: WorkerKind
    workers: int

    def pools(self, prefill: int, placement: PlacementMode, moves_roles: bool = False) -> Layout:
        kind = replace(self.kind, gap_growth=2) if placement == "auto" else self.kind
        return Layout(prefill, self.workers - prefill, kind, kind, placement, moves_roles)

    def chunked(self) -> list[Layout]:
        sizes = _CPU_STEP_TOKENS if self.kind.device == "cpu" else _STEP_TOKENS
        return [Layout.colocated(self.workers, replace(self.kind, step_tokens=size)) for size in sizes]

    def paced(self) -> Layout:
        """Returns colocated serving as it is by default, with chunks that follow the step's time."""
        return Layout.colocated(self.workers, replace(self.kind, gap_growth=2))

    def even_ratio(self, workload: Workload, targets: Targets) -> int:
        """Returns the size of the prefill pool that would serve most if requests came evenly."""
        demand = MeanRequest.of(workload.requests(2000, 1), workload.block_tokens, self.kind.context)
        prefill, decode = prefill_rate(self.kind, demand), decode_rate(self.kind, demand, targets.tpot)
        return max(range(1, self.workers), key=lambda size: min(size * prefill, (self.workers - size) * decode))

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

    def best_colocated(self, cluster: _Cluster) -> tuple[float, Layout]:
        most, leader = self.best(chunked := cluster.chunked(), len(chunked) // 2)
        paced = replace(self, guess=most or self.guess).goodput(cluster.paced())
        return (paced, cluster.paced()) if paced > most else (most, leader)

    def best_ratio(self, cluster: _Cluster, placement: PlacementMode, near: int = 0) -> tuple[float, Layout]:
        layouts = [cluster.pools(size, placement) for size in range(1, cluster.workers)]
        return self.best(layouts, near - 1 if near else len(layouts) // 2)


def _show(what: str, rate: float, baseline: float = 0, of: str = "") -> None:
    print(f"  {what:40} {rate:7.1f} req/s  {f'{rate / baseline:.2f}x {of}' if baseline else ''}", flush=True)


def _compare_modes(cluster: _Cluster, traffic: _Traffic) -> None:
    colocated, tuned = traffic.best_colocated(cluster)
    kind = tuned.decode_kind
    _show(f"colocated, best step ({'paced' if kind.gap_growth else kind.step_tokens})", colocated)
    traffic = replace(traffic, guess=colocated or traffic.guess)
    split, ratio = traffic.best_ratio(cluster, "split")
    _show(f"split, best ratio ({ratio.prefill}P + {ratio.decode}D)", split, colocated, "colocated")
    untuned = cluster.pools(cluster.workers // 2, "auto", moves_roles=True)
    _show("auto, moving roles", traffic.goodput(untuned), colocated, "colocated")
    if traffic.options.block_tokens:
        for name, layout, aware in (("colocated", tuned, colocated), ("split", ratio, split)):
            _show(f"{name}, round-robin", traffic.goodput(layout, round_robin=True), aware, "prefix-aware")


def _compare_cases(cases: Sequence[_Case]) -> None:
    """Prints each case's goodputs. Only `auto` is not tuned: it starts with even pools, and paces its own steps."""
    print("Simulated goodput in requests/s, with the best step for colocated and the best ratio for split")
    print(f"  {'model':14} workers  {'prompt / answer':32} colocated    split     auto  over the better")
    ratios = []
    for model, workers, workload, targets, count in cases:
        cluster, options = _Cluster(kind_of(model), workers), Options(workload.block_tokens, targets=targets)
        traffic = _Traffic(partial(workload.requests, count), options, 0.8 * cluster.even_rate(workload, targets))
        colocated, _ = traffic.best_colocated(cluster)
        traffic = replace(traffic, guess=colocated or traffic.guess)
        split, _ = traffic.best_ratio(cluster, "split", near=cluster.even_ratio(workload, targets))
        auto = traffic.goodput(cluster.pools(workers // 2, "auto", moves_roles=True))
        ratios.append(auto / better if (better := max(colocated, split)) else math.inf if auto else 0)
        rates = f"{colocated:9.2f} {split:8.2f} {auto:8.2f}"
        print(f"  {model:14} {workers:7}  {workload.name:32} {rates}  {ratios[-1]:.2f}x", flush=True)
    print(f"The least is {min(ratios):.2f}x; target {TARGET}x {'met' if min(ratios) >= TARGET else 'missed'}")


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
    cases: Annotated[
        bool, typer.Option(help="Without a trace, also compare the modes on a fixed set of cases.")
    ] = True,
    smoke: Annotated[bool, typer.Option("--smoke", help=SMOKE_HELP)] = False,
) -> None:
    phase_seconds = _PHASE_SECONDS
    if smoke:
        print(SMOKE_NOTICE)
        phase_seconds, requests = _SMOKE_PHASE_SECONDS, min(requests, _SMOKE_REQUESTS)
    kind, targets = kind_of(model), Targets(ttft, tpot)
    cluster = _Cluster(kind, gpus // kind.devices)
    name = trace.name if trace else ", ".join(_PHASES)
    print(f"Simulated: {name}; {model} on {gpus} H100s as {cluster.workers} workers; targets {ttft:g} s and {tpot:g} s")
    if trace:
        rows = read_trace(trace)
        options, guess = Options(rows.block_tokens, targets=targets), 0.75 * cluster.even_rate(rows, targets)
        _compare_modes(cluster, _Traffic(partial(rows.requests, requests), options, guess))
    else:
        _compare_ratios(cluster, targets, phase_seconds)
        if cases:
            _compare_cases([each._replace(requests=requests) for each in _SMOKE_CASES] if smoke else _CASES)


if __name__ == "__main__":
    typer.run(main)
