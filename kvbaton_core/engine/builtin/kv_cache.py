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

    def copy_page(self, source: int, target: int) -> None:
        self.keys[target] = self.keys[source]
        self.values[target] = self.values[source]

    def read(self, pages: list[int], tokens: int, allocate: Allocate = fresh_bytes) -> KvBytes:
        """The first `tokens` tokens of these pages, and nothing of what a partial page held before."""
        data = allocate(tokens * self.token_bytes)
        host = torch.from_numpy(data).view(self.keys.dtype)
        pieces = [view.reshape(-1) for view in self._views(pages, tokens)]
        if self.keys.is_cpu:
            torch.cat(pieces, out=host)
        else:
            host.copy_(torch.cat(pieces))
        return data

    def write(self, pages: list[int], tokens: int, data: KvBytes) -> None:
        # DLPack takes the read-only arrays of Ray's object store without a copy.
        flat = from_dlpack(data).to(self.keys.device).view(self.keys.dtype)
        views = self._views(pages, tokens)
        for view, piece in zip(views, flat.split_with_sizes([view.numel() for view in views]), strict=True):
            view.copy_(piece.view(view.shape))

    def _views(self, pages: list[int], tokens: int) -> list[Tensor]:
        views = []
        for page, start in zip(pages, range(0, tokens, self.block_size), strict=False):
            keys, values, left = self.keys[page], self.values[page], tokens - start
            views += [keys, values] if left >= self.block_size else [keys[..., :left], values[..., :left, :]]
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
