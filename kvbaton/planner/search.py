"""Finds the best layout for a budget. Short runs rank the layouts, and long runs settle the leaders' goodput."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from kvbaton.planner import space
from kvbaton.planner.goodput import RESOLUTION, USUAL_SHARE, Result, challenge, measure
from kvbaton.planner.layout import Layout, WorkerKind
from kvbaton.planner.trials import Trials

WAVE = 4  # layouts tried before the rest are pruned again; it is fixed, so that any machine gives the same answer
_CONTENDER = 0.85  # of the leader's goodput
_HOPEFUL = 0.9  # of the leader's goodput, which short runs overrate
_RATIOS_SHOWN = 12
_WORTH_SHOWING = 0.5  # of the leader's even rate; a ratio far below it takes the most runs, and tells the least
_SHORT_RUN_BIAS = 0.9  # a short run meets fewer of the traffic's peaks
_CHALLENGERS = 2
_MISLED = 0.6  # a long run that falls below this share of the short one casts doubt on the ranking


def best_for_budget(
    trials: Trials, kinds: Sequence[WorkerKind], budget: space.Budget, on_result: Callable[[Result], None]
) -> list[Result]:
    """Returns the results of the layouts that were tried, best first."""
    search = _Search(trials, on_result)
    families = [ratios for pair in space.pairs(kinds) if (ratios := space.ratios(*pair, budget))]
    colocated = [Layout.colocated(count, kind) for kind in kinds if (count := budget.workers(kind))]
    search.screen_promising([max(ratios, key=trials.scenario.estimate) for ratios in families] + colocated)
    chunks = [other for leader in search.ranked(split=False)[:1] for other in other_chunks(leader, both_ways=True)]
    while neighbours := list(dict.fromkeys(chunks + search.smaller_chunks() + search.neighbours(families))):
        search.screen(neighbours)
        chunks = []
    for leader in search.contenders(split=True)[:1]:
        ratios = next(family for family in families if leader.layout in family)
        if leader.goodput:
            least = _WORTH_SHOWING * trials.scenario.estimate(leader.layout) if len(ratios) > _RATIOS_SHOWN else 0
            shown = [each for each in ratios if trials.scenario.estimate(each) >= least]
            search.screen(shown[:: 1 + (len(shown) - 1) // _RATIOS_SHOWN])
        if trials.scenario.workload.block_tokens:  # `auto` is slow to simulate, and gains most by fetching prefixes
            search.screen([replace(search.contenders(split=True)[0].layout, placement="auto")])
    search.settle()
    search.challenge_leaders()
    return search.ranked()


def other_chunks(result: Result, both_ways: bool = False) -> list[Layout]:
    """Returns the neighbouring prefill chunk sizes to try. Smaller chunks lower TPOT, and larger ones lower TTFT."""
    if result.bottleneck.name == "interference":
        return space.next_chunk(result.layout, smaller=True)
    return [other for smaller in (True, False) if both_ways for other in space.next_chunk(result.layout, smaller)]


class _Search:
    def __init__(self, trials: Trials, on_result: Callable[[Result], None]) -> None:
        self._trials = trials
        self._estimate = trials.scenario.estimate
        self._on_result = on_result
        self._results: dict[Layout, Result] = {}

    def ranked(self, split: bool | None = None) -> list[Result]:
        results = [result for result in self._results.values() if split in (None, result.layout.is_split)]
        return sorted(results, key=lambda each: (-each.goodput, not each.long_run, -each.figures["attainment"]))

    def contenders(self, split: bool) -> list[Result]:
        ranked = self.ranked(split)
        return [result for result in ranked if result.goodput >= _CONTENDER * ranked[0].goodput]

    def screen(self, layouts: list[Layout]) -> None:
        calls = [(layout, self._guess(layout), False) for layout in layouts if layout not in self._results]
        for result in self._trials.map(measure, calls, self._on_result):
            self._results[result.layout] = result

    def screen_promising(self, layouts: list[Layout]) -> None:
        """Screens the layouts, except those that would lose to one of their placement even with no queueing at all."""
        layouts = sorted(layouts, key=self._estimate, reverse=True)
        while layouts := [each for each in layouts if self._estimate(each) >= _HOPEFUL * self._lead(each.is_split)]:
            self.screen(layouts[:WAVE])
            layouts = layouts[WAVE:]

    def smaller_chunks(self) -> list[Layout]:
        found = [layout for result in self.ranked(split=False) for layout in other_chunks(result)]
        hopeful = _HOPEFUL * self._lead(split=False)
        return [layout for layout in found if layout not in self._results and self._estimate(layout) >= hopeful]

    def neighbours(self, families: list[list[Layout]]) -> list[Layout]:
        """Returns the untried ratios beside each contending family's best."""
        found = []
        for ratios in families:
            if best := next((each for each in self.contenders(split=True) if each.layout in ratios), None):
                at = ratios.index(best.layout)
                found += ratios[max(0, at - 1) : at + 2] if best.goodput else []
        return [layout for layout in found if layout not in self._results]

    def settle(self) -> None:
        """Gives each placement's leader a long run, and scales the rest with it, since short runs share one bias."""
        # With prefixes a short run also has colder caches, which makes up for that.
        bias = 1.0 if self._trials.scenario.workload.block_tokens else _SHORT_RUN_BIAS
        while leaders := [each for split in (True, False) for each in self.ranked(split)[:1] if self._is_open(each)]:
            calls = [(leader.layout, bias * leader.goodput, True) for leader in leaders]
            for short, long in zip(leaders, self._trials.map(measure, calls, self._on_result), strict=True):
                self._results[long.layout] = long
                if (scale := long.goodput / short.goodput) >= _MISLED:
                    for other in self.ranked(long.layout.is_split):
                        if not other.long_run:
                            goodput = min(other.goodput * scale, long.goodput)
                            self._results[other.layout] = replace(other, goodput=goodput)

    def challenge_leaders(self) -> None:
        """Gives the runners-up one long run just above the leader's rate, since peaks hurt some layouts more."""
        calls = [
            (result.layout, RESOLUTION * self._lead(split))
            for split in (True, False)
            for result in self.contenders(split)[1 : 1 + _CHALLENGERS]
            if self._is_open(result)
        ]
        for result in self._trials.map(challenge, calls, lambda result: self._on_result(result) if result else None):
            if result:
                self._results[result.layout] = result

    def _is_open(self, result: Result) -> bool:
        return result.goodput > 0 and not result.long_run

    def _lead(self, split: bool) -> float:
        return max((result.goodput for result in self.ranked(split)), default=0.0)

    def _guess(self, layout: Layout) -> float:
        """Guesses a goodput: the share of the even rate that the nearest ratio reached, on like workers if possible."""

        def distance(other: Layout) -> tuple[bool, float]:
            shares = [each.prefill / (each.prefill + each.decode) for each in (layout, other)]
            return other.decode_kind.kv_format != layout.decode_kind.kv_format, abs(shares[0] - shares[1])

        alike = [result for result in self.ranked(layout.is_split) if result.goodput]
        near = min(alike, key=lambda result: distance(result.layout), default=None)
        return self._estimate(layout) * (near.goodput / self._estimate(near.layout) if near else USUAL_SHARE)
