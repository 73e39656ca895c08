"""What one worker serves in each pool. Pools are judged apart, so that few of the many pairs need to be simulated."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvbaton.planner import space
from kvbaton.planner.estimate import colocated_rate, decode_rate, prefill_rate
from kvbaton.planner.goodput import USUAL_SHARE, Result, Scenario
from kvbaton.planner.layout import Layout, WorkerKind
from kvbaton_core.registry.interface import Role

_MOST_ASIDE = 4
_LUCK = 1.5  # times the share of its even rate that a pool has reached: the most that another kind is hoped to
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
        self._shares: dict[Role, float] = {}  # of its even rate: the most that any kind has reached in each pool
        for result in (each for each in results if each.layout.placement != "auto"):  # which lends work across pools
            even = _even_rates(scenario, result.layout)._asdict()
            for (role, kind), workers in _pools(result.layout).items():
                served = result.goodput / workers
                self._served[role, kind] = max(self._served.get((role, kind), 0.0), served)
                self._shares[role] = max(self._shares.get(role, 0.0), served / even[role])
                if role == result.bottleneck.pool:
                    self._limits.add((role, kind))
        for role in self._shares.keys() - {role for role, _ in self._limits}:  # it may have had much to spare
            self._shares[role] = max(self._shares[role], USUAL_SHARE)

    def at_best(self, family: Layout) -> PoolRates:
        """Returns the rates if the workers that have not been a bottleneck did as well as can be hoped."""
        return self._rates(family, lambda share: min(max(_LUCK * share, _LEAST_HOPED_SHARE), 1.0))

    def expected(self, family: Layout) -> PoolRates:
        """Returns the rates if those workers reached the share of their even rate that others have in that pool."""
        return self._rates(family, lambda share: share)

    def promise(self, layout: Layout) -> float:
        """Returns the expected rate, less the share of the allowed misses that go to requests too long for a pool."""
        scenario = self._scenario
        too_long = max(scenario.mean_request(Layout.colocated(1, kind)).too_long for _, kind in _pools(layout))
        return self.expected(layout).of(layout) * (1 - too_long / max(1 - scenario.targets.attainment, 1e-9))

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
        return near.goodput * self._scenario.estimate(layout) / self._scenario.estimate(near.layout), near.steepness

    def _rates(self, family: Layout, hoped: Callable[[float], float]) -> PoolRates:
        def rate(pool: tuple[Role, WorkerKind], even_rate: float) -> float:
            served, share = self._served.get(pool, 0.0), self._shares.get(pool[0]) or USUAL_SHARE
            return served if pool in self._limits else max(served, hoped(share) * even_rate)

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
