"""Finds the cheapest layout for a rate: the lowest price if there are prices, or else the fewest devices."""

import math
from collections.abc import Callable, Sequence

from kvbaton.planner import space
from kvbaton.planner.capacity import Capacities, PoolRates, families, most_to_try
from kvbaton.planner.goodput import Result, Scenario, measure
from kvbaton.planner.layout import CELL_WORKERS, Layout, WorkerKind
from kvbaton.planner.search import WAVE, other_chunks
from kvbaton.planner.space import cost
from kvbaton.planner.trials import Trials
from kvbaton_core.settings import MOST_WORKERS

_MOST_GROWTH = 4  # in one move
_MOST_MOVES = 12


def cheapest_for_rate(
    trials: Trials, kinds: Sequence[WorkerKind], rate: float, on_result: Callable[[Result], None]
) -> list[Result]:
    """Returns the layouts that serve the rate, cheapest first, and then those that fall short.

    Of those that kvbaton cannot serve it has only the cheapest, if that costs less, unless no other serves the rate.
    """
    candidates = families(trials.scenario, kinds)

    def search(servable: bool, known: Sequence[Result]) -> list[Result]:
        chosen = [family for family in candidates if servable == (not family.unservable)]
        searches = [
            _Sizing(trials, [family for family in chosen if family.is_split == split], rate, known, on_result)
            for split in (True, False)
        ]
        trials.together(*(each.run for each in searches))
        return sorted((result for each in searches for result in each.ranked()), key=lambda each: _order(each, rate))

    results = search(servable=True, known=[])
    others = search(servable=False, known=results)
    if (to_beat := _least_cost(results, rate)) < math.inf:
        others = [each for each in others[:1] if _least_cost([each], rate) < to_beat]
    return sorted(results + others, key=lambda each: _order(each, rate))


class _Sizing:
    """The search among some families, all split or all colocated. They must cost less than the `known` layouts."""

    def __init__(
        self,
        trials: Trials,
        families: list[Layout],
        rate: float,
        known: Sequence[Result],
        on_result: Callable[[Result], None],
    ) -> None:
        self._trials = trials
        self._families = families
        self._rate = rate
        self._known = known
        self._to_beat = _least_cost(known, rate)
        self._on_result = on_result
        self._results: dict[Layout, Result] = {}

    def ranked(self) -> list[Result]:
        return sorted(self._results.values(), key=lambda each: _order(each, self._rate))

    def run(self) -> None:
        self._fit_families(self._families, most_to_try(self._families, is_aside=self._to_beat < math.inf))
        if not self._results:
            return
        leader = self.ranked()[0]
        if leader.layout.is_split:
            self._fit([space.paced(leader.layout)])
        else:
            self._fit_chunks(leader)
        while leaders := self._unsettled():
            self._fit(leaders, long_run=True)

    def _unsettled(self) -> list[Layout]:
        """Returns the best layout of each placement, if none costs less and it has had no long run."""
        enough = [each for each in self.ranked() if each.goodput >= self._rate and cost(each.layout) < self._to_beat]
        cheapest = [each for each in enough if cost(each.layout) == cost(enough[0].layout)]
        bests = {each.layout.placement: each for each in reversed(cheapest)}
        return [each.layout for each in bests.values() if not each.long_run]

    def _fit_families(self, families: list[Layout], most: int) -> None:
        """Fits up to so many families, the likeliest first, as long as one could be the cheapest."""
        while most > 0:
            capacities, lead = self._capacities(), _least_cost(self.ranked(), self._rate)
            starts, size = {}, WAVE if self._results else 1  # the first corrects the guesses
            for family in families:
                least = cost(_least(family, capacities.at_best(family), self._rate))
                if all(capacities.at_best(family)) and least <= lead and least < self._to_beat:
                    starts[family] = _least(family, capacities.expected(family), self._rate)
            if not (wave := sorted(starts, key=lambda family: cost(starts[family]))[:size]):
                break
            self._fit([starts[family] for family in wave])
            families, most = [family for family in starts if family not in wave], most - size

    def _fit_chunks(self, leader: Result) -> None:
        delayed = [each for each in self.ranked() if each is leader or each.bottleneck.name == "interference"]
        others = [space.paced(each.layout) for each in delayed] + other_chunks(leader, both_ways=True)
        tried = {layout.resized(0, 1) for layout in self._results}
        while True:
            others += [other for result in self.ranked() for other in other_chunks(result)]
            fresh = [family for family in dict.fromkeys(each.resized(0, 1) for each in others) if family not in tried]
            if not fresh:
                break
            tried.update(fresh)
            self._fit_families(fresh, len(fresh))

    def _capacities(self) -> Capacities:
        alike = [each for each in self._known if each.layout.is_split == self._families[0].is_split]
        return Capacities(self._trials.scenario, self.ranked() + alike)

    def _fit(self, starts: list[Layout], long_run: bool = False) -> None:
        def keep(found: list[Result]) -> None:
            for result in found:
                if result.layout not in self._results or not self._results[result.layout].long_run:
                    self._results[result.layout] = result
                self._on_result(result)

        capacities = self._capacities()
        self._trials.map(_fit, [(start, self._rate, *capacities.guess(start), long_run) for start in starts], keep)


