"""The best layout under another TPOT target or link speed, for which there is no time to search again."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvbaton.planner import space
from kvbaton.planner.goodput import Result
from kvbaton.planner.layout import Layout, WorkerKind
from kvbaton.planner.report.plan import Plan
from kvbaton.planner.report.scaled_estimate import Sample, ScaledEstimate, light_run
from kvbaton.planner.space import cost
from kvbaton.planner.trials import Trials

METHOD = (
    "Estimated in closed form, and scaled to the simulated leaders: at their goodput, and in two short runs each at "
    "lighter loads. It is rougher than the error band, so check a point with --layout."
)
_LIGHT_LOADS = (0.25, 0.6)  # of the goodput


class Projected(NamedTuple):
    layout: Layout
    goodput: float

    @property
    def efficiency(self) -> float:
        """The goodput for each device, or for each unit of price."""
        return self.goodput / cost(self.layout)


class Projection:
    """Projects the layouts of one placement that can be served, at the plan's size. `results` are those simulated."""

    def __init__(self, plan: Plan, results: list[Result], light_runs: list[Sample]) -> None:
        self.leader, self._tpot = results[0], plan.scenario.targets.tpot
        bests = {_family(result.layout): result for result in reversed(results)}
        self._held_by_link = {family for family, best in bests.items() if best.bottleneck.name == "link"}
        self._estimate = ScaledEstimate(plan.scenario, self.leader, light_runs)
        self._corrections = dict(self._candidates(plan, results))

    def by_tpot(self, tpots: Sequence[float]) -> list[Projected | None]:
        """Returns the best layout under each TPOT target, or None where none meets it."""
        by_layout = [
            [Projected(layout, correction * goodput) for goodput in self._estimate.goodputs(layout, tpots)]
            for layout, correction in self._corrections.items()
        ]
        return [_best(options) for options in zip(*by_layout, strict=True)]

    def by_link(self, speeds: Sequence[float]) -> list[Projected | None]:
        """Returns the best layout at each speed, in bytes/s for each device."""

        def at(layout: Layout, speed: float) -> Projected:
            kind, correction = layout.decode_kind, self._corrections[layout]
            is_held = not self._held_by_link.isdisjoint({_family(layout), _family(self.leader.layout)})
            if is_held and speed > kind.link.bytes_per_second / kind.devices:
                correction = max(1, correction)  # what was simulated no longer bounds it
            return Projected(layout, correction * self._estimate.goodputs(layout, [self._tpot], speed)[0])

        # The best at some of the speeds are nearly the best between them.
        winners = [_best([at(layout, speed) for layout in self._corrections]) for speed in speeds[::-3]]
        layouts = dict.fromkeys([self.leader.layout, *(winner.layout for winner in winners if winner)])
        return [_best([at(layout, speed) for layout in layouts]) for speed in speeds]

    def _candidates(self, plan: Plan, results: list[Result]) -> Iterator[tuple[Layout, float]]:
        """Yields each layout, with the factor that holds it to what its kinds of worker were simulated to serve."""
        leader, efficiencies = self.leader, dict[Layout, float]()
        for result in results:
            family = _family(result.layout)
            efficiencies[family] = max(efficiencies.get(family, 0), result.goodput / cost(result.layout))
        layouts = [result.layout for result in results]
        if not plan.is_named:
            size = max(cost(each.layout) for each in plan.leaders)
            budget = plan.budget or (space.Budget(price=size) if leader.layout.price else space.Budget(int(size)))
            families = [*efficiencies, *_untried_families(plan.kinds, efficiencies)]
            layouts = [leader.layout, *(layout for family in families for layout in space.spending(family, budget))]
        for layout in layouts:
            simulated = cost(layout) * efficiencies.get(_family(layout), leader.goodput / cost(leader.layout))
            if not (estimated := self._estimate.goodputs(layout, [self._tpot])[0]):
                yield layout, 1.0
            elif layout == leader.layout:
                yield layout, leader.goodput / estimated
            else:
                yield layout, min(1.0, simulated / estimated)


def project(plan: Plan, trials: Trials) -> dict[str, Projection]:
    """Returns a projection for colocated layouts and for fixed splits, of those that the plan has."""
    servable = [result for result in plan.results if not result.layout.unservable]
    groups = {name: [each for each in servable if each.layout.placement == name] for name in ("colocated", "split")}
    leaders = [results[0] for results in groups.values() if results]
    # Where the link holds a leader back, its runs say little about its workers.
    telling = [leader for leader in leaders if leader.goodput and leader.bottleneck.name != "link"]
    calls = [(leader.layout, share * leader.goodput) for leader in telling for share in _LIGHT_LOADS]
    runs = trials.map(light_run, calls, lambda _: None)
    return {
        placement: Projection(plan, results, [run for run in runs if run.layout.placement == placement])
        for placement, results in groups.items()
        if results
    }


def _family(layout: Layout) -> Layout:
    """Returns the layout with one worker in each pool."""
    return layout.resized(int(layout.is_split), 1)


def _untried_families(kinds: list[WorkerKind], tried: dict[Layout, float]) -> list[Layout]:
    """Returns the families that the search passed over, since larger workers may be needed for a lower TPOT."""

    def hardware(layout: Layout) -> tuple[object, ...]:
        return tuple((kind.name, kind.parallelism) for kind in (layout.prefill_kind, layout.decode_kind))

    if next(iter(tried)).is_split:
        # Only a simulation shows whether a prefill worker meets the TTFT target, and one as large as decode's does.
        proven = {family.prefill_kind for family, efficiency in tried.items() if efficiency}
        pairs = [(prefill, decode) for prefill, decode in space.pairs(kinds) if prefill in proven or prefill is decode]
        families = [Layout(1, 1, *pair) for pair in pairs]
    else:
        families = [Layout.colocated(1, kind) for kind in kinds]
    known = set(map(hardware, tried))
    return [family for family in families if not family.unservable and hardware(family) not in known]


def _best(options: Sequence[Projected]) -> Projected | None:
    return max((each for each in options if each.goodput), key=lambda each: each.efficiency, default=None)
