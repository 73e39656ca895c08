"""The tools of the Responses API. The model sees each kind as a plain function, and `Toolbox` maps its calls back."""

import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, SerializeAsAny
from pydantic_core import PydanticCustomError

from router.api.http.fields import Many, OpenFields
from router.errors import FieldError
from router.processing.chat import MAX_TOOLS, Tool, ToolChoice

CallKind = Literal["function_call", "custom_tool_call", "tool_search_call"]
TOOL_SEARCH = "tool_search"
# OpenAI runs these itself. Codex offers them unasked, so they are left out and not refused.
_HOSTED = re.compile(r"(web_search(_preview)?|image_generation)(_\d{4}_\d\d_\d\d)?")


def by_type(what: str, kinds: Mapping[str, type[BaseModel]], default: str) -> BeforeValidator:
    """Returns a validator that reads an object as the model for its `type`, and refuses any other type by name."""

    def read(given: Any) -> Any:
        kind = str(given.get("type") or default) if isinstance(given, dict) else default
        if kind not in kinds:
            raise PydanticCustomError(
                "kind", "{what} of type {kind} are not supported", {"what": what, "kind": kind[:50]}
            )
        return kinds[kind].model_validate(given | {"type": kind} if isinstance(given, dict) else given)

    return BeforeValidator(read)


def flat_name(namespace: str | None, name: str) -> str:
    """Returns the name by which the model knows a tool. Some call formats give a dot a meaning of its own."""
    return f"{namespace}__{name}" if namespace else name


@dataclass(frozen=True, slots=True)
class OfferedTool:
    """A tool as the client knows it, with the function that stands for it."""

    kind: CallKind
    name: str
    namespace: str | None
    function: Tool


class _Tool(OpenFields):
    type: str

    def offered(self, namespace: str | None = None, preface: str = "") -> Iterator[OfferedTool]:
        """Yields the tools that the model is shown for this entry: none, for a hosted one."""
        return iter(())


class _Function(_Tool):
    unsupported = frozenset({"function", "input_schema", "inputSchema"})  # as other APIs write a tool

    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False

    def offered(self, namespace: str | None = None, preface: str = "") -> Iterator[OfferedTool]:
        function = Tool(flat_name(namespace, self.name), preface + self.description, self.parameters, self.strict)
        yield OfferedTool("function_call", self.name, namespace, function)


class _InputFormat(OpenFields):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class _Custom(_Tool):
    """A tool that takes free text, which the model writes as the one argument `input`."""

    name: str
    description: str = ""
    format: _InputFormat = _InputFormat()

    def offered(self, namespace: str | None = None, preface: str = "") -> Iterator[OfferedTool]:
        text = {"type": "string", "description": "The tool's whole input, as plain text."}
        if self.format.syntax == "regex":
            text["pattern"] = f"^(?:{self.format.definition})$"
        elif self.format.definition:  # a grammar for the text does not fit the text as the model escapes it
            text["description"] += f" It must match this Lark grammar:\n{self.format.definition}"
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        function = Tool(flat_name(namespace, self.name), preface + self.description, parameters, "pattern" in text)
        yield OfferedTool("custom_tool_call", self.name, namespace, function)


_CALLABLE: dict[str, type[_Tool]] = {"function": _Function, "custom": _Custom}


class _Namespace(_Tool):
    name: str
    description: str = ""
    tools: Many[Annotated[SerializeAsAny[_Tool], by_type("tools in a namespace", _CALLABLE, "function")]]

    def offered(self, namespace: str | None = None, preface: str = "") -> Iterator[OfferedTool]:
        preface = self.description and f"All {flat_name(self.name, '*')} tools: {self.description}\n\nThis one: "
        for index, tool in enumerate(self.tools):
            yield from tool.offered(self.name, "" if index else preface)  # once, as it may be long


