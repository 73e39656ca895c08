"""Simulated time."""

from collections.abc import Callable
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(slots=True)
class _Timer:
    callback: Callable[[], object]

    def cancel(self) -> None:
        self.callback = lambda: None


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[[Any], object], Any]] = []
        self._order = count()

    def time(self) -> float:
        return self.now

    def call_later(self, delay: float, callback: Callable[[], object]) -> _Timer:
        self.call_at(self.now + delay, lambda due: due.callback(), timer := _Timer(callback))
        return timer

    def call_at(self, time: float, action: Callable[[T], object], argument: T) -> None:
        heappush(self._events, (time, next(self._order), action, argument))

    def run(self) -> None:
        events = self._events
        while events:
            self.now, _, action, argument = heappop(events)
            action(argument)
