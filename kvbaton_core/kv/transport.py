"""The seam between a decode worker and the way KV reaches it."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Protocol

from kvbaton_core.kv.chunk import KvChunk


@dataclass(frozen=True, slots=True)
class KvSource:
    """The worker that is computing a job's KV."""

    worker_id: str
    address: str
    job_id: str


class Transport(Protocol):
    def fetch(self, source: KvSource, start: int, end: int) -> AsyncGenerator[KvChunk, None]:
        """Yields unverified chunks in order, each as soon as it is computed. Raises `TransferError`."""

    async def close(self) -> None: ...
