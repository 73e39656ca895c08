"""The HTTP app, and the server that runs it in the router's own event loop, behind the API keys."""

import contextlib
import secrets
import socket
from collections.abc import Iterator, Sequence

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvbaton_core.errors import KvbatonError
from kvbaton_core.rpc.network import is_loopback
from router.api.auth import Authenticator, Tls
from router.api.http.anthropic.routes import anthropic_routes, is_anthropic
from router.api.http.dashboard import ReadStatus, insight_routes, page_file
from router.api.http.decision_routes import decision_routes
from router.api.http.errors import HttpError, error_response, router_failure
from router.api.http.ollama.routes import ollama_routes
from router.api.http.openai.routes import openai_routes
from router.api.http.responses.routes import responses_routes
from router.api.http.token_routes import token_routes
from router.decisions.decider import Decider
from router.insight.trace_context import TRACE_HEADER, trace_parent
from router.lifecycle.dispatcher import Dispatcher
from router.processing.request import CLIENT_ID

_OPEN_PATHS = ("/health",)  # a load balancer has no key
_IDLE_SECONDS = 120  # longer than clients and load balancers keep a connection, or they would reuse one as it closes
# Pages on this machine, desktop apps and browser extensions.
_LOCAL_ORIGINS = r"https?://(localhost|127\.0\.0\.1|\[::1\]|tauri\.localhost)(:\d+)?|(?!https?:)[a-z-]+://.*"


def create_app(dispatcher: Dispatcher, decider: Decider, read_status: ReadStatus) -> FastAPI:
    app = FastAPI(openapi_url=None)  # FastAPI's documentation pages load scripts from elsewhere

    @app.get("/health")
    async def health() -> JSONResponse:
        if unavailable_reason := dispatcher.unavailable_reason():
            return JSONResponse({"status": "unavailable", "reason": unavailable_reason.message}, status_code=503)
        return JSONResponse({"status": "ok"})

    # Anthropic's come first, since some share their paths with OpenAI's.
    for routes in (anthropic_routes, openai_routes, responses_routes, ollama_routes, token_routes):
        app.include_router(routes(dispatcher))
    app.include_router(decision_routes(decider))
    app.include_router(insight_routes(dispatcher.history, read_status))
    for kind in (KvbatonError, HTTPException, Exception):
        app.add_exception_handler(kind, _handle_error)
    return app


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
        self, app: ASGIApp, listener: socket.socket, auth: Authenticator, tls: Tls | None, origins: Sequence[str] = ()
    ) -> None:
        """`origins` are the only ones whose pages may read answers, if any are given."""
        # Where only loopback keeps strangers out, a page from the web must not get in through the user's browser.
        local_only = not auth.has_keys and is_loopback(listener.getsockname()[0])
        for_browsers = CORSMiddleware(
            _KeyCheck(app, auth),
            allow_origins=[origin.lower().rstrip("/") for origin in origins],  # as a browser writes them
            allow_origin_regex=None if origins else _LOCAL_ORIGINS if local_only else ".*",
            allow_methods=["DELETE", "GET", "HEAD", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "Request-Id", "X-Request-Id", "X-Should-Retry"],
        )
        config = uvicorn.Config(
            for_browsers,
            timeout_keep_alive=_IDLE_SECONDS,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            http="h11",  # uvicorn would prefer httptools, with which it keeps headers of any size
            ssl_context_factory=(lambda *_: tls.context()) if tls else None,
        )
        super().__init__(config)
        self._listener = listener
        # Connections inherit this. asyncio does not set it on these, and a token would wait 40 ms for an ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def run_until_stopped(self) -> None:
        await self.serve([self._listener])

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Installs no handlers: signals are for the process that hosts the router."""
        yield


class _KeyCheck:
    """ASGI middleware that checks the API key, and sets the tenant and the request's ids, before the body is read."""

    def __init__(self, app: ASGIApp, auth: Authenticator) -> None:
        self._app = app
        self._auth = auth

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, state, headers = self._app, scope["state"], Headers(scope=scope)
        client_id = headers.get("x-request-id", "")
        state["id"] = secrets.token_hex(12)
        state["client_id"] = client_id if CLIENT_ID.fullmatch(client_id) else ""  # a proxy may have set it
        if file := page_file(scope):
            app = file
        elif scope["path"] not in _OPEN_PATHS:
            trace_parent.set(headers.get(TRACE_HEADER, ""))
            try:
                state["tenant"] = self._auth.tenant(headers.get("authorization", ""), headers.get("x-api-key", ""))
            except KvbatonError as error:
                app = _refusal(scope, error)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":  # under OpenAI's name and under Anthropic's
                ids = dict.fromkeys(("x-request-id", "request-id"), state["client_id"] or state["id"])
                MutableHeaders(scope=message).update(ids)
            await send(message)

        await app(scope, receive, send_with_id)
