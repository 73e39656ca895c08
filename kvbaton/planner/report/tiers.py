"""What a plan says about KV tiers: a recommendation, a table, two plots, and what they rest on."""

from dataclasses import replace
from typing import Any

from kvbaton.planner.goodput import Scenario
from kvbaton.planner.layout import Tiers
from kvbaton.planner.tier_sizing import Point, TierAdvice
from kvbaton.reports.report import Column, Lines, Series, Table, figure
from kvbaton.workloads.shapes import TURN_SECONDS
from kvbaton.workloads.trace import Trace

_UNITS = {"TB": 10**12, "GB": 10**9, "MB": 10**6}
_OTHER_UNITS = {"TiB": 2**40, "GiB": 2**30, "MiB": 2**20, "kB": 10**3}
_COLUMNS = (
    Column("host_cache", "host cache,\neach host"),
    Column("store", "store"),
    Column("cache_hit_rate", "cache\nhits", ".1%"),
    Column("restored_rate", "from\ntiers", ".1%"),
    Column("goodput_rps", "goodput\nreq/s", "figure"),
    Column("error", "error\n±", ".0%"),
    Column("gain", "gain", "+.0%"),
    Column("bottleneck", "bottleneck"),
    Column("advice", ""),
)
_NOTABLE_SPEED_UP = 1.25


def size_text(size_bytes: int) -> str:
    """Returns the size exactly, as a flag or a setting takes it."""
    for unit, scale in (_UNITS | _OTHER_UNITS).items():
        if size_bytes >= scale and size_bytes * 1000 % scale == 0:
            return f"{size_bytes / scale:.12g}{unit}"
    return f"{size_bytes}B"


def tiers_text(tiers: Tiers) -> str:
    parts = [f"{size_text(tiers.host_bytes)} of each host's memory"] if tiers.host_bytes else []
    return " and ".join(parts + ([f"a store of {size_text(tiers.store_bytes)}"] if tiers.store_bytes else []))


def speeds_sentence(tiers: Tiers) -> str:
    parts = []
    if tiers.host_bytes:
        speed = figure(tiers.host_bytes_per_second / 1e9)
        parts.append(f"{speed} GB/s for each device from host memory, with {tiers.devices_per_host} devices to a host")
    if tiers.store_bytes:
        parts.append(f"{figure(tiers.store_bytes_per_second / 1e9)} GB/s in all from the store")
    return f"Restores are assumed to read {', and '.join(parts)}. Saves and restores are taken to slow no step."


def tier_verdict(advice: TierAdvice, scenario: Scenario) -> str:
    possible = f"{advice.possible_hit_rate:.0%}"
    if advice.reason == "no_reuse":
        if isinstance(scenario.workload, Trace) and not scenario.workload.block_tokens:
            return "No KV tier is recommended: the trace names no prefix that two requests share."
        return "No KV tier is recommended: requests share next to nothing of their prompts."
    if not advice.points:
        return f"No KV tier is recommended: the workers' own caches get nearly all of a possible {possible} of hits."
    none, top = advice.points[0], advice.recommended or advice.points[-1]
    tiers, kept = top.result.layout.tiers, none.result.layout.tiers
    hits = f"from {none.hit_rate:.0%} to {top.hit_rate:.0%}, of a possible {possible}"
    if advice.recommended:
        flags = [f"--kv-host-cache {size_text(tiers.host_bytes)}"] if tiers.host_bytes else []
        flags += [f"--kv-store DIR --kv-store-size {size_text(tiers.store_bytes)}"] if tiers.store_bytes else []
        goodputs = f"from {figure(none.result.goodput)} to {figure(top.result.goodput)} requests/s"
        goodputs += f" (±{top.result.layout.error:.0%})"
        return f"For KV tiers, use {' '.join(flags)}: hits go {hits}, and goodput {goodputs}. More adds little."
    cause = {
        "too_slow": "at the assumed speed, restoring a prefix takes longer than computing it",
        "caches_suffice": f"beside the workers' caches{' and host memory' if kept else ''}, it takes hits only {hits}",
        "other_bottleneck": f"it would take hits {hits}, but not raise goodput, since {top.result.bottleneck.detail}",
    }
    return f"No {'store' if kept else 'KV tier'} is recommended: {cause[advice.reason]}."


