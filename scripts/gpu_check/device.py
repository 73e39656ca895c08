"""The device under test, and the sizes of the hand-off's checks on it."""

import gc
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from kvbaton_core.kv.format import KvFormat
from kvbaton_core.kv.memory import PageSpan
from kvbaton_core.kv.staging import CudaLane, PagedCache, StagedMemory, WholePages
from scripts.gpu_check.lines import Line

GIB = 1 << 30
BLOCK_SIZE = 16
CHUNKS_IN_FLIGHT = 4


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
