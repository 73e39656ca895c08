"""The link speed at which splitting starts to pay."""

from kvbaton.planner.goodput import RESOLUTION, Result
from kvbaton.planner.notation import describe
from kvbaton.planner.report.plan import Plan, band
from kvbaton.planner.report.projection import METHOD, Projection
from kvbaton.planner.space import cost
from kvbaton.reports.report import Lines, Section, Series, figure

_GIGABIT = 1e9 / 8  # in bytes
_GIGABITS = [each * 10**power for power in range(-3, 4) for each in (1, 1.5, 2, 2.5, 3, 4, 5, 6, 8)]
_SHOWN_FROM = 0.05  # of what an unlimited link gives
Curve = list[tuple[float, float]]
"""Pairs of Gb/s for each device, and the goodput at the cost of the simulated split layout."""


def link_section(plan: Plan, projection: Projection) -> Section | None:
    split, colocated = projection.leader, plan.leader(split=False)
    found = zip(_GIGABITS, projection.by_link([gigabits * _GIGABIT for gigabits in _GIGABITS]), strict=True)
    if not (curve := [(gigabits, cost(split.layout) * best.efficiency) for gigabits, best in found if best]):
        return None

    def first_at(goodput: float) -> float | None:
        return next((gigabits for gigabits, reached in curve if reached >= goodput), None)

    most = curve[-1][1]
    enough, level, wins = first_at(most / RESOLUTION) or _GIGABITS[-1], None, None
    answer = f"More than {figure(enough)} Gb/s for each device adds little to a split layout."
    if colocated and colocated.goodput:
        rival, error = _at_cost_of(split, colocated), band(split, colocated)
        level, wins = first_at(rival), first_at(rival * (1 + error))
        answer = f"{_comparison(level, wins, most / rival, error)} {answer}"
    elif not split.goodput:
        answer = f"Split layouts begin to meet the targets at {figure(curve[0][0])} Gb/s. {answer}"
    if plan.best and plan.best.layout.placement == "auto":
        answer += " That is for a fixed split, and `auto` splits only the requests that gain."
    curve = [(speed, goodput) for speed, goodput in curve if goodput >= _SHOWN_FROM * most and speed <= 10 * enough]
    speeds = {"level": level, "wins": wins, "enough": enough}
    data = {f"{name}_gb_per_second": gigabits and gigabits / 8 for name, gigabits in speeds.items()}
    points = [{"gb_per_second": gigabits / 8, "goodput_rps": goodput} for gigabits, goodput in curve]
    is_worth_splitting = level or (plan.best and plan.best.layout.is_split)
    plots = [_plot(curve, split, colocated)] if is_worth_splitting else []
    return Section("The link (estimated)", answer, METHOD, plots, data=data | {"points": points})


def _at_cost_of(result: Result, other: Result) -> float:
    return other.goodput * cost(result.layout) / cost(other.layout)


def _comparison(level: float | None, wins: float | None, most_share: float, error: float) -> str:
    if not level:
        inside = ", which is inside the error band" * (1 / most_share - 1 <= error)
        return f"No link makes a fixed split pay: at best it serves {1 - most_share:.0%} less than colocated{inside}."
    draws = f"Splitting draws level with colocated at {figure(level)} Gb/s for each device"
    if not wins:
        return f"{draws}, but no link makes it win by more than the error band."
    return f"{draws}, and wins by more than the error band from {figure(wins)}."


def _plot(curve: Curve, split: Result, colocated: Result | None) -> Lines:
    kind, level = split.layout.decode_kind, None
    simulated = [(kind.link.bytes_per_second / kind.devices / _GIGABIT, split.goodput)]
    series = [
        Series("best split layout", curve),
        Series(f"{describe(split.layout)},\nas simulated", simulated, [split.goodput * split.layout.error], False),
    ]
    if colocated:
        scaled = ",\nscaled to the same cost" * (cost(colocated.layout) != cost(split.layout))
        level = describe(colocated.layout) + scaled, _at_cost_of(split, colocated)
    return Lines("Goodput by link speed", "Gb/s for each device", "requests/s", series, level, log_x=True)
