"""The report of `kvbaton sweep`: each layout's goodput, and how sure a few repeats make the ranking."""

import math
from collections.abc import Iterable, Sequence
from statistics import mean, stdev
from typing import Any

from kvbaton.bench.load_generator import SATURATED
from kvbaton.bench.sweep import Design, Ratio
from kvbaton.planner.tuning import describe_steps
from kvbaton.reports.report import Column, Lines, Report, Series, Stacks, Table, figure
from kvbaton.reports.shared import attainment_plot, cost_sentence, targets_json, targets_text, time_plot, token_costs

Row = dict[str, Any]

_T_95 = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262)  # Student's, by degrees of freedom
_SMALLEST_LEAD = 0.03
_LAYOUT_COLUMNS = (
    Column("layout", "layout"),
    Column("goodput_rps", "goodput\nreq/s", "figure"),
    Column("margin_rps", "95% interval\n+/-", "figure"),
    Column("predicted_goodput_rps", "predicted", "figure"),
    Column("rank", "rank"),
    Column("remark", "remark"),
)
_RATE_COLUMNS = (
    Column("layout", "layout"),
    Column("rate_rps", "req/s", "figure"),
    Column("attainment", "within\ntargets", ".0%"),
    Column("predicted_attainment", "predicted", ".0%"),
    Column("ttft_p50_ms", "TTFT\np50 ms", ",.0f"),
    Column("predicted_ttft_p50_ms", "predicted", ",.0f"),
    Column("tpot_p50_ms", "TPOT\np50 ms", ",.1f"),
    Column("predicted_tpot_p50_ms", "predicted", ",.1f"),
    Column("generator", "generator"),
)


def sweep_report(design: Design, runs: list[Row], setup: Row, notes: list[str]) -> Report:
    """Builds the report. `setup` has `server`, `trace`, each ratio's `predicted` goodput and `price_per_hour`."""
    by_layout = {ratio.name: [run for run in runs if run["layout"] == ratio.name] for ratio in design.ratios}
    repeats = {name: _goodputs(design, own) for name, own in by_layout.items()}
    layouts = [_layout_row(design, ratio, repeats[ratio.name], setup) for ratio in design.ratios]
    best = max(layouts, key=lambda row: row["goodput_rps"])
    for row in layouts:
        row["rank"] = _rank(row, best, repeats) if best["goodput_rps"] else None
    rates = [_rate_row(at) for own in by_layout.values() for rate in design.rates if (at := _at(own, rate))]

    verdict = _verdict(design, layouts, best)
    if setup["price_per_hour"] and best["goodput_rps"]:
        verdict.append(cost_sentence(setup["price_per_hour"], best["goodput_rps"], setup["trace"]))
    if any(row["generator"] for row in rates):
        verdict.append(SATURATED)
    common = max(rate for rate in design.rates if all(_at(own, rate) for own in by_layout.values()))
    phases = {f"{name}, {figure(common)} req/s": _phases(_at(own, common)) for name, own in by_layout.items()}
    plots: list[Lines | Stacks] = [
        _ratio_plot(layouts),
        attainment_plot(_shares(layouts, rates), design.targets),
        time_plot(phases),
    ]
    data = {key: value for key, value in setup.items() if key != "predicted"} | {
        "seed": design.seed,
        "targets": targets_json(design.targets),
        "best": best if best["goodput_rps"] else None,
        "layouts": layouts,
        "runs": runs,
    }
    server = setup["server"]
    basis = f"Measured on {server['model']} at {server['address']}. Predictions are simulated from a profile."
    tables = [Table("Runs", _RATE_COLUMNS, rates), Table("Layouts", _LAYOUT_COLUMNS, layouts)]
    return Report("sweep", verdict, basis, tables, plots, _notes(design, runs, setup) + notes, data)


