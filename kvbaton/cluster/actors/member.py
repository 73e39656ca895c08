"""The base class of the supervised actors: workers, routers and Redis."""

import asyncio
import contextlib
import os
from typing import Any

import psutil

from kvbaton_core.logs import flush_logs
from router.interpreter import calm_collector


class MemberActor:
    """Another release's supervisor calls `describe` and `retire`, so they deal in plain values, and never change."""

    def __init__(self, identity: dict[str, Any]) -> None:
        calm_collector()  # or a tenth of the start would go on looking for garbage among imports
        self.facts: dict[str, Any] = identity | {"state": "starting", "pid": os.getpid()}

    async def describe(self) -> dict[str, Any]:
        if self.facts["state"] == "starting":
            return self.facts | {"effort": _resource_usage()}
        if failure := self.failure():
            await asyncio.to_thread(flush_logs)
        return self.facts | {"failure": failure}

    async def retire(self, seconds: float) -> None:
        self.facts["state"] = "draining"
        await self.drain_and_stop(seconds)
        await asyncio.to_thread(flush_logs)  # since it is killed next

    def failure(self) -> str | None:
        """Returns why this actor must be replaced although its process is alive, or None."""
        return None

    # Not `wind_down`, or release b958e3f's classes would unpickle as subclasses of ours, and seem to have our methods.
    async def drain_and_stop(self, seconds: float) -> None:
        """Drains and stops. Work that can move elsewhere gets about `seconds` to finish."""


def _resource_usage() -> tuple[float, int, int]:
    """Returns CPU seconds, resident bytes and bytes read, children included. Loading changes at least one."""
    seconds, resident, read = 0.0, 0, 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.Error, AttributeError, ValueError):  # not every system counts reads
            seconds += sum(process.cpu_times()[:4])
            resident += process.memory_info().rss
            read += process.io_counters().read_chars
    return seconds, resident, read
