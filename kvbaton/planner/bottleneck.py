"""Why a simulated run missed its targets."""

import math
from dataclasses import dataclass
from statistics import mean

from kvbaton.planner.estimate import MeanRequest, decode_rate, link_rate, prefill_rate
from kvbaton.planner.layout import Layout
from kvbaton.planner.simulator.cluster import TOO_LONG, Run
from kvbaton.workloads.outcome import Outcome
from kvbaton.workloads.workload import Targets
from kvbaton_core.registry.interface import Role

_FULL = 0.85


@dataclass(frozen=True, slots=True)
class Bottleneck:
    name: str
    detail: str
    pool: Role
    """The pool that more workers would help."""


def find_bottleneck(layout: Layout, run: Run, targets: Targets) -> Bottleneck:
    """Returns the bottleneck in a run just beyond the layout's goodput, where its targets begin to be missed."""
    too_long = [outcome for outcome in run.outcomes if outcome.error == TOO_LONG]
    late = [outcome for outcome in run.outcomes if outcome.ttft > targets.ttft and outcome.error != TOO_LONG]
    slow = [outcome for outcome in run.outcomes if outcome.tpot > targets.tpot]
    if len(too_long) > (1 - targets.attainment) * len(run.outcomes):
        share, context = len(too_long) / len(run.outcomes), layout.decode_kind.context
        detail = f"{share:.0%} of requests are longer than the {context:,} tokens that fit"
        return Bottleneck("context", detail, "decode")
    if len(slow) > len(late):
        return _of_tpot_misses(layout, run, slow, targets)
    return _of_ttft_misses(layout, run, late, targets)


def at_capacity(layout: Layout, request: MeanRequest) -> Bottleneck:
    """Returns the bottleneck of a layout that meets its targets right up to the rate at which it saturates."""
    if not layout.is_split:
        return Bottleneck("compute", "the workers are at the most that they can get through", "decode")
    prefill_capacity = layout.prefill * prefill_rate(layout.prefill_kind, request)
    decode_capacity = layout.decode * decode_rate(layout.decode_kind, request, math.inf)
    pool: Role = "prefill" if prefill_capacity <= decode_capacity else "decode"
    kind, workers = (layout.prefill_kind, layout.prefill) if pool == "prefill" else (layout.decode_kind, layout.decode)
    if workers * link_rate(kind, request) <= min(prefill_capacity, decode_capacity):
        return _link(layout, pool)
    return Bottleneck(pool, f"the {pool} pool is at the most that it can get through", pool)


def _of_tpot_misses(layout: Layout, run: Run, slow: list[Outcome], targets: Targets) -> Bottleneck:
    over_by = mean(outcome.streaming - targets.tpot * (outcome.output_tokens - 1) for outcome in slow)
    if mean(outcome.transfer for outcome in slow) >= over_by:
        return _link(layout, max(run.pools, key=lambda role: run.pools[role].link_busy))
    if run.preemptions >= len(slow) / 2:
        return _memory(layout)
    if mean(outcome.held_up for outcome in slow) >= over_by:
        return Bottleneck("interference", "prefill delays the decode streams that share its steps", "decode")
    return Bottleneck("decode", "a decode step takes longer than the TPOT target", "decode")


def _of_ttft_misses(layout: Layout, run: Run, late: list[Outcome], targets: Targets) -> Bottleneck:
    role: Role = "prefill" if layout.is_split else "decode"
    if sum((outcome.prefill or 0) > targets.ttft for outcome in late) > len(late) / 2:
        return Bottleneck("prompt length", "the long prompts take longer than the TTFT target even with no queue", role)
    if layout.is_split and max(pool.link_busy for pool in run.pools.values()) > max(_FULL, run.pools[role].busy):
        return _link(layout, max(run.pools, key=lambda role: run.pools[role].link_busy))
    if run.pools["decode"].most_pages > _FULL and not (layout.is_split and run.pools["prefill"].busy > _FULL):
        return _memory(layout)
    if layout.is_split:
        busy = run.pools["prefill"].busy
        return Bottleneck("prefill", f"prompts queue for the prefill pool, which is busy {busy:.0%} of the time", role)
    return Bottleneck("compute", "prompts queue for workers whose steps are full", role)


def _memory(layout: Layout) -> Bottleneck:
    detail = f"the {layout.decode_kind.kv_tokens:,} tokens of KV on each worker that decodes fill up"
    return Bottleneck("KV memory", detail, "decode")


def _link(layout: Layout, pool: Role) -> Bottleneck:
    speed = layout.decode_kind.link.bytes_per_second / 1e9
    return Bottleneck("link", f"streams wait for their KV on links of {speed:.3g} GB/s", pool)
