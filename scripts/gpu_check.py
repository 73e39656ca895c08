"""Checks the KV hand-off on this machine's GPU, and prints one report. docs/gpu-check.md explains each line.

It runs from a bare checkout, and all but the split request need only torch and numpy.
"""

import argparse
import asyncio
import gc
import json
import os
import random
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from typing import Any, Literal, cast

if sys.version_info < (3, 11):  # noqa: UP036 - nothing has checked which `python3` this is
    sys.exit("gpu-check needs Python 3.11 or later")
try:
    import numpy as np
    import torch
    from torch import Tensor
except ImportError as error:
    sys.exit(f"gpu-check needs torch and numpy, and {sys.executable} has no {error.name}")

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from kvbaton_core.engine.interface import Engine, EngineStats, Report
from kvbaton_core.engine.loop import EngineLoop
from kvbaton_core.jobs import FinishReason, Job, JobEvent, Sampling, Token
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.kv.memory import PageSpan
from kvbaton_core.kv.staging import CudaLane, PagedCache, StagedMemory, WholePages
from kvbaton_core.rates import Pace

ROOT = Path(__file__).resolve().parent.parent
GIB = 1 << 30
MOST_IDLE_SHARE = 0.03
MOST_STEP_GROWTH = 1.25
MOST_FORECAST_ERROR = 0.10

BLOCK_SIZE = 16
CHUNKS_IN_FLIGHT = 4
STREAMS = 32
DELAY_CYCLES = 1_000_000_000  # about half a second, which is far longer than any copy
START_SECONDS = 900


@dataclass(frozen=True)
class Sizes:
    layers: int
    layer_bytes: int
    """Of one page."""
    cache_bytes: int
    """The most for the page copies."""
    weight_shape: tuple[int, int]
    step_seconds: float
    """What a pass with no prompt in it is made to take."""
    prompt_tokens: int
    steps: int
    """In each run of streams."""
    prompts: int
    """In each run of prompts."""
    chunks: int
    """For the bandwidth."""


# Llama 8B's pages and step. Past 32 GiB, even an offset counted in 8-byte elements overflows 32 bits.
GPU_SIZES = Sizes(32, 64 << 10, 36 * GIB, (8192, 16384), 0.007, 2048, 2000, 150, 512)
CPU_SIZES = Sizes(4, 64 << 10, 24 << 20, (128, 128), 0.0002, 64, 60, 8, 8)


@dataclass(frozen=True)
class Line:
    verdict: Literal["ok", "FAILED", "skipped", "info"]
    name: str
    text: str


def judged(passed: bool, name: str, text: str) -> Line:
    return Line("ok" if passed else "FAILED", name, text)


class Device:
    """The device under test. On the CPU, `cuda` is a stand-in that runs work only when something waits for it."""

    def __init__(self, name: str) -> None:
        self.is_gpu = name != "cpu"
        self.sizes = GPU_SIZES if self.is_gpu else CPU_SIZES
        self.dtype = torch.float16 if self.is_gpu else torch.float32
        self.place = torch.device("cuda", torch.device(name).index or 0) if self.is_gpu else torch.device("cpu")
        self.cuda: Any = torch.cuda
        if not self.is_gpu:
            from tests.support.late_cuda import LateCuda

            self.cuda = LateCuda()
        self.cuda.set_device(self.place)
        self.passes = self.cuda.default_stream(self.place)

    def describe(self) -> str:
        if not self.is_gpu:
            return "the CPU, with small sizes and stand-ins for CUDA. THIS SAYS NOTHING ABOUT A GPU"
        return f"{torch.cuda.get_device_name(self.place)} ({self.place}), CUDA {torch.version.cuda}"

    def timed(self, line: Line) -> Line:
        """Returns a line about speed, with no verdict unless this is a GPU."""
        return line if self.is_gpu else replace(line, verdict="info")

    def release_memory(self) -> None:
        self.cuda.synchronize(self.place)
        gc.collect()
        torch.cuda.empty_cache()

    def mark(self) -> Any:
        """Returns an event that follows what is queued on the stream of the passes."""
        event = self.cuda.Event(enable_timing=True, blocking=True)
        event.record(self.passes)
        return event

    def small_cache(self) -> WholePages:
        """Returns zeroed pages, enough for a chunk in each place of the pipeline."""
        layers, layer_bytes = self.sizes.layers, self.sizes.layer_bytes
        page_count = CHUNKS_IN_FLIGHT * pages_in_chunk(format_of(layers * layer_bytes))
        memory = torch.zeros((layers, page_count, layer_bytes), dtype=torch.uint8, device=self.place)
        return WholePages([memory.transpose(0, 1)])

    @asynccontextmanager
    async def memory(
        self, cache: PagedCache, page_bytes: int, lane: type[CudaLane] = CudaLane
    ) -> AsyncIterator[StagedMemory]:
        kv_format = format_of(page_bytes)
        if self.is_gpu and lane is CudaLane:
            memory = StagedMemory(kv_format, cache)  # exactly as a worker makes it
        else:
            memory = StagedMemory(kv_format, cache, lambda: lane(cache, kv_format.shard_chunk_bytes, self.cuda))
        try:
            yield memory
        finally:
            self.cuda.synchronize(self.place)
            await memory.close()


