"""Copies pages in and out of one rank's KV memory. A page is opaque: the attention back end decides what is in it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from kvbaton_core.engine.interface import KvBytes


class PageMemory:
    """Each region is a byte view of shape [page, layer, bytes]. Layers of one size share a region, so usually there is
    just one, and a chunk takes one gather.

    On CUDA, copies run on a side stream and through pinned buffers. Those are reused: PyTorch keeps the pinned memory
    that is freed, and hands it out again.
    """

    def __init__(self, regions: list[Tensor]) -> None:
        self._sizes = [region[0].numel() for region in regions]
        self.page_bytes = sum(self._sizes)
        self._regions = regions
        self._device = regions[0].device
        on_gpu = self._device.type == "cuda"
        self._stream = torch.cuda.Stream(self._device) if on_gpu else None  # type: ignore[no-untyped-call]

    def read(self, pages: list[int]) -> KvBytes:
        host = torch.empty(len(pages) * self.page_bytes, dtype=torch.uint8, pin_memory=self._stream is not None)
        if (
            self._stream is not None
        ):  # with asynchronous scheduling, the pass that writes these pages may still be running
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with self._on_side_stream():
            staged = torch.empty_like(host, device=self._device) if self._stream is not None else host
            index = torch.tensor(pages, device=self._device)
            for region, piece in self._pieces(staged, len(pages)):
                torch.index_select(region, 0, index, out=piece)
            if self._stream is not None:
                host.copy_(staged, non_blocking=True)
        return host.numpy()

    def write(self, pages: list[int], data: KvBytes) -> None:
        """No pass uses reserved pages, so this does not wait for the one that is running."""
        host = from_dlpack(data)  # unlike from_numpy, it takes the read-only arrays of Ray's object store
        with self._on_side_stream():
            staged = host.pin_memory().to(self._device, non_blocking=True) if self._stream is not None else host
            index = torch.tensor(pages, device=self._device)
            for region, piece in self._pieces(staged, len(pages)):
                region.index_copy_(0, index, piece)

    def copy(self, sources: list[int], targets: list[int]) -> None:
        for region in self._regions:
            region[targets] = region[sources]

    def _pieces(self, flat: Tensor, page_count: int) -> Iterator[tuple[Tensor, Tensor]]:
        for region, piece in zip(
            self._regions, flat.split_with_sizes([page_count * size for size in self._sizes]), strict=True
        ):
            yield region, piece.view(page_count, *region.shape[1:])

    @contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        """Waits for the copies at the end, so that the pages may be freed or used as soon as the caller returns."""
        if self._stream is None:
            yield
            return
        with torch.cuda.stream(self._stream):
            yield
        self._stream.synchronize()
