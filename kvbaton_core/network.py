"""Addresses, ports, and the gRPC settings that every kvbaton process shares."""

import errno
import ipaddress
import os
import socket
from collections.abc import Callable, Sequence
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
    ("grpc.http2.min_ping_interval_without_data_ms", _PING_INTERVAL_MS // 5),
    ("grpc.keepalive_permit_without_calls", 1),
]


def open_channel(address: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(address, options=CHANNEL_OPTIONS)


def new_server(interceptors: Sequence[grpc.aio.ServerInterceptor] = (), share_port: bool = False) -> grpc.aio.Server:
    """gRPC shares ports unless told not to, and a stranger on the port would silently take half of the calls."""
    options = [*_SERVER_OPTIONS, ("grpc.so_reuseport", int(share_port))]
    return grpc.aio.server(options=options, interceptors=interceptors)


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


def header(context: Context, name: str) -> str:
    return next((str(value) for key, value in context.invocation_metadata() or () if key == name), "")


def when_call_ends(context: Context, action: Callable[[], None]) -> None:
    """Unlike a `finally` in a streaming handler, this also runs at once if the call is cancelled during a write."""
    callback: Any = lambda _: action()  # noqa: E731 - gRPC's type stubs accept no ordinary function here
    context.add_done_callback(callback)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def free_port(host: str, port: int, flag: str) -> int:
    """The port itself if nothing listens on it, or some free one for 0."""
    with listen(host, port, flag) as probe:
        return int(probe.getsockname()[1])


def listen(host: str, port: int, flag: str, share_port: bool = False) -> socket.socket:
    """`flag` is the one that sets the port, for the error message."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=2048, reuse_port=share_port)
    except (socket.gaierror, UnicodeError):
        raise SetupError(f"cannot listen on {host!r}: there is no such host; check --host") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SetupError(f"port {port} on {host} is already in use; choose another with {flag}") from None
        raise SetupError(f"cannot listen on {join_address(host, port)}: {os.strerror(error.errno or 0)}") from None