def format_of(page_bytes: int) -> KvFormat:
    return KvFormat("none", "none", "gpu-check", "bytes", BLOCK_SIZE, page_bytes, "opaque", whole_pages=True)


def pages_in_chunk(kv_format: KvFormat) -> int:
    return kv_format.chunk_tokens // BLOCK_SIZE


def span_of(pages: Sequence[int]) -> PageSpan:
    return PageSpan("check", 0, len(pages) * BLOCK_SIZE, pages)


# Page copies


async def check_copies(device: Device) -> AsyncIterator[Line]:
    sizes = device.sizes
    cache_bytes = sizes.cache_bytes
    if device.is_gpu:
        free_bytes, _ = torch.cuda.mem_get_info(device.place)
        cache_bytes = min(cache_bytes, free_bytes - GIB)
        if cache_bytes < 4.25 * GIB:
            yield Line("skipped", "page copies", f"they need 5.25 GiB free, and there are {free_bytes / GIB:.1f}")
            return
    words = torch.empty(cache_bytes // 8, dtype=torch.int64, device=device.place)
    # With the smaller pages a chunk has more than 16, for which torch picks another kernel.
    yield await copy_pages(device, words, sizes.layer_bytes, layers_first=True)
    yield await copy_pages(device, words, sizes.layer_bytes // 8, layers_first=False)


async def copy_pages(device: Device, words: Tensor, layer_bytes: int, layers_first: bool) -> Line:
    """Reads pages from all over the cache, and writes them back inverted.

    Each 8-byte word holds its own position, so the expected bytes come from arithmetic, and not from torch's indexing.
    """
    layers, layer_words = device.sizes.layers, layer_bytes // 8
    page_count = len(words) // (layers * layer_words)
    page_stride = layer_words if layers_first else layers * layer_words
    layer_stride = page_count * layer_words if layers_first else layer_words
    for piece, positions in numbered(words):
        piece.copy_(positions)
    device.cuda.synchronize(device.place)
    shape, strides = (page_count, layers, layer_bytes), (8 * page_stride, 8 * layer_stride, 1)
    cache = WholePages([words.view(torch.uint8).as_strided(shape, strides)])

    # The pages on both sides of each offset at which a 32-bit count of bytes or of words wraps.
    at_limits = {(1 << bits) // (8 * page_stride) % page_count for bits in (31, 32, 34, 35)}
    chosen = {0, page_count - 1} | at_limits | {max(0, page - 1) for page in at_limits}
    pages = list(chosen | set(random.Random(0).sample(range(page_count), min(250, page_count // 2))))
    random.Random(0).shuffle(pages)
    in_page = np.add.outer(np.arange(layers) * layer_stride, np.arange(layer_words)).ravel()

    misread = 0
    async with device.memory(cache, cache.page_bytes) as memory:
        for start in range(0, len(pages), count := pages_in_chunk(memory.format)):
            span = span_of(pages[start : start + count])
            expected = np.add.outer(np.array(span.pages) * page_stride, in_page).ravel()
            (data,) = await memory.read(span)
            misread += int(np.count_nonzero(data.view(np.int64) != expected))
            data.view(np.int64)[:] = ~expected
            await memory.write(span, [data])
    inverted = untouched = 0
    for piece, positions in numbered(words):
        inverted += int((piece == ~positions).sum())
        untouched += int((piece == positions).sum())
    moved = len(pages) * len(in_page)
    miswritten = max(abs(moved - inverted), len(words) - inverted - untouched)
    return judged(
        misread == miswritten == 0,
        f"page copies, {'layers' if layers_first else 'pages'} first",
        f"{len(pages)} pages of a {words.nbytes / GIB:.2f} GiB cache: "
        f"{misread} words read wrong, {miswritten} written wrong",
    )


def numbered(words: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields the cache in pieces that are small enough for any kernel, each with the positions of its words."""
    for start in range(0, len(words), size := 1 << 24):
        piece = words[start : start + size]
        yield piece, torch.arange(start, start + len(piece), device=words.device)


# Stream order


class NoFinalWait(CudaLane):
    """A control: it returns as soon as its copy is queued."""

    def _wait(self) -> None:
        pass


class WaitsForPass(CudaLane):
    """A control: it also waits for the stream of the passes."""

    def _wait(self) -> None:
        self._stream.wait_stream(self._cuda.default_stream(self._cache.device))
        super()._wait()


class DelayedPages:
    """Pages whose copies can be made to start late, so that a missing wait loses its race every time."""

    def __init__(self, device: Device) -> None:
        self.pages = device.small_cache()
        self.device = self.pages.device
        self.delay_cycles = 1
        self._cuda = device.cuda

    def gather(self, pages: Sequence[int], tokens: int, flat: Tensor) -> None:
        self._cuda._sleep(self.delay_cycles)
        self.pages.gather(pages, tokens, flat)

    def scatter(self, pages: Sequence[int], tokens: int, flat: Tensor) -> None:
        self._cuda._sleep(self.delay_cycles)
        self.pages.scatter(pages, tokens, flat)


ORDER_SPAN = span_of([2, 0])
OrderTrial = Callable[[Device, DelayedPages, StagedMemory], Awaitable[bool]]


async def write_filled(memory: StagedMemory, span: PageSpan, value: int) -> None:
    (buffer,) = memory.buffers_for(span, memory.size_bytes(span))
    buffer[:] = value
    await memory.write(span, [buffer])


def seen_by_pass(device: Device, cache: DelayedPages, seen: Tensor) -> Tensor:
    """Returns the span's bytes, as a pass that is launched now reads them."""
    with device.cuda.stream(device.passes):
        cache.pages.gather(ORDER_SPAN.pages, ORDER_SPAN.tokens, seen)
    device.passes.synchronize()
    return seen.cpu()


async def read_is_complete(device: Device, cache: DelayedPages, memory: StagedMemory) -> bool:
    await write_filled(memory, ORDER_SPAN, 1)
    device.cuda.synchronize(device.place)
    memory.ring.memory.reshape(-1, memory.format.shard_chunk_bytes)[:, : memory.size_bytes(ORDER_SPAN)] = 0
    cache.delay_cycles = DELAY_CYCLES
    (data,) = await memory.read(ORDER_SPAN)
    return bool((data == 1).all())


async def write_is_complete(device: Device, cache: DelayedPages, memory: StagedMemory) -> bool:
    seen = torch.empty(memory.size_bytes(ORDER_SPAN), dtype=torch.uint8, device=device.place)
    seen_by_pass(device, cache, seen)  # so that the second time allocates nothing
    cache.delay_cycles = DELAY_CYCLES
    await write_filled(memory, ORDER_SPAN, 1)
    return bool((seen_by_pass(device, cache, seen) == 1).all())


async def copies_overlap_pass(device: Device, cache: DelayedPages, memory: StagedMemory) -> bool:
    with device.cuda.stream(device.passes):
        device.cuda._sleep(DELAY_CYCLES)
    pass_ended = device.mark()
    await memory.write(ORDER_SPAN, await memory.read(ORDER_SPAN))
    return not pass_ended.query()


async def check_order(device: Device) -> AsyncIterator[Line]:
    async def holds(trial: OrderTrial, lane: type[CudaLane]) -> bool:
        cache = DelayedPages(device)
        async with device.memory(cache, cache.pages.page_bytes, lane) as memory:
            # A first use loads kernels and allocates, and either may wait for the whole device.
            await write_filled(memory, ORDER_SPAN, 0)
            await memory.read(ORDER_SPAN)
            device.cuda.synchronize(device.place)
            return await trial(device, cache, memory)

    trials: list[tuple[str, str, OrderTrial, type[CudaLane]]] = [
        ("read", "its bytes are in host memory when it returns", read_is_complete, NoFinalWait),
        ("write", "the next pass sees its bytes", write_is_complete, NoFinalWait),
        ("overlap", "a read and a write end before the pass in flight", copies_overlap_pass, WaitsForPass),
    ]
    for name, claim, trial, control in trials:
        real_holds, control_holds = await holds(trial, CudaLane), await holds(trial, control)
        control_text = "passes too, so this shows nothing" if control_holds else "fails, as it must"
        text = f"{claim}: {'yes' if real_holds else 'NO'}; the control {control_text}"
        yield judged(real_holds and not control_holds, f"stream order, {name}", text)


# Timing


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


# A split request


@dataclass(frozen=True)
class Outcome:
    tokens: list[int]
    placement: str
    transfer_bytes: int
    recomputed: int
    """Prompt tokens, by the answer's own count or the decode worker's, whichever is more."""


def judge_split(transport: str, whole: Outcome, split: Outcome) -> Line:
    was_split = split.placement == "split" and split.transfer_bytes > 0
    is_varied = len(set(whole.tokens)) > len(whole.tokens) // 4  # a model that repeats itself would hide wrong KV
    comparison = "equals" if split.tokens == whole.tokens else "DIFFERS from"
    return judged(
        was_split and is_varied and split.tokens == whole.tokens and not split.recomputed,
        f"split request over {transport}",
        f"the answer {comparison} the whole one ({len(set(whole.tokens))} distinct tokens of {len(whole.tokens)}); "
        f"ran {split.placement}, moved {split.transfer_bytes:,} bytes, recomputed {split.recomputed} prompt tokens",
    )


def lacking_for_split(device: Device, transport: str) -> list[str]:
    needs = {
        "vLLM": find_spec("vllm"),
        "an installed kvbaton": all(map(find_spec, ("ray", "grpc", "xxhash", "transformers"))),
        "a second GPU": not device.is_gpu or torch.cuda.device_count() >= 2,
        "the nixl package": transport != "nixl" or find_spec("nixl"),
    }
    return [name for name, present in needs.items() if not present]


def save_random_model(folder: Path) -> None:
    """Saves a small Llama, with weights so large that its answer depends on every token's KV."""
    from safetensors.torch import save_file
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    vocabulary = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "</s>"]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(vocabulary)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))

    width, layers = 128, 2
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "float16"}
    shape = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": layers, "num_attention_heads": 2}
    limits = {"vocab_size": len(vocabulary), "eos_token_id": len(vocabulary) - 1, "max_position_embeddings": 2048}
    (folder / "config.json").write_text(json.dumps(config | shape | limits))

    torch.manual_seed(0)
    weights = {name: 0.15 * torch.randn(len(vocabulary), width) for name in ("model.embed_tokens", "lm_head")}
    weights["model.norm"] = torch.ones(width)
    matrices = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    for layer in (f"model.layers.{number}" for number in range(layers)):
        weights |= {f"{layer}.{name}": 0.15 * torch.randn(width, width) for name in matrices}
        weights |= {f"{layer}.{name}_layernorm": torch.ones(width) for name in ("input", "post_attention")}
    save_file({f"{name}.weight": values.half() for name, values in weights.items()}, folder / "model.safetensors")


@contextmanager
def serving(*flags: str) -> Iterator[str]:
    """Runs this checkout's `kvbaton serve` on loopback, and yields its gRPC address."""
    command = [sys.executable, "-m", "kvbaton", "serve", "--grpc-port", "0", "--http-port", "0", *flags]
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as output:
        server = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": search_path}, stdout=output, stderr=output)
        try:
            deadline = time.monotonic() + START_SECONDS
            while not (ready := re.search(r"kvbaton is ready\s+gRPC +(\S+)\n", log.read_text(errors="replace"))):
                if server.poll() is not None or time.monotonic() > deadline:
                    last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
                    raise RuntimeError(f"`kvbaton serve` did not start: {last_line}")
                time.sleep(0.2)
            yield ready[1]
        except Exception:
            print(log.read_text(errors="replace"), file=sys.stderr)
            raise
        finally:
            server.send_signal(signal.SIGTERM)
            try:
                server.wait(60)
            finally:
                server.kill()


def ask(device: Device, model: Path, *flags: str) -> Outcome:
    """Starts a cluster, and returns what it makes of one prompt whose last page is partial."""
    from kvbaton import Client

    # The rest of this script has a context on one GPU, so vLLM cannot have its usual share of the memory.
    arguments = {"enforce_eager": True} | ({"gpu_memory_utilization": 0.5} if device.is_gpu else {})
    engine = ["--engine", "vllm", "--vllm-args", json.dumps(arguments), "--kv-cache", "64MiB"]
    dtype = str(device.dtype).removeprefix("torch.")
    prompt = random.Random(0).choices(range(256), k=601)
    with serving("--model", str(model), "--dtype", dtype, *engine, *flags) as address, Client(address) as client:
        answer = client.generate(prompt, max_tokens=32, temperature=0, ignore_eos=True, timeout=300).result()
        workers = client.status()["workers"]
    timings = answer.timings
    by_decode = sum(worker["prompt_tokens_computed"] for worker in workers if worker["role"] == "decode")
    recomputed = max(timings.recomputed_n, by_decode)
    return Outcome(list(answer.choices[0].token_ids), timings.placement, timings.transfer_bytes, recomputed)


async def check_split(device: Device, transports: Sequence[str]) -> AsyncIterator[Line]:
    for name in [name for name in os.environ if name.startswith("KVBATON_")]:  # they describe some other cluster
        del os.environ[name]
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(16)  # the cluster secret, so that the user's own is left alone
    whole = None
    with tempfile.TemporaryDirectory() as folder:
        for transport in transports:
            name, model = f"split request over {transport}", Path(folder)
            if lacking := lacking_for_split(device, transport):
                yield Line("skipped", name, f"it needs {', '.join(lacking)}")
                continue
            try:
                if whole is None:
                    save_random_model(model)
                    whole = ask(device, model, "--placement", "colocated", "--prefill", "0")
                split = ask(device, model, "--placement", "split", "--transport", transport)
            except Exception as error:
                yield failure(name, error)
            else:
                yield judge_split(transport, whole, split)


# The report


def failure(name: str, error: Exception) -> Line:
    traceback.print_exception(error)
    first_line = str(error).strip().partition("\n")[0]
    return Line("FAILED", name, f"{type(error).__name__}: {first_line}")


async def report(device: Device, only: Sequence[str] | None, transports: Sequence[str]) -> bool:
    """Prints each line as soon as it is known, and returns whether none failed."""
    checks = {
        "copies": check_copies(device),
        "order": check_order(device),
        "timing": check_timing(device),
        "split": check_split(device, transports),
    }
    verdicts, began = list[str](), time.monotonic()

    def show(line: Line) -> None:
        verdicts.append(line.verdict)
        print(f"{line.verdict:8} {line.name:27} {line.text}", flush=True)

    print(f"kvbaton gpu-check, with torch {torch.__version__} on {device.describe()}\n", flush=True)
    for name in filter(lambda name: not only or name in only, checks):
        try:
            async for line in checks[name]:
                show(line)
            device.release_memory()
        except Exception as error:
            show(failure(name, error))
    counts = ", ".join(f"{verdicts.count(verdict)} {verdict.lower()}" for verdict in ("ok", "FAILED", "skipped"))
    print(f"\n{counts}, in {time.monotonic() - began:.0f} s")
    return "FAILED" not in verdicts


def main() -> None:
    parser = argparse.ArgumentParser(description="Checks kvbaton's KV hand-off on a GPU.")
    parser.add_argument("--device", default="cuda:0", help="cuda:N, or cpu to try the script itself (default: cuda:0)")
    parser.add_argument("--only", action="append", choices=["copies", "order", "timing", "split"], help="repeatable")
    parser.add_argument("--transport", action="append", choices=["grpc", "ray", "nixl"], help="default: grpc and nixl")
    options = parser.parse_args()
    if not (wanted := re.fullmatch(r"cpu|cuda(?::(0|[1-9]\d*))?", options.device)):
        parser.error(f"--device must be cpu, cuda or cuda:N, and not {options.device}")
    if options.device != "cpu":
        if not torch.cuda.is_available():
            sys.exit(f"gpu-check found no GPU: torch {torch.__version__} sees no CUDA device")
        if int(wanted[1] or 0) >= (count := torch.cuda.device_count()):
            sys.exit(f"gpu-check found no {options.device}: the last GPU is cuda:{count - 1}")
    passed = asyncio.run(report(Device(options.device), options.only, options.transport or ["grpc", "nixl"]))
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
