"""Numbers and times, however they are spelled. What is ambiguous is settled by the rest of its column, or refused."""

import math
import re
import reprlib
import warnings
from collections.abc import Sequence
from datetime import UTC, datetime

from dateutil import parser

from kvbaton.workloads.tables import RowError
from kvbaton.workloads.workload import MOST_TOKENS

Column = Sequence[tuple[int, object]]
"""Each cell with its line."""

TIME_UNITS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60.0, "h": 3600.0, "days": 86_400.0}
_UNIX_TIMES = (1e9, 4e9)  # the years 2001 to 2096
_GROUPING = re.compile("(?<=\\d)[ '_\u00a0\u202f\u2019](?=\\d{3})")
_NUMBER = re.compile(r"[+-]?(?=[.,]?\d)[\d.,]+(e[+-]?\d+)?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")
_NUMERIC_DATE = re.compile(r"(\d{1,2})[/.-](\d{1,2})[/.-](\d{4}|\d{2})(?!\d)")


def token_counts(column: Column, name: str) -> list[int]:
    # Counts are whole, so 1.024 can only be a thousand and more. But 1.000 is one, if the rest look like 374.000.
    padded = all(isinstance(cell, str) and re.fullmatch(r"\d+[.,]000", cell) for _, cell in column)
    counts = []
    for line, cell in column:
        if isinstance(cell, str) and not cell.isdecimal() and (text := _digits(cell)):
            if _THOUSANDS.fullmatch(text) and not padded:
                cell = re.sub("[.,]", "", text)
            else:
                cell = _with_decimal_mark(text, "," if text.rfind(",") > text.rfind(".") else ".")
        value = _as_float(cell)
        if value is None or not value.is_integer() or not 0 <= value <= MOST_TOKENS:
            raise RowError(line, f"{name} should be a whole number from 0 to {MOST_TOKENS:,} (got {_shown(cell)})")
        counts.append(int(value))
    return counts


def seconds(column: Column, unit: str | None, usual_unit: str | None, day_first: bool | None) -> list[float]:
    """Returns seconds since the earliest time. A stated `unit` wins, then plain Unix times, then the `usual_unit`."""
    line, first = column[0]
    if isinstance(first, str) and not _digits(first):
        return _dates(column, day_first)
    values = _numbers(column)
    unit = unit or _unix_unit(values) or usual_unit
    if unit is None and min(values) < max(values):
        cause = f"the time {_shown(first)} could be in seconds, milliseconds or another unit"
        raise RowError(line, f"{cause}; add --time-unit, or name the column like timestamp_ms")
    earliest = min(values)
    return [(value - earliest) * TIME_UNITS[unit or "s"] for value in values]


def _unix_unit(values: list[float]) -> str | None:
    low, high = min(values), max(values)
    for unit in ("s", "ms", "us", "ns"):
        if _UNIX_TIMES[0] <= low * TIME_UNITS[unit] and high * TIME_UNITS[unit] <= _UNIX_TIMES[1]:
            return unit
    return None


def _numbers(column: Column) -> list[float]:
    texts = [(line, _digits(cell) or cell if isinstance(cell, str) else cell) for line, cell in column]
    mark = _decimal_mark([(line, text) for line, text in texts if isinstance(text, str) and not text.isdecimal()])
    values = []
    for line, cell in texts:
        if (value := _as_float(_with_decimal_mark(cell, mark) if isinstance(cell, str) else cell)) is None:
            raise RowError(line, f"the time should be a number, like the first (got {_shown(cell)})")
        values.append(value)
    if mark == "." and values != sorted(values):
        _refuse_thousands_points(texts)
    return values


def _refuse_thousands_points(texts: Column) -> None:
    """Raises for times such as 950 and 1.020: either the point marks thousands, or the rows are unsorted."""
    pointed = [(line, text) for line, text in texts if not (isinstance(text, str) and text.isdecimal())]
    if pointed and all(isinstance(text, str) and _THOUSANDS.fullmatch(text) for _, text in pointed):
        whole = [int(re.sub("[.,]", "", str(text))) for _, text in texts]
        if whole == sorted(whole):
            line, text = pointed[0]
            raise RowError(line, f"the point in {text} could mark thousands or decimals; save times without one")


def _decimal_mark(texts: list[tuple[int, str]]) -> str:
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


def _as_float(cell: object) -> float | None:
    if isinstance(cell, bool) or not isinstance(cell, str | int | float):
        return None
    try:
        return value if math.isfinite(value := float(cell)) else None
    except (ValueError, OverflowError):
        return None


def _dates(column: Column, day_first: bool | None) -> list[float]:
    texts = [(line, cell.strip().lstrip("'") if isinstance(cell, str) else cell) for line, cell in column]
    day_first = _day_comes_first(texts) if day_first is None else day_first
    moments = [_date(line, text, day_first) for line, text in texts]
    for (line, text), moment in zip(texts, moments, strict=True):
        if (moment.tzinfo is None) != (moments[0].tzinfo is None):
            raise RowError(line, f"some times have a time zone and others do not (got {_shown(text)})")
    moments = [moment if moment.tzinfo else moment.replace(tzinfo=UTC) for moment in moments]
    earliest = min(moments)
    return [(moment - earliest).total_seconds() for moment in moments]


def _day_comes_first(column: Column) -> bool:
    found = [(line, date) for line, text in column if isinstance(text, str) and (date := _NUMERIC_DATE.match(text))]
    for _, date in found:
        if max(int(date[1]), int(date[2])) > 12:
            return int(date[1]) > 12
    for line, date in found:
        if date[0] != found[0][1][0]:  # within one day the order makes no difference
            raise RowError(line, f"the date {date[0]} could start with the day or the month; add --date-order")
    return False


def _date(line: int, text: object, day_first: bool) -> datetime:
    if isinstance(text, str) and re.fullmatch(r"\d+:\d+[.,]\d+", text):
        raise RowError(line, f"the time {text} has lost its hour, as spreadsheets show it; format the column in full")
    if isinstance(text, str) and re.search(r"\d:\d|\dT\d", text):
        try:
            return datetime.fromisoformat(text)
        except ValueError:
            try:
                with warnings.catch_warnings(action="ignore"):  # about zone names that it does not know
                    return parser.parse(text, dayfirst=day_first and bool(_NUMERIC_DATE.match(text)))
            except (ValueError, OverflowError):
                pass
    raise RowError(line, f"the time should be a number, or a date with a time of day (got {_shown(text)})")


def _shown(cell: object) -> str:
    return "nothing" if cell in (None, "") else reprlib.repr(cell)
