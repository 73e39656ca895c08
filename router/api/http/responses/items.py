"""The items of a conversation in the Responses API, and the chat messages that they make."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, SerializeAsAny, TypeAdapter

from kvbaton_core.inline_images import join_parts
from router.api.http.fields import ImageFile, Many, MessageFields, OpenFields, unpack_thought
from router.api.http.responses.tools import TOOL_SEARCH, OfferedTool, ToolList, by_type, flat_name, offered_by
from router.errors import FieldError
from router.processing.chat import Message, PastCall
from router.processing.json_input import Json, JsonObject, to_text

_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "custom_tool_call": "ctc"}


def item_id(kind: str, response_id: str, place: str | int) -> str:
    """Returns an id that has its response's in it, so that a reference to the item needs no index."""
    return f"{_ID_PREFIXES.get(kind, 'item')}_{response_id.removeprefix('resp_')}_{place}"


def response_id_in(item_id: str) -> str:
    return "resp_" + item_id.partition("_")[2].partition("_")[0]


class _Text(OpenFields):
    type: str
    text: str


class _Refusal(_Text):
    text: str = Field(alias="refusal")


class _Image(BaseModel):
    """It keeps `image_url` as it came, for a stored conversation, and has that URL's file in `data`."""

    type: str
    image_url: Any = None
    data: ImageFile = Field(None, validation_alias=AliasChoices("image_url"), validate_default=True, exclude=True)
    detail: Any = "auto"


def _as_list(given: Any) -> Any:
    return [{"text": given}] if isinstance(given, str) else given


_TEXT_TYPES = ("input_text", "output_text", "text", "reasoning_text", "summary_text")
_PARTS: dict[str, type[BaseModel]] = {**dict.fromkeys(_TEXT_TYPES, _Text), "refusal": _Refusal}
_TextPart = Annotated[SerializeAsAny[_Text], by_type("content parts", _PARTS, "input_text")]
_Part = Annotated[
    SerializeAsAny[_Text | _Image], by_type("content parts", _PARTS | {"input_image": _Image}, "input_text")
]
_Texts = Annotated[Many[_TextPart], BeforeValidator(_as_list)]
_Content = Annotated[Many[_Part], BeforeValidator(_as_list)]


def _joined(parts: list[_Text]) -> str:
    return "\n".join(part.text for part in parts)


def _message(role: str, parts: list[_Text | _Image], call_id: str = "") -> Message:
    content, images = join_parts(part.data if isinstance(part, _Image) else part.text for part in parts)
    return Message(role, content, tool_call_id=call_id, images=images)


def _parts_json(parts: list[_Text | _Image], text_shape: Json) -> list[Json]:
    return [part.model_dump() if isinstance(part, _Image) else text_shape | {"text": part.text} for part in parts]


class Item(OpenFields):
    type: str
    id: Any = None

    def as_message(self) -> Message | None:
        """Returns the item as a message, or as its piece of the assistant's."""
        return None

    def added_tools(self) -> list[OfferedTool]:
        return []

    def as_json(self) -> Json:
        return self.model_dump(by_alias=True, exclude_none=True) | {"status": "completed"}


class _Message(Item, MessageFields):
    unsupported = MessageFields.unsupported | {"tool_calls", "tool_call_id"}  # of chat completions

    role: Literal["user", "assistant", "system", "developer"]
    content: _Content = []

    def as_message(self) -> Message:
        message = _message(self.role, self.content)
        if message.images and self.role == "assistant":
            raise FieldError("input", "input has an image in a message of the assistant's, which is not supported")
        return message

    def as_json(self) -> Json:
        shape = {"type": "output_text", "annotations": []} if self.role == "assistant" else {"type": "input_text"}
        return super().as_json() | {"content": _parts_json(self.content, shape)}


class _Reasoning(Item):
    content: _Texts = []
    summary: _Texts = []
    encrypted_content: str | None = None

    def as_message(self) -> Message | None:
        packed, what = self.encrypted_content or "", "a reasoning item's encrypted_content"
        thought = _joined(self.content) or unpack_thought(packed, what) or _joined(self.summary)
        return Message("assistant", reasoning=thought) if thought else None


class _FunctionCall(Item):
    call_id: str = ""
    namespace: str | None = None
    name: str
    arguments: JsonObject = ""

    def as_message(self) -> Message:
        call = PastCall(flat_name(self.namespace, self.name), self.arguments, self.call_id)
        return Message("assistant", tool_calls=[call])


class _SearchCall(_FunctionCall):
    name: str = TOOL_SEARCH


class _CustomCall(Item):
    call_id: str = ""
    namespace: str | None = None
    name: str
    input: str = ""

    def as_message(self) -> Message:
        call = PastCall(flat_name(self.namespace, self.name), {"input": self.input}, self.call_id)
        return Message("assistant", tool_calls=[call])


class _CallOutput(Item):
    call_id: str = ""
    output: _Content

    def as_message(self) -> Message:
        return _message("tool", self.output, self.call_id)

    def as_json(self) -> Json:
        message = self.as_message()
        output = _parts_json(self.output, {"type": "input_text"}) if message.images else message.content
        return super().as_json() | {"output": output}


class _AddedTools(Item):
    role: str | None = None
    tools: ToolList

    def added_tools(self) -> list[OfferedTool]:
        return offered_by(self.tools)


class _SearchOutput(_AddedTools):
    call_id: str = ""
    execution: str = "client"

    def as_message(self) -> Message:
        found = {"tools_now_available": [tool.function.name for tool in self.added_tools()]}
        return Message("tool", to_text(found, "the tools found"), tool_call_id=self.call_id)


class Reference(Item):
    id: str


_KINDS: dict[str, type[Item]] = {
    "message": _Message,
    "reasoning": _Reasoning,
    "function_call": _FunctionCall,
    "function_call_output": _CallOutput,
    "custom_tool_call": _CustomCall,
    "custom_tool_call_output": _CallOutput,
    "tool_search_call": _SearchCall,
    "tool_search_output": _SearchOutput,
    "additional_tools": _AddedTools,
    "item_reference": Reference,
}


def _mark_reference(given: Any) -> Any:
    """Gives its type to a reference that has only an id. Any other item with no type is a message."""
    is_reference = isinstance(given, dict) and "id" in given and not given.get("type") and "role" not in given
    return given | {"type": "item_reference"} if is_reference else given


Items = Annotated[
    Many[Annotated[Item, by_type("items", _KINDS, "message"), BeforeValidator(_mark_reference)]],
    BeforeValidator(lambda given: [{"role": "user", "content": given}] if isinstance(given, str) else given),
]
read_items = TypeAdapter[list[Item]](Items).validate_python


def as_messages(items: Iterable[Item]) -> Iterator[Message]:
    """Yields the items' messages. The assistant's thinking, text and calls in a row make one."""
    for role, run in groupby(filter(None, (item.as_message() for item in items)), lambda message: message.role):
        if role == "assistant":
            pieces = list(run)
            calls = [call for piece in pieces for call in piece.tool_calls]
            text = "\n".join(piece.content for piece in pieces if piece.content)
            yield Message(role, text, "\n".join(piece.reasoning for piece in pieces if piece.reasoning), calls)
        else:
            yield from run
