"""The router's mirror of the registry: the workers, their prefix caches and the load booked on them."""

import asyncio
import logging
import time
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field

from kvbaton_core.balance import Demand
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.hashing import hash_blocks
from kvbaton_core.registry.interface import IndexChange, Registry, RegistryError, WorkerRecord
from kvbaton_core.rpc.peers import Peering
from kvbaton_core.settings import PlacementMode, Settings
from kvbaton_core.tasks import Tasks
from router.scheduling.least_loaded import Candidate
from router.scheduling.load import Load
from router.workers.connection import WorkerConnection

logger = logging.getLogger(__name__)
_REFRESH_SECONDS = 0.25


class PromptBlocks(dict[int, list[bytes]]):
    """The hashes of a prompt's reusable blocks, by block size. A request that waits is looked up many times."""

    def __init__(self, prompt: list[int], cache_root: bytes) -> None:
        self.prompt = prompt
        self._cache_root = cache_root

    def __missing__(self, size: int) -> list[bytes]:
        return self.setdefault(size, hash_blocks(self._cache_root, self.prompt[:-1], size))


@dataclass(eq=False, slots=True)
class WorkerState(Load):
    connection: WorkerConnection
    connection_task: asyncio.Task[None]
    refusal: str | None
    """Why it gets no requests, if it runs another model."""
    blocks: set[bytes] = field(default_factory=set)
    index_version: int = 0

    @property
    def usable(self) -> bool:
        return self.connection.connected and self.refusal is None

    @property
    def loads(self) -> tuple[int, int]:
        return self.prefill_load + self.others_prefill_load, self.decode_load + self.others_decode_load

    def apply(self, change: IndexChange) -> None:
        """A change that follows a gap is skipped, and the next refresh reloads the index."""
        if change.whole and change.version > self.index_version:
            self.blocks.clear()
        elif change.version != self.index_version + 1:
            return
        self.blocks.update(change.stored)
        self.blocks.difference_update(change.evicted)
        self.index_version = change.version

    def cached_blocks(self, hashes: list[bytes]) -> int:
        """Workers evict a prefix from its end, so the blocks that one has come before those that it lacks."""
        return bisect_left(hashes, True, key=lambda block_hash: block_hash not in self.blocks)


class WorkerDirectory:
    """The registry says which workers exist, but a live connection outranks it: losing the registry loses no worker."""

    def __init__(self, registry: Registry, checkpoint: Checkpoint, peering: Peering) -> None:
        self.workers: dict[str, WorkerState] = {}
        self.router_count = 1
        """This one, and the others that have load booked."""
        self.ttft: float = Settings.model_fields["ttft"].default
        self.tpot: float = Settings.model_fields["tpot"].default
        self.demand = Demand()
        """What requests have asked of each pool since the supervisor last took this."""
        self.on_room: Callable[[], None] = lambda: None
        """Called when booked load is released."""
        self.pinned_mode: PlacementMode | None = None
        """These two are set for the length of an experiment."""
        self.pinned_workers: frozenset[str] = frozenset()
        self._registry = registry
        self._checkpoint = checkpoint
        self._peering = peering
        self._links = Tasks()
        self._cursor: str | None = None

    def usable(self) -> list[WorkerState]:
        """A worker that drains is the last resort."""
        members = [worker for worker in self.workers.values() if worker.usable]
        if self.pinned_workers:
            members = [worker for worker in members if worker.record.id in self.pinned_workers] or members
        return [worker for worker in members if not worker.record.draining] or members

    def candidates(self, blocks: PromptBlocks, max_tokens: int) -> list[Candidate]:
        """The workers that are up, and could hold this prompt."""
        length, candidates = len(blocks.prompt), []
        size = cached = 0
        hashes: list[bytes] = []
        for worker in self.usable():
            record, has = worker.record, worker.blocks
            if record.context <= length:
                continue
            if record.kv_format.block_size != size:
                size, cached = record.kv_format.block_size, 0
                hashes = blocks[size]
            # Most workers have as much as the one before: nothing, or a system prompt.
            if (cached and hashes[cached - 1] not in has) or (cached < len(hashes) and hashes[cached] in has):
                cached = worker.cached_blocks(hashes)
            candidates.append(
                Candidate(
                    record.id,
                    record.role,
                    record.kv_format,
                    length - size * cached,
                    worker.prefill_load + worker.others_prefill_load,
                    worker.decode_load + worker.others_decode_load,
                    record.context >= length + max_tokens,
                    hashes[cached - 1] if cached else None,
                )
            )
        return candidates

    async def run(self) -> None:
        reachable = True
        try:
            while True:
                try:
                    await self._refresh()
                    reachable = True
                except RegistryError as error:
                    if reachable:
                        logger.warning("the router cannot reach the registry, and keeps serving: %s", error)
                    reachable, self._cursor = False, None
                    await asyncio.sleep(_REFRESH_SECONDS)
        finally:
            await self._links.stop()

    async def _refresh(self) -> None:
        records = await self._registry.workers()
        self._set_members(records)
        # Read after the records, so an index that is still behind its record has missed a change for good.
        await self._follow_changes(wait_seconds=0)
        for record in records:
            worker = self.workers[record.id]
            if worker.index_version < record.index_version and (index := await self._registry.index(record.id)):
                worker.apply(index)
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

    def _set_members(self, records: list[WorkerRecord]) -> None:
        for record in records:
            if record.id in self.workers:
                worker = self.workers[record.id]
                worker.record = worker.connection.record = record
            else:
                connection = WorkerConnection(record, self._peering)
                self.workers[record.id] = WorkerState(
                    connection, self._links.start(connection.run()), self._refusal(record), record=record
                )
        for worker_id in self.workers.keys() - {record.id for record in records}:
            if not self.workers[worker_id].connection.connected:
                self.workers.pop(worker_id).connection_task.cancel()

    def _refusal(self, record: WorkerRecord) -> str | None:
        for name, theirs, ours in (
            ("checkpoint", record.kv_format.checkpoint, self._checkpoint.weights_hash),
            ("tokenizer", record.kv_format.tokenizer, self._checkpoint.tokenizer_hash),
        ):
            if theirs != ours:
                refusal = f"worker {record.id} is refused: its {name} ({theirs}) differs from the router's ({ours})"
                logger.warning("%s", refusal)
                return refusal
        return None
