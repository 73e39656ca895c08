"""What it costs to give each user more tokens per second, split and colocated."""

from typing import Any

from kvbaton.planner.notation import describe
from kvbaton.planner.report.plan import Plan
from kvbaton.planner.report.projection import METHOD, Projected, Projection
from kvbaton.reports.report import Column, Lines, Section, Series, Table, figure

_SPEEDS = (0.5, 0.7, 1, 1.4, 2, 3, 4, 6, 8)  # times the target's tokens per second
_MOST_COST = 10  # times the least; beyond that, workers are nearly idle
_SPLIT = {"colocated": False, "split": True}


def frontier_section(plan: Plan, projection: Projection) -> Section | None:
    tpots = [plan.scenario.targets.tpot / times for times in _SPEEDS]
    points = [
        _point(plan, placement, tpot, projected)
        for placement, split in _SPLIT.items()
        for tpot, projected in zip(tpots, projection.by_tpot(split, tpots), strict=True)
        if projected
    ]
    if not points or plan.traffic.summary["mean_output_tokens"] <= 1:
        return None
    if plan.shown.layout.price:
        key, unit = "cost_per_million_output_tokens", "price of a million output tokens"
    else:
        key, unit = "gpus_per_thousand_output_tokens_per_second", "devices for 1,000 output tokens/s"
    least = min(point[key] for point in points)
    points = [point for point in points if point[key] <= _MOST_COST * least or point["tpot_ms"] >= 999 * tpots[2]]
    series = []
    for placement in _SPLIT:
        if own := [point for point in points if point["placement"] == placement]:
            line = [(point["tokens_per_second_per_user"], point[key]) for point in own]
            series.append(Series(placement, line, [point[key] * point["error"] for point in own]))
    columns = (
        Column("tokens_per_second_per_user", "tokens/s for\neach user", "figure"),
        Column("tpot_ms", "TPOT\nms", "figure"),
        Column("layout", "best layout of each placement"),
        Column("goodput_rps", "goodput\nreq/s", "figure"),
        Column(key, unit.replace(" output", "\noutput"), "figure"),
    )
    rows = sorted(points, key=lambda point: (-point["tpot_ms"], point[key]))
    plot = Lines("Cost by speed", "tokens/s for each user (1 / the TPOT target)", unit, series)
    table = Table("Frontier", columns, rows, most_shown=0)
    return Section("Cost and speed", _answer(plan, rows, key, unit), METHOD, [plot], table, {"points": points})


def _point(plan: Plan, placement: str, tpot: float, projected: Projected) -> dict[str, Any]:
    layout, tokens_per_second = projected.layout, projected.goodput * plan.traffic.summary["mean_output_tokens"]
    return {
        "placement": placement,
        "tokens_per_second_per_user": 1 / tpot,
        "tpot_ms": 1000 * tpot,
        "layout": describe(layout),
        "goodput_rps": projected.goodput,
        "error": layout.error,
        "gpus_per_thousand_output_tokens_per_second": 1000 * layout.devices / tokens_per_second,
        "cost_per_million_output_tokens": layout.price and 1e6 * layout.price / 3600 / tokens_per_second,
    }


def _answer(plan: Plan, rows: list[dict[str, Any]], key: str, unit: str) -> str:
    """Returns what more speed costs, and where splitting wins. `rows` are slowest first, then cheapest first."""
    by_speed: dict[float, list[dict[str, Any]]] = {}
    for row in rows:
        by_speed.setdefault(row["tokens_per_second_per_user"], []).append(row)
    target = 1 / plan.scenario.targets.tpot
    quoted = [speed for speed in by_speed if round(speed / target, 3) in (1, 2, 4)] or list(by_speed)[-1:]
    costs = [f"{figure(by_speed[speed][0][key])} at {figure(speed)}" for speed in quoted]
    answer = f"{unit.capitalize()}: {costs[0]} tokens/s for each user{''.join(f', {each}' for each in costs[1:])}."
    if len(plan.leaders) < 2:
        return answer

    def split_wins(cheapest: dict[str, Any], *others: dict[str, Any]) -> bool:
        beaten = (each[key] / cheapest[key] - 1 > max(each["error"], cheapest["error"]) for each in others)
        return cheapest["placement"] == "split" and all(beaten)

    if wins := [figure(speed) for speed, points in by_speed.items() if split_wins(*points)]:
        return f"{answer} Splitting is cheaper by more than the error band at {', '.join(wins)} tokens/s."
    return f"{answer} At no speed up to {figure(max(by_speed))} is splitting cheaper by more than the error band."
