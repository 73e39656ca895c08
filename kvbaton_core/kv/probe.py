"""Measures the link from one worker to another, with filler that travels just as KV does."""

import asyncio
import time
from contextlib import aclosing

import xxhash

from kvbaton_core.engine.interface import Allocate
from kvbaton_core.kv.chunk import KvChunk, TransferError, chunk_tokens
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.kv.meter import LinkMeter
from kvbaton_core.kv.transport import KvSource, Transport
from kvbaton_core.stubs import worker_pb2 as pb

PROBE = "probe"
"""In place of a job's id."""

# The first round opens connections, and the last but one touches the memory that the last will use.
_ROUND_BYTES = (1 << 16, 1 << 18, 1 << 20, 4 << 20, 32 << 20, 32 << 20)
_LONG_ENOUGH_SECONDS = 0.25
_ROUND_SECONDS = 10


def filler(request: pb.ChunkRequest, kv_format: KvFormat, allocate: Allocate) -> KvChunk:
    start = request.start + request.skip * chunk_tokens(kv_format)
    end = min(request.end, start + chunk_tokens(kv_format))
    if start >= end:
        raise TransferError(f"the probe ends before token {start}")
    data = allocate(kv_format.size_bytes(end - start))
    data.fill(0)
    checksum = xxhash.xxh3_64_intdigest(data.data)
    return KvChunk(pb.KvHeader(start=start, end=end, checksum=checksum, size_bytes=data.nbytes), data)


async def probe_link(transport: Transport, peer: KvSource, kv_format: KvFormat, meter: LinkMeter) -> None:
    """Restarts `meter` from the best of ever larger rounds, which stop early on a slow link. Raises `TransferError`."""
    rounds = []
    for size_bytes in _ROUND_BYTES:
        tokens = max(1, size_bytes * kv_format.block_size // kv_format.page_bytes)
        began = time.monotonic()
        await _fetch(transport, peer, tokens)
        rounds.append((kv_format.size_bytes(tokens), began, time.monotonic()))
        # A short round may have been held up by something else, or let through as a burst; two long ones were not.
        if len(rounds) > 2 and all(ended - began > _LONG_ENOUGH_SECONDS for _, began, ended in rounds[-2:]):
            break
    meter.restart(*max(rounds[-2:], key=lambda trip: trip[0] / (trip[2] - trip[1])))


async def _fetch(transport: Transport, peer: KvSource, tokens: int) -> None:
    try:
        async with asyncio.timeout(_ROUND_SECONDS), aclosing(transport.fetch(peer, 0, tokens)) as chunks:
            async for chunk in chunks:
                if chunk.header.checksum != xxhash.xxh3_64_intdigest(chunk.data.data):
                    raise TransferError("the checksum is wrong")
    except TimeoutError:
        raise TransferError(f"a test transfer did not arrive within {_ROUND_SECONDS} s") from None
