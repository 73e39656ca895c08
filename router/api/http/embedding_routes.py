"""OpenAI's `/v1/embeddings`, and Ollama's `/api/embed` and `/api/embeddings`."""

import asyncio
import time
from base64 import b64encode
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from kvbaton_core.embeddings.results import Embeddings, Vectors
from kvbaton_core.errors import KvbatonError, invalid
from router.api.http.body import read
from router.api.http.errors import error_response
from router.api.http.priorities import PriorityFields
from router.api.http.reply import until_closed
from router.embeddings.embedder import Embedder
from router.embeddings.inputs import RawEmbedRequest
from router.processing.options import Whole

_PIECE_VALUES = 1 << 14  # about a millisecond's work


class _Body(PriorityFields):
    """A request, which also knows the shape of its answer."""

    model: str = ""
    dimensions: Whole | None = None

    def raw_request(self, size_bytes: int) -> RawEmbedRequest:
        raise NotImplementedError

    def answer(self, result: Embeddings, nanoseconds: int) -> Iterator[bytes]:
        """Yields the JSON in pieces."""
        raise NotImplementedError

    def _raw(self, given: Any, size_bytes: int, **options: Any) -> RawEmbedRequest:
        usual: dict[str, Any] = {"priority": self.asked_priority(), "size_bytes": size_bytes}
        return RawEmbedRequest(_as_inputs(given), self.model, self.dimensions, **usual, **options)


class _OpenAiBody(_Body):
    ignored = frozenset({"user"})
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {"add_special_tokens": (True,)}

    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    truncate: bool = False
    truncate_prompt_tokens: Annotated[Whole, Field(ge=-1)] = 0
    """As in vLLM, where -1 is the model's limit."""

    def raw_request(self, size_bytes: int) -> RawEmbedRequest:
        truncate, most = self.truncate or bool(self.truncate_prompt_tokens), max(0, self.truncate_prompt_tokens)
        return self._raw(self.input, size_bytes, truncate=truncate, max_tokens=most or None)

    def answer(self, result: Embeddings, nanoseconds: int) -> Iterator[bytes]:
        def entry(index: int) -> dict[str, Any]:
            row = result.vectors[index]
            values = b64encode(row.astype("<f4").tobytes()) if self.encoding_format == "base64" else row.tolist()
            return {"object": "embedding", "index": index, "embedding": values}

        usage = {"prompt_tokens": result.usage.prompt_tokens, "total_tokens": result.usage.total_tokens}
        pieces = ([entry(index) for index in indexes] for indexes in _in_pieces(result.vectors))
        return _with_list({"object": "list", "model": result.model, "usage": usage}, "data", pieces)


class _OllamaBody(_Body):
    ignored = frozenset({"keep_alive", "options"})

    input: Any = ""
    truncate: bool = True

    def raw_request(self, size_bytes: int) -> RawEmbedRequest:
        return self._raw(self.input or [], size_bytes, truncate=self.truncate, unit_length=True)

    def answer(self, result: Embeddings, nanoseconds: int) -> Iterator[bytes]:
        durations = {"total_duration": nanoseconds, "load_duration": round(result.load_seconds * 1e9)}
        counts = durations | {"prompt_eval_count": result.usage.prompt_tokens}
        pieces = (result.vectors[indexes].tolist() for indexes in _in_pieces(result.vectors))
        return _with_list({"model": self.model or result.model, **counts}, "embeddings", pieces)


class _OldOllamaBody(_Body):
    ignored = _OllamaBody.ignored

    prompt: str = ""

    def raw_request(self, size_bytes: int) -> RawEmbedRequest:
        return self._raw(self.prompt or [], size_bytes, truncate=True)

    def answer(self, result: Embeddings, nanoseconds: int) -> Iterator[bytes]:
        yield to_json({"embedding": result.vectors.ravel().tolist()})


class _Reply(Response):
    """Runs an embedding request and sends its result. A closed socket cancels the work."""

    def __init__(self, embedder: Embedder, body: _Body, raw: RawEmbedRequest) -> None:
        super().__init__()
        self._embedder = embedder
        self._body = body
        self._raw = raw

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await until_closed(self._write(scope, receive, send), receive)

    async def _write(self, scope: Scope, receive: Receive, send: Send) -> None:
        began_ns = time.monotonic_ns()
        try:
            if self._raw.inputs or isinstance(self._body, _OpenAiBody):
                async with self._embedder.embed(self._raw, scope["state"]["tenant"]) as result:
                    await self._send_answer(result, began_ns, send)
            else:  # which Ollama's clients send to see that the model is there
                await self._send_answer(self._embedder.embed_nothing(self._raw.model), began_ns, send)
        except KvbatonError as error:
            await error_response(scope["path"], error)(scope, receive, send)

    async def _send_answer(self, result: Embeddings, began_ns: int, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"application/json")]})
        for piece in self._body.answer(result, time.monotonic_ns() - began_ns):
            await send({"type": "http.response.body", "body": piece, "more_body": True})
            await asyncio.sleep(0)  # or a large answer would hold up every stream
        await send({"type": "http.response.body"})


def embedding_routes(embedder: Embedder) -> APIRouter:
    routes = APIRouter()

    def add(path: str, kind: type[_Body]) -> None:
        @routes.post(path)
        async def embed(request: Request) -> Response:
            return _Reply(embedder, *await read(request, kind, kind.raw_request))

    add("/v1/embeddings", _OpenAiBody)
    add("/api/embed", _OllamaBody)
    add("/api/embeddings", _OldOllamaBody)
    return routes


def _as_inputs(given: Any) -> list[Any]:
    def is_ids(value: Any) -> bool:
        return isinstance(value, list) and all(type(each) is int and abs(each) < 1 << 32 for each in value)

    if isinstance(given, str) or (given and is_ids(given)):
        return [given]
    if not isinstance(given, list) or not all(isinstance(each, str) or is_ids(each) for each in given):
        raise invalid("input should be a text, a list of token ids, or a list of either", "input")
    return given


def _in_pieces(vectors: Vectors) -> Iterator[range]:
    rows, size = range(len(vectors)), max(1, _PIECE_VALUES // vectors.shape[1])
    return (rows[start : start + size] for start in rows[::size])


def _with_list(fields: dict[str, Any], name: str, pieces: Iterator[list[Any]]) -> Iterator[bytes]:
    """Yields the JSON of an object whose last field is a long list."""
    yield to_json(fields | {name: []}).removesuffix(b"]}")
    for number, items in enumerate(pieces):
        yield (b"," if number else b"") + to_json(items)[1:-1]
    yield b"]}"
