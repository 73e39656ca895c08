"""What layouts would serve under another TPOT target or link speed, which there is no time to simulate.

The closed-form estimate gives a step's time at each load. It is scaled to the simulated TPOT of each placement's
leader, at its goodput and in two short runs at lighter loads, and held to what the search found at the plan's target.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from kvbaton.planner import space
from kvbaton.planner.cost import LinkCost
from kvbaton.planner.estimate import colocated_rate, decode_rate, prefill_rate
from kvbaton.planner.goodput import USUAL_SHARE, WARM_UP, Result, Scenario, request_count
from kvbaton.planner.layout import Layout, WorkerKind
from kvbaton.planner.report.plan import Plan, cost
from kvbaton.planner.simulator.cluster import Options, simulate
from kvbaton.planner.trials import Trials
from kvbaton.workloads.outcome import PERCENTILES, summarise

METHOD = (
    "Estimated in closed form, and scaled to the simulated leaders: at their goodput, and in two short runs each at "
    "lighter loads. It is rougher than the error band, so check a point with --layout."
)
_LIGHT_LOADS = (0.25, 0.6)  # of the goodput
_LIGHT_WORKERS = 6
_SAMPLE = 2000  # requests
_SHARES = np.linspace(0.02, 1, 50)  # of the most that a layout can take
_SLOWER_STEPS = np.geomspace(1, 1000, 100)  # times a step of one stream
_MOST_LINK_LOAD = 0.9
_LEAST_STEP_SHARE = 0.5  # of a simulated TPOT, however long the link is estimated to take
_UNLIMITED = LinkCost(1e30)


class Projected(NamedTuple):
    layout: Layout
    goodput: float

    @property
    def efficiency(self) -> float:
        """The goodput for each device, or for each unit of price."""
        return self.goodput / cost(self.layout)


class _Worker(NamedTuple):
    """The estimate for one worker that decodes, with an unlimited link."""

    capacity: float
    """In requests/s."""
    loads: np.ndarray
    """Shares of that."""
    step_seconds: np.ndarray


@dataclass(frozen=True, slots=True)
class _Scale:
    """How the simulation of a placement's leader differed from the estimate."""

    loads: Sequence[float] = (1.0,)
    slowdowns: Sequence[float] = (1.0,)
    """At each load, the simulated TPOT over the estimated step."""
    most_load: float = USUAL_SHARE
    most_prefill_load: float = USUAL_SHARE


