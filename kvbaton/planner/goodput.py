"""The highest rate at which one layout meets the targets."""

import math
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from kvbaton.planner.bottleneck import Bottleneck, at_capacity, find_bottleneck
from kvbaton.planner.estimate import MeanRequest, even_rate, open_streams
from kvbaton.planner.layout import Layout
from kvbaton.planner.simulator.cluster import TOO_LONG, MissLimit, Options, Run, simulate
from kvbaton.workloads.outcome import Outcome, attainment, strain, summarise
from kvbaton.workloads.workload import Targets, Workload

RESOLUTION = 1.03  # what long runs can tell apart
USUAL_SHARE = 0.85  # of the even rate, before anything has been simulated
WARM_UP = 0.1  # the share of a run's requests that is not scored
_LIFETIMES = 5  # a run lasts at least as long as this many requests in a row, so that batches fill
_HORIZON = 30  # times the TTFT target: how long a rate must be kept up
_SHORT_RUN = (1000, 2500)  # requests, unless it takes more to fill the batches
_LONG_RUN = (4000, 20_000)
_MOST_REQUESTS = 100_000
_ROUGH = 1.12  # how far above a run that meets the targets a goodput may be read off
_NEAR_TARGETS = (0.5, 1.5)  # the strains between which it grows about evenly with the rate
_LEAST_STEEPNESS, _USUAL_STEEPNESS = 1.5, 4
_FAR_STEEPNESS = 5  # at least, beyond the targets
_LEAP = 2.0  # the most that one run's strain moves the next rate
_CLOSE_STRAIN = 0.85
_CLOSE_MISSES = 0.3  # of those allowed; with fewer, a strain near 1 may only be a TPOT that pacing holds at its target
_FURTHER_MISSES = 0.5  # of those allowed: a run that has failed goes on for these, to show how badly
_LEAST_FURTHER_MISSES = 50
_FEW_WORKERS = 6
_FAR_RATES = (0.5, 0.75)  # times the goodput, for the plot
_LEAST_LOAD = 1e-3  # of the even rate; a layout that misses even there has no goodput


@dataclass(frozen=True, slots=True)
class Scenario:
    workload: Workload
    targets: Targets
    seed: int = 0
    trace_rows: int | None = None
    _mean_requests: dict[int, MeanRequest] = field(default_factory=dict, compare=False)

    def mean_request(self, layout: Layout) -> MeanRequest:
        if (context := layout.decode_kind.context) not in self._mean_requests:
            requests = self.workload.requests(min(self.trace_rows or _LONG_RUN[0], _LONG_RUN[1]), 1, self.seed)
            self._mean_requests[context] = MeanRequest.of(requests, self.workload.block_tokens, context)
        return self._mean_requests[context]

    def estimate(self, layout: Layout) -> float:
        return even_rate(layout, self.mean_request(layout), self.targets.tpot)

    @property
    def queue_seconds(self) -> float:
        return max(60.0, self.targets.ttft)

    def run(self, layout: Layout, count: int, rate: float, miss_limit: MissLimit | None = None) -> Run:
        """Simulates so many of the workload's requests at that rate."""
        workload, targets = self.workload, self.targets
        options = Options(
            workload.block_tokens, queue_seconds=self.queue_seconds, targets=targets, miss_limit=miss_limit
        )
        return simulate(layout, workload.requests(count, rate, self.seed), options)


@dataclass(frozen=True, slots=True)
class Result:
    layout: Layout
    goodput: float
    long_run: bool
    """Whether a long run at exactly this goodput met the targets. Otherwise it is interpolated between short runs."""
    bottleneck: Bottleneck
    attainment: list[tuple[float, float]]
    """Pairs of a rate and the attainment at it."""
    figures: dict[str, Any]
    """The summary of the fastest run that met the targets, or else of the slowest run."""
    most_streams: int
    most_open: int
    steepness: float | None = None
    """The power of the rate at which latency grows near the goodput, if the runs have shown it."""


@dataclass(frozen=True, slots=True)
class _Trial:
    rate: float
    strain: float
    run: Run
    scored: list[Outcome]
    attainment: float
    misses: float
    """As a share of those that the targets allow."""


