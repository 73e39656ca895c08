"""Checks one template: each turn that it writes must be read back the same, wherever the text is cut."""

import json
import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from benchmarks.templates.turns import QUESTION, TAG, Turn, TurnWriter
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.errors import KvbatonError, invalid
from kvbaton_core.jobs import FinishReason, Sampling, Token
from kvbaton_core.results import Choice, join_choices
from router.processing.chat import Chat, Message, PastCall, Tool
from router.processing.grammars.builder import build_grammar
from router.processing.output import OutputProcessor
from router.processing.parsers.answer import Parsed, parse_whole
from router.processing.parsers.markup import Markup, Start
from router.processing.request import Request
from router.processing.tokenizer import PromptTokenizer

_CONTEXT = 1 << 20
_THOUGHT = "The user wants a list: if a < b, then {a}.\nI will look."
_TEXT = "One moment, café 🙂 [1] <b> there."
_JSON = '{"files": 3}'
_ANSWER_SCHEMA = {"type": "object", "properties": {"files": {"type": "integer"}}, "required": ["files"]}
_TYPES = {"body": "string", "code": "string", "count": "integer", "force": "boolean", "ratio": "number"}
_PROPERTIES: dict[str, Any] = {key: {"type": kind, "description": "A value."} for key, kind in _TYPES.items()} | {
    "sizes": {"type": "array", "description": "Some.", "items": {"type": "integer"}},
    "where": {"type": "object", "description": "A place.", "properties": {"city": {"type": "string"}}},
}
TOOLS = [
    Tool("write_file", "Writes.", {"type": "object", "properties": _PROPERTIES, "required": ["body"]}, strict=True),
    Tool("get-time", "Tells.", {"type": "object", "properties": {}, "required": []}, strict=True),
]
_KEYS = (*_PROPERTIES, "city", "item")  # which one format writes as tags
_PLAIN = {"body": "Two words", "code": "007", "count": 7, "force": True, "ratio": -0.5, "sizes": [1, 2]}
_AWKWARD = {"body": '  He said "no" and didn\'t stay.\n\n<i>é 🙂</i> C:\\new {x]\n', "code": "true"}
_NESTED = {"where": {"city": "Bern, {CH}"}}


class Verdict(NamedTuple):
    thinking: str
    calls: str
    result: Literal["round trip", "refused", "wrong"]
    why: str = ""


class Case(NamedTuple):
    turn: Turn
    chat: Chat
    schema: dict[str, Any] | None = None
    enforced: bool = False
    """Whether the request's grammar must allow the text too."""


_ASKED = Chat([Message("user", QUESTION)], thinking=True)
_WITH_TOOLS = replace(_ASKED, tools=TOOLS)
_TWO_CALLS = [("write_file", _PLAIN), ("get-time", {})]
CASES = [
    Case(Turn(_THOUGHT, _TEXT, [("write_file", _PLAIN | _AWKWARD | _NESTED), ("get-time", {})]), _WITH_TOOLS),
    Case(Turn(_THOUGHT, _TEXT, []), _WITH_TOOLS, enforced=True),
    Case(Turn(_THOUGHT, _TEXT, _TWO_CALLS), _WITH_TOOLS, enforced=True),
    Case(Turn(_THOUGHT, _JSON, []), _ASKED, _ANSWER_SCHEMA, enforced=True),
    Case(Turn("", _TEXT, []), replace(_ASKED, thinking=False)),
    Case(Turn(_THOUGHT, "", _TWO_CALLS), replace(_WITH_TOOLS, tool_choice="required"), enforced=True),
    Case(Turn("", "", [("write_file", _PLAIN | _AWKWARD | _NESTED)]), replace(_WITH_TOOLS, thinking=False)),
]


class _WrongError(Exception):
    pass


