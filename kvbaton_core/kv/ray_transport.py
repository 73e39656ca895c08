"""KV through Ray's object store: each chunk is the result of one call to the prefill worker's actor.

The caller owns a call's result, so a chunk is freed as soon as the receiver drops it, whatever happens to the sender.
"""

import asyncio
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from kvbaton_core.engine.interface import KvBytes
from kvbaton_core.kv.buffers import BufferPool
from kvbaton_core.kv.chunk import KvChunk, TransferError
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.kv.transport import ChunkTransport, KvSource
from kvbaton_core.stubs import worker_pb2 as pb

_CALLS = 3


def to_object(chunk: KvChunk) -> tuple[bytes, KvBytes]:
    """Ray copies an array into shared memory once, and maps it into the reader."""
    return chunk.header.SerializeToString(), chunk.data


class RayTransport(ChunkTransport):
    """Each worker's actor is named by the worker's id, and has a `next_chunk` method."""

    def __init__(self, kv_format: KvFormat) -> None:
        super().__init__(kv_format, _CALLS, BufferPool())
        self._actors: dict[str, Any] = {}

    async def take(self, source: KvSource, request: pb.ChunkRequest) -> KvChunk:
        actor = await self._actor(source.worker_id)
        try:
            header, data = await actor.next_chunk.remote(request.job_id, request.start, request.skip, request.end)
        except RayError as error:
            raise TransferError(str(error.cause if isinstance(error, RayTaskError) else error)) from None
        return KvChunk(pb.KvHeader.FromString(header), data)

    async def close(self) -> None:
        self._actors.clear()

    async def _actor(self, name: str) -> Any:
        if name not in self._actors:
            try:
                self._actors[name] = await asyncio.to_thread(ray.get_actor, name)
            except ValueError:
                raise TransferError(f"Ray has no actor named {name}") from None
        return self._actors[name]
