"""Background tasks with an owner."""

import asyncio
import logging
from collections.abc import Awaitable, Collection, Coroutine
from typing import Any, TypeVar

logger = logging.getLogger(__name__)
T = TypeVar("T")


async def within(work: Awaitable[T], seconds: float) -> T:
    """Awaits work with a timeout. Python 3.11's `asyncio.wait_for` may drop a cancellation that comes as it ends."""
    async with asyncio.timeout(seconds):
        return await work


async def uninterrupted(work: Awaitable[T]) -> T:
    """Awaits work that cannot be stopped. A cancellation takes effect only once the work has ended."""
    task, cancelled = asyncio.ensure_future(work), False
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            cancelled = True
    if cancelled:
        discard(task)
        raise asyncio.CancelledError
    return task.result()


async def stop_all(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Discards the tasks, and returns only when they have all ended."""
    for task in tasks:
        discard(task)
    if not all(task.done() for task in tasks):
        await uninterrupted(asyncio.wait(tasks))


def discard(task: asyncio.Future[Any]) -> None:
    """Stops a task whose result, or failure, is of no more interest."""
    task.cancel()
    task.add_done_callback(lambda done: done.cancelled() or done.exception())


class Tasks:
    """Keeps tasks alive, logs their failures and cancels them together. One that fails leaves the others running."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def stop(self) -> None:
        self.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception():
            logger.error("a background task failed", exc_info=task.exception())