def check(source: str, already_cut: set[object] | None = None) -> Verdict:
    """Returns the verdict over two vocabularies: one that spells out every tag, and one where each is special.

    `already_cut` has the answers that passed at every cut, which many templates of one family share.
    """
    already_cut = set() if already_cut is None else already_cut
    origins: dict[str, str] = {}
    try:
        plain = ByteModel(source)
        answers = [plain.answer(case, origins) for case in CASES]
        written = "".join(answer for answer, _ in answers).replace(_TEXT, "").replace(_AWKWARD["body"], "")
        whole_tags = {tag for tag in re.findall(TAG, written) if not re.search(r"[\s=]|^</?i>", tag)}
        special = ByteModel(source, sorted(whole_tags - {f"<{end}{key}>" for end in ("", "/") for key in _KEYS}))
        for case, (answer, expected) in zip(CASES, answers, strict=True):
            markup = plain.markup(case)
            if (checked := (markup.format, markup.start, answer, repr(expected))) not in already_cut:
                _check_cuts(markup, answer, expected)
                already_cut.add(checked)
            for model in (plain, special):
                model.check_tokens(case, answer, expected)
        plain.check_history()
    except KvbatonError as error:
        return Verdict("", "", "refused", error.message[:160])
    except _WrongError as error:
        return Verdict(origins.get("thinking", "none"), origins.get("calls", ""), "wrong", str(error))
    return Verdict(origins.get("thinking", "none"), origins["calls"], "round trip")


