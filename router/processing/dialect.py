"""Puts messages in the shape that one chat template takes, so that it drops none and refuses none that it could show.

What a template takes is found by having it render small chats.
"""

import hashlib
import re
import reprlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Any, Literal

from kvbaton_core.errors import invalid
from router.processing import rewrites
from router.processing.chat import Message, PastCall
from router.processing.json_input import Json, to_text
from router.processing.parsers.inference import (
    ASKED,
    NUMBER,
    QUESTION,
    SAMPLE_CALLS,
    SAMPLE_TOOLS,
    TEXT,
    THOUGHT,
    VALUE,
)
from router.processing.parsers.markup import CallFormat

Render = Callable[[list[Json]], str | None]
"""Returns the text of a chat with the sample tools, or None if the template refuses it."""

IdKind = Literal["any", "short", "named"]

_ID_KINDS: tuple[IdKind, ...] = ("any", "short", "named")
_SYSTEM_ROLES = ("system", "developer")
_THINKING_KEYS = ("reasoning_content", "thinking", "reasoning", "tool_plan", "content")
_SHORT_ID = 9  # characters, which Mistral's templates insist on
_CALLED = Message("assistant", tool_calls=SAMPLE_CALLS[:1])


@dataclass(frozen=True, slots=True)
class Fields:
    """How a template wants the fields of one message."""

    content_in_parts: bool = False
    null_content: bool = False
    """Whether a message with calls and no text has None as its content."""
    arguments_as_text: bool = False
    ids: IdKind = "any"
    """A `named` id is all that the template shows of a tool's name."""
    thinking_key: str = _THINKING_KEYS[0]
    """`content` stands for a part of the content."""
    needs_thinking: bool = False
    """Whether each of the assistant's messages must have that key."""

    def of_all(self, messages: list[Message]) -> list[Json]:
        return [self._of(message) for message in rewrites.with_ids(messages, self._id)]

    def _of(self, message: Message) -> Json:
        """Returns the message as a dictionary without empty keys, since templates test whether a key is there."""
        content: Any = message.content
        optional: Json = {self.thinking_key: message.reasoning}
        if self.thinking_key == "content" and message.reasoning:
            thought = {"type": "thinking", "thinking": message.reasoning}
            content, optional = [thought, {"type": "text", "text": content}], {}
        elif self.content_in_parts:
            content = [{"type": "text", "text": content}]
        elif self.null_content and message.tool_calls and not content:
            content = None
        calls = [self._call(call) for call in message.tool_calls]
        optional |= {"tool_calls": calls, "tool_call_id": message.tool_call_id, "name": message.name}
        needed = {self.thinking_key: ""} if self.needs_thinking and message.role == "assistant" else {}
        return (
            needed
            | {"role": message.role, "content": content}
            | {key: value for key, value in optional.items() if value}
        )

    def _call(self, call: PastCall) -> Json:
        arguments = rewrites.past_arguments(call.arguments)
        written = to_text(arguments, "a tool call") if self.arguments_as_text else arguments
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": written}}

    def _id(self, call: PastCall, number: int) -> str:
        if self.ids == "named":
            return f"functions.{call.name}:{number}"
        if call.id and (self.ids == "any" or (len(call.id) == _SHORT_ID and call.id.isalnum())):
            return call.id
        return hashlib.sha256((call.id or str(number)).encode()).hexdigest()[:_SHORT_ID]