def _order(result: Result, rate: float) -> tuple[float, ...]:
    if result.goodput >= rate:
        return 0, cost(result.layout), not result.long_run, -result.goodput
    return 1, -result.goodput, -result.figures["attainment"]


def _least_cost(results: Sequence[Result], rate: float) -> float:
    return min((cost(result.layout) for result in results if result.goodput >= rate), default=math.inf)


def _least(family: Layout, rates: PoolRates, rate: float) -> Layout:
    """Returns the smallest layout of the family whose pools serve the rate."""
    prefill, decode = (min(max(1, math.ceil(rate / each)), MOST_WORKERS) if each else MOST_WORKERS for each in rates)
    return family.resized(prefill if family.is_split else 0, decode)


def _fit(
    scenario: Scenario, start: Layout, rate: float, guess: float, steepness: float | None, long_run: bool
) -> list[Result]:
    """Grows the pool that holds it back until it serves the rate, then shrinks each pool while it still does."""
    best = measure(scenario, start, guess, long_run, steepness)
    tried = {start: best}

    def attempt(layout: Layout) -> Result:
        if layout not in tried:
            share = best.goodput / scenario.estimate(best.layout)
            tried[layout] = measure(scenario, layout, share * scenario.estimate(layout), long_run, best.steepness)
        return tried[layout]

    while 0 < best.goodput < rate and len(tried) < _MOST_MOVES and (larger := _grown(best, rate)) != best.layout:
        best = attempt(larger)
    for fewer_prefill in (True, False):
        while best.goodput >= rate and (smaller := _shrunk(best.layout, fewer_prefill)):
            if scenario.estimate(smaller) < rate or attempt(smaller).goodput < rate:
                break
            best = tried[smaller]
    return list(tried.values())


def _grown(result: Result, rate: float) -> Layout:
    layout, growth = result.layout, min(rate / result.goodput, _MOST_GROWTH)
    sizes = {"prefill": layout.prefill, "decode": layout.decode}
    # A cell shows only the proportions, so a large cluster keeps those, and the shrinking mends them.
    for pool in sizes if layout.cell()[1] > 1 else [result.bottleneck.pool]:
        sizes[pool] = min(math.ceil(sizes[pool] * growth), MOST_WORKERS)
    return layout.resized(**sizes)


def _shrunk(layout: Layout, fewer_prefill: bool) -> Layout | None:
    step = max(1, (layout.prefill + layout.decode) // CELL_WORKERS)
    if (layout.prefill if fewer_prefill else layout.decode) <= step:
        return None
    return layout.resized(layout.prefill - step * fewer_prefill, layout.decode - step * (not fewer_prefill))
