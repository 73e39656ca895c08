"""Times the copies and the step meter beside a busy engine."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from itertools import cycle
from typing import Literal, cast

import numpy as np

from kvbaton_core.engine.interface import Engine
from kvbaton_core.engine.loop import EngineLoop
from kvbaton_core.jobs import FinishReason, Job, JobEvent, Sampling, Token
from kvbaton_core.kv.memory import PageSpan
from kvbaton_core.kv.staging import StagedMemory
from scripts.gpu_check.device import CHUNKS_IN_FLIGHT, Device, Sizes, pages_in_chunk, span_of
from scripts.gpu_check.lines import Line, judged
from scripts.gpu_check.matmul_engine import STREAMS, MatmulEngine, Pass

MOST_IDLE_SHARE = 0.03
MOST_STEP_GROWTH = 1.25
MOST_FORECAST_ERROR = 0.10


class Copier:
    """Moves chunks in one direction as fast as it can, with several in flight."""

    def __init__(self, memory: StagedMemory, loop: EngineLoop, direction: Literal["export", "import"]) -> None:
        self._memory, self._loop, self._direction = memory, loop, direction
        self.bytes_per_second = 0.0

    async def run(self, enough: Callable[[int], bool]) -> None:
        """Copies until `enough`, given the number of chunks so far, says to stop."""
        count, chunks, began = pages_in_chunk(self._memory.format), 0, time.perf_counter()

        async def keep_copying(span: PageSpan) -> None:
            nonlocal chunks
            while True:
                await self._copy(span)
                if enough(chunks := chunks + 1):
                    return

        spans = [span_of(range(place * count, (place + 1) * count)) for place in range(CHUNKS_IN_FLIGHT)]
        await asyncio.gather(*map(keep_copying, spans))
        self.bytes_per_second = chunks * self._memory.format.shard_chunk_bytes / (time.perf_counter() - began)

    async def _copy(self, span: PageSpan) -> None:
        if self._direction == "export":
            await self._memory.read(span)
        else:
            await self._memory.write(span, self._memory.buffers_for(span, self._memory.size_bytes(span)))
            self._loop.submit_import(lambda engine: None)  # where a decode worker commits the chunk

    def __str__(self) -> str:
        return f"{self.bytes_per_second / 1e9:.1f} GB/s"


def new_jobs(count: int, prompt_tokens: int, answer_tokens: int) -> list[Job]:
    return [Job(secrets.token_hex(8), [0] * prompt_tokens, Sampling(answer_tokens)) for _ in range(count)]


async def run_jobs(loop: EngineLoop, jobs: list[Job], copier: Copier | None = None) -> list[Pass]:
    """Returns the passes up to the end of the last job. The copier runs all the while."""
    engine, finished = cast(MatmulEngine, loop.engine), asyncio.Event()

    def add_all(_: Engine) -> None:
        engine.collected = []
        for job in jobs:
            engine.add(job)

    def listen(events: list[JobEvent]) -> None:
        if any(isinstance(event, Token) and event.finish_reason == FinishReason.LENGTH for event in events):
            finished.set()

    loop.listen(jobs[-1].id, listen)
    loop.submit(add_all)
    if copier:
        await copier.run(lambda chunks: finished.is_set() or loop.stopped.is_set())
    ends = [asyncio.create_task(event.wait()) for event in (finished, loop.stopped)]
    await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    for end in ends:
        end.cancel()
    if not finished.is_set():
        raise RuntimeError("the engine failed, and its error is on standard error")
    return engine.collected[:]


def idle_share(passes: Sequence[Pass]) -> float:
    """Returns the share of the time, from the first pass to the last, in which none was running."""
    whole_seconds = float(passes[0].began.elapsed_time(passes[-1].ended)) / 1000
    return 1 - sum(each.seconds for each in passes) / whole_seconds


def judge_export(alone: Sequence[Pass], exporting: Sequence[Pass], rate: str) -> Line:
    slowdown = np.median([each.seconds for each in exporting]) / np.median([each.seconds for each in alone])
    return judged(
        idle_share(exporting) <= MOST_IDLE_SHARE,
        "idle share while exporting",
        f"{idle_share(exporting):.1%} at {rate} (at most {MOST_IDLE_SHARE:.0%}); {idle_share(alone):.1%} with no "
        f"export; a pass takes {slowdown:.2f}x as long",
    )


def judge_import(alone: Sequence[Pass], importing: Sequence[Pass], rate: str) -> Line:
    steps_alone, steps = (np.diff([each.collected_at for each in passes]) for passes in (alone, importing))
    usual = float(np.median(steps_alone))
    growth_alone, growth = (float(np.percentile(each, 99)) / usual for each in (steps_alone, steps))
    return judged(
        growth <= MOST_STEP_GROWTH,
        "p99 step while importing",
        f"{growth:.2f}x the usual {1000 * usual:.1f} ms at {rate} (at most {MOST_STEP_GROWTH}x); "
        f"{growth_alone:.2f}x with no import",
    )


def judge_meter(kind: str, passes: Sequence[Pass]) -> Line:
    forecasts, measured = np.array([(each.forecast_seconds, each.seconds) for each in passes]).T
    error = float(np.median(np.abs(forecasts / measured - 1)))
    return judged(
        error <= MOST_FORECAST_ERROR,
        f"meter, {kind} passes",
        f"median error {error:.1%} (at most {MOST_FORECAST_ERROR:.0%}): forecast {1000 * np.median(forecasts):.1f} ms, "
        f"events {1000 * np.median(measured):.1f} ms",
    )


async def run_mixed_traffic(loop: EngineLoop, sizes: Sizes) -> list[Pass]:
    """Returns the passes of streams among which prompts arrive, at uneven intervals."""
    intervals = cycle([5, 12, 40, 20, 70])
    first_step, next_step = loop.stats.steps, 0

    def add_prompt(engine: Engine) -> None:
        nonlocal next_step
        steps = engine.stats().steps - first_step
        if next_step <= steps < sizes.steps - 2:
            next_step = steps + next(intervals)
            engine.add(*new_jobs(1, sizes.prompt_tokens, 1))

    loop.before_each_step.append(add_prompt)
    try:
        return await run_jobs(loop, new_jobs(STREAMS, 1, sizes.steps))
    finally:
        loop.before_each_step.clear()


async def check_timing(device: Device) -> AsyncIterator[Line]:
    sizes, cache = device.sizes, device.small_cache()
    async with device.memory(cache, cache.page_bytes) as memory:
        loop = await EngineLoop.start(lambda: cast(Engine, MatmulEngine(device, memory)), metered=True)
        try:
            exports, imports = Copier(memory, loop, "export"), Copier(memory, loop, "import")
            for copier in (exports, imports):
                await copier.run(lambda chunks: True)  # the first chunks load kernels and allocate
                await copier.run(lambda chunks: chunks >= sizes.chunks)
            yield Line("info", "copy bandwidth", f"{exports} to the host and {imports} to the pages, with no pass")

            learned = (await run_mixed_traffic(loop, sizes))[sizes.steps // 4 :]
            yield device.timed(judge_meter("prefill", [each for each in learned if each.prompt_tokens]))
            yield device.timed(judge_meter("decode", [each for each in learned if not each.prompt_tokens]))

            alone = await run_jobs(loop, new_jobs(sizes.prompts, sizes.prompt_tokens, 1))
            exporting = await run_jobs(loop, new_jobs(sizes.prompts, sizes.prompt_tokens, 1), exports)
            yield device.timed(judge_export(alone, exporting, str(exports)))

            alone = await run_jobs(loop, new_jobs(STREAMS, 1, sizes.steps))
            importing = await run_jobs(loop, new_jobs(STREAMS, 1, sizes.steps), imports)
            yield device.timed(judge_import(alone, importing, str(imports)))
        finally:
            await loop.stop()