class _Bracket:
    """The trials of one layout, and where they put its goodput."""

    def __init__(self, steepness: float | None) -> None:
        self.steepness = steepness
        self.trials: list[_Trial] = []
        self.good: _Trial | None = None
        self.bad: _Trial | None = None

    def add(self, trial: _Trial) -> None:
        self.trials.append(trial)
        self.good, self.bad = (trial, self.bad) if trial.strain <= 1 else (self.good, trial)
        low, high = _NEAR_TARGETS
        near = sorted(
            (each for each in self.trials if low <= each.strain <= high), key=lambda each: abs(each.strain - 1)
        )
        if len(near) > 1 and abs(apart := math.log(near[0].rate / near[1].rate)) > math.log(RESOLUTION):
            self.steepness = max(math.log(near[0].strain / near[1].strain) / apart, _LEAST_STEEPNESS)

    @property
    def crossing(self) -> float:
        """The rate at which the targets should begin to be missed."""
        good, bad, last = self.good, self.bad, self.trials[-1]
        if good and bad:
            share = math.log(good.strain) / math.log(good.strain / bad.strain) if math.isfinite(bad.strain) else 0.0
            return good.rate + share * (bad.rate - good.rate)
        steepness, (low, high) = self.steepness or _USUAL_STEEPNESS, _NEAR_TARGETS
        if last.strain > high:
            steepness = max(steepness, _FAR_STEEPNESS)
        elif last.strain < low:
            steepness = _USUAL_STEEPNESS
        return last.rate / math.pow(last.strain, 1 / steepness)

    def is_narrow(self, settles: bool) -> bool:
        """Returns whether the goodput is known. Only a run that fails just above it settles it."""
        good, bad = self.good, self.bad
        if good and bad and bad.rate / good.rate <= 1.001 * (RESOLUTION if settles else _ROUGH):
            return True
        if settles or not good or good.misses < _CLOSE_MISSES or good.strain < _CLOSE_STRAIN:
            return False
        return self.crossing <= _ROUGH * good.rate

    def next_rate(self, settles: bool) -> float:
        """Returns the rate to try: just under the crossing, and so placed that this trial may be the last."""
        good, bad, last = self.good, self.bad, self.trials[-1]
        width = RESOLUTION if settles else _ROUGH
        aim = self.crossing / math.sqrt(width)
        if good and bad:
            if bad.rate / good.rate <= width**2 or not math.isfinite(bad.strain):
                return math.sqrt(good.rate * bad.rate)
            least = max(
                width, math.cbrt(bad.rate / good.rate)
            )  # or a far failure would make it creep up on the goodput
            return min(max(aim, good.rate * least), bad.rate / width)
        # The least step grows with each trial that fails to cross the goodput, so that any guess finds it.
        is_far = settles and last.misses < _CLOSE_MISSES
        least = math.pow(width**2 if is_far else width, 1.5 ** max(0, len(self.trials) - 2))
        if good:
            return max(min(aim, last.rate * _LEAP), last.rate * least)
        return min(max(aim, last.rate / _LEAP), last.rate / least)


def measure(
    scenario: Scenario,
    layout: Layout,
    guess: float,
    long_run: bool,
    steepness: float | None = None,
    rough: bool = False,
) -> Result:
    """Finds the layout's goodput by simulating rates around `guess`. A like layout's `steepness` saves runs.

    A `rough` goodput is read off one or two long runs, as it always is off short ones.
    """
    return _measure(scenario, layout, guess, long_run, long_run and not rough, _Bracket(steepness))


def challenge(
    scenario: Scenario, layout: Layout, rate: float, long_run: bool = True, steepness: float | None = None
) -> Result | None:
    """Measures the layout, or returns None if one run shows that it does not reach this rate."""
    cell, copies = _cell(scenario, layout, long_run)
    if rate / copies > _ceiling(scenario, cell, long_run):
        return None
    bracket = _Bracket(steepness)
    bracket.add(_try(scenario, cell, rate / copies, request_count(scenario, cell, long_run), ends_on_failure=True))
    return _measure(scenario, layout, rate, long_run, long_run, bracket) if bracket.good else None


