"""Reads a checkpoint's tensors one layer at a time, so that loading never holds the model twice."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np

from kvbaton_core.engine.builtin.config import ModelConfig
from kvbaton_core.errors import SetupError
from kvbaton_core.tensor_files import BFLOAT16_BITS, DTYPES, Stored, read_header, widen

if TYPE_CHECKING:
    import torch
    import typing_extensions

    Array = typing_extensions.TypeVar("Array", default=torch.Tensor)
else:
    Array = TypeVar("Array")


@dataclass(frozen=True, slots=True)
class LayerWeights(Generic[Array]):
    """One layer's tensors. Matrices are [outputs, inputs], and those with one input are stacked for one product."""

    attention_norm: Array
    qkv: Array
    qkv_bias: Array | None
    query_norm: Array | None
    key_norm: Array | None
    output: Array
    output_bias: Array | None
    mlp_norm: Array
    gate_up: Array
    down: Array


class _Reader(ABC, Generic[Array]):
    """Loads tensors from safetensors files, and checks them against the config."""

    def __init__(self, files: list[Path], config: ModelConfig) -> None:
        self._config = config
        self._entries = {name: entry for path in files for name, entry in read_header(path).items()}

    @abstractmethod
    def _convert(self, stored: Stored) -> Array: ...

    def embeddings(self) -> Array:
        return self._convert(self._read_table("model.embed_tokens.weight"))

    def final_norm(self) -> Array:
        return self._convert(self._read("model.norm.weight", self._config.hidden_size))

    def head(self) -> Array | None:
        """Returns the LM head, or None if it is tied to the embeddings."""
        tied, name = self._config.tied_embeddings, "lm_head.weight"
        if tied and name not in self._entries:
            return None
        head = self._read_table(name)
        # As in `transformers`, a stored head that differs from the embeddings overrules config.json.
        if tied:
            own, embeddings = _in_one_dtype([head, self._read_table("model.embed_tokens.weight")])
            if np.array_equal(own, embeddings):
                return None
        return self._convert(head)

    def layer(self, index: int) -> LayerWeights[Array]:
        config, hidden = self._config, self._config.hidden_size
        query_size, kv_size = config.heads * config.head_dim, config.kv_heads * config.head_dim
        projections = {"q_proj": query_size, "k_proj": kv_size, "v_proj": kv_size}

        def stack(shapes: dict[str, tuple[int, ...]]) -> Array:
            parts = [self._read(f"model.layers.{index}.{name}", *shape) for name, shape in shapes.items()]
            return self._convert(np.concatenate(_in_one_dtype(parts)) if parts[1:] else parts[0])

        def read(name: str, *shape: int) -> Array:
            return stack({name: shape})

        def stack_qkv(part: str, *inputs: int) -> Array:
            return stack({f"self_attn.{name}.{part}": (size, *inputs) for name, size in projections.items()})

        return LayerWeights(
            attention_norm=read("input_layernorm.weight", hidden),
            qkv=stack_qkv("weight", hidden),
            qkv_bias=stack_qkv("bias") if config.qkv_bias else None,
            query_norm=read("self_attn.q_norm.weight", config.head_dim) if config.qk_norm else None,
            key_norm=read("self_attn.k_norm.weight", config.head_dim) if config.qk_norm else None,
            output=read("self_attn.o_proj.weight", hidden, query_size),
            output_bias=read("self_attn.o_proj.bias", hidden) if config.output_bias else None,
            mlp_norm=read("post_attention_layernorm.weight", hidden),
            gate_up=stack({f"mlp.{name}_proj.weight": (config.mlp_size, hidden) for name in ("gate", "up")}),
            down=read("mlp.down_proj.weight", hidden, config.mlp_size),
        )

    def _read_table(self, name: str) -> Stored:
        return self._read(name, self._config.vocab_size, self._config.hidden_size)

    def _read(self, name: str, *shape: int) -> Stored:
        if name not in self._entries:
            raise SetupError(f"the checkpoint lacks the tensor {name}")
        entry = self._entries[name]
        if entry.shape != shape:
            raise SetupError(f"the tensor {name} has shape {entry.shape}, but config.json implies {shape}")
        if entry.dtype not in DTYPES:
            raise SetupError(f"the built-in engine does not support the dtype {entry.dtype} of the tensor {name}")
        return entry.read()


class StoredWeights(_Reader[Stored]):
    """Gives NumPy arrays, in the dtype that they are stored in."""

    def _convert(self, stored: Stored) -> Stored:
        return stored


class Weights(_Reader["torch.Tensor"]):
    """Gives PyTorch tensors. They keep the dtype that they are stored in, unless one is given."""

    def __init__(
        self, files: list[Path], config: ModelConfig, dtype: "torch.dtype | None" = None, device: str = "cpu"
    ) -> None:
        super().__init__(files, config)
        self._dtype = dtype
        self._device = device

    def _convert(self, stored: Stored) -> "torch.Tensor":
        import torch  # takes seconds, and the CPU kernels do without it

        tensor = torch.from_numpy(stored)
        return (tensor.view(torch.bfloat16) if stored.dtype == BFLOAT16_BITS else tensor).to(self._device, self._dtype)


def _in_one_dtype(parts: list[Stored]) -> list[Stored]:
    return parts if len({part.dtype for part in parts}) == 1 else [widen(part) for part in parts]
