"""What one request would cost on one worker, in its own latency and in that of the streams already there.

A latency is counted as a share of its target, and weighs more the nearer it comes to it. So the cheapest placement
spends slack where there is most, and costs for prefill and for decode can be added. "Work" is seconds of prefill.
"""

import math

from router.scheduling.interface import Candidate, RequestShape
from router.scheduling.load import USUAL_ANSWER_TOKENS, ClusterLoad, WorkerLoad

_LEAST_ANSWER_TOKENS = 16
_WORK_WEIGHT = 8  # those that come later wait for this work too
_CROWDED_TPOT, _CROWDED_PAGES = 0.7, 0.55  # the rest is for prefill and for bursts
_NEARLY_IDLE_STEP = 1.6  # times an empty step
_HANDOFF_STEPS = 4  # a reservation, the last import and the first token each wait for a step to end
_HANDOFF_SECONDS = 0.005
_COPY_WEIGHT = 0.5  # of the work of a prefix: a second copy pushes another prefix out of the cache, which may be missed


def _latency_cost(share_of_target: float) -> float:
    return share_of_target + share_of_target**3


def _latency_slope(share_of_target: float) -> float:
    return 1 + 3 * share_of_target**2


class Forecast:
    def __init__(self, cluster: ClusterLoad[WorkerLoad], request: RequestShape, candidate: Candidate) -> None:
        self.candidate = candidate
        load = self._load = cluster.workers[candidate.id]
        rates = self._rates = load.record.step_cost
        length = self._length = len(request.prompt)
        # The lengths of other answers are not known, so this one stands for them.
        self._answer = min(max(request.sampling.max_tokens, _LEAST_ANSWER_TOKENS), USUAL_ANSWER_TOKENS)
        # Targets that even an idle worker misses would rank nothing.
        self._ttft, self._tpot = cluster.ttft, rates.reachable_tpot(cluster.tpot)
        streams = self.streams = load.streams + load.others_streams
        self._step = rates.decode_step(streams, candidate.decode_load)
        self._token_seconds = rates.prompt_token(length / 2)
        self._step_allowance = self._allowance(self._step)
        share_left = 1 - 0.5 / max(1, load.prompts)  # the first prompt in its queue is half done, on average
        self._backlog = candidate.prefill_load * share_left * self._token_seconds
        self._cost_of_a_stream = self._stream_cost(self._step, self._step_allowance, self._backlog)

        self.work = self.work_for(candidate.tokens_to_compute)
        # A restore waits for the step under way, to reserve its pages.
        self.restore_seconds = candidate.restore_seconds + self._step if candidate.saved_tokens else 0.0
        added = request.choice_count
        self._next_step = rates.decode_step(streams + added, candidate.decode_load + added * (length + self._answer))
        next_cost = self._stream_cost(self._next_step, self._allowance(self._next_step), self._backlog)
        self.decode_cost = (streams + added) * next_cost - streams * self._cost_of_a_stream

    @property
    def is_crowded(self) -> bool:
        """Whether the request would take the worker near its TPOT target, or near the end of its pages."""
        record = self._load.record
        kv_tokens = self._load.kv_load + self._load.others_decode_load + self._length
        pages_share = kv_tokens / (record.page_count * record.kv_format.block_size)
        return self._tpot_share >= _CROWDED_TPOT or pages_share >= _CROWDED_PAGES

    @property
    def is_nearly_idle(self) -> bool:
        """Whether its steps, with this request's streams, are still mostly a read of the weights."""
        return self._next_step < _NEARLY_IDLE_STEP * self._rates.base

    @property
    def _tpot_share(self) -> float:
        """The worker's TPOT with this request's streams, as a share of the target."""
        return self._next_step / self._tpot

    def prefill_share(self, tokens: float) -> float:
        """Returns the share of a request's time on this worker that goes to prefill, if that has so many tokens."""
        prefill = tokens * self._token_seconds
        return prefill / (prefill + self._answer * (self._next_step - self._step))

    def work_for(self, uncached_tokens: float) -> float:
        return uncached_tokens * self._rates.prompt_token(self._length - uncached_tokens / 2)

    def prefill_cost(self, work: float, delay: float = 0) -> float:
        """Returns the cost of prefilling here. `delay` is a wait that takes none of the worker's time."""
        backlog, step = self._backlog, self._step
        steps = self._steps_for(backlog + work)
        hidden = min(backlog + work, steps * self._rates.free_prefill(self.streams))
        ttft = max(delay, backlog) + work + steps * step - hidden
        # A decode worker is about to get a stream even if it has none.
        streams = self.streams + (self.candidate.role == "decode")
        harm = streams * (self._stream_cost(step, self._step_allowance, backlog + work) - self._cost_of_a_stream)
        later_prompts = _WORK_WEIGHT * work / self._ttft * _latency_slope(backlog / self._ttft)
        return _latency_cost(ttft / self._ttft) + later_prompts + harm

    def restore_cost(self) -> float:
        """Returns the cost of a restore to later prompts, which wait for the same disk."""
        return _WORK_WEIGHT * self.candidate.restore_seconds / self._ttft

    def copy_cost(self, warmest: "Forecast") -> float:
        """Returns the cost of receiving the part of the prompt that `warmest` has cached and this worker lacks."""
        copied_work = max(0.0, self.work - self.work_for(warmest.candidate.tokens_to_compute))
        return _COPY_WEIGHT * _WORK_WEIGHT * copied_work / self._ttft

    def transfer_seconds(self, tokens: int) -> float:
        """Returns the time for KV to reach this worker. A link that is not measured yet is taken to be fast."""
        record = self._load.record
        size_bytes = record.kv_format.size_bytes(tokens)
        return size_bytes / record.link_bytes_per_second if record.link_bytes_per_second else 0.0

    def handoff_cost(self, prefill: "Forecast") -> float:
        """Returns the cost of a hand-off to this worker: KV that arrives after the first token delays the second."""
        tokens = self.candidate.uncached_tokens
        last_chunk = min(tokens, prefill._load.record.step_tokens)
        if self.candidate.kv_format.direct:  # nothing leaves until the whole prompt is computed
            last_chunk = tokens
        # On a link slower than prefill, each prompt ahead of this one falls as far behind.
        link_lag = (self.transfer_seconds(tokens) - prefill.work) * (1 + prefill._load.prompts)
        pause = max(self.transfer_seconds(last_chunk), link_lag) + _HANDOFF_STEPS * self._rates.base + _HANDOFF_SECONDS
        own = _latency_cost((self._next_step + pause / self._answer) / self._tpot) - _latency_cost(self._tpot_share)
        # It also holds the link, and pages at both ends, which matters once prompts queue.
        return own + (_WORK_WEIGHT * self.transfer_seconds(tokens) / self._ttft if prefill._load.prompts else 0)

    def seconds_to_fetch(self, source: "Forecast") -> float:
        """Returns the time to fetch the part of the prompt that `source` has cached or saved, and this worker lacks."""
        if not self._load.record.link_bytes_per_second:
            return math.inf
        tokens = self.candidate.uncached_tokens - source.candidate.tokens_to_compute
        # A fetch has priority over the source's prompts. This worker's own would have come first anyway.
        step_under_way = min(source._backlog, source._most_work_in_a_step(paced=bool(source.streams)))
        steps = _HANDOFF_STEPS / 2 * (source._step + self._step)
        return source.restore_seconds + step_under_way + self.transfer_seconds(tokens) + steps + _HANDOFF_SECONDS

    def _allowance(self, step: float) -> float:
        """Returns the time that prefill may add to a step, once this request's prompt has joined the queue."""
        load = self._load
        if not (growth := load.record.gap_growth):
            return math.inf
        return self._rates.prefill_allowance(step, growth, self._tpot, load.prompts + 1)

    def _most_work_in_a_step(self, paced: bool) -> float:
        record = self._load.record
        tokens = record.step_tokens
        if paced and record.gap_growth:
            tokens = min(tokens, self._rates.tokens_within(self._step_allowance, self._length / 2, self.streams))
        return tokens * self._token_seconds

    def _steps_for(self, work: float) -> float:
        """Returns the steps that so much prefill takes. Its chunks are small only for as long as the streams last."""
        steps = 0.0
        if self.streams:
            work_per_step = self._most_work_in_a_step(paced=True)
            steps = min(work / work_per_step, self._answer * (1 + self._load.prompts))
            work -= steps * work_per_step
        return max(1.0, steps + work / self._most_work_in_a_step(paced=False))

    def _stream_cost(self, step: float, allowance: float, work: float) -> float:
        """Returns the cost of one stream that shares the worker with so much prefill, whose chunks are paced."""
        added = work / self._answer
        added /= 1 + added / allowance
        return _latency_cost((step + added) / self._tpot)
