"""Reads a checkpoint's config.json, and refuses by name whatever the built-in engine would get wrong."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvbaton_core.errors import SetupError

_SHAPE = {"vocab_size": 32000, "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
_MISTRAL = _SHAPE | {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}
_QWEN = _SHAPE | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
# What `transformers` assumes for a key that a config leaves out. Asking it would add seconds to each worker's start.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "LlamaForCausalLM": _SHAPE | {"intermediate_size": 11008, "max_position_embeddings": 2048},
    "MistralForCausalLM": _MISTRAL | {"sliding_window": 4096},
    "Qwen2ForCausalLM": _QWEN,
    "Qwen3ForCausalLM": _QWEN | {"head_dim": 128},
}
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim")
_ONLY_VALUE = {
    "hidden_act": "silu",
    "partial_rotary_factor": 1.0,
    "rope_interleaved": False,
    "is_causal": True,
    "mlp_bias": False,
    "quantization_config": None,
    "dual_chunk_attention_config": None,
}


@dataclass(frozen=True, slots=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_context: int
    norm_eps: float
    rope_frequencies: tuple[float, ...]
    """Radians per position for each rotated pair; each is exactly a float32."""
    windows: tuple[int, ...]
    """For each layer, how many tokens a token attends to, itself included."""
    qkv_bias: bool
    output_bias: bool
    qk_norm: bool
    tied_embeddings: bool
    weights_dtype: str

    @property
    def parameter_count(self) -> int:
        """The parameters in the matrices alone: norms and biases are too small to matter for memory."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        embeddings = self.vocab_size * (1 if self.tied_embeddings else 2)
        return self.hidden_size * (self.layers * (attention + 3 * self.mlp_size) + embeddings)

    @property
    def kv_values_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim


def parse_config(raw: dict[str, Any]) -> ModelConfig:
    architecture = (raw.get("architectures") or [f"{str(raw.get('model_type')).capitalize()}ForCausalLM"])[0]
    if architecture not in _DEFAULTS:
        raise SetupError(
            f"the built-in engine does not run the architecture {architecture}; it runs {', '.join(_DEFAULTS)}"
        )
    try:
        return _parse(architecture, _DEFAULTS[architecture] | raw)
    except KeyError as error:
        raise SetupError(f"the model's config.json lacks {error}") from None
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise SetupError(f"the model's config.json holds a value of the wrong kind: {error}") from None


def _parse(architecture: str, raw: dict[str, Any]) -> ModelConfig:
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    for key, supported in _ONLY_VALUE.items():
        if (value := rope.get(key, raw.get(key))) not in (None, supported):
            raise _unsupported(key, value)
    if nested := [key for key, value in rope.items() if isinstance(value, dict)]:
        raise _unsupported("rope_parameters", f"one set for each of {', '.join(nested)}")
    for key in _SIZES:
        if raw.get(key) is not None and int(raw[key]) < 1:
            raise _unsupported(key, raw[key])
    heads = int(raw["num_attention_heads"])
    kv_heads = int(raw.get("num_key_value_heads") or heads)
    if heads % kv_heads:
        raise SetupError(f"the model's config.json cannot share {kv_heads} KV heads evenly among {heads} heads")
    head_dim = int(raw.get("head_dim") or raw["hidden_size"] // heads)
    attention_bias = architecture in ("LlamaForCausalLM", "Qwen3ForCausalLM") and bool(raw.get("attention_bias"))
    return ModelConfig(
        vocab_size=int(raw["vocab_size"]),
        hidden_size=int(raw["hidden_size"]),
        mlp_size=int(raw["intermediate_size"]),
        layers=int(raw["num_hidden_layers"]),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        max_context=int(raw["max_position_embeddings"]),
        norm_eps=float(raw.get("rms_norm_eps", 1e-6)),
        rope_frequencies=tuple(_rope_frequencies(raw, rope, head_dim).tolist()),
        windows=_windows(architecture, raw),
        qkv_bias=attention_bias or architecture == "Qwen2ForCausalLM",
        output_bias=attention_bias,
        qk_norm=architecture == "Qwen3ForCausalLM",
        tied_embeddings=bool(raw.get("tie_word_embeddings")),
        weights_dtype=raw.get("dtype") or raw.get("torch_dtype") or "float32",
    )


def _rope_frequencies(raw: dict[str, Any], rope: dict[str, Any], head_dim: int) -> NDArray[np.float32]:
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / head_dim
    theta = float(rope.get("rope_theta", raw.get("rope_theta", 1e4)))
    frequencies = 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "linear":
        frequencies /= rope["factor"]
    elif kind == "llama3":
        # Slow waves are stretched by the factor, fast ones are left alone, and those between are blended.
        key = "original_max_position_embeddings"
        turns = (raw.get(key) or rope.get(key) or raw["max_position_embeddings"]) * frequencies / (2 * math.pi)
        kept = np.clip((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
        frequencies = kept * frequencies + (1 - kept) * frequencies / rope["factor"]
    elif kind != "default":
        raise _unsupported("rope_type", kind)
    return frequencies.astype(np.float32)


def _windows(architecture: str, raw: dict[str, Any]) -> tuple[int, ...]:
    layers, full = range(raw["num_hidden_layers"]), int(raw["max_position_embeddings"])
    if unknown := set(raw.get("layer_types") or ()) - {"full_attention", "sliding_attention"}:
        raise _unsupported("layer_types", sorted(unknown))
    if len(raw.get("layer_types") or layers) != len(layers):
        raise SetupError(f"the model's config.json has {len(raw['layer_types'])} layer_types for {len(layers)} layers")
    mistral = architecture == "MistralForCausalLM"
    if architecture == "LlamaForCausalLM" or not (mistral or raw.get("use_sliding_window")):
        sliding = [False for _ in layers]
    elif raw.get("layer_types"):
        sliding = [kind == "sliding_attention" for kind in raw["layer_types"]]
    else:
        sliding = [mistral or layer >= raw["max_window_layers"] for layer in layers]
    return tuple(int(raw["sliding_window"] or full) if slides else full for slides in sliding)


def _unsupported(key: str, value: object) -> SetupError:
    return SetupError(f"the built-in engine does not support {key}={value!r} in the model's config.json")
