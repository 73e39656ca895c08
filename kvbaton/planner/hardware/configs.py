"""Reads a model's architecture from its config.json."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from kvbaton.planner.hardware.models import (
    BF16,
    FP8,
    FP8_BLOCK,
    INT4,
    INT8,
    MXFP4,
    NVFP4,
    Attention,
    Experts,
    Mlps,
    ModelSpec,
    Precision,
)
from kvbaton_core.errors import SetupError

_MOST_LAYERS = 10_000
_GEMMA = {"head_dim": 256, "tie_word_embeddings": True}
_PLAIN_MLP = {"mlp_matrices": 2}
_GATED_OUTPUT = {"attn_output_gate": True, "full_attention_interval": 4}
MODEL_TYPES: dict[str, dict[str, Any]] = {
    **{
        name: {}
        for names in (
            "llama mistral ministral ministral3 phi3 granite olmo2 olmo3 smollm3 glm glm4 stablelm seed_oss internlm2",
            "qwen2 qwen2_vl qwen2_vl_text qwen2_5_vl qwen2_5_vl_text qwen3 qwen3_vl_text",
            "mixtral qwen2_moe qwen3_moe qwen3_vl_moe_text olmoe phimoe granitemoe gpt_oss minimax_m2 glm4_moe",
            "deepseek_v2 deepseek_v3 deepseek_v32 kimi_k2 glm4_moe_lite glm_moe_dsa",
        )
        for name in names.split()
    },
    **dict.fromkeys(("gpt_neox", "phi", "nemotron", "nemotron_h"), _PLAIN_MLP),
    **dict.fromkeys(("gpt2", "starcoder2"), _PLAIN_MLP | {"tie_word_embeddings": True}),
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), _GATED_OUTPUT),
    "cohere": {"tie_word_embeddings": True},
    "cohere2": {"tie_word_embeddings": True, "sliding_window_pattern": 4},
    "gemma": _GEMMA,
    "gemma2": _GEMMA | {"sliding_window_pattern": 2},
    "gemma3_text": _GEMMA
    | {"sliding_window_pattern": 6, "num_attention_heads": 8, "num_key_value_heads": 4}
    | {"vocab_size": 262_208, "max_position_embeddings": 131_072},
    "gemma4_text": _GEMMA | {"sliding_window_pattern": 6},
    "llama4_text": {"n_shared_experts": 1, "attention_chunk_size": 8192, "sliding_window_pattern": 4},
}
"""The architectures that are understood, each with what its config.json may leave unsaid."""
_NOT_MODELLED = ("num_kv_shared_layers", "hidden_size_per_layer_input", "moe_latent_size", "cross_attention_layers")
_PATTERN_LETTERS = {"M": "mamba", "*": "full_attention", "-": "mlp", "E": "moe"}


def from_config(name: str, given: dict[str, Any], precision: Precision | None = None) -> ModelSpec:
    """Returns the language model that a config.json describes, without its vision tower or draft layers.

    `precision` takes the place of the config's.
    """
    config = _Config(name, given)
    layers, hidden = config.layer_kinds(), config.hidden
    counts = Counter(layers)
    mlps, experts = _feed_forward(config, layers)
    return ModelSpec(
        name=name,
        hidden=hidden,
        vocabulary=config.size("vocab_size"),
        max_context=config.size("max_position_embeddings", "n_positions", default=2**30),
        tied=bool(config.get("tie_word_embeddings")),
        attention=tuple(each for kind, count in counts.items() for each in _attention(config, kind, count)),
        mlps=mlps,
        experts=experts,
        precision=precision or _precision(config),
    )


class _Config:
    def __init__(self, name: str, given: dict[str, Any]) -> None:
        self.name = name
        values = given | (given["text_config"] if isinstance(given.get("text_config"), dict) else {})
        self.model_type = str(values.get("model_type", "llama"))
        if self.model_type not in MODEL_TYPES:
            raise self.refusal(f"the architecture {self.model_type[:60]!r}")
        self._values = MODEL_TYPES[self.model_type] | values
        if feature := next(filter(self.get, _NOT_MODELLED), None):
            raise self.refusal(feature)
        self._values |= self._global_attention()
        self.hidden = self.size("hidden_size", "n_embd")

    def get(self, key: str) -> Any:
        return self._values.get(key)

    def size(self, *keys: str, default: int | None = None) -> int:
        """Returns the first of these sizes that is set, and is not 0."""
        value = next(filter(None, map(self.get, keys)), default)
        if not isinstance(value, int) or not 0 <= value < 2**31:
            raise SetupError(f"the config.json of {self.name} needs a whole number for {keys[0]} (got {value!r:.40})")
        return value

    def items(self, *keys: str) -> list[Any]:
        """Returns the first of these lists that is set, or an empty one."""
        value: object = next(filter(None, map(self.get, keys)), [])
        if not isinstance(value, list | str):
            raise SetupError(f"the config.json of {self.name} needs a list for {keys[0]} (got {value!r:.40})")
        return list(value)

    def refusal(self, what: str) -> SetupError:
        return SetupError(
            f"the planner does not understand {what}, in the config.json of {self.name}; "
            "measure the model with `kvbaton profile`, and plan with --profile"
        )

    def _global_attention(self) -> dict[str, Any]:
        """Returns the sizes of Gemma 4's full layers, which `transformers` saves by layer, under their own keys."""
        if not (by_layer := self.get("per_layer_config")):
            return {}
        first = next(iter(by_layer.values())) if isinstance(by_layer, dict) else None
        if self.model_type != "gemma4_text" or not isinstance(first, dict):
            raise self.refusal("per_layer_config")
        return {
            "global_head_dim": first.get("head_dim"),
            "num_global_key_value_heads": first.get("num_key_value_heads"),
        }

    def layer_kinds(self) -> list[str]:
        if listed := self.items("hybrid_override_pattern", "layers_block_type", "layer_types"):
            return [_PATTERN_LETTERS.get(kind, kind) for kind in map(str, listed)]
        if (count := self.size("num_hidden_layers", "n_layer")) > _MOST_LAYERS:
            raise self.refusal(f"a model of over {_MOST_LAYERS:,} layers")
        slides = self.get("use_sliding_window") is not False and self.get("sliding_window")
        if period := self.size("full_attention_interval", default=0):
            other = "linear_attention"
        elif slides or self.get("attention_chunk_size"):
            other, period = "sliding_attention", self.size("sliding_window_pattern", default=count + 1)
        else:
            return ["full_attention"] * count
        return [other if number % period else "full_attention" for number in range(1, count + 1)]


