"""The link speed at which splitting starts to pay."""

from kvbaton.planner.goodput import RESOLUTION
from kvbaton.planner.notation import describe
from kvbaton.planner.report.plan import Plan, band, cost
from kvbaton.planner.report.projection import METHOD, Projection
from kvbaton.reports.report import Lines, Section, Series, figure

_GIGABIT = 1e9 / 8  # in bytes
_GIGABITS = [each * 10**power for power in range(-3, 4) for each in (1, 1.5, 2, 2.5, 3, 4, 5, 6, 8)]
_SHOWN_FROM = 0.05  # of what an unlimited link gives


def link_section(plan: Plan, projection: Projection) -> Section | None:
    if not (split := plan.leader(split=True)):
        return None
    colocated, size = plan.leader(split=False), cost(split.layout)
    found = projection.by_link([gigabits * _GIGABIT for gigabits in _GIGABITS])
    curve = [(gigabits, size * each.efficiency) for gigabits, each in zip(_GIGABITS, found, strict=True) if each]
    if not curve:
        return None
    most = curve[-1][1]

    def first_over(goodput: float) -> float | None:
        return next((gigabits for gigabits, reached in curve if reached >= goodput), None)

    rival = size * colocated.goodput / cost(colocated.layout) if colocated else 0.0
    level = first_over(rival) if rival else None
    wins = first_over(rival * (1 + band(split, colocated))) if colocated and rival else None
    enough = first_over(most / RESOLUTION) or _GIGABITS[-1]
    if not rival:
        answer = f"Split layouts need {figure(enough)} Gb/s for each device, and a faster link adds little."
    elif not level:
        answer = f"No link makes splitting pay: with any, it serves about {1 - most / rival:.0%} less than colocated."
    else:
        answer = f"Splitting draws level with colocated at {figure(level)} Gb/s for each device, and "
        answer += (
            f"wins beyond the error band from {figure(wins)}."
            if wins
            else "no link makes it win beyond the error band."
        )
        answer += f" More than {figure(enough)} Gb/s adds little."
    shown = [
        (gigabits, goodput) for gigabits, goodput in curve if goodput >= _SHOWN_FROM * most and gigabits <= 10 * enough
    ]
    kind = split.layout.decode_kind
    simulated = [(kind.link.bytes_per_second / kind.devices / _GIGABIT, split.goodput)]
    series = [
        Series("best split layout", shown),
        Series("as simulated", simulated, [split.goodput * split.layout.error], joined=False),
    ]
    same_size = "" if not colocated or cost(colocated.layout) == size else ",\nscaled to the same cost"
    line = (describe(colocated.layout) + same_size, rival) if colocated else None
    plot = Lines("Goodput by link speed", "Gb/s for each device", "requests/s", series, line, log_x=True)
    speeds = {"level": level, "wins": wins, "enough": enough}
    data = {f"{name}_gb_per_second": gigabits and gigabits / 8 for name, gigabits in speeds.items()}
    points = [{"gb_per_second": gigabits / 8, "goodput_rps": goodput} for gigabits, goodput in shown]
    return Section("The link", answer, METHOD, [plot], data=data | {"points": points})
