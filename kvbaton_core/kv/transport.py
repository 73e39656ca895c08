"""The interface through which a decode worker fetches KV, whether by gRPC, NIXL or Ray."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from typing import Protocol

from kvbaton_core.kv.buffers import KvBytes
from kvbaton_core.kv.chunk import KvChunk, TransferError
from kvbaton_core.kv.link_meter import LinkMeter
from kvbaton_core.kv.memory import KvMemory
from kvbaton_core.stubs import worker_pb2 as pb
from kvbaton_core.tasks import stop_all

# An event loop handles all that has arrived before it asks for more. With fewer in flight, the two ends take turns.
_CHUNKS_IN_FLIGHT = 4

Accept = Callable[[pb.KvHeader], list[KvBytes]]
"""Checks a header, and returns the buffers for its chunk. Raises `TransferError`."""


@dataclass(frozen=True, slots=True)
class KvSource:
    """The worker that is computing a job's KV."""

    worker_id: str
    address: str
    job_id: str


class Destination(Protocol):
    """Where a fetch puts its chunks, several at once and in any order."""

    def accept(self, header: pb.KvHeader) -> list[KvBytes]: ...

    async def store(self, chunk: KvChunk) -> int:
        """Stores a chunk whose checksum is right, and returns the size of its KV."""


class Transport(ABC):
    """Keeps several chunks in flight, so that both ends and the link work at once. Subclasses move one chunk."""

    def __init__(self, memory: KvMemory) -> None:
        self.meter = LinkMeter()
        self.memory = memory

    async def fetch(self, source: KvSource, start: int, end: int, into: Destination) -> AsyncGenerator[int, None]:
        """Fetches a token range, and after each chunk yields the token up to which KV is stored.

        Raises `TransferError`. Once it has ended or been closed, nothing more is written to the destination's buffers.
        """
        in_flight: deque[asyncio.Task[pb.KvHeader]] = deque()
        try:
            while start < end:
                # Chunks may be short, so there are at least this many more. None is asked for that may not exist.
                least_chunks_left = -(-(end - start) // self.memory.format.chunk_tokens)
                while len(in_flight) < min(_CHUNKS_IN_FLIGHT, least_chunks_left):
                    request = pb.ChunkRequest(job_id=source.job_id, start=start, skip=len(in_flight), end=end)
                    request.accepts_large = True
                    in_flight.append(asyncio.create_task(self._move(source, request, into)))
                header = await in_flight[0]
                in_flight.popleft()
                if header.start != start:
                    raise TransferError(f"tokens {header.start} to {header.end} came, when those from {start} were due")
                yield (start := header.end)
        finally:
            await stop_all(in_flight)
            in_flight.clear()  # a failed task's traceback leads back here, and the cycle would keep its buffers

    @abstractmethod
    async def take(self, source: KvSource, request: pb.ChunkRequest, accept: Accept) -> KvChunk:
        """Fills one chunk's buffers and verifies them. If cancelled, it ends only when it has stopped writing."""

    def lend(self, buffers: list[KvBytes]) -> pb.Loan | None:
        """Returns a loan that lets a peer read these buffers in place, or None if this transport cannot lend them."""
        return None

    @abstractmethod
    async def close(self) -> None: ...

    async def _move(self, source: KvSource, request: pb.ChunkRequest, into: Destination) -> pb.KvHeader:
        asked_at = time.monotonic()
        chunk = await self.take(source, request, into.accept)
        size_bytes = await into.store(chunk)
        self.meter.note(size_bytes, asked_at + chunk.header.waited_seconds, time.monotonic())
        return chunk.header
