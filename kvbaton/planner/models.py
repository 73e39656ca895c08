"""The sizes of a model that decide what it costs to run: from a preset, or from any config.json."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvbaton_core.checkpoint import read_json
from kvbaton_core.errors import SetupError, did_you_mean


@dataclass(frozen=True, slots=True)
class ModelSpec:
    name: str
    """The name that `kvbaton serve` takes."""
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    ffn: int
    """The MLP's intermediate size, which in a mixture of experts is each expert's."""
    vocabulary: int
    max_context: int
    head_size: int = 128
    tied: bool = False
    experts: int = 1
    active_experts: int = 1
    shared_ffn: int = 0
    latent_kv: int = 0
    """The values that a layer keeps for a token, if they are compressed. Every rank keeps them all."""
    weight_bytes: float = 2

    def layer_parameters(self, experts: float) -> float:
        """Returns the parameters of all layers, with this many of each layer's experts."""
        attention = 2 * (self.heads + (0 if self.latent_kv else self.kv_heads)) * self.head_size
        return self.layers * self.hidden * (attention + 3 * (self.ffn * experts + self.shared_ffn))

    def experts_reached(self, tokens: float) -> float:
        return float(self.experts * (1 - (1 - self.active_experts / self.experts) ** tokens))

    @property
    def size_bytes(self) -> float:
        embeddings = self.vocabulary * self.hidden * (1 if self.tied else 2)
        return self.layer_parameters(self.experts) * self.weight_bytes + 2 * embeddings

    def kv_bytes_per_token(self, ranks: int) -> int:
        """Returns a token's KV size in 16 bits, over all ranks. With more ranks than KV heads, the heads are copied."""
        values = self.latent_kv * ranks or 2 * max(self.kv_heads, ranks) * self.head_size
        return 2 * self.layers * values


PRESETS = {
    "llama-2-70b": ModelSpec("meta-llama/Llama-2-70b-chat-hf", 80, 8192, 64, 8, 28_672, 32_000, 4096),
    "llama-3.1-8b": ModelSpec("meta-llama/Llama-3.1-8B-Instruct", 32, 4096, 32, 8, 14_336, 128_256, 131_072),
    "llama-3.1-70b": ModelSpec("meta-llama/Llama-3.1-70B-Instruct", 80, 8192, 64, 8, 28_672, 128_256, 131_072),
    "qwen2.5-7b": ModelSpec("Qwen/Qwen2.5-7B-Instruct", 28, 3584, 28, 4, 18_944, 152_064, 32_768),
}


def find_model(name: str) -> ModelSpec:
    """Returns the model that `name` gives: a preset, a config.json, a folder that holds one, or a model on the hub."""
    for key, preset in PRESETS.items():
        if name.lower() in (key, preset.name.lower()):
            return preset
    path = Path(name).expanduser()
    if path.exists():
        file = path / "config.json" if path.is_dir() else path
        return from_config(str(file.absolute().parent), read_json(file))
    if name.count("/") != 1 or name.startswith((".", "/", "~")) or name.endswith(".json"):
        forms = f"a preset ({', '.join(PRESETS)}), a config.json, a folder or a hub name"
        raise SetupError(f"the model {name[:100]} should be {forms}; {did_you_mean(name.lower(), PRESETS)}")
    from huggingface_hub import hf_hub_download

    try:
        return from_config(name, read_json(Path(hf_hub_download(name, "config.json"))))
    except SetupError:
        raise
    except Exception as error:  # the hub's client lets the errors of its HTTP library through
        reason = str(error).strip().partition("\n")[0]
        raise SetupError(f"cannot get the config.json of {name}, so give it as a file: {reason}") from None


def from_config(name: str, given: dict[str, Any]) -> ModelSpec:
    config = given | (given["text_config"] if isinstance(given.get("text_config"), dict) else {})

    def size(*keys: str, default: int | None = None) -> int:
        value = next((config[key] for key in keys if config.get(key)), default)
        if not isinstance(value, int) or not 0 <= value < 2**31:
            raise SetupError(f"the config.json of {name} needs a whole number for {keys[0]} (got {value!r:.40})")
        return value

    hidden, heads = size("hidden_size", "n_embd"), size("num_attention_heads", "n_head")
    experts = size("num_local_experts", "num_experts", "n_routed_experts", default=1)
    ffn = size("moe_intermediate_size", "intermediate_size", default=hidden * 8 // 3)
    latent = size("kv_lora_rank", default=0)
    return ModelSpec(
        name=name,
        layers=size("num_hidden_layers", "n_layer"),
        hidden=hidden,
        heads=heads,
        kv_heads=size("num_key_value_heads", default=heads),
        ffn=ffn,
        vocabulary=size("vocab_size"),
        max_context=size("max_position_embeddings", "n_positions", default=2**30),
        head_size=size("head_dim", "v_head_dim", default=max(1, hidden // heads)),
        tied=bool(config.get("tie_word_embeddings")),
        experts=experts,
        active_experts=min(experts, size("num_experts_per_tok", default=1)),
        shared_ffn=size("shared_expert_intermediate_size", default=ffn * size("n_shared_experts", default=0)),
        latent_kv=latent and latent + size("qk_rope_head_dim", default=0),
        weight_bytes=_weight_bytes(config.get("quantization_config")),
    )


def _weight_bytes(quantization: object) -> float:
    if not isinstance(quantization, dict):
        return 2
    bits = quantization.get("bits")
    if isinstance(bits, int) and 0 < bits <= 16:
        return bits / 8
    return 0.5 if quantization.get("load_in_4bit") or "fp4" in str(quantization.get("quant_method")) else 1
