"""A lease: one prefilled prompt's KV pages, held on the prefill worker and served in chunks."""

import asyncio
import time

from kvbaton_core.engine.interface import Engine
from kvbaton_core.engine.loop import EngineLoop
from kvbaton_core.jobs import Job, JobEvent, Token
from kvbaton_core.kv.chunk import ChunkHeaders, KvChunk, TransferError
from kvbaton_core.kv.memory import PageTable
from kvbaton_core.mailbox import Mailbox

_UNREAD_EVENTS = 4096


class Lease:
    """Holds a job's pages until the router ends its call, or nobody fetches for `seconds`.

    The engine only says which pages are settled (fully written). A chunk is read from them when the decode worker asks,
    so it travels while the next is computed, and a decode worker that stalls costs no memory but the pages.
    """

    def __init__(self, job: Job, loop: EngineLoop, seconds: float) -> None:
        self.job = job
        self.events: Mailbox[JobEvent] = Mailbox(_UNREAD_EVENTS)
        self._loop = loop
        self._seconds = seconds
        self._format = loop.engine.kv_format
        self._memory = loop.engine.kv_memory
        self._headers = ChunkHeaders(job, self._format)
        self._expires_at: float | None = None  # the clock starts when the prompt is done
        self._last_progress: tuple[PageTable, int] | None = None  # for the engine's thread
        self._table, self._settled = PageTable(job.id), 0
        self._changed = asyncio.Event()
        # The decode worker asks for some chunks before it knows where they begin, so it names them by number.
        self._chunk_starts: list[int] = []  # each chunk ends where the next starts
        self._chunk_number_at: dict[int, int] = {}
        self._chunk_tokens = 0  # set by the first request

    @property
    def expired(self) -> bool:
        return self._expires_at is not None and time.monotonic() > self._expires_at

    @property
    def has_receiver(self) -> bool:
        return bool(self._chunk_starts)

    def report(self, events: list[JobEvent]) -> None:
        if any(isinstance(event, Token) for event in events):
            self._renew()
        self.events.put(events)

    def close(self) -> None:
        self.events.close()
        self._changed.set()

    def watch(self, engine: Engine) -> None:
        """Passes the engine's progress on to the event loop. It runs on the engine's thread."""
        table = engine.page_table(self.job.id)
        if table and (table, table.tokens) != self._last_progress:
            self._last_progress = table, table.tokens
            self._loop.on_event_loop(self._settle, *self._last_progress)

    async def take(self, start: int, chunks_ahead: int, accepts_large: bool) -> tuple[KvChunk, int]:
        """Returns the chunk `chunks_ahead` of the one at token `start`, once it is computed, and the size of its KV.

        The first call says where the decode worker's own cache ends.
        """
        if not self.has_receiver and start < len(self.job.prompt) and start % self._format.block_size == 0:
            self._chunk_tokens = self._format.chunk_tokens_for(accepts_large)
            self._add_bound(start)
            self._extend_bounds()
        if start not in self._chunk_number_at:
            raise TransferError(f"job {self.job.id} cannot be fetched from token {start}")
        asked_at, number = time.monotonic(), self._chunk_number_at[start] + chunks_ahead
        while True:
            table = await self._wait_for(number)
            span = table.span(self._chunk_starts[number], self._chunk_starts[number + 1], self._format.block_size)
            header = self._headers.make(span.start, span.end)
            header.waited_seconds = time.monotonic() - asked_at
            chunk = KvChunk(header, await self._memory.read(span))
            await chunk.seal()
            # The pages had to be this job's until the checksum was taken. Any later change to them fails the checksum.
            self._check_open()
            if not table.revoked:
                break
        if self._expires_at is not None:
            self._renew()
        return chunk, self._memory.size_bytes(span)

    async def _wait_for(self, number: int) -> PageTable:
        """Returns the page table once that chunk is settled in it. A prompt that was preempted must reach it again."""
        while True:
            self._check_open()
            has_bounds = number + 1 < len(self._chunk_starts)
            if has_bounds and self._chunk_starts[number + 1] <= self._settled and not self._table.revoked:
                return self._table
            if not has_bounds and self._chunk_starts[-1] == len(self.job.prompt):
                raise TransferError(f"job {self.job.id} has no chunk {number}")
            self._changed.clear()
            await self._changed.wait()

    def _check_open(self) -> None:
        if self.events.closed:
            raise TransferError(f"the lease on job {self.job.id} has ended")

    def _settle(self, table: PageTable, tokens: int) -> None:
        self._table = table
        self._settled = tokens if tokens == len(self.job.prompt) else tokens - tokens % self._format.block_size
        self._extend_bounds()
        self._changed.set()

    def _extend_bounds(self) -> None:
        while self.has_receiver and self._chunk_starts[-1] < self._settled:
            self._add_bound(min(self._settled, self._chunk_starts[-1] + self._chunk_tokens))

    def _add_bound(self, token: int) -> None:
        self._chunk_number_at[token] = len(self._chunk_starts)
        self._chunk_starts.append(token)

    def _renew(self) -> None:
        self._expires_at = time.monotonic() + self._seconds