def tier_table(advice: TierAdvice) -> Table:
    rows = []
    for point in advice.points:
        tiers, row = point.result.layout.tiers, _point_json(advice, point)
        sizes = {"host_cache": tiers.host_bytes, "store": tiers.store_bytes}
        row |= {name: size_text(size) if size else None for name, size in sizes.items()}
        chosen = "recommended" if point is advice.recommended else "" if advice.recommended else None
        rows.append(row | {"advice": chosen})
    return Table("KV tiers", _COLUMNS, rows, in_csv=False)


def tier_plots(advice: TierAdvice) -> list[Lines]:
    points = advice.points
    unit, scale = next((each for each in _UNITS.items() if points[-1].size_bytes >= 2 * each[1]), ("kB", 1000))
    label = f"tier size, {unit} in all"

    def series(name: str, key: str, factor: int = 1) -> Series:
        return Series(name, [(each.size_bytes / scale, factor * _point_json(advice, each)[key]) for each in points])

    hits = [series("all hits", "cache_hit_rate", 100), series("restored from a tier", "restored_rate", 100)]
    goodputs = [series("goodput", "goodput_rps")]
    if advice.recommended:
        chosen = goodputs[0].points[points.index(advice.recommended)]
        goodputs.append(replace(goodputs[0], name="recommended", points=[chosen], joined=False))
    unlimited = ("unlimited cache", 100 * advice.possible_hit_rate)
    return [
        Lines("Hit rate by tier size", label, "% of prompt tokens", hits, unlimited),
        Lines("Goodput by tier size", label, "requests/s", goodputs, ("without it", points[0].result.goodput)),
    ]


def tier_notes(advice: TierAdvice, scenario: Scenario) -> list[str]:
    """Returns the sentences that say where the curve may mislead."""
    result, workload = (advice.recommended or advice.points[-1]).result, scenario.workload
    layout = result.layout
    notes = [
        "Tier sizes were tried on the best layout alone, with rougher goodputs. With tiers another layout may win, so "
        f"plan again with their flags. A run has {advice.requests:,} requests and starts cold, so it understates the "
        "hits of a cluster that has served for longer."
    ]
    if not isinstance(workload, Trace):
        notes.append(f"Turns come about {TURN_SECONDS:g} s apart. Longer pauses need a tier that is as much larger.")
    elif workload.rate and result.goodput:
        speed = result.goodput / layout.cell()[1] / workload.rate
        if max(speed, 1 / speed) >= _NOTABLE_SPEED_UP:
            notes.append(
                f"The trace was replayed at {figure(speed)} times its speed, which "
                f"{'shortens' if speed > 1 else 'lengthens'} the time between turns. Real traffic at that rate would "
                f"need about {figure(speed)} times these sizes for the same hits."
            )
    request, tiers = scenario.mean_request(layout), advice.points[-1].result.layout.tiers
    written = result.goodput * (request.prompt_tokens + request.steps) * layout.decode_kind.kv_bytes_per_token
    if tiers.store_bytes and written > tiers.store_bytes_per_second:
        notes.append(
            f"The workers make {figure(written / 1e9)} GB/s of new KV, which is more than the store can write, so it "
            "misses some. Try a higher --kv-store-speed."
        )
    return notes


def tiers_json(tiers: Tiers, advice: TierAdvice | None) -> dict[str, Any]:
    return {
        **_sizes_json(tiers),
        "host_gb_per_second": tiers.host_bytes_per_second / 1e9,
        "store_gb_per_second": tiers.store_bytes_per_second / 1e9,
        "gpus_per_host": tiers.devices_per_host,
        "reason": advice and advice.reason,
        "possible_hit_rate": advice and advice.possible_hit_rate,
        "recommended": _point_json(advice, advice.recommended) if advice and advice.recommended else None,
        "curve": [_point_json(advice, point) for point in advice.points] if advice else [],
    }


def _sizes_json(tiers: Tiers) -> dict[str, int]:
    return {"host_cache_bytes": tiers.host_bytes, "store_bytes": tiers.store_bytes}


def _point_json(advice: TierAdvice, point: Point) -> dict[str, Any]:
    result, plain = point.result, advice.points[0].result.goodput
    return {
        "size_bytes": point.size_bytes,
        **_sizes_json(result.layout.tiers),
        "cache_hit_rate": point.hit_rate,
        "restored_rate": result.figures["restored_rate"] or 0.0,
        "goodput_rps": result.goodput,
        "error": result.layout.error,
        "gain": result.goodput / plain - 1 if plain and point.size_bytes else None,
        "bottleneck": result.bottleneck.name,
    }
