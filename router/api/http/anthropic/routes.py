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
from router.api.models import find_model, listed, tokenize
from router.lifecycle.dispatcher import Dispatcher
from router.lifecycle.served_model import ServedModel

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
    routes = APIRouter(prefix="/v1", route_class=_AnthropicRoute)
    started = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())

    @routes.post("/messages")
    async def create_message(request: Request) -> Response:
        body, raw = await read(request, MessagesBody, MessagesBody.raw_request)
        name = find_model(dispatcher, raw.model).name_for(raw.model)
        formatter = MessagesFormatter(name, body, request.state.id, request.state.client_id or request.state.id)
        return Reply(dispatcher, [raw], formatter, body.stream)

    @routes.post("/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        _, raw = await read(request, CountBody, CountBody.raw_request)
        tokens = await tokenize(dispatcher, dispatcher.find(raw.model, "generate"), raw)
        return JSONResponse({"input_tokens": len(tokens)})

    @routes.get("/models")
    async def list_models() -> Response:
        cards = [card(*entry) for entry in listed(dispatcher).items()]
        return JSONResponse({"data": cards, "has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]})

    @routes.get("/models/{name:path}")
    async def describe_model(name: str) -> Response:
        model = dispatcher.find(name)
        return JSONResponse(card(model.name_for(name), model))

    def card(name: str, model: ServedModel) -> dict[str, Any]:
        names = {"type": "model", "id": name, "display_name": name}
        limits = {"max_input_tokens": model.context_len, "max_tokens": model.context_len}
        return names | {"created_at": started, "lifecycle": "active"} | limits

    return routes
