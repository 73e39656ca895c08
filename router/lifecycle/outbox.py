"""An answer's chunks on their way to the client, which may read slowly or not at all."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator

from grpc import StatusCode

from kvbaton_core.errors import KvbatonError
from kvbaton_core.results import Chunk
from kvbaton_core.tasks import within

_MOST_UNREAD = 32_768  # tokens, and the alternatives in their logprobs
_BURST, _BURST_SECONDS = 8, 2  # many steps can reach a busy router at once, through no fault of the client
_STALL_SECONDS = 60


class Outbox:
    """A queue that never blocks its producer, so a slow client holds up no worker. One too far behind is cut off."""

    def __init__(self) -> None:
        self.closed = False
        self.has_output = False
        self.uncharged_tokens = 0
        """Those put since the dispatcher last charged them to a limit."""
        self._chunks: deque[Chunk] = deque()
        self._unread = 0
        self._kept_up_at = 0.0
        self._error: KvbatonError | None = None
        self._changed = asyncio.Event()
        self._emptied = asyncio.Event()

    def put(self, chunk: Chunk) -> None:
        if self.closed:
            return
        self._chunks.append(chunk)
        self.has_output = True
        self._unread += _weight(chunk)
        self.uncharged_tokens += len(chunk.token_ids)
        self._changed.set()
        if self._unread <= _MOST_UNREAD:
            self._kept_up_at = time.monotonic()
        elif self._unread > _BURST * _MOST_UNREAD or time.monotonic() - self._kept_up_at > _BURST_SECONDS:
            self._cut_off(f"it fell more than {_MOST_UNREAD} tokens and logprobs behind")

    def close(self, error: KvbatonError | None = None) -> None:
        """Ends the stream. The client gets what was put before, and then the error if there is one."""
        if not self.closed:
            self.closed, self._error = True, error
            self._changed.set()

    async def wait_until_read(self) -> None:
        """Waits for the client to read the rest of a closed stream, and cuts off one that has stopped reading."""
        while before := self._unread:
            with contextlib.suppress(TimeoutError):
                await within(self._emptied.wait(), _STALL_SECONDS)
            if self._unread == before:
                self._cut_off(f"it read nothing for {_STALL_SECONDS:g} s")

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        while self._chunks or not self.closed:
            if self._chunks:
                chunk = self._chunks.popleft()
                self._unread -= _weight(chunk)
                if self.closed and not self._chunks:
                    self._emptied.set()
                yield chunk
                if chunk.prompt_logprobs:
                    # Thousands may be ready. The tokens behind them are late through no fault of the client, and a
                    # write that need not wait would let nothing else run.
                    self._kept_up_at = time.monotonic()
                    await asyncio.sleep(0)
            else:
                self._changed.clear()
                await self._changed.wait()
        if self._error:
            try:
                raise self._error
            finally:
                self._error = None  # or it and its traceback would keep the request in memory

    def _cut_off(self, reason: str) -> None:
        self._chunks.clear()
        self._unread, self.closed = 0, True
        self._error = KvbatonError(StatusCode.RESOURCE_EXHAUSTED, f"the client reads too slowly: {reason}")


def _weight(chunk: Chunk) -> int:
    return 1 + sum(len(entry.top) for entry in chunk.logprobs) if chunk.logprobs else 1
