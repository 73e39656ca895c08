"""Taking one job over from a prefill worker: reserve pages, fetch the KV, wait for the first token, carry on."""

import asyncio
import logging
import time
from collections import deque
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial

from kvbaton_core.engine.interface import Engine
from kvbaton_core.engine.loop import EngineLoop
from kvbaton_core.jobs import Job, Received, Refused
from kvbaton_core.kv.chunk import ChunkSeal, KvChunk, TransferError
from kvbaton_core.kv.transport import KvSource, Transport
from kvbaton_core.tasks import discard

logger = logging.getLogger(__name__)
_CHUNKS_AHEAD = 8


@dataclass(slots=True)
class DecodeStats:
    kv_bytes_received: int = 0
    transfers_failed: int = 0
    reservations_refused: int = 0
    notices_ignored: int = 0


@dataclass(frozen=True, slots=True)
class Receiver:
    """What all of a worker's hand-offs share."""

    loop: EngineLoop
    transport: Transport
    stall_seconds: float
    stats: DecodeStats
    transfers: set[asyncio.Task[None]] = field(default_factory=set)


class Handoff:
    def __init__(self, job: Job, source: KvSource, receiver: Receiver) -> None:
        self._job = job
        self._source = source
        self._receiver = receiver
        self._loop = receiver.loop
        self._first_tokens: asyncio.Future[dict[int, int]] = asyncio.Future()
        self._size_bytes = 0
        self._first_token_at = self._last_kv_at = 0.0

    def resume(self, first_tokens: dict[int, int]) -> bool:
        """Returns False if the first tokens have come before."""
        if self._first_tokens.done():
            return False
        self._first_token_at = time.monotonic()
        self._first_tokens.set_result(first_tokens)
        return True

    async def run(self) -> None:
        cached = await self._loop.call(lambda engine: engine.reserve(self._job))
        if cached is None:
            self._receiver.stats.reservations_refused += 1
            self._loop.report([Refused(self._job.id, "its KV cache has no room")])
            return
        transfer = asyncio.create_task(self._receive(cached))
        self._receiver.transfers.add(transfer)
        transfer.add_done_callback(self._receiver.transfers.discard)
        try:
            # Prefill takes as long as it takes; the request's own deadline bounds this wait.
            first_tokens = await self._first_tokens
            await self._finish(transfer)
        except Exception as error:
            self._last_kv_at = time.monotonic()
            self._receiver.stats.transfers_failed += 1
            unforeseen = not isinstance(error, TransferError)
            logger.warning("request %s recomputes its KV: %s", self._job.id, error, exc_info=unforeseen)
        finally:
            discard(transfer)
        self._loop.submit(partial(self._carry_on, first_tokens))

    async def _finish(self, transfer: asyncio.Task[None]) -> None:
        while not transfer.done():
            remaining = max(self._first_token_at, self._last_kv_at) + self._receiver.stall_seconds - time.monotonic()
            if remaining <= 0:
                raise TransferError(f"nothing came for {self._receiver.stall_seconds:g} s")
            await asyncio.wait([transfer], timeout=remaining)
        transfer.result()

    async def _receive(self, start: int) -> None:
        end = len(self._job.prompt)
        if start == end:
            return
        kv_format = self._loop.engine.kv_format
        seal = ChunkSeal(self._job, kv_format)
        imports: deque[asyncio.Future[None]] = deque()
        async with aclosing(self._receiver.transport.fetch(self._source, start, end)) as chunks:
            async for chunk in chunks:
                seal.verify(chunk, start)
                size_bytes, start = kv_format.size_bytes(chunk.header.end - start), chunk.header.end
                self._size_bytes += size_bytes
                self._receiver.stats.kv_bytes_received += size_bytes
                imports.append(self._loop.call(partial(self._import, chunk)))
                if len(imports) > _CHUNKS_AHEAD:
                    await imports.popleft()
        if start < end:
            raise TransferError(f"the KV ended at token {start} of {end}")

    def _import(self, chunk: KvChunk, engine: Engine) -> None:
        engine.import_kv(self._job.id, chunk.header.start, chunk.header.end, chunk.data)
        self._last_kv_at = time.monotonic()

    def _carry_on(self, first_tokens: dict[int, int], engine: Engine) -> None:
        wait_ms = max(0.0, self._last_kv_at - self._first_token_at) * 1000
        self._loop.report([Received(self._job.id, self._size_bytes, wait_ms)])
        engine.resume(self._job.id, first_tokens)
