"""Carries an actor's progress lines and errors to its caller, which may be on another host."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable
from typing import Any

from ray.exceptions import RayError, RayTaskError

from kvbaton_core.errors import SetupError
from kvbaton_core.tasks import within

logger = logging.getLogger(__name__)
_KEPT_LINES = 1000
_POLL_SECONDS = 0.1
SILENCE_SECONDS = 120  # it covers an actor's start, for which Ray may have to unpack the code


class Journal:
    """A base class for actors that keeps their latest progress lines."""

    def __init__(self) -> None:
        self.entries: deque[tuple[float, str]] = deque(maxlen=_KEPT_LINES)
        self._count = 0

    def note(self, line: str) -> None:
        logger.info("%s", line)
        self.entries.append((time.time(), line))
        self._count += 1

    async def lines_after(self, cursor: int | None) -> tuple[int, list[str]]:
        """Returns the next cursor and the lines noted since this one. None means from now."""
        cursor = self._count if cursor is None else cursor
        unread = self._count if cursor > self._count else self._count - cursor  # it is ahead after a restart
        return self._count, [line for _, line in list(self.entries)[-unread:]] if unread else []


class Following:
    """Calls a method of a `Journal`. Iterating yields the lines noted meanwhile, and then `result` is set.

    The call may take any time, as long as the actor keeps answering.
    """

    result: Any
    refused = False
    """Whether the method raised, as opposed to its process being lost."""

    def __init__(self, actor: Any, method: str, **arguments: Any) -> None:
        self._actor = actor
        self._method = getattr(actor, method)
        self._arguments = arguments

    async def __aiter__(self) -> AsyncIterator[str]:
        try:
            cursor, _ = await self._lines_after(None)
            call, finished = asyncio.ensure_future(self._method.remote(**self._arguments)), False
            call.add_done_callback(lambda done: done.cancelled() or done.exception())  # in case the caller has left
            while not finished:
                finished = bool((await asyncio.wait([call], timeout=_POLL_SECONDS))[0])
                cursor, lines = await self._lines_after(cursor)
                for line in lines:
                    yield line
            self.result = call.result()
        except RayTaskError as error:
            self.refused = True
            raise SetupError(explain(error)) from None
        except RayError as error:
            raise SetupError(f"the process that did the work was lost: {explain(error)}") from None

    async def _lines_after(self, cursor: int | None) -> tuple[int, list[str]]:
        reply: Awaitable[tuple[int, list[str]]] = self._actor.lines_after.remote(cursor=cursor)
        try:
            return await within(reply, SILENCE_SECONDS)
        except TimeoutError:
            raise SetupError(f"the process that does the work has not answered for {SILENCE_SECONDS:g} s") from None


def explain(error: RayError) -> str:
    """Returns the error's cause on one line. Ray's own text has a traceback in it."""
    if isinstance(error, RayTaskError):
        return str(error.cause) if isinstance(error.cause, SetupError) else repr(error.cause)
    return str(error).strip().splitlines()[-1]
