"""The counts behind the metrics and the totals in the status, as whole numbers that every router adds to.

A key is a metric's name and its label values, joined by `|`. A histogram's keys end in a bucket's bound, or in `sum`.
With several models, each key is there for the cluster, and again after `@MODEL|` for each model.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from typing import Any

from kvbaton_core.settings import Task
from router.insight.record import Record

BOUNDS = (
    *(0.001, 0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75),
    *(1.0, 1.5, 2.0, 3.0, 5.0, 7.5, 10.0, 20.0, 30.0, 60.0, 120.0, 300.0, 600.0),
)
BOUND_NAMES = (*map(str, BOUNDS), "+Inf")
SUM_SCALE = 1_000_000


def count_refusal(counts: Counter[str], code: str) -> None:
    counts[f"refusals|{code}"] += 1


def count_request(counts: Counter[str], record: Record) -> None:
    timings = record.timings
    counts[f"requests|{record.outcome}"] += 1
    if record.outcome == "refused":
        count_refusal(counts, record.error)
    counts["migrations|"] += timings.migrations
    if timings.load_ms:
        _observe(counts, "load_seconds", timings.load_ms)
    if not record.was_answered:
        return
    if record.adapter:
        _count_adapter(counts, record)
    if record.task == "embed":
        _count_embedding(counts, record)
        return
    counts[f"placements|{timings.placement}|{timings.placement_reason}"] += 1
    counts["cache_hits|"] += timings.cache_n > 0
    counts["prompt_tokens|"] += record.prompt_tokens
    counts["cached_tokens|"] += timings.cache_n
    counts["fetched_tokens"] += timings.fetched_n  # no metric, and earlier releases add to this key
    counts["restored_tokens|host"] += timings.restored_host_n
    counts["restored_tokens|store"] += timings.restored_store_n
    counts["generated_tokens|"] += timings.predicted_n
    counts["recomputed_tokens|"] += timings.recomputed_n
    counts["transferred_bytes|"] += timings.transfer_bytes
    if not record.has_targets:
        return
    _observe(counts, "first_token_seconds", timings.ttft_ms)
    phases, tpot_ms = record.phases_ms, record.tpot_ms
    phases.pop("load", None)
    if tpot_ms is None:
        del phases["decode"]
    else:
        _observe(counts, "time_per_token_seconds", tpot_ms)
    if not timings.transfer_bytes:
        del phases["transfer"]
    for phase, milliseconds in phases.items():
        _observe(counts, f"phase_seconds|{phase}", milliseconds)


def _count_adapter(counts: Counter[str], record: Record) -> None:
    counts[f"adapter_requests|{record.adapter}"] += 1
    counts[f"adapter_prompt_tokens|{record.adapter}"] += record.prompt_tokens
    counts[f"adapter_generated_tokens|{record.adapter}"] += record.timings.predicted_n


def _count_embedding(counts: Counter[str], record: Record) -> None:
    """Counts it under keys of its own, so that it changes no hit rate and no latency of generation."""
    counts["embedding_requests|"] += 1
    counts["embedded_inputs|"] += record.choices
    counts["embedded_tokens|"] += record.prompt_tokens
    if record.has_targets:
        _observe(counts, "embedding_seconds", record.timings.ttft_ms)


def merge_counts(by_model: Mapping[str, Counter[str]]) -> dict[str, int]:
    """Returns the cluster's counts together with each named model's."""
    merged = Counter[str]()
    for model, counts in by_model.items():
        merged.update(counts)
        if model:
            merged.update({f"@{model}|{key}": count for key, count in counts.items()})
    return dict(merged)


def model_counts(counts: dict[str, int], model: str) -> dict[str, int]:
    """Returns the counts of one of several models."""
    prefix = f"@{model}|"
    return {key.removeprefix(prefix): count for key, count in counts.items() if key.startswith(prefix)}


def placement_counts(counts: dict[str, int]) -> list[dict[str, Any]]:
    """Returns each placement and reason with its number of requests, the most common first."""
    rows = [(*key.split("|")[1:], n) for key, n in Counter(counts).most_common() if key.startswith("placements|")]
    return [dict(zip(("placement", "reason", "requests"), row, strict=True)) for row in rows]


def totals(counts: dict[str, int], task: Task = "generate") -> dict[str, int]:
    """Returns the totals of the status, which are over the requests that got a token or their vectors."""
    if task == "embed":
        requests, tokens = counts.get("embedding_requests|", 0), counts.get("embedded_tokens|", 0)
        return totals({}) | {"requests": requests, "prompt_tokens": tokens}
    placements = placement_counts(counts)
    from_host, from_store = (counts.get(f"restored_tokens|{kind}", 0) for kind in ("host", "store"))
    return {
        "requests": sum(each["requests"] for each in placements),
        "split_requests": sum(each["requests"] for each in placements if each["placement"] == "split"),
        **{name: counts.get(f"{name}|", 0) for name in ("cache_hits", "prompt_tokens", "cached_tokens")},
        "fetched_tokens": counts.get("fetched_tokens", 0),
        "restored_tokens": from_host + from_store,
        "restored_host_tokens": from_host,
        "restored_store_tokens": from_store,
        "completion_tokens": counts.get("generated_tokens|", 0),
    }


def _observe(counts: Counter[str], series: str, milliseconds: float) -> None:
    seconds = milliseconds / 1000
    counts[f"{series}|{BOUND_NAMES[bisect_left(BOUNDS, seconds)]}"] += 1
    counts[f"{series}|sum"] += round(seconds * SUM_SCALE)
