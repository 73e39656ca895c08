"""Addresses, ports, and the gRPC settings that every kvbaton process shares."""

import contextlib
import errno
import ipaddress
import os
import resource
import socket
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import grpc

from kvbaton_core.errors import SetupError

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

MAX_MESSAGE_BYTES = 16 << 20
MAX_HEADER_BYTES = 64 << 10
HANDSHAKE_SECONDS = 10
UPLOAD_SECONDS = 120
READER_SECONDS = 120
"""How long a client may leave an answer unread before its connection or call is ended."""
IDLE_SECONDS = 120  # longer than clients and load balancers keep a connection, or they would reuse one as it closes
RETRY_TRAILER = "grpc-retry-pushback-ms"  # gRPC's own retry policies obey it
_CLIENT_SILENCE_SECONDS = 15.0
_BACKLOG = 65_535  # which the system lowers to its own limit
_MOST_FILES = (1 << 20, 10_240)  # macOS refuses more than the second, whatever its hard limit says
_NO_LIMIT = 2**31 - 1
_RDMA_DEVICES = Path("/sys/class/infiniband")

_Options = list[tuple[str, int]]


def _both_ends(silence_seconds: float, message_bytes: int = MAX_MESSAGE_BYTES) -> _Options:
    """Returns size and keepalive options. gRPC's own threads answer pings, so a long forward pass trips no timeout."""
    interval_ms = round(silence_seconds * 1000 / 3)
    return [
        ("grpc.max_receive_message_length", message_bytes),
        ("grpc.keepalive_time_ms", interval_ms),
        ("grpc.keepalive_timeout_ms", 2 * interval_ms),
        ("grpc.http2.ping_timeout_ms", 2 * interval_ms),
        ("grpc.http2.max_pings_without_data", 0),
    ]


def channel_options(silence_seconds: float = _CLIENT_SILENCE_SECONDS) -> _Options:
    """Returns channel options under which a call fails once the other end has been silent for that long."""
    return [
        *_both_ends(silence_seconds),
        ("grpc.enable_http_proxy", 0),  # or a user's https_proxy would capture loopback traffic
        ("grpc.initial_reconnect_backoff_ms", 200),
        ("grpc.max_reconnect_backoff_ms", 2_000),
        ("grpc.min_reconnect_backoff_ms", round(silence_seconds * 1000)),  # despite its name, the time to connect
    ]


CHANNEL_OPTIONS = channel_options()


def open_channel(address: str, silence_seconds: float = _CLIENT_SILENCE_SECONDS) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(address, options=channel_options(silence_seconds))


def new_server(
    interceptors: Sequence[grpc.aio.ServerInterceptor] = (),
    share_port: bool = False,
    silence_seconds: float = _CLIENT_SILENCE_SECONDS,
    more_options: Sequence[tuple[str, int]] = (),
    message_bytes: int = MAX_MESSAGE_BYTES,
) -> grpc.aio.Server:
    """Returns a server that owns its port. gRPC's default is to share, and a stranger would take half of the calls."""
    raise_open_file_limit()
    options = [
        *_both_ends(silence_seconds, message_bytes),
        ("grpc.http2.min_ping_interval_without_data_ms", round(silence_seconds * 1000 / 15)),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.so_reuseport", int(share_port)),
        # gRPC would cancel, with no reason given, the calls beyond 1,000 that the event loop has yet to take, and any
        # that it has not taken in 30 s. Our own limits refuse them instead, and say when to come back.
        ("grpc.server.max_pending_requests", _NO_LIMIT),
        ("grpc.server.max_pending_requests_hard_limit", _NO_LIMIT),
        ("grpc.server_max_unrequested_time_in_server", 24 * 3600),
        ("grpc.max_metadata_size", MAX_HEADER_BYTES),  # between this and the next, it refuses calls at random
        ("grpc.absolute_max_metadata_size", MAX_HEADER_BYTES),
        ("grpc.server_handshake_timeout_ms", HANDSHAKE_SECONDS * 1000),
        *more_options,
    ]
    return grpc.aio.server(options=options, interceptors=interceptors)


def raise_open_file_limit() -> int:
    """Raises this process's limit as far as it may, and returns it. The usual 1,024 is below `max_requests`."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for most in _MOST_FILES:
        wanted = most if hard == resource.RLIM_INFINITY else min(most, hard)
        with contextlib.suppress(ValueError, OSError):
            if 0 <= soft < wanted:
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return max(soft, wanted)
    return soft


def header(context: Context, name: str) -> str:
    return next((str(value) for key, value in context.invocation_metadata() or () if key == name), "")


def when_call_ends(context: Context, action: Callable[[], None]) -> None:
    """Runs `action` when the call ends. Unlike a handler's `finally`, it runs at once on a cancel during a write."""
    callback: Any = lambda _: action()  # noqa: E731 - gRPC's type stubs accept no ordinary function here
    context.add_done_callback(callback)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int] | None:
    """Returns the host and port, or None unless the address is HOST:PORT."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        return None
    return host.strip("[]"), int(port)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def rdma_ports() -> list[str]:
    """Returns this host's active RDMA ports, as UCX names them."""
    states = sorted(_RDMA_DEVICES.glob("*/ports/*/state"))
    return [f"{state.parents[2].name}:{state.parent.name}" for state in states if "ACTIVE" in state.read_text()]


def free_port(host: str, port: int, flag: str) -> int:
    """Returns the port itself, or some free one for 0. Raises if it is in use."""
    with listen(host, port, flag) as probe:
        return int(probe.getsockname()[1])


def listen(host: str, port: int, flag: str, share_port: bool = False) -> socket.socket:
    """Returns a listening socket. `flag` is the one that sets the port, for the error message."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=_BACKLOG, reuse_port=share_port)
    except (socket.gaierror, UnicodeError):
        raise SetupError(f"cannot listen on {host!r}: there is no such host; check --host") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SetupError(f"port {port} on {host} is already in use; choose another with {flag}") from None
        raise SetupError(f"cannot listen on {join_address(host, port)}: {os.strerror(error.errno or 0)}") from None
