"""The document behind `kvbaton status`. It describes one model, and lists them all."""

import asyncio
from collections import Counter
from dataclasses import asdict
from itertools import product
from typing import Any

from kvbaton_core.registry.interface import RouterRecord
from router.api.tiers import kv_bytes_per_token, possible_tiers, tier_statuses
from router.insight.caching import tier_name
from router.insight.counts import model_counts, placement_counts, totals
from router.insight.facts import ROLES
from router.lifecycle.dispatcher import Dispatcher
from router.lifecycle.served_model import ServedModel
from router.workers.state import WorkerState


async def cluster_status(
    dispatcher: Dispatcher,
    name: str,
    routers: list[RouterRecord],
    supervised: dict[str, Any],
    counts: dict[str, int] | None = None,
) -> dict[str, Any]:
    """Returns the status of the model with this name or adapter. It reads the counts, unless it is given them."""
    model = dispatcher.find(name) if name else dispatcher.model  # even if the first is missing, as the status says so
    workers = _workers(model)
    counts, worker_statuses = await asyncio.gather(
        dispatcher.history.counts() if counts is None else asyncio.sleep(0, counts),
        asyncio.gather(*map(_worker_status, workers)),
    )
    if counts and len(dispatcher.models) > 1:
        counts = model_counts(counts, model.name)
    own = _own_report(model, supervised)
    tiers = tier_statuses(model.directory, dict(zip(workers, worker_statuses, strict=True)))
    missing = _missing_models(dispatcher, supervised)
    problems = _model_problems(model, supervised)
    problems += (f"{each['name']} is not served: {each['problem']}" for each in missing if each["problem"])
    if own is not supervised:
        problems += supervised["problems"]
    problems += (f"{tier_name(tier)} is failing: {tier['problem']}" for tier in tiers if tier["problem"])
    if counts is None:
        problems.append("the registry cannot be reached")
    if dispatcher.usage.problem:
        problems.append(dispatcher.usage.problem)
    return {
        "model": model.name,
        "checkpoint": model.checkpoint_name,
        "adapter": model.adapter_named(name) or None,
        "task": model.task,
        "state": model.state,
        "cluster": dispatcher.settings.cluster,
        "serving": model.not_serving_reason() is None,
        "problems": problems,
        "placement": model.load.mode,
        "transport": model.settings.transport,
        "context_tokens": model.context_len,
        "active_requests": model.active_requests,
        "queued_requests": model.queue.waiting + model.background_queue.waiting,
        "totals": None if counts is None else totals(counts, model.task),
        "placements": placement_counts(counts or {}),
        "targets": _targets(model),
        "pools": own["pools"],
        "roles_move": own.get("roles_move", False),
        "scaling": own.get("scaling"),
        "workers": worker_statuses,
        "tiers": tiers,
        "possible_tiers": possible_tiers(model),
        "kv_bytes_per_token": kv_bytes_per_token(model),
        "routers": [_router_status(router) for router in routers],
        "events": _events(model, supervised),
        "models": [_model_summary(each, dispatcher, routers, supervised) for each in dispatcher.models],
        "missing_models": missing,
    }


def _model_summary(
    model: ServedModel, dispatcher: Dispatcher, routers: list[RouterRecord], supervised: dict[str, Any]
) -> dict[str, Any]:
    """Returns what the router knows of a model without asking its workers."""
    ready = [worker.record for worker in _workers(model) if worker.usable]
    roles = Counter[str](record.role for record in ready)
    is_alone = len(dispatcher.models) == 1
    traffic = [
        (router.active_requests, router.queued_requests) if is_alone else router.models.get(model.name, (0, 0))
        for router in routers
    ]
    return {
        "name": model.name,
        "aliases": model.aliases,
        "task": model.task,
        "default": model is dispatcher.model and "generate" not in dispatcher.catalog.missing_defaults,
        "state": model.state,
        "on_demand": model.settings.loads_on_demand,
        "problems": _model_problems(model, supervised),
        "pools": _own_report(model, supervised)["pools"],
        "ready": {role: roles[role] for role in ROLES},
        "targets": _targets(model),
        "active_requests": sum(active for active, _ in traffic),
        "queued_requests": sum(queued for _, queued in traffic),
        "adapters": [
            {"name": name, "hash": hash_, "workers": [each.id for each in ready if each.adapters.get(name) == hash_]}
            for name, hash_ in sorted(model.adapters.items())
        ],
    }


def _workers(model: ServedModel) -> list[WorkerState]:
    return sorted(model.directory.workers.values(), key=lambda worker: worker.record.id)


