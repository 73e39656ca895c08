"""Sizes the prefill and decode pools from the work that recent traffic has made."""

import math
from dataclasses import dataclass

from kvbaton_core.registry.interface import WorkerRecord

_USABLE_SHARE = 0.7  # of the TPOT target, and of the pages: traffic is uneven, so batches cannot average more
_MEMORY_REQUESTS = 400  # enough to tell the mix to within a few percent
_MEMORY_SECONDS = (2, 10)
_LEAST_LOAD = 0.2  # of the busier pool; below it, any ratio will do
_LEAST_RELIEF = 0.08  # of the busier pool's load
_EVIDENCE = 0.1  # the relief beyond that, kept up for the length of the memory, that calls for a move
_EMPTY_POOL_WORKERS = 0.25  # an empty pool's work falls on the other, where it is in the way


@dataclass(slots=True)
class Demand:
    """Prefill and decode work in seconds of one worker's time, had every request been split, and every batch full."""

    prefill: float = 0
    decode: float = 0
    requests: float = 0
    whole: float = 0
    """The work of requests that cannot be split, for the placement or the KV's format. No ratio would ease it."""
    refused: float = 0
    """Requests that were turned away for lack of capacity. Their work is in none of the other figures."""
    missed: float = 0
    """Requests that were answered, but outside the TTFT or the TPOT target."""

    @property
    def figures(self) -> tuple[float, float, float, float, float, float]:
        return self.prefill, self.decode, self.requests, self.whole, self.refused, self.missed

    def add(
        self, prefill: float, decode: float, requests: float, whole: float = 0, refused: float = 0, missed: float = 0
    ) -> None:
        self.prefill += prefill
        self.decode += decode
        self.requests += requests
        self.whole += whole
        self.refused += refused
        self.missed += missed

    def take_all(self) -> "Demand":
        """Returns the demand so far, and starts again from nothing."""
        taken = Demand(*self.figures)
        self.prefill = self.decode = self.requests = self.whole = self.refused = self.missed = 0
        return taken

    def take(self) -> tuple[float, float, float]:
        """Returns the part of `take_all` that sets the ratio of the pools, which a supervisor of any release reads."""
        return self.take_all().figures[:3]


def prefill_seconds(worker: WorkerRecord, prompt_tokens: int, uncached: int) -> float:
    """Returns the worker time that a prompt's uncached tokens take, in full steps."""
    rates, mean_depth = worker.step_cost, prompt_tokens - uncached / 2
    return uncached * (rates.prompt_token(mean_depth) + rates.base / worker.step_tokens)


def colocated_prefill_seconds(worker: WorkerRecord, tpot: float, prompt_tokens: int, uncached: int) -> float:
    """Returns the worker time that a prompt's uncached tokens take, in steps that are short enough for TPOT."""
    rates = worker.step_cost
    step = rates.reachable_tpot(tpot)
    prefill_share = 1 - (rates.base - rates.free_prefill(0)) / step
    paced = rates.prefill(prompt_tokens - uncached, prompt_tokens) / prefill_share
    return max(paced, prefill_seconds(worker, prompt_tokens, uncached))


def decode_token_seconds(worker: WorkerRecord, tpot: float, context: int) -> float:
    """Returns the worker time that one output token takes, in the largest batch that TPOT and the pages allow."""
    rates = worker.step_cost
    if not (per_stream := rates.decode_step(1, context) - rates.base):
        return 0
    batch_within_tpot = (_USABLE_SHARE * rates.reachable_tpot(tpot) - rates.base) / per_stream
    batch_within_pages = _USABLE_SHARE * worker.page_count * worker.kv_format.block_size / context
    return per_stream + rates.base / max(1, min(batch_within_tpot, batch_within_pages))


class Balancer:
    """Advises on the prefill pool's size. A large gain moves workers at once, and a small one only if it lasts."""

    def __init__(self, now: float) -> None:
        self.busy = Demand()
        """The moving average of the demand per second, so `prefill` and `decode` count busy workers."""
        self._noted_at = self._advised_at = now
        self._evidence = 0.0

    def note(self, now: float, prefill: float, decode: float, requests: float) -> None:
        """Adds the demand since the last call to the moving average."""
        if (seconds := now - self._noted_at) > 0:
            busy, weight, self._noted_at = self.busy, -math.expm1(-seconds / self._memory_seconds), now
            pairs = (prefill, busy.prefill), (decode, busy.decode), (requests, busy.requests)
            busy.add(*(weight * (new / seconds - mean) for new, mean in pairs))

    def advise(self, now: float, prefill: int, workers: int, bounds: tuple[int, int]) -> int:
        """Returns the size for the prefill pool. Advising a move resets the evidence, so the caller must follow it."""
        if not bounds[0] <= prefill <= bounds[1]:  # after a drain, or a rollout of other bounds
            return min(max(prefill, bounds[0]), bounds[1])

        def load(size: int) -> float:
            prefill_size, decode_size = size or _EMPTY_POOL_WORKERS, workers - size or _EMPTY_POOL_WORKERS
            return max(self.busy.prefill / prefill_size, self.busy.decode / decode_size)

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
