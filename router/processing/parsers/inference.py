"""Works out a model's format by having its chat template write sample turns, and comparing them."""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import takewhile
from typing import Any, Literal

from router.processing.chat import Message, PastCall, Tool
from router.processing.parsers.answer import parse_whole
from router.processing.parsers.markup import (
    ID,
    INDEX,
    KEY,
    NAME,
    TYPE,
    AnswerFormat,
    CallFormat,
    Markup,
    Parameters,
    Start,
    Wrap,
    atoms,
    tags,
)

# Words that no template has, to find again in what it writes.
QUESTION, THOUGHT, TEXT, VALUE, NUMBER = "qzQuestion", "qzThought", "qzText", "qzValue", 7100017
_NAMES, _IDS, _KEYS = ("qzfirst", "qzsecond"), ("qzid00001", "qzid00002"), ("qzkd", "qzkc", "qzkb", "qzka")
_TYPES = dict(zip(_KEYS, ("string", "string", "integer", "integer"), strict=True))
_PROPERTIES = {key: {"type": kind, "description": "A value."} for key, kind in _TYPES.items()}
SAMPLE_TOOLS = [
    Tool(name, "A sample.", {"type": "object", "properties": _PROPERTIES, "required": []}) for name in _NAMES
]
ASKED = Message("user", QUESTION)
SAMPLE_CALLS = [PastCall(name, {_KEYS[0]: VALUE}, id_) for name, id_ in zip(_NAMES, _IDS, strict=True)]
_LONGEST_CLOSE = 100  # characters; more is the template's own text for after the last message
_AWKWARD = "qzStart\"'\\<\nqzEnd"
_JSON_ARGUMENTS = re.compile(rf'\{{\s*"{KEY}"\s*:\s*"{VALUE}"\s*\}}')

WriteTurn = Callable[[Message], str]
"""Returns what a template writes after `QUESTION` for an assistant's message, or nothing if it fails."""


class NotUnderstoodError(Exception):
    """The template writes something in a form that kvbaton cannot describe."""


class Samples:
    """Assistant turns as the model would write them: from where its prompt ends, up to its stop token."""

    def __init__(self, write: WriteTurn, openings: list[str], stops: Collection[str]) -> None:
        """`openings` are other texts that follow `QUESTION` and start an assistant's turn, the prompt's first."""
        self._write = write
        self._prompt = openings[0]
        turns = [write(Message("assistant", TEXT, thought)) for thought in ("", THOUGHT)]
        turns.append(write(Message("assistant", tool_calls=SAMPLE_CALLS[:1])))
        others = [text for text in (*openings, *turns) if _common_start(self._prompt, text)]
        self.header = _common_start(self._prompt, *others)
        self.prompt_ending = self._prompt.removeprefix(self.header)
        # If no known stop token ends a plain turn, its last tag is taken for one.
        ending = self._without_next_prompt(turns[0].partition(TEXT)[2])
        guessed = [] if any(stop in ending for stop in stops) else tags(ending)[-1:] or ending.split()[:1]
        self._stops = [*stops, *guessed]

    def written(self, text: str = "", reasoning: str = "", calls: Collection[PastCall] = ()) -> str:
        turn = self._write(Message("assistant", text, reasoning, list(calls))).removeprefix(self.header)
        last_word = max(0, *(turn.rfind(word) for word in (TEXT, VALUE, *_NAMES, str(NUMBER))))
        return turn[: min((at for stop in self._stops if (at := turn.find(stop, last_word)) >= 0), default=None)]

    def turn(self, text: str = "", reasoning: str = "", calls: Collection[PastCall] = ()) -> str:
        """Returns what is written, with holes in the place of the samples' names, ids and keys."""
        turn = self.written(text, reasoning, calls)
        for hole, words in ((NAME, _NAMES), (ID, _IDS), (KEY, _KEYS)):
            turn = re.sub("|".join(words), hole, turn)
        return turn

    def _without_next_prompt(self, ending: str) -> str:
        """Drops the start of a further turn, which a few templates write unasked."""
        if not (self._prompt and ending.endswith(self._prompt)):
            return ending
        return ending.removesuffix(self._prompt) + "".join(tags(self._prompt)[:1])


