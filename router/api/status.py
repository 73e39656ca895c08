"""The document behind `kvbaton status`."""

import asyncio
from collections import Counter
from dataclasses import asdict
from itertools import product
from typing import Any

from kvbaton_core.registry.interface import RouterRecord
from router.insight.ledger import COUNT_NAMES
from router.lifecycle.dispatcher import Dispatcher
from router.workers.directory import WorkerState


async def cluster_status(
    dispatcher: Dispatcher, routers: list[RouterRecord], supervised: dict[str, Any]
) -> dict[str, Any]:
    members = sorted(dispatcher.directory.workers.values(), key=lambda worker: worker.record.id)
    totals, *workers = await asyncio.gather(dispatcher.ledger.totals(), *(_worker_status(worker) for worker in members))
    unavailable_reason = dispatcher.unavailable_reason()
    problems = [*supervised["problems"], *(worker.refusal for worker in members if worker.refusal)]
    if dispatcher.settings.placement != "colocated":
        problems += _unpaired(members)
    if totals is None:
        problems.append("the registry cannot be reached")
    return {
        "model": dispatcher.model,
        "cluster": dispatcher.settings.cluster,
        "serving": unavailable_reason is None,
        "problems": [unavailable_reason.message, *problems] if unavailable_reason else problems,
        "placement": dispatcher.directory.pinned_mode or dispatcher.settings.placement,
        "transport": dispatcher.settings.transport,
        "context_tokens": dispatcher.context,
        "active_requests": dispatcher.active_requests,
        "queued_requests": dispatcher.admission.waiting,
        "totals": None if totals is None else {name: totals[name] for name in COUNT_NAMES},
        "placements": _placements(totals or Counter()),
        "targets": {"ttft_seconds": dispatcher.directory.ttft, "tpot_seconds": dispatcher.directory.tpot},
        "pools": supervised["pools"],
        "roles_move": supervised.get("roles_move", False),
        "workers": workers,
        "routers": [_router_status(router) for router in routers],
        "events": supervised["events"],
    }


def _placements(totals: Counter[str]) -> list[dict[str, Any]]:
    counts = [(*name.split(":"), count) for name, count in totals.most_common() if ":" in name]
    return [{"placement": placement, "reason": reason, "requests": count} for placement, reason, count in counts]


def _router_status(router: RouterRecord) -> dict[str, Any]:
    shown = ("id", "host", "pid", "version", "grpc", "http", "active_requests", "queued_requests")
    return {name: getattr(router, name) for name in shown} | {"state": "draining" if router.draining else "ready"}


async def _worker_status(worker: WorkerState) -> dict[str, Any]:
    record = worker.record
    counters = await worker.connection.counters() if worker.connection.connected else None
    return {
        "id": record.id,
        "role": record.role,
        "state": "unreachable" if counters is None else _state(worker),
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
        "step_cost": asdict(record.step_cost),
        "link_bytes_per_second": record.link_bytes_per_second,
        "context_tokens": record.context,
        "kv_format": asdict(record.kv_format),
        "booked_tokens": sum(worker.loads),
        "indexed_blocks": len(worker.blocks),
        **(counters or {}),
    }


def _state(worker: WorkerState) -> str:
    return "refused" if worker.refusal else "draining" if worker.record.draining else "ready"


def _unpaired(members: list[WorkerState]) -> list[str]:
    prefill, decode = (
        {
            worker.record.kv_format: worker.record.id
            for worker in members
            if worker.record.role == role and worker.usable
        }
        for role in ("prefill", "decode")
    )
    return [
        f"workers {prefill[ours]} and {decode[theirs]} cannot pair: {difference}"
        for ours, theirs in product(prefill, decode)
        if (difference := ours.mismatch(theirs))
    ]
