"""Reads a file of texts, as spreadsheets and scripts save it. Unlike in a trace, every row and letter counts."""

import codecs
import csv
import io
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvbaton_core.errors import SetupError, did_you_mean

_MOST_BYTES = 1 << 30
_SEPARATORS = "\t,;"


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    cells: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Rows:
    path: Path
    rows: list[Row]
    columns: list[str]
    is_json: bool

    def column(self, wanted: str, flag: str) -> str:
        """Returns the column's name as the file spells it."""
        found = [name for name in self.columns if name.strip().casefold() == wanted.strip().casefold()]
        if not found:
            hint = did_you_mean(wanted, self.columns)
            raise SetupError(f"{self.path} has no column {wanted}, so name one with {flag}; {hint}")
        return wanted if wanted in found else found[0]


def read_rows(path: Path, text_column: str) -> Rows:
    text = read_text(path)
    is_json = bool(re.match(r"\s*(\[\s*)?\{", text))
    try:
        rows = _json_rows(text) if is_json else _delimited_rows(text, text_column)
    except ValueError as error:
        raise SetupError(f"{path}, {error}") from None
    if not (columns := list({name: None for row in rows for name in row.cells})):
        raise SetupError(f"{path} has no rows; it should be JSON Lines, or CSV with a header")
    return Rows(path, rows, columns, is_json)


def read_text(path: Path) -> str:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > _MOST_BYTES:
        raise SetupError(f"{path} is over the limit of {_MOST_BYTES >> 30} GiB; split it")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1", b"\x1f\x8b")):
        raise SetupError(f"{path} is a workbook, an archive or a Parquet file; save it as CSV or JSON Lines")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ("utf-16",) if wide else ("utf-8-sig", "cp1252"):  # the last is what Excel calls CSV
        try:
            return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
        except UnicodeDecodeError:
            continue
    raise SetupError(f"{path} is not text in a known encoding; save it as UTF-8")


def _json_rows(text: str) -> list[Row]:
    """Parses JSON objects that follow one another, in an array or not."""
    decoder, between, rows = json.JSONDecoder(), re.compile(r"[\s,\[\]\ufeff]*"), []
    end, counted_to, line = 0, 0, 1
    while (gap := between.match(text, end)) and (start := gap.end()) < len(text):
        line, counted_to = line + text.count("\n", counted_to, start), start
        try:
            cells, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"line {line}: it is not valid JSON: {getattr(error, 'msg', error)}") from None
        if not isinstance(cells, dict):
            raise ValueError(f"line {line}: it should be a JSON object")
        rows.append(Row(line, cells))
    return rows


def _delimited_rows(text: str, text_column: str) -> list[Row]:
    csv.field_size_limit(_MOST_BYTES)
    separator = _separator(text.lstrip().partition("\n")[0], text_column)
    try:
        records = _split(text, separator, csv.QUOTE_MINIMAL)
    except ValueError:
        if separator != "\t":
            raise
        records = _split(text, separator, csv.QUOTE_NONE)  # programs write these with no quoting at all
    if not records:
        return []
    (header_line, names), *body = records
    names = [name.strip() for name in names]
    while not names[-1]:
        names.pop()
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"line {header_line}: two columns are named {repeated[0]!r}")
    for line, cells in body:
        if any(cell.strip() for cell in cells[len(names) :]):
            cause = f"it has {len(cells)} values for {len(names)} columns"
            raise ValueError(f"line {line}: {cause}; a value that contains {separator!r} needs quotes")
    return [Row(line, dict(zip(names, cells + [""] * len(names), strict=False))) for line, cells in body]


def _separator(header: str, text_column: str) -> str:
    """Returns the separator that sets the text's column apart, since another may be part of a name."""

    def merit(separator: str) -> tuple[bool, int]:
        names = [name.strip().casefold() for name in next(csv.reader([header], delimiter=separator), [])]
        return text_column.strip().casefold() in names, len(names)

    return max(_SEPARATORS, key=merit)


def _split(text: str, separator: str, quoting: Any) -> list[tuple[int, list[str]]]:
    """Returns the rows that are not blank, each with the line on which it starts."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
    records, line = [], 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                records.append((line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line}: its quotes do not match ({error})") from None
    return records
