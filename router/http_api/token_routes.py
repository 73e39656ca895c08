"""`/tokenize` and `/detokenize`, with vLLM's field names."""

from fastapi import APIRouter, Request, Response
from pydantic_core import to_json

from kvbaton_core.errors import invalid
from router.dispatcher import Dispatcher
from router.http_api.body import read
from router.http_api.fields import Fields, Many
from router.http_api.openai_requests import Conversation
from router.offload import off_loop
from router.prompt import chat_prompt
from router.request import TokenId

_LEAST_CONTEXT = 4096  # bounds the text while no worker is up


class _TokenizeBody(Conversation):
    model: str = ""
    prompt: str | None = None
    add_special_tokens: bool | None = None


class _DetokenizeBody(Fields):
    model: str = ""
    tokens: Many[TokenId]


def token_routes(dispatcher: Dispatcher) -> APIRouter:
    routes, validator, tokenizer = APIRouter(), dispatcher.validator, dispatcher.validator.tokenizer

    @routes.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        body, size_bytes = await read(request, _TokenizeBody, lambda _, size_bytes: size_bytes)
        validator.check_model(body.model)
        context = dispatcher.context
        tokens = await off_loop(size_bytes, lambda: encode(body, max(context, _LEAST_CONTEXT)))
        return _json({"count": len(tokens), "max_model_len": context, "tokens": tokens})

    def encode(body: _TokenizeBody, context: int) -> list[int]:
        if (body.prompt is None) != ("messages" in body.model_fields_set):
            raise invalid("give either prompt or messages")
        if body.prompt is None and body.add_special_tokens:
            raise invalid("add_special_tokens is not supported with messages: the chat template writes them")
        if body.prompt is None:
            return chat_prompt(body.as_chat(), tokenizer, context).tokens
        if body.add_special_tokens is False:
            return tokenizer.encode(body.prompt, context, add_special_tokens=False)
        return tokenizer.encode_text(body.prompt, context)

    @routes.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body, size_bytes = await read(request, _DetokenizeBody, lambda _, size_bytes: size_bytes)
        validator.check_model(body.model)
        return _json({"prompt": await off_loop(size_bytes, lambda: decode(body.tokens))})

    def decode(tokens: list[int]) -> str:
        validator.check_ids("tokens", tokens)
        return tokenizer.decode(tokens)

    return routes


def _json(content: object) -> Response:
    """FastAPI would visit each of a million tokens in Python."""
    return Response(to_json(content), media_type="application/json")
