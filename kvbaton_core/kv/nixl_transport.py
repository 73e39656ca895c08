"""KV through NIXL: the header comes over gRPC, and the receiver reads the bytes out of the sender's memory.

A sender that has no NIXL answers the same call with the bytes, so any two workers can pair.
"""

import asyncio
import math

from kvbaton_core.engine.interface import KvBytes
from kvbaton_core.kv.buffers import BufferPool
from kvbaton_core.kv.chunk import KvChunk
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.kv.grpc_transport import GrpcTransport
from kvbaton_core.kv.nixl_agent import NixlAgent
from kvbaton_core.kv.transport import KvSource
from kvbaton_core.peers import Peering
from kvbaton_core.stubs import worker_pb2 as pb


class NixlTransport(GrpcTransport):
    def __init__(self, kv_format: KvFormat, peering: Peering) -> None:
        # Peers remember each buffer's registration, so none is ever freed.
        super().__init__(kv_format, peering, buffers=BufferPool(keep_bytes=math.inf))
        self._agent = NixlAgent(peering.kv_host)
        self._reads: set[asyncio.Task[None]] = set()

    async def take(self, source: KvSource, request: pb.ChunkRequest) -> KvChunk:
        request.accepts_loan = True
        return await super().take(source, request)

    def lend(self, data: KvBytes) -> tuple[pb.Loan, KvBytes]:
        if self.buffers.buffer_of(data) is None:  # the engine used memory of its own
            original, data = data, self.buffers.take(data.nbytes)
            data[:] = original
        return self._register(data), data

    async def close(self) -> None:
        await super().close()
        for read in self._reads:
            read.cancel()
        await asyncio.gather(*self._reads, return_exceptions=True)
        self._agent.close()

    async def _borrow(self, chunk: KvChunk) -> None:
        """A read cannot be called back, so it outlives a cancelled fetch, and keeps its buffer from the next user."""
        self._register(chunk.data)
        read = asyncio.create_task(self._agent.read(chunk.header.loan, chunk.data))
        self._reads.add(read)
        read.add_done_callback(self._reads.discard)
        await asyncio.shield(read)

    def _register(self, data: KvBytes) -> pb.Loan:
        buffer = self.buffers.buffer_of(data)
        assert buffer is not None
        return self._agent.register(buffer)
