"""The KV pages in a CPU's memory, as NumPy arrays, so that a worker on the CPU kernels needs no torch."""

import asyncio

import numpy as np

from kvbaton_core.engine.builtin.config import ModelConfig
from kvbaton_core.kv.buffers import KvBytes, aligned_bytes
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.kv.memory import KvMemory, PageSpan

LAYOUT = "keys[layer,head,dim,token] values[layer,head,token,dim]"
# numba has neither 16-bit type, so the kernels take their bits, and tell them apart by the integer's sign.
_ELEMENTS = {"float32": "float32", "float16": "uint16", "bfloat16": "int16"}


class HostCache:
    """The paged KV cache. `keys` is [page, layer, head, dim, token] and `values` is [page, layer, head, token, dim].

    In both, attention then accumulates along the last axis, so the CPU kernels never sum across a vector's lanes.
    A page travels as its keys and then its values, and a partial one leaves out its unused slots.
    """

    def __init__(self, config: ModelConfig, page_count: int, block_size: int, dtype: str) -> None:
        self.dtype = dtype
        self.block_size = block_size
        self.token_bytes = config.kv_values_per_token * np.dtype(_ELEMENTS[dtype]).itemsize
        self.halves = aligned_bytes(page_count * block_size * self.token_bytes).reshape(2, page_count, -1)
        """The same memory as bytes: [keys or values, page, byte]."""
        heads = (page_count, config.layers, config.kv_heads)
        self.keys = self.halves[0].view(_ELEMENTS[dtype]).reshape(*heads, config.head_dim, block_size)
        self.values = self.halves[1].view(_ELEMENTS[dtype]).reshape(*heads, block_size, config.head_dim)

    def copy_page(self, source: int, target: int) -> None:
        for half in self.halves:
            half[target] = half[source]

    def new_memory(self, kv_format: KvFormat) -> KvMemory:
        return CpuMemory(kv_format, self)


class CpuMemory(KvMemory):
    """Sends a CPU's full pages from where they lie, and receives straight into them. Only a partial page is copied."""

    def __init__(self, kv_format: KvFormat, cache: HostCache) -> None:
        super().__init__(kv_format)
        self._cache = cache
        self._keys, self._values = cache.halves
        self.host_regions.append(cache.halves.reshape(-1))

    async def read(self, span: PageSpan) -> list[KvBytes]:
        buffers = self.buffers_for(span, self.size_bytes(span))
        for used, piece in self._partial_page(span, buffers):
            piece[:] = used
        return buffers

    def buffers_for(self, span: PageSpan, size_bytes: int) -> list[KvBytes]:
        count, rest = divmod(span.tokens, self.format.block_size)
        whole = [half[page] for page in span.pages[:count] for half in (self._keys, self._values)]
        return [*whole, self.ring.take(self.format.size_bytes(rest))] if rest else whole

    async def write(self, span: PageSpan, buffers: list[KvBytes]) -> None:
        for used, piece in self._partial_page(span, buffers):
            used[:] = piece

    async def write_copy(self, span: PageSpan, data: KvBytes) -> None:
        by_half = data.reshape(len(span.pages), 2, -1).swapaxes(0, 1)
        await asyncio.to_thread(self._cache.halves.__setitem__, np.s_[:, span.pages], by_half)

    def _partial_page(self, span: PageSpan, buffers: list[KvBytes]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns the keys and the values in use in the last page, unless it is full, each with its part of a chunk."""
        if not (rest := span.tokens % self.format.block_size):
            return []
        keys, values = self._cache.keys[span.pages[-1], ..., :rest], self._cache.values[span.pages[-1], ..., :rest, :]
        first, second = buffers[-1].view(keys.dtype).reshape(2, -1)
        return [(keys, first.reshape(keys.shape)), (values, second.reshape(values.shape))]
