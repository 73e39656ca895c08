"""The document behind `kvbaton status`."""

import asyncio
from dataclasses import asdict
from itertools import product
from typing import Any

from kvbaton_core.registry.interface import RouterRecord
from router.api.tiers import kv_bytes_per_token, possible_tiers, tier_statuses
from router.insight.caching import tier_name
from router.insight.counts import placement_counts, totals
from router.lifecycle.dispatcher import Dispatcher
from router.workers.state import WorkerState


async def cluster_status(
    dispatcher: Dispatcher, routers: list[RouterRecord], supervised: dict[str, Any]
) -> dict[str, Any]:
    model = dispatcher.model
    workers = sorted(model.directory.workers.values(), key=lambda worker: worker.record.id)
    counts, worker_statuses = await asyncio.gather(
        dispatcher.history.counts(), asyncio.gather(*map(_worker_status, workers))
    )
    unavailable = dispatcher.not_serving_reason()
    problems = [*supervised["problems"], *(worker.model_mismatch for worker in workers if worker.model_mismatch)]
    if dispatcher.settings.placement != "colocated":
        problems += _unpaired(workers)
    tiers = tier_statuses(model.directory, dict(zip(workers, worker_statuses, strict=True)))
    problems += (f"{tier_name(tier)} is failing: {tier['problem']}" for tier in tiers if tier["problem"])
    if counts is None:
        problems.append("the registry cannot be reached")
    if dispatcher.usage.problem:
        problems.append(dispatcher.usage.problem)
    return {
        "model": model.name,
        "checkpoint": model.checkpoint_name,
        "cluster": dispatcher.settings.cluster,
        "serving": unavailable is None,
        "problems": [unavailable.message, *problems] if unavailable else problems,
        "placement": model.load.mode,
        "transport": dispatcher.settings.transport,
        "context_tokens": model.context_len,
        "active_requests": dispatcher.active_requests,
        "queued_requests": model.queue.waiting + model.background_queue.waiting,
        "totals": None if counts is None else totals(counts),
        "placements": placement_counts(counts or {}),
        "targets": {"ttft_seconds": model.load.ttft, "tpot_seconds": model.load.tpot},
        "pools": supervised["pools"],
        "roles_move": supervised.get("roles_move", False),
        "scaling": supervised.get("scaling"),
        "workers": worker_statuses,
        "tiers": tiers,
        "possible_tiers": possible_tiers(model),
        "kv_bytes_per_token": kv_bytes_per_token(model),
        "routers": [_router_status(router) for router in routers],
        "events": supervised["events"],
    }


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
