"""Pydantic models and field types that the OpenAI and Ollama request bodies share."""

from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, FailFast, Field, model_validator
from pydantic_core import PydanticCustomError

from router.processing.chat import MAX_TOOLS, PastCall, Tool
from router.processing.json_input import JsonObject
from router.processing.options import Whole

T = TypeVar("T")
Many = Annotated[list[T], FailFast()]
TopLogprobs = Annotated[Whole, Field(ge=0, le=20)]


class Fields(BaseModel):
    """A JSON object in a request. Null means unset, and an undeclared field is refused unless it changes nothing."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    ignored: ClassVar[frozenset[str]] = frozenset()
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """Fields that are not supported, with the values at which they ask for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _drop_what_changes_nothing(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise PydanticCustomError("object", "should be an object")
        kept, declared = {}, _names_in(cls)
        for name, value in given.items():
            if value is None or name in cls.ignored or _is_among(value, cls.neutral.get(name, ())):
                continue
            if name in declared:
                kept[name] = value
            elif cls._refuses(name, value):
                return kept | {name: value}  # one refusal is enough, and there may be a million
        return kept

    @classmethod
    def _refuses(cls, name: str, value: Any) -> bool:
        """Returns whether an undeclared field is refused."""
        return True

    def given(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names if name in self.model_fields_set}


class OpenFields(Fields):
    """An object to which clients add keys of their own, such as a message or a tool. Undeclared keys are ignored."""

    unsupported: ClassVar[frozenset[str]] = frozenset()
    """Undeclared keys that would change the answer, and so are refused unless they are empty."""

    @classmethod
    def _refuses(cls, name: str, value: Any) -> bool:
        return name in cls.neutral or (name in cls.unsupported and bool(value))


class MessageFields(OpenFields):
    """A message of a chat."""

    unsupported = frozenset(
        {"audio", "images", "image_url", "attachments", "experimental_attachments", "function_call"}
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_misplaced_content(cls, given: Any) -> Any:
        """Refuses text under another name, which would be lost. Beside `content`, it is only a client's copy."""
        if isinstance(given, dict) and not given.get("content") and not given.get("tool_calls"):
            for name in ("parts", "text", "contents", "Content", "message"):
                if given.get(name):
                    raise PydanticCustomError("content", f"should have its text in content, not in {name}")
        return given


def _is_among(value: Any, others: tuple[Any, ...]) -> bool:
    """Like `in`, but false is not 0 and true is not 1."""
    return any(value == other and isinstance(value, bool) == isinstance(other, bool) for other in others)


@cache
def _names_in(kind: type[Fields]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in kind.model_fields.items())


def only(kind: str, what: str) -> BeforeValidator:
    """Returns a validator that refuses an object whose `type` is not `kind`."""

    def check(given: Any) -> Any:
        if isinstance(given, dict) and given.get("type") not in (kind, "", None):
            raise PydanticCustomError(
                "kind", f"only {what} of type {kind} are supported, not {str(given['type'])[:50]}"
            )
        return given

    return BeforeValidator(check)


class _Function(OpenFields):
    unsupported = frozenset({"input_schema", "inputSchema"})  # other APIs' names for `parameters`

    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class _Tool(OpenFields):
    function: _Function
    strict: bool = False

    def as_tool(self) -> Tool:
        function = self.function
        return Tool(function.name, function.description, function.parameters, function.strict or self.strict)


Tools = Annotated[Many[Annotated[_Tool, only("function", "tools")]], Field(max_length=MAX_TOOLS)]


class _CalledFunction(OpenFields):
    name: str
    arguments: JsonObject = ""


class Call(OpenFields):
    """A tool call that the assistant made earlier in the chat."""

    id: str = ""
    function: _CalledFunction

    def as_past_call(self) -> PastCall:
        return PastCall(self.function.name, self.function.arguments, self.id)


def _stop_strings(given: Any) -> Any:
    listed = [given] if isinstance(given, str) else given
    return [each for each in listed if each not in ("", None)] if isinstance(listed, list) else given


class SamplingFields(Fields):
    """Sampling fields that have one name in both APIs. `SamplingOptions` validates them later, as it does gRPC's."""

    neutral = {"seed": (-1,)}  # random, to llama.cpp, Ollama and vLLM

    temperature: Any = None
    top_k: Any = None
    top_p: Any = None
    min_p: Any = None
    seed: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    stop: Annotated[Any, BeforeValidator(_stop_strings)] = None
