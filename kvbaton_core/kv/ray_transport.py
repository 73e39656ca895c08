"""KV through Ray's object store: each chunk is the result of one call to the prefill worker's actor.

The caller owns a call's result, so a chunk is freed as soon as the receiver drops it, whatever happens to the sender.
"""

import asyncio
from pickle import PickleBuffer
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from kvbaton_core.kv.chunk import ChunkWriter, KvChunk, TransferError
from kvbaton_core.kv.memory import KvMemory
from kvbaton_core.kv.transport import Accept, KvSource, Transport
from kvbaton_core.stubs import worker_pb2 as pb


def to_object(chunk: KvChunk) -> tuple[Any, ...]:
    """Returns the header and then each buffer, which Ray copies into shared memory once, and maps into the receiver."""
    return chunk.header.SerializeToString(), *(PickleBuffer(buffer.data) for buffer in chunk.buffers)


class RayTransport(Transport):
    """Each worker's actor is named by the worker's id, and has a `take_chunk` method."""

    def __init__(self, memory: KvMemory) -> None:
        super().__init__(memory)
        self._methods: dict[str, Any] = {}

    async def take(self, source: KvSource, request: pb.ChunkRequest, accept: Accept) -> KvChunk:
        method = await self._method(source.worker_id)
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
        self._methods.clear()

    async def _method(self, name: str) -> Any:
        if name not in self._methods:
            try:
                actor: Any = await asyncio.to_thread(ray.get_actor, name)
            except ValueError:
                raise TransferError(f"Ray has no actor named {name}") from None
            # In a rollout, the sender may be of a release that has only the other method.
            self._methods[name] = actor, getattr(actor, "take_chunk", None) or actor.next_chunk
        return self._methods[name][1]
