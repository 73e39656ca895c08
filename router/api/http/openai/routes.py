"""The routes of OpenAI's API."""

import time
from typing import Any

from fastapi import APIRouter, Request, Response

from router.api.http.body import read
from router.api.http.openai.answers import ChatFormatter, CompletionFormatter
from router.api.http.openai.completion_requests import CompletionBody
from router.api.http.openai.echo import Echo, echo_by_token, plain_echo
from router.api.http.openai.requests import ChatBody
from router.api.http.reply import Reply
from router.api.models import find_model, listed
from router.lifecycle.dispatcher import Dispatcher
from router.lifecycle.served_model import ServedModel
from router.processing.logprobs import Spellings
from router.processing.offload import off_loop
from router.processing.request import RawRequest


def openai_routes(dispatcher: Dispatcher) -> APIRouter:
    routes, started = APIRouter(prefix="/v1"), int(time.time())

    @routes.post("/chat/completions")
    async def chat(request: Request) -> Response:
        body, raw_requests = await read(request, ChatBody, ChatBody.raw_requests)
        name = find_model(dispatcher, body.model).name_for(body.model)
        formatter = ChatFormatter(name, body.stream_options.include_usage, body.shows_reasoning)
        return Reply(dispatcher, raw_requests, formatter, body.stream)

    @routes.post("/completions")
    async def complete(request: Request) -> Response:
        body, raw_requests = await read(request, CompletionBody, CompletionBody.raw_requests)
        model, echoes = find_model(dispatcher, body.model), []
        if body.echo or body.prompt_logprobs is not None:
            echoes = await off_loop(raw_requests[0].size_bytes, lambda: _echoes(model, body, raw_requests))
        formatter = CompletionFormatter(model.name_for(body.model), body, echoes)
        return Reply(dispatcher, raw_requests, formatter, body.stream)

    @routes.get("/models")
    async def list_models() -> dict[str, Any]:
        models, day = listed(dispatcher), time.strftime("%Y-%m-%d", time.gmtime(started))
        about = {"description": "A model that kvbaton serves.", "release_date": day}
        for_typesafe_sdk = [{"name": name} | about for name, model in models.items() if model.task == "generate"]
        return {"object": "list", "data": [card(*entry) for entry in models.items()], "models": for_typesafe_sdk}

    @routes.get("/models/{name:path}")
    async def describe_model(name: str) -> dict[str, Any]:
        model = dispatcher.find(name)
        return card(model.name_for(name), model)

    def card(name: str, model: ServedModel) -> dict[str, Any]:
        fields = {"id": name, "object": "model", "created": started, "owned_by": "kvbaton"}
        return fields | {"max_model_len": model.context_len} | ({} if name == model.name else {"parent": model.name})

    return routes


def _echoes(model: ServedModel, body: CompletionBody, raw_requests: list[RawRequest]) -> list[Echo]:
    tokenizer, by_token = model.validator.tokenizer, []
    if body.prompt_alternatives is not None:
        spellings = Spellings(tokenizer.backend)
        by_token = [echo_by_token(raw, tokenizer, spellings, model.context_len) for raw in raw_requests]
        body.check_answer_size(sum(len(each.bounds) - 1 for each in by_token))
    if not body.echo:
        return []
    return by_token if body.logprobs is not None else [plain_echo(raw, tokenizer) for raw in raw_requests]
