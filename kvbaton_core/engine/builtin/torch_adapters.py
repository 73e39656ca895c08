"""Adds adapters' updates to the transformer's products, in PyTorch on any device."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from kvbaton_core.engine.builtin.adapters import Product, Update
from kvbaton_core.engine.builtin.model import Span
from kvbaton_core.errors import SetupError

TorchAdapter = dict[tuple[int, Product], list[tuple[slice, Tensor, Tensor]]]
"""For a layer's product, each update's columns, and its A and B transposed."""


def to_tensors(updates: Iterable[Update], dtype: torch.dtype, device: torch.device) -> TorchAdapter:
    adapter: TorchAdapter = defaultdict(list)
    for update in updates:
        try:
            a, b = (torch.from_numpy(matrix).to(dtype).to(device).T for matrix in (update.a, update.b))
        except torch.OutOfMemoryError:
            raise SetupError("the GPU has no memory left for it; a smaller kv_cache leaves more") from None
        adapter[update.layer, update.product].append((slice(update.column, update.column + len(update.b)), a, b))
    return dict(adapter)


class AdaptedRows:
    """The rows of one pass that have an adapter. Neighbours with the same one are multiplied together."""

    def __init__(self, spans: Iterable[Span]) -> None:
        """The spans are in the order of their rows."""
        self._runs: list[tuple[TorchAdapter, slice]] = []
        end = 0
        for span in spans:
            start, end = end, end + len(span.tokens)
            if span.adapter is None:
                continue
            if self._runs and self._runs[-1][0] is span.adapter and self._runs[-1][1].stop == start:
                start = self._runs.pop()[1].start
            self._runs.append((span.adapter, slice(start, end)))

    def add_updates(self, layer: int, product: Product, x: Tensor, out: Tensor) -> None:
        for adapter, rows in self._runs:
            for columns, a, b in adapter.get((layer, product), ()):
                out[rows, columns].addmm_(x[rows] @ a, b)
