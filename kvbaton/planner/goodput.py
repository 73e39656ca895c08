"""The highest rate at which one layout meets the targets."""

import math
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from kvbaton.planner.bottleneck import Bottleneck, at_capacity, find_bottleneck
from kvbaton.planner.estimate import MeanRequest, even_rate, open_streams
from kvbaton.planner.layout import Layout
from kvbaton.planner.simulator.cluster import Options, Run, simulate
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
_STEEPNESS = 8  # beyond the targets, strain grows as about this power of the rate
_LEAP = 1.6  # the most that one run far beyond the targets takes off the next rate
_FEW_WORKERS = 6
_FAR_RATES = (0.5, 0.75)  # times the goodput, for the plot
_LEAST_LOAD = 1e-3  # of the even rate; a layout that misses even there has no goodput


@dataclass(frozen=True, slots=True)
class Scenario:
    workload: Workload
    targets: Targets
    seed: int = 0
    trace_rows: int | None = None
    fine_pages: bool = False
    """The simulator's option."""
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


@dataclass(frozen=True, slots=True)
class _Trial:
    rate: float
    strain: float
    run: Run


def measure(
    scenario: Scenario, layout: Layout, guess: float, long_run: bool, first: _Trial | None = None, rough: bool = False
) -> Result:
    """Finds the layout's goodput by simulating rates around `guess`. `first` is the run at the guess, if made.

    A `rough` goodput is interpolated between a few long runs, as it always is between short ones.
    """
    cell, copies = _cell(scenario, layout, long_run)
    estimate = scenario.estimate(cell)
    ceiling = _ceiling(scenario, cell)
    count = request_count(scenario, cell, long_run)
    settles = long_run and not rough
    tolerance = RESOLUTION if settles else 1.12

    def trial(rate: float) -> _Trial:
        # At a light load a short run settles at once.
        return _try(scenario, cell, rate, count if rate > estimate / 8 else min(count, _SHORT_RUN[1]))

    good = bad = None
    trials: list[_Trial] = []
    rate, stride = min(guess / copies or USUAL_SHARE * estimate, ceiling), tolerance**2 if settles else tolerance
    while not (good and bad):
        trials.append(last := first if first and not trials else trial(rate))
        good, bad = (last, bad) if last.strain <= 1 else (good, last)
        if (good and rate >= min(ceiling, estimate * 100)) or (bad and rate < estimate * _LEAST_LOAD):
            break
        rate = min(rate * stride, ceiling) if good else rate / max(stride, min(last.strain ** (1 / _STEEPNESS), _LEAP))
        stride = stride**1.5 if len(trials) > 1 else stride
    while good and bad and bad.rate / good.rate > tolerance * 1.001:
        trials.append(last := trial(_next_rate(good, bad, tolerance)))
        good, bad = (last, bad) if last.strain <= 1 else (good, last)

    goodput = 0.0 if not good else _between(good, bad) if bad and not settles else good.rate
    shown = good or trials[-1]
    if settles and good:  # light loads settle at once, so short runs will do
        far = [goodput * share for share in _FAR_RATES if _is_new(goodput * share, trials)]
        trials += [_try(scenario, cell, rate, min(count, _SHORT_RUN[1])) for rate in far]
    bottleneck = (
        find_bottleneck(cell, bad.run, scenario.targets) if bad else at_capacity(cell, scenario.mean_request(cell))
    )
    return Result(
        layout=layout,
        goodput=goodput * copies,
        long_run=settles,
        bottleneck=bottleneck,
        attainment=sorted((each.rate * copies, attainment(_scored(each.run), scenario.targets)) for each in trials),
        figures=summarise(_scored(shown.run), scenario.targets),
        most_streams=shown.run.most_streams,
        most_open=math.ceil(shown.run.most_open * copies),
    )


def challenge(scenario: Scenario, layout: Layout, rate: float, long_run: bool = True) -> Result | None:
    """Measures the layout, or returns None if one run shows that it does not reach this rate."""
    cell, copies = _cell(scenario, layout, long_run)
    if rate / copies > _ceiling(scenario, cell):
        return None
    first = _try(scenario, cell, rate / copies, request_count(scenario, cell, long_run))
    return measure(scenario, layout, rate, long_run, first) if first.strain <= 1 else None


def _cell(scenario: Scenario, layout: Layout, long_run: bool) -> tuple[Layout, float]:
    # Colocated workers that share no prefixes hardly affect each other, so a few are enough to rank them.
    is_plain = not (long_run or layout.is_split or scenario.workload.block_tokens)
    return layout.cell(_FEW_WORKERS) if is_plain else layout.cell()


def _ceiling(scenario: Scenario, layout: Layout) -> float:
    return math.inf if layout.placement == "auto" else even_rate(layout, scenario.mean_request(layout))


def request_count(scenario: Scenario, cell: Layout, long_run: bool) -> int:
    rate, request, targets = scenario.estimate(cell), scenario.mean_request(cell), scenario.targets
    streams = open_streams(cell, request, rate * USUAL_SHARE)
    least, most = _LONG_RUN if long_run else _SHORT_RUN
    if long_run or scenario.workload.block_tokens:  # a cache takes long to warm
        least = min(max(least, scenario.trace_rows or 0), most)
    filling = min(_LIFETIMES * streams, _MOST_REQUESTS if long_run else 3 * most)
    return math.ceil(max(min(max(rate * _HORIZON * targets.ttft, least), most), filling))


def _try(scenario: Scenario, layout: Layout, rate: float, count: int) -> _Trial:
    workload, targets = scenario.workload, scenario.targets
    options = Options(
        workload.block_tokens, queue_seconds=scenario.queue_seconds, targets=targets, fine_pages=scenario.fine_pages
    )
    run = simulate(layout, workload.requests(count, rate, scenario.seed), options)
    scored = _scored(run)
    return _Trial(rate, max(strain(scored, targets), _final_wait(scored, targets) / targets.ttft), run)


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


def _scored(run: Run) -> list[Outcome]:
    return run.outcomes[int(len(run.outcomes) * WARM_UP) :]


def _next_rate(good: _Trial, bad: _Trial, tolerance: float) -> float:
    """Returns the next rate to try: near the interpolated goodput, and so placed that this run may be the last."""
    if bad.rate / good.rate <= tolerance**2 or not math.isfinite(bad.strain):
        return math.sqrt(good.rate * bad.rate)
    return min(max(_between(good, bad), good.rate * tolerance), bad.rate / tolerance)


def _between(good: _Trial, bad: _Trial) -> float:
    share = math.log(good.strain) / math.log(good.strain / bad.strain) if math.isfinite(bad.strain) else 0.0
    return good.rate + share * (bad.rate - good.rate)


def _is_new(rate: float, trials: list[_Trial]) -> bool:
    return all(abs(math.log(rate / trial.rate)) > 0.1 for trial in trials)