def infer_parts(samples: Samples, named: Wrap | None) -> AnswerFormat:
    """Returns how thinking and text are marked. `named` is the thinking to go by if the template writes none."""
    text_open, _, text_close = samples.turn(TEXT).partition(TEXT)
    opening, thought, rest = samples.turn(TEXT, THOUGHT).partition(THOUGHT)
    thinks_and_calls = samples.turn("", THOUGHT, SAMPLE_CALLS[:1])
    opening_with_call, thought_with_call, rest_with_call = thinks_and_calls.partition(THOUGHT)
    before_text, before_call = rest.partition(TEXT)[0], rest_with_call.partition(NAME)[0]
    thinking = named
    if thought:
        close = before_text
        if text_open.strip() and before_text.endswith(text_open) and before_text.removesuffix(text_open).strip():
            close = before_text.removesuffix(text_open)
        elif NAME in rest_with_call and _common_start(before_text, before_call).strip():
            close = _common_start(before_text, before_call)
        if not opening.strip():  # the prompt writes it
            opening = samples.prompt_ending.strip() or samples.header[max(0, samples.header.rfind("<")) :]
        thinking, text_open = Wrap(opening, close), before_text.removeprefix(close)
    elif thought_with_call:
        thinking = Wrap(opening_with_call, "".join(tags(before_call)[:1]))
    if thinking and not (thinking.open.strip() and thinking.close.strip()):
        raise NotUnderstoodError("its thinking has no marker at one end")
    ends_parts = thinking and tags(_common_end(samples.header.rstrip(), thinking.close.rstrip()))
    if thinking and not thought:
        text_open = _after_thinking(text_open, thinking).replace(thinking.open.strip(), "")
    text_open = text_open if re.search(r"\w", text_open) else ""  # punctuation alone is no marker
    return AnswerFormat(
        thinking=thinking,
        text_opens=(text_open,) if text_open.strip() else (),
        text_close=text_close if tags(text_close) and len(text_close) <= _LONGEST_CLOSE else "",
        part_break=thinking.close if thinking and ends_parts and text_open.strip() else "",
    )


def infer_calls(samples: Samples, parts: AnswerFormat, parallel: bool) -> AnswerFormat:
    """Returns `parts` with the format of calls."""

    def calls_turn(*arguments: dict[str, Any]) -> str:
        calls = [replace(call, arguments=given) for call, given in zip(SAMPLE_CALLS, arguments, strict=False)]
        turn = _after_thinking(samples.turn(calls=calls), parts.thinking)
        return re.sub(r'(?<=[":=])\d(?=["<>\s])', INDEX, turn)

    one = {_KEYS[0]: VALUE}
    turn = calls_turn(*[one] * (2 if parallel else 1))
    parameters = None if _JSON_ARGUMENTS.search(turn) else _infer_parameters(calls_turn)
    pieces = turn.split(parameters.write({KEY: VALUE})) if parameters else _JSON_ARGUMENTS.split(turn)
    if len(pieces) != (3 if parallel else 2) or NAME not in pieces[0]:
        raise NotUnderstoodError("its calls do not each have a name and then arguments")
    lead, closing = pieces[0], pieces[-1]
    if parallel:
        head = _common_end(lead, pieces[1]).lstrip("\n")
        between = pieces[1].removesuffix(head)
        tail = _common_start(between, closing)
        section = Wrap(lead.removesuffix(head).lstrip(), closing.removeprefix(tail).rstrip())
        calls = CallFormat((head,), tail, between.removeprefix(tail), section, parameters)
    else:
        calls = CallFormat((lead.lstrip("\n"),), closing.rstrip(), None, parameters=parameters)
    form = _with_text_before_calls(samples, replace(parts, calls=calls), lead)
    _check_reads_back(samples, form, parallel)
    return form


