"""Reads a table a batch at a time, as people and programs save it: delimited text, JSON or Parquet, gzipped or not."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import polars as pl

from kvbaton_core.errors import SetupError
from kvbaton_core.text_files import MOST_EXACT_BYTES, as_text, open_data

_HEADER_LINES = 50  # how far down it is looked for
_PIECE_CHARACTERS = 2**23
_CELL_CHARACTERS = 2**24
_MOST_LINE_CHARACTERS = 2**31  # a JSON array may be all on one line
_MOST_LINES = 100_000_000

FindHeader = Callable[[list[str]], tuple[int, str] | None]
"""Takes a file's first lines, and returns how many of them come before the header, and the separator."""


class RowError(Exception):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


class _QuoteError(RowError):
    pass


@dataclass(frozen=True, slots=True)
class Batch:
    lines: pl.Series
    """The line on which each row starts, or in Parquet its number."""
    names: list[str]
    rows: pl.DataFrame | list[dict[str, Any]]
    """Rows of JSON stay objects, since one key may hold values of any type, and hash ids of any size."""

    def records(self) -> Iterator[dict[str, Any]]:
        return iter(self.rows) if isinstance(self.rows, list) else self.rows.iter_rows(named=True)

    def values(self, name: str) -> list[Any]:
        return [row.get(name) for row in self.rows] if isinstance(self.rows, list) else self.rows[name].to_list()

    def texts(self, name: str) -> pl.Series:
        """Returns a column as text. A number such as 1.024 gains a zero, so that it cannot pass for a thousand."""
        if isinstance(self.rows, list):
            values = self.values(name)
            texts = pl.Series([b"" if each is None else str(each).encode(errors="replace") for each in values])
            is_number = pl.Series([isinstance(each, float) for each in values])
        else:
            texts, is_number = self.rows[name], pl.Series([self.rows[name].dtype.is_numeric()])
        texts = texts.cast(pl.String).fill_null("")
        return texts.str.replace(r"\.\d{3}$", "${0}0").zip_with(is_number, texts) if is_number.any() else texts


@lru_cache(maxsize=1024)
def plain_name(column: str) -> str:
    """Returns a column's name without case, spaces or punctuation."""
    return re.sub("[^a-z0-9]", "", column.lower().replace("\N{MICRO SIGN}", "u"))


def read_table(path: Path, find_header: FindHeader, exact: bool = False) -> Iterator[Batch]:
    """Yields the file's rows, or none if it is delimited text with no header. Raises `RowError` for a bad line.

    Names are made plain, and padding, remarks and repeated headers are dropped, unless the reading is `exact`.
    """
    with open_data(path) as file:
        is_parquet = file.peek(4).startswith(b"PAR1")
        try:
            for batch in _parquet(file, exact) if is_parquet else _text(as_text(file, exact), find_header, exact):
                if len(batch.lines) and batch.lines[-1] > _MOST_LINES:
                    raise SetupError(f"{path} is over the limit of {_MOST_LINES:,} lines; cut out the days that matter")
                if len(batch.lines):
                    yield batch
        except pl.exceptions.PolarsError as error:
            raise SetupError(f"cannot read {path}: {error}") from None


def _parquet(file: io.BufferedReader, exact: bool) -> Iterator[Batch]:
    count = 0
    for stored in pl.scan_parquet(file).collect_batches():
        frame = pl.DataFrame({column.name if exact else plain_name(column.name): column for column in stored})
        yield Batch(pl.int_range(1, len(frame) + 1, eager=True) + count, frame.columns, frame)
        count += len(frame)


