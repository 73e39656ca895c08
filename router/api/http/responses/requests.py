"""The body of a request to the Responses API, and its conversion to `RawRequest`."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from router.api.http.cache_hints import CacheHints
from router.api.http.fields import Fields, Many, OpenFields, TokenLimit, TopLogprobs
from router.api.http.openai.requests import OpenAiSamplingFields
from router.api.http.priorities import PriorityFields
from router.api.http.responses.items import Item, Items, as_messages
from router.api.http.responses.tools import Toolbox, ToolList, offered_by
from router.api.models import tokenize
from router.errors import ContextError, FieldError
from router.lifecycle.dispatcher import Dispatcher
from router.lifecycle.served_model import ServedModel
from router.processing.chat import Chat, Message
from router.processing.json_input import Json, to_text
from router.processing.options import NO_LIMIT
from router.processing.request import RawRequest

_INSTRUCTING_ROLES = ("system", "developer")
_IMAGE_CHARACTERS = 4000  # a text with about as many tokens as an image
# OpenAI's models are trained on this setting. Others have to be told in words.
_VERBOSITY = {"low": "Keep your answers brief.", "medium": "", "high": "Give full and detailed answers."}


class _Format(OpenFields):
    unsupported = frozenset({"json_schema"})  # where chat completions put the schema

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    definition: dict[str, Any] | None = Field(None, alias="schema")

    def to_enforce(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.definition is not None):
            raise FieldError("text.format", "text.format needs a schema if, and only if, its type is json_schema")
        return {"type": "object"} if self.type == "json_object" else self.definition


class _TextOptions(Fields):
    neutral = {"verbosity": ("",)}

    format: _Format = _Format()
    verbosity: Literal["low", "medium", "high"] = "medium"


class _ReasoningOptions(Fields):
    ignored = frozenset({"summary", "generate_summary"})  # the whole thought is given
    neutral = {"mode": ("standard",)}

    effort: str = ""
    context: Literal["auto", "current_turn", "all_turns"] = "auto"


class ResponsesBody(OpenAiSamplingFields, CacheHints, PriorityFields):
    ignored = frozenset(
        {"user", "safety_identifier", "client_metadata", "stream_options", "storage_routing"}
        | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_control", "access_programs"}
    )
    neutral = OpenAiSamplingFields.neutral | {
        "background": (False,),
        "context_management": ([],),
        "conversation": ("",),
        "n": (0, 1),
    }

    model: str = ""
    instructions: str = ""
    input: Items = []
    previous_response_id: str = ""
    tools: ToolList = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: _ReasoningOptions = _ReasoningOptions()
    text: _TextOptions = _TextOptions()
    truncation: Literal["auto", "disabled"] = "disabled"
    max_output_tokens: TokenLimit | None = None
    top_logprobs: TopLogprobs = 0
    include: Many[str] = []
    stream: bool = False
    store: bool = True
    metadata: dict[str, Any] = {}
    chat_template_kwargs: dict[str, Any] = {}

    def convert(self, items: list[Item], size_bytes: int) -> tuple[RawRequest, Toolbox]:
        """Returns the request and its tools. `items` is the whole conversation, with what was stored of it."""
        for name, value in self.echo().items():
            to_text(value, name)  # refuses what could not be sent back as JSON
        added = [tool for item in items for tool in item.added_tools()]
        toolbox = Toolbox(offered_by(self.tools), added, self.tool_choice)
        chat = Chat(
            messages=self._messages(items),
            tools=toolbox.functions,
            tool_choice=toolbox.choice,
            required_tool=toolbox.required_tool,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
            template_kwargs=self.chat_template_kwargs,
        )
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        options = self.sampling() | {
            "max_tokens": self.max_output_tokens,
            "logprobs": self.top_logprobs if wants_logprobs else None,
            "json_schema": self.text.format.to_enforce(),
        }
        raw = RawRequest(
            options,
            self.model,
            chat,
            trim_max_tokens=True,
            size_bytes=size_bytes,
            keep_seconds=self._keep_seconds,
            priority=self.asked_priority(),
        )
        return raw, toolbox

    def echo(self) -> Json:
        """Returns the fields that a response repeats from its request. Tools that the model is not shown are absent."""
        as_sent = {"parallel_tool_calls", "tool_choice", "temperature", "top_p", "top_logprobs"}
        return {name: getattr(self, name) for name in sorted(as_sent | {"truncation", "metadata"})} | {
            "max_output_tokens": None if self.max_output_tokens == NO_LIMIT else self.max_output_tokens,
            "instructions": self.instructions or None,
            "previous_response_id": self.previous_response_id or None,
            "tools": [tool.model_dump(exclude_none=True) for tool in self.tools if any(tool.offered())],
            "reasoning": {"effort": self.reasoning.effort or None, "summary": None},
            "text": self.text.model_dump(by_alias=True, exclude_none=True),
            "background": False,
        }

    def _messages(self, items: list[Item]) -> list[Message]:
        messages = list(as_messages(items))
        if not (messages or self.instructions):
            raise FieldError("input", "input needs a string, or a list with at least one message")
        if self.reasoning.context == "current_turn":
            turn = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
            messages[:turn] = [replace(message, reasoning="") for message in messages[:turn]]
        instructions = "\n\n".join(filter(None, (self.instructions, _VERBOSITY[self.text.verbosity])))
        return [Message("system", instructions), *messages] if instructions else messages


async def truncated(dispatcher: Dispatcher, model: ServedModel, raw: RawRequest) -> RawRequest:
    """Returns the request without as many of its oldest messages as leave its answer room in the context.

    Instructions stay, and so does the user's message that the remaining ones answer. A result goes with its call.
    """
    chat = raw.chat
    assert chat
    limit = raw.options["max_tokens"]
    answer_tokens = model.context_len // 8 if limit in (None, NO_LIMIT) else min(limit, model.context_len // 2)
    starts = _cut_points(chat.messages, model.context_len // 2)

    def starting_at(start: int) -> RawRequest:
        asked = max((index for index in range(start + 1) if chat.messages[index].role == "user"), default=None)
        kept = [
            message
            for index, message in enumerate(chat.messages)
            if index >= start or index == asked or message.role in _INSTRUCTING_ROLES
        ]
        return replace(raw, chat=replace(chat, messages=kept))

    async def fits(candidate: RawRequest) -> bool:
        try:
            return len(await tokenize(dispatcher, model, candidate)) + answer_tokens <= model.context_len
        except ContextError:
            return False

    if len(starts) < 2 or await fits(raw):
        return raw
    too_early, late_enough = 0, len(starts) - 1
    while late_enough - too_early > 1:
        middle = (too_early + late_enough) // 2
        too_early, late_enough = (
            (too_early, middle) if await fits(starting_at(starts[middle])) else (middle, late_enough)
        )
    return starting_at(starts[late_enough])


def _cut_points(messages: list[Message], gap_characters: int) -> list[int]:
    """Returns the indexes at which a truncated chat may start, from its first turn to its last.

    They are spaced out, so that a growing chat keeps its start, and so its place in the prefix cache, for many turns.
    """
    points, last, since_point = [], [], gap_characters
    for index, message in enumerate(messages):
        if message.role in ("user", "assistant"):
            last = [index]
            if since_point >= gap_characters:
                points.append(index)
                last, since_point = [], 0
        since_point += len(message.content) + sum(len(str(call.arguments)) for call in message.tool_calls)
        since_point += len(message.images) * _IMAGE_CHARACTERS
    return points + last
