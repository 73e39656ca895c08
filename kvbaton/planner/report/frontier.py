"""What it costs to give each user more tokens per second, split and colocated."""

from itertools import groupby
from operator import itemgetter
from typing import Any

from kvbaton.planner.notation import describe
from kvbaton.planner.report.plan import Plan
from kvbaton.planner.report.projection import METHOD, Projected, Projection
from kvbaton.reports.report import Column, Lines, Section, Series, Table, figure

Point = dict[str, Any]
_SPEED = "tokens_per_second_per_user"
_PRICE, _DEVICES = "cost_per_million_output_tokens", "gpus_per_thousand_output_tokens_per_second"
_UNITS = {_PRICE: "price of a million output tokens", _DEVICES: "devices for 1,000 output tokens/s"}
_TIMES_TARGET = (0.5, 0.7, 1, 1.4, 2, 3, 4, 6, 8)
_MOST_COST = 10  # times the least; beyond that, workers are nearly idle


def frontier_section(plan: Plan, projections: dict[str, Projection]) -> Section | None:
    target, key = plan.scenario.targets.tpot, _PRICE if plan.shown.layout.price else _DEVICES
    tpots = [target / times for times in _TIMES_TARGET]
    points = [
        _point(plan, tpot, projected)
        for projection in projections.values()
        for tpot, projected in zip(tpots, projection.by_tpot(tpots), strict=True)
        if projected
    ]
    if not points or plan.traffic.summary["mean_output_tokens"] <= 1:
        return None
    most = _MOST_COST * min(point[key] for point in points)
    points = [point for point in points if point[key] <= most or point[_SPEED] <= 1 / target]
    answer = _answer(points, key, 1 / target, compares=len(projections) > 1)
    if (best := plan.best) and best.layout.placement == "auto":
        points.append(_point(plan, target, Projected(best.layout, best.goodput)))
        answer += f" `auto` was simulated at the target alone, where it takes {figure(points[-1][key])}."
    columns = (
        Column(_SPEED, "tokens/s for\neach user", "figure"),
        Column("tpot_ms", "TPOT\nms", "figure"),
        Column("layout", "best layout of each placement"),
        Column("goodput_rps", "goodput\nreq/s", "figure"),
        Column(key, _UNITS[key].replace(" output", "\noutput"), "figure"),
    )
    table = Table("Frontier", columns, sorted(points, key=itemgetter(_SPEED, key)), most_shown=0)
    return Section("Cost and speed (estimated)", answer, METHOD, [_plot(points, key)], table, {"points": points})


def _point(plan: Plan, tpot: float, projected: Projected) -> Point:
    layout, tokens_per_second = projected.layout, projected.goodput * plan.traffic.summary["mean_output_tokens"]
    return {
        "placement": layout.placement,
        _SPEED: 1 / tpot,
        "tpot_ms": 1000 * tpot,
        "layout": describe(layout),
        "goodput_rps": projected.goodput,
        "error": layout.error,
        _DEVICES: 1000 * layout.devices / tokens_per_second,
        _PRICE: layout.price and 1e6 * layout.price / 3600 / tokens_per_second,
    }


def _answer(points: list[Point], key: str, target_speed: float, compares: bool) -> str:
    """Returns what more speed costs, and where splitting wins."""
    ordered = sorted(points, key=itemgetter(_SPEED, key))
    by_speed = {speed: list(alike) for speed, alike in groupby(ordered, itemgetter(_SPEED))}  # each cheapest first
    fastest = max(by_speed)
    quoted = [speed for speed in by_speed if speed == fastest or round(speed / target_speed, 3) in (1, 2)]
    first, *others = (f"{figure(by_speed[speed][0][key])} at {figure(speed)}" for speed in quoted)
    answer = ", ".join([f"{_UNITS[key].capitalize()}: {first} tokens/s for each user", *others]) + "."

    def split_wins(cheapest: Point, *dearer: Point) -> bool:
        is_beaten = (each[key] / cheapest[key] - 1 > max(each["error"], cheapest["error"]) for each in dearer)
        return cheapest["placement"] == "split" and all(is_beaten)

    if not compares:
        return answer
    if wins := [figure(speed) for speed, alike in by_speed.items() if split_wins(*alike)]:
        return f"{answer} Splitting is cheaper by more than the error band at {', '.join(wins)} tokens/s."
    return f"{answer} At none of these speeds is splitting cheaper by more than the error band."


def _plot(points: list[Point], key: str) -> Lines:
    series = []
    for placement, alike in groupby(points, itemgetter("placement")):
        own = list(alike)
        margins = [point[key] * point["error"] for point in own]
        series.append(Series(placement, [(point[_SPEED], point[key]) for point in own], margins))
    return Lines("Cost by speed", "tokens/s for each user (1 / the TPOT target)", _UNITS[key], series)