class _Search(_Tool):
    """A search for more tools. Unless the client runs it there is nothing to find, as deferred tools are all shown."""

    execution: Literal["server", "client"] = "server"
    description: str = ""
    parameters: dict[str, Any] = {}

    def offered(self, namespace: str | None = None, preface: str = "") -> Iterator[OfferedTool]:
        if self.execution == "client":
            function = Tool(TOOL_SEARCH, self.description, self.parameters)
            yield OfferedTool("tool_search_call", TOOL_SEARCH, None, function)


def _merge_hosted(given: Any) -> Any:
    """Returns any hosted tool as the one that `_KINDS` has, since none of them is shown."""
    return {"type": "web_search"} if isinstance(given, dict) and _HOSTED.fullmatch(str(given.get("type"))) else given


_KINDS = _CALLABLE | {"namespace": _Namespace, TOOL_SEARCH: _Search, "web_search": _Tool}
_AnyTool = Annotated[SerializeAsAny[_Tool], by_type("tools", _KINDS, "function"), BeforeValidator(_merge_hosted)]
ToolList = Annotated[Many[_AnyTool], Field(max_length=MAX_TOOLS)]


def offered_by(tools: Iterable[_Tool]) -> list[OfferedTool]:
    return [offered for tool in tools for offered in tool.offered()]


class Toolbox:
    """The tools that the model may call in one request, and whether it must."""

    def __init__(self, listed: list[OfferedTool], added: list[OfferedTool], choice: Any) -> None:
        """`added` are the tools that input items brought, where one may come again. `choice` is `tool_choice`."""
        known = {tool.function.name: tool for tool in listed}
        new = {tool.function.name: tool for tool in added if tool.function.name not in known}
        self._by_name = known | new
        self.functions = [tool.function for tool in (*listed, *new.values())]
        if len(self.functions) > MAX_TOOLS:
            raise FieldError("tools", f"tools has more than the limit of {MAX_TOOLS} entries, with those in namespaces")
        self.choice: ToolChoice = "required"
        self.required_tool = ""
        match choice:
            case "auto" | "none" | "required":
                self.choice = choice
            case {"type": "allowed_tools", "tools": list(allowed)} if choice.get("mode") in ("auto", "required", None):
                if len(allowed) > MAX_TOOLS:
                    raise FieldError("tool_choice", f"tool_choice has more than the limit of {MAX_TOOLS} tools")
                names = {name for entry in allowed for name in self._named_by(entry)}
                self.functions = [function for function in self.functions if function.name in names]
                self.choice = choice.get("mode") or "auto"
            case {"type": "function" | "custom", "name": str()}:
                self.required_tool = self._named_by(choice)[0]
            case _:
                kinds = "auto, none, required, allowed_tools, or a function or custom tool by name"
                raise FieldError("tool_choice", f"tool_choice must be {kinds} (got {reprlib.repr(choice)})")

    def called(self, name: str) -> OfferedTool:
        """Returns the tool that the model means. A name that it made up is a function's, for the client to refuse."""
        return self._by_name.get(name) or OfferedTool("function_call", name, None, Tool(name))

    def _named_by(self, entry: Any) -> list[str]:
        """Returns the flat names of the tools that an entry of `tool_choice` stands for."""
        match entry:
            case {"type": "namespace", "name": str(name)}:
                found = [flat for flat, tool in self._by_name.items() if tool.namespace == name]
            case {"name": str(name)}:  # the Agents SDK puts a dot between a namespace and a name
                spellings = (flat_name(entry.get("namespace"), name), name.replace(".", "__", 1))
                found = [flat for flat in spellings if flat in self._by_name][:1]
            case {"type": str(kind)} if kind == TOOL_SEARCH or _HOSTED.fullmatch(kind):
                return [kind]
            case _:
                found = []
        if not found:
            raise FieldError("tool_choice", f"tool_choice names {reprlib.repr(entry)}, which is not among the tools")
        return found
