"""A process's own copies of adapters. The operator's folder may be edited at any time, and a copy never is."""

import asyncio
import shutil
from collections.abc import Awaitable, Callable, Container
from pathlib import Path

from kvbaton_core.adapters import CONFIG_FILE, WEIGHTS_FILE, Adapter, refusing
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.errors import SetupError

_FILES = CONFIG_FILE, WEIGHTS_FILE
_PIECE_BYTES = 4 << 20  # a piece is copied with the GIL held, which a step must not notice

Reader = Callable[[str, int], Awaitable[bytes]]
"""Returns the piece of an adapter's file at an offset, which is empty at the file's end."""


def folder_reader(folder: Path) -> Reader:
    def read(file: str, offset: int) -> bytes:
        try:
            with (folder / file).open("rb") as opened:
                opened.seek(offset)
                return opened.read(_PIECE_BYTES)
        except OSError as error:  # its text has the path, and may reach the status, which any API key can read
            raise SetupError(f"cannot read {file}: {error.strerror}") from None

    return lambda file, offset: asyncio.to_thread(read, file, offset)


class AdapterCopies:
    """A folder for each hash, under `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def has(self, adapter_hash: str) -> bool:
        return all((self.path / adapter_hash / file).exists() for file in _FILES)

    def reader(self, adapter_hash: str) -> Reader:
        return folder_reader(self.path / adapter_hash)

    async def open(self, name: str, adapter_hash: str, checkpoint: Checkpoint | None = None) -> Adapter:
        """Returns a copy, having checked all of it. Raises `SetupError` if it is absent, unfit or has another hash."""
        adapter = await asyncio.to_thread(Adapter.open, name, self.path / adapter_hash, checkpoint)
        with refusing(name):
            if adapter.hash != adapter_hash:
                raise SetupError("its files have changed since they were first read")
        return adapter

    async def fetch(self, name: str, adapter_hash: str, read: Reader, checkpoint: Checkpoint | None = None) -> Adapter:
        """Makes a copy and opens it. A failure leaves no file behind."""
        folder = self.path / adapter_hash
        try:
            with refusing(name):
                self.path.mkdir(0o700, parents=True, exist_ok=True)
                folder.mkdir(exist_ok=True)
                for file in _FILES:
                    with (folder / file).open("wb") as copy:
                        while piece := await read(file, copy.tell()):
                            await asyncio.to_thread(copy.write, piece)
            return await self.open(name, adapter_hash, checkpoint)
        except BaseException:
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
            raise

    async def keep_only(self, hashes: Container[str]) -> None:
        for folder in self.path.glob("*"):
            if folder.name not in hashes:
                await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
