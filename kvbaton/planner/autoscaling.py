"""Replays a whole trace under the scaling policy, and on the smallest fixed cluster that serves the trace's peak."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby, pairwise

import numpy as np

from kvbaton.planner.goodput import Result, Scenario
from kvbaton.planner.layout import Layout
from kvbaton.planner.simulator.cluster import MissLimit, Options, simulate
from kvbaton.planner.simulator.supervisor import Census, Scaling
from kvbaton.planner.trials import Trials
from kvbaton.workloads.outcome import attainment
from kvbaton.workloads.workload import Request
from kvbaton_core.errors import SetupError
from kvbaton_core.scaling import ScalingRules
from kvbaton_core.settings import MOST_WORKERS

_PEAK_SECONDS, _PEAK_SHARE = 3600, 1 / 24  # the peak is the busiest hour, or that share of a trace of under a day
_LEAST_PEAK_REQUESTS = 1000
_HOPELESS = 4  # times the first guess: if so many workers miss the targets, they are out of any cluster's reach


@dataclass(frozen=True, slots=True)
class Bounds:
    min_workers: int
    max_workers: int
    start_seconds: float

    def fit(self, layout: Layout) -> Layout:
        """Returns the layout at the nearest size that is within them."""
        return with_workers(layout, min(max(layout.workers, self.min_workers), self.max_workers))


@dataclass(frozen=True, slots=True)
class Replay:
    """What a cluster cost and achieved, from the first request to the last."""

    layout: Layout
    """At the start."""
    censuses: Sequence[Census]
    seconds: float
    attainment: float
    decisions: Sequence[tuple[float, str]] = ()
    most_open: int = 0
    most_streams: int = 0
    hourly: Sequence[float] = ()
    """Under scaling, the attainment in each hour that had requests."""

    @property
    def spans(self) -> list[tuple[Layout, float]]:
        """Each layout that it had, with the hours for which it lasted."""
        times = [min(census.at, self.seconds) for census in self.censuses] + [self.seconds]
        layouts = (self.layout.resized(census.prefill, census.decode) for census in self.censuses)
        return [(layout, (end - start) / 3600) for layout, (start, end) in zip(layouts, pairwise(times), strict=True)]

    @property
    def device_hours(self) -> float:
        return sum(layout.devices * hours for layout, hours in self.spans)

    @property
    def host_hours(self) -> float:
        return sum(layout.hosts * hours for layout, hours in self.spans)

    @property
    def price(self) -> float | None:
        return self.layout.price and sum((layout.price or 0) * hours for layout, hours in self.spans)

    @classmethod
    def fixed(cls, layout: Layout, seconds: float, attainment: float) -> "Replay":
        return cls(layout, [Census(0, layout.prefill, layout.decode, layout.workers, 0)], seconds, attainment)


@dataclass(frozen=True, slots=True)
class Comparison:
    bounds: Bounds
    scaled: Replay
    fixed: Replay
    peak_rate: float
    fixed_meets_peak: bool


def compare(trials: Trials, best: Result, rate: float, bounds: Bounds, show: Callable[[str], None]) -> Comparison:
    """Replays the trace at a mean of `rate` on the best layout's kinds of worker, scaled and fixed."""
    if best.layout.is_split:
        if bounds.max_workers < 2:
            raise SetupError("--max-workers is 1, but the best layout is split and needs 2; name a colocated --layout")
        bounds = replace(bounds, min_workers=max(2, bounds.min_workers))
    show("Simulating: the fixed cluster for the peak")
    [(fixed, peak_rate, meets_peak, start)] = trials.map(_sizes, [(best, rate)], lambda _: None)
    show("Simulating: the whole trace, scaled and fixed")
    calls = [(rate, bounds.fit(start), bounds), (rate, fixed, None)]
    scaled, held = trials.map(_replay_trace, calls, lambda _: None)
    return Comparison(bounds, scaled, held, peak_rate, meets_peak)


def _sizes(scenario: Scenario, best: Result, rate: float) -> tuple[Layout, float, bool, Layout]:
    """Returns the peak's layout, its rate and whether it meets the targets, and the layout for the trace's start."""
    requests = _whole_trace(scenario, rate)
    peak = _peak_of(requests)

    def in_proportion(layout: Layout, share: float) -> Layout:
        return with_workers(layout, min(math.ceil(layout.workers * share), MOST_WORKERS))

    guess = in_proportion(best.layout, _rate_of(peak) / best.goodput)
    found = smallest_for(scenario, peak, guess)
    fixed = found[0] if found else guess
    start = in_proportion(fixed, _rate_of(requests[:_LEAST_PEAK_REQUESTS]) / _rate_of(peak))
    return fixed, _rate_of(peak), bool(found), start


