"""Simulated time."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from typing import Any, TypeVar

T = TypeVar("T")


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[[Any], None], Any]] = []
        self._order = count()

    def call_at(self, time: float, action: Callable[[T], None], argument: T) -> None:
        heappush(self._events, (time, next(self._order), action, argument))

    def run(self) -> None:
        events = self._events
        while events:
            self.now, _, action, argument = heappop(events)
            action(argument)
