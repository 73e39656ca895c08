"""KV through Ray's object store: each chunk is the result of one call to the prefill worker's actor.

The caller owns a call's result, so a chunk is freed as soon as the receiver drops it, whatever happens to the sender.
"""

import asyncio
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from pickle import PickleBuffer
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from kvbaton_core.kv.chunk import ChunkWriter, KvChunk, TransferError
from kvbaton_core.kv.grpc_transport import GrpcTransport
from kvbaton_core.kv.memory import KvMemory
from kvbaton_core.kv.transport import Accept, KvSource
from kvbaton_core.rpc.peers import Peering
from kvbaton_core.stubs import worker_pb2 as pb
from kvbaton_core.tasks import stop_all

logger = logging.getLogger(__name__)
_LOOKUP_SECONDS = 2
_RETRY_SECONDS = 60


def to_object(chunk: KvChunk) -> tuple[Any, ...]:
    """Returns the header and then each buffer, which Ray copies into shared memory once, and maps into the receiver."""
    return chunk.header.SerializeToString(), *(PickleBuffer(buffer.data) for buffer in chunk.buffers)


class RayTransport(GrpcTransport):
    """Each worker's actor is named by the worker's id, and has a `take_chunk` method.

    Only Ray's head can say where an actor is. Until it has, that worker's chunks come over gRPC, which all serve.
    """

    def __init__(self, memory: KvMemory, peering: Peering) -> None:
        super().__init__(memory, peering)
        self._methods: dict[str, tuple[Any, Any]] = {}  # with the actor's handle, which must be kept
        self._lookups: dict[str, tuple[asyncio.Task[None], float]] = {}  # with the time until which chunks wait
        self._thread = ThreadPoolExecutor(1, "ray-lookup")  # its own, since a look-up lasts while the head is away

    async def take(self, source: KvSource, request: pb.ChunkRequest, accept: Accept) -> KvChunk:
        if not (method := await self._method(source.worker_id)):
            return await super().take(source, request, accept)
        try:
            # By keyword, since a handle to an earlier release's actor takes no other arguments.
            call = method.remote(job_id=request.job_id, start=request.start, skip=request.skip, end=request.end)
            packed, *pieces = await call
        except RayError as error:
            raise TransferError(str(error.cause if isinstance(error, RayTaskError) else error)) from None
        header = pb.KvHeader.FromString(packed)
        writer = ChunkWriter(chunk := KvChunk(header, accept(header)))
        for piece in pieces:
            writer.add(memoryview(piece).cast("B"))
        writer.verify()
        return chunk

    async def close(self) -> None:
        await stop_all([task for task, _ in self._lookups.values()])
        self._thread.shutdown(wait=False)
        self._methods.clear()
        await super().close()

    async def _method(self, name: str) -> Any:
        """Returns the actor's method for a chunk, or None if Ray has not found the actor by now."""
        if name not in self._methods:
            if name not in self._lookups:
                self._lookups[name] = asyncio.create_task(self._look_up(name)), time.monotonic() + _LOOKUP_SECONDS
            task, deadline = self._lookups[name]
            await asyncio.wait([task], timeout=max(0, deadline - time.monotonic()))
        return self._methods[name][1] if name in self._methods else None

    async def _look_up(self, name: str) -> None:
        try:
            actor: Any = await asyncio.get_running_loop().run_in_executor(self._thread, ray.get_actor, name)
            await actor.__ray_ready__.remote()  # the first call needs the head too, and later ones would pile up
            # In a rollout, the sender may be of a release that has only the other method.
            self._methods[name] = actor, getattr(actor, "take_chunk", None) or actor.next_chunk
        except (ValueError, RayError) as error:
            logger.warning("KV from %s comes over gRPC, since Ray does not find it: %s", name, type(error).__name__)
            await asyncio.sleep(_RETRY_SECONDS)
        finally:
            del self._lookups[name]
