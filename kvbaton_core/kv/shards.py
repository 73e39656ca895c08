"""KV of a tensor-parallel worker: each rank sends its own shard to its peer, over an endpoint of its own.

What passes between the two workers is then a ticket for each shard, in place of the bytes.
"""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Self

import grpc
import numpy as np
import xxhash

from kvbaton_core.engine.interface import KvBytes
from kvbaton_core.kv.buffers import BufferPool
from kvbaton_core.kv.chunk import KvChunk, TransferError
from kvbaton_core.kv.frames import call_for_frames, frames_handler, from_frames, to_frames
from kvbaton_core.kv.meter import LinkMeter
from kvbaton_core.kv.transport import KvSource, Transport
from kvbaton_core.network import Context
from kvbaton_core.peers import Channels, Peering, listen_on
from kvbaton_core.stubs import worker_pb2 as pb
from kvbaton_core.stubs.worker_pb2_grpc import ShardStub
from kvbaton_core.tasks import Tasks

_SERVICE = "kvbaton.v1.Shard"


def join_tickets(tickets: list[bytes]) -> KvBytes:
    return np.frombuffer(pb.ShardTickets(tickets=tickets).SerializeToString(), np.uint8)


def split_tickets(data: KvBytes) -> list[bytes]:
    return list(pb.ShardTickets.FromString(data.tobytes()).tickets)


class ShardEndpoint:
    """A shard that nobody takes, as happens when a request is cancelled, is dropped after `lease_seconds`.

    `offer` and `claim` may be called from any thread.
    """

    def __init__(self, peering: Peering, lease_seconds: float) -> None:
        self._metadata = peering.metadata
        self._lease_seconds = lease_seconds
        self._offered: dict[str, tuple[float, KvBytes]] = {}
        self._pulled: dict[str, tuple[float, KvBytes]] = {}
        self._peers = Channels(peering, bulk=True)
        self._buffers = BufferPool()
        self._tasks = Tasks()
        self._server = peering.new_server()
        methods = {
            "Take": frames_handler(self.Take, pb.ShardTicket),
            "Pull": grpc.unary_unary_rpc_method_handler(
                self.Pull, pb.ShardTicket.FromString, pb.ShardPulled.SerializeToString
            ),
        }
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_SERVICE, methods)])
        self.address = listen_on(self._server, peering.kv_host)

    @classmethod
    async def start(cls, peering: Peering, lease_seconds: float) -> Self:
        endpoint = cls(peering, lease_seconds)
        await endpoint._server.start()
        endpoint._tasks.start(endpoint._sweep())
        return endpoint

    async def stop(self) -> None:
        await self._tasks.stop()
        await self._server.stop(grace=None)
        await self._peers.close()

    def offer(self, data: KvBytes) -> pb.ShardTicket:
        checksum = xxhash.xxh3_64_intdigest(data.data)
        ticket = pb.ShardTicket(
            address=self.address, id=secrets.token_hex(8), size_bytes=data.nbytes, checksum=checksum
        )
        self._offered[ticket.id] = (time.monotonic(), data)
        return ticket

    def claim(self, ticket: pb.ShardTicket) -> KvBytes | None:
        """The shard that was pulled for this ticket, once."""
        return self._pulled.pop(ticket.id, (0, None))[1]

    async def Take(self, request: pb.ShardTicket, context: Context) -> AsyncIterator[bytes]:
        _, data = self._offered.pop(request.id, (0, None))
        if data is None:
            await context.abort(grpc.StatusCode.NOT_FOUND, "the shard's lease has ended")
        for frame in to_frames(KvChunk(pb.KvHeader(size_bytes=data.nbytes), data)):
            yield frame

    async def Pull(self, request: pb.ShardTicket, context: Context) -> pb.ShardPulled:
        try:
            frames = call_for_frames(self._peers.to(request.address), f"/{_SERVICE}/Take", request, self._metadata)
            shards = [chunk.data async for chunk in from_frames(frames, request.size_bytes, self._buffers.take)]
            if [xxhash.xxh3_64_intdigest(shard.data) for shard in shards] != [request.checksum]:
                raise TransferError("the checksum of a shard is wrong")
        except grpc.aio.AioRpcError as error:
            await context.abort(error.code(), error.details() or "")
        except TransferError as error:
            await context.abort(grpc.StatusCode.DATA_LOSS, str(error))
        self._pulled[request.id] = (time.monotonic(), shards[0])
        return pb.ShardPulled()

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(min(1.0, self._lease_seconds / 2))
            for shards in (self._offered, self._pulled):
                for ticket_id, (since, _) in shards.copy().items():  # a copy, since the rank's own thread changes it
                    if time.monotonic() - since > self._lease_seconds:
                        shards.pop(ticket_id, None)


class ShardedTransport:
    """Yields a chunk of tickets once each of this worker's ranks has pulled its shard."""

    def __init__(self, tickets: Transport, rank_addresses: list[str], peering: Peering) -> None:
        self.meter = LinkMeter()
        self._metadata = peering.metadata
        self._tickets = tickets
        self._rank_addresses = rank_addresses
        self._ranks = Channels(peering)

    async def fetch(self, source: KvSource, start: int, end: int) -> AsyncGenerator[KvChunk, None]:
        async with aclosing(self._tickets.fetch(source, start, end)) as chunks:
            async for chunk in chunks:
                tickets = [pb.ShardTicket.FromString(ticket) for ticket in split_tickets(chunk.data)]
                pairs = zip(self._rank_addresses, tickets, strict=True)
                began = time.monotonic()
                try:
                    await asyncio.gather(*(self._pull(rank, ticket) for rank, ticket in pairs))
                except grpc.aio.AioRpcError as error:
                    raise TransferError(error.details()) from None
                self.meter.note(sum(ticket.size_bytes for ticket in tickets), began, time.monotonic())
                yield chunk

    async def close(self) -> None:
        await self._tickets.close()
        await self._ranks.close()

    async def _pull(self, rank: str, ticket: pb.ShardTicket) -> None:
        await ShardStub(self._ranks.to(rank)).Pull(ticket, metadata=self._metadata)
