"""The launching command's side of the logs: it settles their folder, and prints the lines that processes send it."""

import contextlib
import logging
import socketserver
import sys
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from kvbaton.cluster import Progress
from kvbaton_core.errors import SetupError
from kvbaton_core.logs import MAIN_FILE, PROGRESS_LOGGER, LogSetup
from kvbaton_core.logs.handlers import check_writable
from kvbaton_core.settings import Settings

_progress_logger = logging.getLogger(PROGRESS_LOGGER)


def log_setup(settings: Settings) -> LogSetup:
    """Returns the setup for the cluster's processes. On one machine its folder is absolute."""
    setup = LogSetup(settings.cluster, settings.log_level, settings.log_format, settings.log_dir)
    if str(setup.path).startswith("~"):
        raise SetupError(f"log_dir is {settings.log_dir}, but there is no such user")
    if not settings.ray_address:
        return replace(setup, folder=str(setup.path.absolute()), prints_all=settings.log_stdout)
    if settings.log_dir and not settings.log_dir.startswith(("/", "~/")):
        raise SetupError(f"log_dir is {settings.log_dir}, but on a deployed cluster it must start with / or ~/")
    if settings.log_stdout:
        raise SetupError("log_stdout is set, but with ray_address the command returns; follow the files in log_dir")
    return setup


def open_log_folder(settings: Settings, progress: Progress) -> LogSetup:
    """Makes the folder and announces it. Only one that the user has named must be writable for a cluster to start."""
    setup = log_setup(settings)
    try:
        check_writable(setup.path, MAIN_FILE)
    except OSError as error:
        if settings.log_dir:
            raise SetupError(f"log_dir {setup.path} cannot be used: {error.strerror}") from None
        progress(f"Warning: no logs can be kept in {setup.path}: {error.strerror}; set --log-dir")
    else:
        progress(f"Logs are kept in {describe_log_folder(settings)}")
    return setup


def describe_log_folder(settings: Settings) -> str:
    return f"{log_setup(settings).path}{' on each host' if settings.ray_address else ''}"


def logged(progress: Progress) -> Progress:
    """Returns a callback that also logs each line. The supervisor's lines need none, since it logs them itself."""

    def log_and_show(line: str) -> None:
        _progress_logger.log(logging.WARNING if line.startswith("Warning: ") else logging.INFO, "%s", line)
        progress(line)

    return log_and_show


@contextlib.contextmanager
def console(socket_path: Path) -> Iterator[None]:
    """Prints the lines that arrive on a new Unix socket meanwhile."""
    with socketserver.ThreadingUnixStreamServer(str(socket_path), _PrintLines) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


class _PrintLines(socketserver.StreamRequestHandler):
    def handle(self) -> None:
        # With a file of its own: Python cannot exit while a thread that is blocked holds the lock of `sys.stdout`.
        with contextlib.suppress(OSError), open(sys.stdout.fileno(), "wb", buffering=0, closefd=False) as output:
            for line in self.rfile:
                if line.endswith(b"\n"):  # or its sender gave up half-way
                    output.write(line)