def _check_reads_back(samples: Samples, form: AnswerFormat, parallel: bool) -> None:
    """Raises unless calls that the format was not worked out from are parsed as they were given."""
    arguments = [{_KEYS[0]: _AWKWARD, _KEYS[2]: NUMBER, "qzlist": [VALUE, {"qzinner": VALUE}]}, {}]
    written = SAMPLE_CALLS if parallel else SAMPLE_CALLS[:1]
    calls = [replace(call, arguments=given) for call, given in zip(written, arguments, strict=False)]
    tools = {tool.name: {"properties": _PROPERTIES} for tool in SAMPLE_TOOLS}
    parsed = parse_whole(Markup(form, Start.MAY_THINK, tools), [samples.written(calls=calls)])
    try:
        read = [(call.name, json.loads(call.arguments)) for call in parsed.calls]
    except ValueError:
        read = []
    if parsed.text.strip() or parsed.reasoning or read != [(call.name, call.arguments) for call in calls]:
        raise NotUnderstoodError("a sample of its calls does not read back as it was written")


def _with_text_before_calls(samples: Samples, form: AnswerFormat, lead: str) -> AnswerFormat:
    """Adds the markers that are only around text that calls follow."""
    text_open, text, rest = samples.turn(TEXT, calls=SAMPLE_CALLS[:1]).partition(TEXT)
    part_break, call, _ = rest.partition(lead.partition(NAME)[0].strip() + NAME)
    if not (text and call and form.text_opens and part_break.strip()):
        return form
    if form.thinking and text_open == form.thinking.open:  # the template makes thinking of it
        return form
    text_opens = tuple(dict.fromkeys([*form.text_opens, _after_thinking(text_open, form.thinking)]))
    return replace(form, text_opens=text_opens, part_break=form.part_break or part_break)


def _infer_parameters(calls_turn: Callable[[dict[str, Any]], str]) -> Parameters:
    in_order = sorted(_KEYS)
    mixed = calls_turn(dict(zip(in_order, (VALUE, VALUE, NUMBER, NUMBER), strict=True)))
    pieces = re.split(f"{VALUE}|{NUMBER}", re.sub(r'(?<=["\'=])(number|integer)\b', TYPE, mixed))
    if len(pieces) != 5:
        raise NotUnderstoodError("its calls do not show their arguments")
    first, string_to_string, string_to_other, other_to_other, after_other = pieces
    string_open = _common_end(first, string_to_string)
    after_string = string_to_string.removesuffix(string_open)
    other_open = string_to_other.removeprefix(after_string)
    string_close = _common_start(after_string, calls_turn({_KEYS[0]: VALUE}).partition(VALUE)[2])
    other_close = _common_start(other_to_other.removesuffix(other_open), after_other)
    if KEY not in string_open or KEY not in other_open or not string_close.strip():
        raise NotUnderstoodError("its arguments are not each a key and then a value")

    awkward = calls_turn({_KEYS[0]: _AWKWARD})
    before, written, after = awkward.partition(_AWKWARD)
    verbatim = Wrap(before.rpartition(string_open)[2], after.partition(string_close)[0]) if written else Wrap()
    nested = calls_turn({_KEYS[0]: {_KEYS[1]: VALUE}})
    nesting: Literal["json", "braces", "tags"] = "json"
    if string_open + VALUE in nested:
        nesting = "tags" if other_close.strip() else "braces"
    unsorted = calls_turn({_KEYS[0]: VALUE, _KEYS[1]: NUMBER})
    return Parameters(
        string=Wrap(string_open, string_close),
        other=Wrap(other_open, other_close),
        separator=after_string.removeprefix(string_close),
        escapes=not written,
        nesting=nesting,
        sorts_keys=unsorted.index(VALUE) > unsorted.index(str(NUMBER)),
        verbatim=verbatim,
    )


def _after_thinking(text: str, thinking: Wrap | None) -> str:
    """Drops the empty thinking that many templates start a turn with."""
    if thinking and (empty := re.match(rf"\s*({re.escape(thinking.open.strip())})?\s*", text)):
        rest, close = text[empty.end() :], thinking.close.strip()
        return rest.removeprefix(close).lstrip() if rest.startswith(close) else text
    return text


def _common_start(*texts: str) -> str:
    columns = zip(*map(atoms, texts), strict=False)
    return "".join(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))


def _common_end(first: str, second: str) -> str:
    columns = zip(reversed(atoms(first)), reversed(atoms(second)), strict=False)
    return "".join(reversed([column[0] for column in takewhile(lambda column: column[0] == column[1], columns)]))