def goodput(shares: Sequence[tuple[float, float]], goal: float) -> float:
    """Returns the interpolated rate at which attainment first falls below the goal, or 0 if the lowest rate misses."""
    reached, share_there = 0.0, 0.0
    for rate, share in shares:
        if share < goal:
            return reached and reached + (rate - reached) * (share_there - goal) / (share_there - share)
        reached, share_there = rate, share
    return reached


def margin(values: Sequence[float]) -> float | None:
    """Returns half the 95% confidence interval of their mean."""
    if (freedom := len(values) - 1) < 1:
        return None
    factor = _T_95[freedom - 1] if freedom <= len(_T_95) else 1.96 + 2.7 / freedom
    return factor * stdev(values) / math.sqrt(len(values))


def clearly_ahead(leader: Sequence[float], other: Sequence[float]) -> bool:
    """Returns whether the lead is significant. Repeats are paired, as both had the same arrivals; one shows nothing."""
    leads = [ours - theirs for ours, theirs in zip(leader, other, strict=True)]
    return (doubt := margin(leads)) is not None and mean(leads) > max(doubt, _SMALLEST_LEAD * mean(leader))


def _clearly_level(leader: Sequence[float], other: Sequence[float]) -> bool:
    """Returns whether the repeats rule out a lead that matters. To find no significant lead is not enough."""
    leads = [ours - theirs for ours, theirs in zip(leader, other, strict=True)]
    return (doubt := margin(leads)) is not None and mean(leads) + doubt <= _SMALLEST_LEAD * mean(leader)


def _rank(row: Row, best: Row, repeats: dict[str, list[float]]) -> str:
    if row is best:
        return "best"
    goodputs = repeats[best["layout"]], repeats[row["layout"]]
    if clearly_ahead(*goodputs):
        return "behind"
    is_beyond_rates = best["remark"] or row["remark"]  # then a goodput is only a bound
    return "tie" if _clearly_level(*goodputs) and not is_beyond_rates else "unclear"


def _at(runs: list[Row], rate: float) -> list[Row]:
    return [run for run in runs if run["rate_rps"] == rate]


def _goodputs(design: Design, runs: list[Row]) -> list[float]:
    ladders: list[list[tuple[float, float]]] = [[] for _ in range(design.repeats)]
    for run in runs:
        ladders[run["repeat"]].append((run["rate_rps"], run["measured"]["attainment"]))
    return [goodput(sorted(ladder), design.targets.attainment) for ladder in ladders]


def _layout_row(design: Design, ratio: Ratio, goodputs: list[float], setup: Row) -> Row:
    remarks = {"met the top rate": design.rates[-1] in goodputs, "missed the lowest rate": 0 in goodputs}
    return {
        "layout": ratio.name,
        "placement": ratio.placement,
        **ratio._asdict(),
        "step_tokens": (design.kind if ratio.prefill else design.tuned).step_tokens,
        "goodput_rps": mean(goodputs),
        "margin_rps": margin(goodputs),
        "predicted_goodput_rps": setup["predicted"][ratio.name],
        "remark": " and ".join(remark for remark, holds in remarks.items() if holds) or None,
        **token_costs(setup["price_per_hour"], mean(goodputs), setup["trace"]),
    }


def _rate_row(runs: list[Row]) -> Row:
    row = {"layout": runs[0]["layout"], "rate_rps": runs[0]["rate_rps"], "repeats": len(runs)}
    for prefix, side in (("", "measured"), ("predicted_", "predicted")):
        row[f"{prefix}attainment"] = mean(run[side]["attainment"] for run in runs)
        for name in ("ttft", "tpot"):
            spreads = (run[side][f"{name}_ms"] for run in runs)
            row[f"{prefix}{name}_p50_ms"] = _mean(spread["p50"] for spread in spreads if spread)
    return row | {"generator": "saturated" if any(run["generator"]["saturated"] for run in runs) else None}


def _mean(values: Iterable[float]) -> float | None:
    return mean(listed) if (listed := list(values)) else None


