"""What one request would cost on one worker, in its own latency and in that of the streams already there.

A latency is counted as a share of its target, and weighs more the nearer it comes to it. So the cheapest placement
spends slack where there is most, and costs for reading and for writing can be added.
"""

import math

from router.scheduling.least_loaded import Candidate
from router.scheduling.load import USUAL_ANSWER_TOKENS, Load, Loads, Shape

_LEAST_ANSWER_TOKENS = 16
_WORK_WEIGHT = 8  # those that come later wait for this work too
_HANDOFF_STEPS = 4  # a reservation, the last import and the first token each wait for a step to end
_HANDOFF_SECONDS = 0.005


def _strain(share: float) -> float:
    return share + share**3


class Forecast:
    __slots__ = (
        *("_answer", "_backlog", "_gap", "_length", "_load", "_prompts", "_rates", "_tpot", "_ttft"),
        *("candidate", "next_gap", "read_cost", "streams", "work", "write_cost"),
    )

    def __init__(self, view: Loads[Load], request: Shape, candidate: Candidate) -> None:
        self.candidate = candidate
        load = self._load = view.workers[candidate.id]
        rates = self._rates = load.record.step_cost
        length = self._length = len(request.prompt)
        # The lengths of other answers are not known, so this one stands for them.
        self._answer = min(max(request.sampling.max_tokens, _LEAST_ANSWER_TOKENS), USUAL_ANSWER_TOKENS)
        # Targets that even an idle worker misses would rank nothing.
        self._ttft, self._tpot = view.ttft, rates.reachable_tpot(view.tpot)
        streams = self.streams = load.streams + load.others_streams
        self._prompts = load.prompts
        self._gap = rates.decode_step(streams, candidate.decode_load)
        # The first prompt in its queue is half read, on average.
        self._backlog = candidate.prefill_load * (1 - 0.5 / max(1, load.prompts)) * rates.prompt_token(length / 2)

        self.work = self.work_for(candidate.uncached_tokens)
        self.read_cost = self.cost_of_reading(self.work)
        added = request.choice_count
        self.next_gap = rates.decode_step(streams + added, candidate.decode_load + added * (length + self._answer))
        self.write_cost = (streams + added) * self._stream_cost(self.next_gap, self._backlog)
        self.write_cost -= streams * self._stream_cost(self._gap, self._backlog)

    @property
    def crowding(self) -> float:
        """Its token gap with this request's streams, as a share of the target."""
        return self.next_gap / self._tpot

    def work_for(self, uncached_tokens: int) -> float:
        return uncached_tokens * self._rates.prompt_token(self._length - uncached_tokens / 2)

    def cost_of_reading(self, work: float, delay: float = 0) -> float:
        """`delay` is a wait that takes none of the worker's time."""
        backlog, gap = self._backlog, self._gap
        first_token = max(delay, backlog) + work + self._steps_for(backlog + work) * gap
        # A decode worker is about to get a stream even if it has none.
        streams = self.streams + (self.candidate.role == "decode")
        harm = streams * (self._stream_cost(gap, backlog + work) - self._stream_cost(gap, backlog))
        return _strain(first_token / self._ttft) + _WORK_WEIGHT * work / self._ttft + harm

    def shipping_seconds(self, tokens: int) -> float:
        """To this worker. A link that is not measured yet is taken to be fast."""
        record = self._load.record
        size_bytes = record.kv_format.size_bytes(tokens)
        return size_bytes / record.link_bytes_per_second if record.link_bytes_per_second else 0.0

    def cost_of_taking_over(self, reader: "Forecast") -> float:
        """KV that arrives after the first token delays the second. Prompts ahead of this one fall as far behind."""
        tokens = self.candidate.uncached_tokens
        shipping, last_chunk = self.shipping_seconds(tokens), min(tokens, reader._load.record.step_tokens)
        if self.candidate.kv_format.direct:  # nothing leaves until the whole prompt is computed
            last_chunk = tokens
        late = max(self.shipping_seconds(last_chunk), (shipping - reader.work) * (1 + reader._prompts))
        pause = late + _HANDOFF_STEPS * self._rates.base + _HANDOFF_SECONDS
        return _strain((self.next_gap + pause / self._answer) / self._tpot) - _strain(self.next_gap / self._tpot)

    def seconds_to_fetch(self, holder: "Forecast") -> float:
        """The part of the prompt that `holder` has cached and this worker lacks."""
        if not self._load.record.link_bytes_per_second:
            return math.inf
        tokens = self.candidate.uncached_tokens - holder.candidate.uncached_tokens
        # It overtakes the holder's prompts after the step under way. This worker's own would have come first anyway.
        step_under_way = min(holder._backlog, holder._most_work_in_a_step(paced=bool(holder.streams)))
        steps = _HANDOFF_STEPS / 2 * (holder._gap + self._gap)
        return step_under_way + self.shipping_seconds(tokens) + steps + _HANDOFF_SECONDS

    def _most_work_in_a_step(self, paced: bool) -> float:
        record, rates, depth = self._load.record, self._rates, self._length / 2
        tokens = record.step_tokens
        if paced and record.gap_growth:
            tokens = min(tokens, rates.chunk(rates.prefill_allowance(self._gap, record.gap_growth, self._tpot), depth))
        return tokens * rates.prompt_token(depth)

    def _steps_for(self, work: float) -> float:
        """Streams keep the chunks small only for as long as they last."""
        steps = 0.0
        if self.streams:
            chunk = self._most_work_in_a_step(paced=True)
            steps = min(work / chunk, self._answer * (1 + self._prompts))
            work -= steps * chunk
        return max(1.0, steps + work / self._most_work_in_a_step(paced=False))

    def _stream_cost(self, gap: float, work: float) -> float:
        """Of one stream that shares the worker with so much reading. Pacing caps what that adds to each token."""
        added = work / self._answer
        if growth := self._load.record.gap_growth:
            added /= 1 + added / self._rates.prefill_allowance(gap, growth, self._tpot)
        return _strain((gap + added) / self._tpot)
