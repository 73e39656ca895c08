"""The registry for one machine that has no Redis program."""

import asyncio
import contextlib
import secrets
import time
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass
from itertools import takewhile

from kvbaton_core.registry.answers import AnswerMark, AnswerMarks
from kvbaton_core.registry.interface import (
    CHANGES_KEPT,
    REQUEST_TTL_SECONDS,
    ROUTER_TTL_SECONDS,
    TIER_PAGE,
    TIER_REMOVALS_KEPT,
    WORKER_TTL_SECONDS,
    HistoryBatch,
    IndexChange,
    PlacementRecord,
    RouterRecord,
    SegmentEntry,
    StoredResponse,
    TierChanges,
    TierCursor,
    WorkerRecord,
)
from kvbaton_core.registry.limits import LimitReply, LimitUpdate, TenantLedger


@dataclass(slots=True)
class _Entry:
    record: WorkerRecord
    blocks: set[bytes]
    expires_at: float


class _TierLog:
    """The last change to each segment of a tier, in order."""

    def __init__(self) -> None:
        self._epoch = secrets.token_hex(8)
        self._number = self._forgotten = 0
        self._changes: dict[str, tuple[int, SegmentEntry | None]] = {}
        self._removed: OrderedDict[str, int] = OrderedDict()

    def add(self, name: str, entry: SegmentEntry | None) -> None:
        if name in self._changes and self._changes[name][1] == entry:
            return
        self._number += 1
        self._changes.pop(name, None)
        self._removed.pop(name, None)
        self._changes[name] = self._number, entry
        if entry is None:
            self._removed[name] = self._number
        if len(self._removed) > TIER_REMOVALS_KEPT:
            oldest, self._forgotten = self._removed.popitem(last=False)
            del self._changes[oldest]

    def after(self, cursor: TierCursor | None) -> TierChanges:
        epoch, seen, began_at = cursor or ("", 0, 0)
        if from_start := epoch != self._epoch or self._forgotten > max(seen, began_at):
            seen, began_at = 0, self._number
        unseen = list(takewhile(lambda name: self._changes[name][0] > seen, reversed(self._changes)))
        names = unseen[::-1][:TIER_PAGE]
        cursor = TierCursor(self._epoch, self._changes[names[-1]][0] if names else seen, began_at)
        return TierChanges(cursor, {name: self._changes[name][1] for name in names}, from_start)


