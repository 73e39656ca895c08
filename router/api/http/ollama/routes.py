"""The routes of Ollama's API."""

import time
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic_core import to_json

from router.api.http.body import read
from router.api.http.ollama.answers import OllamaFormatter
from router.api.http.ollama.catalog import Catalog
from router.api.http.ollama.requests import ChatBody, GenerateBody, GenerationFields, ModelBody
from router.api.http.reply import Reply
from router.errors import FieldError
from router.lifecycle.dispatcher import Dispatcher
from router.processing.request import RawRequest

_API_VERSION = "0.12.11"  # clients choose features by Ollama's version number, so kvbaton's own would mislead them


def ollama_routes(dispatcher: Dispatcher) -> APIRouter:
    routes, template = APIRouter(), dispatcher.model.validator.tokenizer.template
    catalog = Catalog(dispatcher.model.checkpoint, template)

    @routes.post("/api/chat")
    async def chat(request: Request) -> Response:
        began_ns = time.monotonic_ns()
        return answer(*await read(request, ChatBody, ChatBody.raw_request), began_ns)

    @routes.post("/api/generate")
    async def generate(request: Request) -> Response:
        began_ns, convert = time.monotonic_ns(), partial(GenerateBody.raw_request, has_template=bool(template.source))
        return answer(*await read(request, GenerateBody, convert), began_ns)

    def answer(body: GenerationFields, raw: RawRequest | None, began_ns: int) -> Response:
        dispatcher.model.validator.check_model(body.model)
        if raw and raw.chat and raw.chat.thinking and not template.thinks:  # as Ollama does; to other APIs it is a hint
            raise FieldError("think", "this model does not support thinking")
        formatter = OllamaFormatter(body.model or dispatcher.model.name, isinstance(body, ChatBody), began_ns)
        if raw is None:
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
        return {"models": [catalog.tags_entry()]}

    @routes.get("/api/ps")
    async def list_running() -> dict[str, Any]:
        return {"models": [catalog.ps_entry(dispatcher.model.context_len)]}

    @routes.post("/api/show")
    async def show(request: Request) -> dict[str, Any]:
        await check_named_model(request)
        return catalog.show_body(dispatcher.model.context_len)

    @routes.post("/api/pull")
    async def pull(request: Request) -> dict[str, Any]:
        """Reports success and downloads nothing. Many programs pull their model before they use it."""
        await check_named_model(request)
        return {"status": "success"}

    async def check_named_model(request: Request) -> None:
        _, name = await read(request, ModelBody, lambda body, _: body.model or body.name)
        dispatcher.model.validator.check_model(name)

    return routes
