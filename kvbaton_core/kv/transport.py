"""The seam between a decode worker and the way KV reaches it."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Protocol

from kvbaton_core.engine.interface import KvBytes
from kvbaton_core.kv.buffers import BufferPool
from kvbaton_core.kv.chunk import KvChunk, chunk_tokens
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.kv.meter import LinkMeter
from kvbaton_core.stubs import worker_pb2 as pb
from kvbaton_core.tasks import discard


@dataclass(frozen=True, slots=True)
class KvSource:
    """The worker that is computing a job's KV."""

    worker_id: str
    address: str
    job_id: str


class Transport(Protocol):
    meter: LinkMeter

    def fetch(self, source: KvSource, start: int, end: int) -> AsyncGenerator[KvChunk, None]:
        """Yields unverified chunks in order, each as soon as it is computed. Raises `TransferError`."""

    async def close(self) -> None: ...


class ChunkTransport(ABC):
    """Asks for several chunks at once, so that the link is busy while each end copies. Subclasses move one chunk."""

    def __init__(self, kv_format: KvFormat, calls: int, buffers: BufferPool) -> None:
        self.meter = LinkMeter()
        self.buffers = buffers
        """For the chunks that this worker sends, too."""
        self._chunk_tokens = chunk_tokens(kv_format)
        self._calls = calls

    async def fetch(self, source: KvSource, start: int, end: int) -> AsyncGenerator[KvChunk, None]:
        asked: deque[asyncio.Task[KvChunk]] = deque()
        try:
            while start < end:
                # Chunks may be short, so there are at least this many more. None is asked for that may not exist.
                certain = -(-(end - start) // self._chunk_tokens)
                while len(asked) < min(self._calls, certain):
                    request = pb.ChunkRequest(job_id=source.job_id, start=start, skip=len(asked), end=end)
                    asked.append(asyncio.create_task(self._timed(source, request)))
                chunk = await asked.popleft()
                yield chunk
                start = chunk.header.end
        finally:
            for task in asked:
                discard(task)

    @abstractmethod
    async def take(self, source: KvSource, request: pb.ChunkRequest) -> KvChunk:
        """Raises `TransferError`."""

    def lend(self, data: KvBytes) -> tuple[pb.Loan, KvBytes] | None:
        """If peers can read this worker's memory: where `data` is, for as long as the returned array lives."""
        return None

    @abstractmethod
    async def close(self) -> None: ...

    async def _timed(self, source: KvSource, request: pb.ChunkRequest) -> KvChunk:
        asked_at = time.monotonic()
        chunk = await self.take(source, request)
        self.meter.note(chunk.data.nbytes, asked_at + chunk.header.waited_seconds, time.monotonic())
        return chunk
