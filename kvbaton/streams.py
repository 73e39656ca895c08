"""An answer as a client receives it: chunk by chunk, or whole."""

import contextlib
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from grpc import StatusCode

from kvbaton.failover import ResumingCall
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
    def __init__(self, call: ResumingCall) -> None:
        self._call = call
        self._chunks: list[Chunk] = []

    def cancel(self) -> None:
        """Stops the work on the cluster. Reading on ends quietly; `result` raises unless the answer was complete."""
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
        if (message := self._call.read()) is None:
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
        if (message := await self._call.read_async()) is None:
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
