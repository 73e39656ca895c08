"""A router's copy of what the registry knows of the workers, kept up to date in the background."""

import asyncio
import logging
import time

from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.registry.interface import TIER_PAGE, Registry, RegistryError, TierCursor, WorkerRecord
from kvbaton_core.rpc.peers import Peering
from kvbaton_core.settings import Task
from kvbaton_core.tasks import Tasks
from kvbaton_core.tiers.segments import SegmentIndex
from router.workers.adapters import AdapterNames
from router.workers.connection import WorkerConnection
from router.workers.state import PromptBlocks, WorkerState

logger = logging.getLogger(__name__)
_REFRESH_SECONDS = 0.25
_TIER_PAGES = 20


class WorkerDirectory:
    """One model's workers in the registry, and any that are still connected: losing the registry loses no worker."""

    def __init__(self, checkpoint: Checkpoint, task: Task, mirror: "RegistryMirror") -> None:
        self.workers: dict[str, WorkerState] = {}
        self.tiers = mirror.tiers
        self.adapters = AdapterNames()
        self.pinned_workers: frozenset[str] = frozenset()
        """The only workers to use, for the length of an experiment."""
        self._checkpoint = checkpoint
        self._task = task
        self._mirror = mirror

    def usable(self) -> list[WorkerState]:
        """Returns the workers that may get requests. Those that drain are a last resort."""
        usable = [worker for worker in self.workers.values() if worker.usable]
        if self.pinned_workers:
            usable = [worker for worker in usable if worker.record.id in self.pinned_workers] or usable
        return [worker for worker in usable if not worker.record.draining] or usable

    def note_placement(self, prompt: PromptBlocks, workers: set[WorkerState]) -> None:
        """Keeps the prefix indexes going without the registry, so that a conversation's turns still find its KV."""
        if not self._mirror.reachable:
            for worker in workers:
                worker.assume_cached(prompt)

    def mismatch(self, record: WorkerRecord) -> str | None:
        """Returns how the worker's model differs from this one, if it does."""
        for name, theirs, ours in (
            ("checkpoint", record.kv_format.checkpoint, self._checkpoint.weights_hash),
            ("tokenizer", record.kv_format.tokenizer, self._checkpoint.tokenizer_hash),
            ("task", "embed" if record.embedding else "generate", self._task),
        ):
            if theirs != ours:
                return f"worker {record.id} is refused: its {name} ({theirs}) differs from the router's ({ours})"
        return None


class RegistryMirror:
    """Keeps every model's directory up to date, from one reading of the registry."""

    def __init__(self, registry: Registry, peering: Peering) -> None:
        self.directories: dict[str, WorkerDirectory] = {}
        """By the id of the model, which its workers' records have."""
        self.workers: dict[str, WorkerState] = {}
        """Those of all the directories."""
        self.unserved: set[str] = set()
        """The ids of the workers whose model this router lacks, as when a rollout changes the list of models."""
        self.tiers: dict[str, SegmentIndex] = {}
        """The index of each tier that a worker has, by its id. Models may share a tier."""
        self.reachable = True
        self._registry = registry
        self._peering = peering
        self._connections = Tasks()
        self._cursor: str | None = None
        self._tier_cursors: dict[str, TierCursor] = {}

    async def run(self) -> None:
        try:
            while True:
                try:
                    await self._refresh()
                    self.reachable = True
                except RegistryError as error:
                    if self.reachable:
                        logger.warning("the router cannot reach the registry, and keeps serving: %s", error)
                    self.reachable, self._cursor = False, None
                    await asyncio.sleep(_REFRESH_SECONDS)
        finally:
            await self._connections.stop()

    async def _refresh(self) -> None:
        records = await self._registry.workers()
        self._set_workers(records)
        registered = [record.id for record in records if record.id in self.workers]
        # Read after the records, so an index that is still behind its record has missed a change for good.
        await self._follow_changes(wait_seconds=0)
        for worker_id in registered:
            worker = self.workers[worker_id]
            if worker.index_version < worker.record.index_version and (index := await self._registry.index(worker_id)):
                worker.apply(index)
        await self._follow_tiers()
        deadline = time.monotonic() + _REFRESH_SECONDS
        while (remaining := deadline - time.monotonic()) > 0:
            if await self._follow_changes(remaining):
                return

    async def _follow_changes(self, wait_seconds: float) -> bool:
        """Returns whether a new worker has announced itself."""
        self._cursor, changes = await self._registry.changes(self._cursor, wait_seconds)
        for change in changes:
            if worker := self.workers.get(change.worker_id):
                worker.apply(change)
        return any(change.whole and change.worker_id not in self.workers for change in changes)

    async def _follow_tiers(self) -> None:
        ids = {tier.id for worker in self.workers.values() for tier in worker.record.tiers if tier.id}
        for unused in self.tiers.keys() - ids:
            del self.tiers[unused], self._tier_cursors[unused]
        for error in await asyncio.gather(*map(self._follow_tier, ids), return_exceptions=True):
            if error:
                raise error

    async def _follow_tier(self, tier_id: str) -> None:
        """Reads a few pages of changes. The index of a large store takes several refreshes, and holds up none."""
        for _ in range(_TIER_PAGES):
            changes = await self._registry.sync_tier(tier_id, self._tier_cursors.get(tier_id), {})
            if changes.from_start:
                self.tiers[tier_id] = SegmentIndex()
            self._tier_cursors[tier_id] = changes.cursor
            for name, entry in changes.segments.items():
                if entry:
                    self.tiers[tier_id].add(name, entry.size_bytes)
                else:
                    self.tiers[tier_id].remove(name)
            if len(changes.segments) < TIER_PAGE:
                return

    def _set_workers(self, records: list[WorkerRecord]) -> None:
        for record in records:
            if worker := self.workers.get(record.id):
                worker.record = worker.connection.record = record
            elif directory := self.directories.get(record.model):
                self.workers[record.id] = directory.workers[record.id] = self._connect(record, directory)
        registered = {record.id for record in records}
        self.unserved = registered - self.workers.keys()
        for directory in self.directories.values():
            for worker_id in directory.workers.keys() - registered:
                if not self.workers[worker_id].connection.connected:
                    del directory.workers[worker_id]
                    self.workers.pop(worker_id).connection_task.cancel()
            directory.adapters.follow(directory.workers.values())

    def _connect(self, record: WorkerRecord, directory: WorkerDirectory) -> WorkerState:
        if mismatch := directory.mismatch(record):
            logger.warning("%s", mismatch)
        connection = WorkerConnection(record, self._peering)
        task = self._connections.start(connection.run())
        return WorkerState(connection, task, mismatch, tier_indexes=self.tiers, record=record)
