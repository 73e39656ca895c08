"""An engine whose passes are matrix products, for timing the hand-off beside them."""

import time
from collections import deque
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any

import torch

from kvbaton_core.engine.interface import EngineStats, Report
from kvbaton_core.jobs import Job, JobEvent, Token
from kvbaton_core.kv.staging import StagedMemory
from kvbaton_core.rates import Pace
from scripts.gpu_check.device import Device

STREAMS = 32


@dataclass
class Pass:
    began: Any
    ended: Any
    prompt_tokens: int
    forecast_seconds: float
    tokens: list[JobEvent]
    collected_at: float = 0

    @property
    def seconds(self) -> float:
        return float(self.began.elapsed_time(self.ended)) / 1000


class MatmulEngine:
    """As much of an `Engine` as the loop and the meter use. A pass is a row of matrix products, and touches no pages.

    As with vLLM's asynchronous scheduling, a step launches one pass and then waits for the one before.
    """

    page_count = context = 1 << 20

    def __init__(self, device: Device, memory: StagedMemory) -> None:
        device.cuda.set_device(device.place)
        self.kv_format, self.kv_memory = memory.format, memory
        self.step_tokens = device.sizes.prompt_tokens
        self.pace = Pace()
        self.collected: list[Pass] = []
        self._device = device
        self._stats = EngineStats()
        self._jobs: dict[str, Job] = {}
        self._computed: dict[str, int] = {}
        self._in_flight: deque[Pass] = deque()
        rows, (inner, columns) = 2 * self.step_tokens + STREAMS, device.sizes.weight_shape
        self._inputs = torch.randn(rows, inner, dtype=device.dtype, device=device.place)
        self._outputs = torch.empty(rows, columns, dtype=device.dtype, device=device.place)
        # Together they are larger than any L2 cache, so a small pass is bound by memory, as a model's is.
        self._weights = [torch.randn(inner, columns, dtype=device.dtype, device=device.place) for _ in range(3)]
        self._products = max(1, round(device.sizes.step_seconds / self._time_product()))

    @property
    def passes_in_flight(self) -> int:
        return len(self._in_flight)

    def add(self, job: Job) -> None:
        self._jobs[job.id], self._computed[job.id] = job, 0

    def step(self, report: Report) -> bool:
        launches = bool(self._jobs)
        if launches:
            self._in_flight.append(self._launch())
        tokens: list[JobEvent] = []
        if len(self._in_flight) > launches:
            oldest = self._in_flight.popleft()
            oldest.ended.synchronize()
            oldest.collected_at, tokens = time.perf_counter(), oldest.tokens
            self.collected.append(oldest)
            self._stats.tokens_generated += len(tokens)
        report(tokens)
        return bool(self._in_flight or tokens)

    def touch_pages(self) -> bool:
        return False

    def take_cache_changes(self) -> dict[bytes, bool]:
        return {}

    def stats(self) -> EngineStats:
        return replace(self._stats)

    def reset_stats(self) -> None:
        self._stats = EngineStats()

    def close(self) -> None:
        self._weights.clear()

    def _launch(self) -> Pass:
        before, budget = self._stats.work, self.step_tokens
        tokens: list[JobEvent] = []
        for job in list(self._jobs.values()):
            start, length = self._computed[job.id], len(job.prompt)
            end = start + 1 if start >= length else min(length, start + budget)
            budget -= max(0, min(end, length) - start)
            self._stats.count_work(start, end, length, start)
            self._computed[job.id] = end
            if end >= length:
                finish_reason = job.sampling.finish_reason(0, end - length + 1)
                tokens.append(Token(job.id, 0, end - length, 0, finish_reason))
                if finish_reason:
                    del self._jobs[job.id], self._computed[job.id]
        self._stats.steps += 1
        prompt_tokens, pairs, streams, context = (
            now - then for now, then in zip(self._stats.work, before, strict=True)
        )
        forecast = self.pace.rates.step(prompt_tokens, pairs, streams, context)
        began = self._device.mark()
        self._multiply(prompt_tokens + streams, self._products)
        return Pass(began, self._device.mark(), prompt_tokens, forecast, tokens)

    def _multiply(self, rows: int, products: int) -> None:
        inputs, outputs = self._inputs[:rows], self._outputs[:rows]
        with self._device.cuda.stream(self._device.passes):
            for weights in islice(cycle(self._weights), products):
                torch.mm(inputs, weights, out=outputs)

    def _time_product(self, count: int = 30) -> float:
        self._multiply(STREAMS, count)  # the first ones choose kernels, and find the clocks low
        began = self._device.mark()
        self._multiply(STREAMS, count)
        ended = self._device.mark()
        ended.synchronize()
        return float(began.elapsed_time(ended)) / 1000 / count
