"""Reads files as editors and spreadsheets save them."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from kvbaton_core.errors import SetupError

MOST_EXACT_BYTES = 2**30
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def read_text(path: Path, what: str) -> str:
    """Returns the file's text. `what` says in an error which file it is, as the name of its setting does."""
    try:
        content = path.read_bytes()
        return content.decode("utf-16" if content.startswith(_UTF16_MARKS) else "utf-8-sig")
    except OSError as error:
        raise SetupError(f"cannot read {what} {path}: {error.strerror}") from None
    except UnicodeError:
        raise SetupError(f"{what} {path} is not text") from None


@contextmanager
def open_data(path: Path) -> Iterator[io.BufferedReader]:
    """Opens a file or a pipe, gzipped or not. A failure to read or decode it becomes a `SetupError`."""
    try:
        with path.expanduser().open("rb") as stored:
            file: Any = gzip.GzipFile(fileobj=stored) if stored.peek().startswith(b"\x1f\x8b") else stored
            if file.peek(4).startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
                raise SetupError(f"{path} is a workbook or an archive; save it as CSV or JSON Lines")
            yield file
    except UnicodeError:
        raise SetupError(f"{path} is not text in a known encoding; save it as UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        raise SetupError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def as_text(file: io.BufferedReader, exact: bool) -> TextIO:
    """Decodes an open file. Unless it is `exact`, it is streamed, and letters outside ASCII may be lost."""
    start, encoding = file.peek(4), "utf-8-sig"
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif start.startswith(_UTF16_MARKS):
        encoding = "utf-16"
    elif 0 in start[:2]:
        encoding = "utf-16-le" if start[0] else "utf-16-be"
    if not exact:
        return io.TextIOWrapper(file, encoding, errors="replace")
    if len(data := file.read(MOST_EXACT_BYTES + 1)) > MOST_EXACT_BYTES:
        raise SetupError(f"{file.name} is over the limit of {MOST_EXACT_BYTES >> 30} GiB; split it")
    if encoding == "utf-8-sig" and data.decode(errors="replace").encode() != data:
        encoding = "cp1252"  # what Excel calls CSV
    return io.TextIOWrapper(io.BytesIO(data), encoding)
