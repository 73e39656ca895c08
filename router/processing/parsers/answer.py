"""The streaming parser that splits an answer into thinking, text and tool calls, for every format."""

import re
import secrets
from collections.abc import Iterable
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

from kvbaton_core.errors import KvbatonError
from kvbaton_core.results import ToolCall, join_calls
from router.processing.grammars.schema_types import SchemaNode
from router.processing.json_input import as_object, to_text
from router.processing.parsers.literals import copy_value
from router.processing.parsers.markup import NAME, AnswerFormat, CallFormat, Markup, Start, atoms, can_follow_text, tags
from router.processing.parsers.parameters import ParameterReader
from router.processing.parsers.scanner import SPACE, Found, Marker, Markers, Reader, Scanner, discard, pattern_of

# A head like this starts a JSON object that holds both the name and the arguments, which may come in any order.
_OBJECT_HEAD = re.compile(rf'(?P<lead>[^{{]*)\{{.*"(?P<name>\w+)": ?"{NAME}", ?"(?P<arguments>\w+)": ?', re.DOTALL)


class Parsed(NamedTuple):
    reasoning: str
    text: str
    calls: list[ToolCall]


class _Part(Enum):
    """What the parser reads, or what a marker starts."""

    BETWEEN = auto()
    THINKING = auto()
    TEXT = auto()
    ARGUMENTS = auto()
    CALL_IN_THINKING = auto()
    CALL_OBJECT = auto()
    AFTER_CALL = auto()


class AnswerParser:
    """Parses one choice. What turns out not to be a call is passed on as text, and space around markers is dropped."""

    def __init__(self, markup: Markup) -> None:
        self.call_count = 0
        self.left_call_open = False
        self._markup = markup
        self._markers = _compile(markup.format)
        self._scanner = Scanner()
        self._reasoning, self._text = _Trimmed(), _Trimmed()
        self._calls: list[ToolCall] = []
        self._part = {Start.THINKING: _Part.THINKING, Start.IN_TEXT: _Part.TEXT}.get(markup.start, _Part.BETWEEN)
        self._reader = self._read()

    @property
    def can_end_thinking(self) -> bool:
        """Whether the text so far is thinking, and does not end in what may be the start of a marker."""
        return self._part is _Part.THINKING and not self._scanner.text

    def push(self, text: str) -> Parsed:
        self._scanner.text += text
        next(self._reader, None)
        calls, self._calls = self._calls, []
        return Parsed(self._reasoning.take(), self._text.take(), join_calls(calls) if calls else calls)

    def finish(self, cut_off: bool = False) -> Parsed:
        """Returns all that was held back. `cut_off` says that the answer ran out of tokens."""
        self.left_call_open = cut_off and self._part is _Part.ARGUMENTS
        self._scanner.ended, self._scanner.cut_off = True, cut_off
        reasoning, text, calls = self.push("")
        return Parsed(reasoning + self._reasoning.space, text + self._text.space, calls)

    def _read(self) -> Reader[None]:
        scanner, thinking = self._scanner, self._markup.format.thinking
        if thinking and self._part is _Part.THINKING:
            self._reasoning.trim()
            yield from scanner.skip_space()
            yield from scanner.skip(thinking.open.strip())  # some models repeat what the prompt has written
        while scanner.text or not scanner.ended:
            part, markers = self._part, self._markers[self._part]
            out = self._reasoning if part is _Part.THINKING else self._text
            if part in (_Part.THINKING, _Part.TEXT):
                found = yield from scanner.until(markers, out.add)
            else:
                yield from scanner.skip_space(out.add)
                found = yield from scanner.match(markers)
                expects_marker = part is _Part.AFTER_CALL or self._markup.format.text_opens
                if not found and expects_marker and scanner.ends_inside(markers):
                    return
            if not found:
                self._part = _Part.THINKING if part is _Part.THINKING else _Part.TEXT
            elif found.meaning in (_Part.ARGUMENTS, _Part.CALL_OBJECT):
                self._part = yield from self._call(found)
            elif found.meaning is _Part.CALL_IN_THINKING:
                self._part = yield from self._draft_or_call(found.match[0])
            else:
                self._part = self._after_marker(found.meaning)

    def _after_marker(self, part: _Part) -> _Part:
        self._reasoning.trim()
        self._text.trim()
        return part

    def _draft_or_call(self, head: str) -> Reader[_Part]:
        """Reads on from a call's head in the thinking. It is a call only if the thinking is never closed."""
        held, self._part = [head], _Part.CALL_IN_THINKING
        closed = yield from self._scanner.until(self._markers[_Part.CALL_IN_THINKING], held.append)
        if closed or self._scanner.cut_off:
            self._reasoning.add("".join(held))
        else:
            self._scanner.text = "".join(held)
        return self._after_marker(_Part.BETWEEN)

    def _call(self, found: Found[_Part]) -> Reader[_Part]:
        """Reads the call that a marker starts, if it is one, and returns the part that comes next."""
        scanner, form, read = self._scanner, self._markup.format.calls, [found.match[0]]
        assert form
        if found.meaning is _Part.CALL_OBJECT:
            yield from copy_value(scanner, read.append)
            name, arguments = _call_in("".join(read[1:]), form)
        else:
            name, arguments = found.match["name"], ""
        if name not in self._markup.tools:
            if self._markup.format.other_opens:
                return self._after_marker(_Part.THINKING)
            self._text.add("".join(read))
            return _Part.TEXT
        self._part = self._after_marker(_Part.ARGUMENTS)
        self._calls.append(ToolCall(self.call_count, new_call_id(), name, arguments))
        self.call_count += 1
        if form.parameters:
            reader = ParameterReader(form.parameters, form.tail, self._markup.enforced, scanner, self._add_arguments)
            yield from reader.read(SchemaNode.of(self._markup.tools[name]))
        elif not arguments:
            yield from copy_value(scanner, self._add_arguments)
            self._part = _Part.AFTER_CALL
            if _OBJECT_HEAD.fullmatch(form.heads[0]) and (yield from scanner.skip(",")):  # further keys, such as an id
                scanner.text = "{" + scanner.text
                yield from copy_value(scanner, discard)
        return _Part.AFTER_CALL

    def _add_arguments(self, text: str) -> None:
        if text:
            self._calls.append(ToolCall(self.call_count - 1, arguments=text))


