"""The closed-form estimate of a step at each load, scaled to what simulations of one layout gave."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from kvbaton.planner.cost import LinkCost
from kvbaton.planner.estimate import MeanRequest, colocated_rate, decode_rate, prefill_rate
from kvbaton.planner.goodput import USUAL_SHARE, WARM_UP, Result, Scenario, request_count
from kvbaton.planner.layout import Layout, WorkerKind
from kvbaton.workloads.outcome import PERCENTILES, summarise

_LIGHT_WORKERS = 6
_LIGHT_RUN = (400, 2000)  # requests
_LIGHT_LIFETIMES = 6  # of a request at the TPOT target, so that batches fill
_SAMPLE = 2000  # requests
_SHARES = np.linspace(0.02, 1, 50)  # of the most that a layout can take
_SLOWER_STEPS = np.geomspace(1, 1000, 100)  # times a step of one stream
_USUAL_LINK_LOAD = 0.75  # beyond it, bursts queue for the link
_MOST_LINK_LOAD = 0.9  # in the formula for a queue, which has no end at 1
_LEAST_STEP_SHARE = 0.5  # of a simulated TPOT, however long the link is estimated to take
_UNLIMITED = LinkCost(1e30)


class Sample(NamedTuple):
    """One simulated run."""

    layout: Layout
    rate: float
    tpot: float


class _Worker(NamedTuple):
    """The estimate for one worker that decodes, with an unlimited link."""

    capacity: float
    """In requests/s."""
    loads: np.ndarray
    """Shares of that."""
    step_seconds: np.ndarray


def light_run(scenario: Scenario, layout: Layout, rate: float) -> Sample:
    """Simulates a few of the layout's workers, briefly, at a rate well within its goodput."""
    cell, copies = layout.cell(_LIGHT_WORKERS)
    most_open = rate / copies * scenario.mean_request(cell).steps * scenario.targets.tpot
    least, most = _LIGHT_RUN
    count = min(max(least, round(_LIGHT_LIFETIMES * most_open)), most, request_count(scenario, cell, long_run=False))
    outcomes = scenario.run(cell, count, rate / copies).outcomes
    return Sample(cell, rate / copies, _tpot(summarise(outcomes[int(count * WARM_UP) :], scenario.targets), scenario))


