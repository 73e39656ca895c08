"""What the traffic's peaks need."""

from statistics import mean
from typing import Any

from kvbaton.planner.goodput import Result
from kvbaton.planner.notation import describe
from kvbaton.planner.report.plan import Plan, cost_text, scaled_to
from kvbaton.reports.report import Column, Lines, Section, Series, Table, figure

_WINDOWS = {60: "minute", 300: "5 minutes", 900: "15 minutes", 3600: "hour", 86_400: "day"}
_LEAST_REQUESTS = 100  # in a mean window, or its peaks would be chance
_LEAST_WINDOWS, _MOST_WINDOWS = 4, 1000
_PLOTTED_FROM = 0.5  # of the goodput; a peak far below it decides nothing
_DAY = 0.95 * 86_400
_METHOD = (
    "The recommended pools are scaled in proportion to each rate, and rounded up. Their goodput already allows for the "
    "bursts in the replayed traffic, so the size for the busiest window errs high."
)
_COLUMNS = (
    Column("load", "load"),
    Column("rate_rps", "req/s", "figure"),
    Column("layout", "layout"),
    Column("gpus", "devices", ","),
    Column("price_per_hour", "price/h", ",.2f"),
)


def peaks_section(plan: Plan, best: Result) -> Section:
    summary = plan.traffic.summary
    recorded = summary["rate_rps"] or 0
    seconds = recorded and summary["requests"] / recorded
    suitable = (each for each in _WINDOWS if each * recorded >= _LEAST_REQUESTS and seconds <= _MOST_WINDOWS * each)
    if not (window := next(suitable, None)) or seconds < (_LEAST_WINDOWS + 1) * window:
        return _without_windows(plan, best)
    average = plan.rate or recorded
    rates = [rate * average / recorded for rate in plan.traffic.rates(window)]
    name, peak = _WINDOWS[window], max(rates)
    loads = {f"quietest {name}": min(rates), "mean": average, f"busiest {name}": peak}
    rows = [_row(best, load, rate) for load, rate in loads.items()]
    following = mean(scaled_to(best, rate).devices for rate in rates)
    answer = (
        f"The mean of {figure(average)} requests/s needs {cost_text(scaled_to(best, average))}, and the busiest "
        f"{name}, at {peak / average:.2f} times that, needs {cost_text(scaled_to(best, peak))}."
    )
    if over := sum(rate > best.goodput for rate in rates):
        answer += f" The traffic exceeds the layout's goodput {over / len(rates):.0%} of the time."
    if seconds < _DAY:
        length = f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.0f} hours"
        answer += f" The trace covers {length}, and a day's peak may be higher: give that as --rate."
    elif following < rows[-1]["gpus"]:
        answer += f" Pools that followed the traffic would average {figure(following)} devices."
    unit, scale = ("hours", 3600) if seconds > 3 * 3600 else ("minutes", 60)
    label = f"in each {name}" + f",\nscaled by {figure(average / recorded)}" * (average != recorded)
    series = Series(label, [((number + 0.5) * window / scale, rate) for number, rate in enumerate(rates)])
    plot = Lines("Traffic and goodput", f"{unit} into the trace", "requests/s", [series], ("goodput", best.goodput))
    plots = [plot] if peak >= _PLOTTED_FROM * best.goodput else []
    data = {
        "window_seconds": window,
        "trace_seconds": seconds,
        "mean": rows[1],
        "peak": rows[2],
        "mean_gpus": following,
    }
    return Section("Peaks", answer, _METHOD, plots, Table("Peaks", _COLUMNS, rows, most_shown=0), data)


def _without_windows(plan: Plan, best: Result) -> Section:
    """Returns the rule for sizing a peak, since none can be read from this traffic."""
    rate = plan.served_rate(best)
    cause = (
        "The trace is too short to show any"
        if plan.traffic.summary["rate_rps"]
        else "This traffic has no daily pattern"
    )
    answer = (
        f"{cause}, so give your busiest hour's rate as --rate. A peak of twice {figure(rate)} requests/s needs about "
        f"{cost_text(scaled_to(best, 2 * rate))}."
    )
    data = dict.fromkeys(("window_seconds", "trace_seconds", "mean", "peak", "mean_gpus"))
    return Section("Peaks", answer, "The recommended pools are scaled in proportion, and rounded up.", data=data)


def _row(best: Result, load: str, rate: float) -> dict[str, Any]:
    layout = scaled_to(best, rate)
    sizes = {"gpus": layout.devices, "price_per_hour": layout.price}
    return {"load": load, "rate_rps": rate, "layout": describe(layout), **sizes}
