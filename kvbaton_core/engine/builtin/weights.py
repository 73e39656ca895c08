"""Reads a checkpoint's tensors one layer at a time, so that loading never holds the model twice."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvbaton_core.engine.builtin.config import ModelConfig
from kvbaton_core.errors import SetupError

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True, slots=True)
class LayerWeights:
    """One layer's tensors. Matrices are [outputs, inputs], and those with one input are stacked for one product."""

    attention_norm: Tensor
    qkv: Tensor
    qkv_bias: Tensor | None
    query_norm: Tensor | None
    key_norm: Tensor | None
    output: Tensor
    output_bias: Tensor | None
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor


class Weights:
    """Loads tensors from safetensors files. They keep the dtype that they are stored in, unless one is given."""

    def __init__(
        self, files: list[Path], config: ModelConfig, dtype: torch.dtype | None = None, device: str = "cpu"
    ) -> None:
        self._config = config
        self._dtype = dtype
        self._device = device
        self._file_of: dict[str, Path] = {}
        for path in files:
            try:
                with safe_open(path, "pt") as tensors:
                    self._file_of |= dict.fromkeys(tensors.keys(), path)
            except (SafetensorError, OSError) as error:
                raise SetupError(f"cannot read {path}: {error}") from None

    def embeddings(self) -> Tensor:
        return self._read("model.embed_tokens.weight", self._config.vocab_size, self._config.hidden_size)

    def final_norm(self) -> Tensor:
        return self._read("model.norm.weight", self._config.hidden_size)

    def head(self) -> Tensor | None:
        """Returns the LM head, or None if it is tied to the embeddings."""
        config, name = self._config, "lm_head.weight"
        if config.tied_embeddings and name not in self._file_of:
            return None
        head = self._read(name, config.vocab_size, config.hidden_size)
        # As in `transformers`, a stored head that differs from the embeddings overrules config.json.
        return None if config.tied_embeddings and torch.equal(head, self.embeddings()) else head

    def layer(self, index: int) -> LayerWeights:
        config, hidden = self._config, self._config.hidden_size
        query_size, kv_size = config.heads * config.head_dim, config.kv_heads * config.head_dim
        projections = {"q_proj": query_size, "k_proj": kv_size, "v_proj": kv_size}

        def read(name: str, *shape: int) -> Tensor:
            return self._read(f"model.layers.{index}.{name}", *shape)

        def stack_qkv(part: str, *inputs: int) -> Tensor:
            return torch.cat([read(f"self_attn.{name}.{part}", size, *inputs) for name, size in projections.items()])

        return LayerWeights(
            attention_norm=read("input_layernorm.weight", hidden),
            qkv=stack_qkv("weight", hidden),
            qkv_bias=stack_qkv("bias") if config.qkv_bias else None,
            query_norm=read("self_attn.q_norm.weight", config.head_dim) if config.qk_norm else None,
            key_norm=read("self_attn.k_norm.weight", config.head_dim) if config.qk_norm else None,
            output=read("self_attn.o_proj.weight", hidden, query_size),
            output_bias=read("self_attn.o_proj.bias", hidden) if config.output_bias else None,
            mlp_norm=read("post_attention_layernorm.weight", hidden),
            gate_up=torch.cat([read(f"mlp.{name}_proj.weight", config.mlp_size, hidden) for name in ("gate", "up")]),
            down=read("mlp.down_proj.weight", hidden, config.mlp_size),
        )

    def _read(self, name: str, *shape: int) -> Tensor:
        if name not in self._file_of:
            raise SetupError(f"the checkpoint lacks the tensor {name}")
        # Opened for each tensor: a file that stayed mapped would count as a second copy of the weights.
        with safe_open(self._file_of[name], "pt") as tensors:
            tensor: Tensor = tensors.get_tensor(name)
        if tensor.shape != shape:
            raise SetupError(f"the tensor {name} has shape {tuple(tensor.shape)}, but config.json implies {shape}")
        if tensor.dtype not in _DTYPES:
            raise SetupError(f"the built-in engine does not support the dtype {tensor.dtype} of the tensor {name}")
        return tensor.to(self._device, self._dtype)