class ScaledEstimate:
    """Estimates goodput for layouts of the leader's placement. With no `light_runs`, it is not scaled."""

    def __init__(self, scenario: Scenario, leader: Result, light_runs: list[Sample]) -> None:
        self._scenario, self._is_split = scenario, leader.layout.is_split
        self._worker, self._prefill_rate = cache(self._estimate_worker), cache(self._estimate_prefill)
        self._sent_tokens, self._late_tokens = self._transfers(leader)
        self._loads = self._slowdowns = np.ones(1)  # at each load, the simulated TPOT over the estimated step
        self._most_load = self._most_prefill_load = USUAL_SHARE
        self._most_link_load = _USUAL_LINK_LOAD
        if light_runs:
            self._scale_to(leader, light_runs)

    def goodputs(self, layout: Layout, tpots: Sequence[float], link_speed: float | None = None) -> list[float]:
        """Returns the goodput under each TPOT target. `link_speed` is each device's, in place of the layout's own."""
        worker = self._worker(layout.decode_kind)
        capacity = layout.decode * worker.capacity
        most = self._most_load * capacity
        if self._is_split:
            prefill = self._most_prefill_load * layout.prefill * self._prefill_rate(layout.prefill_kind)
            most = min(most, prefill, self._most_link_load * self._link_capacity(layout, link_speed))
        rates = most * _SHARES
        steps = np.interp(rates / capacity, worker.loads, worker.step_seconds)
        slowdowns = np.interp(rates / capacity, self._loads, self._slowdowns)
        reached = np.maximum.accumulate(steps * slowdowns + self._link_delay(layout, rates, link_speed))
        return list(np.interp(tpots, reached, rates, left=0).tolist())

    def _scale_to(self, leader: Result, light_runs: list[Sample]) -> None:
        layout, worker, steps = leader.layout, self._worker(leader.layout.decode_kind), {}
        fastest = max((rate for rate, _ in leader.attainment if rate <= 1.001 * leader.goodput), default=leader.goodput)
        for run in [*light_runs, Sample(layout, fastest, _tpot(leader.figures, self._scenario))]:
            load = run.rate / run.layout.decode / worker.capacity
            steps[load] = max(run.tpot - self._link_delay(run.layout, run.rate), _LEAST_STEP_SHARE * run.tpot)
        # Between the runs their own trend holds, since the estimate has no bursts and so rises only near capacity.
        loads, seconds = zip(*sorted(steps.items()), strict=True)
        self._loads = np.linspace(loads[0], loads[-1], len(_SHARES))
        estimated = np.interp(self._loads, worker.loads, worker.step_seconds)
        self._slowdowns = np.interp(self._loads, loads, seconds) / estimated
        load, bottleneck = leader.goodput / layout.decode / worker.capacity, leader.bottleneck
        could_take_more = bottleneck.pool == "prefill" or bottleneck.name in ("interference", "decode")
        self._most_load = max(load, USUAL_SHARE) if could_take_more else load
        if self._is_split:
            self._most_prefill_load = leader.goodput / layout.prefill / self._prefill_rate(layout.prefill_kind)
            self._most_link_load = max(_USUAL_LINK_LOAD, leader.goodput / self._link_capacity(layout, None))

    def _link_capacity(self, layout: Layout, speed: float | None) -> float:
        """Returns the most requests/s whose KV the links of both pools carry."""
        prefill, decode = (_tokens_per_second(kind, speed) for kind in (layout.prefill_kind, layout.decode_kind))
        return min(layout.prefill * prefill, layout.decode * decode) / self._sent_tokens

    def _link_delay(self, layout: Layout, rates: Any, speed: float | None = None) -> Any:
        """Returns what waiting for KV adds to TPOT at a rate, or at each of an array. The link is a simple queue."""
        if not self._is_split:
            return 0.0
        slower = min(_tokens_per_second(kind, speed) for kind in (layout.prefill_kind, layout.decode_kind))
        busy = np.minimum(rates / self._link_capacity(layout, speed), _MOST_LINK_LOAD)
        return self._late_tokens / slower / (1 - busy)

    def _transfers(self, leader: Result) -> tuple[float, float]:
        """Returns the tokens of KV that a mean request sends, and those that a slow one waits for per output token."""
        kind, new_share = leader.layout.prefill_kind, 1 - (leader.figures["cache_hit_rate"] or 0)
        requests = self._scenario.workload.requests(_SAMPLE, 1, self._scenario.seed)
        sent = np.maximum(1, [new_share * request.input_tokens for request in requests])
        late = sent if kind.kv_format.direct else np.minimum(sent, kind.step_tokens)  # earlier chunks overlap prefill
        steps = [request.output_tokens - 1 or math.inf for request in requests]
        return float(sent.mean()), float(np.quantile(late / steps, self._scenario.targets.attainment))

    def _estimate_worker(self, kind: WorkerKind) -> _Worker:
        kind, request = replace(kind, link=_UNLIMITED), self._request(kind)
        rate = decode_rate if self._is_split else colocated_rate
        steps = kind.cost.seconds(0, 0, 1, request.context) * _SLOWER_STEPS
        rates, firsts = np.unique([rate(kind, request, step) for step in steps.tolist()], return_index=True)
        return _Worker(float(rates[-1]), rates / rates[-1], steps[firsts])

    def _estimate_prefill(self, kind: WorkerKind) -> float:
        return prefill_rate(replace(kind, link=_UNLIMITED), self._request(kind))

    def _request(self, kind: WorkerKind) -> MeanRequest:
        return self._scenario.mean_request(Layout.colocated(1, kind))


def _tokens_per_second(kind: WorkerKind, link_speed: float | None) -> float:
    return (link_speed * kind.devices if link_speed else kind.link.bytes_per_second) / kind.kv_bytes_per_token


def _tpot(figures: dict[str, Any], scenario: Scenario) -> float:
    """Returns a run's TPOT at the percentile nearest to the attainment."""
    percent = min(PERCENTILES, key=lambda each: abs(each - 100 * scenario.targets.attainment))
    return float(spread[f"p{percent}"]) / 1000 if (spread := figures["tpot_ms"]) else 0.0
