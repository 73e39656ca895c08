"""KV that has to be copied to be sent: that on a GPU, or spread over the layers of vLLM's cache."""

import asyncio
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from kvbaton_core.kv.buffers import KvBytes
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.kv.memory import KvMemory, PageSpan

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class PagedCache(Protocol):
    """One rank's KV cache. `flat` is a vector of bytes on the same device, and the work goes on the current stream."""

    device: torch.device

    def gather(self, pages: Sequence[int], tokens: int, flat: Tensor) -> None: ...

    def scatter(self, pages: Sequence[int], tokens: int, flat: Tensor) -> None: ...


class WholePages:
    """A cache whose pages are opaque, and so move whole.

    Each region is a view of bytes, shaped [page, layer, byte]. Layers of one size share a region, so usually there is
    just one, and a chunk takes one gather.
    """

    def __init__(self, regions: list[Tensor]) -> None:
        self.device = regions[0].device
        self.region_bytes = [region[0].numel() for region in regions]
        self.page_bytes = sum(self.region_bytes)
        self._element = _widest_element(regions)  # kernels move one element at a time
        self._regions = [region.view(self._element) for region in regions]

    def gather(self, pages: Sequence[int], tokens: int, flat: Tensor) -> None:
        index = self._upload(pages)
        for region, piece in self._pieces(flat, len(pages)):
            torch.index_select(region, 0, index, out=piece)

    def scatter(self, pages: Sequence[int], tokens: int, flat: Tensor) -> None:
        index = self._upload(pages)
        for region, piece in self._pieces(flat, len(pages)):
            region.index_copy_(0, index, piece)

    def copy_page(self, source: int, target: int) -> None:
        """Copies one page over another, on the current stream."""
        for region in self._regions:
            region[target] = region[source]

    def _upload(self, pages: Sequence[int]) -> Tensor:
        """Returns the page numbers on the device. A blocking upload would spin until the stream is idle."""
        return torch.tensor(pages, pin_memory=self.device.type == "cuda").to(self.device, non_blocking=True)

    def _pieces(self, flat: Tensor, page_count: int) -> Iterator[tuple[Tensor, Tensor]]:
        pieces = flat.split_with_sizes([page_count * size for size in self.region_bytes])
        for region, piece in zip(self._regions, pieces, strict=True):
            yield region, piece.view(self._element).view(page_count, *region.shape[1:])


def _widest_element(regions: list[Tensor]) -> torch.dtype:
    """Returns the widest integer type to which every layer of every page is aligned."""
    offsets = [(region.storage_offset(), *region.stride()[:-1], region.shape[-1]) for region in regions]
    return _INTEGER_OF_SIZE[math.gcd(8, *(math.gcd(*each) for each in offsets))]


class Lane(Protocol):
    """Copies chunks one at a time, and returns when each copy has ended."""

    def copy_out(self, span: PageSpan, host: Tensor) -> None: ...

    def copy_in(self, span: PageSpan, host: Tensor) -> None: ...


class HostLane:
    def __init__(self, cache: PagedCache) -> None:
        self._cache = cache

    def copy_out(self, span: PageSpan, host: Tensor) -> None:
        self._cache.gather(span.pages, span.tokens, host)

    def copy_in(self, span: PageSpan, host: Tensor) -> None:
        self._cache.scatter(span.pages, span.tokens, host)


class CudaLane:
    """Copies on a stream of its own, through one buffer on the device.

    It never waits for the stream of the passes: no pass writes settled pages, and none touches reserved ones.
    """

    def __init__(self, cache: PagedCache, chunk_bytes: int, cuda: Any = torch.cuda) -> None:
        self._cache = cache
        self._cuda = cuda
        self._staged = torch.empty(chunk_bytes, dtype=torch.uint8, device=cache.device)
        self._stream = cuda.Stream(cache.device, priority=-1)  # so that a gather gets in between a pass's kernels
        self._stream.wait_stream(cuda.current_stream(cache.device))  # the cache may still be being zeroed
        self._done = cuda.Event(blocking=True)  # the thread sleeps on it, where a stream's own wait would spin

    def copy_out(self, span: PageSpan, host: Tensor) -> None:
        staged = self._staged[: len(host)]
        with self._on_stream():
            self._cache.gather(span.pages, span.tokens, staged)
            host.copy_(staged, non_blocking=True)

    def copy_in(self, span: PageSpan, host: Tensor) -> None:
        staged = self._staged[: len(host)]
        with self._on_stream():
            staged.copy_(host, non_blocking=True)
            self._cache.scatter(span.pages, span.tokens, staged)

    @contextmanager
    def _on_stream(self) -> Iterator[None]:
        """Queues the block's work on the lane's stream, and waits for it."""
        # A new thread is on GPU 0, and leaving `stream` would go back there and create a context in its memory.
        self._cuda.set_device(self._cache.device)
        try:
            with self._cuda.stream(self._stream):
                yield
        finally:
            self._wait()  # after an error too, since the caller then frees the pages and the buffer

    def _wait(self) -> None:
        self._done.record(self._stream)
        self._done.synchronize()


class StagedMemory(KvMemory):
    """Copies one rank's pages to and from the ring, with a thread and a lane for each direction."""

    def __init__(self, kv_format: KvFormat, cache: PagedCache, new_lane: Callable[[], Lane] | None = None) -> None:
        on_gpu = cache.device.type == "cuda"
        super().__init__(kv_format, lambda size: torch.empty(size, dtype=torch.uint8, pin_memory=on_gpu).numpy())

        def usual_lane() -> Lane:
            return CudaLane(cache, kv_format.shard_chunk_bytes) if on_gpu else HostLane(cache)

        if isinstance(cache, WholePages):
            self.region_bytes = cache.region_bytes
        new_lane = new_lane or usual_lane
        self._lane_out, self._lane_in = new_lane(), new_lane()
        self._thread_out, self._thread_in = (ThreadPoolExecutor(1, name) for name in ("kv-out", "kv-in"))

    def size_bytes(self, span: PageSpan) -> int:
        return self.format.size_bytes(span.tokens) // self.format.shards

    async def read(self, span: PageSpan) -> list[KvBytes]:
        data = self.ring.take(self.size_bytes(span))
        await asyncio.wrap_future(self._thread_out.submit(_run, self._lane_out.copy_out, span, data))
        return [data]

    async def write(self, span: PageSpan, buffers: list[KvBytes]) -> None:
        (data,) = buffers
        await asyncio.wrap_future(self._thread_in.submit(_run, self._lane_in.copy_in, span, data))

    async def close(self) -> None:
        for thread in (self._thread_out, self._thread_in):
            thread.shutdown(wait=False, cancel_futures=True)


@torch.inference_mode()  # the mode is kept by thread, and vLLM's cache cannot be written outside it
def _run(copy: Callable[[PageSpan, Tensor], None], span: PageSpan, data: KvBytes) -> None:
    copy(span, torch.from_numpy(data))
