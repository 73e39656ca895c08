"""Works out from recent requests what the caches have lost, and whether more room or a faster tier would keep it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from kvbaton_core.percentile import percentile
from kvbaton_core.rates import StepRates, restore_pays
from kvbaton_core.sizes import size, size_flag
from router.insight.record import Record

_FULL = 0.8  # of its limit; workers evict ahead of what they are about to save
_HEADROOM = 1.25
_FLAGS = {"host": "--kv-host-cache", "store": "--kv-store-size"}


@dataclass(slots=True)
class LostHits:
    """The tokens that requests computed, though an earlier request had computed them before they arrived."""

    tokens: dict[str, int] = field(default_factory=dict)
    """For each request that got a token, by its id."""
    reuse_distances: list[int] = field(default_factory=list)
    """For each that lost any: the distinct tokens used since its prefix last was, which a cache would have to hold."""

    @classmethod
    def among(cls, records: Sequence[Record]) -> "LostHits":
        """`records` are in order of arrival."""
        lost = cls()
        computed_at: dict[str, float] = {}
        last_user: dict[str, int] = {}
        last_used_tokens: list[int] = []  # for each request, those of its tokens that no later one has used
        for number, record in enumerate(each for each in records if each.timings.predicted_n):
            done_at = record.arrived_at + record.timings.ttft_ms / 1000
            known = start = 0
            oldest_user, distance = number, 0
            for name, end in record.named_prefixes:
                # Names are short, so one that matches after a gap does so by chance.
                if computed_at.setdefault(name, done_at) < record.arrived_at and known == start:
                    known, oldest_user = end, last_user[name]
                computed_at[name] = min(computed_at[name], done_at)
                if name in last_user:
                    last_used_tokens[last_user[name]] -= end - start
                    distance += end - start
                last_user[name], start = number, end
            lost.tokens[record.unique_id] = max(0, known - record.timings.cache_n)
            if known > record.timings.cache_n:
                lost.reuse_distances.append(distance + sum(last_used_tokens[oldest_user:]))
            last_used_tokens.append(record.prompt_tokens + record.timings.predicted_n)
        return lost


def tier_name(tier: dict[str, Any]) -> str:
    return f"the {tier['kind']} tier on {', '.join(tier['hosts'])}"


def slow_tiers(status: dict[str, Any], records: Sequence[Record]) -> dict[str, str]:
    """Returns the evidence, by tier id, for each tier whose workers all compute a usual prompt sooner than read it."""
    tokens = int(percentile((record.prompt_tokens for record in records), 50))
    rates = {worker["id"]: StepRates(**worker["step_cost"]) for worker in status["workers"]}
    found = {}
    for tier in status.get("tiers", ()):
        if speed := tier["read_bytes_per_second"]:
            seconds, own = tokens * status["kv_bytes_per_token"] / speed, [rates[id_] for id_ in tier["workers"]]
            if not any(restore_pays(seconds, each, 0, tokens) for each in own):
                computing = max(each.prefill(0, tokens) for each in own)
                found[tier["id"]] = (
                    f"{tier_name(tier)} reads {size(speed)}/s, so {tokens:,} tokens take {seconds:.2g} s to restore, "
                    f"and {computing:.2g} s to compute"
                )
    return found


def more_room(status: dict[str, Any], lost: LostHits, slow: dict[str, str]) -> str:
    """Returns the advice to turn on or enlarge a tier, or nothing if neither would keep the lost prefixes."""
    tiers, possible = status.get("tiers", []), status.get("possible_tiers", [])
    needed = _HEADROOM * percentile(lost.reuse_distances, 90) * status.get("kv_bytes_per_token", 0)
    if not needed or any(tier["problem"] for tier in tiers):
        return ""
    prefilling = [worker for worker in status["workers"] if worker["role"] == "prefill"] or status["workers"]
    sizes = {"host": needed / len({worker["host"] for worker in prefilling}), "store": needed}
    if usable := [tier for tier in tiers if tier["id"] not in slow]:
        kind = usable[-1]["kind"]  # the slowest, which gets all that a faster one does
        full = [tier for tier in usable if tier["kind"] == kind and tier["used_bytes"] >= _FULL * tier["limit_bytes"]]
        if not full:
            return ""
        limit = full[0]["limit_bytes"]
        wanted = max(sizes[kind], 2 * limit)  # these may not be all of the requests that have filled it
        return f"The {kind} tier is full at {size(limit)}. Enlarge it: `{_FLAGS[kind]} {size_flag(wanted)}`."
    flags = {"host": "--kv-host-cache", "store": "--kv-store DIR --kv-store-size"}
    present = {tier["kind"] for tier in tiers}
    choices = [f"`{flags[kind]} {size_flag(sizes[kind])}`" for kind in possible if kind not in present]
    return f"Keep evicted KV in a tier: {', or '.join(choices)}." if choices else ""