class MemoryRegistry:
    def __init__(self) -> None:
        self._workers: dict[str, _Entry] = {}
        self._routers: dict[str, tuple[float, RouterRecord]] = {}
        self._changes: deque[tuple[int, IndexChange]] = deque(maxlen=CHANGES_KEPT)
        self._change_count = 0
        self._changed = asyncio.Condition()
        self._tiers: dict[str, _TierLog] = defaultdict(_TierLog)
        self._placements: OrderedDict[str, tuple[float, PlacementRecord]] = OrderedDict()
        self._counts: Counter[str] = Counter()
        self._ledgers: dict[str, TenantLedger] = {}
        self._answers = AnswerMarks()
        self._last_batches: dict[str, int] = {}
        self._recent: dict[str, deque[bytes]] = {}
        self._responses: dict[str, OrderedDict[str, tuple[float, bytes]]] = defaultdict(OrderedDict)  # by owner
        self._response_bytes: Counter[str] = Counter()

    async def announce(self, worker: WorkerRecord, change: IndexChange | None) -> bool:
        self._expire()
        known = self._workers.get(worker.id)
        blocks = known.blocks if known and not (change and change.whole) else set()
        self._workers[worker.id] = _Entry(worker, blocks, time.monotonic() + WORKER_TTL_SECONDS)
        if change:
            blocks.update(change.stored)
            blocks.difference_update(change.evicted)
            self._change_count += 1
            self._changes.append((self._change_count, change))
            async with self._changed:
                self._changed.notify_all()
        return known is not None and known.record.index_version == worker.index_version - bool(change)

    async def withdraw(self, worker_id: str) -> None:
        self._workers.pop(worker_id, None)

    async def workers(self) -> list[WorkerRecord]:
        self._expire()
        return [entry.record for entry in self._workers.values()]

    async def index(self, worker_id: str) -> IndexChange | None:
        entry = self._workers.get(worker_id)
        return IndexChange(worker_id, entry.record.index_version, list(entry.blocks), [], whole=True) if entry else None

    async def changes(self, cursor: str | None, wait_seconds: float) -> tuple[str, list[IndexChange]]:
        seen = self._change_count if cursor is None else int(cursor)
        if cursor is not None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait_seconds), self._changed:
                    await self._changed.wait_for(lambda: self._change_count > seen)
        return str(self._change_count), [change for number, change in self._changes if number > seen]

    async def sync_tier(
        self, tier_id: str, cursor: TierCursor | None, changes: dict[str, SegmentEntry | None]
    ) -> TierChanges:
        for name, entry in changes.items():
            self._tiers[tier_id].add(name, entry)
        return self._tiers[tier_id].after(cursor)

    async def meet_routers(self, router: RouterRecord) -> list[RouterRecord]:
        self._expire()
        self._routers[router.id] = (time.monotonic() + ROUTER_TTL_SECONDS, router)
        return [record for _, record in self._routers.values() if record.id != router.id]

    async def add_history(self, batch: HistoryBatch) -> None:
        if self._last_batches.get(batch.writer_id, 0) >= batch.number:
            return
        self._last_batches[batch.writer_id] = batch.number
        self._counts.update(batch.counts)
        for request_id, placement in batch.placements.items():
            self._placements[request_id] = (time.monotonic() + REQUEST_TTL_SECONDS, placement)
            self._placements.move_to_end(request_id)
        for (list_name, kept), records in batch.records.items():
            self._recent.setdefault(list_name, deque(maxlen=kept)).extend(records)

    async def update_limits(self, router_id: str, updates: list[LimitUpdate]) -> list[LimitReply]:
        now, replies = time.monotonic(), []
        for update in updates:
            ledger = self._ledgers.setdefault(update.tenant_id, TenantLedger(update.known, now))
            replies.append(ledger.apply(router_id, update, now, len(self._routers)))
        return replies

    async def mark_answers(self, marks: list[AnswerMark]) -> list[int | None]:
        return [self._answers.add(mark) for mark in marks]

    async def placement(self, request_id: str) -> PlacementRecord | None:
        self._expire()
        return self._placements[request_id][1] if request_id in self._placements else None

    async def recent_requests(self, list_name: str, count: int) -> list[bytes]:
        return list(self._recent.get(list_name, ()))[-count:] if count else []

    async def counts(self) -> dict[str, int]:
        return dict(self._counts)

    async def store_response(self, owner: str, response: StoredResponse, limit_bytes: int, seconds: float) -> None:
        self._expire()
        kept, expires_at = self._responses[owner], time.monotonic() + seconds
        for earlier in filter(kept.__contains__, response.continues):
            kept[earlier] = (expires_at, kept.pop(earlier)[1])
        if response.id in kept:
            self._drop_response(owner, response.id)
        kept[response.id] = (expires_at, response.data)
        self._response_bytes[owner] += len(response.data)
        while self._response_bytes[owner] > limit_bytes:
            self._drop_response(owner, next(iter(kept)))

    async def responses(self, owner: str, ids: list[str]) -> list[bytes | None]:
        self._expire()
        kept = self._responses[owner]
        return [kept[id_][1] if id_ in kept else None for id_ in ids]

    async def delete_response(self, owner: str, response_id: str) -> bool:
        self._expire()
        if found := response_id in self._responses[owner]:
            self._drop_response(owner, response_id)
        return found

    async def close(self) -> None:
        """There is no connection to close."""

    def _drop_response(self, owner: str, response_id: str) -> None:
        self._response_bytes[owner] -= len(self._responses[owner].pop(response_id)[1])

    def _expire(self) -> None:
        now = time.monotonic()
        self._workers = {worker_id: entry for worker_id, entry in self._workers.items() if entry.expires_at > now}
        self._routers = {router_id: entry for router_id, entry in self._routers.items() if entry[0] > now}
        while self._placements and next(iter(self._placements.values()))[0] <= now:
            self._placements.popitem(last=False)
        for owner, kept in self._responses.items():
            while kept and next(iter(kept.values()))[0] <= now:
                self._drop_response(owner, next(iter(kept)))
