"""A model's files in a local folder, and the hashes that say which model they are."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from kvbaton_core.errors import SetupError

TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "merges.txt")


@dataclass(frozen=True, slots=True)
class Checkpoint:
    name: str
    folder: Path
    config: dict[str, Any]
    generation_config: dict[str, Any]
    weight_files: list[Path]
    weights_hash: str
    tokenizer_hash: str

    @property
    def text_config(self) -> dict[str, Any]:
        """A model that also takes images keeps its language model's config one level down."""
        return self.config | dict(self.config.get("text_config") or {})

    @property
    def vocab_size(self) -> int:
        size = self.text_config.get("vocab_size")
        if not isinstance(size, int):
            raise SetupError(f"the config.json of {self.name} gives no vocab_size")
        return size

    @classmethod
    def open(cls, folder: Path, name: str | None = None, weights_hash: str | None = None) -> "Checkpoint":
        """Reads every weight once, to hash it. A router's host is given the hash, and needs no weights."""
        if lacking := missing_file(folder, with_weights=weights_hash is None):
            raise SetupError(f"the model in {folder} has no {lacking}")
        weights, generation = weight_files(folder), folder / "generation_config.json"
        return cls(
            name=name or folder.name,
            folder=folder,
            config=read_json(folder / "config.json"),
            generation_config=read_json(generation) if generation.exists() else {},
            weight_files=weights,
            weights_hash=weights_hash or _hash_files([folder / "config.json", *weights]),
            tokenizer_hash=_hash_files(_tokenizer_files(folder)[:1]),
        )


def missing_file(folder: Path, with_weights: bool = True) -> str | None:
    """Names the first thing that the folder needs to be a whole checkpoint."""
    if not (folder / "config.json").exists():
        return "config.json"
    if not _tokenizer_files(folder):
        return "tokenizer.json"
    return next((path.name for path in weight_files(folder) if with_weights and not path.exists()), None)


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if not index.exists() or (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    return [folder / name for name in sorted(set(read_json(index).get("weight_map", {}).values()))]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object")
    return content


def _tokenizer_files(folder: Path) -> list[Path]:
    return [folder / name for name in TOKENIZER_FILES if (folder / name).exists()]


def _hash_files(paths: list[Path]) -> str:
    digest = xxhash.xxh3_128()
    for path in paths:
        with path.open("rb") as file:
            while piece := file.read(1 << 20):
                digest.update(piece)
    return digest.hexdigest()
