"""Anthropic's messages and content blocks, and their conversion to a chat's `Message`s."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from pydantic_core import PydanticCustomError

from kvbaton_core.inline_images import Part, join_parts
from router.api.http.fields import Fields, ImageFile, Many, OpenFields, unpack_thought
from router.processing.chat import Message, PastCall

# Claude Code puts this first in its system prompt. It can differ in each request, so no prefix would ever be cached.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


def _blocks(*kinds: str) -> BeforeValidator:
    """Returns a validator that takes a string for one text block, and refuses blocks of any type but these."""

    def check(given: Any) -> Any:
        for block in given if isinstance(given, list) else ():
            if isinstance(block, dict) and block.get("type") not in kinds:
                details = {"kind": str(block.get("type"))[:50], "kinds": ", ".join(kinds)}
                raise PydanticCustomError("kind", "a block of type {kind} is not supported here, only {kinds}", details)
        return [{"type": "text", "text": given}] if isinstance(given, str) else given

    return BeforeValidator(check)


class _Text(OpenFields):
    type: Literal["text"]
    text: str


TextBlocks = Annotated[Many[_Text], _blocks("text")]


class _Source(OpenFields):
    type: Literal["text", "content"]
    data: str = ""
    content: TextBlocks = []


class _Quotable(OpenFields):
    neutral = {"citations": ({}, {"enabled": False})}

    title: str = ""


class _Document(_Quotable):
    type: Literal["document"]
    source: _Source
    context: str = ""

    @property
    def text(self) -> str:
        return _lines([self.title, self.context, self.source.data, _text_of(self.source.content)])


class _SearchResult(_Quotable):
    type: Literal["search_result"]
    source: str
    content: TextBlocks

    @property
    def text(self) -> str:
        return _lines([self.title, self.source, _text_of(self.content)])


class _ToolReference(OpenFields):
    """The result of a search for deferred tools. The model is shown those from the start."""

    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} is available."


class _Image(OpenFields):
    type: Literal["image"]
    source: Annotated[ImageFile, BeforeValidator(lambda given: given.get("data") if isinstance(given, dict) else given)]


_Readable = _Text | _Document | _SearchResult | _ToolReference | _Image
_READABLE = ("text", "image", "document", "search_result", "tool_reference")


class _ToolResult(OpenFields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Many[Annotated[_Readable, Field(discriminator="type")]], _blocks(*_READABLE)] = []
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def as_message(self) -> Message:
        parts = _parts_of(self.content)
        if self.is_error or self.status == "failed":  # no template has a field for it
            parts[:1] = [f"Error: {parts[0]}"] if parts and isinstance(parts[0], str) else ["Error: ", *parts[:1]]
        content, images = join_parts(parts)
        return Message("tool", content, tool_call_id=self.tool_use_id, images=images)


class _ToolUse(OpenFields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] | str = {}


class _Thinking(OpenFields):
    """A past thought. A redacted one is another vendor's, and is read as empty."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""

    @property
    def thought(self) -> str:
        return self.thinking or unpack_thought(self.signature, "a thinking block's signature")


class _UserTurn(OpenFields):
    role: Literal["user"]
    content: Annotated[
        Many[Annotated[_Readable | _ToolResult, Field(discriminator="type")]], _blocks(*_READABLE, "tool_result")
    ]


class _AssistantTurn(OpenFields):
    unsupported = frozenset({"tool_calls"})  # OpenAI's

    role: Literal["assistant"]
    content: Annotated[
        Many[Annotated[_Text | _ToolUse | _Thinking, Field(discriminator="type")]],
        _blocks("text", "tool_use", "thinking", "redacted_thinking"),
    ]


class Effort(Fields):
    effort: Literal["", "low", "medium", "high", "xhigh", "max"] = ""


class SystemTurn(OpenFields):
    role: Literal["system"]
    content: TextBlocks = []
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: Effort = Effort()


Turn = Annotated[_UserTurn | _AssistantTurn | SystemTurn, Field(discriminator="role")]


def chat_messages(system: list[_Text], turns: list[Turn]) -> list[Message]:
    """Returns the conversation. Neighbouring turns of one role are one turn, as Anthropic reads them."""
    last_user = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
    shown = [turn for turn in turns[:last_user] if turn.role != "system" or turn.clear_at == "never"]
    messages = list(_messages("system", system))
    for role, run in groupby(shown + turns[last_user:], lambda turn: turn.role):
        messages += _messages(role, [block for turn in run for block in turn.content])
    return messages


def _messages(role: str, blocks: list[Any]) -> Iterator[Message]:
    if role == "system":
        if text := _lines(_BILLING_LINE.sub("", block.text) for block in blocks):
            yield Message(role, text)
    elif role == "assistant":
        reasoning = _lines(block.thought for block in blocks if isinstance(block, _Thinking))
        calls = [PastCall(block.name, block.input, block.id) for block in blocks if isinstance(block, _ToolUse)]
        yield Message(role, _text_of(blocks), reasoning, calls)
    else:
        results = [block.as_message() for block in blocks if isinstance(block, _ToolResult)]
        yield from results
        if (parts := _parts_of(blocks)) or not results:
            content, images = join_parts(parts)
            yield Message(role, content, images=images)


def _parts_of(blocks: Iterable[object]) -> list[Part]:
    parts = (each.source if isinstance(each, _Image) else each.text for each in blocks if isinstance(each, _Readable))
    return [part for part in parts if part != ""]


def _text_of(blocks: Iterable[object]) -> str:
    return _lines(block.text for block in blocks if isinstance(block, _Text))


def _lines(texts: Iterable[str]) -> str:
    return "\n".join(filter(None, texts))
