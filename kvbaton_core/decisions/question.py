"""A validated question, in the one form that every API and every calibration file is parsed into."""

import json
import reprlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from kvbaton_core.errors import KvbatonError, did_you_mean, invalid

QuestionType = Literal["noul", "choice", "score"]
Layout = Literal["question_first", "state_first"]
Content = str | Mapping[str, Any] | list[Any]

MAX_QUESTIONS = 64
MAX_OPTIONS = 255
MAX_LEVELS = 10
_MAX_NAME_CHARACTERS = 256
_FIELDS = ("type", "instructions", "criteria")
_SIDES = {"yes": "true", "no": "false"}


@dataclass(frozen=True, slots=True)
class Option:
    name: str
    """`yes` or `no`, a choice's name, or a level's number."""
    description: str = ""


@dataclass(frozen=True, slots=True)
class Question:
    type: QuestionType
    instructions: str
    options: tuple[Option, ...]

    @property
    def names(self) -> list[str]:
        return [option.name for option in self.options]

    def as_json(self) -> dict[str, Any]:
        """Returns the form that `parse_question` reads."""
        criteria: Any = {option.name: option.description or None for option in self.options}
        if self.type == "noul":
            criteria = {_SIDES[name]: description for name, description in criteria.items()}
        elif self.type == "score":
            criteria = list(criteria.values())
        return {"type": self.type, "instructions": self.instructions, "criteria": criteria}


def as_text(content: object, what: str) -> str:
    """Returns content as prompt text. An object or an array becomes JSON."""
    if isinstance(content, str):
        return content
    if not isinstance(content, Mapping | list | tuple):
        raise invalid(f"{what} should be text, an object or an array (got {reprlib.repr(content)})")
    try:
        return json.dumps(content, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise invalid(f"{what} cannot be written as JSON: {error}") from None


def parse_questions(given: object) -> dict[str, Question]:
    if not isinstance(given, Mapping):
        raise invalid("questions should be an object that has each question under an id")
    if not 0 < len(given) <= MAX_QUESTIONS:
        raise invalid(f"a request needs from 1 to {MAX_QUESTIONS} questions (got {len(given)})")
    questions = {}
    for question_id, question in given.items():
        _check_name(question_id, "a question's id")
        try:
            questions[question_id] = parse_question(question)
        except KvbatonError as error:
            raise invalid(f"question {question_id}: {error}") from None
    return questions


def parse_question(given: object) -> Question:
    if not isinstance(given, Mapping):
        raise invalid(f"it should be an object with {', '.join(_FIELDS)} (got {reprlib.repr(given)})")
    if unknown := next((str(name)[:50] for name in given if name not in _FIELDS), None):
        raise invalid(f"{unknown} is not supported; {did_you_mean(unknown, _FIELDS)}")
    kind: Any = given.get("type")
    if kind not in get_args(QuestionType):
        raise invalid(f"type should be noul, choice or score (got {reprlib.repr(kind)})")
    read = {"noul": _sides, "choice": _choices, "score": _levels}[kind]
    question = Question(kind, _optional_text(given.get("instructions"), "instructions"), read(given.get("criteria")))
    if kind == "noul" and not (question.instructions or any(side.description for side in question.options)):
        raise invalid("it needs instructions or criteria")
    return question


def check_no_repeats(names: list[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise invalid(f"more than one option is called {reprlib.repr(repeated[0])}")


def _sides(criteria: object) -> tuple[Option, ...]:
    criteria = {} if criteria is None else criteria
    if not isinstance(criteria, Mapping) or criteria.keys() - _SIDES.values():
        raise invalid("the criteria of a noul should be an object with true, false or both")
    return tuple(Option(name, _optional_text(criteria.get(key), f"criteria.{key}")) for name, key in _SIDES.items())


def _choices(criteria: object) -> tuple[Option, ...]:
    if not isinstance(criteria, Mapping):
        raise invalid("the criteria of a choice should be an object of names, each with a description or null")
    if not 0 < len(criteria) <= MAX_OPTIONS:
        raise invalid(f"a choice needs from 1 to {MAX_OPTIONS} options (got {len(criteria)})")
    for name in criteria:
        _check_name(name, "an option's name")
    return tuple(Option(name, _optional_text(text, f"criteria.{name}")) for name, text in criteria.items())


def _levels(criteria: object) -> tuple[Option, ...]:
    if not isinstance(criteria, list | tuple):
        raise invalid("the criteria of a score should be an array of levels, lowest first")
    if not 0 < len(criteria) <= MAX_LEVELS:
        raise invalid(f"a score needs from 1 to {MAX_LEVELS} levels (got {len(criteria)})")
    levels = tuple(Option(str(n), _optional_text(text, f"criteria.{n}")) for n, text in enumerate(criteria))
    if blank := [level.name for level in levels if not level.description]:
        raise invalid(f"level {blank[0]} has no description")
    return levels


def _optional_text(content: object, what: str) -> str:
    return "" if content is None else as_text(content, what).strip()


def _check_name(name: object, what: str) -> None:
    if not isinstance(name, str) or not name.strip() or len(name) > _MAX_NAME_CHARACTERS:
        raise invalid(f"{what} needs from 1 to {_MAX_NAME_CHARACTERS} characters (got {reprlib.repr(name)})")
