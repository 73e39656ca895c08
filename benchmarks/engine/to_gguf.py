"""Writes a Llama checkpoint in llama.cpp's format. The benchmark passes token ids, so the file has no vocabulary."""

import json
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "gate_proj": "ffn_gate",
    "up_proj": "ffn_up",
    "down_proj": "ffn_down",
}
_SETTINGS = {
    "vocab_size": "vocab_size",
    "max_position_embeddings": "context_length",
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
}


def write_gguf(model: Path, target: Path, weights: str) -> None:
    """`weights` is the type of the matrices: "BF16", "F16" or "Q8_0"."""
    config = json.loads((model / "config.json").read_bytes())
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    matrix_type = gguf.GGMLQuantizationType[weights]

    writer = gguf.GGUFWriter(target, "llama")
    writer.add_string("tokenizer.ggml.model", "none")
    for ours, theirs in _SETTINGS.items():
        writer.add_uint32(f"llama.{theirs}", config[ours])
    writer.add_float32("llama.rope.freq_base", config["rope_theta"])
    writer.add_float32("llama.attention.layer_norm_rms_epsilon", config["rms_norm_eps"])

    with safe_open(model / "model.safetensors", "pt") as tensors:
        for name in list(tensors.keys()):
            values, parts = tensors.get_tensor(name).float().numpy(), name.split(".")
            if parts[-2] in ("q_proj", "k_proj"):
                values = values[_partners_adjacent(len(values), head_dim)]
            layer = f"blk.{parts[2]}." if parts[1] == "layers" else ""
            stored = matrix_type if values.ndim == 2 else gguf.GGMLQuantizationType.F32
            writer.add_tensor(f"{layer}{_NAMES[parts[-2]]}.weight", gguf.quantize(values, stored), raw_dtype=stored)

    for finish in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        finish()
    writer.close()


def _partners_adjacent(rows: int, head_dim: int) -> NDArray[np.int64]:
    """The row order that puts the two members of each rotary pair next to each other, where llama.cpp expects them."""
    head, dim = np.divmod(np.arange(rows), head_dim)
    return np.asarray(head * head_dim + dim // 2 + dim % 2 * (head_dim // 2))
