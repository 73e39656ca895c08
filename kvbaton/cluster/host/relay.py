"""Forwards a loopback port to Ray's head. A running Ray node cannot be given another address for it."""

import asyncio
import contextlib
import socket

from kvbaton_core.tasks import within

ADDRESS = ("127.0.0.2", 6378)  # Ray would replace 127.0.0.1 with the host's own address
_SILENCE_SECONDS = 10


async def relay_to(head: str, port: int) -> asyncio.Server:
    async def forward(from_node: asyncio.StreamReader, to_node: asyncio.StreamWriter) -> None:
        with contextlib.closing(to_node), contextlib.suppress(OSError, asyncio.CancelledError):  # or 3.11 logs it
            from_head, to_head = await within(asyncio.open_connection(head, port), 2)
            _close_when_silent(to_head.get_extra_info("socket"))
            await asyncio.gather(_pipe(from_node, to_head), _pipe(from_head, to_node))

    return await asyncio.start_server(forward, *ADDRESS)


async def _pipe(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()


def _close_when_silent(connection: socket.socket) -> None:
    """Has the system end a connection to a head that is gone. Ray would wait on it long after the head is back."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 2)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 2)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _SILENCE_SECONDS * 1000)
