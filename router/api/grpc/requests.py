"""Parses gRPC request bytes, within limits, into raw requests."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import islice
from typing import Any, TypeVar

from google.protobuf.message import DecodeError
from google.protobuf.message import Message as ProtobufMessage

from kvbaton_core.decisions.messages import LAYOUT_CODES, unpack_question
from kvbaton_core.decisions.question import parse_questions
from kvbaton_core.errors import invalid
from kvbaton_core.inline_images import InlineImage
from kvbaton_core.jobs import Priority
from kvbaton_core.results import PRIORITY_CODES
from kvbaton_core.stubs import inference_pb2 as pb
from router.decisions.plan import RawDecisionRequest
from router.embeddings.inputs import GRPC_MOST_VALUES, RawEmbedRequest
from router.processing.chat import MAX_MESSAGES, MAX_TOOLS, Chat, Message, PastCall, Tool, ToolChoice
from router.processing.json_input import MAX_FIELDS, MAX_VALUES
from router.processing.offload import Intake, off_loop_if_large
from router.processing.request import RawRequest, Resume

T = TypeVar("T")
M = TypeVar("M", bound=ProtobufMessage)

_TOOL_CHOICES: dict[int, ToolChoice] = {pb.TOOL_CHOICE_NONE: "none", pb.TOOL_CHOICE_REQUIRED: "required"}
_LAYOUTS = {code: name for name, code in LAYOUT_CODES.items()}
_PRIORITIES: dict[int, Priority] = {code: priority for priority, code in PRIORITY_CODES.items()}
_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type
_LEAST_FIELD_BYTES = 2
_MOST_VARINT_BYTES = 10


async def read_chat(data: bytes) -> RawRequest:
    def convert(request: pb.ChatRequest) -> RawRequest:
        return _streamed(request, len(data), chat=_chat(request))

    return await _read(data, pb.ChatRequest, convert)


async def read_generate(data: bytes) -> RawRequest:
    def convert(request: pb.GenerateRequest) -> RawRequest:
        ids = _plain("prompt_token_ids", request.prompt_token_ids)
        return _streamed(request, len(data), text=request.prompt, token_ids=ids)

    return await _read(data, pb.GenerateRequest, convert)


async def read_decide(data: bytes) -> RawDecisionRequest:
    def convert(request: pb.DecideRequest) -> RawDecisionRequest:
        ids = sorted(request.questions)
        return RawDecisionRequest(
            state=request.state,
            questions=parse_questions({id_: unpack_question(request.questions[id_]) for id_ in ids}),
            model=request.model,
            layout=_LAYOUTS.get(request.layout),
            rotations=request.rotations if request.HasField("rotations") else None,
            calibrated=request.calibrated if request.HasField("calibrated") else None,
            client_id=request.request_id,
            priority=_PRIORITIES.get(request.priority),
        )

    return await _read(data, pb.DecideRequest, convert)


async def read_embed(data: bytes) -> RawEmbedRequest:
    def convert(request: pb.EmbedRequest) -> RawEmbedRequest:
        if any(each.text and each.token_ids for each in request.inputs):
            raise invalid("an input should have text or token_ids, not both", "inputs")
        if sum(len(each.token_ids) for each in request.inputs) > MAX_VALUES:
            raise invalid(f"the inputs have more than the limit of {MAX_VALUES} token ids", "inputs")
        return RawEmbedRequest(
            inputs=[_plain("token_ids", each.token_ids or each.text) for each in request.inputs],
            model=request.model,
            dimensions=request.dimensions if request.HasField("dimensions") else None,
            truncate=request.truncate,
            client_id=request.request_id,
            priority=_PRIORITIES.get(request.priority),
            size_bytes=len(data),
            most_values=GRPC_MOST_VALUES,
        )

    return await _read(data, pb.EmbedRequest, convert)


async def read_tokenize(data: bytes) -> tuple[RawRequest, bool | None]:
    """Returns the raw request, and its `add_special_tokens`."""

    def convert(request: pb.TokenizeRequest) -> tuple[RawRequest, bool | None]:
        chat = _chat(request.chat) if request.HasField("chat") else None
        raw = RawRequest({}, request.model or request.chat.model, chat, request.prompt, size_bytes=len(data))
        return raw, request.add_special_tokens if request.HasField("add_special_tokens") else None

    return await _read(data, pb.TokenizeRequest, convert)


async def read_detokenize(data: bytes) -> RawRequest:
    def convert(request: pb.DetokenizeRequest) -> RawRequest:
        return RawRequest({}, request.model, token_ids=_plain("token_ids", request.token_ids), size_bytes=len(data))

    return await _read(data, pb.DetokenizeRequest, convert)


async def _read(data: bytes, kind: type[M], convert: Callable[[M], T]) -> T:
    with Intake() as intake:
        intake.grow_to(len(data))
        return await off_loop_if_large(len(data), lambda: convert(parse_message(data, kind)))


def _streamed(request: pb.ChatRequest | pb.GenerateRequest, size_bytes: int, **prompt: Any) -> RawRequest:
    """Converts the fields that `Chat` and `Generate` share."""
    resume = _resume(request.resume) if request.resume.ListFields() else None
    request.ClearField("resume")
    return RawRequest(
        _options(request.sampling),
        request.model,
        **prompt,
        size_bytes=size_bytes,
        client_id=request.request_id,
        keep_seconds=request.keep_seconds,
        priority=_PRIORITIES.get(request.priority),
        # Written anew, since a client may write a map in any order.
        digest=hashlib.sha256(
            request.DESCRIPTOR.name.encode() + request.SerializeToString(deterministic=True)
        ).digest(),
        resume=resume,
    )


def _resume(given: pb.Resume) -> Resume:
    token_ids = _plain("resume.token_ids", given.token_ids)
    choices = _plain("resume.choices", given.choices) or [0] * len(token_ids)
    if len(choices) != len(token_ids):
        message = f"resume.choices has {len(choices)} entries, and needs one for each of {len(token_ids)} token_ids"
        raise invalid(message, "resume.choices")
    return Resume(given.token, token_ids, choices)


def _chat(request: pb.ChatRequest) -> Chat:
    """Converts the chat, up to one entry past each limit, which is enough to have it refused."""
    return Chat(
        messages=[_message(message) for message in request.messages[: MAX_MESSAGES + 1]],
        tools=[Tool(t.name, t.description, t.parameters, t.strict) for t in request.tools[: MAX_TOOLS + 1]],
        tool_choice=_TOOL_CHOICES.get(request.tool_choice, "auto"),
        required_tool=request.required_tool,
        parallel_tool_calls=request.parallel_tool_calls or not request.HasField("parallel_tool_calls"),
        thinking=request.thinking if request.HasField("thinking") else None,
        thinking_budget=request.thinking_budget if request.HasField("thinking_budget") else None,
        reasoning_effort=request.reasoning_effort,
        template_kwargs=request.chat_template_kwargs,
        continue_final_message=request.continue_final_message,
    )


def _message(message: pb.Message) -> Message:
    calls = [PastCall(call.name, call.arguments, call.id) for call in message.tool_calls]
    images = tuple(InlineImage(image.data, image.offset) for image in message.images)
    return Message(message.role, message.content, message.reasoning, calls, message.tool_call_id, message.name, images)


def _options(sampling: pb.Sampling) -> dict[str, Any]:
    """Returns the sampling fields that the client set."""
    return {field.name: _plain(field.name, value) for field, value in sampling.ListFields()}


def _plain(name: str, value: Any) -> Any:
    """Copies a repeated field or map into Python. Unlike `dict` and `list`, a comprehension lets go of the GIL."""
    if isinstance(value, str) or not isinstance(value, Collection):
        return value
    if len(value) > MAX_VALUES:
        raise invalid(f"{name} has more than the limit of {MAX_VALUES} values", name)
    return {key: value[key] for key in value} if isinstance(value, Mapping) else [each for each in value]  # noqa: C416


def parse_message(data: bytes, kind: type[M]) -> M:
    """Parses untrusted protobuf. Two bytes of it can become eighty in memory, so its fields are counted first."""
    try:
        could_have_too_many = len(data) > MAX_FIELDS * _LEAST_FIELD_BYTES
        if could_have_too_many and any(islice(_fields(memoryview(data), kind.DESCRIPTOR), MAX_FIELDS, None)):
            raise invalid(f"the request has more than the limit of {MAX_FIELDS} fields")
        return kind.FromString(data)
    except DecodeError:
        raise invalid(f"the request is not a valid {kind.DESCRIPTOR.full_name}, or its text is not UTF-8") from None


def _fields(data: memoryview, descriptor: Any) -> Iterator[bool]:
    """Yields True for each field, those of inner messages included. A packed list is one field."""
    offset = 0
    while offset < len(data):
        tag, offset = _varint(data, offset)
        number, wire_type = divmod(tag, 8)
        yield True
        if wire_type == _VARINT:
            _, offset = _varint(data, offset)
        elif wire_type == _SIZED:
            size, offset = _varint(data, offset)
            field = descriptor.fields_by_number.get(number) if number < 2**29 else None
            if field and field.message_type:
                yield from _fields(data[offset : offset + size], field.message_type)
            offset += size
        else:
            offset += _FIXED_BYTES.get(wire_type, 0)


def _varint(data: memoryview, offset: int) -> tuple[int, int]:
    """Returns the varint at `offset`, and the offset after it."""
    value = 0
    for index, byte in enumerate(data[offset : offset + _MOST_VARINT_BYTES]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, offset + index + 1
    raise DecodeError
