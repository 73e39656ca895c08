"""The routes of Anthropic's API."""

import time
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from starlette.datastructures import Headers
from starlette.routing import Match
from starlette.types import Scope

from router.api.http.anthropic.answers import MessagesFormatter
from router.api.http.anthropic.requests import CountBody, MessagesBody
from router.api.http.body import read
from router.api.http.reply import Reply
from router.lifecycle.dispatcher import Dispatcher
from router.processing import token_lookup

_OTHER_APIS = ("/v1/chat/", "/v1/completions", "/v1/responses", "/api/")


def is_anthropic(scope: Scope) -> bool:
    """Returns whether a request is for this API. Where its path does not tell, the SDK's header does."""
    path: str = scope["path"]
    has_header = "anthropic-version" in Headers(scope=scope)
    return path.startswith("/v1/messages") or (has_header and not path.startswith(_OTHER_APIS))


class _AnthropicRoute(APIRoute):
    """A route that leaves other clients to a later one with the same path."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        match, child_scope = super().matches(scope)
        return (match, child_scope) if match is Match.NONE or is_anthropic(scope) else (Match.NONE, {})


def anthropic_routes(dispatcher: Dispatcher) -> APIRouter:
    routes, model = APIRouter(prefix="/v1", route_class=_AnthropicRoute), dispatcher.model
    started = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())

    @routes.post("/messages")
    async def create_message(request: Request) -> Response:
        body, raw = await read(request, MessagesBody, MessagesBody.raw_request)
        formatter = MessagesFormatter(model.name, body, request.state.id, request.state.client_id or request.state.id)
        return Reply(dispatcher, [raw], formatter, body.stream)

    @routes.post("/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        _, raw = await read(request, CountBody, CountBody.raw_request)
        tokens = await token_lookup.tokenize(model.validator, raw, None, model.context_len)
        return JSONResponse({"input_tokens": len(tokens)})

    @routes.get("/models")
    async def list_models() -> Response:
        return JSONResponse({"data": [card()], "has_more": False, "first_id": model.name, "last_id": model.name})

    @routes.get("/models/{name:path}")
    async def describe_model(name: str) -> Response:
        model.validator.check_model(name)
        return JSONResponse(card())

    def card() -> dict[str, Any]:
        names = {"type": "model", "id": model.name, "display_name": model.name}
        limits = {"max_input_tokens": model.context_len, "max_tokens": model.context_len}
        return names | {"created_at": started, "lifecycle": "active"} | limits

    return routes
