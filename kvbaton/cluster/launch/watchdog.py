"""Ends `kvbaton serve` if its private Ray dies or its stop hangs.

It works from threads and exits outright, since the main thread may be in a call to Ray that never returns.
"""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

import ray

from kvbaton.cluster.launch.run_folder import clear
from kvbaton.cluster.local_ray import dead_ray_process, last_ray_log_lines
from kvbaton_core.logs import PROGRESS_LOGGER, flush_logs

logger = logging.getLogger(PROGRESS_LOGGER)
_POLL_SECONDS = 0.5
_DYING_SECONDS = 2


class Watchdog:
    """Watches Ray as a context manager. Its exit status lets a service manager start the cluster again."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._is_stopping = False
        self._done = threading.Event()
        self._exiting = threading.Lock()
        checks = (_dead_process, _dead_node)  # apart, since the second waits for Ray
        self._threads = [threading.Thread(target=self._watch, args=[check], daemon=True) for check in checks]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, *__: object) -> None:
        with self._exiting:
            if isinstance(error, Exception) and (death := self._await_death()):  # the error only follows from it
                self._exit(f"{death}, so the cluster stops")
            self._done.set()
        for thread in self._threads:  # Ray is shut down next, which a call in progress might not survive
            thread.join(_POLL_SECONDS)

    def expect_exit_within(self, seconds: float) -> None:
        """Notes that a stop was asked for, and forces it after that long. Ray may then have been signalled too."""
        self._is_stopping = True
        timer = threading.Timer(seconds, self._exit, [f"the cluster did not stop within {seconds:g} s"])
        timer.daemon = True
        timer.start()

    def _watch(self, find_fault: Callable[[], str | None]) -> None:
        while not self._done.wait(_POLL_SECONDS):
            if fault := find_fault():
                with self._exiting:
                    if not self._done.is_set():
                        self._exit(f"{self._await_death() or fault}, so the cluster stops")

    def _await_death(self) -> str | None:
        """Returns the death that is behind a fault, if any. Calls to a process fail before it can be seen to end."""
        deadline = time.monotonic() + _DYING_SECONDS
        while not (death := _dead_process()) and time.monotonic() < deadline:
            time.sleep(0.05)
        return death

    def _exit(self, reason: str) -> None:
        for line in last_ray_log_lines(self._folder):
            logger.warning("%s", line)
        logger.error("%s", reason)
        flush_logs()
        # Before the rest of Ray is ended, upon which its client may end this process, or print errors of its own.
        sys.stderr.write(f"{'Warning' if self._is_stopping else 'error'}: {reason}\n")
        sys.stderr.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        clear(self._folder)
        os._exit(0 if self._is_stopping else 1)


def _dead_process() -> str | None:
    return (name := dead_ray_process()) and f"Ray's {name} has died"


def _dead_node() -> str | None:
    """Returns a fault if Ray's head has given up a raylet that hangs, which ends every actor for good."""
    try:
        nodes = ray.nodes()  # type: ignore[no-untyped-call]
    except ray.exceptions.RayError:
        return "Ray's gcs_server does not answer"
    return None if any(node["Alive"] for node in nodes) else "Ray's raylet does not answer"