class Projection:
    def __init__(self, plan: Plan, trials: Trials) -> None:
        self._plan, self._scenario, self._tpot = plan, plan.scenario, plan.scenario.targets.tpot
        self._worker, self._prefill_rate = cache(self._estimate_worker), cache(self._estimate_prefill)
        self._sent_tokens, self._late_tokens = self._transfers()
        # Where the link holds a leader back, its runs say little about its workers.
        telling = [each for each in plan.leaders if each.goodput and each.bottleneck.name != "link"]
        calls = [(leader.layout, share * leader.goodput) for leader in telling for share in _LIGHT_LOADS]
        runs = trials.map(_light_run, calls, lambda _: None)
        self._scales = {False: _Scale(), True: _Scale()}
        for leader in telling:
            is_split = leader.layout.is_split
            self._scales[is_split] = self._scale(leader, [run for run in runs if run.layout.is_split == is_split])
        self._is_link_bound = plan.leader(split=True) not in telling
        self._corrections = {split: dict(self._candidates(split)) for split in (False, True)}

    def by_tpot(self, split: bool, tpots: Sequence[float]) -> list[Projected | None]:
        """Returns the best layout of the placement under each TPOT target, or None where none meets it."""
        options = [
            [Projected(layout, correction * goodput) for goodput in self._goodputs(layout, tpots)]
            for layout, correction in self._corrections[split].items()
        ]
        return [_best([each[number] for each in options]) for number in range(len(tpots))]

    def by_link(self, speeds: Sequence[float]) -> list[Projected | None]:
        """Returns the best split layout at each speed, in bytes/s for each device."""

        def at(layout: Layout, speed: float) -> Projected:
            kind = layout.decode_kind
            is_freed = self._is_link_bound and speed > kind.link.bytes_per_second / kind.devices
            correction = 1.0 if is_freed else self._corrections[True][layout]
            return Projected(layout, correction * self._goodputs(layout, [self._tpot], speed)[0])

        # The best at a few of the speeds are nearly the best between them.
        winners = [_best([at(layout, speed) for layout in self._corrections[True]]) for speed in speeds[::-8]]
        layouts = dict.fromkeys(winner.layout for winner in winners if winner)
        return [_best([at(layout, speed) for layout in layouts]) for speed in speeds]

    def _goodputs(self, layout: Layout, tpots: Sequence[float], link_speed: float | None = None) -> list[float]:
        scale, worker = self._scales[layout.is_split], self._worker(layout.decode_kind, layout.is_split)
        capacity = layout.decode * worker.capacity
        most = scale.most_load * capacity
        if layout.is_split:
            prefill = scale.most_prefill_load * layout.prefill * self._prefill_rate(layout.prefill_kind)
            most = min(most, prefill, _MOST_LINK_LOAD * self._link(layout, link_speed)[0])
        rates = most * _SHARES
        steps = np.interp(rates / capacity, worker.loads, worker.step_seconds)
        slowdowns = np.interp(rates / capacity, scale.loads, scale.slowdowns)
        needed = np.maximum.accumulate(steps * slowdowns + self._link_delay(layout, rates, link_speed))
        return list(np.interp(tpots, needed, rates, left=0).tolist())

    def _link(self, layout: Layout, speed: float | None) -> tuple[float, float]:
        """Returns the most requests/s that the links carry, and the seconds that a token's KV takes."""
        pools = (layout.prefill, layout.prefill_kind), (layout.decode, layout.decode_kind)
        seconds = [
            kind.kv_bytes_per_token / (speed * kind.devices if speed else kind.link.bytes_per_second)
            for _, kind in pools
        ]
        return min(size / each for (size, _), each in zip(pools, seconds, strict=True)) / self._sent_tokens, max(
            seconds
        )

    def _link_delay(self, layout: Layout, rates: np.ndarray, speed: float | None = None) -> np.ndarray:
        """Returns what waiting for KV adds to TPOT at each rate, with the link as a simple queue."""
        if not layout.is_split:
            return np.zeros_like(rates)
        capacity, token_seconds = self._link(layout, speed)
        return np.asarray(self._late_tokens * token_seconds / (1 - np.minimum(rates / capacity, _MOST_LINK_LOAD)))

    def _transfers(self) -> tuple[float, float]:
        """Returns the tokens of KV that a mean request sends, and those that a slow one waits for per output token."""
        result, scenario = self._plan.leader(split=True) or self._plan.shown, self._scenario
        kind, new_share = result.layout.prefill_kind, 1 - (result.figures["cache_hit_rate"] or 0)
        requests = scenario.workload.requests(_SAMPLE, 1, scenario.seed)
        sent = np.maximum(1, [new_share * request.input_tokens for request in requests])
        late = sent if kind.kv_format.direct else np.minimum(sent, kind.step_tokens)  # earlier chunks overlap prefill
        steps = [request.output_tokens - 1 or math.inf for request in requests]
        return float(sent.mean()), float(np.quantile(late / steps, scenario.targets.attainment))

    def _estimate_worker(self, kind: WorkerKind, is_split: bool) -> _Worker:
        request = self._scenario.mean_request(Layout.colocated(1, kind))
        kind, rate = replace(kind, link=_UNLIMITED), decode_rate if is_split else colocated_rate
        steps = kind.cost.seconds(0, 0, 1, request.context) * _SLOWER_STEPS
        rates, firsts = np.unique([rate(kind, request, step) for step in steps.tolist()], return_index=True)
        return _Worker(float(rates[-1]), rates / rates[-1], steps[firsts])

    def _estimate_prefill(self, kind: WorkerKind) -> float:
        return prefill_rate(replace(kind, link=_UNLIMITED), self._scenario.mean_request(Layout.colocated(1, kind)))

    def _scale(self, leader: Result, runs: list["_Run"]) -> _Scale:
        layout, worker = leader.layout, self._worker(leader.layout.decode_kind, leader.layout.is_split)
        loads, slowdowns = [], []
        for run in [*runs, _Run(layout, leader.goodput, _tpot(leader.figures, self._scenario))]:
            loads.append(run.rate / run.layout.decode / worker.capacity)
            step = max(run.tpot - float(self._link_delay(run.layout, np.array(run.rate))), _LEAST_STEP_SHARE * run.tpot)
            slowdowns.append(step / float(np.interp(loads[-1], worker.loads, worker.step_seconds)))
        bottleneck = leader.bottleneck
        is_full = bottleneck.pool == "decode" and bottleneck.name not in ("interference", "decode")
        most_load = loads[-1] if is_full else max(loads[-1], USUAL_SHARE)
        prefill_load = layout.prefill and leader.goodput / layout.prefill / self._prefill_rate(layout.prefill_kind)
        return _Scale(loads, slowdowns, most_load, prefill_load)

    def _candidates(self, split: bool) -> Iterator[tuple[Layout, float]]:
        """Yields each layout, with the factor that keeps it from beating what its kinds were simulated to serve."""
        plan = self._plan
        if not (leader := plan.leader(split)):
            return
        simulated: dict[Layout, float] = {}  # for one worker in each pool, the best goodput for its cost
        results = [each for each in plan.results if each.layout.is_split == split and not each.layout.unservable]
        for result in results:
            family = result.layout.resized(int(split), 1)
            simulated[family] = max(simulated.get(family, 0), result.goodput / cost(result.layout))
        layouts = [result.layout for result in results]
        if not plan.is_named:
            most = max(cost(each.layout) for each in plan.leaders)
            budget = plan.budget or (space.Budget(price=most) if leader.layout.price else space.Budget(int(most)))
            families = dict.fromkeys([*simulated, *_other_families(plan.kinds, simulated)])
            layouts = [layout for family in families for layout in _sizes(family, budget)]
        for layout in layouts:
            known = simulated.get(layout.resized(int(split), 1), leader.goodput / cost(leader.layout)) * cost(layout)
            projected = self._goodputs(layout, [self._tpot])[0]
            yield layout, min(1.0, known / projected) if projected else 1.0


