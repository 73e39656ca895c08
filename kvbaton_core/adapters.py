"""Reads and checks a LoRA adapter in the folder that PEFT saved."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray
from pydantic import BaseModel, FiniteFloat, PositiveInt, ValidationError

from kvbaton_core.checkpoint import Checkpoint, read_json
from kvbaton_core.errors import SetupError, describe
from kvbaton_core.tensor_files import DTYPES, TensorEntry, read_header, widen

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
MOST_RANK = 512
_MOST_SCALE = 1e4  # far beyond any that is trained, and within float16's range
_TENSOR = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_(?P<side>[AB])\.weight")
_LAYER = re.compile(r"\.(\d+)\.")
_EMBEDDINGS = re.compile(r"(^|\.)(lm_head|embed_tokens|embed_in|embed_out|wte|word_embeddings)(\.|$)")
# These options do not change what a saved adapter computes. Any that is not known here must be off.
_HARMLESS_OPTIONS = {
    *("base_model_name_or_path", "revision", "peft_version", "inference_mode", "lora_dropout", "runtime_config"),
    *("megatron_core", "qalora_group_size", "eva_config", "ensure_weight_tying"),
}


class _Config(BaseModel, extra="allow"):
    """The options in adapter_config.json that the engines honour, with PEFT's defaults."""

    peft_type: Literal["LORA"]
    task_type: Literal["CAUSAL_LM"] | None = None
    bias: Literal["none"] = "none"
    init_lora_weights: bool | Literal["gaussian", "eva", "orthogonal"] = True  # the rest change the model's weights
    r: PositiveInt = 8
    lora_alpha: FiniteFloat = 8
    use_rslora: bool = False
    rank_pattern: dict[str, PositiveInt] | None = None
    alpha_pattern: dict[str, FiniteFloat] | None = None
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[str] | str | None = None
    auto_mapping: dict[str, Any] | None = None

    def rank(self, module: str) -> int:
        return int(_first_match(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        alpha, rank = _first_match(self.alpha_pattern, module, self.lora_alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, module: str) -> bool:
        """Returns whether PEFT would adapt this linear module, given that it adapts others of its kind."""
        targets, layers = self.target_modules, self.layers_to_transform
        if self.exclude_modules and _is_named(module, self.exclude_modules):
            return False
        if isinstance(targets, str) and targets.lower() != "all-linear":
            return _is_named(module, targets)
        if isinstance(targets, list) and (module in targets or not _is_named(module, targets)):
            return module in targets
        layer = _LAYER.search(module)
        chosen = [layers] if isinstance(layers, int) else layers
        return not chosen or (layer is not None and int(layer[1]) in chosen)


@dataclass(frozen=True, slots=True)
class Module:
    """What an adapter adds to one linear module: `scale * B @ A @ x`. A is [rank, inputs], and B [outputs, rank]."""

    a: TensorEntry
    b: TensorEntry
    scale: float

    @property
    def rank(self) -> int:
        return self.a.shape[0]

    @property
    def shape(self) -> tuple[int, int]:
        """The [outputs, inputs] of the module's own weight."""
        return self.b.shape[0], self.a.shape[1]

    def read(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Returns A and B in float32, with no scale applied."""
        return widen(self.a.read()), widen(self.b.read())


@dataclass(frozen=True, slots=True)
class Adapter:
    """A PEFT folder that has been checked. It holds no weights."""

    name: str
    folder: Path
    hash: str
    """Covers all that the adapter's output depends on, and not its name or its folder."""
    modules: dict[str, Module]
    """By their names in `transformers`, such as model.layers.0.self_attn.q_proj. Ranks and scales may differ."""

    @property
    def rank(self) -> int:
        """The highest rank of its modules."""
        return max(module.rank for module in self.modules.values())

    @classmethod
    def open(cls, name: str, folder: Path, checkpoint: Checkpoint | None = None) -> "Adapter":
        """Reads the whole folder once. Raises SetupError if it cannot be served, or does not fit the checkpoint."""
        with refusing(name):
            config = _read_config(folder)
            modules = _read_modules(folder, config)
            if checkpoint:
                _check_fit(modules, config, checkpoint)
            return cls(name, folder, _hash_finite_weights(modules), modules)


class AdapterSource(NamedTuple):
    """The folder that the operator named, and what it held then. It is stored as a list, so add fields at the end."""

    path: str
    hash: str
    rank: int
    model: str = ""
    """The id of its model, which the supervisor fills in."""


def split_entry(entry: str) -> tuple[str, str]:
    """Returns the name and the path in NAME=PATH."""
    name, _, path = (part.strip() for part in entry.partition("="))
    if not (name and path and entry.isprintable()):
        raise SetupError(f"an adapter should be given as NAME=PATH (got {entry[:200]!r})")
    return name, path


@contextmanager
def refusing(name: str) -> Iterator[None]:
    """Puts the adapter's name before the cause of a refusal."""
    try:
        yield
    except re.error as error:
        raise SetupError(f"the adapter {name} is refused: {error.pattern!r} is no regex: {error}") from None
    except (SetupError, OSError) as error:
        raise SetupError(f"the adapter {name} is refused: {error}") from None


def _read_config(folder: Path) -> _Config:
    if not (folder / CONFIG_FILE).is_file():
        raise SetupError(f"{folder} has no {CONFIG_FILE}" if folder.is_dir() else f"{folder} is not a folder")
    try:
        config = _Config.model_validate(read_json(folder / CONFIG_FILE))
    except ValidationError as error:
        raise SetupError(f"in {CONFIG_FILE}, {describe(error)}") from None
    for option, value in (config.model_extra or {}).items():
        if value and option not in _HARMLESS_OPTIONS:
            raise SetupError(f"{CONFIG_FILE} sets {option}, and only plain LoRA and rsLoRA are supported")
    return config


def _read_modules(folder: Path, config: _Config) -> dict[str, Module]:
    if not (folder / WEIGHTS_FILE).is_file():
        raise SetupError(f"{folder} has no {WEIGHTS_FILE}; a pickled adapter_model.bin is never read")
    sides: dict[str, dict[str, TensorEntry]] = {}
    for tensor, entry in sorted(read_header(folder / WEIGHTS_FILE).items()):
        if _EMBEDDINGS.search(tensor):
            raise SetupError(f"it changes the embeddings or the LM head ({tensor}), which is not supported")
        if not (found := _TENSOR.fullmatch(tensor)) or len(entry.shape) != 2:
            raise SetupError(f"{tensor} is not the A or B matrix of a linear module")
        if entry.dtype not in DTYPES:
            raise SetupError(f"{tensor} has the dtype {entry.dtype}, which is not one of {', '.join(DTYPES)}")
        sides.setdefault(found["module"], {})[found["side"]] = entry
    if not sides:
        raise SetupError(f"{WEIGHTS_FILE} has no tensors")
    return {name: _as_module(name, pair, config) for name, pair in sides.items()}


def _as_module(name: str, pair: dict[str, TensorEntry], config: _Config) -> Module:
    if len(pair) < 2:
        raise SetupError(f"{name} has only its {min(pair)} matrix")
    if not config.targets(name):
        raise SetupError(f"it has weights for {name}, which {CONFIG_FILE} does not target")
    a, b, rank = pair["A"], pair["B"], config.rank(name)
    if a.shape[0] != rank or b.shape[1] != rank:
        raise SetupError(f"{name} has matrices of {a.shape} and {b.shape}, but {CONFIG_FILE} gives it rank {rank}")
    if rank > MOST_RANK:
        raise SetupError(f"{name} has rank {rank}, and the limit is {MOST_RANK}")
    if abs(scale := config.scale(name)) > _MOST_SCALE:
        raise SetupError(f"the scale of {name} is too large: it is {scale:g}, and the limit is {_MOST_SCALE:g}")
    return Module(a, b, scale)


def _hash_finite_weights(modules: dict[str, Module]) -> str:
    digest = xxhash.xxh3_128()
    for name, module in modules.items():
        digest.update(json.dumps([name, module.scale, module.rank, module.shape]).encode())
        for matrix in module.read():
            if not np.isfinite(matrix).all():
                raise SetupError(f"the weights for {name} include NaN or infinity")
            digest.update(matrix.data)
    return digest.hexdigest()


def _check_fit(modules: dict[str, Module], config: _Config, checkpoint: Checkpoint) -> None:
    """Raises unless each module is one of the model's, of the same shape, and no targeted layer is left out."""
    made_for, architectures = (
        (config.auto_mapping or {}).get("base_model_class"),
        checkpoint.config.get("architectures"),
    )
    if made_for and architectures and made_for not in architectures:
        raise SetupError(f"it was made for a {made_for}, and {checkpoint.name} is a {architectures[0]}")
    shapes = _linear_shapes(checkpoint)
    for name, module in modules.items():
        if (shape := shapes.get(_unwrapped(name))) is None:
            raise SetupError(f"it adapts {name}, which {checkpoint.name} does not have")
        if shape != module.shape:
            raise SetupError(f"it is for a {name} of shape {module.shape}, and that of {checkpoint.name} is {shape}")
    layers = sorted({int(found[1]) for name in shapes if (found := _LAYER.search(name))})
    for kind in sorted({_LAYER.sub(".*.", name, count=1) for name in modules}):
        for name in (kind.replace("*", str(layer)) for layer in layers):
            if name not in modules and _unwrapped(name) in shapes and config.targets(name):
                raise SetupError(f"it targets {name} and has no weights for it, so it is for a model of fewer layers")


def _linear_shapes(checkpoint: Checkpoint) -> dict[str, tuple[int, ...]]:
    """Returns the [outputs, inputs] of the checkpoint's linear modules, by their unwrapped names."""
    shapes, packed = {}, []
    for path in checkpoint.weight_files:
        for tensor, entry in read_header(path).items():
            module, _, part = _unwrapped(tensor).rpartition(".")
            if part in ("qweight", "weight_packed") or (part == "weight" and entry.dtype == "U8"):
                packed.append(module)
            elif part == "weight" and len(entry.shape) == 2:
                shapes[module] = entry.shape
    usual = _usual_shapes(checkpoint.text_config) if packed else {}
    return shapes | {module: shape for module in packed if (shape := usual.get(module.rpartition(".")[2]))}


def _usual_shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """Returns the shapes that a config implies, for weights that are quantized to several values in each element."""
    hidden, heads, mlp = (config.get(key, 1) for key in ("hidden_size", "num_attention_heads", "intermediate_size"))
    head = config.get("head_dim") or hidden // heads
    query, kv = heads * head, config.get("num_key_value_heads", heads) * head
    attention = {"q_proj": (query, hidden), "k_proj": (kv, hidden), "v_proj": (kv, hidden), "o_proj": (hidden, query)}
    return {**attention, "gate_proj": (mlp, hidden), "up_proj": (mlp, hidden), "down_proj": (hidden, mlp)}


def _unwrapped(name: str) -> str:
    """Returns a name without its wrappers, which `transformers` nests in another order than some checkpoints do."""
    return ".".join(part for part in name.split(".") if part not in ("model", "language_model"))


def _is_named(module: str, names: list[str] | str) -> bool:
    """Returns whether the module matches a regex, or ends in one of a list of names."""
    if isinstance(names, str):
        return bool(re.fullmatch(names, module))
    return f".{module}".endswith(tuple(f".{name}" for name in names))


def _first_match(patterns: dict[str, Any] | None, module: str, default: float) -> float:
    matching = (value for pattern, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return next(matching, default)
