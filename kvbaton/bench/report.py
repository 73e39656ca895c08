"""The report of `kvbaton bench`."""

from collections.abc import Sequence
from typing import Any

from kvbaton.bench.load_generator import SATURATED
from kvbaton.reports.report import Column, Lines, Report, Series, Stacks, Table, figure
from kvbaton.reports.shared import attainment_plot, cost_sentence, targets_json, targets_text, time_plot, token_costs
from kvbaton.workloads.workload import Targets

Run = dict[str, Any]
"""A run's figures, with its `rate_rps` or `concurrency`, and how its `generator` fared."""

_LATENCIES = {"ttft": "TTFT", "tpot": "TPOT", "gap": "ITL"}
_LOAD_COLUMNS = (
    Column("load", "load"),
    Column("requests", "requests", ","),
    Column("failed", "failed", ","),
    Column("attainment", "within\ntargets", ".0%"),
    Column("good_requests_per_second", "good\nreq/s", "figure"),
    Column("cache_hit_rate", "cache\nhits", ".0%"),
    Column("restored_rate", "from\ntiers", ".0%"),
    Column("generator", "generator"),
)
_LATENCY_COLUMNS = (
    Column("load", "load"),
    Column("latency", "latency, ms"),
    *(Column(key, key, ",.1f") for key in ("mean", "p50", "p90", "p99", "max")),
)
_RATE_COLUMNS = (
    Column("load", "load"),
    Column("tokens", "tokens/s"),
    Column("in_total", "in total", ",.1f"),
    Column("per_stream_p50", "per stream, p50", ",.1f"),
)


def bench_report(runs: Sequence[Run], targets: Targets, setup: dict[str, Any], notes: list[str]) -> Report:
    """Builds the report. `setup` has the `server`, the `trace`, the `seed` and the `price_per_hour`."""
    passed = [run for run in runs if run["attainment"] >= targets.attainment]
    best = max(passed, key=_served_rate, default=None)
    goodput, price = _served_rate(best) if best else 0.0, setup["price_per_hour"]
    verdict = _verdict(runs, best)
    if price and best:
        verdict.append(cost_sentence(price, goodput, setup["trace"]))
    tables = [
        Table("Load", _LOAD_COLUMNS, [_load_row(run) for run in runs]),
        Table("Latency", _LATENCY_COLUMNS, [row for run in runs for row in _latency_rows(run)]),
        Table("Token rates", _RATE_COLUMNS, [row for run in runs for row in _rate_rows(run)]),
    ]
    plots: list[Lines | Stacks] = [time_plot({_load(run): run["phases_ms"] for run in runs})]
    if len(runs) > 1:
        shares = Series("measured", sorted((_served_rate(run), run["attainment"]) for run in runs))
        plots.insert(0, attainment_plot([shares], targets))
    notes = [f"Traffic: {setup['trace']['name']}, seed {setup['seed']}. Targets: {targets_text(targets)}.", *notes]
    notes += [f"At {_load(run)}, {count:,} failed: {error}" for run in runs for error, count in run["errors"].items()]
    if any(run["generator"]["saturated"] for run in runs):
        verdict.append(SATURATED)
    data = setup | {"targets": targets_json(targets), "goodput_rps": goodput, "runs": list(runs)}
    basis = f"Measured on {setup['server']['model']} at {setup['server']['address']}."
    return Report("bench", verdict, basis, tables, plots, notes, data | token_costs(price, goodput, setup["trace"]))


def _verdict(runs: Sequence[Run], best: Run | None) -> list[str]:
    if not best:
        nearest = max(runs, key=lambda run: run["attainment"])
        share = f"{nearest['attainment']:.0%} of requests were within them"
        return [f"The targets were not met: at {_load(nearest)}, {share}."]
    share = f"{best['attainment']:.0%} of requests were within the targets"
    if best is max(runs, key=_served_rate):
        return [f"Goodput is at least {figure(_served_rate(best))} requests/s: at {_load(best)}, {share}."]
    return [f"Goodput is {figure(_served_rate(best))} requests/s, of the loads tried: at {_load(best)}, {share}."]


def _served_rate(run: Run) -> float:
    return float(run["rate_rps"] or (run["requests"] - run["failed"]) / run["seconds"])


def _load(run: Run) -> str:
    return f"{figure(run['rate_rps'])} req/s" if run["rate_rps"] else f"{run['concurrency']:,} at once"


def _load_row(run: Run) -> dict[str, Any]:
    row = {column.key: run.get(column.key) for column in _LOAD_COLUMNS}
    row["restored_rate"] = row["restored_rate"] or None  # so that a server with no tiers has no such column
    return row | {"load": _load(run), "generator": "saturated" if run["generator"]["saturated"] else None}


def _latency_rows(run: Run) -> list[dict[str, Any]]:
    return [{"load": _load(run), "latency": name, **(run[f"{key}_ms"] or {})} for key, name in _LATENCIES.items()]


def _rate_rows(run: Run) -> list[dict[str, Any]]:
    return [
        {
            "load": _load(run),
            "tokens": name,
            "in_total": run[f"{key}_tokens_per_second"],
            "per_stream_p50": (run[f"stream_{key}_tokens_per_second"] or {}).get("p50"),
        }
        for key, name in (("prompt", "prompt"), ("output", "generated"))
    ]
