"""Steers a LoRA adapter's requests to workers that have it at hand, unless others are far less loaded."""

import math
from collections import defaultdict

from router.scheduling.interface import Candidate
from router.scheduling.load import ClusterLoad, WorkerLoad

_WARM, _COLD, _NO_SLOT = range(3)
# What is added to a worker's cost: a share of its load, and so many prompt tokens.
_PENALTIES = {
    _WARM: (0.0, 0),
    _COLD: (0.1, 128),  # the adapter is copied to the device, and each step reads one more
    _NO_SLOT: (1.0, 2048),  # the request waits until all of another adapter's have ended
}


def prefer_warm(cluster: ClusterLoad[WorkerLoad], adapter: str, candidates: list[Candidate]) -> list[Candidate]:
    """Returns the candidates, but for those to which a warmer worker of the same pool is to be preferred."""
    least: dict[tuple[object, int], float] = defaultdict(lambda: math.inf)  # by pool and warmth
    rated = []
    for each in candidates:
        pool = each.fits_answer, None if cluster.mode == "colocated" else each.role
        warmth = _warmth(cluster.workers[each.id], adapter)
        share, tokens = _PENALTIES[warmth]
        cost = each.compute_cost_with(share * each.prefill_load, share * each.decode_load) + tokens
        least[pool, warmth] = min(least[pool, warmth], cost)
        rated.append((each, pool, warmth, cost))
    return [each for each, pool, warmth, cost in rated if all(cost < least[pool, other] for other in range(warmth))]


def _warmth(worker: WorkerLoad, adapter: str) -> int:
    if adapter in worker.adapters:
        return _WARM
    if 0 < worker.record.adapter_slots <= len(worker.adapters):
        return _NO_SLOT
    return _WARM if adapter in worker.record.warm_adapters else _COLD
