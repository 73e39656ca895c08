"""One tier as a worker sees it: its folder, its index, its size limit and its health.

The folder is the truth. The workers that share one keep their indexes in step through the registry, and each scans it
now and then, for what other clusters and people have done. Any of them evicts, in the same order.
"""

import asyncio
import logging
import math
import random
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from kvbaton_core.kv.link_meter import LinkMeter
from kvbaton_core.kv.page_files import THREADS, WRITE_SECONDS, DiskError, on_disk
from kvbaton_core.registry.interface import (
    TIER_PAGE,
    Registry,
    RegistryError,
    SegmentEntry,
    TierCursor,
    TierKind,
    TierRecord,
)
from kvbaton_core.settings import USUAL_STORE_BYTES
from kvbaton_core.tasks import within
from kvbaton_core.tiers.folder import Folder, remove_abandoned_host_tiers
from kvbaton_core.tiers.retention import Retention
from kvbaton_core.tiers.segments import SegmentIndex, tenant_of

logger = logging.getLogger(__name__)
T = TypeVar("T")
_SYNC_SECONDS = 0.25
_SCAN_SHARE = 0.005  # of the time
_LEAST_SCAN_INTERVAL = 5.0
_MOST_SCAN_INTERVAL = {"host": 300.0, "store": 3600.0}  # a scan also shows that a host's tier is not abandoned
_SCAN_SECONDS = 300.0
_FIRST_PAUSE_SECONDS, _LAST_PAUSE_SECONDS = 5.0, 60.0
_LEAST_FILES, _BYTES_FOR_A_FILE = 100_000, 4_000_000


@dataclass(slots=True)
class TierStats:
    tokens_saved: int = 0
    tokens_dropped: int = 0
    """Evicted from the worker's cache before the disk had taken them."""
    tokens_restored: int = 0
    saves_failed: int = 0
    restores_failed: int = 0


