"""The routes of Ollama's API."""

import time
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic_core import to_json

from router.api.http.body import read
from router.api.http.ollama.answers import OllamaFormatter
from router.api.http.ollama.catalog import Catalog
from router.api.http.ollama.requests import ChatBody, GenerateBody, GenerationFields, ModelBody
from router.api.http.reply import Reply
from router.api.models import as_request, find_model, listed, takes_images
from router.errors import FieldError
from router.lifecycle.dispatcher import Dispatcher
from router.lifecycle.served_model import ServedModel
from router.processing.request import RawRequest

_API_VERSION = "0.12.11"  # clients choose features by Ollama's version number, so kvbaton's own would mislead them


def ollama_routes(dispatcher: Dispatcher) -> APIRouter:
    routes = APIRouter()
    catalogs = {model: Catalog(model.checkpoint, model.validator.tokenizer.template) for model in dispatcher.models}

    @routes.post("/api/chat")
    async def chat(request: Request) -> Response:
        began_ns = time.monotonic_ns()
        body, raw = await read(request, ChatBody, ChatBody.raw_request)
        return await answer(find_model(dispatcher, body.model), body, raw, began_ns)

    @routes.post("/api/generate")
    async def generate(request: Request) -> Response:
        began_ns = time.monotonic_ns()
        body, size_bytes = await read(request, GenerateBody, lambda _, size_bytes: size_bytes)
        model = find_model(dispatcher, body.model)
        raw = body.raw_request(size_bytes, has_template=bool(model.validator.tokenizer.template.source))
        return await answer(model, body, raw, began_ns)

    async def answer(model: ServedModel, body: GenerationFields, raw: RawRequest | None, began_ns: int) -> Response:
        thinks = model.validator.tokenizer.template.thinks
        if raw and raw.chat and raw.chat.thinking and not thinks:  # as Ollama does; to other APIs it is a hint
            raise FieldError("think", "this model does not support thinking")
        formatter = OllamaFormatter(body.model or model.name, isinstance(body, ChatBody), began_ns)
        if raw is None:
            if model.on_demand and not body.unloads:
                async with as_request(dispatcher, model):
                    await model.wait_until_loaded()
            return Response(to_json(formatter.loaded()) + b"\n", media_type="application/json")
        return Reply(dispatcher, [raw], formatter, body.stream)

    @routes.api_route("/", methods=["GET", "HEAD"])
    async def greet() -> Response:
        return PlainTextResponse("kvbaton is running")

    @routes.api_route("/api/version", methods=["GET", "HEAD"])
    async def version() -> dict[str, Any]:
        return {"version": _API_VERSION}

    @routes.api_route("/api/tags", methods=["GET", "HEAD"])
    async def list_models() -> dict[str, Any]:
        return {"models": [catalog_of(model, name).tags_entry() for name, model in listed(dispatcher).items()]}

    @routes.get("/api/ps")
    async def list_running() -> dict[str, Any]:
        running = {name: model for name, model in listed(dispatcher).items() if model.state != "idle"}
        return {"models": [catalog_of(model, name).ps_entry(model.context_len) for name, model in running.items()]}

    @routes.post("/api/show")
    async def show(request: Request) -> dict[str, Any]:
        name = await _model_name(request)
        model = dispatcher.find(name)
        return catalog_of(model, name).show_body(model.context_len, model.task, takes_images(model))

    @routes.post("/api/pull")
    async def pull(request: Request) -> dict[str, Any]:
        """Reports success and downloads nothing. Many programs pull their model before they use it."""
        dispatcher.find(await _model_name(request))
        return {"status": "success"}

    def catalog_of(model: ServedModel, name: str) -> Catalog:
        adapter = model.adapter_named(name)
        return catalogs[model].adapted(adapter, model.adapters[adapter]) if adapter else catalogs[model]

    return routes


async def _model_name(request: Request) -> str:
    body, _ = await read(request, ModelBody, lambda *_: None)
    return body.model or body.name
