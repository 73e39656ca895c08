"""Recorded traffic, replayed at any rate and for any length."""

import math
from dataclasses import dataclass, replace
from typing import Self

from kvbaton.workloads.shapes import arrival_times
from kvbaton.workloads.workload import MOST_TOKENS, Request

_EXCERPTS = 8
_LEAST_EXCERPT = 50  # rows


@dataclass(frozen=True, slots=True)
class Trace:
    name: str
    rows: list[Request]
    """In order of arrival, from time 0."""
    block_tokens: float | None = None
    notes: tuple[str, ...] = ()

    @property
    def rate(self) -> float | None:
        """The recorded requests per second, or None if the rows have no times, or all the same one."""
        return (len(self.rows) - 1) / self.rows[-1].at if self.rows[-1].at else None

    def scaled(self, input_scale: float, output_scale: float) -> Self:
        """Returns the trace with scaled lengths. Blocks scale with the prompts, which keeps the prefix hit rate."""
        rows = [
            Request(at, _scale(prompt, input_scale), _scale(answer, output_scale), blocks)
            for at, prompt, answer, blocks in self.rows
        ]
        return replace(self, rows=rows, block_tokens=self.block_tokens and self.block_tokens * input_scale)

    def requests(self, count: int, rate: float, seed: int = 0) -> list[Request]:
        """Replays the trace at `rate`. A smaller count takes excerpts; a larger one repeats it, with fresh prefixes."""
        numbers = self._row_numbers(count)
        gaps = [self._gap_after(number % len(self.rows)) for number in numbers]
        if any(gaps):
            stretch, at, times = count / rate / sum(gaps), 0.0, []
            for gap in gaps:
                times.append(at * stretch)
                at += gap
        else:
            times = arrival_times(count, rate, 1.0, seed)
        names = 1 + max(max(row.blocks, default=0) for row in self.rows) if count > len(self.rows) else 0
        requests = []
        for at, number in zip(times, numbers, strict=True):
            lap, index = divmod(number, len(self.rows))
            _, prompt, answer, blocks = self.rows[index]
            fresh_blocks = tuple(name + lap * names for name in blocks) if lap else blocks
            requests.append(Request(at, prompt, answer, fresh_blocks))
        return requests

    def _row_numbers(self, count: int) -> list[int]:
        # A prefix is reused minutes after it is first seen, so a trace that has prefixes is never cut up.
        if count >= len(self.rows) or self.block_tokens or count < _EXCERPTS * _LEAST_EXCERPT:
            return list(range(count))
        skipped = (len(self.rows) - count) / _EXCERPTS
        return [number + math.floor((number * _EXCERPTS // count + 0.5) * skipped) for number in range(count)]

    def _gap_after(self, index: int) -> float:
        if index + 1 < len(self.rows):
            return self.rows[index + 1].at - self.rows[index].at
        return self.rows[-1].at / max(1, index)


def _scale(tokens: int, scale: float) -> int:
    return min(max(1, round(tokens * scale)), MOST_TOKENS)
