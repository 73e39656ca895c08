"""Log handlers that never make their caller wait, and that the processes of a host can share a file through."""

import contextlib
import fcntl
import logging
import os
import queue
import sys
import threading
import time
from logging.handlers import QueueHandler, RotatingFileHandler, SocketHandler
from pathlib import Path
from typing import BinaryIO

_MOST_WAITING_LINES = 20_000
_MOST_LINES_AT_ONCE = 2_000
_FLUSH_SECONDS = 1


class BackgroundHandler(QueueHandler):
    """Formats records, and has a thread pass them to `target`. If that is slow or fails, lines are lost and counted.

    The thread passes all that wait as one record, since beside a busy event loop it waits for the GIL after each write.
    """

    def __init__(self, target: logging.Handler, pause_seconds: float = 0) -> None:
        self._lines: queue.Queue[str] = queue.Queue(_MOST_WAITING_LINES)
        super().__init__(self._lines)
        self._target = target
        self._pause_seconds = pause_seconds
        self._overflowed = 0
        threading.Thread(target=self._write_for_ever, name="logs", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._lines.put_nowait(self.format(record))
        except queue.Full:
            self._overflowed += 1
        except Exception:
            self.handleError(record)

    def flush(self) -> None:
        with self._lines.all_tasks_done:
            self._lines.all_tasks_done.wait_for(lambda: not self._lines.unfinished_tasks, _FLUSH_SECONDS)

    def _write_for_ever(self) -> None:
        failed, reported, cause = 0, 0, ""
        while True:
            lines = [self._lines.get()]
            lines += [self._lines.get() for _ in range(min(self._lines.qsize(), _MOST_LINES_AT_ONCE))]
            lost = failed + self._overflowed
            notice = [self._notice(lost - reported, cause or "writing was too slow")] if lost > reported else []
            try:
                self._target.emit(logging.makeLogRecord({"msg": "\n".join(notice + lines)}))
                reported, cause = lost, ""
            except OSError as error:
                if not cause:  # once, for whoever sees the other logs
                    _warn(f"log lines are being lost: {error}")
                failed, cause = failed + len(lines), str(error)
            for _ in lines:
                self._lines.task_done()
            if len(lines) < _MOST_LINES_AT_ONCE:
                time.sleep(self._pause_seconds)

    def _notice(self, count: int, cause: str) -> str:
        text = f"{count} log lines were lost: {cause}"
        return self.format(logging.LogRecord(__name__, logging.WARNING, "", 0, text, (), None))


class SharedFileHandler(RotatingFileHandler):
    """Appends to a private file that several processes write and rotate. It raises if it cannot.

    It opens the file anew each time, so it follows another's rotation, and a folder that was removed is made again.
    """

    def __init__(self, path: Path, most_bytes: int, backups: int) -> None:
        super().__init__(path, maxBytes=most_bytes, backupCount=backups, delay=True)
        self._path = path

    def emit(self, record: logging.LogRecord) -> None:
        data = _encoded(record)
        self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with _open_private(self._path.with_name(f".{self._path.name}.lock")) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with contextlib.suppress(FileNotFoundError):
                if self._path.stat().st_size + len(data) > self.maxBytes:
                    self.doRollover()
            with _open_private(self._path) as file:
                if (written := file.write(data)) < len(data):  # the next line must not continue half of this one
                    file.truncate(file.tell() - written)
                    raise OSError(f"there is no room for {self._path}")


class LineSocketHandler(SocketHandler):
    """Sends plain lines to a Unix socket."""

    def __init__(self, path: str) -> None:
        super().__init__(path, None)

    def makePickle(self, record: logging.LogRecord) -> bytes:
        return _encoded(record)


def check_writable(folder: Path, name: str) -> None:
    """Makes the folder and the file in it, and raises `OSError` unless this user may append to that."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    _open_private(folder / name).close()


def _open_private(path: Path) -> BinaryIO:
    return open(path, "ab", buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600))


def _encoded(record: logging.LogRecord) -> bytes:
    return f"{record.getMessage()}\n".encode(errors="backslashreplace")


def _warn(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        print(text, file=sys.stderr, flush=True)
