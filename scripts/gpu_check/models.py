"""The built-in engine's two paths on random weights, since no model may be at hand."""

from dataclasses import replace
from types import SimpleNamespace
from typing import cast

import torch
from torch import Tensor

from kvbaton_core.engine.builtin.config import ModelConfig, parse_config
from kvbaton_core.engine.builtin.cuda.model import CudaModel
from kvbaton_core.engine.builtin.kv_cache import KvCache
from kvbaton_core.engine.builtin.weights import LayerWeights, Weights
from scripts.gpu_check.device import Device
from tests.support.replayed_cuda import ReplayedCuda

_LLAMA = {"model_type": "llama", "max_position_embeddings": 131072, "rope_theta": 5e5, "vocab_size": 128256}
LLAMA_8B = parse_config(_LLAMA | {"intermediate_size": 14336, "num_key_value_heads": 8})
LLAMA_1B = replace(
    parse_config(_LLAMA | {"hidden_size": 2048, "num_hidden_layers": 16, "num_key_value_heads": 8}), mlp_size=8192
)
TINY = replace(LLAMA_1B, vocab_size=300, hidden_size=64, mlp_size=64, layers=1, heads=2, kv_heads=1, max_context=256)


def random_weights(config: ModelConfig, dtype: torch.dtype, place: torch.device) -> Weights:
    """Returns weights that keep activations near 1. The same tensors are returned each time they are asked for."""

    def matrix(outputs: int, inputs: int) -> Tensor:
        values = torch.randn(outputs, inputs, generator=generator, device=place)
        return values.bfloat16().mul_(inputs**-0.5).to(dtype)  # so that every dtype has nearly the same model

    def norm(size: int, scale: float = 1) -> Tensor:
        return torch.full((size,), scale, dtype=dtype, device=place)

    generator, hidden, heads = torch.Generator(place).manual_seed(0), config.hidden_size, config.heads
    head_norm = norm(config.head_dim, 1.5) if config.qk_norm else None
    layers = [
        LayerWeights(
            attention_norm=norm(hidden, 1.5),  # attention is then sharp enough for a wrong key to show
            qkv=matrix((heads + 2 * config.kv_heads) * config.head_dim, hidden),
            qkv_bias=None,
            query_norm=head_norm,
            key_norm=head_norm,
            output=matrix(hidden, heads * config.head_dim),
            output_bias=None,
            mlp_norm=norm(hidden),
            gate_up=matrix(2 * config.mlp_size, hidden),
            down=matrix(hidden, config.mlp_size),
        )
        for _ in range(config.layers)
    ]
    embeddings, head = matrix(config.vocab_size, hidden), matrix(config.vocab_size, hidden)
    parts = {"embeddings": lambda: embeddings, "head": lambda: head, "final_norm": lambda: norm(hidden)}
    return cast(Weights, SimpleNamespace(layer=layers.__getitem__, **parts))


def cuda_model(device: Device, config: ModelConfig, weights: Weights, cache: KvCache) -> CudaModel:

    if device.is_gpu:
        return CudaModel(config, weights, cache)  # exactly as a worker makes it

    return CudaModel(config, weights, cache, (8,), ReplayedCuda())
