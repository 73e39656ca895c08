"""The Prefill service: a router starts a job, and a decode worker fetches its KV."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass

from grpc import StatusCode

from kvbaton_core.engine.interface import Engine
from kvbaton_core.engine.loop import EngineLoop
from kvbaton_core.image_processor import ImageError, image_processor_of
from kvbaton_core.kv.chunk import KvChunk, TransferError
from kvbaton_core.kv.probe import PROBE, probe_chunk
from kvbaton_core.rpc.network import Context, when_call_ends
from kvbaton_core.rpc.wire import pack_batches, pack_events, pack_images, unpack_images, unpack_job
from kvbaton_core.stubs import worker_pb2 as pb
from kvbaton_core.stubs.worker_pb2_grpc import PrefillServicer
from kvbaton_core.tiers.cache import WorkerCache
from prefill_worker.lease import Lease

_ERROR_CHARACTERS = 400  # a processor's message may quote whole tensors


@dataclass(slots=True)
class PrefillStats:
    kv_bytes_sent: int = 0
    leases_expired: int = 0


class PrefillService(PrefillServicer):
    def __init__(self, loop: EngineLoop, lease_seconds: float, cache: WorkerCache | None = None) -> None:
        self.stats = PrefillStats()
        self._loop = loop
        self._cache = cache or WorkerCache(loop)
        self._lease_seconds = lease_seconds
        self._leases: dict[str, Lease] = {}
        loop.before_each_step.append(self._watch)

    @property
    def leases(self) -> int:
        return len(self._leases)

    async def Run(self, request: pb.Job, context: Context) -> AsyncIterator[pb.JobEvents]:
        job = unpack_job(request)
        if refusal := self._loop.refusal(job, answer_tokens=1):
            yield pack_events([refusal])
            return
        lease = self._leases[job.id] = Lease(job, self._loop, self._lease_seconds)
        when_call_ends(context, lambda: self._release(lease))
        self._loop.listen(job.id, lease.report)
        self._cache.start(job, lambda engine: engine.prefill(job))
        async for events in lease.events:
            for message in pack_batches(events):
                yield message

    async def Expand(self, request: pb.ImagePrompt, context: Context) -> pb.ImagePrompt:
        if not (processor := image_processor_of(self._loop.engine)):
            await context.abort(StatusCode.UNIMPLEMENTED, "the worker takes no images")
        try:
            prompt, images = await processor.expand(list(request.prompt), unpack_images(request.images))
        except ImageError as error:
            await context.abort(StatusCode.INVALID_ARGUMENT, str(error)[:_ERROR_CHARACTERS])
        return pb.ImagePrompt(prompt=prompt, images=pack_images(images))

    async def take(self, request: pb.ChunkRequest) -> KvChunk:
        """Returns the chunk that a decode worker asks for, or filler for a link probe. Every transport calls this."""
        if request.job_id == PROBE:
            return await probe_chunk(request, self._loop.engine.kv_memory)
        chunk, size_bytes = await self._lease(request.job_id).take(request.start, request.skip, request.accepts_large)
        self.stats.kv_bytes_sent += size_bytes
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
            self._cache.release(lease.job.id)
            self._loop.release(lease.job.id)

    def _watch(self, engine: Engine) -> None:
        for lease in self._leases.copy().values():  # a copy, since the event loop's thread changes the original
            lease.watch(engine)
