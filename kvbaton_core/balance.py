"""How many of a cluster's workers should read prompts, going by the work that its traffic has made lately."""

import math
from dataclasses import dataclass

from kvbaton_core.registry.interface import WorkerRecord

_USABLE_SHARE = 0.7  # of the token gap's target, and of the pages: traffic is uneven, so batches cannot average more
_MEMORY_SECONDS = 10
_PATIENCE_SECONDS = 5  # for which another ratio must have been better
_REST_SECONDS = 10  # after a move
_LEAST_LOAD = 0.2  # of the busier pool; below it, any ratio will do
_LEAST_RELIEF = 0.08  # of the busier pool's load


@dataclass(slots=True)
class Demand:
    """Seconds of one worker's time, had every request been split, and every batch full."""

    prefill: float = 0
    decode: float = 0

    def add(self, worker: WorkerRecord, tpot: float, prompt: int, cached: int, generated: int) -> None:
        rates, context = worker.step_cost, prompt + generated / 2
        computed = prompt - cached
        self.prefill += computed * (rates.prompt_token(prompt - computed / 2) + rates.base / worker.step_tokens)
        if per_stream := rates.gap(1, context) - rates.base:
            in_time = (_USABLE_SHARE * max(tpot, 2 * rates.base) - rates.base) / per_stream
            in_memory = _USABLE_SHARE * worker.page_count * worker.kv_format.block_size / context
            self.decode += max(0, generated - 1) * (per_stream + rates.base / max(1, min(in_time, in_memory)))

    def take(self) -> "Demand":
        taken, self.prefill, self.decode = Demand(self.prefill, self.decode), 0, 0
        return taken


class Balancer:
    def __init__(self, now: float) -> None:
        self.busy = Demand()
        """The workers that each kind of work has kept busy, on average."""
        self._noted_at = self._content_at = now

    def note(self, now: float, demand: Demand) -> None:
        """All that has come since the last call."""
        if (seconds := now - self._noted_at) > 0:
            weight, busy, self._noted_at = -math.expm1(-seconds / _MEMORY_SECONDS), self.busy, now
            busy.prefill += weight * (demand.prefill / seconds - busy.prefill)
            busy.decode += weight * (demand.decode / seconds - busy.decode)

    def advise(self, now: float, prefill: int, workers: int, bounds: tuple[int, int]) -> int:
        """The size for the prefill pool. It expects to be followed."""

        def load(size: int) -> float:
            # An empty pool's work falls on the other, where it is in the way.
            return max(self.busy.prefill / (size or 0.25), self.busy.decode / (workers - size or 0.25))

        best = min(range(bounds[0], bounds[1] + 1), key=load)
        if load(prefill) < _LEAST_LOAD or load(best) > (1 - _LEAST_RELIEF) * load(prefill):
            self._content_at = max(self._content_at, now)
        if now - self._content_at < _PATIENCE_SECONDS:
            return prefill
        self._content_at = now + _REST_SECONDS - _PATIENCE_SECONDS
        return best
