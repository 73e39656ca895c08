"""The Prefill service: a router starts a job, and a decode worker fetches its KV."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

import grpc

from kvbaton_core.engine.interface import Allocate, Engine, fresh_bytes
from kvbaton_core.engine.loop import EngineLoop
from kvbaton_core.kv.chunk import KvChunk, TransferError, chunk_tokens
from kvbaton_core.kv.frames import to_frames
from kvbaton_core.kv.probe import PROBE, filler
from kvbaton_core.network import Context, when_call_ends
from kvbaton_core.stubs import worker_pb2 as pb
from kvbaton_core.stubs.worker_pb2_grpc import PrefillServicer
from kvbaton_core.wire import pack_events, unpack_job
from prefill_worker.lease import Lease

_LEAST_WINDOW = 16  # chunks


@dataclass(slots=True)
class PrefillStats:
    kv_bytes_sent: int = 0
    leases_expired: int = 0


class PrefillService(PrefillServicer):
    def __init__(self, loop: EngineLoop, lease_seconds: float, allocate: Allocate = fresh_bytes) -> None:
        self.stats = PrefillStats()
        self._loop = loop
        self._lease_seconds = lease_seconds
        self._allocate = allocate
        self._leases: dict[str, Lease] = {}
        # Chunks leave only between steps, so a smaller window than one step's KV would make transfers fall behind.
        self._window = max(_LEAST_WINDOW, 2 * loop.engine.step_tokens // chunk_tokens(loop.engine.kv_format))
        loop.before_each_step.append(self._export)

    @property
    def leases(self) -> int:
        return len(self._leases)

    async def Run(self, request: pb.Job, context: Context) -> AsyncIterator[pb.JobEvents]:
        job = unpack_job(request)
        if refusal := self._loop.refusal(job, answer_tokens=1):
            yield pack_events([refusal])
            return
        lease = self._leases[job.id] = Lease(job, self._loop, self._lease_seconds, self._allocate)
        when_call_ends(context, lambda: self._release(lease))
        self._loop.listen(job.id, lease.report)
        self._loop.submit(lambda engine: engine.prefill(job))
        async for events in lease.events:
            yield pack_events(events)

    async def Fetch(self, request: pb.FetchRequest, context: Context) -> AsyncIterator[pb.KvFrame]:
        try:
            start, end = request.start, len(self._lease(request.job_id).job.prompt)
            while start < end:
                chunk = await self.next_chunk(request.job_id, start)
                for frame in to_frames(chunk):
                    yield pb.KvFrame.FromString(frame)
                start = chunk.header.end
        except TransferError as error:
            await context.abort(grpc.StatusCode.NOT_FOUND, str(error))

    async def take(self, request: pb.ChunkRequest) -> KvChunk:
        """Where every transport gets its KV."""
        if request.job_id == PROBE:
            return filler(request, self._loop.engine.kv_format, self._allocate)
        return await self.next_chunk(request.job_id, request.start, request.skip)

    async def next_chunk(self, job_id: str, start: int, skip: int = 0) -> KvChunk:
        asked_at, lease = time.monotonic(), self._lease(job_id)
        chunk = await lease.take(start, skip)
        chunk.header.waited_seconds = time.monotonic() - asked_at
        self.stats.kv_bytes_sent += self._loop.engine.kv_format.size_bytes(chunk.header.end - chunk.header.start)
        if lease.all_taken:
            self._release(lease)
        return chunk

    async def sweep(self) -> None:
        while True:
            await asyncio.sleep(min(1.0, self._lease_seconds / 2))
            for lease in [lease for lease in self._leases.values() if lease.expired]:
                self.stats.leases_expired += 1
                self._release(lease)

    def _lease(self, job_id: str) -> Lease:
        if job_id not in self._leases:
            raise TransferError(f"there is no lease on job {job_id}")
        return self._leases[job_id]

    def _release(self, lease: Lease) -> None:
        if self._leases.pop(lease.job.id, None):
            lease.close()
            self._loop.release(lease.job.id)

    def _export(self, engine: Engine) -> None:
        leases = self._leases.copy().values()  # a copy, since the event loop's thread changes the original
        if not leases:
            return
        # With no step ahead, a chunk can be copied just before it leaves, and is then still in the processor's cache.
        idle = engine.stats().active_requests <= sum(lease.is_computed for lease in leases)
        allowance = 0 if idle else self._window - sum(lease.chunks_waiting for lease in leases)
        for lease in leases:
            allowance -= lease.export(engine, allowance)
