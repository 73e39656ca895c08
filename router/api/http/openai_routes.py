"""The routes of OpenAI's API."""

import time
from typing import Any

from fastapi import APIRouter, Request, Response

from router.api.http.body import read
from router.api.http.completion_requests import CompletionBody
from router.api.http.openai_answers import ChatFormatter, CompletionFormatter
from router.api.http.openai_requests import ChatBody
from router.api.http.reply import Reply
from router.lifecycle.dispatcher import Dispatcher
from router.processing.offload import off_loop
from router.processing.request import RawRequest


def openai_routes(dispatcher: Dispatcher) -> APIRouter:
    routes, model, started = APIRouter(prefix="/v1"), dispatcher.model, int(time.time())

    @routes.post("/chat/completions")
    async def chat(request: Request) -> Response:
        body, raw_requests = await read(request, ChatBody, ChatBody.raw_requests)
        formatter = ChatFormatter(model.name, body.stream_options.include_usage)
        return Reply(dispatcher, raw_requests, formatter, body.stream)

    @routes.post("/completions")
    async def complete(request: Request) -> Response:
        body, raw_requests = await read(request, CompletionBody, CompletionBody.raw_requests)
        size_bytes = raw_requests[0].size_bytes
        echoes = await off_loop(size_bytes, lambda: [echo(raw) for raw in raw_requests]) if body.echo else []
        formatter = CompletionFormatter(model.name, body.stream_options.include_usage, echoes, body.n or 1)
        return Reply(dispatcher, raw_requests, formatter, body.stream)

    def echo(raw: RawRequest) -> str:
        return raw.text or model.validator.tokenizer.decode(raw.token_ids or [])

    @routes.get("/models")
    async def list_models() -> dict[str, Any]:
        day = time.strftime("%Y-%m-%d", time.gmtime(started))
        for_typesafe_sdk = {"name": model.name, "description": "The model that kvbaton serves.", "release_date": day}
        return {"object": "list", "data": [await describe_model(model.name)], "models": [for_typesafe_sdk]}

    @routes.get("/models/{name:path}")
    async def describe_model(name: str) -> dict[str, Any]:
        model.validator.check_model(name)
        card = {"id": model.name, "object": "model", "created": started, "owned_by": "kvbaton"}
        return card | {"max_model_len": model.context_len}

    return routes
