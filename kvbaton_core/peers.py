"""How routers, workers and ranks reach one another: each call must carry a token made from the cluster secret."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import grpc

from kvbaton_core.errors import SetupError
from kvbaton_core.network import Context, join_address, new_server
from kvbaton_core.secret import same

_HEADER = "x-kvbaton-peer"


@dataclass(frozen=True, slots=True)
class Peering:
    token: str = field(repr=False)
    host: str = "127.0.0.1"
    """Where routers reach this process."""
    kv_host: str = "127.0.0.1"
    """Where other workers fetch KV from it."""

    @property
    def metadata(self) -> tuple[tuple[str, str]]:
        return ((_HEADER, self.token),)

    def new_server(self) -> grpc.aio.Server:
        return new_server(interceptors=[_Gate(self.token)])


def listen_on(server: grpc.aio.Server, host: str) -> str:
    """Picks a free port, and returns the address."""
    try:
        return join_address(host, server.add_insecure_port(join_address(host, 0)))
    except RuntimeError:
        raise SetupError(f"cannot listen on {host}, which is not an address of this host") from None


class _Gate(grpc.aio.ServerInterceptor):
    def __init__(self, token: str) -> None:
        self._token = token

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        if same(dict(handler_call_details.invocation_metadata).get(_HEADER, ""), self._token):
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(_: object, context: Context) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "a worker takes calls from its own cluster only")
