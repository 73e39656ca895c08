"""What one worker serves in each pool. Pools are judged apart, so that few of the many pairs need to be simulated."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from kvbaton.planner import space
from kvbaton.planner.estimate import colocated_rate, decode_rate, prefill_rate
from kvbaton.planner.goodput import USUAL_SHARE, Result, Scenario
from kvbaton.planner.layout import Layout, WorkerKind
from kvbaton_core.registry.interface import Role

_MOST_ASIDE = 4
_LUCK = 1.5  # times the share of its even rate that the best layout reaches: the most that another is hoped to
_LEAST_HOPED_SHARE = 0.7


class PoolRates(NamedTuple):
    """The requests/s that one worker of each pool serves. Colocated workers need no prefill pool."""

    prefill: float
    decode: float

    def of(self, layout: Layout) -> float:
        """Returns the rate of a layout of such workers."""
        return min(layout.prefill * self.prefill if layout.is_split else math.inf, layout.decode * self.decode)


def families(scenario: Scenario, kinds: Sequence[WorkerKind]) -> list[Layout]:
    """Returns the choices of kinds that are worth a search, each as a layout with one worker in a pool.

    Kinds that differ only in how they spread the experts have the same memory and links, so the estimate picks one.
    """
    alike: dict[object, list[Layout]] = {}
    for family in [Layout(1, 1, *pair) for pair in space.pairs(kinds)] + [Layout.colocated(1, kind) for kind in kinds]:
        pools = family.prefill_kind, family.decode_kind
        shapes = ((kind.name, kind.kv_format, kind.replicas) for kind in pools)
        alike.setdefault((family.is_split, not family.unservable, *shapes), []).append(family)
    return [max(group, key=lambda family: _even_rates(scenario, family)) for group in alike.values()]


def most_to_try(families: Sequence[Layout], is_aside: bool) -> int:
    """Returns how many layouts a search may try: one for each kind in each pool, or a few beside another search."""
    kinds = {pool for family in families for pool in _pools(family)}
    return min(len(kinds), _MOST_ASIDE) if is_aside else len(kinds)


class Capacities:
    """The rates of workers, as some results show them. The results are all split or all colocated, the best first."""

    def __init__(self, scenario: Scenario, results: Sequence[Result]) -> None:
        self._scenario = scenario
        self._results = [result for result in results if result.goodput]
        self._served: dict[tuple[Role, WorkerKind], float] = {}
        self._limits: set[tuple[Role, WorkerKind]] = set()  # those that have been a bottleneck
        fixed = [result for result in results if result.layout.placement != "auto"]  # which lends work across pools
        for result in fixed:
            for pool, workers in _pools(result.layout).items():
                self._served[pool] = max(self._served.get(pool, 0.0), result.goodput / workers)
                if pool[0] == result.bottleneck.pool:
                    self._limits.add(pool)
        self._share = next((self._share_of(result) for result in fixed if result.goodput), USUAL_SHARE)

    def at_best(self, family: Layout) -> PoolRates:
        """Returns the rates if the workers that have not been a bottleneck did as well as can be hoped."""
        return self._rates(family, min(max(_LUCK * self._share, _LEAST_HOPED_SHARE), 1.0))

    def expected(self, family: Layout) -> PoolRates:
        """Returns the rates if those workers reached the share of their even rate that the best layout does."""
        return self._rates(family, self._share)

    def guess(self, layout: Layout) -> tuple[float, float | None]:
        """Returns a guess at the layout's goodput and steepness, from the result that is most like it."""

        def distance(result: Result) -> tuple[bool, int, float]:
            other = result.layout
            pairs = (layout.prefill_kind, other.prefill_kind), (layout.decode_kind, other.decode_kind)
            shares = [each.prefill / (each.prefill + each.decode) for each in (layout, other)]
            unlike = sum((ours.kv_format != theirs.kv_format) + (ours != theirs) for ours, theirs in pairs)
            return layout.placement != other.placement, unlike, abs(shares[0] - shares[1])

        if not (near := min(self._results, key=distance, default=None)):
            return USUAL_SHARE * self._scenario.estimate(layout), None
        if layout.placement == "split" and near.layout != layout:
            return self.expected(layout).of(layout), near.steepness
        return self._share_of(near) * self._scenario.estimate(layout), near.steepness

    def _share_of(self, result: Result) -> float:
        return result.goodput / self._scenario.estimate(result.layout)

    def _rates(self, family: Layout, share: float) -> PoolRates:
        def rate(pool: tuple[Role, WorkerKind], even_rate: float) -> float:
            served = self._served.get(pool, 0.0)
            return served if pool in self._limits else max(served, share * even_rate)

        even = _even_rates(self._scenario, family)
        return PoolRates(
            rate(("prefill", family.prefill_kind), even.prefill), rate(("decode", family.decode_kind), even.decode)
        )


def _even_rates(scenario: Scenario, family: Layout) -> PoolRates:
    request, tpot = scenario.mean_request(family), scenario.targets.tpot
    if not family.is_split:
        return PoolRates(math.inf, colocated_rate(family.decode_kind, request, tpot))
    return PoolRates(prefill_rate(family.prefill_kind, request), decode_rate(family.decode_kind, request, tpot))


def _pools(layout: Layout) -> dict[tuple[Role, WorkerKind], int]:
    """Returns the number of workers in each of the layout's pools."""
    decode: dict[tuple[Role, WorkerKind], int] = {("decode", layout.decode_kind): layout.decode}
    return {("prefill", layout.prefill_kind): layout.prefill, **decode} if layout.is_split else decode
