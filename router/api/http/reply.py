"""Runs a request, and writes its answer whole or as a stream."""

import asyncio
import logging
import math
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing
from dataclasses import astuple, replace
from typing import Any, Protocol

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvbaton_core.errors import KvbatonError
from kvbaton_core.results import Chunk, Usage
from router.api.http.errors import router_failure
from router.lifecycle.dispatcher import Dispatcher
from router.processing.offload import off_loop_if_large
from router.processing.request import RawRequest

logger = logging.getLogger(__name__)
_CHUNK_BYTES = 100  # a rough weight, to decide where an answer is put together
_EARLY_ERROR_SECONDS = 5


class Formatter(Protocol):
    """Formats one answer for one API."""

    stream_type: bytes

    def format_chunk(self, chunk: Chunk) -> bytes:
        """Returns the bytes to stream, if any. For the chunk that has `usage`, they include the stream's end."""

    def format_error(self, error: KvbatonError) -> bytes: ...

    def format_whole(self, chunks: list[Chunk]) -> dict[str, Any]: ...


class Reply(Response):
    """Runs a request and sends its answer. A closed socket cancels the work.

    Nothing is sent before the first token, so that any refusal has its HTTP status.
    """

    def __init__(
        self, dispatcher: Dispatcher, raw_requests: list[RawRequest], formatter: Formatter, stream: bool
    ) -> None:
        super().__init__()
        self._dispatcher = dispatcher
        self._raw_requests = raw_requests
        self._formatter = formatter
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await until_closed(self._write(scope, receive, send), receive)

    async def _write(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Only a batch's first prompt can be refused for its wait, or finished answers would be thrown away.
        tenant, (first, *others) = scope["state"]["tenant"], self._raw_requests
        streams = [self._dispatcher.stream(first, tenant)]
        streams += (self._dispatcher.stream(raw, tenant, queue_timeout=math.inf) for raw in others)
        async with aclosing(streams[0] if len(streams) == 1 else _merge_batch(streams, first)) as chunks:
            if self._stream:
                await self._write_stream(chunks, send)
                return
            answer = [chunk async for chunk in chunks]
        size_bytes = len(answer) * _CHUNK_BYTES
        body = await off_loop_if_large(size_bytes, lambda: to_json(self._formatter.format_whole(answer)))
        headers = {"x-request-id": answer[0].request_id}
        await Response(body, headers=headers, media_type="application/json")(scope, receive, send)

    async def _write_stream(self, chunks: AsyncGenerator[Chunk, None], send: Send) -> None:
        format_chunk, ending = self._formatter.format_chunk, b""
        opening = await anext(chunks)
        first = format_chunk(opening)
        # The last header keeps nginx from holding the stream back.
        headers = {
            b"content-type": self._formatter.stream_type,
            b"x-request-id": opening.request_id.encode(),
            b"cache-control": b"no-cache",
            b"x-accel-buffering": b"no",
        }
        await send({"type": "http.response.start", "status": 200, "headers": list(headers.items())})
        await send({"type": "http.response.body", "body": first, "more_body": True})
        try:
            async for chunk in chunks:
                if body := format_chunk(chunk):
                    await send({"type": "http.response.body", "body": body, "more_body": True})
        except KvbatonError as error:
            ending = self._formatter.format_error(error)
        except Exception:
            logger.exception("request %s failed as it was written out", opening.request_id)
            ending = self._formatter.format_error(router_failure())
        await send({"type": "http.response.body", "body": ending})


async def until_closed(sending: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Runs `sending` to its end, or cancels it when the client disconnects."""
    work = asyncio.create_task(sending)
    closed = asyncio.create_task(_disconnection(receive))
    try:
        await asyncio.wait([work, closed], return_when=asyncio.FIRST_COMPLETED)
    finally:
        closed.cancel()
        work.cancel()
        await asyncio.wait([work])
    if not work.cancelled():
        work.result()


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _merge_batch(streams: list[AsyncGenerator[Chunk, None]], raw: RawRequest) -> AsyncGenerator[Chunk, None]:
    """Merges several prompts' streams into one answer, with the choices numbered prompt by prompt.

    The last chunk has the usage of all, and its own prompt's timings.
    """
    reads = {asyncio.ensure_future(anext(stream)): number for number, stream in enumerate(streams)}
    usages: list[Usage] = []
    try:
        # Any prompt's refusal gets its status, but the first answers do not pile up while the last prompts queue.
        await asyncio.wait(reads, return_when=asyncio.FIRST_COMPLETED)
        done, _ = await asyncio.wait(reads, timeout=_EARLY_ERROR_SECONDS, return_when=asyncio.FIRST_EXCEPTION)
        for read in done:
            read.result()
        while reads:
            done, _ = await asyncio.wait(reads, return_when=asyncio.FIRST_COMPLETED)
            for read in sorted(done, key=reads.__getitem__):
                chunk, number = read.result(), reads.pop(read)
                if chunk.usage:
                    usages.append(chunk.usage)
                else:
                    reads[asyncio.ensure_future(anext(streams[number]))] = number
                total = None if reads else Usage(*map(sum, zip(*map(astuple, usages), strict=True)))
                yield replace(chunk, choice=number * int(raw.options.get("n", 1)) + chunk.choice, usage=total)
    finally:
        for read in reads:
            read.cancel()
        await asyncio.gather(*reads, return_exceptions=True)
        for stream in streams:
            await stream.aclose()
