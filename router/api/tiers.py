"""The cluster's KV tiers, each once however many workers share it: their status, and clearing them."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, fields
from typing import Any

from grpc import StatusCode

from kvbaton_core.errors import KvbatonError, invalid
from kvbaton_core.kv_config import token_kv_bytes, why_no_tiers
from kvbaton_core.registry.interface import TierKind, TierRecord
from kvbaton_core.sizes import size
from kvbaton_core.tiers.folder import HOST_MEMORY
from kvbaton_core.tiers.segments import SegmentIndex
from kvbaton_core.tiers.tier import TierStats
from router.api.auth import Authenticator
from router.lifecycle.served_model import ServedModel
from router.workers.directory import WorkerDirectory
from router.workers.state import WorkerState


@dataclass(frozen=True, slots=True)
class _SharedTier:
    kind: TierKind
    id: str
    records: dict[WorkerState, TierRecord]

    @property
    def hosts(self) -> list[str]:
        return sorted({worker.record.host for worker in self.records})

    @property
    def problem(self) -> str:
        return next((record.problem for record in self.records.values() if record.problem), "")

    def __str__(self) -> str:
        return f"the {self.kind} tier on {', '.join(self.hosts)}"


def _shared_tiers(workers: Iterable[WorkerState]) -> list[_SharedTier]:
    """Returns the tiers, the faster first. One that cannot be opened has no id, and counts once for each host."""
    groups: dict[tuple[TierKind, str, str], dict[WorkerState, TierRecord]] = defaultdict(dict)
    for worker in workers:
        for tier in worker.record.tiers:
            groups[tier.kind, tier.id, "" if tier.id else worker.record.host][worker] = tier
    tiers = [_SharedTier(kind, tier_id, records) for (kind, tier_id, _), records in groups.items()]
    return sorted(tiers, key=lambda tier: (tier.kind, tier.hosts))


def tier_statuses(directory: WorkerDirectory, statuses: dict[WorkerState, dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the status of each tier, given that of each worker."""
    found = []
    for tier in _shared_tiers(statuses):
        index, records = directory.tiers.get(tier.id) or SegmentIndex(), tier.records.values()
        counters = {
            name: sum(statuses[worker].get(f"{tier.kind}_{name}", 0) for worker in tier.records)
            for name in (field.name for field in fields(TierStats))
        }
        found.append(
            {
                "kind": tier.kind,
                "id": tier.id,
                "hosts": tier.hosts,
                "workers": [worker.record.id for worker in tier.records],
                "limit_bytes": min(record.limit_bytes for record in records),
                "used_bytes": index.size_bytes,
                "files": len(index.sizes),
                "read_bytes_per_second": max(record.bytes_per_second for record in records),
                **counters,
                "problem": tier.problem,
            }
        )
    return found


def possible_tiers(model: ServedModel) -> list[TierKind]:
    """Returns the kinds of tier that this model could have, on hosts like this one."""
    formats = [worker.record.kv_format for worker in model.directory.workers.values()]
    # Under vLLM, `colocated` makes any KV immovable until a tier is turned on.
    is_immovable = model.settings.placement != "colocated" and any(each.immovable for each in formats)
    is_hybrid = any(each.window_tokens or each.state_bytes for each in formats)
    if model.task == "embed" or is_immovable or is_hybrid or why_no_tiers(model.settings, model.checkpoint.config):
        return []
    return ["host", "store"] if HOST_MEMORY.is_dir() else ["store"]


def kv_bytes_per_token(model: ServedModel) -> int:
    """Returns the size of a token's KV, or 0 if it is not known. Workers that move no KV do not give theirs."""
    if model.task == "embed":
        return 0
    formats = [worker.record.kv_format for worker in model.directory.workers.values()]
    config = model.checkpoint.config
    sizes = (each.page_bytes // each.block_size or token_kv_bytes(config, each.kv_dtype) for each in formats)
    return max(sizes, default=0)


async def clear_tiers(
    models: list[ServedModel], auth: Authenticator, tenant: str | None, only: ServedModel | None
) -> AsyncIterator[str]:
    """Clears every tier, whole or of one tenant or model, and yields a line for each. Raises if any is left."""
    if only and only.task == "embed":
        raise invalid(f"{only.name} makes embeddings, and keeps no KV")
    if tenant is not None:
        auth.check_is_no_group_key(tenant)
    tiers = _shared_tiers(worker for model in models for worker in model.directory.workers.values())
    if not tiers:
        message = "no worker of this cluster has a KV tier; to clear a folder that none uses, give --kv-store DIR"
        raise KvbatonError(StatusCode.FAILED_PRECONDITION, message)
    checkpoint, left = only.checkpoint.weights_hash if only else "", _out_of_reach(models, only)
    results = await asyncio.gather(*(_clear(tier, tenant, checkpoint) for tier in tiers))
    if tenant is not None and not (auth.has_tenant(tenant) or any(results) or left):
        message = "the cluster has no such tenant, and its tiers hold nothing of one; nothing was removed"
        raise KvbatonError(StatusCode.NOT_FOUND, message)
    for tier, result in zip(tiers, results, strict=True):
        if isinstance(result, str):
            left.append(f"{tier} was not cleared: {result}")
        else:
            yield f"Removed {size(result)} from {tier}"
    if left:
        raise KvbatonError(StatusCode.FAILED_PRECONDITION, "; ".join(left))


def _out_of_reach(models: list[ServedModel], only: ServedModel | None) -> list[str]:
    """Returns a sentence for each model whose tiers no worker has open, as when it is idle."""
    running = [model.settings for model in models if model.directory.workers]
    stores = {settings.kv_store for settings in running}
    left = []
    for model in (each for each in models if only in (None, each) and not each.directory.workers):
        if (store := model.settings.kv_store) and store not in stores:
            left.append(f"the store of {model.name} was not cleared, since it has no workers: give --kv-store {store}")
        if model.settings.kv_host_cache and not any(settings.kv_host_cache for settings in running):
            left.append(f"the host tier of {model.name} was not cleared, since it has no workers: load it first")
    return left


async def _clear(tier: _SharedTier, tenant: str | None, checkpoint: str) -> int | str:
    """Returns the bytes removed by the first worker that could clear the tier, or why none could."""
    reason = tier.problem or "its folder has not been opened"
    for worker in sorted(tier.records, key=lambda worker: not worker.connection.connected) if tier.id else ():
        try:
            return await worker.connection.clear_tier(tier.id, tenant, checkpoint)
        except KvbatonError as error:
            reason = error.message
    return reason
