"""Reads a trace in the Azure, Mooncake, BurstGPT or Bailian format, or one with plainly named columns."""

import csv
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl

from kvbaton.workloads import cells
from kvbaton.workloads.tables import Batch, RowError, plain_name, read_table
from kvbaton.workloads.trace import Trace, shared
from kvbaton_core.errors import SetupError

_SEPARATORS = ",;\t| "
_COUNT = "(num|n)?({})(tokens|toks|length|len|size|tokencount)"
_INPUT = (re.compile(_COUNT.format("input|prompt|context|request|prefill")), re.compile("isl|input|prompt"))
_OUTPUT = (
    re.compile(_COUNT.format("output|generated|response|completion|decode|answer")),
    re.compile("osl|output|maxtokens"),
)
_UNITS = {
    **{unit: unit for unit in ("s", "ms", "us", "ns")},
    **dict.fromkeys(("sec", "secs", "seconds"), "s"),
    **dict.fromkeys(("msec", "millis", "milliseconds"), "ms"),
    **{"microseconds": "us", "nanoseconds": "ns", "min": "min", "minutes": "min", "hours": "h"},
}
_TIME = tuple(
    re.compile(f"(?:{names})(?:in)?(?:utc|({'|'.join(_UNITS)}))?")
    for names in (
        "timestamp|arrivaltime|arrivedat|arrival",
        "datetime|starttime|requesttime|createdat|created|time|ts",
        "date|start|offset|t",
    )
)
_KINDS = {
    "input": _INPUT,
    "output": _OUTPUT,
    "time": _TIME,
    "blocks": (re.compile("hashids|blockids|blockhashes"),),
    "block size": (re.compile("tokensperhash"),),
}


@dataclass(frozen=True, slots=True)
class Hints:
    """The user's answers to what a trace file leaves ambiguous."""

    time_unit: str | None = None
    day_first: bool | None = None
    block_tokens: int | None = None


def read_trace(path: Path, hints: Hints | None = None) -> Trace:
    try:
        return _read(path, hints or Hints())
    except RowError as error:
        raise SetupError(f"{path}, {error}") from None
    except pl.exceptions.InvalidOperationError as error:
        raise SetupError(f"{path} has lengths or times that are not numbers, dates or text: {error}") from None


class _Columns:
    """Collects the columns that matter from a file's batches."""

    def __init__(self) -> None:
        self.names: dict[str, None] = {}
        self.chosen: dict[str, str] = {}
        self.lines = pl.Series(dtype=pl.UInt32)
        self.times: cells.Times | None = None
        self.hash_ids: dict[int, object] = {}  # by row
        self._counts: dict[str, pl.Series] = defaultdict(lambda: pl.Series(dtype=pl.Categorical))

    def add(self, batch: Batch) -> None:
        self._choose(batch)
        for kind, name in self.chosen.items():
            if kind == "blocks":
                self.hash_ids.update(enumerate(batch.values(name), len(self.lines)))
            elif kind == "time":
                texts = batch.texts(name)
                if name == "time" and "date" in batch.names:
                    texts = (batch.texts("date") + " " + texts).str.strip_chars_start()
                self.times = self.times or cells.Times(batch.lines[0], texts[0])
                self.times.add(batch.lines, texts)
            else:
                self._counts[kind].append(batch.texts(name).cast(pl.Categorical))
        self.lines.append(batch.lines.cast(pl.UInt32))

    def _choose(self, batch: Batch) -> None:
        """Finds a column for each kind that has none yet. In JSON, the keys of the first row come before the rest."""
        self.names |= dict.fromkeys(batch.names)
        for names, (kind, patterns) in product([next(batch.records()), batch.names], _KINDS.items()):
            if kind in self.chosen or not (found := _find(patterns, names)):
                continue
            if kind in ("time", "block size") and (batch.texts(found[0]) == "").all():
                continue
            if len(self.lines) and kind != "blocks":
                raise RowError(self.lines[0], f"it has no {found[0]}, though later rows do")
            self.chosen[kind] = found[0]

    def take_counts(self, kind: str, name: str) -> np.ndarray:
        return cells.token_counts(self.lines, self._counts.pop(kind), name)


