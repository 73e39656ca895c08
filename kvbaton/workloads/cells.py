"""Numbers and times, however they are spelled. What is ambiguous is settled by the rest of its column, or refused."""

import math
import re
import reprlib
import warnings
from array import array
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
from dateutil import parser

from kvbaton.workloads.tables import RowError
from kvbaton.workloads.workload import MOST_TOKENS

Column = Sequence[tuple[int, str]]
"""Each cell with its line."""

TIME_UNITS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60.0, "h": 3600.0, "days": 86_400.0}
_UNIX_TIMES = (1e9, 4e9)  # the years 2001 to 2096
_GROUPING = re.compile("(?<=\\d)[ '_\u00a0\u202f\u2019](?=\\d{3})")
_NUMBER = re.compile(r"[+-]?(?=[.,]?\d)[\d.,]+(e[+-]?\d+)?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")
_NUMERIC_DATE = re.compile(r"(\d{1,2})[/.-](\d{1,2})[/.-](\d{4}|\d{2})(?!\d)")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T])\d\d:\d\d:[0-5]\d(?:\.\d+)?(Z|[+-]\d\d:\d\d)?")
_EPOCH = datetime.fromtimestamp(0, UTC)


def token_counts(lines: pl.Series, texts: pl.Series, name: str) -> np.ndarray:
    """Returns a categorical column as whole numbers. Each spelling is parsed once, however many rows have it."""
    firsts = texts.arg_unique()
    column = list(zip(lines[firsts], texts[firsts], strict=True))
    # Counts are whole, so 1.024 can only be a thousand and more. But 1.000 is one, if the rest look like 374.000.
    padded = all(re.fullmatch(r"\d+[.,]000", cell) for _, cell in column)
    codes = texts.to_physical().to_numpy()
    counts = np.zeros(codes.max() + 1, np.int32)
    for code, (line, cell) in zip(codes[firsts], column, strict=True):
        text = _digits(cell) or cell
        if _THOUSANDS.fullmatch(text) and not padded:
            value = _as_float(re.sub("[.,]", "", text))
        else:
            value = _as_float(_with_decimal_mark(text, "," if text.rfind(",") > text.rfind(".") else "."))
        if value is None or not value.is_integer() or not 0 <= value <= MOST_TOKENS:
            raise RowError(line, f"{name} should be a whole number from 0 to {MOST_TOKENS:,} (got {_shown(cell)})")
        counts[code] = value
    return np.asarray(counts[codes])


class Times:
    """Collects a column of times. The text of a cell is kept only if its meaning may depend on the other cells."""

    def __init__(self, line: int, first: str) -> None:
        self._line, self._first = line, first
        self._are_dates = not _digits(first)
        self._values = array("q" if self._are_dates else "d")  # it grows in place, with no second copy
        self._open_rows: list[int] = []
        self._open: list[tuple[int, str]] = []

    def add(self, lines: pl.Series, texts: pl.Series) -> None:
        if self._are_dates:
            values = _iso_microseconds(texts, _ISO_DATE.fullmatch(self._first))
            is_open = values.is_null().scatter(0, True)  # the first says whether they have time zones
        else:
            values = texts.cast(pl.Float64, strict=False)
            is_open = ~values.is_finite().fill_null(False) | texts.str.contains(r"^[+-]?[1-9]\d{0,2}\.\d{3}$")
            has_point = texts.str.contains(".", literal=True) & ~is_open
            is_open |= has_point & has_point.is_first_distinct()  # it says that points are decimal
        self._open_rows += (is_open.arg_true() + len(self._values)).to_list()
        self._open += zip(lines.filter(is_open), texts.filter(is_open), strict=True)
        self._values.frombytes(values.fill_null(0).to_numpy().tobytes())

    def seconds(self, unit: str | None, usual_unit: str | None, day_first: bool | None) -> np.ndarray:
        """Returns seconds since the earliest. A stated `unit` wins, then plain Unix times, then the `usual_unit`."""
        values, self._values = np.asarray(self._values), self._values[:0]  # so that the caller can free them
        if self._are_dates:
            values[self._open_rows] = _microseconds(self._open, day_first)
            values -= values.min()
            return np.asarray(values / 1e6)
        self._settle_numbers(values)
        low, high = values.min(), values.max()
        unit = unit or _unix_unit(low, high) or usual_unit
        if unit is None and low < high:
            cause = f"the time {_shown(self._first)} could be in seconds, milliseconds or another unit"
            raise RowError(self._line, f"{cause}; add --time-unit, or name the column like timestamp_ms")
        values -= low
        values *= TIME_UNITS[unit or "s"]
        return values

    def _settle_numbers(self, values: np.ndarray) -> None:
        texts = [(line, _digits(cell) or cell) for line, cell in self._open]
        mark = _decimal_mark(texts)
        for row, (line, text) in zip(self._open_rows, texts, strict=True):
            if (value := _as_float(_with_decimal_mark(text, mark))) is None:
                raise RowError(line, f"the time should be a number, like the first (got {_shown(text)})")
            values[row] = value
        # In times such as 950 and 1.020, either the point marks thousands, or the rows are unsorted.
        pointed = [(line, text) for line, text in texts if not text.isdecimal()]
        if mark == "." and not _is_sorted(values) and all(_THOUSANDS.fullmatch(text) for _, text in pointed):
            whole = values.copy()
            whole[self._open_rows] = [float(re.sub("[.,]", "", text)) for _, text in texts]
            if _is_sorted(whole):
                line, text = pointed[0]
                raise RowError(line, f"the point in {text} could mark thousands or decimals; save times without one")


