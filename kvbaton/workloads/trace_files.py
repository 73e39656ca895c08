"""Reads a trace in the Azure, Mooncake, BurstGPT or Bailian format, or one with plainly named columns."""

import math
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path

from kvbaton.workloads import cells
from kvbaton.workloads.tables import RowError, read_rows
from kvbaton.workloads.trace import Trace
from kvbaton.workloads.workload import Request
from kvbaton_core.errors import SetupError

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
_BLOCKS = (re.compile("hashids|blockids|blockhashes"),)
_BLOCK_TOKENS = (re.compile("tokensperhash"),)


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


def _read(path: Path, hints: Hints) -> Trace:
    columns, names = _read_columns(path)
    usual_unit, usual_block = _conventions(names)
    if _find(_BLOCK_TOKENS, names):
        sizes = cells.token_counts(columns["block_tokens"], "tokens_per_hash")
        if len(set(sizes)) > 1:
            raise SetupError(f"{path} has more than one value of tokens_per_hash")
        usual_block = sizes[0]
    prompts = cells.token_counts(columns["input"], "the input length")
    answers = cells.token_counts(columns["output"], "the output length")
    lines, times, notes = [line for line, _ in columns["input"]], [0.0] * len(prompts), []
    if time_column := _find(_TIME, names):
        stated = hints.time_unit or _UNITS.get(time_column[1])
        times = cells.seconds(columns["time"], stated, usual_unit, hints.day_first)

    block_tokens, rows, failed = hints.block_tokens or usual_block, [], []
    prefixes: dict[tuple[int, str], int] = {}
    for line, at, prompt, answer, (_, ids) in zip(lines, times, prompts, answers, columns["blocks"], strict=True):
        if not answer:
            failed.append(line)
        elif not prompt:
            raise RowError(line, "the input length is 0, and a request needs a prompt")
        else:
            rows.append(Request(at, prompt, answer, _name_blocks(_ids(line, ids, prompt, block_tokens), prefixes)))
    if not rows:
        raise SetupError(f"{path} has no request with any output")
    if failed:
        notes.append(f"Rows with no output count as failed and are left out: {len(failed):,}, from line {failed[0]}.")
    rows.sort(key=lambda row: row.at)
    start = rows[0].at
    if len(rows) > 1 and rows[-1].at == start:
        notes.append("The trace does not say when its requests come, so they arrive at random.")
    shares = len(prefixes) < sum(len(row.blocks) for row in rows)
    rows = [Request(at - start, prompt, answer, blocks if shares else ()) for at, prompt, answer, blocks in rows]
    return Trace(path.name, _spread_ties(rows), block_tokens if shares else None, tuple(notes))


def _spread_ties(rows: list[Request]) -> list[Request]:
    """Spreads rows with one timestamp over a tick of the trace's clock, or they would be a burst at any replay rate."""
    tick = min((later.at - row.at for row, later in pairwise(rows) if later.at > row.at), default=0.0)
    groups = (list(group) for _, group in groupby(rows, key=lambda row: row.at))
    return [
        row._replace(at=row.at + tick * n / len(tied)) if n else row for tied in groups for n, row in enumerate(tied)
    ]


def _read_columns(path: Path) -> tuple[dict[str, list[tuple[int, object]]], list[str]]:
    """Returns the columns that matter, and the names of all."""
    kinds = {"input": _INPUT, "output": _OUTPUT, "time": _TIME, "blocks": _BLOCKS, "block_tokens": _BLOCK_TOKENS}
    columns: dict[str, list[tuple[int, object]]] = {kind: [] for kind in kinds}
    names: dict[str, None] = {}
    chosen: dict[str, str] = {}
    for row in read_rows(path, _has_lengths):
        if not names.keys() >= row.cells.keys():
            names |= dict.fromkeys(row.cells)
            found = {kind: match[0] for kind, patterns in kinds.items() if (match := _find(patterns, names))}
            chosen = found | chosen
        for kind, column in columns.items():
            cell = row.cells.get(chosen.get(kind, "no such column"))
            if kind == "time" and chosen.get(kind) == "time" and (date := row.cells.get("date")):
                cell = f"{date} {cell}"
            column.append((row.line, cell))
    if not _has_lengths(names):
        raise SetupError(
            f"{path} has no requests: it needs rows under a header that names their lengths, such as "
            "timestamp_ms, input_tokens, output_tokens"
        )
    return columns, list(names)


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


def _name_blocks(ids: list[str], prefixes: dict[tuple[int, str], int]) -> tuple[int, ...]:
    """Returns a number for each block. The same id after another prefix is another block, since its KV differs."""
    name, names = -1, []
    for each in ids:
        names.append(name := prefixes.setdefault((name, each), len(prefixes)))
    return tuple(names)
