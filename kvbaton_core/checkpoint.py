"""A model's files in a local folder, and the hashes that say which model they are."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import xxhash

from kvbaton_core.errors import SetupError

TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "merges.txt", "vocab.txt")
WEIGHT_INDEX = "model.safetensors.index.json"
SINGLE_WEIGHTS = "model.safetensors"
EMBEDDING_FILES = (
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_*_config.json",
    *(f"[0-9]_*/{name}" for name in ("config.json", "model.safetensors", "pytorch_model.bin")),
)
"""Patterns for the small files in which sentence-transformers keeps what follows the model, such as its pooling."""
_ENCODERS = {
    *("albert", "bert", "camembert", "deberta", "deberta-v2", "distilbert", "electra", "modernbert", "mpnet"),
    *("nomic_bert", "roberta", "xlm-roberta"),
}


@dataclass(frozen=True, slots=True)
class Checkpoint:
    name: str
    folder: Path
    config: dict[str, Any]
    """The config.json as it is written, which may leave any value to the defaults of `transformers`."""
    generation_config: dict[str, Any]
    weight_files: list[Path]
    weights_hash: str
    tokenizer_hash: str

    @property
    def text_config(self) -> dict[str, Any]:
        """The language model's config, with the defaults of `transformers` for what the file leaves out.

        It imports `transformers`, which takes seconds in a process that has not: routers and vLLM's workers have.
        """
        return self.config | _set_values(_text_section(self.config)) | _set_values(_with_defaults(self.config))

    @property
    def vocab_size(self) -> int:
        size = _text_section(self.config).get("vocab_size") or self.text_config.get("vocab_size")
        if not isinstance(size, int):
            raise SetupError(f"the config.json of {self.name} gives no vocab_size")
        return size

    @property
    def eos_token_ids(self) -> frozenset[int]:
        """The end-of-text ids that the configs name at any level, or else the architecture's default.

        A default is for the architecture's first vocabulary, and in another it may be ordinary text.
        """
        configs = (self.generation_config, self.config, _text_section(self.config))
        named = [config["eos_token_id"] for config in configs if "eos_token_id" in config]
        return frozenset(
            token
            for ids in named or [self.text_config.get("eos_token_id")]
            for token in (ids if isinstance(ids, list) else [ids])
            if token is not None
        )

    @classmethod
    def open(cls, folder: Path, name: str | None = None, weights_hash: str | None = None) -> "Checkpoint":
        """Opens a model folder and hashes its weights. A router's host is given the hash, and needs no weights."""
        if lacking := missing_file(folder, with_weights=weights_hash is None):
            raise SetupError(f"the model in {folder} has no {lacking}")
        weights, generation = weight_files(folder), folder / "generation_config.json"
        return cls(
            name=name or folder.name,
            folder=folder,
            config=read_json(folder / "config.json"),
            generation_config=read_json(generation) if generation.exists() else {},
            weight_files=weights,
            weights_hash=weights_hash or _hash_files([folder / "config.json", *weights, *_embedding_files(folder)]),
            tokenizer_hash=_hash_files(_tokenizer_files(folder)[:1]),
        )


def checkpoint_task(folder: Path) -> Literal["generate", "embed"]:
    """Returns "embed" for a model that sentence-transformers saved, or for an encoder, which cannot generate."""
    is_encoder = str(read_json(folder / "config.json").get("model_type")) in _ENCODERS
    return "embed" if is_encoder or (folder / "modules.json").exists() else "generate"


def stored_dtype(config: dict[str, Any]) -> str | None:
    """Returns the dtype that a config.json gives for the weights, under either name and at either level."""
    named = (section.get(key) for section in (config, _text_section(config)) for key in ("dtype", "torch_dtype"))
    return next((dtype for dtype in named if isinstance(dtype, str)), None)


def missing_file(folder: Path, with_weights: bool = True) -> str | None:
    """Returns the first file that the folder lacks to be a whole checkpoint, or None."""
    if not (folder / "config.json").exists():
        return "config.json"
    if not _tokenizer_files(folder):
        return "tokenizer.json"
    lacking = (path for path in weight_files(folder) if with_weights and not path.exists())
    return next((str(path.relative_to(folder)) for path in lacking), None)


def check_whole(folder: Path) -> None:
    """Raises if one of the checkpoint's files is missing, cut short or of another format. It reads no weights."""
    from safetensors import SafetensorError, safe_open

    if lacking := missing_file(folder):
        raise SetupError(f"the model in {folder} has no {lacking}")
    for name in ("generation_config.json", "tokenizer_config.json", "tokenizer.json", "vocab.json"):
        if (folder / name).exists():
            read_json(folder / name)
    for path in weight_files(folder):
        try:
            with safe_open(path, "numpy"):  # which compares the header with the file's size
                pass
        except (SafetensorError, OSError) as error:
            raise SetupError(f"cannot read {path}, which may be cut short or a Git LFS pointer: {error}") from None


def weight_files(folder: Path) -> list[Path]:
    """Returns the files that the index names. Beside a `model.safetensors` that it does not name, it is a leftover."""
    names = indexed_weights(folder)
    if not names or (SINGLE_WEIGHTS not in names and (folder / SINGLE_WEIGHTS).exists()):
        names = [SINGLE_WEIGHTS]
    return [folder / name for name in names]


def indexed_weights(folder: Path) -> list[str]:
    """Returns the names of the weight files in the folder's index, if it has one."""
    index = folder / WEIGHT_INDEX
    files = read_json(index).get("weight_map", {}) if index.exists() else {}
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise SetupError(f"the weight_map in {index} should give a file's name for each tensor")
    paths = {Path(name) for name in set(files.values())}
    if outside := [path for path in paths if path.is_absolute() or ".." in path.parts]:
        raise SetupError(f"{index} names {str(min(outside))!r}, which is outside the model's folder")
    return sorted(map(str, paths))


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object")
    return content


def _text_section(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the language model's part of a config.json. A model that also takes images keeps it one level down."""
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else config


def _with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the language model's config as `transformers` builds it, or nothing if it cannot."""
    from transformers import AutoConfig

    try:
        built = AutoConfig.for_model(**copy.deepcopy(config)).get_text_config()  # it edits the nested parts in place
    except Exception:  # it has no one class for a config that it refuses, and vLLM knows models that it does not
        return {}
    values: dict[str, Any] = built.to_dict()
    return values | {usual: values[own] for usual, own in built.attribute_map.items() if own in values}


def _set_values(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if value is not None}


def _tokenizer_files(folder: Path) -> list[Path]:
    return [folder / name for name in TOKENIZER_FILES if (folder / name).exists()]


def _embedding_files(folder: Path) -> list[Path]:
    return [path for pattern in EMBEDDING_FILES for path in sorted(folder.glob(pattern))]


def _hash_files(paths: list[Path]) -> str:
    digest = xxhash.xxh3_128()
    for path in paths:
        with path.open("rb") as file:
            while piece := file.read(1 << 20):
                digest.update(piece)
    return digest.hexdigest()
