"""The HTTP app, and the server that runs it in the router's own event loop, behind the API keys."""

import contextlib
import socket
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import cast

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from kvbaton_core.errors import KvbatonError
from kvbaton_core.rpc.network import IDLE_SECONDS, MAX_HEADER_BYTES, is_loopback
from router.api.auth import Authenticator, Tls
from router.api.http.anthropic.routes import anthropic_routes, is_anthropic
from router.api.http.calls import CallMiddleware
from router.api.http.connections import Acceptor, HttpConnection
from router.api.http.dashboard import ReadStatus, insight_routes, page_file
from router.api.http.decision_routes import decision_routes
from router.api.http.embedding_routes import embedding_routes
from router.api.http.errors import error_response, router_failure
from router.api.http.ollama.routes import ollama_routes
from router.api.http.openai.routes import openai_routes
from router.api.http.responses.routes import responses_routes
from router.api.http.token_routes import token_routes
from router.api.rate_headers import RATE_HEADERS
from router.decisions.decider import Decider
from router.embeddings.embedder import Embedder
from router.errors import HttpError, router_full
from router.insight.history import History
from router.insight.trace_context import TRACE_HEADER, trace_parent
from router.lifecycle.call import note_tenant
from router.lifecycle.dispatcher import Dispatcher

_OPEN_PATHS = ("/health", "/health/live", "/health/ready")  # a load balancer has no key
# Pages on this machine, desktop apps and browser extensions.
_LOCAL_ORIGINS = r"https?://(localhost|127\.0\.0\.1|\[::1\]|tauri\.localhost)(:\d+)?|(?!https?:)[a-z-]+://.*"


def create_app(dispatcher: Dispatcher, decider: Decider, embedder: Embedder, read_status: ReadStatus) -> FastAPI:
    app = FastAPI(openapi_url=None)  # FastAPI's documentation pages load scripts from elsewhere

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> JSONResponse:
        return _health(dispatcher.unavailable_reason())

    @app.api_route("/health/live", methods=["GET", "HEAD"])
    async def live() -> JSONResponse:
        return _health(None)

    @app.api_route("/health/ready", methods=["GET", "HEAD"])
    async def ready() -> JSONResponse:
        return _health(dispatcher.unready_reason())

    # Anthropic's come first, since some share their paths with OpenAI's.
    for routes in (anthropic_routes, openai_routes, responses_routes, ollama_routes, token_routes):
        app.include_router(routes(dispatcher))
    app.include_router(decision_routes(decider))
    app.include_router(embedding_routes(embedder))
    app.include_router(insight_routes(dispatcher.history, read_status))
    for kind in (KvbatonError, HTTPException, Exception):
        app.add_exception_handler(kind, _handle_error)
    return app


def _health(problem: KvbatonError | None) -> JSONResponse:
    if problem:
        return JSONResponse({"status": "unavailable", "reason": problem.message}, status_code=503)
    return JSONResponse({"status": "ok"})


async def _handle_error(request: Request, error: Exception) -> JSONResponse:
    scope = request.scope
    if isinstance(error, HTTPException):
        message = f"{request.method} {scope['path'][:200]} is not supported"
        response = _refusal(scope, HttpError(error.status_code, message))
        response.headers.update(error.headers or {})
        return response
    return _refusal(scope, error if isinstance(error, KvbatonError) else router_failure())


def _refusal(scope: Scope, error: KvbatonError) -> JSONResponse:
    state = scope["state"]
    return error_response(scope["path"], error, state["client_id"] or state["id"], is_anthropic(scope))


class HttpServer(uvicorn.Server):
    def __init__(
        self,
        app: FastAPI,
        listener: socket.socket,
        auth: Authenticator,
        tls: Tls | None,
        history: History,
        origins: Sequence[str] = (),
    ) -> None:
        """`origins` are the only ones whose pages may read answers, if any are given."""
        # Where only loopback keeps strangers out, a page from the web must not get in through the user's browser.
        local_only = not auth.has_keys and is_loopback(listener.getsockname()[0])
        for_browsers = CORSMiddleware(
            _Gate(app, auth, self._refuse_for_files),
            allow_origins=[origin.lower().rstrip("/") for origin in origins],  # as a browser writes them
            allow_origin_regex=None if origins else _LOCAL_ORIGINS if local_only else ".*",
            allow_methods=["DELETE", "GET", "HEAD", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "Request-Id", "X-Request-Id", "X-Should-Retry", *RATE_HEADERS],
        )
        config = uvicorn.Config(
            CallMiddleware(for_browsers, app.routes),
            timeout_keep_alive=IDLE_SECONDS,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            http=HttpConnection,  # on h11, since with httptools uvicorn keeps headers of any size
            h11_max_incomplete_event_size=MAX_HEADER_BYTES,
        )
        super().__init__(config)
        self._history = history
        # Connections inherit this. asyncio does not set it on these, and a token would wait 40 ms for an ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connections = cast(set[HttpConnection], self.server_state.connections)
        self._acceptor = Acceptor(listener, cache(tls.context) if tls else None, connections)

    async def run_until_stopped(self) -> None:
        try:
            await self.serve(sockets=[])
        finally:
            await self._acceptor.stop()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._acceptor.start(lambda: HttpConnection(self.config, self.server_state, {}))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._acceptor.stop_accepting()
        await super().shutdown(sockets)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Installs no handlers: signals are for the process that hosts the router."""
        yield

    def _refuse_for_files(self, tenant: str) -> KvbatonError | None:
        """Returns the refusal of a request for which no file can be spared, and counts it."""
        if len(self.server_state.tasks) <= (most := self._acceptor.most_requests):
            return None
        problem = f"the router's limit of open files (ulimit -n) allows {most} HTTP requests at once"
        self._history.note_refusal(error := router_full(problem, "OPEN_FILES"), tenant)
        return error


class _Gate:
    """ASGI middleware that checks the API key and sets the tenant, before the body is read."""

    def __init__(
        self, app: ASGIApp, auth: Authenticator, refuse_for_files: Callable[[str], KvbatonError | None]
    ) -> None:
        self._app = app
        self._auth = auth
        self._refuse_for_files = refuse_for_files

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = page_file(scope) or (None if scope["path"] in _OPEN_PATHS else self._check(scope)) or self._app
        await app(scope, receive, send)

    def _check(self, scope: Scope) -> Response | None:
        """Returns the request's refusal, if it has one."""
        headers = Headers(scope=scope)
        trace_parent.set(headers.get(TRACE_HEADER, ""))
        try:
            scope["state"]["tenant"] = self._auth.tenant(headers.get("authorization", ""), headers.get("x-api-key", ""))
        except KvbatonError as error:
            return _refusal(scope, error)
        note_tenant(scope["state"]["tenant"])
        if scope["method"] == "POST" and (lack := self._refuse_for_files(scope["state"]["tenant"])):
            response = _refusal(scope, lack)
            response.headers["connection"] = "close"
            return response
        return None
