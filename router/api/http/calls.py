"""ASGI middleware that gives each HTTP request its `Call`: its ids, its common headers and its access line."""

from collections.abc import Sequence

from starlette.datastructures import Headers, MutableHeaders
from starlette.routing import BaseRoute, Match, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from router.api.http.anthropic.routes import is_anthropic
from router.api.rate_headers import rate_headers
from router.errors import HttpError
from router.lifecycle.call import Call, current_call

_POLLED = ("/health", "/metrics", "/ui/")
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_APIS = {"/api/": "ollama", "/v1/responses": "responses", "/v1/systemone": "decisions", "/v1/": "openai"}


class CallMiddleware:
    def __init__(self, app: ASGIApp, routes: Sequence[BaseRoute]) -> None:
        self._app = app
        self._routes = [route for route in routes if isinstance(route, Route)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state, path, client_id = scope["state"], scope["path"], Headers(scope=scope).get("x-request-id", "")
        call = Call(_api(scope), quiet=path == "/" or path.startswith(_POLLED))
        call.note_client_id(client_id)  # a proxy may have set it
        state["id"], state["client_id"] = call.id, call.client_id
        current_call.set(call)

        async def send_and_note(message: Message) -> None:
            if message["type"] == "http.response.start":
                call.status = message["status"]
                # Under OpenAI's name and under Anthropic's.
                ids = dict.fromkeys(("x-request-id", "request-id"), call.client_id or call.id)
                MutableHeaders(scope=message).update(ids | rate_headers(call))
            elif not message.get("more_body"):
                call.answered = True
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        finally:
            if call.status >= 400 and not call.error:
                call.error = HttpError(call.status, "")
            call.route = self._route(scope)
            call.end()

    def _route(self, scope: Scope) -> str:
        """Returns the method and the route's pattern. The path itself could hold anything, even a key."""
        route = scope.get("route") or next((r for r in self._routes if r.matches(scope)[0] is not Match.NONE), None)
        return f"{scope['method'] if scope['method'] in _METHODS else 'OTHER'} {route.path if route else 'unknown'}"


def _api(scope: Scope) -> str:
    if is_anthropic(scope):
        return "anthropic"
    return next((api for prefix, api in _APIS.items() if scope["path"].startswith(prefix)), "http")