class ByteModel:
    """The router's parts for a model that has this template, and a token for each byte."""

    def __init__(self, source: str, special_tokens: list[str] | None = None) -> None:
        backend = Tokenizer(models.BPE({byte: id_ for id_, byte in enumerate(pre_tokenizers.ByteLevel.alphabet())}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
        backend.add_special_tokens(["<s>", "</s>", *(special_tokens or [])])
        self._hf_tokenizer: Any = PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
            tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=source
        )
        with tempfile.TemporaryDirectory() as folder:
            self._hf_tokenizer.save_pretrained(folder)
            self._tokenizer = PromptTokenizer(Checkpoint("bytes", Path(folder), {"eos_token_id": None}, {}, [], "", ""))
        self._vocabulary = LLTokenizer(backend.to_str(), eos_token=self._hf_tokenizer.eos_token_id)

    def markup(self, case: Case) -> Markup:
        return self._tokenizer.encode_chat(case.chat.checked(), _CONTEXT)[1]

    def answer(self, case: Case, origins: dict[str, str]) -> tuple[str, Turn]:
        """Returns what the model would generate, and the turn in it. `origins` notes whose text the markers are."""
        markup, template = self.markup(case), self._tokenizer.template
        tools = [{"type": "function", "function": _function(tool)} for tool in case.chat.tools]
        variables = template.controls.variables(case.chat.thinking, "")
        answer = TurnWriter(self._hf_tokenizer, tools, variables).answer(case.turn)
        expected, thinking, calls = case.turn.shown_in(answer), template.format.thinking, markup.format.calls
        if expected.calls:
            origins["calls"] = "template's"
        elif calls and case.turn.calls and origins.get("calls") != "template's":
            origins["calls"] = "kvbaton's"
            expected = expected._replace(calls=case.turn.calls[: 1 if calls.separator is None else None])
            answer = answer.rstrip().removesuffix(markup.format.text_close.rstrip())
            answer += calls.write([(name, calls.write_arguments(given)) for name, given in expected.calls])
        if markup.start is Start.IN_TEXT and expected.text:
            answer = answer[answer.index(expected.text) :]
        elif expected.reasoning:
            origins["thinking"] = "template's"
            if markup.start is Start.THINKING:
                answer = answer[answer.index(expected.reasoning) :]
        elif thinking:
            if thinking.close != markup.format.part_break:  # drop the empty thinking that the template wrote
                opening, close = (re.escape(marker.strip()) for marker in thinking)
                answer = re.sub(rf"^\s*({opening})?\s*({close})?", "", answer)
            if case.turn.reasoning and markup.start in (Start.THINKING, Start.MAY_THINK):
                origins.setdefault("thinking", "kvbaton's")
                expected = expected._replace(reasoning=case.turn.reasoning)
                opening = thinking.open if markup.start is Start.MAY_THINK else ""
                answer = opening + expected.reasoning + thinking.close + answer
        if not (expected.text or expected.calls):
            raise invalid("the template does not write the turn")
        return answer, expected

    def check_tokens(self, case: Case, answer: str, expected: Turn) -> None:
        """Checks the answer a token at a time, as the router gets it, and against the request's grammar."""
        markup, end = self.markup(case), self._hf_tokenizer.eos_token_id
        tokens = self._tokenizer.encode(answer.strip() if case.enforced else answer, _CONTEXT, add_special_tokens=False)
        request = Request("", 0, [], True, Sampling(_CONTEXT), 1, [], b"", markup)
        output = OutputProcessor(request, self._tokenizer.backend)
        events = [Token("", 0, position, token) for position, token in enumerate(tokens)]
        chunks = map(output.add, [*events, Token("", 0, len(tokens), end, FinishReason.STOP)])
        _compare(join_choices(filter(None, chunks))[0], expected, "token by token")
        grammar = build_grammar(case.schema, case.chat.checked(), markup, self._tokenizer.marker_ids)
        # Some templates move an earlier turn's text behind its calls, where no model writes it.
        text_is_last = expected.text and any(
            answer.find(name) < answer.find(expected.text) for name, _ in expected.calls
        )
        if case.enforced and grammar and not text_is_last:
            matcher = LLMatcher(self._vocabulary, grammar.text, log_level=0)
            taken = matcher.try_consume_tokens(tokens)
            if taken < len(tokens) or not matcher.is_accepting():
                rest = self._tokenizer.decode(tokens[taken:])
                raise _WrongError(f"the grammar stops at {rest[:60]!r} {matcher.get_error()[:200]}")

    def check_history(self) -> None:
        """Checks that an agent's next prompt has every message and call in it."""
        calls = [
            PastCall("write_file", '{"body": "First bo', "call_0123456789ab"),
            PastCall("write_file", {"body": "Next body"}),
        ]
        messages = [
            Message("system", "System words."),
            Message("developer", "Developer words."),
            Message("user", "Context words."),
            Message("user", QUESTION),
            Message("assistant", "", _THOUGHT, calls),
            Message("tool", "First result.", tool_call_id=calls[0].id),
            Message("tool", "Next result."),
            Message("system", "Reminder words."),
            Message("user", "Last words."),
        ]
        prompt, _ = self._tokenizer.template.render(Chat(messages, TOOLS).checked())
        wanted = [*(message.content for message in messages), "First bo", "Next body", "get-time"]
        if missing := [words for words in wanted if words not in prompt]:
            raise _WrongError(f"the next prompt lacks {missing}")


def _function(tool: Tool) -> dict[str, Any]:
    return {"name": tool.name, "description": tool.description, "parameters": tool.parameters}


def _check_cuts(markup: Markup, answer: str, expected: Turn) -> None:
    for pieces in _cuts(answer):
        _compare(parse_whole(markup, pieces), expected, f"cut after {pieces[0][-20:]!r}")


def _cuts(text: str) -> Iterator[list[str]]:
    yield list(text)
    yield from ([text[:at], text[at:]] for at in range(len(text), 0, -1))


def _compare(parsed: Parsed | Choice, expected: Turn, how: str) -> None:
    calls = parsed.calls if isinstance(parsed, Parsed) else parsed.tool_calls
    text = parsed.text.rstrip() if expected.reasoning else parsed.text.strip()  # a template's own space around a turn
    try:
        got = Turn(parsed.reasoning, text, [(call.name, json.loads(call.arguments)) for call in calls])
    except ValueError:
        raise _WrongError(f"{how}, arguments are not JSON: {[call.arguments for call in calls]}") from None
    for field, mine, theirs in zip(Turn._fields, got, expected, strict=True):
        if json.dumps(mine, sort_keys=True) != json.dumps(theirs, sort_keys=True):  # to Python, True is 1
            raise _WrongError(f"{how}, {field} came back as {mine!r}")
