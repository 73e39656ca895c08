"""Describes the served model for Ollama's `/api/tags`, `/api/ps` and `/api/show`."""

import math
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from safetensors import SafetensorError, safe_open

from kvbaton_core.checkpoint import Checkpoint, stored_dtype
from router.processing.templates import ChatTemplate

_NEVER = "9999-01-01T00:00:00Z"
_PRECISIONS = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}
_SHAPE = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "vocab_size": "vocab_size",
}


class Catalog:
    def __init__(self, checkpoint: Checkpoint, template: ChatTemplate) -> None:
        self._config = config = checkpoint.text_config
        self._template = template
        self._family = str(config.get("model_type", "unknown"))
        size_bytes, self._parameters = _weight_totals(checkpoint)
        billions, millions = self._parameters / 1e9, self._parameters / 1e6
        self._details = {
            "parent_model": "",
            "format": "safetensors",
            "family": self._family,
            "families": [self._family],
            "parameter_size": f"{billions:.1f}B" if billions >= 1 else f"{millions:.0f}M",
            "quantization_level": _PRECISIONS.get(str(stored_dtype(checkpoint.config)), "unknown"),
        }
        self._modified_at = datetime.now(UTC).isoformat()
        name, digest = checkpoint.name, checkpoint.weights_hash + checkpoint.tokenizer_hash
        name = name if ":" in name.rpartition("/")[2] else f"{name}:latest"
        self._entry = {"name": name, "model": name, "size": size_bytes, "digest": digest, "details": self._details}

    def tags_entry(self) -> dict[str, Any]:
        return self._entry | {"modified_at": self._modified_at}

    def ps_entry(self, context_len: int) -> dict[str, Any]:
        return self._entry | {"expires_at": _NEVER, "size_vram": 0, "context_length": context_len}

    def show_body(self, context_len: int) -> dict[str, Any]:
        template = self._template
        calls_tools = template.calls_tools
        capabilities = {"completion": True, "tools": calls_tools, "thinking": template.thinks}
        shape = {name: self._config[key] for name, key in _SHAPE.items() if key in self._config}
        return {
            "modelfile": "",
            "parameters": "",
            "template": template.source,
            "details": self._details,
            "model_info": {"general.architecture": self._family, "general.parameter_count": self._parameters}
            | {f"{self._family}.{name}": value for name, value in (shape | {"context_length": context_len}).items()},
            "capabilities": [name for name, has in capabilities.items() if has],
            "modified_at": self._modified_at,
        }


def _weight_totals(checkpoint: Checkpoint) -> tuple[int, int]:
    """Returns the weights' bytes and parameters, from the files' headers. A router need not have the files."""
    size_bytes = parameters = 0
    for path in checkpoint.weight_files:
        with suppress(OSError, SafetensorError), safe_open(path, "numpy") as file:
            size_bytes += path.stat().st_size
            parameters += sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
    return size_bytes, parameters
