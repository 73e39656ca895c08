"""Finds tool calls in a model's text, as it comes. What turns out not to be a call is passed on as text."""

import re
import secrets
from collections.abc import Callable

from kvbaton_core.errors import KvbatonError
from kvbaton_core.results import ToolCall
from router.processing.detokenizer import MarkerFinder
from router.processing.json_input import as_object, to_text
from router.processing.parsers.markup import CallFormat

# Once a call has begun like this, its arguments can be sent as they are written. Any other order is read whole.
_HEAD = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')
_AFTER_ARGUMENTS = "}; \t\r\n"


class ToolCallParser:
    """A state machine. Each state is a method that takes text, and returns the part that is for the next state."""

    def __init__(self, form: CallFormat, names: frozenset[str]) -> None:
        self.call_count = 0
        self._form = form
        self._names = names
        self._opening = MarkerFinder(form.open)
        self._object = _ObjectEnd()
        self._held = ""
        self._text = ""
        self._calls: list[ToolCall] = []
        self._state: Callable[[str], str] = self._in_text if form.open else self._in_head

    def push(self, text: str) -> tuple[str, list[ToolCall]]:
        self._text, self._calls = "", []
        while text:
            text = self._state(text)
        return self._text, self._calls

    def flush(self) -> str:
        if self._state == self._in_head:
            return self._opening.found + self._held
        return self._opening.flush()

    def _in_text(self, text: str) -> str:
        before, rest = self._opening.push(text) if self._form.open else (text, None)
        self._text += before
        if rest is not None:
            self._state, self._object = self._in_head, _ObjectEnd()
        return rest or ""

    def _in_head(self, text: str) -> str:
        start, held = len(self._held), self._held + text
        self._held = ""
        if held.lstrip()[:1] not in ("", "{"):
            return self._not_a_call(held)
        if head := _HEAD.match(held):
            if head[1] not in self._names:
                return self._not_a_call(held)
            self._begin(head[1], "")
            self._state, self._object = self._in_arguments, _ObjectEnd()
            return held[head.end() :]
        if (end := self._object.find(text)) is None:
            self._held = held
            return ""
        if (call := self._read_whole(held[: start + end])) is None:
            return self._not_a_call(held)
        self._begin(*call)
        self._state = self._after_call
        return text[end:]

    def _in_arguments(self, text: str) -> str:
        end = self._object.find(text)
        self._calls.append(ToolCall(self.call_count - 1, arguments=text[:end]))
        if end is None:
            return ""
        self._state = self._after_call
        return text[end:]

    def _after_call(self, text: str) -> str:
        rest, close = (self._held + text).lstrip(_AFTER_ARGUMENTS), self._form.close
        rest = rest.removeprefix(close).lstrip(_AFTER_ARGUMENTS)
        if close.startswith(rest):
            self._held = rest
            return ""
        self._held, self._object = "", _ObjectEnd()
        self._state = self._in_text if self._form.open else self._in_head
        return rest

    def _not_a_call(self, held: str) -> str:
        self._text += self._opening.found
        self._state = self._in_text
        return held

    def _begin(self, name: str, arguments: str) -> None:
        self._calls.append(ToolCall(self.call_count, f"call_{secrets.token_hex(12)}", name, arguments))
        self.call_count += 1

    def _read_whole(self, text: str) -> tuple[str, str] | None:
        try:
            call = as_object(text, "a call")
            name, given = call.get("name"), call.get("arguments", call.get("parameters")) or {}
            if not isinstance(name, str) or name not in self._names or not isinstance(given, dict | str):
                return None
            return name, to_text(as_object(given, "a call"), "a call")
        except KvbatonError:
            return None


class _ObjectEnd:
    """Follows a JSON object through pieces of text, far enough to tell where it closes."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = self._escaped = False

    def find(self, text: str) -> int | None:
        for index, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped, self._in_string = character == "\\", character != '"'
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    return index + 1
        return None
