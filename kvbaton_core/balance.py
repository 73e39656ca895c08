"""How many of a cluster's workers should read prompts, going by the work that its traffic has made lately."""

import math
from dataclasses import dataclass

from kvbaton_core.registry.interface import WorkerRecord

_USABLE_SHARE = 0.7  # of the token gap's target, and of the pages: traffic is uneven, so batches cannot average more
_MEMORY_REQUESTS = 400  # enough to tell the mix to within a few percent
_MEMORY_SECONDS = (2, 10)
_LEAST_LOAD = 0.2  # of the busier pool; below it, any ratio will do
_LEAST_RELIEF = 0.08  # of the busier pool's load
_EVIDENCE = 0.1  # the relief beyond that, kept up for the length of the memory, that calls for a move


@dataclass(slots=True)
class Demand:
    """Seconds of one worker's time, had every request been split, and every batch full.

    Work on a worker whose KV cannot be moved counts for nothing: it serves whole requests in either pool, so no other
    ratio would ease it.
    """

    prefill: float = 0
    decode: float = 0
    requests: float = 0

    def add(self, prefill: float, decode: float, requests: float) -> None:
        self.prefill += prefill
        self.decode += decode
        self.requests += requests

    def take(self) -> tuple[float, float, float]:
        taken, self.prefill, self.decode, self.requests = (self.prefill, self.decode, self.requests), 0, 0, 0
        return taken


def prefill_seconds(worker: WorkerRecord, prompt_tokens: int, uncached: int) -> float:
    if worker.kv_format.immovable:
        return 0
    rates = worker.step_cost
    return uncached * (rates.prompt_token(prompt_tokens - uncached / 2) + rates.base / worker.step_tokens)


def decode_token_seconds(worker: WorkerRecord, tpot: float, context: int) -> float:
    """One token."""
    rates = worker.step_cost
    if worker.kv_format.immovable or not (per_stream := rates.decode_step(1, context) - rates.base):
        return 0
    in_time = (_USABLE_SHARE * rates.reachable_tpot(tpot) - rates.base) / per_stream
    in_memory = _USABLE_SHARE * worker.page_count * worker.kv_format.block_size / context
    return per_stream + rates.base / max(1, min(in_time, in_memory))


class Balancer:
    """A large gain moves workers at once, and a small one only if it lasts."""

    def __init__(self, now: float) -> None:
        self.busy = Demand()
        """For each second, on average. So its first two figures count workers."""
        self._noted_at = self._advised_at = now
        self._evidence = 0.0

    def note(self, now: float, prefill: float, decode: float, requests: float) -> None:
        """The demand since the last call."""
        if (seconds := now - self._noted_at) > 0:
            busy, weight, self._noted_at = self.busy, -math.expm1(-seconds / self._memory_seconds), now
            pairs = (prefill, busy.prefill), (decode, busy.decode), (requests, busy.requests)
            busy.add(*(weight * (new / seconds - mean) for new, mean in pairs))

    def advise(self, now: float, prefill: int, workers: int, bounds: tuple[int, int]) -> int:
        """The size for the prefill pool. It expects to be followed."""
        if not bounds[0] <= prefill <= bounds[1]:  # after a drain, or a rollout of other bounds
            return min(max(prefill, bounds[0]), bounds[1])

        def load(size: int) -> float:
            # An empty pool's work falls on the other, where it is in the way.
            return max(self.busy.prefill / (size or 0.25), self.busy.decode / (workers - size or 0.25))

        best = min(range(bounds[0], bounds[1] + 1), key=load)
        relief = 1 - load(best) / load(prefill) if load(prefill) >= _LEAST_LOAD else 0
        seconds, self._advised_at = min(now - self._advised_at, 1), now
        self._evidence = max(0, self._evidence + (relief - _LEAST_RELIEF) * seconds / self._memory_seconds)
        if self._evidence < _EVIDENCE:
            return prefill
        self._evidence = 0
        return best

    @property
    def _memory_seconds(self) -> float:
        least, most = _MEMORY_SECONDS
        return max(least, _MEMORY_REQUESTS / max(self.busy.requests, _MEMORY_REQUESTS / most))
