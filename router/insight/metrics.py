"""Prometheus metrics. Routers on one host share a port, so each answers for the whole cluster."""

from collections.abc import Iterator
from itertools import accumulate, product
from typing import Any, get_args

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from router.insight.counts import BOUND_NAMES, SUM_SCALE
from router.insight.record import PHASES, Outcome
from router.scheduling.interface import Reason

# Every series is there from the start, at 0, or `rate` would miss its first events.
_LABEL_VALUES = {
    "phase": PHASES,
    "outcome": get_args(Outcome),
    "code": ("resource_exhausted", "rate_limited", "unavailable", "invalid_argument", "not_found"),
    "placement": ("split", "colocated"),
    "reason": get_args(Reason),
}
_HISTOGRAMS = {
    "phase_seconds": ("Time in each phase. For transfer, the part that prefill did not hide.", "phase"),
    "first_token_seconds": ("TTFT: from arrival at a router to the first token.",),
    "time_per_token_seconds": ("TPOT: each answer's mean time between tokens.",),
}
_COUNTERS = {
    "requests": ("Requests that passed their checks, by how they ended.", "outcome"),
    "refusals": ("Requests turned away before any work, by gRPC status, or for a tenant's own limit.", "code"),
    "placements": ("Requests that got a token, by their last placement.", "placement", "reason"),
    "cache_hits": ("Requests with some of their prompt cached.",),
    "prompt_tokens": ("Prompt tokens, cached ones included.",),
    "cached_tokens": ("Prompt tokens found in a cache.",),
    "generated_tokens": ("Tokens generated.",),
    "transferred_bytes": ("KV shipped from prefill workers to decode workers.",),
    "recomputed_tokens": ("Tokens whose KV was lost, and computed again.",),
    "migrations": ("Times that a request was placed again.",),
}
_WORKER_GAUGES = {
    "active_requests": "Requests that are queued, running or holding pages.",
    "kv_pages_held": "KV pages of requests and leases.",
    "kv_pages_cached": "KV pages in the prefix cache.",
    "kv_pages": "All KV pages.",
    "link_bytes_per_second": "How fast KV reaches it, or 0 if that is not known.",
}
_WORKER_COUNTERS = {
    "steps": "Forward passes.",
    "preemptions": "Streams set aside for want of pages.",
    "transfers_failed": "Transfers that ended in a recompute.",
}
_TIER_GAUGES = {
    "used_bytes": "The size of its files.",
    "limit_bytes": "The most that it may hold.",
    "read_bytes_per_second": "How fast it has restored lately, or 0 if that is not known.",
    "failing": "Whether it cannot be read or written now.",
}
_WORKER_TIER_COUNTERS = {
    "tokens_saved": "Tokens whose KV it has saved.",
    "saves_failed": "Saves that were given up.",
    "restores_failed": "Restores that ended in a recompute.",
}


class Metrics:
    """One scrape. `counts` is None while the registry is out of reach."""

    def __init__(self, status: dict[str, Any], counts: dict[str, int] | None) -> None:
        self._status = status
        self._counts = counts

    def text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield from self._cluster()
        yield from self._workers()
        if self._status["tiers"]:
            yield from self._tiers()
        if self._counts is not None:
            yield from _histograms(self._counts)
            yield from _counters(self._counts)

    def _cluster(self) -> Iterator[Metric]:
        status = self._status
        for name, meaning, value in (
            ("serving", "Whether this router would serve a request now.", status["serving"]),
            ("registry_up", "Whether this router reaches the registry.", self._counts is not None),
            ("open_requests", "On all routers.", sum(each["active_requests"] for each in status["routers"])),
            ("queued_requests", "In all routers' queues.", sum(each["queued_requests"] for each in status["routers"])),
            ("first_token_target_seconds", "The ttft setting.", status["targets"]["ttft_seconds"]),
            ("time_per_token_target_seconds", "The tpot setting.", status["targets"]["tpot_seconds"]),
        ):
            yield GaugeMetricFamily(f"kvbaton_{name}", meaning, float(value))

    def _workers(self) -> Iterator[Metric]:
        workers = [
            worker | {"kv_pages": worker["kv_pages_total"]}  # to Prometheus, `_total` means a counter
            for worker in self._status["workers"]
            if worker["state"] != "unreachable"
        ]
        pools = GaugeMetricFamily("kvbaton_workers", "Workers that are ready.", labels=["role"])
        for role in ("prefill", "decode"):
            pools.add_metric([role], sum((worker["role"], worker["state"]) == (role, "ready") for worker in workers))
        yield pools
        for kind, meanings in ((GaugeMetricFamily, _WORKER_GAUGES), (CounterMetricFamily, _WORKER_COUNTERS)):
            for name, meaning in meanings.items():
                family = kind(f"kvbaton_worker_{name}", meaning, labels=["worker", "role"])
                for worker in workers:
                    family.add_metric([worker["id"], worker["role"]], worker.get(name, 0))
                yield family

    def _tiers(self) -> Iterator[Metric]:
        tiers = [tier | {"failing": bool(tier["problem"])} for tier in self._status["tiers"]]
        for name, meaning in _TIER_GAUGES.items():
            gauge = GaugeMetricFamily(f"kvbaton_tier_{name}", meaning, labels=["tier", "id", "host"])
            for tier in tiers:
                host = "" if tier["hosts"][1:] else tier["hosts"][0]
                gauge.add_metric([tier["kind"], tier["id"], host], float(tier[name]))
            yield gauge
        kinds = sorted({tier["kind"] for tier in tiers})
        for name, meaning in _WORKER_TIER_COUNTERS.items():  # by worker, since a sum would fall whenever one ends
            counter = CounterMetricFamily(f"kvbaton_worker_{name}", meaning, labels=["worker", "tier"])
            for worker, kind in product(self._status["workers"], kinds):
                if (count := worker.get(f"{kind}_{name}")) is not None:
                    counter.add_metric([worker["id"], kind], count)
            yield counter
        if self._counts is not None:
            meaning = "The cached tokens that were restored from a tier."
            restored = CounterMetricFamily("kvbaton_restored_tokens", meaning, labels=["tier"])
            for kind in kinds:
                restored.add_metric([kind], self._counts.get(f"restored_tokens|{kind}", 0))
            yield restored


def _histograms(counts: dict[str, int]) -> Iterator[Metric]:
    for name, (meaning, *labels) in _HISTOGRAMS.items():
        family = HistogramMetricFamily(f"kvbaton_{name}", meaning, labels=labels)
        for values in product(*(_LABEL_VALUES[label] for label in labels)):
            series = "|".join([name, *values])
            totals = accumulate(counts.get(f"{series}|{bound}", 0) for bound in BOUND_NAMES)
            buckets = list(zip(BOUND_NAMES, totals, strict=True))
            family.add_metric(values, buckets, counts.get(f"{series}|sum", 0) / SUM_SCALE)
        yield family


def _counters(counts: dict[str, int]) -> Iterator[Metric]:
    for name, (meaning, *labels) in _COUNTERS.items():
        family = CounterMetricFamily(f"kvbaton_{name}", meaning, labels=labels)
        for values in product(*(_LABEL_VALUES[label] for label in labels)):
            family.add_metric(values, counts.get(f"{name}|{'|'.join(values)}", 0))
        yield family
