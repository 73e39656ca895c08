"""Formats a record as plain text or JSON. In neither can a string begin a line, or pass for another field.

A record may carry flat values as `extra={"fields": {...}}`.
"""

import json
import logging
import re
from datetime import UTC, datetime
from typing import Any

_PLAIN_VALUE = re.compile(r"[\w./:@+-]+", re.ASCII)


class _Formatter(logging.Formatter):
    def __init__(self, cluster: str, source: str) -> None:
        super().__init__()
        self._cluster = cluster
        self._source = source

    def _time(self, record: logging.LogRecord) -> str:
        return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")

    def _traceback(self, record: logging.LogRecord) -> str:
        return self.formatException(record.exc_info) if record.exc_info else ""


class TextFormatter(_Formatter):
    """`TIME LEVEL CLUSTER/SOURCE message name=value ...`, and then any traceback, with a bar before each line."""

    def format(self, record: logging.LogRecord) -> str:
        source = f"{self._cluster}/{self._source}" if self._cluster else self._source
        fields = (f"{name}={_quoted(value)}" for name, value in _fields(record).items())
        line = " ".join([self._time(record), record.levelname, source, record.getMessage(), *fields])
        return "\n  | ".join(map(_printable, [line, *self._traceback(record).splitlines()]))


class JsonFormatter(_Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": self._time(record),
            "level": record.levelname.lower(),
            "cluster": self._cluster,
            "source": self._source,
            "logger": record.name,
            "message": record.getMessage(),
        }
        line |= {name: value for name, value in _fields(record).items() if name not in line}
        if traceback := self._traceback(record):
            line["traceback"] = traceback
        return json.dumps(line, default=str)


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    return getattr(record, "fields", {})


def _quoted(value: object) -> str:
    return value if isinstance(value, str) and _PLAIN_VALUE.fullmatch(value) else json.dumps(value, default=str)


def _printable(text: str) -> str:
    """Returns the text with escapes for line breaks, a terminal's commands and all else that does not print."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
