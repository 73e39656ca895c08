"""Recorded traffic, replayed at any rate and for any length."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from multiprocessing.sharedctypes import RawArray
from typing import Any, Self

import numpy as np

from kvbaton.workloads.shapes import arrival_times
from kvbaton.workloads.workload import MOST_TOKENS, Request, prefix_hit_rate

_EXCERPTS = 8
_LEAST_EXCERPT = 50  # rows


@dataclass(frozen=True, slots=True, eq=False)
class Trace:
    name: str
    columns: Sequence[Any]
    """Each row's time from 0, prompt tokens and answer tokens, in order of arrival. `shared` makes them."""
    blocks: Sequence[tuple[int, ...]] = ()
    """Each row's, or empty if no two rows share a prefix."""
    block_tokens: float | None = None
    notes: tuple[str, ...] = ()
    scales: tuple[float, float] = (1.0, 1.0)

    def __len__(self) -> int:
        return len(self.columns[0])

    @property
    def rows(self) -> list[Request]:
        """Every row as recorded, which takes some 200 bytes for each."""
        return self._rows(np.arange(len(self)))

    @property
    def rate(self) -> float | None:
        """The recorded requests per second, or None if the rows have no times, or all the same one."""
        return (len(self) - 1) / end if (end := self.columns[0][-1]) else None

    def rates(self, window_seconds: float) -> list[float]:
        """Returns the recorded requests per second in each whole window."""
        edges = np.arange(self.columns[0][-1] // window_seconds + 1) * window_seconds
        return list((np.diff(np.searchsorted(self.columns[0], edges)) / window_seconds).tolist())

    def count_longer_than(self, tokens: int) -> int:
        return int(np.count_nonzero(np.add(*self._lengths(slice(None))) > tokens))

    def summary(self) -> dict[str, float]:
        prompts, answers = self._lengths(slice(None))
        return {
            "requests": len(self),
            "mean_input_tokens": int(prompts.sum()) / len(self),
            "mean_output_tokens": int(answers.sum()) / len(self),
            "prefix_hit_rate": prefix_hit_rate(self.rows, self.block_tokens) if self.blocks else 0.0,
        }

    def scaled(self, input_scale: float, output_scale: float) -> Self:
        """Returns the trace with scaled lengths. Blocks scale with the prompts, which keeps the prefix hit rate."""
        scales = self.scales[0] * input_scale, self.scales[1] * output_scale
        return replace(self, scales=scales, block_tokens=self.block_tokens and self.block_tokens * input_scale)

    def requests(self, count: int, rate: float, seed: int = 0) -> list[Request]:
        """Replays the trace at `rate`. A smaller count takes excerpts; a larger one repeats it, with fresh prefixes."""
        laps, indexes = np.divmod(np.array(self._row_numbers(count), int), len(self))
        recorded, last = np.asarray(self.columns[0]), len(self) - 1
        mean_gap = recorded[last] / max(1, last)
        gaps = np.where(indexes < last, recorded[np.minimum(indexes + 1, last)] - recorded[indexes], mean_gap)
        if gaps.any():
            times = (np.append(0, gaps[:-1]).cumsum() * (count / rate / sum(gaps.tolist()))).tolist()
        else:
            times = arrival_times(count, rate, 1.0, seed)
        names = 1 + max((max(each) for each in self.blocks if each), default=0) if count > len(self) else 0
        return [
            Request(at, prompt, answer, tuple(name + lap * names for name in blocks) if lap else blocks)
            for at, lap, (_, prompt, answer, blocks) in zip(times, laps.tolist(), self._rows(indexes), strict=True)
        ]

    def _row_numbers(self, count: int) -> list[int]:
        # A prefix is reused minutes after it is first seen, so a trace that has prefixes is never cut up.
        if count >= len(self) or self.block_tokens or count < _EXCERPTS * _LEAST_EXCERPT:
            return list(range(count))
        skipped = (len(self) - count) / _EXCERPTS
        return [number + math.floor((number * _EXCERPTS // count + 0.5) * skipped) for number in range(count)]

    def _rows(self, indexes: np.ndarray) -> list[Request]:
        columns = np.asarray(self.columns[0])[indexes], *self._lengths(indexes)
        blocks = [self.blocks[index] for index in indexes.tolist()] if self.blocks else [()] * len(indexes)
        return list(map(Request, *(column.tolist() for column in columns), blocks))

    def _lengths(self, rows: np.ndarray | slice) -> list[np.ndarray]:
        """Returns these rows' prompt lengths, and their answer lengths."""
        recorded = (np.asarray(column)[rows] for column in self.columns[1:])
        return [_scale(tokens, scale) for tokens, scale in zip(recorded, self.scales, strict=True)]


def shared(column: np.ndarray) -> Any:
    """Copies a column to memory that a helper process maps when it is started, so that none gets a copy of its own.

    The copy can be pickled only to start a process.
    """
    copy = RawArray(np.ctypeslib.as_ctypes_type(column.dtype), len(column))
    np.asarray(copy)[:] = column
    return copy


def _scale(tokens: np.ndarray, scale: float) -> np.ndarray:
    return tokens if scale == 1 else np.rint(tokens * scale).clip(1, MOST_TOKENS).astype(np.int32)
