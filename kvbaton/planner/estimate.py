"""What a layout could serve if traffic came evenly and never queued. The search starts here, and prunes by it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Self

from kvbaton.planner.cost import attention_pairs
from kvbaton.planner.hardware.shard import MeanLengths
from kvbaton.planner.layout import Layout, WorkerKind
from kvbaton.workloads.workload import Request, cached_tokens

_BATCH_STEP = 1.05


@dataclass(frozen=True, slots=True)
class MeanRequest:
    """The work of a workload's mean request, with an unlimited prefix cache."""

    prompt_tokens: float
    pairs: float
    steps: float
    context: float
    """A stream's context length, averaged over all the decode steps of all streams."""
    own_context: float
    """The part of that which it shares with no other."""
    too_long: float = 0.0
    """The share of requests that a worker's context does not hold, which count for no work."""

    @classmethod
    def of(cls, requests: Sequence[Request], block_tokens: float | None, most_tokens: int) -> Self:
        prompt_tokens = pairs = steps = context = shared = 0.0
        for (_, prompt, answer, _), cached in zip(requests, cached_tokens(requests, block_tokens), strict=True):
            if prompt + answer <= most_tokens:
                prompt_tokens += prompt - cached
                pairs += attention_pairs(cached, prompt - cached)
                steps += answer - 1
                context += (answer - 1) * (prompt + answer / 2)
                shared += (answer - 1) * cached
        count, each_step = len(requests), max(steps, 1)
        return cls(
            max(prompt_tokens / count, 1),
            pairs / count,
            steps / count,
            context / each_step,
            (context - shared) / each_step,
            sum(request.input_tokens + request.output_tokens > most_tokens for request in requests) / count,
        )

    @property
    def lengths(self) -> MeanLengths:
        depth = self.pairs / self.prompt_tokens
        return MeanLengths(self.prompt_tokens, depth, self.context or depth + self.prompt_tokens / 2)


def even_rate(layout: Layout, request: MeanRequest, tpot: float = math.inf) -> float:
    """Returns the requests/s that the layout serves if they come evenly. Without `tpot`, it is the saturation rate."""
    if layout.placement == "colocated":
        return layout.decode * colocated_rate(layout.decode_kind, request, tpot)
    prefill, decode = prefill_rate(layout.prefill_kind, request), decode_rate(layout.decode_kind, request, tpot)
    split = min(layout.prefill * prefill, layout.decode * decode)
    if layout.placement == "split":
        return split
    pools = (layout.prefill, layout.prefill_kind), (layout.decode, layout.decode_kind)
    return max(split, sum(workers * colocated_rate(kind, request, tpot) for workers, kind in pools))


@lru_cache(maxsize=256)
def prefill_rate(kind: WorkerKind, request: MeanRequest) -> float:
    per_token = min(kind.cost.seconds(size) / size for size in _sizes(kind.step_tokens))
    return min(1 / (request.prompt_tokens * per_token + request.pairs * kind.cost.per_pair), link_rate(kind, request))


def decode_rate(kind: WorkerKind, request: MeanRequest, tpot: float) -> float:
    return min(_best_rate(_decoding(kind, request), tpot), link_rate(kind, request))


def colocated_rate(kind: WorkerKind, request: MeanRequest, tpot: float) -> float:
    return _best_rate(_colocated(kind, request), tpot) if request.steps else prefill_rate(kind, request)


def open_streams(layout: Layout, request: MeanRequest, rate: float) -> float:
    if layout.placement == "auto":  # any worker may decode
        alike = Layout.colocated(layout.decode, layout.decode_kind)
        return open_streams(alike, request, rate * alike.devices / layout.devices) * layout.devices / alike.devices
    points = (_decoding if layout.is_split else _colocated)(layout.decode_kind, request)
    enough = (point for point in points if layout.decode * point.rate >= 0.999 * rate)
    return layout.decode * next(enough, points[-1]).streams


class _Point(NamedTuple):
    """One worker, with a steady batch."""

    streams: float
    step_seconds: float
    rate: float


def _best_rate(points: list[_Point], tpot: float) -> float:
    return max(point.rate for point in points if point.step_seconds <= tpot or point.streams == 1)


@lru_cache(maxsize=256)
def _decoding(kind: WorkerKind, request: MeanRequest) -> list[_Point]:
    steps = [
        (streams, kind.cost.seconds(0, 0, streams, streams * request.context)) for streams in _batches(kind, request)
    ]
    return [_Point(streams, step, streams / (step * max(request.steps, 1e-9))) for streams, step in steps]


@lru_cache(maxsize=256)
def _colocated(kind: WorkerKind, request: MeanRequest) -> list[_Point]:
    points, cost = [], kind.cost
    for streams in _batches(kind, request):
        budget, context = max(1.0, kind.step_tokens - streams * kind.streams_use_budget), streams * request.context
        # The steps that a request accounts for may each have a share of its prompt, or some of them a full budget.
        full = request.prompt_tokens / budget
        steps = max(request.steps / streams, full)
        spread = steps * cost.seconds(request.prompt_tokens / steps, 0, streams, context)
        full_step, decode_step = cost.seconds(budget, 0, streams, context), cost.seconds(0, 0, streams, context)
        bunched = full * full_step + (steps - full) * decode_step
        seconds = min(spread, bunched) + request.pairs * cost.per_pair
        points.append(_Point(streams, seconds / steps, 1 / seconds))
    return points


def link_rate(kind: WorkerKind, request: MeanRequest) -> float:
    return kind.link.bytes_per_second / (request.prompt_tokens * kind.kv_bytes_per_token)


def _batches(kind: WorkerKind, request: MeanRequest) -> Iterator[float]:
    return _sizes(min(kind.kv_tokens / max(request.own_context, 1), kind.max_running or math.inf))


def _sizes(most: float) -> Iterator[float]:
    size = 1.0
    while size < most:
        yield size
        size *= _BATCH_STEP
    yield max(most, 1.0)
