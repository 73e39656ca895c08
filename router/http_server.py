"""Runs the HTTP front door inside the router's own event loop, behind the API keys."""

import contextlib
import socket
from collections.abc import Iterator

import uvicorn
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from kvbaton_core.errors import KvbatonError
from router.access import Access, Tls
from router.http_api.errors import error_response

_OPEN_PATHS = ("/health",)  # a load balancer has no key


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, listener: socket.socket, access: Access, tls: Tls | None) -> None:
        config = uvicorn.Config(
            _KeyCheck(app, access),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            ssl_context_factory=(lambda *_: tls.context()) if tls else None,
        )
        super().__init__(config)
        self._listener = listener

    async def run_until_stopped(self) -> None:
        await self.serve([self._listener])

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are for the process that hosts the router to handle."""
        yield


class _KeyCheck:
    """Comes before the body is read."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["path"] not in _OPEN_PATHS:
            try:
                scope["state"]["tenant"] = self._access.tenant(Headers(scope=scope).get("authorization", ""))
            except KvbatonError as error:
                app = error_response(scope["path"], error)
        await app(scope, receive, send)
