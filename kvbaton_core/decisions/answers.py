"""Answers, as the router makes them and as clients return them. inference.proto explains each field."""

from dataclasses import dataclass, field
from typing import Any

from kvbaton_core.decisions.question import Question, QuestionType
from kvbaton_core.results import Usage


@dataclass(frozen=True, slots=True)
class Decision:
    """The answer to one question. Of `noul`, `choice` and `score`, only the one that `type` names is set."""

    type: QuestionType
    probabilities: dict[str, float]
    confidence: float
    label_mass: float
    calibrated: bool
    noul: float | None = None
    choice: str | None = None
    score: float | None = None
    legend: dict[str, str] = field(default_factory=dict)
    lettered: bool = False

    @classmethod
    def of(
        cls, question: Question, probabilities: list[float], label_mass: float, calibrated: bool, lettered: bool = False
    ) -> "Decision":
        by_name = dict(zip(question.names, probabilities, strict=True))
        outcome: dict[str, Any]
        match question.type:
            case "noul":
                outcome = {"noul": by_name["yes"]}
            case "choice":
                outcome = {"choice": max(by_name, key=by_name.__getitem__)}
            case "score":
                outcome = {
                    "score": sum(level * probability for level, probability in enumerate(probabilities)),
                    "legend": {level.name: level.description for level in question.options},
                }
        return cls(question.type, by_name, max(probabilities), label_mass, calibrated, lettered=lettered, **outcome)

    def as_json(self) -> dict[str, Any]:
        outcome = {self.type: getattr(self, self.type)} | ({"legend": self.legend} if self.legend else {})
        shared = ("probabilities", "confidence", "label_mass", "calibrated", *(["lettered"] if self.lettered else []))
        return {"type": self.type} | outcome | {name: getattr(self, name) for name in shared}


@dataclass(frozen=True, slots=True)
class Decisions:
    request_id: str
    model: str
    model_fingerprint: str
    answers: dict[str, Decision]
    usage: Usage

    def as_json(self) -> dict[str, Any]:
        """Returns the answers in the shape of `/v1/systemone`."""
        usage = self.usage
        return {
            "model": self.model,
            "answers": {question_id: answer.as_json() for question_id, answer in self.answers.items()},
            "usage": {"input_tokens": usage.prompt_tokens, "output_tokens": 0, "cached_tokens": usage.cached_tokens},
        }
