"""Validates a decision request, and chooses each question's layout, rotations and calibration."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass

from kvbaton_core.decisions.calibration import Calibration
from kvbaton_core.decisions.question import MAX_OPTIONS, Layout, Question
from kvbaton_core.errors import invalid
from kvbaton_core.jobs import Priority

_MAX_PROMPTS = 256
_MAX_CHARACTERS = 8 << 20  # over all of a request's prompts, which are all tokenized before the first is sent


@dataclass(frozen=True, slots=True)
class RawDecisionRequest:
    """A decision request as an API received it. `DecideRequest` in inference.proto says what each field means."""

    state: str
    questions: dict[str, Question]
    model: str = ""
    layout: Layout | None = None
    rotations: int | None = None
    calibrated: bool | None = None
    client_id: str = ""
    priority: Priority | None = None


@dataclass(frozen=True, slots=True)
class QuestionPlan:
    id: str
    question: Question
    layout: Layout
    rotations: int
    calibration: Calibration | None

    @property
    def shifts(self) -> list[int]:
        """The option that each rotation shows first. They are spread evenly over the options."""
        return [turn * len(self.question.options) // self.rotations for turn in range(self.rotations)]


def calibrations_for(
    raw: RawDecisionRequest, name: str, fingerprint: str, calibrations: Sequence[Calibration]
) -> list[Calibration]:
    """Returns the calibrations of one model or adapter. Raises if a question lost its own when that was replaced."""
    own = [each for each in calibrations if each.model_fingerprint == fingerprint]
    calibrated = [each.question for each in own]
    outdated = [each.question for each in calibrations if each.model == name and each.question not in calibrated]
    for question_id, question in raw.questions.items():
        if raw.calibrated is not False and question in outdated:
            raise invalid(
                f"question {question_id}: its calibration was made for {name} with other weights; "
                "calibrate it again, or set calibrated to false"
            )
    return own


def plan_questions(raw: RawDecisionRequest, calibrations: Sequence[Calibration]) -> list[QuestionPlan]:
    if not raw.state.strip():
        raise invalid("the state is empty", "state")
    if raw.rotations is not None and not 1 <= raw.rotations <= MAX_OPTIONS:
        raise invalid(f"rotations should be from 1 to {MAX_OPTIONS} (got {reprlib.repr(raw.rotations)})", "rotations")
    plans = [_plan(raw, question_id, calibrations) for question_id in raw.questions]
    if (prompts := sum(plan.rotations for plan in plans)) > _MAX_PROMPTS:
        raise invalid(f"the questions and their rotations make {prompts} prompts, and the limit is {_MAX_PROMPTS}")
    if (characters := character_count(raw.state, plans)) > _MAX_CHARACTERS:
        raise invalid(f"the prompts have {characters} characters in all, and the limit is {_MAX_CHARACTERS}")
    return plans


def character_count(state: str, plans: Sequence[QuestionPlan]) -> int:
    def length(question: Question) -> int:
        return len(question.instructions) + sum(len(each.name) + len(each.description) for each in question.options)

    return sum(plan.rotations * (len(state) + length(plan.question)) for plan in plans)


def _plan(raw: RawDecisionRequest, question_id: str, calibrations: Sequence[Calibration]) -> QuestionPlan:
    question = raw.questions[question_id]
    rotations = raw.rotations and min(raw.rotations, len(question.options))
    calibration = None if raw.calibrated is False else _calibration_for(question_id, question, calibrations)
    if calibration is None:
        if raw.calibrated:
            raise invalid(f"question {question_id}: the cluster has no calibration for it")
        repeated_part_first: Layout = "question_first" if len(raw.questions) == 1 else "state_first"
        return QuestionPlan(question_id, question, raw.layout or repeated_part_first, rotations or 1, None)
    if raw.layout not in (None, calibration.layout) or rotations not in (None, calibration.rotations):
        raise invalid(
            f"question {question_id}: its calibration was made with layout {calibration.layout} and rotations "
            f"{calibration.rotations}; leave these unset, or set calibrated to false"
        )
    return QuestionPlan(question_id, question, calibration.layout, calibration.rotations, calibration)


def _calibration_for(question_id: str, question: Question, calibrations: Sequence[Calibration]) -> Calibration | None:
    """Returns the question's calibration, if any. Raises if it was edited and kept its id, and so lost one."""
    found = next((each for each in calibrations if each.question == question), None)
    if found is None and any(each.id == question_id for each in calibrations):
        raise invalid(
            f"question {question_id}: the calibration with this id was made for another question; "
            "calibrate it again, use another id, or set calibrated to false"
        )
    return found
