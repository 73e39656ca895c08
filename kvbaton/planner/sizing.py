"""Finds the cheapest layout for a rate: the lowest price if there are prices, or else the fewest devices."""

import math
from collections.abc import Callable, Sequence

from kvbaton.planner import space
from kvbaton.planner.estimate import colocated_rate, decode_rate, prefill_rate
from kvbaton.planner.goodput import Result, Scenario, measure
from kvbaton.planner.layout import CELL_WORKERS, Layout, WorkerKind
from kvbaton.planner.search import WAVE, other_chunks
from kvbaton.planner.trials import Trials
from kvbaton_core.settings import MOST_WORKERS

_MOST_GROWTH = 4  # in one move
_MOST_MOVES = 12


def cheapest_for_rate(
    trials: Trials, kinds: Sequence[WorkerKind], rate: float, on_result: Callable[[Result], None]
) -> list[Result]:
    """Returns the layouts that serve the rate, cheapest first, and then those that fall short."""
    results: dict[Layout, Result] = {}

    def fit(starts: list[Layout], long_run: bool) -> None:
        def keep(found: list[Result]) -> None:
            for result in found:
                if result.layout not in results or not results[result.layout].long_run:
                    results[result.layout] = result
                on_result(result)

        calls = [(start, rate, results[start].goodput if start in results else 0.0, long_run) for start in starts]
        trials.map(_fit, calls, keep)

    def ranked(split: bool | None = None) -> list[Result]:
        chosen = [result for result in results.values() if split in (None, result.layout.is_split)]
        return sorted(chosen, key=lambda each: _order(each, rate))

    def enough(split: bool) -> list[Result]:
        return [result for result in ranked(split) if result.goodput >= rate]

    def could_win(layout: Layout) -> bool:
        return all(_cost(layout) <= _cost(rival.layout) for rival in enough(layout.is_split))

    families = [Layout(1, 1, *pair) for pair in space.pairs(kinds)] + [Layout.colocated(1, kind) for kind in kinds]
    starts = sorted((_least(trials.scenario, family, rate) for family in families), key=_cost)
    while starts:
        fit(starts[:WAVE], long_run=False)
        starts = list(filter(could_win, starts[WAVE:]))
    chunks = [other for leader in ranked(split=False)[:1] for other in other_chunks(leader, both_ways=True)]
    while True:
        chunks += [other for result in ranked(split=False) for other in other_chunks(result)]
        tried = {layout.decode_kind for layout in results if not layout.is_split}
        fresh = dict.fromkeys(_least(trials.scenario, each, rate) for each in chunks if each.decode_kind not in tried)
        if not (starts := [start for start in fresh if could_win(start)]):
            break
        fit(starts, long_run=False)
    while leaders := [each.layout for split in (True, False) for each in enough(split)[:1] if not each.long_run]:
        fit(leaders, long_run=True)
    return ranked()


def _order(result: Result, rate: float) -> tuple[float, ...]:
    if result.goodput >= rate:
        return 0, _cost(result.layout), not result.long_run, -result.goodput
    return 1, -result.goodput, -result.figures["attainment"]


def _cost(layout: Layout) -> float:
    return layout.price or layout.devices


def _least(scenario: Scenario, family: Layout, rate: float) -> Layout:
    """Returns the smallest layout of the family that would serve the rate if requests came evenly."""
    request, tpot = scenario.mean_request(family), scenario.targets.tpot

    def workers(each: float) -> int:
        return min(math.ceil(rate / each), MOST_WORKERS)

    if not family.is_split:
        return family.resized(0, workers(colocated_rate(family.decode_kind, request, tpot)))
    prefill, decode = prefill_rate(family.prefill_kind, request), decode_rate(family.decode_kind, request, tpot)
    return family.resized(workers(prefill), workers(decode))


def _fit(scenario: Scenario, start: Layout, rate: float, guess: float, long_run: bool) -> list[Result]:
    """Grows the pool that holds it back until it serves the rate, then shrinks each pool while it still does."""
    best = measure(scenario, start, guess, long_run)
    tried = {start: best}

    def attempt(layout: Layout) -> Result:
        if layout not in tried:
            share = best.goodput / scenario.estimate(best.layout)
            tried[layout] = measure(scenario, layout, share * scenario.estimate(layout), long_run)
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
