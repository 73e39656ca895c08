"""Work that grows with a request's size, kept off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_SMALL_BYTES = 16 << 10
_LARGE_BYTES = 1 << 20
# Huge inputs queue among themselves, so they can take neither every thread nor memory without bound.
_LARGE_LANE = ThreadPoolExecutor(1, thread_name_prefix="large-inputs")


async def off_loop(size_bytes: int, work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(_LARGE_LANE if size_bytes > _LARGE_BYTES else None, work)


async def off_loop_if_large(size_bytes: int, work: Callable[[], T]) -> T:
    """For work that on a small input costs less than the change of threads."""
    return work() if size_bytes <= _SMALL_BYTES else await off_loop(size_bytes, work)