def _attention(config: _Config, kind: str, layers: int) -> Iterator[Attention]:
    is_gated_delta = kind == "linear_attention" and config.model_type != "nemotron_h"
    match kind:
        case "full_attention" | "indexed_attention" if config.get("kv_lora_rank"):
            yield from _latent(config, layers)
        case "full_attention" | "attention":
            yield _grouped(config, layers, math.inf)
        case "sliding_attention" | "chunked_attention":
            yield _grouped(config, layers, config.size("sliding_window", "attention_chunk_size"))
        case "linear_attention" | "mamba":
            yield _gated_delta(config, layers) if is_gated_delta else _mamba(config, layers)
        case "mlp" | "moe":
            pass
        case _:
            raise config.refusal(f"layers of the kind {kind[:60]!r}")


def _grouped(config: _Config, layers: int, window: float) -> Attention:
    is_full, heads = window == math.inf, config.size("num_attention_heads", "n_head")
    kv_heads = config.size("num_key_value_heads", default=heads)
    size = config.size("head_dim", "attention_head_dim", default=max(1, config.hidden // heads))
    keys_are_values = is_full and config.get("attention_k_eq_v")  # one projection, though both are kept
    if is_full:
        size = config.size("global_head_dim", default=size)
    if keys_are_values:
        kv_heads = config.size("num_global_key_value_heads", default=kv_heads)
    projections = heads * (3 if config.get("attn_output_gate") else 2) + kv_heads * (1 if keys_are_values else 2)
    return Attention(
        "full" if is_full else "sliding",
        layers,
        heads,
        parameters=config.hidden * projections * size,
        kv_heads=kv_heads,
        kv_values=2 * size,
        prefill_flops=4 * size,
        decode_flops=4 * size,
        keeps=window,
        reads=window,
    )


def _latent(config: _Config, layers: int) -> Iterator[Attention]:
    """Yields MLA, and the indexer that picks the tokens it reads if it is sparse."""
    hidden, heads, rank = config.hidden, config.size("num_attention_heads"), config.size("kv_lora_rank")
    plain, rotary, value = map(config.size, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    query_rank, picked = config.size("q_lora_rank", default=0), config.size("index_topk", default=0)
    # Decode, and all of sparse attention, work on the latent itself. Dense prefill expands it into heads first.
    latent_flops = 2 * (2 * rank + rotary)
    yield Attention(
        "latent",
        layers,
        heads,
        parameters=heads * ((query_rank or hidden) * (plain + rotary) + rank * (plain + value) + value * hidden),
        copied_parameters=hidden * (query_rank + rank + rotary),
        kv_values=rank + rotary,
        prefill_flops=latent_flops if picked else 2 * (plain + rotary + value),
        decode_flops=latent_flops,
        reads=picked or math.inf,
    )
    if picked:
        heads, size = config.size("index_n_heads"), config.size("index_head_dim")
        yield Attention(
            "indexer",
            layers,
            heads,
            parameters=0,
            copied_parameters=(query_rank or hidden) * heads * size + hidden * (size + heads),
            kv_values=size,
            prefill_flops=2 * size,
            decode_flops=2 * size,
        )


def _gated_delta(config: _Config, layers: int) -> Attention:
    heads, key_size = config.size("linear_num_value_heads"), config.size("linear_key_head_dim")
    keys, values = config.size("linear_num_key_heads") * key_size, heads * config.size("linear_value_head_dim")
    convolved = (2 * keys + values) * (config.size("linear_conv_kernel_dim") - 1)
    parameters = config.hidden * (2 * keys + 3 * values + 2 * heads)
    return Attention(
        "linear", layers, heads, parameters, state_bytes=_state_bytes(config, values * key_size, convolved)
    )


def _mamba(config: _Config, layers: int) -> Attention:
    heads, state = config.size("mamba_num_heads"), config.size("ssm_state_size")
    inner, groups = heads * config.size("mamba_head_dim"), 2 * config.size("n_groups") * state
    convolved = (inner + groups) * (config.size("conv_kernel") - 1)
    parameters = config.hidden * (3 * inner + groups + heads)
    state_bytes = _state_bytes(config, inner * state, convolved)
    return Attention("state-space", layers, heads, parameters, state_bytes=state_bytes)


def _state_bytes(config: _Config, recurrent_values: int, convolved_values: int) -> int:
    is_wide = "float32" in (config.get("mamba_ssm_dtype"), config.get("mamba_ssm_cache_dtype"))
    return recurrent_values * (4 if is_wide else 2) + convolved_values * 2


def _feed_forward(config: _Config, kinds: list[str]) -> tuple[Mlps, Experts]:
    matrices = config.size("mlp_matrices", default=3)
    per_unit = matrices * config.hidden  # the parameters for each unit of an MLP's width
    width = config.size("intermediate_size_mlp", "intermediate_size", "n_inner", default=8 * config.hidden // matrices)
    total = config.size("num_local_experts", "num_experts", "n_routed_experts", default=0)
    if config.model_type == "nemotron_h":  # each of its layers is a mixer or an MLP, and not both
        dense, sparse = kinds.count("mlp"), kinds.count("moe")
    else:
        sparse = sum(_is_sparse(config, number) for number in range(len(kinds))) if total > 1 else 0
        dense = len(kinds) - sparse
    if not sparse:
        return Mlps(dense, dense * width * per_unit, (width,)), Experts()
    expert_width = config.size("moe_intermediate_size", "intermediate_size")
    shared_keys = "shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size"
    shared = config.size(*shared_keys, default=expert_width * config.size("n_shared_experts", default=0))
    if config.get("enable_moe_block"):  # Gemma keeps its dense MLP beside the experts
        shared = width
    active = min(total, config.size("num_experts_per_tok", "top_k_experts"))
    parameters = (dense * width + sparse * shared) * per_unit + sparse * total * config.hidden
    mlps = Mlps(dense + sparse * bool(shared), parameters, (width, shared) if dense else (shared,))
    return mlps, Experts(sparse, total, active, expert_width * per_unit, expert_width)


def _is_sparse(config: _Config, layer: int) -> bool:
    if kinds := config.items("mlp_layer_types"):
        return kinds[layer : layer + 1] == ["sparse"]
    period = config.size("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_freq", default=1)
    is_dense = layer < config.size("first_k_dense_replace", default=0) or layer in config.items("mlp_only_layers")
    return not is_dense and (layer + 1) % period == 0


def _precision(config: _Config) -> Precision:
    if not isinstance(scheme := config.get("quantization_config"), dict):
        return BF16
    method = f"{scheme.get('quant_algo', '')} {scheme.get('quant_method', '')}".lower().strip()
    groups = scheme.get("config_groups")
    group = next(iter(groups.values()), None) if isinstance(groups, dict) else None
    weights = group["weights"] if isinstance(group, dict) and isinstance(group.get("weights"), dict) else {}
    bits = (
        weights.get("num_bits") or scheme.get("bits") or next((n for n in (4, 8) if scheme.get(f"load_in_{n}bit")), 0)
    )
    is_float = weights.get("type") == "float"
    if "mxfp4" in method:
        return MXFP4
    if "fp4" in method or (bits == 4 and is_float):
        return NVFP4
    if bits == 4:
        group_size = weights.get("group_size") or scheme.get("group_size")
        scale_bytes = 2 / group_size if isinstance(group_size, int) and group_size > 0 else 0
        return INT4._replace(bytes=max(INT4.bytes, 0.5 + scale_bytes))
    if scheme.get("weight_block_size") or weights.get("block_structure"):
        return FP8_BLOCK
    if "fp8" in method or bits == 8:
        return FP8 if is_float or "fp8" in method else INT8
    raise SetupError(
        f"the planner cannot tell the weights' precision from the quantization {method[:60]!r}, in the config.json of "
        f"{config.name}; give it with --weights"
    )
