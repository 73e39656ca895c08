"""A conversation and its tools, in the one form that every API converts them to."""

import re
import reprlib
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Literal

from kvbaton_core.errors import invalid
from kvbaton_core.inline_images import InlineImage
from router.processing.json_input import JsonObject, as_object, to_text
from router.processing.thinking import EFFORTS

MAX_MESSAGES = 10_000
MAX_TOOLS = 512
MAX_SCHEMA_BYTES = 1 << 20
NO_EFFORT = ("none", "off", "false", "no", "disabled", "disable", "no_think", "nothink")
_SOME_EFFORT = ("on", "true", "yes", "enabled", "enable")
_DEFAULT_EFFORT = ("", "auto", "default")
_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)

ToolChoice = Literal["auto", "none", "required"]


@dataclass(frozen=True, slots=True)
class PastCall:
    name: str
    arguments: JsonObject
    id: str = ""


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    content: str = ""
    reasoning: str = ""
    tool_calls: list[PastCall] = field(default_factory=list)
    tool_call_id: str = ""
    name: str = ""
    images: tuple[InlineImage, ...] = ()


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str = ""
    parameters: JsonObject = ""
    strict: bool = False


@dataclass(frozen=True, slots=True)
class Chat:
    """A chat request's messages and options. `ChatRequest` in inference.proto says what each field means."""

    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    required_tool: str = ""
    parallel_tool_calls: bool = True
    thinking: bool | None = None
    reasoning_effort: str = ""
    template_kwargs: JsonObject = ""
    continue_final_message: bool = False
    thinking_budget: int | None = None
    now: datetime | None = None
    """The time for a template that writes the date, if it is not to read the clock."""

    @property
    def must_call(self) -> bool:
        return self.tool_choice == "required" or bool(self.required_tool)

    @property
    def has_images(self) -> bool:
        return any(message.images for message in self.messages)

    @property
    def callable_tools(self) -> list[Tool]:
        return [tool for tool in self.tools if self.required_tool in ("", tool.name)]

    def checked(self, template_source: str = "") -> "Chat":
        """Validates the chat. Returns it with the tools' parameters parsed, or with no tools if none may be called.

        Its effort is then a level, a word of the template's own, or empty.
        """
        _check_messages(self.messages)
        if len(self.tools) > MAX_TOOLS:
            raise invalid(f"tools has more than the limit of {MAX_TOOLS} entries")
        _check_size(sum(len(tool.parameters) for tool in self.tools if isinstance(tool.parameters, str)), "tools")
        tools = [_checked_tool(tool) for tool in self.tools]
        check_schema_size([[tool.description, tool.parameters] for tool in tools], "tools")
        names = [tool.name for tool in tools]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise invalid(f"tools has more than one tool called {repeated[0]}")
        if self.required_tool and self.required_tool not in names:
            raise invalid(
                f"tool_choice names {reprlib.repr(self.required_tool)}, which is not among the tools", "required_tool"
            )
        if self.must_call and (not tools or self.tool_choice == "none"):
            raise invalid("tool_choice requires a call, but there are no tools that may be called", "tool_choice")
        if self.thinking_budget is not None and self.thinking_budget < 0:
            raise invalid(
                f"the budget for thinking must be 0 tokens or more (got {self.thinking_budget})", "thinking_budget"
            )
        if self.continue_final_message and self.messages[-1].role != "assistant":
            raise invalid(
                "continue_final_message needs the last message to be the assistant's", "continue_final_message"
            )
        thinking, effort = self._thinking_and_effort(template_source)
        tools = [] if self.tool_choice == "none" else tools
        return replace(self, tools=tools, thinking=thinking, reasoning_effort="" if thinking is False else effort)

    def _thinking_and_effort(self, template_source: str) -> tuple[bool | None, str]:
        given = self.reasoning_effort
        word = given.strip().lower()
        if word in NO_EFFORT:
            return False, ""
        if word in EFFORTS:
            return self.thinking, word
        if word in _SOME_EFFORT:
            return self.thinking is not False, ""
        if word in _DEFAULT_EFFORT:
            return self.thinking, ""
        if "reasoning_effort" in template_source:  # which may take words or numbers of its own
            return self.thinking, given
        levels = ", ".join(("none", *EFFORTS))
        raise invalid(f"the reasoning effort must be one of {levels} (got {reprlib.repr(given)})", "reasoning_effort")


def check_schema_size(schema: Any, what: str) -> None:
    _check_size(len(to_text(schema, what).encode()), what)


def _check_size(size: int, what: str) -> None:
    if size > MAX_SCHEMA_BYTES:
        raise invalid(f"{what} takes {size} bytes as JSON, and the limit is {MAX_SCHEMA_BYTES}")


def _check_messages(messages: list[Message]) -> None:
    if not 0 < len(messages) <= MAX_MESSAGES:
        raise invalid(f"a chat needs from 1 to {MAX_MESSAGES} messages (got {'more' if messages else 'none'})")
    for index, message in enumerate(messages):
        if not message.role:
            raise invalid(f"message {index} has no role; the usual ones are system, user and assistant")


def _checked_tool(tool: Tool) -> Tool:
    if not _TOOL_NAME.fullmatch(tool.name):
        raise invalid(f"a tool's name needs from 1 to 128 letters, digits or _-.:/ (got {reprlib.repr(tool.name)})")
    parameters = as_object(tool.parameters or {}, f"the parameters of tool {tool.name}")
    if parameters.get("type", "object") != "object":
        raise invalid(f"the parameters of tool {tool.name} must be a schema of type object")
    return replace(tool, parameters=parameters or {"type": "object", "properties": {}})
