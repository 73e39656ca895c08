"""The Pydantic models, field types and unset values that the HTTP APIs share."""

from base64 import b64decode, b64encode
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, FailFast, Field, model_validator
from pydantic_core import PydanticCustomError

from kvbaton_core.errors import invalid
from kvbaton_core.inline_images import INLINE_ONLY, decode_image
from router.processing.chat import MAX_TOOLS, PastCall, Tool
from router.processing.json_input import JsonObject
from router.processing.options import NO_LIMIT, Whole

T = TypeVar("T")
Many = Annotated[list[T], FailFast()]
TopLogprobs = Annotated[Whole, Field(ge=0, le=20)]
# -1 is the rest of the context, to llama.cpp, LM Studio and Ollama.
TokenLimit = Annotated[Whole, Field(ge=1), BeforeValidator(lambda given: NO_LIMIT if given == -1 else given)]

EMPTY: tuple[Any, ...] = ("", [], {})
UNSET: dict[str, tuple[Any, ...]] = {
    "seed": (-1,),  # random, to llama.cpp, Ollama and vLLM
    **dict.fromkeys(("n", "repetition_penalty", "repeat_penalty"), (0,)),
    **dict.fromkeys(("tools", "tool_choice", "response_format", "logit_bias", "stop_token_ids"), EMPTY),
    "chat_template_kwargs": EMPTY,
}
"""The values that clients send for a field that they leave unset."""

_THOUGHT_PREFIX = "kvbaton.1."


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


def image_file(given: Any) -> bytes:
    """Returns the file that a field has in base64, with or without the start of a data URL."""
    try:
        if isinstance(given, str):
            return decode_image(given)
        problem = INLINE_ONLY
    except ValueError as error:
        problem = str(error)
    raise PydanticCustomError("image", problem)


ImageFile = Annotated[bytes, BeforeValidator(image_file)]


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


def pack_thought(thought: str) -> str:
    """Returns a thought as a value that clients send back unread. It is only encoded, and proves nothing."""
    return _THOUGHT_PREFIX + b64encode(thought.encode()).decode()


def unpack_thought(packed: str, what: str) -> str:
    """Returns the thought in a packed value, or nothing if another provider wrote it."""
    if not packed.startswith(_THOUGHT_PREFIX):
        return ""
    try:
        return b64decode(packed.removeprefix(_THOUGHT_PREFIX), validate=True).decode()
    except ValueError:
        raise invalid(f"{what} has been changed; send it back as it came") from None


def without_empty_strings(given: Any) -> Any:
    return [each for each in given if each not in ("", None)] if isinstance(given, list) else given


def _stop_strings(given: Any) -> Any:
    return without_empty_strings([given] if isinstance(given, str) else given)


class SamplingFields(Fields):
    """Sampling fields that OpenAI and Ollama name alike. `SamplingOptions` validates them later, as it does gRPC's."""

    neutral = {"seed": UNSET["seed"]}

    temperature: Any = None
    top_k: Any = None
    top_p: Any = None
    min_p: Any = None
    seed: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    stop: Annotated[Any, BeforeValidator(_stop_strings)] = None
