"""A worker's LoRA adapters. Each is loaded first and named later, so that all workers have it before any request."""

import asyncio
import os
import shutil
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import psutil

from kvbaton_core.adapter_copies import AdapterCopies, Reader
from kvbaton_core.adapters import refusing
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.engine.loop import EngineLoop


class WorkerAdapters:
    def __init__(
        self, loop: EngineLoop, amend_record: Callable[..., None], checkpoint: Checkpoint, folder: Path
    ) -> None:
        """`folder` holds the copies of all workers on this host, each under its process id."""
        self.copies = AdapterCopies(folder / str(os.getpid()))
        self.loaded: set[str] = set()
        """The hashes of those that the engine has."""
        self._loop = loop
        self._amend_record = amend_record
        self._checkpoint = checkpoint
        self._lock = asyncio.Lock()

    async def load(self, name: str, adapter_hash: str, read: Reader) -> None:
        """Copies an adapter, checks it against the model and gives it to the engine, or raises `SetupError`."""
        async with self._lock:
            if adapter_hash in self.loaded:
                return
            await asyncio.to_thread(_remove_abandoned, self.copies.path.parent)
            try:
                adapter = await self.copies.fetch(name, adapter_hash, read, self._checkpoint)
                with refusing(name):
                    await self._loop.add_adapter(adapter)
                self.loaded.add(adapter_hash)
            finally:
                await self.copies.keep_only(self.loaded)

    async def announce(self, names: Mapping[str, str], retired: Collection[str]) -> None:
        """Announces the names whose hashes are loaded. It keeps the `retired` ones, and unloads every other."""
        async with self._lock:
            named = {name: adapter_hash for name, adapter_hash in names.items() if adapter_hash in self.loaded}
            unnamed = self.loaded - set(named.values())
            self._amend_record(adapters=named, retired_adapters=tuple(sorted(unnamed.intersection(retired))))
            for adapter_hash in unnamed.difference(retired):
                await self._loop.remove_adapter(adapter_hash)
                self.loaded.remove(adapter_hash)
            await self.copies.keep_only(self.loaded)


def _remove_abandoned(folder: Path) -> None:
    """Removes the copies of workers that were killed."""
    for copies in folder.glob("*"):
        if copies.name.isdecimal() and not psutil.pid_exists(int(copies.name)):
            shutil.rmtree(copies, ignore_errors=True)