class Pause:
    """Keeps a failing disk out of use, for twice as long after each failure in a row."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._cause = ""
        self._seconds = self._until = 0.0

    @property
    def active(self) -> bool:
        return time.monotonic() < self._until

    @property
    def problem(self) -> str:
        """The last failure, until a try has succeeded or none has been made for a while."""
        is_recent = self._seconds and time.monotonic() < self._until + _LAST_PAUSE_SECONDS
        return f"{self._what}: {self._cause}" if is_recent else ""

    def note_failure(self, error: DiskError) -> None:
        if not self.active:
            self._seconds = min(max(2 * self._seconds, _FIRST_PAUSE_SECONDS), _LAST_PAUSE_SECONDS)
            self._until, self._cause = time.monotonic() + self._seconds, str(error)
            logger.warning("%s; the next try is in %g s", self.problem, self._seconds)

    def note_success(self) -> None:
        if not self.active:
            self._seconds = 0


class Tier:
    def __init__(self, kind: TierKind, path: Path, limit_bytes: int | None, registry: Registry) -> None:
        """With no limit it takes the folder's own, so that a forgotten flag does not empty a large store."""
        self.kind = kind
        self.id = ""
        """Empty until the folder has been opened."""
        self.folder = Folder(path)
        self._given_bytes = limit_bytes
        self.index = SegmentIndex()
        self.retention = Retention[str](limit_bytes or USUAL_STORE_BYTES)
        self.meter = LinkMeter()
        self.speed_is_stale = False
        self.stats = TierStats()
        self.reads, self.writes = Pause(f"{path} cannot be read"), Pause(f"{path} cannot be written")
        self.scanned = asyncio.Event()
        self.readers = asyncio.Semaphore(THREADS)
        """Held for each read, so that the wait for a thread takes no buffer, and is not mistaken for a stall."""
        self._registry = registry
        self._cursor: TierCursor | None = None
        self._unsent: dict[str, SegmentEntry | None] = {}
        self._unconfirmed: set[str] = set()  # which the registry may lack, unless another worker has sent them
        self._unwritten: dict[str, float | None] = {}  # as `Folder.update` takes them
        self._scan_due = asyncio.Event()
        self._syncing, self._flushing = asyncio.Lock(), asyncio.Lock()

    @property
    def limit_bytes(self) -> int:
        return self.retention.limit_bytes

    @property
    def _most_files(self) -> int:
        return max(_LEAST_FILES, self.limit_bytes // _BYTES_FOR_A_FILE)

    def record(self, format_id: str) -> TierRecord:
        speed, problem = self.meter.bytes_per_second, self.reads.problem or self.writes.problem
        state = self.reads.active, problem, self.speed_is_stale
        return TierRecord(self.kind, self.id, format_id, self.limit_bytes, speed, *state)

    async def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Runs one of the folder's methods. Raises `DiskError`."""
        return await on_disk(f"{self.kind}-folder", WRITE_SECONDS, function, *arguments)

    def note_saved(self, name: str, entry: SegmentEntry) -> None:
        self._unwritten.pop(name, None)
        self._change(name, entry)

    def set_priority(self, name: str, priority: float) -> None:
        if priority != self.retention.entries[name].priority:
            self._unwritten[name] = priority
            self._change(name, SegmentEntry(self.index.sizes[name], priority))

    def discard(self, names: Iterable[str]) -> None:
        """Takes files out of the index at once, and out of the folder at the next `flush`."""
        for name in names:
            self._unwritten[name] = None
            if name in self.index.sizes:
                self._change(name, None)

    def shrink_to(self, size_bytes: int, below: float = math.inf) -> bool:
        """Evicts segments whose priority is `below` this, until the rest fit. Returns whether they do."""
        while self.index.size_bytes > size_bytes or len(self.index.sizes) > self._most_files:
            if (name := self.retention.victim(below)) is None:
                return False
            self.discard([name])
        return True

    async def flush(self) -> None:
        """Carries out the removals and the changes of priority in the folder. Raises `DiskError`."""
        async with self._flushing:
            while batch := dict(islice(self._unwritten.items(), TIER_PAGE)):
                missing = await self.call(self.folder.update, batch)
                for name, priority in batch.items():
                    if self._unwritten.get(name, math.nan) == priority:
                        del self._unwritten[name]
                self.discard(missing)

    async def sync(self) -> None:
        """Trades changes to the index with the registry, if that can be reached."""
        async with self._syncing:
            with suppress(RegistryError):
                while self.id and await self._sync_once():
                    pass

    async def clear(self, tenant: str | None, checkpoint: str = "") -> int:
        """Removes what `Folder.clear` does. Returns its size, or raises `DiskError`."""
        size_bytes = await on_disk(f"{self.kind}-scan", _SCAN_SECONDS, self.folder.clear, tenant, checkpoint)
        await self._scan()
        return size_bytes

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_scanning())
            tasks.create_task(self._keep_syncing())
            tasks.create_task(self._keep_within_limit())

    async def _keep_syncing(self) -> None:
        while True:
            await asyncio.sleep(_SYNC_SECONDS)
            await self.sync()

    async def _keep_within_limit(self) -> None:
        """Evicts what workers that saved at the same time have put in beyond the limit."""
        while True:
            await asyncio.sleep(random.uniform(0, 2 * _SYNC_SECONDS))  # or every worker would evict the same files
            if self.id and not self.writes.active:
                self.shrink_to(self.limit_bytes)
                try:
                    await self.flush()
                except DiskError as error:
                    self.writes.note_failure(error)

    async def _keep_scanning(self) -> None:
        while True:
            self._scan_due.clear()
            began = time.monotonic()
            try:
                await self._scan()
            except DiskError as error:
                self.writes.note_failure(error)
            self.scanned.set()
            interval = min((time.monotonic() - began) / _SCAN_SHARE, _MOST_SCAN_INTERVAL[self.kind]) if self.id else 0
            with suppress(TimeoutError):
                await within(self._scan_due.wait(), max(interval, _LEAST_SCAN_INTERVAL))

    async def _scan(self) -> None:
        found_id = await self.call(self.folder.open)
        settled_bytes = await self.call(self.folder.settle_size, self._given_bytes)
        self.retention.limit_bytes = settled_bytes or self.limit_bytes
        if found_id != self.id:
            self.id, self._cursor = found_id, None
            await self.sync()  # first, so that only the differences are sent
            self._scan_due.clear()
        if self.kind == "host":
            await self.call(remove_abandoned_host_tiers)
        changes = await on_disk(f"{self.kind}-scan", _SCAN_SECONDS, self._differences, self.index.sizes.copy())
        for count, (name, entry) in enumerate(changes.items(), 1):
            if name in self._unwritten:
                continue
            if entry and name not in self.index.sizes:
                self._apply(name, entry)
                self._unconfirmed.add(name)
            else:
                self._change(name, entry)
            if count % TIER_PAGE == 0:
                await asyncio.sleep(0)
        await self.sync()

    def _differences(self, sizes: dict[str, int]) -> dict[str, SegmentEntry | None]:
        """Returns how the folder differs from an index with these sizes. It runs on a thread."""
        found, entries = self.folder.scan(), self.retention.entries
        changes: dict[str, SegmentEntry | None] = dict.fromkeys(sizes.keys() - found.keys())
        for name, entry in found.items():
            known = entries.get(name)
            if known is None and name in sizes:  # evicted during the scan
                continue
            if known is None or known.size_bytes != entry.size_bytes or entry.priority > known.priority + 1:
                changes[name] = entry
        return changes

    async def _sync_once(self) -> bool:
        """Sends and receives one page of changes. Returns whether there are more."""
        sent = dict(islice(self._unsent.items(), TIER_PAGE))
        received = await self._registry.sync_tier(self.id, self._cursor, sent)
        self._cursor = received.cursor
        for name, entry in sent.items():
            if self._unsent.get(name) is entry:
                self._unsent.pop(name, None)
        if received.from_start:  # the registry has lost the index, or this worker has missed removals
            self._unconfirmed = set(self.index.sizes)
            self._scan_due.set()
        self._unconfirmed.difference_update(received.segments)
        for name, entry in received.segments.items():
            self._apply(name, self._unsent.get(name, entry))
        if len(received.segments) == TIER_PAGE:
            return True
        # A set's order differs between processes, so each worker sends another part of what the registry lacks.
        for name in [self._unconfirmed.pop() for _ in range(min(TIER_PAGE, len(self._unconfirmed)))]:
            if known := self.retention.entries.get(name):
                self._unsent[name] = SegmentEntry(known.size_bytes, known.priority)
        return bool(self._unsent or self._unconfirmed)

    def _change(self, name: str, entry: SegmentEntry | None) -> None:
        if len(self._unsent) > 2 * self._most_files:  # the registry has long been out of reach
            self._unsent, self._cursor = {}, None
        self._unsent[name] = entry
        self._apply(name, entry)

    def _apply(self, name: str, entry: SegmentEntry | None) -> None:
        if entry is None:
            self.index.remove(name)
            self.retention.remove(name)
        else:
            self.index.add(name, entry.size_bytes)
            self.retention.put(name, *entry, tenant_of(name), time.time())
