"""The memory behind the KV pages."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvbaton_core.engine.builtin.config import ModelConfig
from kvbaton_core.kv.buffers import KvBytes
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.kv.memory import KvMemory, PageSpan
from kvbaton_core.kv.staging import WholePages

LAYOUT = "keys[layer,head,dim,token] values[layer,head,token,dim]"


class KvCache:
    """The paged KV cache. `keys` is [page, layer, head, dim, token] and `values` is [page, layer, head, token, dim].

    In both, attention then accumulates along the last axis, so the CPU kernels never sum across a vector's lanes.
    A page travels as its keys and then its values, and a partial one leaves out its unused slots.
    """

    def __init__(self, config: ModelConfig, page_count: int, block_size: int, dtype: torch.dtype, device: str) -> None:
        self.block_size = block_size
        self.token_bytes = config.kv_values_per_token * dtype.itemsize
        self.halves = _zeros((2, page_count, block_size * self.token_bytes // 2), device)
        """The same memory as bytes: [keys or values, page, byte]."""
        self.device = self.halves.device
        heads = (page_count, config.layers, config.kv_heads)
        self.keys = self.halves[0].view(dtype).view(*heads, config.head_dim, block_size)
        self.values = self.halves[1].view(dtype).view(*heads, block_size, config.head_dim)
        self._whole_pages = WholePages([self.halves.transpose(0, 1)])
        self.copy_page = self._whole_pages.copy_page

    def gather(self, pages: Sequence[int], tokens: int, flat: Tensor) -> None:
        if count := tokens // self.block_size:
            self._whole_pages.gather(pages[:count], tokens, flat[: count * self._whole_pages.page_bytes])
        for used, piece in self._partial_page(pages, tokens, flat):
            piece.copy_(used)

    def scatter(self, pages: Sequence[int], tokens: int, flat: Tensor) -> None:
        if count := tokens // self.block_size:
            self._whole_pages.scatter(pages[:count], tokens, flat[: count * self._whole_pages.page_bytes])
        for used, piece in self._partial_page(pages, tokens, flat):
            used.copy_(piece)

    def _partial_page(self, pages: Sequence[int], tokens: int, flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields the keys and the values in use in the last page, unless it is full, each with its part of `flat`."""
        count, rest = divmod(tokens, self.block_size)
        if rest:
            views = self.keys[pages[count], ..., :rest], self.values[pages[count], ..., :rest, :]
            pieces = flat[-rest * self.token_bytes :].view(self.keys.dtype).chunk(2)
            for used, piece in zip(views, pieces, strict=True):
                yield used, piece.view(used.shape)


class CpuMemory(KvMemory):
    """Sends a CPU's full pages from where they lie, and receives straight into them. Only a partial page is copied."""

    def __init__(self, kv_format: KvFormat, cache: KvCache) -> None:
        super().__init__(kv_format)
        self._cache = cache
        self._keys, self._values = cache.halves.numpy()
        self.host_regions.append(cache.halves.view(-1).numpy())

    async def read(self, span: PageSpan) -> list[KvBytes]:
        buffers = self.buffers_for(span, self.size_bytes(span))
        if rest := span.tokens % self.format.block_size:
            self._cache.gather(span.pages[-1:], rest, torch.from_numpy(buffers[-1]))
        return buffers

    def buffers_for(self, span: PageSpan, size_bytes: int) -> list[KvBytes]:
        count, rest = divmod(span.tokens, self.format.block_size)
        whole = [half[page] for page in span.pages[:count] for half in (self._keys, self._values)]
        return [*whole, self.ring.take(self.format.size_bytes(rest))] if rest else whole

    async def write(self, span: PageSpan, buffers: list[KvBytes]) -> None:
        if rest := span.tokens % self.format.block_size:
            self._cache.scatter(span.pages[-1:], rest, torch.from_numpy(buffers[-1]))


def _zeros(shape: tuple[int, ...], device: str) -> Tensor:
    if device != "cpu":
        return torch.zeros(shape, dtype=torch.uint8, device=device)
    return torch.from_numpy(aligned_bytes(int(np.prod(shape)))).view(shape)


def aligned_bytes(size: int) -> NDArray[np.uint8]:
    """Returns zeros that start on a cache line, and cost no memory until they are written to."""
    memory = np.zeros(size + 64, np.uint8)
    offset = -memory.ctypes.data % 64
    return memory[offset : offset + size]
