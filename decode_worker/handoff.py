"""The decode side of one hand-off: reserve pages, fetch the KV, wait for the first token, then decode."""

import asyncio
import logging
import time
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial

from decode_worker.destination import ReservedPages
from kvbaton_core.engine.interface import Engine
from kvbaton_core.engine.loop import EngineLoop
from kvbaton_core.jobs import Job, Received, Refused
from kvbaton_core.kv.chunk import TransferError
from kvbaton_core.kv.memory import PageTable
from kvbaton_core.kv.transport import KvSource, Transport
from kvbaton_core.tasks import stop_all

logger = logging.getLogger(__name__)
_SLICE_TOKENS = 2048  # that are committed at a time
_STOP_SECONDS = 2  # for the copies of a transfer that has been given up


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
    stall_seconds: float  # the lease_seconds setting
    stats: DecodeStats
    transfers: set[asyncio.Task[None]] = field(default_factory=set)


class Handoff:
    def __init__(self, job: Job, source: KvSource, receiver: Receiver) -> None:
        self.job = job
        self._source = source
        self._receiver = receiver
        self._loop = receiver.loop
        self._first_tokens: asyncio.Future[dict[int, int]] = asyncio.Future()
        self._stored_to = self._committed_to = self._size_bytes = 0
        kv_format = self._loop.engine.kv_format
        # A window or a state is valid only at the prompt's end, so such a cache is committed in one piece.
        self._commit_tokens = len(job.prompt) if kv_format.window_tokens or kv_format.state_bytes else _SLICE_TOKENS
        self._first_token_at = self._last_kv_at = 0.0

    def resume(self, first_tokens: dict[int, int]) -> bool:
        """Takes each choice's first token, which the router relays from prefill. Returns False for a repeat."""
        if self._first_tokens.done():
            return False
        self._first_token_at = time.monotonic()
        self._first_tokens.set_result(first_tokens)
        return True

    async def run(self) -> None:
        """Takes the job over. Even if cancelled, it ends only when nothing more can be written to the job's pages."""
        await self.job.hash_in_slices(self._loop.engine.kv_format.block_size)
        table = await self._loop.call(self._reserve)
        if table is None:
            self._receiver.stats.reservations_refused += 1
            self._loop.report([Refused(self.job.id, "its KV cache has too few free pages")])
            return
        transfer = asyncio.create_task(self._receive(table))
        self._receiver.transfers.add(transfer)
        transfer.add_done_callback(self._receiver.transfers.discard)
        try:
            # Prefill takes as long as it takes; the request's own deadline bounds this wait.
            first_tokens = await self._first_tokens
            if await self._end_transfer(transfer):
                self._loop.submit_import(partial(self._start_decode, first_tokens))
            else:
                self._loop.report([Refused(self.job.id, "a read of its KV hangs, and holds the pages")])
        finally:
            await stop_all([transfer])

    def _reserve(self, engine: Engine) -> PageTable | None:
        return None if engine.reserve(self.job) is None else engine.page_table(self.job.id)

    async def _end_transfer(self, transfer: asyncio.Task[None]) -> bool:
        """Waits for the transfer, or gives it up and leaves the rest to be recomputed. Returns whether it stopped."""
        try:
            await self._await_transfer(transfer)
        except Exception as error:
            self._last_kv_at = time.monotonic()
            self._receiver.stats.transfers_failed += 1
            unforeseen = not isinstance(error, TransferError)
            logger.warning("request %s recomputes its KV: %s", self.job.id, error, exc_info=unforeseen)
            transfer.cancel()
            await asyncio.wait([transfer], timeout=_STOP_SECONDS)
        return transfer.done()

    async def _await_transfer(self, transfer: asyncio.Task[None]) -> None:
        while not transfer.done():
            last_progress_at = max(self._first_token_at, self._last_kv_at)
            if (remaining := last_progress_at + self._receiver.stall_seconds - time.monotonic()) <= 0:
                raise TransferError(f"nothing came for {self._receiver.stall_seconds:g} s")
            await asyncio.wait([transfer], timeout=remaining)
        transfer.result()

    async def _receive(self, table: PageTable) -> None:
        pages = ReservedPages(self.job, table, self._loop.engine.kv_memory)
        fetch = self._receiver.transport.fetch(self._source, table.tokens, len(self.job.prompt), pages)
        self._stored_to = self._committed_to = table.tokens
        async with aclosing(fetch) as progress:
            async for end in progress:
                start, self._stored_to = self._stored_to, end
                self._last_kv_at = time.monotonic()
                self._receiver.stats.kv_bytes_received += pages.size_bytes - self._size_bytes
                self._size_bytes = pages.size_bytes
                for _ in range(start, end, self._commit_tokens):  # one command for each slice
                    self._loop.submit_import(self._commit)

    def _commit(self, engine: Engine) -> None:
        """Commits one slice. It may cover several small chunks, whose own commands then find nothing left to do."""
        self._committed_to = min(self._stored_to, self._committed_to + self._commit_tokens)
        engine.commit(self.job.id, self._committed_to)

    def _start_decode(self, first_tokens: dict[int, int], engine: Engine) -> None:
        wait_ms = max(0.0, self._last_kv_at - self._first_token_at) * 1000
        self._loop.report([Received(self.job.id, self._size_bytes, wait_ms)])
        engine.resume(self.job.id, first_tokens)
