"""Describes a model or an adapter for Ollama's `/api/tags`, `/api/ps` and `/api/show`."""

import copy
import hashlib
import math
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from safetensors import SafetensorError, safe_open

from kvbaton_core.checkpoint import Checkpoint, stored_dtype
from kvbaton_core.settings import Task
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
        self._size_bytes, self._parameters = _weight_totals(checkpoint)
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
        self._name, self._digest = _tagged(checkpoint.name), checkpoint.weights_hash + checkpoint.tokenizer_hash

    def adapted(self, name: str, adapter_hash: str) -> "Catalog":
        """Returns the description of one of the model's adapters."""
        adapter = copy.copy(self)
        adapter._name, adapter._details = _tagged(name), self._details | {"parent_model": self._name}
        adapter._digest = hashlib.sha256((self._digest + adapter_hash).encode()).hexdigest()
        return adapter

    def tags_entry(self) -> dict[str, Any]:
        return self._entry() | {"modified_at": self._modified_at}

    def ps_entry(self, context_len: int) -> dict[str, Any]:
        return self._entry() | {"expires_at": _NEVER, "size_vram": 0, "context_length": context_len}

    def show_body(self, context_len: int, task: Task = "generate", takes_images: bool = False) -> dict[str, Any]:
        template = self._template
        capabilities = {
            "completion": True,
            "vision": takes_images,
            "tools": template.calls_tools,
            "thinking": template.thinks,
        }
        shape = {name: self._config[key] for name, key in _SHAPE.items() if key in self._config}
        return {
            "modelfile": "",
            "parameters": "",
            "template": template.source,
            "details": self._details,
            "model_info": {"general.architecture": self._family, "general.parameter_count": self._parameters}
            | {f"{self._family}.{name}": value for name, value in (shape | {"context_length": context_len}).items()},
            "capabilities": ["embedding"] if task == "embed" else [name for name, has in capabilities.items() if has],
            "modified_at": self._modified_at,
        }

    def _entry(self) -> dict[str, Any]:
        names = {"name": self._name, "model": self._name}
        return names | {"size": self._size_bytes, "digest": self._digest, "details": self._details}


def _tagged(name: str) -> str:
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def _weight_totals(checkpoint: Checkpoint) -> tuple[int, int]:
    """Returns the weights' bytes and parameters, from the files' headers. A router need not have the files."""
    size_bytes = parameters = 0
    for path in checkpoint.weight_files:
        with suppress(OSError, SafetensorError), safe_open(path, "numpy") as file:
            size_bytes += path.stat().st_size
            parameters += sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
    return size_bytes, parameters
