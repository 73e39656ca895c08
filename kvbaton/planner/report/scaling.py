"""What following the traffic would cost and achieve, beside a fixed cluster that is sized for the peak."""

from typing import Any

import numpy as np

from kvbaton.planner.autoscaling import Comparison, Replay
from kvbaton.planner.notation import describe
from kvbaton.reports.report import Column, Lines, Section, Series, Table, figure
from kvbaton.workloads.workload import Targets

_POINTS = 300
_METHOD = (
    "The whole trace is simulated twice. Under scaling, the supervisor's own policy decides: a new worker serves after "
    "the start time, with an empty cache, and one that goes first finishes its requests. Both hold their devices "
    "meanwhile. The fixed cluster is the smallest of the same workers, at their best ratio, that meets the targets in "
    "the trace's busiest hour, or busiest twenty-fourth if it is shorter than a day. Host-hours count whole hosts, "
    "with the workers packed onto the fewest, and leave out the head and the time for which Ray keeps an empty host."
)
_COLUMNS = (
    Column("cluster", "cluster"),
    Column("workers", "workers"),
    Column("device_hours", "device-hours", "figure"),
    Column("host_hours", "host-hours", "figure"),
    Column("price", "price", ",.2f"),
    Column("attainment", "within targets", ".1%"),
)


def scaling_section(comparison: Comparison, targets: Targets) -> Section:
    bounds, scaled, fixed = comparison.bounds, comparison.scaled, comparison.fixed
    saving = 1 - scaled.device_hours / fixed.device_hours
    answer = (
        f"With {bounds.min_workers:,} to {bounds.max_workers:,} workers that take {figure(bounds.start_seconds)} s to "
        f"start, {scaled.attainment:.1%} of requests meet the targets, in {figure(scaled.device_hours)} device-hours. "
        f"That is {abs(saving):.0%} {'fewer' if saving >= 0 else 'more'} than {describe(fixed.layout)}, which is sized "
        f"for the peak of {figure(comparison.peak_rate)} requests/s, and meets them for {fixed.attainment:.1%}."
    )
    if not comparison.fixed_meets_peak:
        answer += " No size that was tried meets the targets at the peak, so that one is only in proportion to it."
    if scaled.attainment < targets.attainment:
        is_capped = fixed.layout.workers > bounds.max_workers
        remedy = "--max-workers" if is_capped else "--min-workers, or shorten the start"
        answer += f" Scaling misses the goal of {targets.attainment:.0%}: raise {remedy}."
    rows = {"scaled": _row("scaled", scaled), "fixed": _row("fixed", fixed) | {"layout": describe(fixed.layout)}}
    timeline = _timeline(scaled)
    data = {
        "min_workers": bounds.min_workers,
        "max_workers": bounds.max_workers,
        "start_seconds": bounds.start_seconds,
        "trace_seconds": scaled.seconds,
        "peak_rps": comparison.peak_rate,
        **rows,
        "saving": saving,
        "decisions": [{"seconds": at, "reason": reason} for at, reason in scaled.decisions],
        "timeline": timeline,
    }
    table = Table("Scaling", _COLUMNS, list(rows.values()))
    return Section("Scaling", answer, _METHOD, [_plot(timeline, fixed)], table, data)


def _row(name: str, replay: Replay) -> dict[str, Any]:
    workers = [layout.workers for layout, _ in replay.spans]
    return {
        "cluster": name,
        "workers": " to ".join(f"{each:,}" for each in sorted({min(workers), max(workers)})),
        "device_hours": replay.device_hours,
        "host_hours": replay.host_hours,
        "price": replay.price,
        "attainment": replay.attainment,
    }


def _timeline(replay: Replay) -> list[dict[str, float]]:
    """Returns the mean workers and demand in each of so many equal spans, with the time of its middle."""
    at, prefill, decode, serving, busy = np.array(replay.censuses).T
    times, edges = np.append(at, max(at[-1], replay.seconds)), np.linspace(0, replay.seconds, _POINTS + 1)

    def means(values: np.ndarray) -> np.ndarray:
        totals = np.interp(edges, times, np.append(0, (values * np.diff(times)).cumsum()))
        return np.diff(totals) / np.diff(edges)

    columns = (edges[:-1] + edges[1:]) / 2, means(prefill + decode), means(serving), means(busy)
    rows = np.column_stack(columns).round(3).tolist()
    return [dict(zip(("seconds", "workers", "serving", "demand"), row, strict=True)) for row in rows]


def _plot(timeline: list[dict[str, float]], fixed: Replay) -> Lines:
    unit, scale = ("hours", 3600) if fixed.seconds > 3 * 3600 else ("minutes", 60)

    def points(key: str) -> list[tuple[float, float]]:
        return [(each["seconds"] / scale, each[key]) for each in timeline]

    series = [
        Series("paid for", points("workers")),
        Series("serving", points("serving"), predicted=True),
        Series("demand, in\nbusy workers", points("demand")),
    ]
    return Lines("Workers and demand", f"{unit} into the trace", "workers", series, ("fixed", fixed.layout.workers))