class _Run(NamedTuple):
    layout: Layout
    rate: float
    tpot: float


def _light_run(scenario: Scenario, layout: Layout, rate: float) -> _Run:
    cell, copies = layout.cell(_LIGHT_WORKERS)
    count = request_count(replace(scenario, trace_rows=None), cell, long_run=False)
    options = Options(scenario.workload.block_tokens, queue_seconds=scenario.queue_seconds, targets=scenario.targets)
    outcomes = simulate(cell, scenario.workload.requests(count, rate / copies, scenario.seed), options).outcomes
    return _Run(cell, rate / copies, _tpot(summarise(outcomes[int(count * WARM_UP) :], scenario.targets), scenario))


def _tpot(figures: dict[str, dict[str, float] | None], scenario: Scenario) -> float:
    """Returns a run's TPOT at the percentile nearest to the attainment."""
    percent = min(PERCENTILES, key=lambda each: abs(each - 100 * scenario.targets.attainment))
    return spread[f"p{percent}"] / 1000 if (spread := figures["tpot_ms"]) else 0.0


def _other_families(kinds: list[WorkerKind], simulated: dict[Layout, float]) -> list[Layout]:
    """Returns the workers that the search passed over, since larger ones may be needed for a lower TPOT."""

    def hardware(layout: Layout) -> list[object]:
        return [(kind.name, kind.parallelism) for kind in (layout.prefill_kind, layout.decode_kind)]

    if next(iter(simulated)).is_split:
        # Only a simulation shows whether a prefill worker meets the TTFT target.
        proven = [family.prefill_kind for family, goodput in simulated.items() if goodput]
        pairs = [*product(proven, kinds), *zip(kinds, kinds, strict=True)]
        families = [
            Layout(1, 1, *pair)
            for pair in pairs
            if pair[0].speedups.weight_bits in (None, pair[1].speedups.weight_bits)
        ]
    else:
        families = [Layout.colocated(1, kind) for kind in kinds]
    tried = list(map(hardware, simulated))
    return [family for family in families if not family.unservable and hardware(family) not in tried]


def _sizes(family: Layout, budget: space.Budget) -> list[Layout]:
    if family.is_split:
        ratios = space.ratios(family.prefill_kind, family.decode_kind, budget)
        return [family.resized(each.prefill, each.decode) for each in ratios]
    return [family.resized(0, workers)] if (workers := budget.workers(family.decode_kind)) else []


def _best(options: list[Projected]) -> Projected | None:
    return max((each for each in options if each.goodput), key=lambda each: each.efficiency, default=None)
