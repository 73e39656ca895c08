"""Prometheus metrics. Routers on one host share a port, so each answers for the whole cluster.

Those of requests are sums over the models. Where models differ, each is there again with `model_` and a `model` label.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, product
from typing import Any, get_args

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from router.insight.counts import BOUND_NAMES, SUM_SCALE, model_counts
from router.insight.models import distinct_tiers, every_model, is_one_plain_model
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
_MODEL_HISTOGRAMS = {
    "load_seconds": ("The wait of each request that found its model with no workers.",),
    "embedding_seconds": ("From arrival at a router to the vectors.",),
}
_MODEL_COUNTERS = {
    "embedded_inputs": ("Inputs that got a vector.",),
    "embedded_tokens": ("The tokens of those inputs.",),
}
_ADAPTER_COUNTERS = {
    "requests": "Requests that got a token.",
    "prompt_tokens": "Their prompt tokens.",
    "generated_tokens": "Tokens generated.",
}
_MODEL_GAUGES = {
    "open_requests": ("On all routers.", "active_requests"),
    "queued_requests": ("In all routers' queues.", "queued_requests"),
    "first_token_target_seconds": ("Its ttft setting.", "ttft_seconds"),
    "time_per_token_target_seconds": ("Its tpot setting.", "tpot_seconds"),
}
_STATES = ("serving", "starting", "idle", "loading", "down")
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


_Families = Mapping[str, tuple[str, ...]]
"""The meaning and then the labels of each metric, by its name."""
_Accounts = Mapping[tuple[str, ...], dict[str, int]]
"""Counts, by the label values that come before a metric's own: none for the cluster, or a model's name."""


class Metrics:
    """One scrape, from the default model's status and the others'. `counts` is None while the registry is away."""

    def __init__(
        self, status: dict[str, Any], counts: dict[str, int] | None, others: Sequence[dict[str, Any]] = ()
    ) -> None:
        self._status = status
        self._counts = counts
        self._statuses = [status, *others]
        self._every_worker = [worker for each in self._statuses for worker in each["workers"]]

    def text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield from self._cluster()
        yield from self._workers()
        if tiers := distinct_tiers(self._statuses):
            yield from self._tiers(tiers)
        if self._counts is not None:
            yield from _histograms(_HISTOGRAMS, {(): self._counts})
            yield from _counters(_COUNTERS, {(): self._counts})
        if not is_one_plain_model(self._status):
            yield from self._models()
            if self._counts is not None:
                yield from self._model_counts(self._counts)

    def _cluster(self) -> Iterator[Metric]:
        status, is_serving = self._status, any(each["serving"] for each in self._statuses)
        for name, meaning, value in (
            ("serving", "Whether this router would serve a request now.", is_serving),
            ("registry_up", "Whether this router reaches the registry.", self._counts is not None),
            ("open_requests", "On all routers.", sum(each["active_requests"] for each in status["routers"])),
            ("queued_requests", "In all routers' queues.", sum(each["queued_requests"] for each in status["routers"])),
            ("first_token_target_seconds", "The ttft setting.", status["targets"]["ttft_seconds"]),
            ("time_per_token_target_seconds", "The tpot setting.", status["targets"]["tpot_seconds"]),
        ):
            yield GaugeMetricFamily(f"kvbaton_{name}", meaning, float(value))

    def _models(self) -> Iterator[Metric]:
        models = self._status["models"]
        states = GaugeMetricFamily("kvbaton_model_state", "1 for the state that it is in.", labels=["model", "state"])
        pools = GaugeMetricFamily("kvbaton_model_workers", "Workers that are ready.", labels=["model", "role"])
        for model, state in product(every_model(self._status), _STATES):
            states.add_metric([model["name"], state], model["state"] == state)
        for model in models:
            for role, count in model["ready"].items():
                pools.add_metric([model["name"], role], count)
        meaning = "1 for each worker of the model, to join with the workers' own metrics."
        members = GaugeMetricFamily("kvbaton_model_worker_info", meaning, labels=["model", "worker"])
        for status in self._statuses:
            for worker in status["workers"]:
                members.add_metric([status["model"], worker["id"]], 1)
        yield from (states, pools, members)
        for name, (meaning, key) in _MODEL_GAUGES.items():
            gauge = GaugeMetricFamily(f"kvbaton_model_{name}", meaning, labels=["model"])
            for model in models:
                gauge.add_metric([model["name"]], (model | model["targets"])[key])
            yield gauge

    def _model_counts(self, counts: dict[str, int]) -> Iterator[Metric]:
        models = self._status["models"]
        own = {each["name"]: model_counts(counts, each["name"]) if models[1:] else counts for each in models}
        accounts: _Accounts = {(name,): each for name, each in own.items()}
        yield from _histograms(_HISTOGRAMS | _MODEL_HISTOGRAMS, accounts, "model")
        yield from _counters(_COUNTERS | _MODEL_COUNTERS, accounts, "model")
        adapters = [(model["name"], adapter["name"]) for model in models for adapter in model["adapters"]]
        for name, meaning in _ADAPTER_COUNTERS.items():
            family = CounterMetricFamily(f"kvbaton_adapter_{name}", meaning, labels=["model", "adapter"])
            for model, adapter in adapters:
                family.add_metric([model, adapter], own[model].get(f"adapter_{name}|{adapter}", 0))
            yield family

    def _workers(self) -> Iterator[Metric]:
        workers = [
            worker | {"kv_pages": worker["kv_pages_total"]}  # to Prometheus, `_total` means a counter
            for worker in self._every_worker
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

    def _tiers(self, tiers: list[dict[str, Any]]) -> Iterator[Metric]:
        tiers = [tier | {"failing": bool(tier["problem"])} for tier in tiers]
        for name, meaning in _TIER_GAUGES.items():
            gauge = GaugeMetricFamily(f"kvbaton_tier_{name}", meaning, labels=["tier", "id", "host"])
            for tier in tiers:
                host = "" if tier["hosts"][1:] else tier["hosts"][0]
                gauge.add_metric([tier["kind"], tier["id"], host], float(tier[name]))
            yield gauge
        kinds = sorted({tier["kind"] for tier in tiers})
        for name, meaning in _WORKER_TIER_COUNTERS.items():  # by worker, since a sum would fall whenever one ends
            counter = CounterMetricFamily(f"kvbaton_worker_{name}", meaning, labels=["worker", "tier"])
            for worker, kind in product(self._every_worker, kinds):
                if (count := worker.get(f"{kind}_{name}")) is not None:
                    counter.add_metric([worker["id"], kind], count)
            yield counter
        if self._counts is not None:
            meaning = "The cached tokens that were restored from a tier."
            restored = CounterMetricFamily("kvbaton_restored_tokens", meaning, labels=["tier"])
            for kind in kinds:
                restored.add_metric([kind], self._counts.get(f"restored_tokens|{kind}", 0))
            yield restored


def _histograms(families: _Families, accounts: _Accounts, *by: str) -> Iterator[Metric]:
    for name, (meaning, *labels) in families.items():
        family = HistogramMetricFamily("_".join(["kvbaton", *by, name]), meaning, labels=[*by, *labels])
        for (whose, counts), values in product(accounts.items(), product(*(_LABEL_VALUES[each] for each in labels))):
            series = "|".join([name, *values])
            totals = accumulate(counts.get(f"{series}|{bound}", 0) for bound in BOUND_NAMES)
            buckets = list(zip(BOUND_NAMES, totals, strict=True))
            family.add_metric([*whose, *values], buckets, counts.get(f"{series}|sum", 0) / SUM_SCALE)
        yield family


def _counters(families: _Families, accounts: _Accounts, *by: str) -> Iterator[Metric]:
    for name, (meaning, *labels) in families.items():
        family = CounterMetricFamily("_".join(["kvbaton", *by, name]), meaning, labels=[*by, *labels])
        for (whose, counts), values in product(accounts.items(), product(*(_LABEL_VALUES[each] for each in labels))):
            family.add_metric([*whose, *values], counts.get(f"{name}|{'|'.join(values)}", 0))
        yield family
