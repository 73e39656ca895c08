"""A correction of one question's probabilities on one model, and the file that holds it."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kvbaton_core.checkpoint import read_json
from kvbaton_core.decisions.question import MAX_OPTIONS, Layout, Question, parse_question
from kvbaton_core.errors import KvbatonError, SetupError, describe

Floats = NDArray[np.float64]

VERSION = 1
SUFFIX = ".calibration.json"
_LEAST_PROBABILITY = 1e-30


def logarithms(probabilities: Floats) -> Floats:
    scores: Floats = np.log(np.maximum(probabilities, _LEAST_PROBABILITY))
    return scores


def softmax(scores: Floats) -> Floats:
    """Returns the softmax over the last axis."""
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    shares: Floats = weights / weights.sum(axis=-1, keepdims=True)
    return shares


@dataclass(frozen=True, slots=True)
class Calibration:
    """A fitted temperature and bias. They hold only for the prompt they were fitted on, so its layout is kept too."""

    id: str
    model: str
    model_fingerprint: str
    question: Question
    layout: Layout
    rotations: int
    temperature: float
    bias: tuple[float, ...]
    """One for each option."""

    def apply(self, probabilities: Floats) -> Floats:
        return softmax(logarithms(probabilities) / self.temperature + self.bias)

    def as_text(self) -> str:
        fields = {name: getattr(self, name) for name in _File.model_fields} | {"question": self.question.as_json()}
        return json.dumps({"version": VERSION} | fields, indent=2, ensure_ascii=False) + "\n"


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, strict=True, protected_namespaces=())

    id: str
    model: str
    model_fingerprint: str
    question: dict[str, Any]
    layout: Layout
    rotations: int = Field(ge=1, le=MAX_OPTIONS)
    temperature: float = Field(ge=1e-6)
    bias: list[Annotated[float, Field(ge=-1e9, le=1e9)]]


def read_calibrations(places: Iterable[str]) -> tuple[Calibration, ...]:
    """Reads calibrations from files, and from folders that hold them."""
    found: dict[Path, Calibration] = {}
    for path in dict.fromkeys(path for place in places for path in _files_at(Path(place).expanduser().resolve())):
        calibration = _read(path)
        for other_path, other in found.items():
            same_model = other.model_fingerprint == calibration.model_fingerprint
            if same_model and (other.id == calibration.id or other.question == calibration.question):
                raise SetupError(f"{other_path} and {path} calibrate the same question or use the same id; keep one")
        found[path] = calibration
    return tuple(found.values())


def _files_at(place: Path) -> list[Path]:
    if not place.exists():
        raise SetupError(f"calibrations names {place}, which does not exist")
    if files := sorted(place.glob(f"*{SUFFIX}")) if place.is_dir() else [place]:
        return files
    raise SetupError(f"calibrations names the folder {place}, which holds no *{SUFFIX}")


def _read(path: Path) -> Calibration:
    content = read_json(path)
    if (version := content.pop("version", None)) != VERSION:
        raise SetupError(f"{path} is not a calibration of version {VERSION} (its version is {version!r})")
    try:
        file = _File.model_validate(content)
        question = parse_question(file.question)
    except (ValidationError, KvbatonError) as error:
        cause = describe(error) if isinstance(error, ValidationError) else error
        raise SetupError(f"{path} is not a file that `kvbaton calibrate` saves as *{SUFFIX}: {cause}") from None
    if len(file.bias) != len(question.options):
        raise SetupError(f"{path} has {len(file.bias)} biases for {len(question.options)} options")
    fields: dict[str, Any] = dict(file) | {"question": question, "bias": tuple(file.bias)}
    return Calibration(**fields)