def _targets(model: ServedModel) -> dict[str, float]:
    return {"ttft_seconds": model.load.ttft, "tpot_seconds": model.load.tpot}


def _own_report(model: ServedModel, supervised: dict[str, Any]) -> dict[str, Any]:
    """Returns the supervisor's report on a model. That on an only model is the whole report."""
    reports: dict[str, dict[str, Any]] = supervised.get("models", {})
    if not reports.keys() - {model.settings.model_id}:
        return supervised
    return reports.get(model.settings.model_id, {"pools": {}, "problems": []})  # a rollout has removed it


def _model_problems(model: ServedModel, supervised: dict[str, Any]) -> list[str]:
    workers, unavailable = _workers(model), model.not_serving_reason()
    return [
        *([unavailable.message] if unavailable else []),
        *_own_report(model, supervised)["problems"],
        *(worker.model_mismatch for worker in workers if worker.model_mismatch),
        *(_unpaired(workers) if model.settings.placement != "colocated" else []),
    ]


def _missing_models(dispatcher: Dispatcher, supervised: dict[str, Any]) -> list[dict[str, str]]:
    """Returns the models that the supervisor has and this router lacks, as when their files cannot be read."""
    served = {model.settings.model_id for model in dispatcher.models}
    missing = []
    for report in (each for id_, each in supervised.get("models", {}).items() if id_ not in served):
        problem = report["load_error"] or report.get("router_error", "")
        missing.append({"name": report["name"], "state": "down" if problem else "starting", "problem": problem})
    return missing


def _events(model: ServedModel, supervised: dict[str, Any]) -> list[dict[str, str]]:
    """Returns the events of this model, and those of the whole cluster."""
    own = (event for event in supervised["events"] if event.get("model") in (None, model.settings.model_id))
    return [{"time": event["time"], "text": event["text"]} for event in own]


def for_a_tenant(supervised: dict[str, Any]) -> dict[str, Any]:
    """Returns the supervisor's report without the lines that could name other tenants."""
    hidden = "tenant_file has a problem, which `kvbaton status` names when it is given the cluster secret and no key"
    problems = [hidden if "tenant_file" in problem else problem for problem in supervised["problems"]]
    events = [event for event in supervised["events"] if "tenant_file" not in event["text"]]
    return supervised | {"problems": problems, "events": events}


def _router_status(router: RouterRecord) -> dict[str, Any]:
    shown = ("id", "host", "pid", "version", "grpc", "http", "active_requests", "queued_requests")
    return {name: getattr(router, name) for name in shown} | {"state": "draining" if router.draining else "ready"}


async def _worker_status(worker: WorkerState) -> dict[str, Any]:
    record = worker.record
    counters = await worker.connection.counters() if worker.connection.connected else None
    state = "refused" if worker.model_mismatch else "draining" if record.draining else "ready"
    step_cost = asdict(record.step_cost)
    overlap = step_cost.pop("overlap")  # apart, since an earlier release's doctor takes no sixth rate
    booked = worker.prefill_load + worker.decode_load + worker.others_prefill_load + worker.others_decode_load
    return {
        "id": record.id,
        "role": record.role,
        "state": "unreachable" if counters is None else state,
        "version": record.version,
        "engine": record.kv_format.engine,
        "host": record.host,
        "pid": record.pid,
        "active_requests": None,
        "kv_pages_held": None,
        "kv_pages_total": record.page_count,
        "block_size": record.kv_format.block_size,
        "step_tokens": record.step_tokens,
        "gap_growth": record.gap_growth,
        "draft_tokens": record.draft_tokens,
        "weight_bits": record.weight_bits,
        "kv_bits": record.kv_bits,
        "step_cost": step_cost,
        "step_overlap": overlap,
        "link_bytes_per_second": record.link_bytes_per_second,
        "context_tokens": record.context,
        "kv_format": asdict(record.kv_format),
        "booked_tokens": booked,
        "indexed_blocks": len(worker.blocks),
        **(counters or {}),
    }


def _unpaired(workers: list[WorkerState]) -> list[str]:
    prefill, decode = (
        {
            worker.record.kv_format: worker.record.id
            for worker in workers
            if worker.record.role == role and worker.usable
        }
        for role in ("prefill", "decode")
    )
    return [
        f"workers {prefill[ours]} and {decode[theirs]} cannot pair: {difference}"
        for ours, theirs in product(prefill, decode)
        if (difference := ours.mismatch(theirs))
    ]
