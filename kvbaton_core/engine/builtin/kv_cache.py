"""The KV pages as PyTorch tensors, on any device."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from kvbaton_core.engine.builtin.config import ModelConfig
from kvbaton_core.engine.builtin.host_cache import HostCache
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.kv.memory import KvMemory
from kvbaton_core.kv.staging import StagedMemory, WholePages


class KvCache:
    """The paged KV cache, laid out as `HostCache` is. On a CPU, it is a view of one."""

    def __init__(self, config: ModelConfig, page_count: int, block_size: int, dtype: torch.dtype, device: str) -> None:
        self.block_size = block_size
        self.token_bytes = config.kv_values_per_token * dtype.itemsize
        name, shape = str(dtype).removeprefix("torch."), (2, page_count, block_size * self.token_bytes // 2)
        self.host = host = HostCache(config, page_count, block_size, name) if device == "cpu" else None
        self.halves = torch.from_numpy(host.halves) if host else torch.zeros(shape, dtype=torch.uint8, device=device)
        """The same memory as bytes: [keys or values, page, byte]."""
        self.device = self.halves.device
        heads = (page_count, config.layers, config.kv_heads)
        self.keys = self.halves[0].view(dtype).view(*heads, config.head_dim, block_size)
        self.values = self.halves[1].view(dtype).view(*heads, block_size, config.head_dim)
        self._whole_pages = WholePages([self.halves.transpose(0, 1)])
        self.copy_page = self._whole_pages.copy_page

    def new_memory(self, kv_format: KvFormat) -> KvMemory:
        return self.host.new_memory(kv_format) if self.host else StagedMemory(kv_format, self)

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