class Dialect:
    def __init__(self, render: Render, source: str) -> None:
        self._render = render
        self._can_follow = lru_cache(256)(self._probe_order)
        self.fields = Fields()
        self._adopt([ASKED], QUESTION, content_in_parts=[False, True])
        self._adopt([ASKED, Message("assistant", TEXT)], TEXT, needs_thinking=[False, True])
        self.has_system_role = bool(self._can_follow("", "system"))
        self.lists_tools = self._shows([ASKED], SAMPLE_TOOLS[0].name)
        self.writes_calls = self._probe_calls()
        thinks_and_answers = Message("assistant", TEXT, THOUGHT)
        if not self._adopt([ASKED, thinks_and_answers], THOUGHT, thinking_key=_THINKING_KEYS):
            self._adopt([ASKED, replace(_CALLED, reasoning=THOUGHT)], THOUGHT, thinking_key=_THINKING_KEYS)
        both_calls = self.write([ASKED, replace(_CALLED, tool_calls=SAMPLE_CALLS)]) or ""
        self.writes_parallel_calls = both_calls.count(VALUE) == len(SAMPLE_CALLS)
        self._place_text = self._probe_text_with_calls()
        self._takes_empty_answers = self.write([ASKED, Message("assistant"), ASKED]) is not None
        ends_in_result = self.write([Message("system", TEXT), ASKED, _CALLED, Message("tool", VALUE)])
        self._keeps_system = ends_in_result is None or TEXT in ends_in_result
        """False if it writes the system message only beside a user's message that is the last."""
        self._knows_developer = "developer" in source and self._can_follow("", "developer")

    def write(self, messages: list[Message]) -> str | None:
        return self._render(self.fields.of_all(messages))

    def shape(self, messages: list[Message], calls_as_text: CallFormat | None, results_as_text: bool) -> list[Json]:
        """Returns the messages for the template. With `calls_as_text`, calls are put in the content in that format."""
        messages = rewrites.with_ids(messages, lambda call, number: call.id or f"call{number:05}")
        messages = list(rewrites.results_in_order(messages))
        if not self._takes_empty_answers:
            messages = [message for message in messages if not rewrites.is_empty(message)]
        if calls_as_text:
            messages = [rewrites.with_calls_as_text(message, calls_as_text) for message in messages]
        elif not self.writes_parallel_calls:
            messages = list(rewrites.one_call_a_turn(messages))
        messages = [part for each in messages for part in (self._place_text(each) if each.tool_calls else [each])]
        shaped = self._in_order(messages, results_as_text)
        if not self._keeps_system and shaped and shaped[0].role == "system" and shaped[-1].role != "user":
            shaped = self._in_order([replace(shaped[0], role="user"), *shaped[1:]], results_as_text)
        return self.fields.of_all(shaped)

    def _in_order(self, messages: list[Message], results_as_text: bool) -> list[Message]:
        turns: list[list[Message]] = []
        for message in messages:
            self._add(turns, message, results_as_text)
        return [rewrites.joined(turn) if len(turn) > 1 else turn[0] for turn in turns]

    def _add(self, turns: list[list[Message]], message: Message, results_as_text: bool) -> None:
        """Adds a message. One that the template cannot show there gets a role that it can, or joins the turn before."""
        before = "" if not turns else "call" if turns[-1][-1].tool_calls else turns[-1][0].role
        role = "system" if message.role == "developer" and not self._knows_developer else message.role
        if role == "tool":
            if not results_as_text and (before in ("call", "tool") or self._can_follow(before, role)):
                turns.append([message])
                return
            role, message = "user", Message("user", f"{rewrites.RESULT.open}{message.content}{rewrites.RESULT.close}")
            if before == "user" and turns[-1][-1].content.endswith(rewrites.RESULT.close):  # results share one turn
                turns[-1].append(message)
                return
        if role in _SYSTEM_ROLES and before not in _SYSTEM_ROLES:
            role = role if self.has_system_role and self._can_follow(before, role) else "user"
        can_follow = self._can_follow(before, role)
        same_speaker = role == before or {role, before} <= set(_SYSTEM_ROLES) or (before, role) == ("tool", "user")
        if not can_follow and same_speaker:
            turns[-1].append(message)
        elif can_follow is False:  # where the template raises, its own error says more
            place = f"after the role {reprlib.repr(before.replace('call', 'assistant'))}" if before else "first"
            raise invalid(f"the model's chat template has no place for the role {reprlib.repr(role)} {place}")
        else:
            turns.append([replace(message, role=role)])

    def _probe_order(self, before: str, role: str) -> bool | None:
        """Returns whether the template shows a message after one of the role `before`, or None if it raises."""
        earlier = {
            "": [],
            "assistant": [ASKED, Message("assistant", VALUE)],
            "call": [ASKED, _CALLED],
            "tool": [ASKED, _CALLED, Message("tool", VALUE)],
        }.get(before, [Message(before, VALUE)])
        if before not in ("", *_SYSTEM_ROLES) and role in _SYSTEM_ROLES and self.has_system_role:
            earlier = [Message("system", THOUGHT), *earlier]  # which a later one must not replace
        messages = [*earlier, Message(role, TEXT)]
        text = self.write(messages if role == "user" else [*messages, ASKED])
        if text is None and role not in ("user", *_SYSTEM_ROLES):
            text = self.write(messages)
        if text is None:
            return None
        # A message that is moved ahead of the conversation would change its start, and lose the cached prefix.
        places = [text.find(message.content) for message in messages if message.content]
        return min(places) >= 0 and places[-1] == max(places)

    def _probe_text_with_calls(self) -> Callable[[Message], list[Message]]:
        """Returns the way to give a message with text and calls, by which its text and thinking precede the result."""
        result = Message("tool", str(NUMBER))
        keeps_thinking = self._shows([ASKED, replace(_CALLED, reasoning=THOUGHT), result], THOUGHT)
        words = (TEXT, VALUE, THOUGHT) if keeps_thinking else (TEXT, VALUE)
        for place in (rewrites.text_beside_calls, rewrites.text_before_calls, rewrites.text_in_thinking):
            text = self.write([ASKED, *place(replace(_CALLED, content=TEXT, reasoning=THOUGHT)), result]) or ""
            if all(word in text.rpartition(str(NUMBER))[0] for word in words):
                return place
        return rewrites.text_beside_calls

    def _probe_calls(self) -> bool:
        called = [ASKED, replace(_CALLED, tool_calls=[replace(SAMPLE_CALLS[0], id="call_with_a_long_id")])]
        unchanged = self.fields
        for ids, as_text in product(_ID_KINDS, (False, True)):
            lengths = {}
            for null_content in (False, True):
                self.fields = replace(unchanged, ids=ids, arguments_as_text=as_text, null_content=null_content)
                turn = (self.write(called) or "").rpartition(QUESTION)[2]
                if SAMPLE_CALLS[0].name in turn and VALUE in turn and f"': '{VALUE}'" not in turn:
                    lengths[self.fields] = len(turn)
            if lengths:
                self.fields = min(lengths, key=lengths.__getitem__)  # the other has an empty text, or the word None
                return True
        self.fields = unchanged
        return False

    def _adopt(self, messages: list[Message], word: str, **choices: Any) -> bool:
        """Gives one of `fields` the first of its values with which the template shows `word`."""
        ((name, values),), unchanged = choices.items(), self.fields
        for value in values:
            self.fields = replace(unchanged, **{name: value})
            text = self.write(messages) or ""
            if word in text and not re.search(f"['\"]{word}['\"]", text):  # in quotes, it is part of a printed list
                return True
        self.fields = unchanged
        return False

    def _shows(self, messages: list[Message], *words: str) -> bool:
        text = self.write(messages) or ""
        return all(word in text for word in words)