def _replay_trace(scenario: Scenario, rate: float, layout: Layout, bounds: Bounds | None) -> Replay:
    return replay(scenario, _whole_trace(scenario, rate), layout, bounds)


def _whole_trace(scenario: Scenario, rate: float) -> list[Request]:
    assert scenario.trace_rows
    return scenario.workload.requests(scenario.trace_rows, rate, scenario.seed)


def replay(scenario: Scenario, requests: Sequence[Request], layout: Layout, bounds: Bounds | None = None) -> Replay:
    """Simulates the requests on a cluster that starts as `layout`, and follows the traffic if it has `bounds`."""
    options, seconds = _options(scenario), requests[-1].at
    if not bounds:
        return Replay.fixed(layout, seconds, attainment(simulate(layout, requests, options).outcomes, options.targets))
    rules = ScalingRules(
        min_workers=bounds.min_workers,
        max_workers=bounds.max_workers,
        ttft=scenario.targets.ttft,
        placement=layout.placement,
        roles_move=layout.is_uniform,
    )
    moving = replace(layout, moves_roles=layout.is_split and layout.is_uniform)
    run = simulate(moving, requests, replace(options, scaling=Scaling(rules, bounds.start_seconds)))
    met = attainment(run.outcomes, options.targets)
    hours = groupby(run.outcomes, lambda outcome: outcome.at // 3600)
    hourly = [attainment(list(outcomes), options.targets) for _, outcomes in hours]
    return Replay(layout, run.censuses, seconds, met, run.decisions, run.most_open, run.most_streams, hourly)


def _peak_of(requests: Sequence[Request]) -> list[Request]:
    """Returns the requests of the busiest window, timed from its start."""
    times = np.array([request.at for request in requests])
    enough = times[-1] * _LEAST_PEAK_REQUESTS / len(times)
    ends = np.searchsorted(times, times + max(min(_PEAK_SECONDS, _PEAK_SHARE * times[-1]), enough), "right")
    first = int(np.argmax(ends - np.arange(len(times))))
    return [request._replace(at=request.at - requests[first].at) for request in requests[first : ends[first]]]


def _rate_of(requests: Sequence[Request]) -> float:
    return (len(requests) - 1) / max(requests[-1].at - requests[0].at, 1e-9)


def with_workers(layout: Layout, workers: int) -> Layout:
    """Returns the layout with so many workers in about its ratio, and at least one in each of its pools."""
    if not layout.is_split:
        return layout.resized(0, max(1, workers))
    prefill = max(1, min(round(workers * layout.prefill / layout.workers), workers - 1))
    return layout.resized(prefill, max(1, workers - prefill))


def smallest_for(scenario: Scenario, requests: Sequence[Request], guess: Layout) -> tuple[Layout, float] | None:
    """Returns the fewest workers of the guess's kinds that meet the targets, at any ratio, and their attainment."""
    goal = scenario.targets.attainment
    options = replace(_options(scenario), miss_limit=MissLimit(0, (1 - goal) * len(requests)))

    @cache
    def met(layout: Layout) -> float:
        """Returns the attainment. A run that fails is cut short, and the sooner the worse."""
        outcomes = simulate(layout, requests, options).outcomes
        return attainment(outcomes, scenario.targets) * len(outcomes) / len(requests)

    def at_best_ratio(workers: int) -> Layout:
        best = with_workers(guess, workers)
        for step in (1, -1) if guess.is_split else ():
            while met(best) < goal and 0 < best.prefill + step < workers:
                if met(other := best.resized(best.prefill + step, best.decode - step)) <= met(best):
                    break
                best = other
        return best

    # Steps double away from the guess until they cross the answer, and then halve.
    too_few, enough, workers, step = int(guess.is_split), math.inf, guess.workers, 1
    while enough - too_few > 1:
        if workers > min(_HOPELESS * guess.workers + 1, MOST_WORKERS):
            return None
        if met(at_best_ratio(workers)) >= goal:
            enough, workers = workers, max(workers - step, (too_few + workers + 1) // 2)
        else:
            too_few, workers = workers, int(min(workers + step, (workers + enough) / 2))
        step *= 2
    return (best := at_best_ratio(int(enough))), met(best)


def _options(scenario: Scenario) -> Options:
    return Options(scenario.workload.block_tokens, queue_seconds=scenario.queue_seconds, targets=scenario.targets)
