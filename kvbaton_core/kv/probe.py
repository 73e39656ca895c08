"""Measures the link from one worker to another, with filler that travels just as KV does."""

import asyncio
import time
from contextlib import aclosing

from kvbaton_core.kv.buffers import KvBytes
from kvbaton_core.kv.chunk import KvChunk, TransferError
from kvbaton_core.kv.memory import KvMemory
from kvbaton_core.kv.transport import KvSource, Transport
from kvbaton_core.stubs import worker_pb2 as pb
from kvbaton_core.tasks import discard, within

PROBE = "probe"
"""The job id that asks for filler."""

# The first round opens connections, and the last but one touches the memory that the last will use.
_ROUND_BYTES = (1 << 16, 1 << 18, 1 << 20, 4 << 20, 16 << 20, 64 << 20, 64 << 20)
_LONG_ENOUGH_SECONDS = 0.25
_ROUND_SECONDS = 10


async def probe_chunk(request: pb.ChunkRequest, memory: KvMemory) -> KvChunk:
    """Returns zeros in place of one rank's part of a chunk."""
    kv_format = memory.format
    chunk_tokens = kv_format.chunk_tokens_for(request.accepts_large)
    start = request.start + request.skip * chunk_tokens
    end = min(request.end, start + chunk_tokens)
    if start >= end:
        raise TransferError(f"the probe ends before token {start}")
    data = memory.ring.take(kv_format.size_bytes(end - start) // kv_format.shards)
    data.fill(0)
    chunk = KvChunk(pb.KvHeader(start=start, end=end), [data])
    await chunk.seal()
    return chunk


class _Discard:
    """A destination that only counts."""

    def __init__(self, memory: KvMemory) -> None:
        self.size_bytes = 0
        self._memory = memory

    def accept(self, header: pb.KvHeader) -> list[KvBytes]:
        if header.size_bytes > (most := self._memory.format.size_bytes(self._memory.format.chunk_tokens)):
            raise TransferError(f"a chunk of {header.size_bytes} bytes came, and the limit is {most}")
        return [self._memory.ring.take(header.size_bytes)]

    async def store(self, chunk: KvChunk) -> int:
        self.size_bytes += chunk.header.size_bytes
        return chunk.header.size_bytes


async def probe_link(transport: Transport, peer: KvSource) -> None:
    """Restarts the transport's meter from the best of ever larger rounds, which stop early on a slow link.

    Raises `TransferError`.
    """
    kv_format, rounds = transport.memory.format, []
    for size_bytes in _ROUND_BYTES:
        tokens = max(1, size_bytes * kv_format.shards * kv_format.block_size // kv_format.page_bytes)
        began = time.monotonic()
        rounds.append((await _fetch(transport, peer, tokens), began, time.monotonic()))
        # A short round may have been held up by something else, or let through as a burst; two long ones were not.
        if len(rounds) > 2 and all(ended - began > _LONG_ENOUGH_SECONDS for _, began, ended in rounds[-2:]):
            break
    transport.meter.restart(*max(rounds[-2:], key=lambda each: each[0] / (each[2] - each[1])))  # bytes per second


async def _fetch(transport: Transport, peer: KvSource, tokens: int) -> int:
    """Fetches filler and returns its size. It abandons a read that hangs, which holds nothing but its own buffer."""
    sink = _Discard(transport.memory)

    async def drain() -> None:
        async with aclosing(transport.fetch(peer, 0, tokens, sink)) as progress:
            async for _ in progress:
                pass

    task = asyncio.create_task(drain())
    try:
        await within(asyncio.shield(task), _ROUND_SECONDS)
    except TimeoutError:
        raise TransferError(f"a test transfer did not arrive within {_ROUND_SECONDS} s") from None
    finally:
        discard(task)
    return sink.size_bytes
