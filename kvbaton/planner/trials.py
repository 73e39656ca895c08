"""Runs the measurements of a search on every core."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from typing import Any, Self, TypeVar

from kvbaton.planner.goodput import Scenario
from kvbaton_core.errors import SetupError

T = TypeVar("T")
_MOST_PROCESSES = 8
_MOST_SEARCHES = 4
_scenario: Scenario  # in each helper process, so that a long trace is sent only once


class Trials:
    def __init__(self, scenario: Scenario, processes: int | None = None) -> None:
        self.scenario = scenario
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        count, spawn = processes or min(cores, _MOST_PROCESSES), multiprocessing.get_context("spawn")
        self._other_children = set(multiprocessing.active_children())
        self._pool = ProcessPoolExecutor(count, spawn, _adopt, (scenario,)) if count > 1 else None
        self._threads = ThreadPoolExecutor(_MOST_SEARCHES)

    def together(self, *searches: Callable[[], object]) -> None:
        """Runs searches that do not depend on each other, so that each uses the cores that the others leave idle."""
        if not self._pool:
            for search in searches:
                search()
            return
        for running in [self._threads.submit(search) for search in searches]:
            running.result()

    def map(
        self, function: Callable[..., T], calls: Sequence[tuple[Any, ...]], on_done: Callable[[T], None]
    ) -> list[T]:
        """Returns `function(scenario, *call)` for each call, in order."""
        results = []
        try:
            for result in self._each(function, calls):
                on_done(result)
                results.append(result)
        except BrokenExecutor:
            raise SetupError("a process of the simulation was killed, perhaps for lack of memory") from None
        return results

    def _each(self, function: Callable[..., T], calls: Sequence[tuple[Any, ...]]) -> Iterable[T]:
        if not self._pool:
            return (function(self.scenario, *arguments) for arguments in calls)
        futures = [self._pool.submit(partial(_call, function), arguments) for arguments in calls]
        return (future.result() for future in futures)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool:
            for helper in set(multiprocessing.active_children()) - self._other_children:
                helper.kill()  # or Ctrl-C would wait for their runs
            self._pool.shutdown()
        self._threads.shutdown()


def _adopt(scenario: Scenario) -> None:
    global _scenario
    _scenario = scenario
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears Ctrl-C too, and ends this process
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _call(function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    return function(_scenario, *arguments)
