"""KV over gRPC: a call for each chunk, spread over several connections where there are cores to serve them."""

import asyncio
import itertools
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing

import grpc

from kvbaton_core.kv.chunk import KvChunk, TransferError
from kvbaton_core.kv.frames import call_for_frames, frames_handler, header_frame, read_chunk, to_frames
from kvbaton_core.kv.memory import KvMemory
from kvbaton_core.kv.transport import Accept, KvSource, Transport
from kvbaton_core.rpc.network import Context, when_call_ends
from kvbaton_core.rpc.peers import Channels, Peering
from kvbaton_core.stubs import worker_pb2 as pb

_SERVICE = "kvbaton.v1.Transfer"
_MOST_CONNECTIONS = 4


class GrpcTransport(Transport):
    def __init__(self, memory: KvMemory, peering: Peering, connections: int | None = None) -> None:
        connections = connections or max(1, min(_MOST_CONNECTIONS, _cores() // 2))  # one keeps two cores busy
        super().__init__(memory)
        self._metadata = peering.metadata
        self._connections = [Channels(peering, bulk=True) for _ in range(connections)]
        self._rotation = itertools.cycle(self._connections)

    async def take(self, source: KvSource, request: pb.ChunkRequest, accept: Accept) -> KvChunk:
        channel = next(self._rotation).to(source.address)
        frames = call_for_frames(channel, f"/{_SERVICE}/Take", request, self._metadata)
        try:
            async with aclosing(frames):
                chunk = await read_chunk(frames, accept)
                if chunk.header.HasField("loan"):
                    await self._borrow(chunk)
                return chunk
        except grpc.aio.AioRpcError as error:
            raise TransferError(error.details()) from None

    async def close(self) -> None:
        for channels in self._connections:
            await channels.close()

    async def _borrow(self, chunk: KvChunk) -> None:
        raise TransferError("a loan came, when data was due")


class TransferService:
    """The sending end of `GrpcTransport` and of `NixlTransport`."""

    def __init__(
        self, chunks: Callable[[pb.ChunkRequest], Awaitable[KvChunk]], transport: Transport, loan_seconds: float
    ) -> None:
        self.chunks_lent = self.open_loans = 0
        self._chunks = chunks
        self._transport = transport
        self._loan_seconds = loan_seconds

    def add_to(self, server: grpc.aio.Server) -> None:
        methods = {"Take": frames_handler(self.Take, pb.ChunkRequest)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_SERVICE, methods)])

    async def Take(self, request: pb.ChunkRequest, context: Context) -> AsyncIterator[bytes]:
        try:
            chunk = await self._chunks(request)
        except TransferError as error:
            await context.abort(grpc.StatusCode.NOT_FOUND, str(error))
        if request.accepts_loan and (loan := self._transport.lend(chunk.buffers)):
            chunk.header.loan.CopyFrom(loan)
            self.chunks_lent += 1
            self.open_loans += 1
            when_call_ends(context, self._end_loan)
            yield header_frame(chunk.header)
            await asyncio.sleep(self._loan_seconds)  # a later read may find other bytes, and then the checksum fails
        else:
            for frame in to_frames(chunk):
                yield frame

    def _end_loan(self) -> None:
        self.open_loans -= 1


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
