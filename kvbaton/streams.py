"""An answer as a client receives it: chunk by chunk, or whole."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from grpc import StatusCode
from grpc.aio import EOF

from kvbaton.connection import translating_errors
from kvbaton_core.errors import KvbatonError
from kvbaton_core.results import Choice, Chunk, Timings, TokenLogprobs, Usage, join_choices, unpack_chunk


@dataclass(frozen=True, slots=True)
class Answer:
    request_id: str
    choices: list[Choice]
    usage: Usage
    timings: Timings
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    """An entry for each prompt token but the first, if they were asked for."""

    @property
    def text(self) -> str:
        """The first choice's text."""
        return self.choices[0].text

    @property
    def message(self) -> dict[str, Any]:
        """The first choice, ready to be added to the conversation."""
        first = self.choices[0]
        return {
            "role": "assistant",
            "content": first.text,
            "reasoning": first.reasoning,
            "tool_calls": first.tool_calls,
        }


class _BaseStream:
    def __init__(self, call: Any, address: str) -> None:
        self._call = call
        self._address = address
        self._chunks: list[Chunk] = []
        self._cancelled = False

    def cancel(self) -> None:
        """Stops the work on the cluster. Reading on ends quietly; `result` raises unless the answer was complete."""
        self._cancelled = True
        self._call.cancel()

    def _keep(self, message: Any) -> Chunk:
        self._chunks.append(unpack_chunk(message))
        return self._chunks[-1]

    def _answer(self) -> Answer:
        last = self._chunks[-1] if self._chunks else None
        if last is None or last.usage is None or last.timings is None:
            raise KvbatonError(StatusCode.CANCELLED, "the stream was cancelled before the answer was complete")
        prompt_logprobs = [entry for chunk in self._chunks for entry in chunk.prompt_logprobs]
        return Answer(last.request_id, join_choices(self._chunks), last.usage, last.timings, prompt_logprobs)


class Stream(_BaseStream):
    """An iterator over an answer's chunks. Leaving its `with` block, or dropping it, cancels the request."""

    def __iter__(self) -> Iterator[Chunk]:
        return self

    def __next__(self) -> Chunk:
        try:
            with translating_errors(self._address):
                message = None if self._cancelled else next(self._call, None)
        except KvbatonError:
            if not self._cancelled:  # by another thread, during the wait
                raise
            message = None
        if message is None:
            raise StopIteration
        return self._keep(message)

    def result(self) -> Answer:
        """Reads to the end, and returns everything, chunks already read included."""
        for _ in self:
            pass
        return self._answer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


class AsyncStream(_BaseStream):
    """`Stream` for asyncio."""

    def __aiter__(self) -> AsyncIterator[Chunk]:
        return self

    async def __anext__(self) -> Chunk:
        try:
            with translating_errors(self._address):
                message = EOF if self._cancelled else await self._call.read()
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            if not self._cancelled:  # gRPC reports a cancelled call this way too, though this task goes on
                raise KvbatonError(StatusCode.CANCELLED, "a read was cancelled, or the client closed") from None
            message = EOF
        if message is EOF:
            raise StopAsyncIteration
        return self._keep(message)

    async def result(self) -> Answer:
        async for _ in self:
            pass
        return self._answer()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        # gRPC's own tasks keep an asyncio call alive, so nothing else would end a stream that was dropped.
        with contextlib.suppress(RuntimeError):  # the event loop has closed
            self._call.cancel()
