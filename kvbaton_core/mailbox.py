"""A bounded queue whose producer never waits."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Generic, TypeVar

T = TypeVar("T")


class MailboxFullError(Exception):
    """The consumer fell too far behind."""


class Mailbox(Generic[T]):
    """Hands one consumer all queued items at once. If that lags past the limit, the mailbox closes with an error."""

    def __init__(self, limit: int) -> None:
        self.closed = False
        self._limit = limit
        self._items: list[T] = []
        self._error: Exception | None = None
        self._changed = asyncio.Event()

    def put(self, items: Iterable[T]) -> None:
        if self.closed:
            return
        self._items.extend(items)
        self._changed.set()
        if len(self._items) > self._limit:
            self._items.clear()
            self.close(MailboxFullError(f"more than {self._limit} messages were left unread"))

    def close(self, error: Exception | None = None) -> None:
        """Ends the stream. The consumer gets what was put before, and then the error if there is one."""
        if not self.closed:
            self.closed, self._error = True, error
            self._changed.set()

    async def __aiter__(self) -> AsyncIterator[list[T]]:
        while self._items or not self.closed:
            if self._items:
                batch, self._items = self._items, []
                yield batch
            else:
                self._changed.clear()
                await self._changed.wait()
        if self._error:
            raise self._error