def _is_sorted(values: np.ndarray) -> bool:
    return bool((values[1:] >= values[:-1]).all())


def _unix_unit(low: float, high: float) -> str | None:
    for unit in ("s", "ms", "us", "ns"):
        if _UNIX_TIMES[0] <= low * TIME_UNITS[unit] and high * TIME_UNITS[unit] <= _UNIX_TIMES[1]:
            return unit
    return None


def _decimal_mark(texts: Column) -> str:
    marked = [(line, text) for line, text in texts if _NUMBER.fullmatch(text) and re.search("[.,]", text)]
    for _, text in marked:
        last = "," if text.rfind(",") > text.rfind(".") else "."
        if not _THOUSANDS.fullmatch(text):
            return last
        if text.count(last) > 1:
            return "." if last == "," else ","
    for line, text in marked:
        if "," in text:
            raise RowError(line, f"the comma in {text} could mark thousands or decimals; save times without one")
    return "."


def _digits(text: str) -> str | None:
    """Returns the text without quoting or spacing, or None if it is not a number."""
    text = _GROUPING.sub("", text.strip().lstrip("='").strip('"'))
    return text if _NUMBER.fullmatch(text) else None


def _with_decimal_mark(text: str, mark: str) -> str:
    whole, found, fraction = text.partition(mark)
    return (re.sub("[.,]", "", whole) if _THOUSANDS.fullmatch(whole) else whole) + "." * len(found) + fraction


def _as_float(text: str) -> float | None:
    try:
        return value if math.isfinite(value := float(text)) else None
    except ValueError:
        return None


def _iso_microseconds(texts: pl.Series, model: re.Match[str] | None) -> pl.Series:
    """Returns Unix times for the ISO dates that are spelled like the model, and null for all others."""
    form = f"%Y-%m-%d{model[1]}%H:%M:%S%.f{'%#z' if model[2] else ''}" if model else "%+"
    moment = pl.first().str.to_datetime(form, time_unit="us", strict=False, cache=False).dt.epoch("us")
    is_iso = pl.first().str.contains(f"^{_ISO_DATE.pattern}$") & bool(model)
    return texts.to_frame().select(pl.when(is_iso).then(moment)).to_series()


def _microseconds(column: Column, day_first: bool | None) -> list[int]:
    texts = [(line, cell.strip().lstrip("'")) for line, cell in column]
    day_first = _day_comes_first(texts) if day_first is None else day_first
    moments = [_date(line, text, day_first) for line, text in texts]
    for (line, text), moment in zip(texts, moments, strict=True):
        if (moment.tzinfo is None) != (moments[0].tzinfo is None):
            raise RowError(line, f"some times have a time zone and others do not (got {_shown(text)})")
    return [(each.replace(tzinfo=each.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1) for each in moments]


def _day_comes_first(column: Column) -> bool:
    found = [(line, date) for line, text in column if (date := _NUMERIC_DATE.match(text))]
    for _, date in found:
        if max(int(date[1]), int(date[2])) > 12:
            return int(date[1]) > 12
    for line, date in found:
        if date[0] != found[0][1][0]:  # within one day the order makes no difference
            raise RowError(line, f"the date {date[0]} could start with the day or the month; add --date-order")
    return False


def _date(line: int, text: str, day_first: bool) -> datetime:
    if re.fullmatch(r"\d+:\d+[.,]\d+", text):
        raise RowError(line, f"the time {text} has lost its hour, as spreadsheets show it; format the column in full")
    if re.search(r"\d:\d|\dT\d", text):
        try:
            return datetime.fromisoformat(text)
        except ValueError:
            try:
                with warnings.catch_warnings(action="ignore"):  # about zone names that it does not know
                    return parser.parse(text, dayfirst=day_first and bool(_NUMERIC_DATE.match(text)))
            except (ValueError, OverflowError):
                pass
    raise RowError(line, f"the time should be a number, or a date with a time of day (got {_shown(text)})")


def _shown(cell: str) -> str:
    return reprlib.repr(cell) if cell else "nothing"