def _phases(runs: list[Row]) -> dict[str, float]:
    return {name: mean(run["measured"]["phases_ms"][name] for run in runs) for name in runs[0]["measured"]["phases_ms"]}


def _verdict(design: Design, layouts: list[Row], best: Row) -> list[str]:
    if not best["goodput_rps"]:
        return [f"No layout met the targets, even at {figure(design.rates[0])} requests/s."]
    capped = best["goodput_rps"] >= design.rates[-1] * (1 - 1e-9)
    amount = f"{'at least ' * capped}{figure(best['goodput_rps'])} requests/s"
    if unclear := [row for row in layouts if row["rank"] == "unclear"]:
        rivals = ", ".join(f"{row['layout']} {figure(row['goodput_rps'])}" for row in unclear)
        return [f"Cannot tell which is best: {best['layout']} served {amount}, {rivals}.", _advice(design, capped)]
    if tied := [row["layout"] for row in layouts if row["rank"] == "tie"]:
        rivals = " and ".join(tied)
        return [f"It is a tie: {best['layout']} serves {amount}, within {_SMALLEST_LEAD:.0%} of {rivals}."]
    rival = max((row for row in layouts if row["placement"] != best["placement"]), key=lambda row: row["goodput_rps"])
    winner = "Splitting" if best["prefill"] else "Colocated"
    return [
        f"Use {best['layout']}: {amount} within the targets.",
        f"{winner} wins: {rival['layout']} serves {figure(rival['goodput_rps'])}.",
    ]


def _advice(design: Design, capped: bool) -> str:
    if design.repeats == 1:
        return f"One repeat does not show how much of that is chance. Use --repeats 3{', and higher rates' * capped}."
    return "Try higher rates." if capped else "More repeats or longer runs may tell them apart."


def _notes(design: Design, runs: list[Row], setup: Row) -> list[str]:
    notes = [
        f"Traffic: {design.workload.name}, seed {design.seed}. Targets: {targets_text(design.targets)}.",
        f"Repeats: {design.repeats}. Within one, every layout got the same arrivals and a cold cache.",
        f"The colocated baseline ran with {describe_steps(design.tuned)}, which simulation found best for it.",
        f"Versions: {', '.join(setup['server']['versions'])}.",
    ]
    shares = [run["measured"]["split_share"] for run in runs if "colocated" not in run["layout"]]
    if (share := _mean(each for each in shares if each is not None)) is not None and share < 0.95:
        reason = "the rest found no worker to pair with"
        notes.append(f"Only {share:.0%} of the split layouts' requests were split: {reason}.")
    errors = {error: None for run in runs for error in run["measured"]["errors"]}
    return notes + [f"Counted as a miss: {error}" for error in list(errors)[:5]]


def _ratio_plot(layouts: list[Row]) -> Lines:
    series = []
    for placement in ("split", "colocated"):
        rows = [row for row in layouts if row["placement"] == placement]
        margins = [row["margin_rps"] or 0 for row in rows]
        series.append(Series(placement, [(row["prefill"], row["goodput_rps"]) for row in rows], margins))
        predictions = [(row["prefill"], row["predicted_goodput_rps"]) for row in rows]
        series.append(Series(f"{placement}, predicted", predictions, predicted=True))
    return Lines("Goodput by ratio", "prefill workers", "requests/s", series, whole_x=True)


def _shares(layouts: list[Row], rates: list[Row]) -> list[Series]:
    series = []
    for name in (layout["layout"] for layout in sorted(layouts, key=lambda row: -row["goodput_rps"])[:5]):
        rows = [row for row in rates if row["layout"] == name]
        series.append(Series(name, [(row["rate_rps"], row["attainment"]) for row in rows]))
        predictions = [(row["rate_rps"], row["predicted_attainment"]) for row in rows]
        series.append(Series(f"{name}, predicted", predictions, predicted=True))
    return series
