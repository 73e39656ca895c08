"""The libraries alone, each moving one large array between two processes as fast as we know how.

None has pages, a checksum or a header. gRPC's messages are built beforehand and dropped unread, and Ray's objects are
mapped but not read.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from typing import Any

import grpc
import numpy as np

from kvbaton_core.kv.buffers import KvBytes
from kvbaton_core.kv.nixl_agent import NixlAgent
from kvbaton_core.rpc.network import Context, channel_options, new_server
from kvbaton_core.rpc.peers import BULK_OPTIONS, listen_on
from kvbaton_core.stubs.worker_pb2 import Loan

MESSAGE_BYTES = 1 << 20
PIECE_BYTES = 32 << 20
_RAY_CALLS = 3


class BareEnd:
    """`serve_*` runs in the sending process, and returns what `pull_*` needs in the other."""

    def __init__(self, size_bytes: int) -> None:
        self._memory = np.ones(size_bytes, np.uint8)
        self._channel: grpc.aio.Channel | None = None
        self._agent: NixlAgent | None = None

    async def serve_grpc(self) -> str:
        messages = [self._memory[at : at + MESSAGE_BYTES].tobytes() for at in self._offsets(MESSAGE_BYTES)]

        async def stream(request: bytes, context: Context) -> AsyncIterator[bytes]:
            for message in messages:
                yield message

        self._server = new_server()
        methods: Any = {"Stream": grpc.unary_stream_rpc_method_handler(stream)}
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Bare", methods)])
        address = listen_on(self._server, "127.0.0.1")
        await self._server.start()
        return address

    async def pull_grpc(self, address: str) -> int:
        self._channel = self._channel or grpc.aio.insecure_channel(address, channel_options() + BULK_OPTIONS)
        stream: grpc.aio.UnaryStreamMultiCallable[bytes, bytes] = self._channel.unary_stream("/Bare/Stream")
        return sum([len(message) async for message in stream(b"")])

    async def serve_ray(self) -> Any:
        import ray

        return ray.get_runtime_context().current_actor

    async def piece(self, offset: int) -> KvBytes:
        return self._memory[offset : offset + PIECE_BYTES]

    async def pull_ray(self, sender: Any) -> int:
        calls: deque[Any] = deque()
        size_bytes = 0
        for offset in self._offsets(PIECE_BYTES):
            calls.append(sender.piece.remote(offset))
            if len(calls) == _RAY_CALLS:
                size_bytes += (await calls.popleft()).nbytes
        return size_bytes + sum(piece.nbytes for piece in await asyncio.gather(*calls))

    async def serve_nixl(self) -> bytes:
        loan = self._nixl().lend([self._memory])
        assert loan
        return loan.SerializeToString()

    async def pull_nixl(self, offer: bytes) -> int:
        agent, loan = self._nixl(), Loan.FromString(offer)
        for offset in self._offsets(PIECE_BYTES):
            into, address = self._memory[offset : offset + PIECE_BYTES], loan.addresses[0] + offset
            await agent.read(
                Loan(agent=loan.agent, metadata=loan.metadata, addresses=[address], sizes=[len(into)]), [into]
            )
        return self._memory.nbytes

    def _nixl(self) -> NixlAgent:
        if self._agent is None:
            self._agent = NixlAgent("127.0.0.1", [self._memory])
        return self._agent

    def _offsets(self, step: int) -> range:
        return range(0, self._memory.nbytes, step)
