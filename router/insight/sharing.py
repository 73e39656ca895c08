"""Separates a request's own time on a worker from that of the requests that shared its forward passes."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kvbaton_core.rates import StepRates
from router.insight.record import Record

_MARGIN = 1.5  # on a worker's own forecast, which is a fit

_Span = tuple[float, float]


class _Spans:
    """Stretches of time, in which overlaps are found by bisection."""

    def __init__(self, spans: Sequence[_Span]) -> None:
        self._starts, self._ends = sorted(start for start, _ in spans), sorted(end for _, end in spans)

    def overlaps(self, span: _Span) -> int:
        return max(0, bisect_left(self._starts, span[1]) - bisect_right(self._ends, span[0]))


class Sharing:
    def __init__(self, records: Iterable[Record], workers: Mapping[str, dict[str, Any]], own_only: bool) -> None:
        self._workers, self._own_only = workers, own_only
        prompts: dict[str, list[Record]] = defaultdict(list)
        streams: dict[str, list[_Span]] = defaultdict(list)
        for record in records:
            if record.timings.prompt_ms and record.timings.prompt_n:
                prompts[record.timings.prefill_worker].append(record)
            if record.gaps:
                streams[record.timings.decode_worker].append(_decode_span(record))
        self._shares_ms = {id_: ms for own in prompts.values() for id_, ms in _divide_prefill(own).items()}
        self._prompts = {worker: _Spans([*map(_prefill_span, own)]) for worker, own in prompts.items()}
        self._streams = {worker: _Spans(spans) for worker, spans in streams.items()}

    def own_prefill_ms(self, record: Record) -> float:
        """Returns about how long the request's prefill would have taken with its worker to itself."""
        timings, share_ms = record.timings, self._shares_ms.get(record.unique_id, 0)
        worker = self._workers.get(timings.prefill_worker)
        if not worker or not (rates := StepRates(**worker["step_cost"])).per_token or not share_ms:
            return share_ms
        own_ms = min(timings.prompt_ms, max(share_ms, rates.base * 1000))
        streams = self._streams.get(worker["id"])
        if self._sees_all(worker["id"]) and not (streams and streams.overlaps(_prefill_span(record))):
            return own_ms
        steps = math.ceil(timings.prompt_n / worker["step_tokens"])
        alone = steps * rates.base + rates.prefill(timings.cache_n, record.prompt_tokens)
        return min(own_ms, _MARGIN * alone * 1000)

    def decoded_beside_prompts(self, record: Record) -> bool:
        prompts = self._prompts.get(record.timings.decode_worker)
        return prompts is not None and prompts.overlaps(_decode_span(record)) > 0

    def decoded_alone(self, record: Record) -> bool:
        """Returns whether the request is known to have had its decode worker to itself."""
        worker_id = record.timings.decode_worker
        if not (record.gaps and self._sees_all(worker_id)) or self.decoded_beside_prompts(record):
            return False
        return self._streams[worker_id].overlaps(_decode_span(record)) == 1

    def _sees_all(self, worker_id: str) -> bool:
        """Other tenants' requests may be hidden, and open ones have no record yet."""
        return not (self._own_only or self._workers.get(worker_id, {}).get("active_requests"))


def _divide_prefill(records: Sequence[Record]) -> dict[str, float]:
    """Divides each moment of one worker among the prompts then under way, by their tokens. Returns each one's ms."""
    changes: Counter[float] = Counter()
    for record in records:
        start, end = _prefill_span(record)
        changes[start] += record.timings.prompt_n
        changes[end] -= record.timings.prompt_n
    ms_per_token_until: dict[float, float] = {}
    tokens, previous, ms_per_token = 0, 0.0, 0.0
    for moment in sorted(changes):
        ms_per_token += (moment - previous) * 1000 / tokens if tokens else 0
        ms_per_token_until[moment], tokens, previous = ms_per_token, tokens + changes[moment], moment

    def share(record: Record) -> float:
        start, end = _prefill_span(record)
        return record.timings.prompt_n * (ms_per_token_until[end] - ms_per_token_until[start])

    return {record.unique_id: share(record) for record in records}


def _prefill_span(record: Record) -> _Span:
    return record.arrived_at + record.timings.queue_ms / 1000, record.arrived_at + record.timings.ttft_ms / 1000


def _decode_span(record: Record) -> _Span:
    start = _prefill_span(record)[1]
    return start, start + record.timings.predicted_ms / 1000
