"""Reads a table as spreadsheets, scripts and Windows save it: delimited text or JSON, gzipped or not."""

import codecs
import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from kvbaton_core.errors import SetupError

_SEPARATORS = ",;\t| "
_HEADER_LINES = 50  # how far down it is looked for
_MOST_BYTES = 2**31
_CELL_CHARACTERS = 2**24


@dataclass(frozen=True, slots=True)
class TableRow:
    line: int
    cells: dict[str, object]
    """By the column's plain name."""


class RowError(Exception):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


@lru_cache(maxsize=1024)
def plain_name(column: str) -> str:
    """Returns a column's name without case, spaces or punctuation."""
    return re.sub("[^a-z0-9]", "", column.lower().replace("\N{MICRO SIGN}", "u"))


def read_rows(path: Path, is_header: Callable[[Sequence[str]], bool]) -> Iterator[TableRow]:
    """Yields the file's rows, or none if it is delimited text with no header. Raises `RowError` for a bad line."""
    text = _read_text(path)
    if re.match(r"\s*\[\s*\{", text):
        return _json_array(text)
    lines = text.split("\n")
    if any(re.match(r"\s*\{\s*\"", line) for line in lines[:_HEADER_LINES]):
        return _json_lines(lines)
    return _delimited(lines, is_header)


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES)
        if data.startswith(b"\x1f\x8b"):
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(_MOST_BYTES)
    except (OSError, EOFError, zlib.error) as error:
        raise SetupError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if len(data) >= _MOST_BYTES:
        raise SetupError(f"{path} is over the limit of {_MOST_BYTES >> 30} GiB; cut out the hours that matter")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1")):
        raise SetupError(f"{path} is a workbook, an archive or a Parquet file; save it as CSV or JSON Lines")
    # Only names and digits matter, and those are the same in every 8-bit encoding.
    text = data.decode(_encoding(data), errors="replace")
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a\x00")


def _encoding(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if 0 in data[:2]:
        return "utf-16-le" if data[0] else "utf-16-be"
    return "utf-8"


def _json_lines(lines: list[str]) -> Iterator[TableRow]:
    for number, line in enumerate(lines, 1):
        if (line := line.strip()) and not line.startswith(("#", "//", "```")):
            try:
                yield _json_row(number, json.loads(line))
            except (ValueError, RecursionError) as error:
                raise RowError(number, f"it is not valid JSON: {getattr(error, 'msg', error)}") from None


def _json_array(text: str) -> Iterator[TableRow]:
    decoder, between = json.JSONDecoder(), re.compile(r"[\s,]*")
    position, counted_to, line = text.index("[") + 1, 0, 1
    while (gap := between.match(text, position)) and not text.startswith("]", gap.end()):
        line, counted_to = line + text.count("\n", counted_to, gap.end()), gap.end()
        try:
            value, position = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError) as error:
            raise RowError(line, f"it is not valid JSON: {getattr(error, 'msg', error)}") from None
        yield _json_row(line, value)


def _json_row(line: int, value: object) -> TableRow:
    if not isinstance(value, dict):
        raise RowError(line, "it should be a JSON object")
    return TableRow(line, {plain_name(key): cell for key, cell in value.items()})


def _delimited(lines: list[str], is_header: Callable[[Sequence[str]], bool]) -> Iterator[TableRow]:
    csv.field_size_limit(_CELL_CHARACTERS)
    for start, line in enumerate(lines[:_HEADER_LINES]):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line[:_CELL_CHARACTERS]], delimiter=separator, skipinitialspace=True), [])
            if is_header(names := [plain_name(cell) for cell in cells]):
                return _rows(lines, start + 1, separator, names)
    return iter(())


def _rows(lines: list[str], start: int, separator: str, names: list[str]) -> Iterator[TableRow]:
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise RowError(start, f"two columns are named {repeated[0]}")
    reader = csv.reader((line + "\n" for line in lines[start:]), delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            cells, line = [cell.strip() for cell in row], start + reader.line_num
            if not any(cells) or _is_remark(cells):
                continue
            if any(cells[len(names) :]):
                cause = f"it has {len(cells)} values for {len(names)} columns"
                raise RowError(line, f"{cause}; a value that contains {separator!r} needs quotes")
            # Files that were joined repeat their header.
            if any(plain_name(cell) != name for cell, name in zip(cells, names, strict=False)):
                yield TableRow(line, dict(zip(names, cells, strict=False)))
    except csv.Error as error:
        raise RowError(start + reader.line_num, str(error)) from None


def _is_remark(cells: list[str]) -> bool:
    """Returns whether a row is a comment. A spreadsheet's #REF! starts like one, but has the rest of its row too."""
    return cells[0].startswith("# ") or (cells[0].startswith(("#", "```")) and not any(cells[1:]))
