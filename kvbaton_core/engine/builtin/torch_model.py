"""The Llama family in plain PyTorch. It serves CUDA and 16-bit arithmetic, and is the reference for the kernels."""

from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention, silu

from kvbaton_core.engine.builtin.config import ModelConfig
from kvbaton_core.engine.builtin.kv_cache import KvCache
from kvbaton_core.engine.builtin.model import Span
from kvbaton_core.engine.builtin.weights import Weights


class TorchModel:
    def __init__(self, config: ModelConfig, weights: Weights, cache: KvCache) -> None:
        self._config = config
        self._cache = cache
        self._embeddings = weights.embeddings()
        self._layers = [weights.layer(index) for index in range(config.layers)]
        self._final_norm = weights.final_norm()
        self._head = self._embeddings if (head := weights.head()) is None else head
        self._frequencies = torch.tensor(config.rope_frequencies, device=self._embeddings.device)

    @torch.no_grad()
    def forward(self, spans: list[Span]) -> NDArray[np.float32]:
        config, cache, size = self._config, self._cache, self._cache.block_size
        places = [(span, span.start + offset) for span in spans for offset in range(len(span.tokens))]
        positions = self._indices([position for _, position in places])
        pages = self._indices([span.pages[position // size] for span, position in places])
        slots = positions % size
        lengths = [len(span.tokens) for span in spans]
        tables = [self._indices(span.pages[: -(-(span.start + len(span.tokens)) // size)]) for span in spans]

        hidden = self._embeddings[self._indices([token for span in spans for token in span.tokens])]
        angles = (positions[:, None] * self._frequencies)[:, None, :]
        cos, sin = angles.cos().to(hidden.dtype), angles.sin().to(hidden.dtype)

        for index, layer in enumerate(self._layers):
            qkv = linear(self._norm(hidden, layer.attention_norm), layer.qkv, layer.qkv_bias)
            heads = qkv.view(len(places), -1, config.head_dim)
            query, key, value = heads.split_with_sizes([config.heads, config.kv_heads, config.kv_heads], dim=1)
            if layer.query_norm is not None and layer.key_norm is not None:
                query, key = self._norm(query, layer.query_norm), self._norm(key, layer.key_norm)
            cache.keys[pages, index, :, :, slots] = _narrow(_rotate(key, cos, sin), cache.keys.dtype)
            cache.values[pages, index, :, slots, :] = _narrow(value, cache.values.dtype)
            queries = _rotate(query, cos, sin).split_with_sizes(lengths)
            attended = [self._attend(index, *parts) for parts in zip(spans, queries, tables, strict=True)]
            hidden = hidden + linear(torch.cat(attended), layer.output, layer.output_bias)

            gate, up = linear(self._norm(hidden, layer.mlp_norm), layer.gate_up).chunk(2, dim=-1)
            hidden = hidden + linear(silu(gate) * up, layer.down)

        ends = zip(spans, accumulate(lengths), strict=True)
        last_rows = [row for span, end in ends for row in range(end - span.logit_rows, end)]
        logits = linear(self._norm(hidden[self._indices(last_rows)], self._final_norm), self._head)
        if logits.is_cuda:  # a pass that wants no logits must have ended too, since its KV now counts as settled
            torch.cuda.current_stream(logits.device).synchronize()
        return logits.float().cpu().numpy()

    def _attend(self, layer: int, span: Span, query: Tensor, table: Tensor) -> Tensor:
        end = span.start + len(span.tokens)
        keys = self._cache.keys[table, layer].permute(1, 0, 3, 2).flatten(1, 2)[:, :end].contiguous()
        values = self._cache.values[table, layer].transpose(0, 1).flatten(1, 2)[:, :end]
        positions = torch.arange(end, device=query.device)
        distance = positions[span.start :, None] - positions
        visible = (distance >= 0) & (distance < self._config.windows[layer])
        attended = scaled_dot_product_attention(
            query.transpose(0, 1)[None],
            keys[None].to(query.dtype),
            values[None].to(query.dtype),
            visible,
            enable_gqa=True,
        )
        return attended[0].transpose(0, 1).flatten(1)

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        wide = x.float()
        return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self._config.norm_eps)).to(x.dtype)

    def _indices(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._embeddings.device)


def _narrow(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
