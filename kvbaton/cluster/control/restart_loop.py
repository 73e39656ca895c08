"""The loop that restarts dead workers, routers and Redis, with exponential back-off."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from kvbaton.cluster import Progress
from kvbaton_core.errors import SetupError

logger = logging.getLogger(__name__)
_TICK_SECONDS = 0.25
_MAX_DELAY_SECONDS = 60
_RESET_SECONDS = 300  # after this long with no failure, the next restart is immediate


class NoCapacityError(SetupError):
    """No host has room for a worker. Nothing was started in vain, so the loop does not back off."""


class RestartLoop:
    """Calls `reconcile` on every tick, and waits longer after each failure or death that follows another."""

    def __init__(self, reconcile: Callable[[], Awaitable[None]], note: Progress) -> None:
        self.lock = asyncio.Lock()
        self.problem = ""
        self._reconcile = reconcile
        self._note = note
        self._delay = 0.0
        self._failed_at = self._due_at = float("-inf")

    @property
    def seconds_until_due(self) -> float:
        return max(0, self._due_at - time.monotonic())

    def back_off(self) -> None:
        now = time.monotonic()
        if now >= self._due_at:  # processes that die together count as one failure
            recent = now - self._failed_at < _RESET_SECONDS
            self._delay = min(_MAX_DELAY_SECONDS, max(1, 2 * self._delay)) if recent else 0
            self._failed_at, self._due_at = now, now + self._delay

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            if time.monotonic() < self._due_at:
                continue
            try:
                async with self.lock:
                    await self._reconcile()
                self.problem = ""
            except Exception as error:
                if not isinstance(error, SetupError):
                    logger.exception("the supervisor failed to reconcile the cluster")
                if not isinstance(error, NoCapacityError):
                    self.back_off()
                if str(error) != self.problem:
                    self._note(f"Will try again: {error}")
                self.problem = str(error)
