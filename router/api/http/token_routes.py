"""`/tokenize` and `/detokenize`, with vLLM's field names."""

from fastapi import APIRouter, Request, Response
from pydantic_core import to_json

from kvbaton_core.errors import invalid
from router.api import models
from router.api.http.body import read
from router.api.http.fields import Fields, Many
from router.api.http.openai.requests import ChatFields
from router.lifecycle.dispatcher import Dispatcher
from router.processing import token_lookup
from router.processing.options import TokenId
from router.processing.request import RawRequest


class _TokenizeBody(ChatFields):
    neutral = ChatFields.neutral | {"return_token_strs": (False,)}

    model: str = ""
    prompt: str | None = None
    add_special_tokens: bool | None = None

    def raw_request(self, size_bytes: int) -> RawRequest:
        if (self.prompt is None) != ("messages" in self.model_fields_set):
            raise invalid("give either prompt or messages")
        chat = self.as_chat() if self.prompt is None else None
        return RawRequest({}, self.model, chat, self.prompt or "", size_bytes=size_bytes)


class _DetokenizeBody(Fields):
    model: str = ""
    tokens: Many[TokenId]

    def raw_request(self, size_bytes: int) -> RawRequest:
        return RawRequest({}, self.model, token_ids=self.tokens, size_bytes=size_bytes)


def token_routes(dispatcher: Dispatcher) -> APIRouter:
    routes = APIRouter()

    @routes.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        body, raw = await read(request, _TokenizeBody, _TokenizeBody.raw_request)
        model = dispatcher.find(raw.model)
        tokens = await models.tokenize(dispatcher, model, raw, body.add_special_tokens)
        return _json({"count": len(tokens), "max_model_len": model.context_len, "tokens": tokens})

    @routes.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        _, raw = await read(request, _DetokenizeBody, _DetokenizeBody.raw_request)
        model = dispatcher.find(raw.model)
        return _json({"prompt": await token_lookup.detokenize(model.validator, raw, model.context_len)})

    return routes


def _json(content: object) -> Response:
    """Serializes in one call, where FastAPI would visit each token in Python."""
    return Response(to_json(content), media_type="application/json")