def parse_whole(markup: Markup, pieces: Iterable[str]) -> Parsed:
    parser = AnswerParser(markup)
    reasoning, text, calls = zip(*map(parser.push, pieces), parser.finish(), strict=True)
    return Parsed("".join(reasoning), "".join(text), join_calls(call for some in calls for call in some))


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


class _Trimmed:
    """Collects text, and holds back the white space at its end, which belongs to the marker if one comes next."""

    def __init__(self) -> None:
        self.space = ""
        self._text = ""
        self._after_marker = False

    def add(self, text: str) -> None:
        if self._after_marker:
            text = text.lstrip()
            self._after_marker = not text
        if words := text.rstrip():
            self._text += self.space + words
            self.space = ""
        self.space += text[len(words) :]

    def trim(self) -> None:
        self.space, self._after_marker = "", True

    def take(self) -> str:
        text, self._text = self._text, ""
        return text


def _call_in(text: str, form: CallFormat) -> tuple[str, str]:
    """Returns the name and arguments in a whole JSON object, or nothing if it is not a call."""
    keys = _OBJECT_HEAD.fullmatch(form.heads[0])
    assert keys
    try:
        call = as_object(text, "a call")
        given: Any = next((call[key] for key in (keys["arguments"], "arguments", "parameters") if call.get(key)), {})
        if isinstance(name := call.get(keys["name"]), str) and isinstance(given, dict | str):
            return name, to_text(as_object(given, "a call"), "a call")
    except KvbatonError:
        pass
    return "", ""


@cache
def _compile(form: AnswerFormat) -> dict[_Part, Markers[_Part]]:
    def markers(meaning: _Part, *texts: str) -> list[tuple[Marker, _Part]]:
        longest_first = sorted({text for text in texts if text.strip()}, key=lambda text: (-len(text), text))
        return [(Marker.of(text), meaning) for text in longest_first]

    thinking_open, thinking_close = form.thinking or ("", "")
    calls = form.calls
    first_calls = _call_starts(calls, calls.section.open) if calls else {}
    in_text = [entry for text, entry in first_calls.items() if can_follow_text(text)]
    breaks = (form.part_break, form.text_close, *tags(form.part_break)[:1])
    between = [
        *markers(_Part.THINKING, thinking_open),
        *markers(_Part.TEXT, *form.text_opens),
        *first_calls.values(),
        *markers(_Part.THINKING, *form.other_opens),
        *markers(_Part.BETWEEN, thinking_close, *breaks),
    ]
    after_call = []
    if calls:
        closing = (calls.tail, calls.separator or "", calls.section.close)
        pieces = [*"}]),;", *(tag for text in closing for tag in tags(text))]
        further = _call_starts(calls, "").values()
        after_call = [*further, *between, *markers(_Part.AFTER_CALL, *closing, *pieces)]
    thinking_ends = markers(_Part.BETWEEN, thinking_close, *tags(form.part_break)[:1])
    return {
        _Part.BETWEEN: Markers(between),
        _Part.THINKING: Markers([*thinking_ends, *((marker, _Part.CALL_IN_THINKING) for marker, _ in in_text)]),
        _Part.CALL_IN_THINKING: Markers(thinking_ends),
        _Part.TEXT: Markers([*in_text, *markers(_Part.BETWEEN, *breaks)]),
        _Part.AFTER_CALL: Markers(after_call),
    }


def _call_starts(form: CallFormat, before: str) -> dict[str, tuple[Marker, _Part]]:
    """Returns the markers that start a call after `before`, by their text."""
    starts = {}
    for head in form.heads:
        then = rf"{SPACE}(?=\{{)"
        if form.parameters:  # where nothing closes the name, only what follows tells it from a word in a sentence
            following = (form.parameters.other.open, form.tail)
            next_atoms = "|".join(pattern_of(atoms(text.strip())[0]) for text in following if text.strip())
            then = f"(?={SPACE}(?:{next_atoms}))" if atoms(head.strip())[-1] == NAME else ""
        starts[before + head] = Marker.of(before + head, then), _Part.ARGUMENTS
    for head in form.heads:
        if not form.parameters and (match := _OBJECT_HEAD.fullmatch(head)) and NAME not in match["lead"]:
            lead = before + match["lead"]
            starts[lead] = Marker.of(lead, rf"{SPACE}(?=\{{)"), _Part.CALL_OBJECT
    return starts
