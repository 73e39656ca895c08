"""Runs the same questions over many states, several at a time, and keeps the answers in order."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from grpc import StatusCode

from kvbaton_core.decisions.answers import Decisions
from kvbaton_core.errors import KvbatonError

RowResult = Decisions | KvbatonError
Decide = Callable[[Any], Decisions]

_AT_ONCE = 16
_BUSY_TRIES = 10
_ANY_STATE = "?"


def decide_each(decide: Decide, states: Iterable[Any]) -> Generator[RowResult, None, None]:
    """Yields each state's decisions, or the error if that state is at fault. Any other error is raised."""
    _retry_while_busy(decide, _ANY_STATE)  # finds a fault in the questions, and puts them in the cache
    pool, running = ThreadPoolExecutor(_AT_ONCE), deque[Future[RowResult]]()
    try:
        for state in states:
            running.append(pool.submit(_outcome, decide, state))
            if len(running) > 2 * _AT_ONCE:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _outcome(decide: Decide, state: Any) -> RowResult:
    try:
        return _retry_while_busy(decide, state)
    except KvbatonError as error:
        too_large = error.code is StatusCode.RESOURCE_EXHAUSTED and not error.retry_after_seconds
        if error.code is StatusCode.INVALID_ARGUMENT or too_large:
            return error
        raise


def _retry_while_busy(decide: Decide, state: Any) -> Decisions:
    for _ in range(_BUSY_TRIES - 1):
        try:
            return decide(state)
        except KvbatonError as error:
            if not error.retry_after_seconds:
                raise
            time.sleep(error.retry_after_seconds)
    return decide(state)
