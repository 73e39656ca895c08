"""The routes of OpenAI's Responses API."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field, ValidationError
from pydantic_core import to_json

from kvbaton_core.results import Chunk
from router.api.http.body import read
from router.api.http.errors import openai_error
from router.api.http.reply import CHUNK_BYTES, Reply
from router.api.http.responses.answers import ResponsesFormatter
from router.api.http.responses.items import Item, read_items
from router.api.http.responses.requests import ResponsesBody, truncated
from router.api.http.responses.store import Conversation, NotStoredError, ResponseStore
from router.api.http.responses.tools import Toolbox
from router.api.models import find_model, tokenize
from router.errors import FieldError, HttpError
from router.lifecycle.dispatcher import Dispatcher
from router.lifecycle.served_model import ServedModel
from router.processing.json_input import Json
from router.processing.offload import off_loop_if_large
from router.processing.request import RawRequest


class _Page(BaseModel):
    after: str = ""
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"


@dataclass(frozen=True, slots=True)
class _Turn:
    """A request, joined with what was stored of its conversation."""

    body: ResponsesBody
    model: ServedModel
    before: Conversation
    own_items: list[Item]
    raw: RawRequest
    toolbox: Toolbox


def responses_routes(dispatcher: Dispatcher) -> APIRouter:
    routes = APIRouter(prefix="/v1/responses")

    def store_for(request: Request) -> ResponseStore:
        return ResponseStore(dispatcher.registry, dispatcher.settings, request.state.tenant)

    async def read_turn(request: Request) -> _Turn:
        body, size_bytes = await read(request, ResponsesBody, lambda _, size_bytes: size_bytes)
        model = find_model(dispatcher, body.model)
        store, previous = store_for(request), body.previous_response_id
        before = await store.conversation(previous) if previous else Conversation()
        items, referred_bytes = await store.resolve(body.input)
        size_bytes += before.size_bytes + referred_bytes
        raw, toolbox = await off_loop_if_large(
            size_bytes, lambda: body.convert(read_items(before.items()) + items, size_bytes)
        )
        if body.truncation == "auto" and model.context_len:
            raw = await truncated(dispatcher, model, raw)
        return _Turn(body, model, before, items, replace(raw, id=request.state.id), toolbox)

    @routes.post("")
    async def create(request: Request) -> Response:
        try:
            turn, store = await read_turn(request), store_for(request)
        except NotStoredError as error:
            return _no_previous_response(error)
        body, raw, name = turn.body, turn.raw, turn.model.name_for(turn.body.model)
        head: Json = {"id": f"resp_{raw.id}", "object": "response", "created_at": int(time.time()), "model": name}
        head |= body.echo() | {"store": body.store and store.enabled}
        formatter = ResponsesFormatter(head, turn.toolbox, "reasoning.encrypted_content" in body.include)

        async def save(chunks: list[Chunk]) -> None:
            answer_bytes = len(chunks) * CHUNK_BYTES
            response = await off_loop_if_large(answer_bytes, lambda: formatter.format_whole(chunks))
            head["store"] = await store.save(response, turn.own_items, turn.before, raw.size_bytes + answer_bytes)

        return Reply(dispatcher, [raw], formatter, body.stream, before_end=save if head["store"] else None)

    @routes.post("/input_tokens")
    async def count(request: Request) -> Response:
        try:
            turn = await read_turn(request)
        except NotStoredError as error:
            return _no_previous_response(error)
        tokens = len(await tokenize(dispatcher, turn.model, turn.raw))
        return _json({"object": "response.input_tokens", "input_tokens": tokens})

    @routes.get("/{response_id}")
    async def retrieve(request: Request, response_id: str) -> Response:
        if request.query_params.get("stream", "false").lower() != "false":
            raise FieldError("stream", "stream is not supported for a stored response")
        with _or_404():
            return _json(await store_for(request).response(response_id))

    @routes.delete("/{response_id}")
    async def delete(request: Request, response_id: str) -> Response:
        with _or_404():
            await store_for(request).delete(response_id)
        return _json({"id": response_id, "object": "response.deleted", "deleted": True})

    @routes.get("/{response_id}/input_items")
    async def list_input_items(request: Request, response_id: str) -> Response:
        try:
            page = _Page.model_validate(dict(request.query_params))
        except ValidationError as error:
            raise FieldError.first_in(error) from None
        with _or_404():
            items = (await store_for(request).conversation(response_id)).items(with_last_output=False)
        return _json(_page_of(items if page.order == "asc" else items[::-1], page))

    return routes


def _page_of(items: list[Json], page: _Page) -> Json:
    ends = {item["id"]: end for end, item in enumerate(items, 1)}  # of an id that came twice the last, so paging ends
    if page.after and page.after not in ends:
        raise FieldError("after", f"after names {page.after!r}, which is not among the input items")
    rest = items[ends.get(page.after, 0) :]
    data = rest[: page.limit]
    bounds = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
    return {"object": "list", "data": data, "has_more": len(rest) > page.limit} | bounds


@contextmanager
def _or_404() -> Iterator[None]:
    try:
        yield
    except NotStoredError as error:
        raise HttpError(404, str(error)) from None


def _no_previous_response(error: NotStoredError) -> Response:
    """Returns the error with OpenAI's own code, at which clients send the whole conversation again."""
    fault = openai_error(FieldError("previous_response_id", f"previous_response_id: {error}"))["error"]
    return JSONResponse({"error": fault | {"code": "previous_response_not_found"}}, 400)


def _json(content: Json) -> Response:
    return Response(to_json(content), media_type="application/json")
