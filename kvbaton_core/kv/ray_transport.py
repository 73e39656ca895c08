"""KV through Ray's object store: each chunk is the result of one call to the prefill worker's actor.

The caller owns a call's result, so a chunk is freed as soon as the receiver drops it, whatever happens to the sender.
"""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from kvbaton_core.engine.interface import KvBytes
from kvbaton_core.kv.chunk import KvChunk, TransferError
from kvbaton_core.kv.transport import KvSource
from kvbaton_core.stubs import worker_pb2 as pb


def to_object(chunk: KvChunk) -> tuple[bytes, KvBytes]:
    """Ray copies an array into shared memory once, and maps it into the reader."""
    return chunk.header.SerializeToString(), chunk.data


class RayTransport:
    """Each worker's actor is named by the worker's id, and has a `next_chunk` method."""

    def __init__(self) -> None:
        self._actors: dict[str, Any] = {}

    async def fetch(self, source: KvSource, start: int, end: int) -> AsyncGenerator[KvChunk, None]:
        actor = await self._actor(source.worker_id)
        while start < end:
            try:
                header, data = await actor.next_chunk.remote(source.job_id, start)
            except RayError as error:
                raise TransferError(str(error.cause if isinstance(error, RayTaskError) else error)) from None
            chunk = KvChunk(pb.KvHeader.FromString(header), data)
            yield chunk
            start = chunk.header.end

    async def close(self) -> None:
        self._actors.clear()

    async def _actor(self, name: str) -> Any:
        if name not in self._actors:
            try:
                self._actors[name] = await asyncio.to_thread(ray.get_actor, name)
            except ValueError:
                raise TransferError(f"Ray has no actor named {name}") from None
        return self._actors[name]
