"""Sends a process's log records to the log folder, and to the output of `kvbaton serve`.

This package imports only the standard library, since a small process beside each actor runs it.
"""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kvbaton_core.logs.formats import JsonFormatter, TextFormatter
from kvbaton_core.logs.handlers import BackgroundHandler, LineSocketHandler, SharedFileHandler

ACCESS_LOGGER = "kvbaton.access"
PROGRESS_LOGGER = "kvbaton.progress"
MAIN_FILE, ACCESS_FILE = "kvbaton.log", "access.log"
_OWN_LOGGERS = ("kvbaton", "kvbaton_core", "router", "prefill_worker", "decode_worker")
_PRINTED_AS_PROGRESS = (PROGRESS_LOGGER, "kvbaton.cluster.journal")
_FILE_BYTES = 20_000_000
_MAIN_BACKUPS, _ACCESS_BACKUPS = 4, 19
_ACCESS_PAUSE_SECONDS = 0.05  # so that a busy router writes many lines at a time


@dataclass(frozen=True, slots=True)
class LogSetup:
    cluster: str
    level: str = "info"
    format: str = "text"
    folder: str | None = None
    """None is the user's state folder. That, and a `~`, are looked up on each host."""
    console: str | None = None
    """The Unix socket on which `kvbaton serve` takes lines to print."""
    prints_all: bool = False
    """Whether it prints every line in `format`, and not only warnings and errors as text."""

    @property
    def path(self) -> Path:
        if self.folder:
            return Path(os.path.expanduser(self.folder))  # noqa: PTH111 - Path's own raises for an unknown user
        state = Path(os.environ.get("XDG_STATE_HOME", ""))
        return (state if state.is_absolute() else Path.home() / ".local" / "state") / "kvbaton" / "logs"

    def formatter(self, source: str) -> logging.Formatter:
        return (JsonFormatter if self.format == "json" else TextFormatter)(self.cluster, source)


_current: LogSetup | None = None


def current_setup() -> LogSetup | None:
    """Returns the setup that this process logs by, for the processes that it starts."""
    return _current


def start_logging(setup: LogSetup, source: str) -> None:
    """Logs kvbaton's records from the setup's level up, and libraries' errors. `source` names this process."""
    global _current
    _current = setup
    formatter = setup.formatter(source)
    main = SharedFileHandler(setup.path / MAIN_FILE, _FILE_BYTES, _MAIN_BACKUPS)
    access = SharedFileHandler(setup.path / ACCESS_FILE, _FILE_BYTES, _ACCESS_BACKUPS)
    _add(BackgroundHandler(main), formatter, lambda record: record.name != ACCESS_LOGGER)
    _add(BackgroundHandler(access, _ACCESS_PAUSE_SECONDS), formatter, lambda record: record.name == ACCESS_LOGGER)
    if setup.console:
        least = logging.DEBUG if setup.prints_all else logging.WARNING
        _add(
            BackgroundHandler(LineSocketHandler(setup.console)),
            formatter if setup.prints_all else TextFormatter("", source),
            lambda record: record.levelno >= least and record.name not in _PRINTED_AS_PROGRESS,
        )
    logging.getLogger().setLevel(logging.ERROR)
    for name in _OWN_LOGGERS:
        logging.getLogger(name).setLevel(setup.level.upper())


def flush_logs() -> None:
    """Waits until the lines logged so far are written, or for a short time if they cannot be."""
    for handler in logging.getLogger().handlers:
        handler.flush()


def _add(handler: logging.Handler, formatter: logging.Formatter, takes: Callable[[logging.LogRecord], bool]) -> None:
    handler.setFormatter(formatter)
    handler.addFilter(takes)
    logging.getLogger().addHandler(handler)
