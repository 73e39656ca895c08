"""How routers, workers and ranks reach one another: each call must carry a token made from the cluster secret."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import grpc

from kvbaton_core.errors import SetupError
from kvbaton_core.rpc.network import MAX_MESSAGE_BYTES, Context, channel_options, join_address, new_server
from kvbaton_core.rpc.secret import same

_HEADER = "x-kvbaton-peer"
_JOB_BYTES = 4 * MAX_MESSAGE_BYTES  # a request's images, with its tokens, its grammar and its answer so far
BULK_OPTIONS = [
    ("grpc.use_local_subchannel_pool", 1),  # or all channels to one address would share a connection
    ("grpc.http2.max_frame_size", (1 << 24) - 1),
    ("grpc.experimental.tcp_read_chunk_size", 1 << 20),
    ("grpc.experimental.tcp_min_read_chunk_size", 1 << 16),
    ("grpc.experimental.tcp_max_read_chunk_size", 4 << 20),
]


@dataclass(frozen=True, slots=True)
class Peering:
    token: str = field(repr=False)
    host: str = "127.0.0.1"
    """Where routers reach this process."""
    kv_host: str = "127.0.0.1"
    """Where other workers fetch KV from it."""
    hang_seconds: float = 30
    """The supervisor's timeout for a hung process. Peers wait a third of it, so streams move before it is replaced."""

    @property
    def metadata(self) -> tuple[tuple[str, str]]:
        return ((_HEADER, self.token),)

    def new_server(self) -> grpc.aio.Server:
        interceptors = [_TokenInterceptor(self.token)]
        return new_server(interceptors, silence_seconds=self.hang_seconds / 3, message_bytes=_JOB_BYTES)

    def open_channel(self, address: str, bulk: bool = False) -> grpc.aio.Channel:
        """Opens a channel. A bulk one has a connection of its own, tuned for large messages."""
        options = channel_options(self.hang_seconds / 3) + (BULK_OPTIONS if bulk else [])
        return grpc.aio.insecure_channel(address, options)


class Channels:
    """One channel for each peer, opened when it is first needed."""

    def __init__(self, peering: Peering, bulk: bool = False) -> None:
        self._peering = peering
        self._bulk = bulk
        self._open: dict[str, grpc.aio.Channel] = {}

    def to(self, address: str) -> grpc.aio.Channel:
        if address not in self._open:
            self._open[address] = self._peering.open_channel(address, self._bulk)
        return self._open[address]

    async def close(self) -> None:
        for channel in self._open.values():
            await channel.close()


def listen_on(server: grpc.aio.Server, host: str) -> str:
    """Picks a free port, and returns the address."""
    try:
        return join_address(host, server.add_insecure_port(join_address(host, 0)))
    except RuntimeError:
        raise SetupError(f"cannot listen on {host}, which is not an address of this host") from None


class _TokenInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, token: str) -> None:
        self._token = token

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        if same(dict(handler_call_details.invocation_metadata).get(_HEADER, ""), self._token):
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(_: object, context: Context) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "a worker takes calls from its own cluster only")
