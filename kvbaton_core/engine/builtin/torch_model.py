"""The Llama family in plain PyTorch, on any device. It is the reference for the CPU's and the GPU's kernels."""

from collections.abc import Iterable
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from kvbaton_core.engine.builtin.adapters import Update
from kvbaton_core.engine.builtin.config import ModelConfig
from kvbaton_core.engine.builtin.kv_cache import KvCache
from kvbaton_core.engine.builtin.model import Span
from kvbaton_core.engine.builtin.torch_adapters import AdaptedRows, TorchAdapter, to_tensors
from kvbaton_core.engine.builtin.transformer import Rotation, Transformer, rotate
from kvbaton_core.engine.builtin.weights import Weights


class TorchModel:
    """Runs the transformer with attention for one sequence at a time, over a copy of its KV."""

    def __init__(self, config: ModelConfig, weights: Weights, cache: KvCache) -> None:
        self._config = config
        self._cache = cache
        self._transformer = Transformer(config, weights)
        torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN would build a plan for each new length

    def pack_adapter(self, updates: Iterable[Update]) -> TorchAdapter:
        return to_tensors(updates, self._transformer.dtype, self._cache.device)

    @torch.no_grad()
    def forward(self, spans: list[Span]) -> NDArray[np.float32]:
        cache, size = self._cache, self._cache.block_size
        places = [(span, span.start + offset) for span in spans for offset in range(len(span.tokens))]
        positions = self._indices([position for _, position in places])
        pages = self._indices([span.pages[position // size] for span, position in places])
        slots = positions % size
        lengths = [len(span.tokens) for span in spans]
        tables = [self._indices(span.pages[: -(-(span.start + len(span.tokens)) // size)]) for span in spans]

        def attention(layer: int, query: Tensor, key: Tensor, value: Tensor, rotation: Rotation) -> Tensor:
            cache.keys[pages, layer, :, :, slots] = _narrow(rotate(key, rotation), cache.keys.dtype)
            cache.values[pages, layer, :, slots, :] = _narrow(value, cache.values.dtype)
            queries = rotate(query, rotation).split_with_sizes(lengths)
            return torch.cat([self._attend(layer, *parts) for parts in zip(spans, queries, tables, strict=True)])

        tokens = self._indices([token for span in spans for token in span.tokens])
        hidden = self._transformer.hidden_states(tokens, positions, attention, AdaptedRows(spans))
        ends = zip(spans, accumulate(lengths), strict=True)
        last_rows = [row for span, end in ends for row in range(end - span.logit_rows, end)]
        logits = self._transformer.logits(hidden[self._indices(last_rows)])
        if logits.is_cuda:  # a pass that wants no logits must have ended too, since its KV now counts as settled
            torch.cuda.current_stream(logits.device).synchronize()
        return logits.float().cpu().numpy()

    def _attend(self, layer: int, span: Span, query: Tensor, table: Tensor) -> Tensor:
        window, size = self._config.windows[layer], self._cache.block_size
        first_page = max(0, span.start - window + 1) // size
        table, length = table[first_page:], span.start + len(query) - first_page * size
        keys = self._cache.keys[table, layer].permute(1, 0, 3, 2).flatten(1, 2)[:, :length].contiguous()
        values = self._cache.values[table, layer].transpose(0, 1).flatten(1, 2)[:, :length]
        if length <= window:  # a mask that is spelt out would rule out CUDA's flash kernel
            visible: Tensor = causal_lower_right(len(query), length)
        else:
            everything = torch.ones(len(query), length, dtype=torch.bool, device=query.device)
            visible = everything.tril(length - len(query)).triu(length - len(query) - window + 1)
        # Each KV head is a batch of its own. With `enable_gqa`, float32 or a mask would make CUDA hold all the scores.
        grouped = torch.unflatten(query.transpose(0, 1), 0, (len(keys), -1))
        keys, values = (each.to(query.dtype)[:, None].expand(-1, grouped.shape[1], -1, -1) for each in (keys, values))
        return scaled_dot_product_attention(grouped, keys, values, visible).permute(2, 0, 1, 3).flatten(1)

    def _indices(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._cache.device)


def _narrow(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)
