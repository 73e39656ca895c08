"""Runs a request, and writes its answer whole or as a stream."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from contextlib import aclosing
from dataclasses import astuple, replace
from typing import Any, Protocol

from pydantic_core import to_json
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvbaton_core.errors import KvbatonError
from kvbaton_core.results import Chunk, Usage
from kvbaton_core.tasks import discard
from router.api.http.errors import router_failure
from router.lifecycle.call import note_error
from router.lifecycle.dispatcher import Dispatcher
from router.processing.offload import off_loop_if_large
from router.processing.request import RawRequest

logger = logging.getLogger(__name__)
CHUNK_BYTES = 100  # a rough weight, to decide where an answer is put together
_EARLY_ERROR_SECONDS = 5
KEEP_ALIVE_SECONDS = 8

BeforeEnd = Callable[[list[Chunk]], Awaitable[None]]
"""Is given a whole answer before the client gets its last chunk."""


class Formatter(Protocol):
    """Formats one answer for one API."""

    stream_type: bytes
    keep_alive: bytes
    """What a stream sends while it has nothing to say."""

    def format_chunk(self, chunk: Chunk) -> bytes:
        """Returns the bytes to stream, if any. For the chunk that has `usage`, they include the stream's end."""

    def format_error(self, error: KvbatonError) -> bytes:
        """Returns a failed stream's last bytes. There may have been no chunk."""

    def format_whole(self, chunks: list[Chunk]) -> dict[str, Any]: ...


class Reply(Response):
    """Runs a request and sends its answer. A closed socket cancels the work.

    A stream starts with its first token or keep-alive, so that a refusal before those has its HTTP status.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        raw_requests: list[RawRequest],
        formatter: Formatter,
        stream: bool,
        before_end: BeforeEnd | None = None,
    ) -> None:
        super().__init__()
        self._dispatcher = dispatcher
        self._raw_requests = raw_requests
        self._formatter = formatter
        self._stream = stream
        self._before_end = before_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await until_closed(self._write(scope, receive, send), receive)

    async def _write(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = scope["state"]
        first, *others = (replace(raw, client_id=state["client_id"]) for raw in self._raw_requests)
        first = replace(first, id=first.id or state["id"])
        request_id = first.client_id or first.id
        # Only a batch's first prompt can be refused for its wait, or finished answers would be thrown away.
        streams = [self._dispatcher.stream(first, state["tenant"])]
        streams += (self._dispatcher.stream(raw, state["tenant"], queue_timeout=math.inf) for raw in others)
        merged = streams[0] if len(streams) == 1 else _merge_batch(streams, first)
        async with aclosing(_holding_end(merged, self._before_end) if self._before_end else merged) as chunks:
            if self._stream:
                await _Stream(self._formatter, request_id, send).write(chunks)
                return
            answer = [chunk async for chunk in chunks]
        size_bytes = sum(1 + len(chunk.prompt_logprobs) for chunk in answer) * CHUNK_BYTES
        body = await off_loop_if_large(size_bytes, lambda: to_json(self._formatter.format_whole(answer)))
        await Response(body, media_type="application/json")(scope, receive, send)


class _Stream:
    """A streamed response, which is never silent for long enough that a proxy or a client would cut it off."""

    def __init__(self, formatter: Formatter, request_id: str, send: Send) -> None:
        self._formatter = formatter
        self._request_id = request_id
        self._send = send
        self._started = False
        self._sent_at = time.monotonic()

    async def write(self, chunks: AsyncGenerator[Chunk, None]) -> None:
        """Sends the whole stream. An error is raised if it can still have its status, and is else the last event."""
        format_chunk, ending = self._formatter.format_chunk, b""
        keeping_alive = asyncio.create_task(self._keep_alive())
        try:
            async for chunk in chunks:
                if (body := format_chunk(chunk)) or not self._started:
                    await self._send_part(body)
        except Exception as error:
            if not self._started:
                raise
            if not isinstance(error, KvbatonError):
                logger.exception("request %s failed as it was written out", self._request_id)
            failure = error if isinstance(error, KvbatonError) else router_failure()
            note_error(failure)
            ending = self._formatter.format_error(failure)
        finally:
            discard(keeping_alive)
        await self._send({"type": "http.response.body", "body": ending})

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(self._sent_at + KEEP_ALIVE_SECONDS - time.monotonic())
            if time.monotonic() - self._sent_at >= KEEP_ALIVE_SECONDS:
                await self._send_part(self._formatter.keep_alive)

    async def _send_part(self, body: bytes) -> None:
        self._sent_at = time.monotonic()
        if not self._started:
            self._started = True
            # The last header keeps nginx from holding the stream back.
            headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
            raw_headers = [(b"content-type", self._formatter.stream_type), *Headers(headers).raw]
            await self._send({"type": "http.response.start", "status": 200, "headers": raw_headers})
        await self._send({"type": "http.response.body", "body": body, "more_body": True})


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


async def _holding_end(chunks: AsyncGenerator[Chunk, None], before_end: BeforeEnd) -> AsyncGenerator[Chunk, None]:
    answer = []
    async with aclosing(chunks):
        async for chunk in chunks:
            answer.append(chunk)
            if chunk.usage:
                await before_end(answer)
            yield chunk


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
                choice = number * int(raw.options.get("n", 1)) + chunk.choice
                yield replace(chunk, request_id=raw.client_id or raw.id, choice=choice, usage=total)
    finally:
        for read in reads:
            read.cancel()
        await asyncio.gather(*reads, return_exceptions=True)
        for stream in streams:
            await stream.aclose()
