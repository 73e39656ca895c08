"""One prompt's KV on its way out."""

import asyncio
import time
from collections import defaultdict

from kvbaton_core.engine.interface import Allocate, Engine, KvBytes
from kvbaton_core.engine.loop import EngineLoop
from kvbaton_core.jobs import Job, JobEvent, Token
from kvbaton_core.kv.chunk import ChunkSeal, KvChunk, TransferError, chunk_tokens
from kvbaton_core.mailbox import Mailbox

_ALWAYS_AHEAD = 2  # chunks, so that readers who have stalled cannot starve this one
_UNREAD_EVENTS = 4096


class Lease:
    """Holds a job's pages until they are fetched, the router lets go, or nobody fetches for `seconds`.

    Chunks are copied out between steps, so each can travel while the next is computed.
    """

    def __init__(self, job: Job, loop: EngineLoop, seconds: float, allocate: Allocate) -> None:
        self.job = job
        self.events: Mailbox[JobEvent] = Mailbox(_UNREAD_EVENTS)
        self._loop = loop
        self._seconds = seconds
        self._allocate = allocate
        self._seal = ChunkSeal(job, loop.engine.kv_format)
        self._expires_at: float | None = None  # the clock starts when the prompt is done
        # Chunks are numbered from 0, since a reader asks for some before it knows where they begin.
        self._ready: dict[int, asyncio.Future[tuple[int, int, KvBytes] | None]] = defaultdict(asyncio.Future)
        self._number_at: dict[int, int] = {}
        self._asked_for: set[int] = set()
        self._closed = False
        self._chunks_exported = self._chunks_taken = 0  # each is written by one thread only
        self._taken_to: int | None = None  # where the reader would be, had it taken its chunks in order
        self._exported_to: int | None = None

    @property
    def expired(self) -> bool:
        return self._expires_at is not None and time.monotonic() > self._expires_at

    @property
    def is_computed(self) -> bool:
        return self._expires_at is not None

    @property
    def all_taken(self) -> bool:
        return self._taken_to == len(self.job.prompt)

    @property
    def chunks_waiting(self) -> int:
        return self._chunks_exported - self._chunks_taken

    def report(self, events: list[JobEvent]) -> None:
        if any(isinstance(event, Token) for event in events):
            self._renew()
        self.events.put(events)

    def close(self) -> None:
        self.events.close()
        self._closed = True
        while self._ready:  # at once, so that chunks nobody took give their memory back
            _, chunk = self._ready.popitem()
            if not chunk.done():
                chunk.set_result(None)

    async def take(self, start: int, skip: int) -> KvChunk:
        """Waits for the chunk `skip` after the one at `start`. The first call says where the reader's cache ends."""
        on_boundary = start < len(self.job.prompt) and start % self._loop.engine.kv_format.block_size == 0
        if self._taken_to is None and on_boundary:
            self._taken_to = self._exported_to = start
            self._number_at[start] = 0
            self._loop.wake()
        if start not in self._number_at or (number := self._number_at[start] + skip) in self._asked_for:
            raise TransferError(f"job {self.job.id} cannot be fetched from token {start}")
        self._asked_for.add(number)
        ready = await self._ready[number]
        if ready is None:
            raise TransferError(f"the lease on job {self.job.id} has ended")
        self._ready.pop(number, None)
        self._number_at[ready[1]] = number + 1
        self._taken_to = (self._taken_to or 0) + ready[1] - ready[0]
        self._chunks_taken += 1
        self._loop.wake()  # there is room for another
        if self._expires_at is not None:
            self._renew()
        return self._seal.seal(*ready)

    def export(self, engine: Engine, allowance: int) -> int:
        """Runs on the engine's thread. Returns how many chunks it copied out."""
        if self._exported_to is None:
            return 0
        computed, count = engine.computed_tokens(self.job.id), 0
        if computed < len(self.job.prompt):
            computed -= computed % engine.kv_format.block_size
        while self._exported_to < computed and (count < allowance or self.chunks_waiting < _ALWAYS_AHEAD):
            start, end = self._exported_to, min(computed, self._exported_to + chunk_tokens(engine.kv_format))
            data = engine.export_kv(self.job.id, start, end, self._allocate)
            self._chunks_exported += 1
            self._loop.on_event_loop(self._hand_over, self._chunks_exported - 1, (start, end, data))
            self._exported_to, count = end, count + 1
        return count

    def _hand_over(self, number: int, chunk: tuple[int, int, KvBytes]) -> None:
        if not self._closed and not self._ready[number].cancelled():
            self._ready[number].set_result(chunk)

    def _renew(self) -> None:
        self._expires_at = time.monotonic() + self._seconds
