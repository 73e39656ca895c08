"""Addresses, ports, and the gRPC settings that every kvbaton process shares."""

import errno
import os
import socket
from collections.abc import Callable
from typing import Any, TypeAlias

import grpc

from kvbaton_core.errors import SetupError

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

MAX_MESSAGE_BYTES = 16 << 20
_PING_INTERVAL_MS = 5_000
_PING_TIMEOUT_MS = 10_000

# gRPC answers pings from threads of its own, so a long forward pass is not taken for a dead peer.
_BOTH_ENDS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", _PING_INTERVAL_MS),
    ("grpc.keepalive_timeout_ms", _PING_TIMEOUT_MS),
    ("grpc.http2.ping_timeout_ms", _PING_TIMEOUT_MS),
    ("grpc.http2.max_pings_without_data", 0),
]
CHANNEL_OPTIONS = [
    *_BOTH_ENDS,
    ("grpc.enable_http_proxy", 0),  # or a user's https_proxy would capture loopback traffic
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 2_000),
]
_SERVER_OPTIONS = [
    *_BOTH_ENDS,
    ("grpc.so_reuseport", 0),  # or a second cluster on the port would silently take half of the calls
    ("grpc.http2.min_ping_interval_without_data_ms", _PING_INTERVAL_MS // 5),
    ("grpc.keepalive_permit_without_calls", 1),
]


def open_channel(address: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(address, options=CHANNEL_OPTIONS)


def new_server() -> grpc.aio.Server:
    return grpc.aio.server(options=_SERVER_OPTIONS)


def listen_on_loopback(server: grpc.aio.Server) -> str:
    """Picks a free port, and returns the address."""
    return f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"


class Channels:
    """One channel for each peer, opened when it is first needed."""

    def __init__(self) -> None:
        self._open: dict[str, grpc.aio.Channel] = {}

    def to(self, address: str) -> grpc.aio.Channel:
        if address not in self._open:
            self._open[address] = open_channel(address)
        return self._open[address]

    async def close(self) -> None:
        for channel in self._open.values():
            await channel.close()


def when_call_ends(context: Context, action: Callable[[], None]) -> None:
    """Unlike a `finally` in a streaming handler, this also runs at once if the call is cancelled during a write."""
    callback: Any = lambda _: action()  # noqa: E731 - gRPC's type stubs accept no ordinary function here
    context.add_done_callback(callback)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(host: str, port: int, flag: str) -> socket.socket:
    """`flag` is the one that sets the port, for the error message."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=2048)
    except (socket.gaierror, UnicodeError):
        raise SetupError(f"cannot listen on {host!r}: there is no such host; check --host") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SetupError(f"port {port} on {host} is already in use; choose another with {flag}") from None
        raise SetupError(f"cannot listen on {join_address(host, port)}: {os.strerror(error.errno or 0)}") from None
