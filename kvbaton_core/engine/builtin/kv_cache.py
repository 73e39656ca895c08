"""The memory behind the KV pages."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from kvbaton_core.engine.builtin.config import ModelConfig
from kvbaton_core.engine.interface import Allocate, KvBytes, fresh_bytes

LAYOUT = "keys[layer,head,dim,token] values[layer,head,token,dim]"


class KvCache:
    """`keys` is [page, layer, head, dim, token] and `values` is [page, layer, head, token, dim].

    In both, attention then accumulates along the last axis, so the CPU kernels never sum across a vector's lanes.
    """

    def __init__(self, config: ModelConfig, page_count: int, block_size: int, dtype: torch.dtype, device: str) -> None:
        self.block_size = block_size
        self.token_bytes = config.kv_values_per_token * dtype.itemsize
        heads = (page_count, config.layers, config.kv_heads)
        self.keys = _zeros((*heads, config.head_dim, block_size), dtype, device)
        self.values = _zeros((*heads, block_size, config.head_dim), dtype, device)
        self._rows = [half.view(page_count, -1).view(torch.uint8) for half in (self.keys, self.values)]

    def copy_page(self, source: int, target: int) -> None:
        self.keys[target] = self.keys[source]
        self.values[target] = self.values[source]

    def read(self, pages: list[int], tokens: int, allocate: Allocate = fresh_bytes) -> KvBytes:
        """The first `tokens` tokens of these pages, and nothing of what a partial page held before."""
        data = allocate(tokens * self.token_bytes)
        whole, rest = self._split(data, tokens)
        if count := len(whole):
            index, halves = torch.tensor(pages[:count]), torch.from_numpy(whole).unbind(1)
            for rows, half in zip(self._rows, halves, strict=True):
                torch.index_select(rows, 0, index, out=half)
        if views := self._views(pages[count:], tokens - count * self.block_size):
            torch.from_numpy(rest).view(self.keys.dtype).copy_(torch.cat([view.reshape(-1) for view in views]))
        return data

    def write(self, pages: list[int], tokens: int, data: KvBytes) -> None:
        whole, rest = self._split(data, tokens)
        if count := len(whole):
            for half, rows in enumerate(self._rows):
                rows.numpy()[pages[:count]] = whole[:, half]
        if views := self._views(pages[count:], tokens - count * self.block_size):
            # DLPack takes the read-only arrays of Ray's object store without a copy.
            flat = from_dlpack(rest).to(self.keys.device).view(self.keys.dtype)
            for view, piece in zip(views, flat.split_with_sizes([view.numel() for view in views]), strict=True):
                view.copy_(piece.view(view.shape))

    def _split(self, data: KvBytes, tokens: int) -> tuple[KvBytes, KvBytes]:
        """The whole pages in host memory, as [page, keys or values, byte], and the bytes that follow them.

        Those pages move in two calls, because every call into PyTorch hands the GIL to the network's thread and back.
        """
        count, page_bytes = tokens // self.block_size if self.keys.is_cpu else 0, self.block_size * self.token_bytes
        return data[: count * page_bytes].reshape(count, 2, page_bytes // 2), data[count * page_bytes :]

    def _views(self, pages: list[int], tokens: int) -> list[Tensor]:
        views = []
        for page, start in zip(pages, range(0, tokens, self.block_size), strict=False):
            views += [self.keys[page, ..., : tokens - start], self.values[page, ..., : tokens - start, :]]
        return views


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: str) -> Tensor:
    if device != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    return torch.from_numpy(aligned_bytes(int(np.prod(shape)) * dtype.itemsize)).view(dtype).view(shape)


def aligned_bytes(size: int) -> NDArray[np.uint8]:
    """Zeros that start on a cache line, and cost no memory until they are written to."""
    memory = np.zeros(size + 64, np.uint8)
    offset = -memory.ctypes.data % 64
    return memory[offset : offset + size]
