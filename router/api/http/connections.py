"""Accepts HTTP connections within the limit of open files, and closes those whose client keeps them waiting."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from ssl import SSLContext

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from kvbaton_core.rpc.network import HANDSHAKE_SECONDS, MAX_HEADER_BYTES, READER_SECONDS, raise_open_file_limit
from kvbaton_core.tasks import Tasks
from router.api.http.errors import error_response
from router.errors import HttpError
from router.lifecycle.call import Call

logger = logging.getLogger(__name__)
_HEADER_SECONDS = 20
_SWEEP_SECONDS = 1.0
_ACCEPTS_IN_A_TURN = 128
_SHARE_OF_FILES = 0.5
_SHARE_FOR_REQUESTS = 0.75  # of the connections, so that the rest are there for refusals and probes


class HttpConnection(H11Protocol):
    """One connection. uvicorn's only deadline is for one that is idle after a response."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.awaited_since: float | None = time.monotonic()
        """When it began to wait for a request, or None if it has one."""
        self._unsent_bytes, self._read_at = 0, time.monotonic()

    def data_received(self, data: bytes) -> None:
        if self.timeout_keep_alive_task:  # these are the first bytes since the last response
            self.awaited_since = time.monotonic()
        super().data_received(data)
        self._note_request()

    def on_response_complete(self) -> None:
        self.awaited_since = time.monotonic()
        super().on_response_complete()
        self._note_request()

    def resume_writing(self) -> None:
        self._read_at = time.monotonic()
        super().resume_writing()

    def shutdown(self) -> None:
        if not self.transport.is_closing():  # with TLS that can take a while
            super().shutdown()

    def send_400_response(self, msg: str) -> None:
        self._refuse(HttpError(400, f"this is not HTTP, or its headers are above {MAX_HEADER_BYTES >> 10} KiB"))

    @property
    def spare(self) -> bool:
        """Whether it could be closed with no answer lost."""
        return not (self.awaited_since is None or self._is_closing_tls or self.transport.get_write_buffer_size())

    @property
    def _is_closing_tls(self) -> bool:
        """Whether the event loop is ending it, with a deadline of its own. Its transport must then be left alone."""
        return self.scheme == "https" and self.transport.is_closing()

    def enforce_deadlines(self, now: float) -> None:
        if self._is_closing_tls:
            return
        before, self._unsent_bytes = self._unsent_bytes, self.transport.get_write_buffer_size()
        if not before or self._unsent_bytes < before:
            self._read_at = now
        if now - self._read_at > READER_SECONDS:
            self.transport.abort()  # a close would wait for the client to read
        elif self.awaited_since and not self.timeout_keep_alive_task and now - self.awaited_since > _HEADER_SECONDS:
            if self.conn.trailing_data[0] and not self.transport.is_closing():
                self._refuse(HttpError(408, f"the headers did not arrive within the limit of {_HEADER_SECONDS} s"))
            else:
                self.transport.close()

    def _note_request(self) -> None:
        if self.cycle and not self.cycle.response_complete:
            self.awaited_since = None

    def _refuse(self, error: HttpError) -> None:
        """Answers a request that the app never got, and closes. One that it has got ends as if its client had left."""
        if self.conn.our_state is h11.IDLE:
            response, reason = error_response("", error), HTTPStatus(error.status).phrase
            headers = [*response.raw_headers, (b"connection", b"close")]
            head = h11.Response(status_code=error.status, headers=headers, reason=reason)
            events = head, h11.Data(bytes(response.body)), h11.EndOfMessage()
            self.transport.write(b"".join(self.conn.send(event) or b"" for event in events))
            Call("http", "unknown", error=error).end()
        self.transport.close()


class Acceptor:
    """Stands in for the event loop's own server, which accepts until no file can be opened, even for a worker."""

    def __init__(self, listener: socket.socket, tls: Callable[[], SSLContext] | None, connections: set[HttpConnection]):
        self.most_connections = int(_SHARE_OF_FILES * raise_open_file_limit())
        self.most_requests = int(_SHARE_FOR_REQUESTS * self.most_connections)
        self._listener = listener
        self._tls = tls
        self._connections = connections
        self._handshakes: dict[asyncio.Task[None], float] = {}  # with the time at which each began
        self._tasks = Tasks()
        self._loop = asyncio.get_running_loop()

    def start(self, new_connection: Callable[[], HttpConnection]) -> None:
        self._new_connection = new_connection
        self._listener.setblocking(False)
        self._loop.add_reader(self._listener.fileno(), self._accept)
        self._tasks.start(self._sweep())

    def stop_accepting(self) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()
        for task in self._handshakes:
            task.cancel()

    async def stop(self) -> None:
        await self._tasks.stop()

    def _accept(self) -> None:
        """Takes the connections that wait. With no room it leaves them in the backlog, until the next sweep."""
        room = self.most_connections - len(self._connections) - len(self._handshakes)
        try:
            for _ in range(min(room, _ACCEPTS_IN_A_TURN)):
                with suppress(ConnectionAbortedError):
                    task = self._tasks.start(self._set_up(self._listener.accept()[0]))
                    self._handshakes[task] = time.monotonic()
                    task.add_done_callback(self._handshakes.pop)
        except BlockingIOError:
            return
        except OSError as error:
            logger.warning("cannot accept a connection: %s", error.strerror)
            room = 0
        if room <= 0 and not self._make_room():
            self._loop.remove_reader(self._listener.fileno())

    async def _set_up(self, accepted: socket.socket) -> None:
        context, seconds = (self._tls(), HANDSHAKE_SECONDS) if self._tls else (None, None)
        with suppress(OSError):  # the client left, or does not speak TLS
            await self._loop.connect_accepted_socket(
                self._new_connection, accepted, ssl=context, ssl_handshake_timeout=seconds
            )

    def _make_room(self) -> bool:
        """Closes the connections that have been longest without a request, and returns whether there were any."""
        before = time.monotonic() - _SWEEP_SECONDS  # a later one's request may be on its way
        waiting: list[tuple[float, Callable[[], object]]] = [(at, task.cancel) for task, at in self._handshakes.items()]
        waiting += ((each.awaited_since or 0, each.transport.abort) for each in self._connections if each.spare)
        oldest = sorted((entry for entry in waiting if entry[0] < before), key=lambda entry: entry[0])
        for _, close in oldest[:_ACCEPTS_IN_A_TURN]:
            close()
        return bool(oldest)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            now = time.monotonic()
            for connection in list(self._connections):
                connection.enforce_deadlines(now)
            if self._listener.fileno() >= 0:
                self._loop.add_reader(self._listener.fileno(), self._accept)