def _read(path: Path, hints: Hints) -> Trace:
    columns = _Columns()
    for batch in read_table(path, _find_header):
        columns.add(batch)
    if not _has_lengths(columns.names):
        raise SetupError(
            f"{path} has no requests: it needs rows under a header that names their lengths, such as "
            "timestamp_ms, input_tokens, output_tokens"
        )
    usual_unit, usual_block = _conventions(columns.names)
    if "block size" in columns.chosen:
        usual_block, *others = np.unique(columns.take_counts("block size", "tokens_per_hash")).tolist()
        if others:
            raise SetupError(f"{path} has more than one value of tokens_per_hash")
    prompts = columns.take_counts("input", "the input length")
    answers = columns.take_counts("output", "the output length")
    lines, times, notes = columns.lines, np.zeros(len(prompts)), []
    if columns.times and (time_column := _find(_TIME, columns.names)):
        times = columns.times.seconds(hints.time_unit or _UNITS.get(time_column[1]), usual_unit, hints.day_first)

    if len(failed := lines.filter(answers == 0)) == len(lines):
        raise SetupError(f"{path} has no request with any output")
    if len(failed):
        notes.append(f"Rows with no output count as failed and are left out: {len(failed):,}, from line {failed[0]}.")
    for line in lines.filter((prompts == 0) & (answers > 0)).head(1):
        raise RowError(line, "the input length is 0, and a request needs a prompt")
    block_tokens = hints.block_tokens or usual_block
    served = ((row, cell) for row, cell in columns.hash_ids.items() if answers[row])
    blocks = _name_blocks((row, _ids(lines[row], cell, int(prompts[row]), block_tokens)) for row, cell in served)

    order = np.argsort(times, kind="stable").astype(np.int32)
    order = order[answers[order] > 0]
    times = times[order]
    times -= times[0]
    if len(times) > 1 and not times[-1]:
        notes.append("The trace does not say when its requests come, so they arrive at random.")
    _spread_ties(times)
    kept = [shared(times)]
    del times  # first, to lower the peak of memory
    kept += shared(prompts[order]), shared(answers[order])
    row_blocks = [blocks.get(row, ()) for row in order.tolist()] if blocks else []
    return Trace(path.name, kept, row_blocks, block_tokens if blocks else None, tuple(notes))


def _spread_ties(times: np.ndarray) -> None:
    """Spreads rows with one timestamp over a tick of the trace's clock, or they would be a burst at any replay rate."""
    is_later = times[1:] > times[:-1]
    tick = np.diff(times).min(where=is_later, initial=times[-1])
    tied = np.flatnonzero(~is_later) + 1
    first, end = (np.searchsorted(times, times[tied], side) for side in ("left", "right"))
    times[tied] += tick * (tied - first) / (end - first)


def _find_header(lines: list[str]) -> tuple[int, str] | None:
    for (skipped, line), separator in product(enumerate(lines), _SEPARATORS):
        names = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        if _has_lengths([plain_name(name) for name in names]):
            return skipped, separator
    return None


def _find(patterns: Iterable[re.Pattern[str]], names: Collection[str]) -> re.Match[str] | None:
    return next((found for pattern in patterns for name in names if (found := pattern.fullmatch(name))), None)


def _has_lengths(names: Collection[str]) -> bool:
    return bool(_find(_INPUT, names) and _find(_OUTPUT, names))


def _conventions(names: Collection[str]) -> tuple[str | None, int | None]:
    """Returns the time unit and block size of the public format that has these columns."""
    if {"timestamp", "chatid", "inputlength"} <= set(names):  # Bailian
        return "s", 16
    if {"timestamp", "hashids", "inputlength"} <= set(names):  # Mooncake
        return "ms", 512
    if {"timestamp", "requesttokens", "responsetokens"} <= set(names):  # BurstGPT
        return "s", None
    return None, None


def _ids(line: int, cell: object, prompt: int, block_tokens: int | None) -> list[str]:
    ids = re.findall(r"[^\s,;|\[\]\"']+", cell) if isinstance(cell, str) else [] if cell is None else cell
    if not isinstance(ids, list) or not all(map(_is_id, ids)):
        raise RowError(line, "hash_ids should be a list of whole numbers or strings")
    if not ids:
        return []
    if not block_tokens:
        raise RowError(line, "the file does not say how many tokens a hash id stands for; add --trace-block")
    if not prompt // block_tokens <= len(ids) <= (most := math.ceil(prompt / block_tokens)):
        cause = f"it has {len(ids):,} hash ids, but {prompt:,} input tokens make {most:,} in blocks of {block_tokens}"
        raise RowError(line, f"{cause}; if the blocks have another size, add --trace-block")
    return [str(each).removesuffix(".0") for each in ids]


def _is_id(value: object) -> bool:
    """Returns whether the value can be a hash id. A float from 2**53 up has lost digits, and could pass for another."""
    return isinstance(value, int | str) or (isinstance(value, float) and value.is_integer() and abs(value) < 2**53)


def _name_blocks(rows: Iterable[tuple[int, list[str]]]) -> dict[int, tuple[int, ...]]:
    """Returns a number for each block of each row, or nothing if no two rows share one.

    The same id after another prefix is another block, since its KV differs.
    """
    prefixes: dict[tuple[int, str], int] = {}
    blocks = {}
    for row, ids in rows:
        name = -1
        blocks[row] = tuple([name := prefixes.setdefault((name, each), len(prefixes)) for each in ids])
    return blocks if len(prefixes) < sum(map(len, blocks.values())) else {}
