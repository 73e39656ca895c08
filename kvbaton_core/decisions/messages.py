"""Questions and answers to and from the public protobuf messages."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from kvbaton_core.decisions.answers import Decision, Decisions
from kvbaton_core.decisions.question import MAX_OPTIONS, Layout, Question, QuestionType, check_no_repeats
from kvbaton_core.results import Usage
from kvbaton_core.stubs import inference_pb2 as pb

LAYOUT_CODES: dict[Layout, pb.Layout.ValueType] = {
    "question_first": pb.LAYOUT_QUESTION_FIRST,
    "state_first": pb.LAYOUT_STATE_FIRST,
}
_TYPE_CODES: dict[QuestionType, pb.QuestionType.ValueType] = {
    "noul": pb.QUESTION_TYPE_NOUL,
    "choice": pb.QUESTION_TYPE_CHOICE,
    "score": pb.QUESTION_TYPE_SCORE,
}
_TYPE_NAMES = {code: name for name, code in _TYPE_CODES.items()}


def pack_question(question: Question) -> pb.Question:
    given = question.as_json()["criteria"]
    named = [("", level) for level in given] if question.type == "score" else given.items()
    criteria = [pb.Criterion(name=name, description=description) for name, description in named]
    return pb.Question(type=_TYPE_CODES[question.type], instructions=question.instructions, criteria=criteria)


def unpack_question(message: pb.Question) -> dict[str, Any]:
    """Returns the question as unchecked JSON. It keeps one option past the limit, enough to have it refused."""
    kind, given = _TYPE_NAMES.get(message.type), message.criteria[: MAX_OPTIONS + 1]
    criteria: Any = [criterion.description for criterion in given]
    if kind != "score":
        check_no_repeats(names := [criterion.name for criterion in given])
        criteria = dict(zip(names, criteria, strict=True))
    return {"type": kind, "instructions": message.instructions, "criteria": criteria}


def pack_decisions(decisions: Decisions) -> pb.DecideResponse:
    return pb.DecideResponse(
        request_id=decisions.request_id,
        model=decisions.model,
        model_fingerprint=decisions.model_fingerprint,
        answers={question_id: _pack(answer) for question_id, answer in decisions.answers.items()},
        usage=pb.Usage(**asdict(decisions.usage)),
    )


def unpack_decisions(message: pb.DecideResponse, question_ids: Iterable[str]) -> Decisions:
    """Returns the answers in the questions' order, since a protobuf map has none."""
    answers = {question_id: _unpack(message.answers[question_id]) for question_id in question_ids}
    given = message.usage
    usage = Usage(given.prompt_tokens, given.completion_tokens, given.cached_tokens, given.total_tokens)
    return Decisions(message.request_id, message.model, message.model_fingerprint, answers, usage)


def _pack(decision: Decision) -> pb.Decision:
    return pb.Decision(
        **{decision.type: getattr(decision, decision.type)},
        legend=decision.legend.values(),
        probabilities=[pb.Probability(name=name, value=value) for name, value in decision.probabilities.items()],
        confidence=decision.confidence,
        label_mass=decision.label_mass,
        calibrated=decision.calibrated,
        lettered=decision.lettered,
    )


def _unpack(message: pb.Decision) -> Decision:
    kind: Any = message.WhichOneof("outcome")
    return Decision(
        type=kind,
        probabilities={each.name: each.value for each in message.probabilities},
        confidence=message.confidence,
        label_mass=message.label_mass,
        calibrated=message.calibrated,
        lettered=message.lettered,
        legend={str(level): description for level, description in enumerate(message.legend)},
        **{kind: getattr(message, kind)},
    )
