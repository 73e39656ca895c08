"""Runs the measurements of a search on every core."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self, TypeVar

from kvbaton.planner.goodput import Question

T = TypeVar("T")
_MOST_PROCESSES = 8
_question: Question  # in each helper process, so that a long trace is sent only once


class Trials:
    def __init__(self, question: Question, processes: int | None = None) -> None:
        self.question = question
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        count = processes or min(cores, _MOST_PROCESSES)
        self._pool = multiprocessing.get_context("spawn").Pool(count, _adopt, (question,)) if count > 1 else None

    def map(
        self, function: Callable[..., T], calls: Sequence[tuple[Any, ...]], on_done: Callable[[T], None]
    ) -> list[T]:
        """`function` takes the question first."""
        results = []
        if self._pool:
            pending = self._pool.imap(partial(_call, function), calls)
        else:
            pending = (function(self.question, *arguments) for arguments in calls)  # type: ignore[assignment]
        for result in pending:
            on_done(result)
            results.append(result)
        return results

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.terminate()
            self._pool.join()


def _adopt(question: Question) -> None:
    global _question
    _question = question
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears Ctrl-C too, and ends this process


def _call(function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    return function(_question, *arguments)
