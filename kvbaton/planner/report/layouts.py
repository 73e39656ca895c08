"""The table of layouts, their JSON, and the plots of where each one fails."""

from typing import Any

from kvbaton.planner.goodput import Result
from kvbaton.planner.layout import WorkerKind
from kvbaton.planner.link import link_json
from kvbaton.planner.notation import describe
from kvbaton.planner.report.plan import Plan, cost_text
from kvbaton.reports.report import Bar, Bars, Column, Lines, Plot, Section, Series, Table
from kvbaton.reports.shared import token_costs

_COLUMNS = (
    Column("layout", "layout"),
    Column("gpus", "devices", ","),
    Column("price_per_hour", "price/h", ",.2f"),
    Column("goodput_rps", "goodput\nreq/s", "figure"),
    Column("error", "error\n±", ".0%"),
    Column("ttft_p90_ms", "TTFT\np90 ms", ",.0f"),
    Column("tpot_p90_ms", "TPOT\np90 ms", ",.1f"),
    Column("bottleneck", "bottleneck"),
    Column("run", "run"),
    Column("standing", ""),
)
_UNSERVABLE = "cannot be served"
_GROUPS = ("colocated", "split", "auto", _UNSERVABLE)
_MOST_SHOWN = 12
_BELOW_GOAL = 20  # percentage points that the plot of attainment shows


def layouts_table(plan: Plan) -> Table:
    return Table("Layouts", _COLUMNS, [_row(plan, result) for result in plan.ranked], most_shown=_MOST_SHOWN)


def layouts_json(plan: Plan) -> list[dict[str, Any]]:
    return [_row(plan, result) | _details(result) for result in plan.ranked]


def failures_section(plan: Plan) -> Section | None:
    if not any(result.goodput for result in plan.results):
        return None
    leaders, goal = plan.leaders or plan.results[:1], plan.scenario.targets.attainment
    shown = [result for number, result in enumerate(plan.ranked) if number < _MOST_SHOWN or result in leaders]
    plots: list[Plot] = [_goodput_plot(plan, shown)]
    if any(share < goal for leader in leaders for _, share in leader.attainment):  # or its lines would be flat
        plots.append(_attainment_plot(plan, leaders))
    return Section("Where each layout fails", "", "", plots)


def _row(plan: Plan, result: Result) -> dict[str, Any]:
    layout, figures = result.layout, result.figures
    return {
        "layout": describe(layout),
        "placement": layout.placement,
        "prefill": layout.prefill,
        "decode": layout.decode,
        "prefill_gpu": layout.prefill_kind.device if layout.prefill else None,
        "decode_gpu": layout.decode_kind.device,
        "tensor_parallel": layout.decode_kind.parallelism.tensor,
        "step_tokens": layout.decode_kind.step_tokens,
        "gpus": layout.devices,
        "goodput_rps": result.goodput,
        "error": layout.error,
        "ttft_p90_ms": (figures["ttft_ms"] or {}).get("p90"),
        "tpot_p90_ms": (figures["tpot_ms"] or {}).get("p90"),
        "cache_hit_rate": figures["cache_hit_rate"],
        "bottleneck": result.bottleneck.name,
        "run": "long" if result.long_run else "short",
        "standing": _standing(plan, result),
        "unservable": layout.unservable,
        "price_per_hour": layout.price,
        **token_costs(layout.price, plan.served_rate(result), plan.traffic.summary),
    }


def _standing(plan: Plan, result: Result) -> str:
    if result.layout.unservable:
        return _UNSERVABLE
    if result is plan.best:
        return "recommended"
    return "tie" if plan.best and plan.is_tie(plan.best, result) else ""


def _details(result: Result) -> dict[str, Any]:
    layout = result.layout
    return {
        "goodput_band_rps": [result.goodput * (1 - layout.error), result.goodput * (1 + layout.error)],
        "prefill_worker": _worker_json(layout.prefill_kind) if layout.is_split else None,
        "decode_worker": _worker_json(layout.decode_kind),
        "bottleneck_detail": result.bottleneck.detail,
        "link": link_json(layout.decode_kind) if layout.is_split else None,
        "restored_rate": result.figures["restored_rate"],
        "phases_ms": result.figures["phases_ms"],
        "attainment_by_rate": [{"rate_rps": rate, "attainment": share} for rate, share in result.attainment],
    }


def _worker_json(kind: WorkerKind) -> dict[str, Any]:
    sizes = {f"{name}_parallel": size for name, size in kind.parallelism._asdict().items()}
    return {"gpus": kind.devices, **sizes, "step_tokens": kind.step_tokens, "gap_growth": kind.gap_growth or None}


def _goodput_plot(plan: Plan, results: list[Result]) -> Bars:
    sizes_differ = len({cost_text(result.layout) for result in results}) > 1

    def bar(result: Result) -> Bar:
        layout = result.layout
        size = f"{layout.price:,.2f} an hour" if layout.price else cost_text(layout)
        name = describe(layout) + f" ({size})" * sizes_differ
        group = _UNSERVABLE if layout.unservable else layout.placement
        return Bar(name, result.goodput, result.goodput * layout.error, group, result.bottleneck.name)

    level, bars = ("asked for", plan.rate) if plan.rate else None, list(map(bar, results))
    return Bars("Goodput, and what limits it", "requests/s, with the error band", bars, _GROUPS, level)


def _attainment_plot(plan: Plan, results: list[Result]) -> Lines:
    """Plots attainment by rate. Where a layout fails by saturating, which no finite run shows, it drops to nothing."""
    goal, series = 100 * plan.scenario.targets.attainment, []
    for result in results:
        runs = [(rate, 100 * share) for rate, share in result.attainment]
        points = [(rate, share) for rate, share in runs if rate <= result.goodput * 1.0001 or share < goal] or runs
        series.append(Series(f"{describe(result.layout)}\n({cost_text(result.layout)})", points))
        if (last := points[-1])[1] >= goal:
            drop = [last, (max(last[0], result.goodput), -100)]  # it ends below the plot
            series.append(Series("queues grow without end", drop, predicted=True))
    lowest = min(share for each in series if not each.predicted for _, share in each.points)
    y_label, y_range = "% of requests within both targets", (max(0, min(lowest - 2, goal - _BELOW_GOAL)), 101)
    return Lines("Attainment by rate", "requests/s", y_label, series, ("goal", goal), y_range=y_range)
