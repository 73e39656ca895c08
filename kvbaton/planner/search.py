"""Finds the best layout for a budget. Short runs rank the layouts, and long runs settle the leaders' goodput."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from kvbaton.planner import space
from kvbaton.planner.capacity import Capacities, families, most_to_try
from kvbaton.planner.goodput import RESOLUTION, Result, challenge, measure
from kvbaton.planner.layout import Layout, WorkerKind
from kvbaton.planner.trials import Trials

WAVE = 2  # layouts tried before the rest are pruned again; it is fixed, so that any machine gives the same answer
_CONTENDER = 0.85  # of the leader's goodput
_HOPEFUL = 0.95  # of the leader's goodput, which short runs overrate
_RATIOS_SHOWN = 5
_WORTH_SHOWING = 0.5  # of the leader's goodput; a ratio far below it takes the most runs, and tells the least
_SHORT_RUN_BIAS = 0.9  # a short run meets fewer of the traffic's peaks
_CHALLENGERS = 2
_MISLED = 0.6  # a long run that falls below this share of the short one casts doubt on the ranking


def best_for_budget(
    trials: Trials, kinds: Sequence[WorkerKind], budget: space.Budget, on_result: Callable[[Result], None]
) -> list[Result]:
    """Returns the results of the layouts that were tried, best first.

    Of those that kvbaton cannot serve it has only the best, if that wins, unless no other meets the targets.
    """
    affordable = [layouts for family in families(trials.scenario, kinds) if (layouts := space.spending(family, budget))]

    def searches(servable: bool, known: Sequence[Result]) -> list[_Search]:
        chosen = [layouts for layouts in affordable if servable == (not layouts[0].unservable)]
        placements = ([layouts for layouts in chosen if layouts[0].is_split == split] for split in (True, False))
        return [_Search(trials, each, known, on_result) for each in placements if each]

    def results_of(searches: list[_Search]) -> list[Result]:
        return _ranked(result for each in searches for result in each.ranked())

    servable = searches(servable=True, known=[])
    trials.together(*(each.screen for each in servable))
    screened = results_of(servable)
    unservable = searches(servable=False, known=screened)
    colocated = next((each.layout.decode_kind for each in screened if not each.layout.is_split), None)
    trials.together(
        *(partial(each.settle, colocated) for each in servable),
        *(each.screen for each in unservable),
    )
    results = results_of(servable)
    if not _lead(results):
        trials.together(*(partial(each.settle, None) for each in unservable))
        return _ranked(results + results_of(unservable))
    short_lead = max(each.short_lead for each in servable)
    rivals = [each for each in results_of(unservable)[:1] if each.goodput > short_lead]
    return _ranked(results + _challenged(trials, rivals, _lead(results), on_result))


def other_chunks(result: Result, both_ways: bool = False) -> list[Layout]:
    """Returns the neighbouring fixed chunk sizes to try. Smaller chunks lower TPOT, and larger ones lower TTFT."""
    if result.layout.decode_kind.gap_growth:
        return []
    if result.bottleneck.name == "interference":
        return space.next_chunk(result.layout, smaller=True)
    return [other for smaller in (True, False) if both_ways for other in space.next_chunk(result.layout, smaller)]


class _Search:
    """The search among some families' layouts, all split or all colocated. They must rival the `known` results."""

    def __init__(
        self, trials: Trials, families: list[list[Layout]], known: Sequence[Result], on_result: Callable[[Result], None]
    ) -> None:
        self.short_lead = 0.0
        """The best goodput in short runs."""
        self._trials = trials
        self._families = families
        self._is_split = families[0][0].is_split
        self._known = [result for result in known if result.layout.is_split == self._is_split]
        self._least = _HOPEFUL * _lead(known)
        self._on_result = on_result
        self._results: dict[Layout, Result] = {}
        self._tried: dict[Layout, None] = {}  # in order

    def ranked(self) -> list[Result]:
        return _ranked(self._results.values())

    def screen(self) -> None:
        """Gives short runs to the likeliest kinds, and then to the ratios or chunk sizes around the best."""
        most = most_to_try([layouts[0] for layouts in self._families], is_aside=bool(self._least))
        while len(self._tried) < most and (promising := self._promising()):
            self._try(promising[: WAVE if self._tried or self._known else 1])  # the first corrects the guesses
        if self._results and self._is_split:
            self._screen_ratios()
        elif self._results:
            self._screen_chunks()
        else:  # none rivals the known results, but those may owe their lead to `auto` or to paced chunks
            self._try(map(space.paced, list(self._tried)[:WAVE]))

    def settle(self, colocated: WorkerKind | None) -> None:
        """Gives the leader long runs, and lets the runners-up challenge it. `colocated` is the best kind for that."""
        if self._is_split and colocated:  # `auto` runs many requests colocated, so it may do best on the same workers
            self._try_auto(colocated)
        # With prefixes a short run also has colder caches, which makes up for its bias.
        bias = 1.0 if self._trials.scenario.workload.block_tokens else _SHORT_RUN_BIAS
        while leaders := _open(self.ranked()[:1]):
            short = leaders[0]
            call = short.layout, bias * short.goodput, True, short.steepness
            (long,) = self._trials.map(measure, [call], self._on_result)
            self._results[long.layout] = long
            if (scale := long.goodput / short.goodput) >= _MISLED:  # short runs share one bias
                for other in _open(self.ranked()):
                    self._results[other.layout] = replace(other, goodput=min(other.goodput * scale, long.goodput))
        runners_up = _open(self._contenders()[1 : 1 + _CHALLENGERS])
        for result in _challenged(self._trials, runners_up, _lead(self.ranked()), self._on_result):
            self._results[result.layout] = result

    def _promising(self) -> list[Layout]:
        """Returns the likeliest layout of each family that could lead, if it is untried. The likeliest is first."""
        capacities, least, found = self._capacities(), self._worth_a_run(), {}
        for layouts in self._families:
            expected, at_best = capacities.expected(layouts[0]), capacities.at_best(layouts[0])
            likeliest = max((each for each in layouts if at_best.of(each) > least), key=expected.of, default=None)
            if likeliest and likeliest not in self._tried:
                found[likeliest] = capacities.promise(likeliest), at_best.of(likeliest)
        return sorted(found, key=found.__getitem__, reverse=True)

    def _screen_ratios(self) -> None:
        while neighbours := self._hopeful_neighbours():
            self._try(neighbours)
        leader = self.ranked()[0]
        ratios = self._family_of(leader.layout)
        expected = self._capacities().expected(leader.layout)
        shown = sorted(ratios, key=expected.of, reverse=True)[:_RATIOS_SHOWN]
        shown = [each for each in shown if expected.of(each) > _WORTH_SHOWING * leader.goodput > 0 and not self._least]
        self._try([space.paced(leader.layout), *shown])

    def _hopeful_neighbours(self) -> list[Layout]:
        """Returns the untried ratios beside the leader's, and beside another family's best if they could lead."""
        capacities, found = self._capacities(), []
        bests = {self._family_of(each.layout)[0]: each for each in reversed(self._contenders()) if each.goodput}
        for best in bests.values():
            ratios, at_best = self._family_of(best.layout), capacities.at_best(best.layout)
            at, leads = ratios.index(best.layout), best.goodput == _lead(self.ranked())
            beside = [each for each in ratios[max(0, at - 1) : at + 2] if each not in self._tried]
            found += [each for each in beside if leads or at_best.of(each) > self._worth_a_run()]
        return found

    def _try_auto(self, like: WorkerKind) -> None:
        for ratios in self._families:
            kinds = ratios[0].prefill_kind, ratios[0].decode_kind
            if all((kind.name, kind.kv_format) == (like.name, like.kv_format) for kind in kinds):
                tried = [each.layout for each in self.ranked() if each.layout in ratios]
                self._try([space.paced(tried[0] if tried else max(ratios, key=self._trials.scenario.estimate))])

    def _screen_chunks(self) -> None:
        leader, contenders = self.ranked()[0], self._contenders()
        delayed = [each for each in self.ranked() if each in contenders or each.bottleneck.name == "interference"]
        self._try(self._hopeful(space.paced(each.layout) for each in delayed) + other_chunks(leader, both_ways=True))
        while True:  # paced chunks have shown which kinds could gain enough from smaller ones
            kinds = {_without_chunks(each.layout.decode_kind) for each in self._contenders()}
            results = (each for each in self.ranked() if _without_chunks(each.layout.decode_kind) in kinds)
            if not (smaller := self._hopeful(layout for each in results for layout in other_chunks(each))):
                break
            self._try(smaller)

    def _try(self, layouts: Iterable[Layout]) -> None:
        """Gives the layouts short runs. Beside `known` results, one that fails at their goodput gets no result."""
        fresh, capacities = [each for each in dict.fromkeys(layouts) if each not in self._tried], self._capacities()
        self._tried |= dict.fromkeys(fresh)
        guesses = [(layout, *capacities.guess(layout)) for layout in fresh]
        calls = [(layout, self._least or guess, False, steepness) for layout, guess, steepness in guesses]
        for result in self._trials.map(challenge if self._least else measure, calls, _unless_none(self._on_result)):
            if result:
                self._results[result.layout] = result
                self.short_lead = max(self.short_lead, result.goodput)

    def _hopeful(self, layouts: Iterable[Layout]) -> list[Layout]:
        """Returns the untried layouts, except those that would lose even with no queueing at all."""
        estimate, least = self._trials.scenario.estimate, self._worth_a_run()
        return [layout for layout in layouts if layout not in self._tried and estimate(layout) > least]

    def _worth_a_run(self) -> float:
        return max(self._least, _HOPEFUL * _lead(self.ranked()))

    def _contenders(self) -> list[Result]:
        ranked = self.ranked()
        return [result for result in ranked if result.goodput >= _CONTENDER * ranked[0].goodput]

    def _capacities(self) -> Capacities:
        return Capacities(self._trials.scenario, _ranked([*self._results.values(), *self._known]))

    def _family_of(self, layout: Layout) -> list[Layout]:
        return next(layouts for layouts in self._families if layout in layouts)


def _challenged(
    trials: Trials, challengers: list[Result], lead: float, on_result: Callable[[Result], None]
) -> list[Result]:
    """Returns the results of those that pass a long run just above the lead. Peaks hurt some layouts more."""
    calls = [(each.layout, RESOLUTION * lead, True, each.steepness) for each in challengers]
    return [result for result in trials.map(challenge, calls, _unless_none(on_result)) if result]


def _unless_none(on_result: Callable[[Result], None]) -> Callable[[Result | None], None]:
    return lambda result: on_result(result) if result else None


def _ranked(results: Iterable[Result]) -> list[Result]:
    return sorted(results, key=lambda each: (-each.goodput, not each.long_run, -each.figures["attainment"]))


def _lead(results: Sequence[Result]) -> float:
    return max((result.goodput for result in results), default=0.0)


def _open(results: list[Result]) -> list[Result]:
    """Returns the results that have a goodput, which no long run has settled."""
    return [result for result in results if result.goodput > 0 and not result.long_run]


def _without_chunks(kind: WorkerKind) -> WorkerKind:
    return replace(kind, step_tokens=0, gap_growth=0)