def _measure(
    scenario: Scenario, layout: Layout, guess: float, long_run: bool, settles: bool, bracket: _Bracket
) -> Result:
    cell, copies = _cell(scenario, layout, long_run)
    estimate, ceiling = scenario.estimate(cell), _ceiling(scenario, cell, long_run)
    count, trials = request_count(scenario, cell, long_run), bracket.trials
    light_count = min(count, _SHORT_RUN[1])  # a light load settles at once

    def add_trial(rate: float) -> None:
        bracket.add(_try(scenario, cell, min(rate, ceiling), count if rate > estimate / 8 else light_count))

    def is_at_a_limit() -> bool:
        if bracket.good:
            return not bracket.bad and trials[-1].rate >= min(ceiling, estimate * 100)
        return trials[-1].rate < estimate * _LEAST_LOAD or _is_beyond_context(trials[-1], scenario.targets)

    if not trials:
        margin = 1 if settles else math.sqrt(_ROUGH)  # one run that passes may be enough
        add_trial((guess / copies or USUAL_SHARE * estimate) / margin)
    while not (is_at_a_limit() or bracket.is_narrow(settles)):
        add_trial(bracket.next_rate(settles))

    good, bad, shown = bracket.good, bracket.bad, bracket.good or trials[-1]
    is_saturated = good and is_at_a_limit()
    goodput = 0.0 if not good else good.rate if settles or is_saturated else min(bracket.crossing, ceiling)
    if is_saturated:
        bottleneck = at_capacity(cell, scenario.mean_request(cell))
    else:
        nearest = bad if bad and bad.rate <= 1.001 * _ROUGH * shown.rate else shown
        bottleneck = find_bottleneck(cell, nearest.run, scenario.targets)
    far = [goodput * share for share in _FAR_RATES if settles and good and _is_new(goodput * share, trials)]
    plotted = trials + [_try(scenario, cell, rate, light_count) for rate in far]
    return Result(
        layout=layout,
        goodput=goodput * copies,
        long_run=settles,
        bottleneck=bottleneck,
        attainment=sorted((each.rate * copies, each.attainment) for each in plotted),
        figures=summarise(shown.scored, scenario.targets),
        most_streams=shown.run.most_streams,
        most_open=math.ceil(shown.run.most_open * copies),
        steepness=bracket.steepness,
    )


def _cell(scenario: Scenario, layout: Layout, long_run: bool) -> tuple[Layout, float]:
    # Colocated workers that share no prefixes hardly affect each other, so a few are enough to rank them.
    is_plain = not (long_run or layout.is_split or scenario.workload.block_tokens)
    return layout.cell(_FEW_WORKERS) if is_plain else layout.cell()


def _ceiling(scenario: Scenario, layout: Layout, long_run: bool) -> float:
    """Returns the saturation rate. `auto` may pass it by mixing its placements, but only a long run can show that."""
    return math.inf if long_run and layout.placement == "auto" else even_rate(layout, scenario.mean_request(layout))


def request_count(scenario: Scenario, cell: Layout, long_run: bool) -> int:
    rate, request, targets = scenario.estimate(cell), scenario.mean_request(cell), scenario.targets
    streams = open_streams(cell, request, rate * USUAL_SHARE)
    least, most = _LONG_RUN if long_run else _SHORT_RUN
    if long_run or scenario.workload.block_tokens:  # a cache takes long to warm
        least = min(max(least, scenario.trace_rows or 0), most)
    filling = min(_LIFETIMES * streams, _MOST_REQUESTS if long_run else 3 * most)
    return math.ceil(max(min(max(rate * _HORIZON * targets.ttft, least), most), filling))


def _try(scenario: Scenario, layout: Layout, rate: float, count: int, ends_on_failure: bool = False) -> _Trial:
    """Simulates one rate. A run that can no longer meet the targets is cut short."""
    targets, unscored = scenario.targets, int(count * WARM_UP)
    allowed = (1 - targets.attainment) * (count - unscored) + 1e-6
    further = 0 if ends_on_failure else max(_FURTHER_MISSES * allowed, _LEAST_FURTHER_MISSES)
    run = scenario.run(layout, count, rate, MissLimit(unscored, allowed + further))
    scored = run.outcomes[unscored:]
    met, worst = attainment(scored, targets), max(strain(scored, targets), _final_wait(scored, targets) / targets.ttft)
    return _Trial(rate, worst, run, scored, met, misses=(1 - met) * (count - unscored) / allowed)


def _is_beyond_context(trial: _Trial, targets: Targets) -> bool:
    """Returns whether requests that fit on no worker would fail the trial by themselves, and so at any rate."""
    too_long = sum(outcome.error == TOO_LONG for outcome in trial.scored)
    return too_long > (1 + _FURTHER_MISSES) * (1 - targets.attainment) * len(trial.scored)


def _final_wait(outcomes: list[Outcome], targets: Targets) -> float:
    """Returns the queue time extrapolated to the horizon, since a run may end before a growing queue misses TTFT."""
    served = [outcome for outcome in outcomes if not outcome.error]
    half = len(served) // 2
    if not half or (left := _HORIZON * targets.ttft - served[-1].at) <= 0:
        return 0.0
    early, late = (
        median(outcome.ttft - (outcome.prefill or 0) for outcome in part) for part in (served[:half], served[half:])
    )
    apart = max((served[-1].at - served[0].at) / 2, 1e-9)
    return late + (late - early) / apart * left


def _is_new(rate: float, trials: list[_Trial]) -> bool:
    return all(abs(math.log(rate / trial.rate)) > 0.1 for trial in trials)
