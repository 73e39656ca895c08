"""Logs what a process and its children print, such as vLLM's warnings or the last words of a crash.

Another process reads it. A thread would die in the crash, and could not run while C code held the GIL and printed.
"""

import json
import logging
import os
import re
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

from kvbaton_core.logs import ACCESS_LOGGER, MAIN_FILE, LogSetup, start_logging
from kvbaton_core.logs.handlers import BackgroundHandler, check_writable

_LONGEST_LINE = 8192  # a longer one is logged in pieces
_RAYS_MARKER = re.compile(r":(actor_name|task_name|job_id):")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_READER = f"import sys; sys.path.append(sys.argv[1]); from {__name__} import read_output; read_output(*sys.argv[2:])"


def keep_output(setup: LogSetup, source: str) -> None:
    """Captures the output. If it could go nowhere then, it stays where it goes now, and log records join it there."""
    try:
        check_writable(setup.path, MAIN_FILE)
    except OSError:
        if not setup.console:
            (stderr := BackgroundHandler(logging.StreamHandler())).setFormatter(setup.formatter(source))
            stderr.addFilter(lambda record: record.name != ACCESS_LOGGER)  # since nothing rotates it
            logging.getLogger().addHandler(stderr)
            return
    _capture_output(setup, source)


def _capture_output(setup: LogSetup, source: str) -> None:
    """Redirects standard output and standard error to a new process, which ends when nobody can write to it."""
    reading, writing = os.pipe()
    arguments = [str(Path(__file__).parents[2]), json.dumps(asdict(setup)), source]
    subprocess.run(
        [sys.executable, "-IS", "-c", _READER, *arguments], stdin=reading, start_new_session=True, check=True
    )
    os.dup2(writing, sys.stdout.fileno())
    os.dup2(writing, sys.stderr.fileno())
    os.close(reading)
    os.close(writing)


def read_output(setup: str, source: str) -> None:
    """Logs each line of standard input as a warning, whatever the level: a crash prints with none."""
    if os.fork():  # Ray kills an actor's children with it, before they could read to the end
        os._exit(0)
    start_logging(LogSetup(**json.loads(setup)), source)
    logger = logging.getLogger("output")
    logger.setLevel(logging.WARNING)
    with os.fdopen(sys.stdin.fileno(), encoding="utf-8", errors="backslashreplace") as output:
        while line := output.readline(_LONGEST_LINE):
            if (text := _COLOUR.sub("", line).rstrip()) and not _RAYS_MARKER.match(text):
                logger.warning("printed: %s", text)
