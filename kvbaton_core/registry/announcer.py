"""Keeps one worker's record and prefix index in the registry, and rebuilds them if the registry loses them."""

import asyncio
import contextlib
import logging
from dataclasses import replace
from typing import Any

from kvbaton_core.registry.interface import IndexChange, Registry, RegistryError, WorkerRecord

logger = logging.getLogger(__name__)
_HEARTBEAT_SECONDS = 1.0


class Announcer:
    def __init__(self, registry: Registry, record: WorkerRecord) -> None:
        self._registry = registry
        self.record = record
        self.blocks: set[bytes] = set()
        self._unsent: dict[bytes, bool] | None = None  # None: the whole index is due
        self._changed = asyncio.Event()

    def note(self, changes: dict[bytes, bool]) -> None:
        for block_hash, stored in changes.items():
            (self.blocks.add if stored else self.blocks.discard)(block_hash)
        if self._unsent is not None:
            self._unsent |= changes
        self._changed.set()

    def amend(self, **fields: Any) -> None:
        self.record = replace(self.record, **fields)
        self._changed.set()

    async def run(self) -> None:
        reachable = True
        while True:
            self._changed.clear()
            try:
                await self._announce()
                reachable = True
            except RegistryError as error:
                if reachable:
                    logger.warning("%s cannot reach the registry, and keeps serving: %s", self.record.id, error)
                reachable, self._unsent = False, None
                await asyncio.sleep(_HEARTBEAT_SECONDS)
            if self._unsent is not None:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_HEARTBEAT_SECONDS):
                        await self._changed.wait()

    async def _announce(self) -> None:
        change = self._take_change()
        if change:
            self.record = replace(self.record, index_version=change.version)
        known = await self._registry.announce(self.record, change)
        if not known and not (change and change.whole):
            self._unsent = None

    def _take_change(self) -> IndexChange | None:
        unsent, self._unsent = self._unsent, {}
        worker_id, version = self.record.id, self.record.index_version + 1
        if unsent is None:
            return IndexChange(worker_id, version, list(self.blocks), [], whole=True)
        stored = [block_hash for block_hash, present in unsent.items() if present]
        evicted = [block_hash for block_hash, present in unsent.items() if not present]
        return IndexChange(worker_id, version, stored, evicted) if unsent else None
