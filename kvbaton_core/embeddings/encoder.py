"""Runs an embedding model through sentence-transformers, on inputs that are already tokenized."""

import json
import platform
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from kvbaton_core.checkpoint import Checkpoint, read_json
from kvbaton_core.embeddings.options import EmbeddingFormat, EmbeddingOptions
from kvbaton_core.embeddings.results import Vectors
from kvbaton_core.errors import SetupError

_PARAMETERS_PER_THREAD = 25_000_000
_MOST_TOKENS = 1 << 17  # for a model that names no limit
_SAMPLE = "A Sample, to check how the model reads text."


class Encoder:
    """The checkpoint's modules, from its transformer to its pooling and beyond. Several threads may run it at once."""

    def __init__(self, checkpoint: Checkpoint, options: EmbeddingOptions) -> None:
        self._device = options.device
        self._model = model = _load(checkpoint, options)
        transformer = model[0]
        prompt = model.prompts.get(model.default_prompt_name) or ""
        self._prompt_length = transformer.preprocess([_SAMPLE], prompt=prompt).get("prompt_length") if prompt else None
        self._pad_id = model.tokenizer.pad_token_id or 0
        self.context: int = min(model.max_seq_length, _MOST_TOKENS)
        """The most tokens in an input."""
        keeps_end = model.tokenizer.truncation_side == "left"
        self.format = EmbeddingFormat(model.get_embedding_dimension(), prompt, transformer.do_lower_case, keeps_end)
        if (checkpoint.folder / "modules.json").exists():
            self._check_tokenizing(checkpoint.name)

        # A small model's products are too short to share among threads, so there each thread runs a batch of its own.
        team = max(1, sum(each.numel() for each in model.parameters()) // _PARAMETERS_PER_THREAD)
        self.lanes = max(1, options.threads // team) if options.device == "cpu" else 1
        """How many batches to run at once."""
        self._lane_threads = options.threads // self.lanes
        if options.device == "cpu" and options.dtype == "float32" and platform.machine() == "x86_64":
            self.set_threads()
            _pack_weights(model, options.step_tokens)
        self.sample = np.array(model.tokenizer("a")["input_ids"], "<u4")
        """A short input that the model is known to take."""
        try:
            self.encode([self.sample])
        except Exception as error:  # or the worker would be ready, and fail at its first request
            raise SetupError(f"{checkpoint.name} loads, but cannot embed a text: {error}") from None

    def set_threads(self) -> None:
        """Gives the calling thread one lane's share of the cores."""
        torch.set_num_threads(self._lane_threads)

    @torch.inference_mode()
    def encode(self, inputs: Sequence[np.ndarray], has_prompt: bool = False) -> Vectors:
        """Returns a row for each input, from one forward pass."""
        lengths = np.array([len(tokens) for tokens in inputs])
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.full(mask.shape, self._pad_id)
        ids[mask] = np.concatenate(inputs)
        arrays = {"input_ids": ids, "attention_mask": mask.astype(np.int64)}
        features: dict[str, Any] = {name: torch.from_numpy(each).to(self._device) for name, each in arrays.items()}
        if has_prompt and self._prompt_length:
            features["prompt_length"] = self._prompt_length
        vectors: Vectors = self._model(features)["sentence_embedding"].float().cpu().numpy()
        if not np.isfinite(vectors).all():
            raise FloatingPointError("the model gave a value that is not finite; another dtype may not")
        return vectors[:, : self.format.dimensions]

    def _check_tokenizing(self, name: str) -> None:
        """Raises unless routers will give a text the tokens that sentence-transformers does."""
        ours = self._model.tokenizer(self.format.prompt + _SAMPLE, truncation=True)["input_ids"]
        if ours != self._model.preprocess([_SAMPLE], prompt=self.format.prompt)["input_ids"][0].tolist():
            raise SetupError(f"{name} puts its inputs in a chat template, which is not supported for embeddings")


def _load(checkpoint: Checkpoint, options: EmbeddingOptions) -> Any:
    from sentence_transformers import SentenceTransformer
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()  # type: ignore[no-untyped-call]
    name, folder = checkpoint.name, str(checkpoint.folder)
    try:
        _check_modules(checkpoint)
        given = {"dtype": getattr(torch, options.dtype)}
        model = SentenceTransformer(
            folder, device=options.device, trust_remote_code=False, local_files_only=True, model_kwargs=given
        )
    except SetupError:
        raise
    except Exception as error:  # neither library has a class of its own for a checkpoint that it refuses
        raise SetupError(f"sentence-transformers cannot load {name}: {error}") from None
    # In place of the repository's own class, `transformers` takes any that has the model's type.
    own_class = checkpoint.config.get("auto_map", {}).get("AutoModel", "").rpartition(".")[2]
    if own_class not in ("", type(model[0].auto_model).__name__):
        raise SetupError(f"{name} needs its own code for {own_class}, and kvbaton runs no code from a checkpoint")
    return model.eval()


def _check_modules(checkpoint: Checkpoint) -> None:
    """Raises unless the checkpoint gives one vector for a text, with the library's own modules."""
    listed, config = checkpoint.folder / "modules.json", checkpoint.folder / "config_sentence_transformers.json"
    if not listed.exists():
        return
    kinds = [module["type"] for module in json.loads(listed.read_bytes())]
    if foreign := [kind for kind in kinds if not kind.startswith("sentence_transformers.")]:
        raise SetupError(f"{checkpoint.name} needs the module {foreign[0]}, and kvbaton runs no code from a checkpoint")
    kind = read_json(config).get("model_type") if config.exists() else None
    if kind not in (None, "SentenceTransformer") or not kinds[0].endswith(".Transformer"):
        raise SetupError(f"{checkpoint.name} is a {kind or kinds[0]}, not a transformer with one vector for a text")


def _pack_weights(model: torch.nn.Module, rows: int) -> None:
    """Lays out each matrix for oneDNN once, where torch would for every product. Some models read the original too."""
    for module in model.modules():
        if type(module) is torch.nn.Linear and torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
            packed = torch.ops.mkldnn._reorder_linear_weight(module.weight.detach(), rows)
            module.forward = partial(_packed_linear, packed, module.bias)  # type: ignore[method-assign]


def _packed_linear(weight: torch.Tensor, bias: torch.Tensor | None, values: torch.Tensor) -> Any:
    return torch.ops.mkldnn._linear_pointwise(values, weight, bias, "none", [], "")
