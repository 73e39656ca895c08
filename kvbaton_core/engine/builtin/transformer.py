"""The maths of the Llama family. The caller supplies attention, which is the only part that knows of pages."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear, silu

from kvbaton_core.engine.builtin.adapters import Product
from kvbaton_core.engine.builtin.config import ModelConfig
from kvbaton_core.engine.builtin.torch_adapters import AdaptedRows
from kvbaton_core.engine.builtin.weights import Weights

Rotation = tuple[Tensor, Tensor]
"""The cosines and sines of the rotary embedding, each [token, 1, pair]."""
Attention = Callable[[int, Tensor, Tensor, Tensor, Rotation], Tensor]
"""From a layer's number and its unrotated queries, keys and values, each [token, head, dim], to [token, width]."""
Norm = Callable[[Tensor, Tensor, float], Tensor]


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    (first, second), (cos, sin) = x.chunk(2, dim=-1), rotation
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Transformer:
    def __init__(self, config: ModelConfig, weights: Weights, norm: Norm = rms_norm) -> None:
        self._config = config
        self._norm = norm
        self._embeddings = weights.embeddings()
        self._layers = [weights.layer(index) for index in range(config.layers)]
        self._final_norm = weights.final_norm()
        self._head = self._embeddings if (head := weights.head()) is None else head
        self._frequencies = torch.tensor(config.rope_frequencies, device=self._embeddings.device)
        self.dtype = self._embeddings.dtype

    def hidden_states(
        self, tokens: Tensor, positions: Tensor, attention: Attention, adapted: AdaptedRows | None = None
    ) -> Tensor:
        """Returns the last layer's output for each token."""
        config, norm, eps = self._config, self._norm, self._config.norm_eps
        hidden = embedding(tokens, self._embeddings)
        angles = (positions[:, None] * self._frequencies)[:, None, :]
        rotation = angles.cos().to(self.dtype), angles.sin().to(self.dtype)

        def project(index: int, product: Product, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
            out = linear(x, weight, bias)
            if adapted:
                adapted.add_updates(index, product, x, out)
            return out

        for index, layer in enumerate(self._layers):
            qkv = project(index, Product.QKV, norm(hidden, layer.attention_norm, eps), layer.qkv, layer.qkv_bias)
            heads = qkv.view(len(tokens), -1, config.head_dim)
            query, key, value = heads.split_with_sizes([config.heads, config.kv_heads, config.kv_heads], dim=1)
            if layer.query_norm is not None and layer.key_norm is not None:
                query, key = norm(query, layer.query_norm, eps), norm(key, layer.key_norm, eps)
            attended = attention(index, query, key, value, rotation)
            hidden = hidden + project(index, Product.OUTPUT, attended, layer.output, layer.output_bias)

            gate, up = project(index, Product.GATE_UP, norm(hidden, layer.mlp_norm, eps), layer.gate_up).chunk(2, -1)
            hidden = hidden + project(index, Product.DOWN, silu(gate) * up, layer.down)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return linear(self._norm(hidden, self._final_norm, self._config.norm_eps), self._head)