def _text(file: TextIO, find_header: FindHeader, exact: bool) -> Iterable[Batch]:
    text = file.read() if exact else _next_piece(file)
    head = text.lstrip().split("\n", 1)[:1] if exact else text.split("\n", _HEADER_LINES)[:_HEADER_LINES]
    if (opening := re.match(r"\s*\[(?=\s*\{)", text)) and not exact:
        return _json(text, file, exact, array_start=opening.end())
    if opening or any(re.match(r"\{" if exact else r'\s*\{\s*"', line) for line in head):
        return _json(text, file, exact)
    csv.field_size_limit(MOST_EXACT_BYTES if exact else _CELL_CHARACTERS)
    if not (found := find_header([line[:_CELL_CHARACTERS] for line in head])):
        return []
    skipped, separator = found
    if exact and separator == "\t":
        with suppress(_QuoteError):
            return list(_Delimited(file, separator, exact).batches(text, skipped))
        return _Delimited(file, separator, exact, csv.QUOTE_NONE).batches(text, skipped)  # as programs write these
    return _Delimited(file, separator, exact).batches(text, skipped)


def _next_piece(file: TextIO) -> str:
    """Returns some megabytes of whole lines, without the marks that Windows leaves where files start and end."""
    text = file.read(_PIECE_CHARACTERS) + file.readline(_MOST_LINE_CHARACTERS)
    if len(text) > _MOST_LINE_CHARACTERS:
        raise OSError(f"it has a line of over {_MOST_LINE_CHARACTERS >> 30} GiB")
    return text.replace("\ufeff", "").rstrip("\x1a\x00")


