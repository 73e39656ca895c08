"""Runs work that grows with a request's size off the event loop, and bounds the memory of unparsed inputs."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar, Self, TypeVar

from router.errors import overloaded

T = TypeVar("T")

_SMALL_BYTES = 16 << 10
_MEDIUM_BYTES = 64 << 10
_LARGE_BYTES = 1 << 20
_BACKLOG_BYTES = 256 << 20
# An input queues only with others of its size, so long ones can take neither every thread nor every core.
_MEDIUM_LANE = ThreadPoolExecutor(min(max(1, (os.cpu_count() or 1) // 2), 8), thread_name_prefix="medium-inputs")
_LARGE_LANE = ThreadPoolExecutor(1, thread_name_prefix="large-inputs")
_BACKGROUND_LANE = ThreadPoolExecutor(1, thread_name_prefix="background-inputs")


async def off_loop(size_bytes: int, work: Callable[[], T], background: bool = False) -> T:
    """Runs the work on a thread. That of a `background` request waits only with its like."""
    lane = _LARGE_LANE if size_bytes > _LARGE_BYTES else _MEDIUM_LANE if size_bytes > _MEDIUM_BYTES else None
    return await asyncio.get_running_loop().run_in_executor(_BACKGROUND_LANE if background else lane, work)


async def off_loop_if_large(size_bytes: int, work: Callable[[], T]) -> T:
    """Like `off_loop`, but a small input's work is done inline, as it costs less than the change of threads."""
    return work() if size_bytes <= _SMALL_BYTES else await off_loop(size_bytes, work)


class Intake:
    """Counts a large input against the backlog until it has been parsed. A small one is never turned away."""

    _backlog_bytes: ClassVar[int] = 0

    def __init__(self) -> None:
        self._counted = 0

    def grow_to(self, size_bytes: int) -> None:
        if size_bytes <= max(_LARGE_BYTES, self._counted):
            return
        if Intake._backlog_bytes + size_bytes - self._counted > _BACKLOG_BYTES:
            raise overloaded(f"the router is at its limit of {_BACKLOG_BYTES >> 20} MiB of large requests to parse")
        Intake._backlog_bytes += size_bytes - self._counted
        self._counted = size_bytes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        Intake._backlog_bytes -= self._counted
