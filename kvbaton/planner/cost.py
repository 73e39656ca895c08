"""How long a worker takes over a step, and a link over a transfer. Times are in seconds."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kvbaton_core.rates import StepRates


@dataclass(frozen=True, slots=True)
class Curve:
    """A piecewise linear curve. It is flat before the first point, and keeps its last slope after the last."""

    sizes: tuple[float, ...]
    seconds: tuple[float, ...]

    def __call__(self, size: float) -> float:
        sizes, seconds = self.sizes, self.seconds
        if size <= sizes[0]:
            return seconds[0]
        if len(sizes) == 1:
            return seconds[0] * size / sizes[0]
        right = min(bisect_left(sizes, size), len(sizes) - 1)
        slope = (seconds[right] - seconds[right - 1]) / (sizes[right] - sizes[right - 1])
        return seconds[right] + (size - sizes[right]) * (slope if size <= sizes[right] else max(slope, 0.0))


@dataclass(frozen=True, slots=True)
class StepCost:
    prompts: Curve
    """The time of a prefill step, by its tokens, attention aside."""
    per_pair: float
    """A prompt token's attention to one earlier token."""
    streams: Curve
    """The time of a decode step, by its streams, attention aside."""
    per_context_token: float
    """A stream's attention to one earlier token."""

    def seconds(self, prompt_tokens: float = 0, pairs: float = 0, streams: float = 0, context: float = 0) -> float:
        """Returns the time of one step. `context` is summed over the streams."""
        attention = pairs * self.per_pair + context * self.per_context_token
        if not streams:
            return self.prompts(prompt_tokens) + attention
        alone = self.streams(streams)
        if not prompt_tokens:
            return alone + attention
        # Streams ride along as further rows, and keep what they cost beyond a row, such as logits and sampling.
        return self.prompts(prompt_tokens + streams) + max(0.0, alone - self.prompts(streams)) + attention

    def rates(self, step_tokens: int) -> StepRates:
        """Returns the rates for placing and pacing a simulated worker. Unlike a real one's, they have no overlap."""
        lone, tokens = self.streams(1), max(step_tokens, 2)
        batch = next((size for size in (8, 32, 128, 512) if self.streams(size) >= 2 * lone), 1024)
        per_stream = min(max(self.streams(batch) - lone, lone / 100) / (batch - 1), lone / 2)
        per_token = max(self.prompts(tokens) - lone, self.prompts(tokens) / 10) / (tokens - 1)
        return StepRates(lone - per_stream, per_token, self.per_pair, per_stream, self.per_context_token)


@dataclass(frozen=True, slots=True)
class LinkCost:
    bytes_per_second: float
    latency: float = 0.0
    measured: bool = False

    def seconds(self, size_bytes: float) -> float:
        return self.latency + size_bytes / self.bytes_per_second


def attention_pairs(start: float, count: float) -> float:
    """Returns the query-key pairs for `count` tokens that follow `start` others. Each attends to itself too."""
    return count * (start + (count + 1) / 2)


@dataclass(frozen=True, slots=True)
class Timing:
    """One measurement, of a step or of several in a row."""

    steps: tuple[tuple[float, float], ...]
    """Each step's prompt tokens and pairs, or its streams and their context."""
    seconds: float


def fit_steps(prefills: Sequence[Timing], decodes: Sequence[Timing]) -> StepCost:
    return StepCost(*_fit(prefills), *_fit(decodes))


def fit_link(transfers: Sequence[tuple[float, float]]) -> LinkCost:
    """Fits a bandwidth and a latency to pairs of bytes and seconds."""
    sizes, seconds = np.array(transfers, dtype=float).T
    if len(set(sizes)) > 1:
        slope, latency = np.polyfit(sizes, seconds, 1)
        if slope > 0 and latency >= 0:
            return LinkCost(float(1 / slope), float(latency), measured=True)
    return LinkCost(float(sizes.sum() / seconds.sum()), measured=True)


def _fit(timings: Sequence[Timing]) -> tuple[Curve, float]:
    """Fits a curve and attention's cost, by least squares on relative errors.

    Attention's cost shows only where steps of one size differ in it.
    """
    sizes = sorted({size for timing in timings for size, _ in timing.steps})
    terms = np.zeros((len(timings), len(sizes) + 1))
    for row, timing in zip(terms, timings, strict=True):
        for size, attention in timing.steps:
            row[sizes.index(size)] += 1 / timing.seconds
            row[-1] += attention / timing.seconds
    scale = np.maximum(np.linalg.norm(terms, axis=0), np.finfo(float).tiny)
    solution, _, rank, _ = np.linalg.lstsq(terms / scale, np.ones(len(timings)), rcond=1e-9)
    solution /= scale
    if rank <= len(sizes) or solution.min() < 0:
        solution = np.append(np.linalg.lstsq(terms[:, :-1], np.ones(len(timings)))[0], 0.0)
    return _smooth(sizes, list(map(float, solution[:-1]))), float(solution[-1])


def _smooth(sizes: list[float], seconds: list[float]) -> Curve:
    """Returns a curve with points added along a log-log cubic, since cost bends where steps become compute-bound."""
    if len(sizes) < 3 or min(seconds) <= 0:
        return Curve(tuple(sizes), tuple(seconds))
    x, y = np.log(sizes), np.log(seconds)
    slopes, points = np.gradient(y, x, edge_order=2), list(zip(sizes, seconds, strict=True))
    for left in range(len(sizes) - 2):  # the last piece stays straight, since its slope carries on beyond it
        width, rise = x[left + 1] - x[left], y[left + 1] - y[left]
        for share in (0.25, 0.5, 0.75):
            bend = (1 - share) * (slopes[left] * width - rise) - share * (slopes[left + 1] * width - rise)
            climbed = np.clip(share * rise + share * (1 - share) * bend, min(0, rise), max(0, rise))
            points.append((float(np.exp(x[left] + share * width)), float(np.exp(y[left] + climbed))))
    return Curve(*zip(*sorted(points), strict=True))
