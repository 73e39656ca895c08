"""One prompt's KV on its way out."""

import asyncio
import time

from kvbaton_core.engine.interface import Engine, KvBytes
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

    def __init__(self, job: Job, loop: EngineLoop, seconds: float) -> None:
        self.job = job
        self.events: Mailbox[JobEvent] = Mailbox(_UNREAD_EVENTS)
        self._loop = loop
        self._seconds = seconds
        self._seal = ChunkSeal(job, loop.engine.kv_format)
        self._expires_at: float | None = None  # the clock starts when the prompt is done
        self._ready: asyncio.Queue[tuple[int, int, KvBytes] | None] = asyncio.Queue()
        self._chunks_exported = self._chunks_taken = 0  # each is written by one thread only
        self._taken_to: int | None = None
        self._exported_to: int | None = None

    @property
    def expired(self) -> bool:
        return self._expires_at is not None and time.monotonic() > self._expires_at

    @property
    def chunks_waiting(self) -> int:
        return self._chunks_exported - self._chunks_taken

    def report(self, events: list[JobEvent]) -> None:
        if any(isinstance(event, Token) for event in events):
            self._renew()
        self.events.put(events)

    def close(self) -> None:
        self.events.close()
        self._ready.put_nowait(None)

    async def take(self, start: int) -> KvChunk:
        """Waits for the chunk that begins at `start`. The first call says where the reader's own cache ends."""
        if (
            self._taken_to is None
            and start < len(self.job.prompt)
            and start % self._loop.engine.kv_format.block_size == 0
        ):
            self._taken_to = self._exported_to = start
        if start != self._taken_to:
            raise TransferError(f"job {self.job.id} cannot be fetched from token {start}")
        self._loop.wake()
        ready = await self._ready.get()
        if ready is None:
            raise TransferError(f"the lease on job {self.job.id} has ended")
        self._taken_to = ready[1]
        self._chunks_taken += 1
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
            self._chunks_exported += 1
            self._loop.on_event_loop(self._ready.put_nowait, (start, end, engine.export_kv(self.job.id, start, end)))
            self._exported_to, count = end, count + 1
        return count

    def _renew(self) -> None:
        self._expires_at = time.monotonic() + self._seconds