def _json(text: str, file: TextIO, exact: bool, array_start: int = 0) -> Iterator[Batch]:
    """Parses JSON objects that follow one another, up to the end of their array or of the file."""
    between = re.compile(r"[\s,]*" if array_start else r"(?:[\s,\[\]\ufeff]|(?:#|//|```).*)*+")
    decoder, end, counted_to, line = json.JSONDecoder(), array_start, 0, 1
    objects: list[tuple[int, dict[str, Any]]] = []
    while (gap := between.match(text, end)) and not text.startswith("]", start := gap.end()):
        line, counted_to = line + text.count("\n", counted_to, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            if getattr(error, "pos", 0) == len(text) and (more := _next_piece(file)):
                yield _json_batch(objects)
                text, end, counted_to, objects = text[start:] + more, 0, 0, []
                continue
            if start == len(text) and not array_start:
                break
            raise RowError(line, f"it is not valid JSON: {getattr(error, 'msg', error)}") from None
        if not isinstance(value, dict):
            raise RowError(line, "it should be a JSON object")
        objects.append((line, value if exact else {plain_name(key): cell for key, cell in value.items()}))
    yield _json_batch(objects)


def _json_batch(objects: list[tuple[int, dict[str, Any]]]) -> Batch:
    rows = [row for _, row in objects]
    return Batch(pl.Series([line for line, _ in objects]), list(dict.fromkeys(chain.from_iterable(rows))), rows)


@dataclass(frozen=True, slots=True)
class _Delimited:
    file: TextIO
    separator: str
    exact: bool
    quoting: Any = csv.QUOTE_MINIMAL

    def batches(self, text: str, skipped: int) -> Iterator[Batch]:
        """Yields the rows of `text`, whose header follows `skipped` lines, and then those in the rest of the file."""
        source = io.StringIO(text.split("\n", skipped)[-1])
        filled = (record for record in self._records(source, skipped + 1) if "".join(record[1]).strip())
        line, header = next(filled, (0, []))
        names = [name.strip() if self.exact else plain_name(name) for name in header]
        while self.exact and names and not names[-1]:
            names.pop()
        if not names:
            return
        if repeated := [name for name in names if (name or self.exact) and names.count(name) > 1]:
            raise RowError(line, f"two columns are named {repeated[0]!r}")
        line += 1 + "".join(header).count("\n")
        for piece in chain([source.read()], iter(lambda: _next_piece(self.file), "")):
            cells = self._parse(piece, line, len(names))
            heights = cells.select(1 + pl.sum_horizontal(pl.all().str.count_matches("\n", literal=True))).to_series()
            yield self._batch(cells, line + heights.cum_sum() - heights, names)
            line += int(heights.sum())

    def _parse(self, text: str, line: int, width: int) -> pl.DataFrame:
        """Returns `width` columns of text, and one more with whatever a row has beyond them."""

        def read(text: str, count: int) -> pl.DataFrame:
            content = f"{self.separator.join(map(str, range(count)))}\n{text}".encode()
            return pl.read_csv(content, separator=self.separator, infer_schema=False).fill_null("")

        if self._is_standard(text):
            with suppress(pl.exceptions.ComputeError):  # a row is too wide
                return read(text, width).with_columns(beyond=pl.lit(""))
        return read(self._standardised(text, line, width), width + 1)

    def _is_standard(self, text: str) -> bool:
        """Returns whether the text follows RFC 4180. Polars misreads stray quotes, and spaces in front of cells."""
        cell = f'(?:"(?:[^"]|"")*"|[^"\n {self.separator}][^"\n{self.separator}]*)?'
        matches = pl.Series([text]).str.contains(f"^(?:{cell}[\n{self.separator}])*{cell}$").all()
        return matches and self.separator != " " and self.quoting != csv.QUOTE_NONE

    def _standardised(self, text: str, line: int, width: int) -> str:
        """Returns the text with every cell in quotes. If it ends inside a cell, the rest is taken from the file."""
        source, standard = io.StringIO(text), io.StringIO()
        writer = csv.writer(standard, delimiter=self.separator, quoting=csv.QUOTE_ALL, lineterminator="\n")
        for _, cells in self._records(chain(source, self.file), line):
            beyond = self.separator.join(cell.replace(self.separator, "?") for cell in cells[width:])
            writer.writerow([*cells[:width], beyond])
            if source.tell() == len(text):
                break
        return standard.getvalue()

    def _records(self, lines: Iterable[str], first_line: int) -> Iterator[tuple[int, list[str]]]:
        line = first_line
        rows = csv.reader(
            lines, delimiter=self.separator, quoting=self.quoting, skipinitialspace=True, strict=self.exact
        )
        try:
            for cells in rows:
                yield line, cells
                line = first_line + rows.line_num
        except csv.Error as error:
            raise _QuoteError(line, f"its quotes do not match ({error})") from None

    def _batch(self, cells: pl.DataFrame, lines: pl.Series, names: list[str]) -> Batch:
        stripped, width = cells.select(pl.all().str.strip_chars()), len(names)
        is_blank = [pl.nth(index) == "" for index in range(width)]
        is_blank.append(pl.last().str.contains(rf"^[\s{self.separator}]*$"))
        is_dropped = pl.all_horizontal(is_blank) if self.exact else _is_no_row(names, is_blank)
        kept, too_wide = stripped.select(kept=~is_dropped, too_wide=~is_dropped & ~is_blank[-1])
        for row in too_wide.arg_true().head(1):
            cause = f"it has {width + len(cells[row, width].split(self.separator))} values for {width} columns"
            raise RowError(lines[row], f"{cause}; a value that contains {self.separator!r} needs quotes")
        columns = (cells if self.exact else stripped).filter(kept)
        return Batch(lines.filter(kept), names, pl.DataFrame(dict(zip(names, columns, strict=False))))


def _is_no_row(names: list[str], is_blank: list[pl.Expr]) -> pl.Expr:
    """Matches blank lines, comments, and the header again, as in files that were joined."""
    spellings = ["[^a-z0-9]*".join(["(?i)^", *name, "$"]).replace("u", "[u\N{MICRO SIGN}]") for name in names]
    is_name = [is_blank[index] | pl.nth(index).str.contains(spelling) for index, spelling in enumerate(spellings)]
    # A spreadsheet's #REF! starts like a comment, but has the rest of its row too.
    is_remark = pl.first().str.starts_with("# ") | pl.all_horizontal(pl.first().str.contains("^(#|```)"), *is_blank[1:])
    return is_remark | pl.all_horizontal(*is_name, is_blank[-1])
