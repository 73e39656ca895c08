"""KV through NIXL: the header comes over gRPC, and the receiver reads the bytes from the sender's memory (a loan).

A sender that has no NIXL answers the same call with the bytes, so any two workers can pair.
"""

from kvbaton_core.kv.buffers import KvBytes
from kvbaton_core.kv.chunk import KvChunk
from kvbaton_core.kv.grpc_transport import GrpcTransport
from kvbaton_core.kv.memory import KvMemory
from kvbaton_core.kv.nixl_agent import NixlAgent
from kvbaton_core.kv.transport import Accept, KvSource
from kvbaton_core.rpc.peers import Peering
from kvbaton_core.stubs import worker_pb2 as pb
from kvbaton_core.tasks import uninterrupted


class NixlTransport(GrpcTransport):
    def __init__(self, memory: KvMemory, peering: Peering) -> None:
        super().__init__(memory, peering)
        self._agent = NixlAgent(peering.kv_host, memory.host_regions)

    async def take(self, source: KvSource, request: pb.ChunkRequest, accept: Accept) -> KvChunk:
        request.accepts_loan = True
        return await super().take(source, request, accept)

    def lend(self, buffers: list[KvBytes]) -> pb.Loan | None:
        return self._agent.lend(buffers)

    async def close(self) -> None:
        await super().close()
        self._agent.close()

    async def _borrow(self, chunk: KvChunk) -> None:
        await uninterrupted(self._agent.read(chunk.header.loan, chunk.buffers))  # a read cannot be cancelled
        await chunk.verify()
