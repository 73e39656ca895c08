"""A long command's line of progress, and the signals that stop it."""

import asyncio
import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import typer
from rich.console import Console
from rich.text import Text

from kvbaton.cli.terminal import note, stamped

T = TypeVar("T")
_QUIET_SECONDS = 5  # the least between two lines of progress in a log


@contextmanager
def progress(when_stopped: str = "Stopped.") -> Iterator[Callable[[str], None]]:
    """Yields a function that shows progress: in place on a terminal, now and then in a log. Ctrl-C exits quietly."""
    console, started_at, shown_at = Console(stderr=True), time.monotonic(), -math.inf

    def show(text: str) -> None:
        nonlocal shown_at
        line = stamped(text, started_at)
        if console.is_terminal:
            status.update(Text(line, overflow="ellipsis", no_wrap=True))
        elif time.monotonic() - shown_at >= _QUIET_SECONDS:
            shown_at = time.monotonic()
            print(line, file=sys.stderr, flush=True)

    on_sigterm = signal.signal(signal.SIGTERM, signal.default_int_handler) if _is_main_thread() else None
    try:
        with console.status("", refresh_per_second=2) as status:
            yield show
    except KeyboardInterrupt:
        note(when_stopped)
        raise typer.Exit(130) from None
    finally:
        if on_sigterm is not None:
            signal.signal(signal.SIGTERM, on_sigterm)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def run_until_stopped(work: Coroutine[Any, Any, T]) -> T:
    """Runs `work`. SIGTERM and a closed terminal cancel it as Ctrl-C does, so that it can clean up."""

    async def guarded() -> T:
        task = asyncio.ensure_future(work)
        for number in (signal.SIGTERM, signal.SIGHUP):
            if _is_main_thread() and signal.getsignal(number) != signal.SIG_IGN:  # as it is under nohup
                asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        return await task

    try:
        return asyncio.run(guarded())
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
