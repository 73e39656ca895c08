"""Converts Python arguments to protobuf requests, for both clients."""

import json
import reprlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, TypedDict

from kvbaton_core.decisions.messages import LAYOUT_CODES, pack_question
from kvbaton_core.decisions.question import Content, Layout, as_text, parse_questions
from kvbaton_core.errors import did_you_mean, invalid
from kvbaton_core.inline_images import Part, decode_image, join_parts
from kvbaton_core.jobs import Priority
from kvbaton_core.results import PRIORITY_CODES, ToolCall
from kvbaton_core.stubs import inference_pb2 as pb

Conversation = str | Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int]
EmbedInputs = str | Iterable[str] | Iterable[Sequence[int]]
Questions = Mapping[str, Mapping[str, Any]]
PriorityName = Literal["high", "normal", "background"]


class SamplingArguments(TypedDict, total=False):
    """The fields of `Sampling` in inference.proto. None means unset."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    min_tokens: int | None
    ignore_eos: bool | None
    logprobs: int | None
    prompt_logprobs: int | None
    n: int | None
    json_schema: Mapping[str, Any] | str | None


class GenerateArguments(SamplingArguments, total=False):
    """The sampling arguments, and the further fields of `GenerateRequest`."""

    request_id: str | None
    keep_seconds: float | None
    priority: PriorityName | None


class ChatArguments(GenerateArguments, total=False):
    """The arguments of `generate`, with the further fields of `ChatRequest`."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"] | None
    required_tool: str | None
    parallel_tool_calls: bool | None
    thinking: bool | None
    thinking_budget: int | None
    reasoning_effort: str | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None


class DecisionArguments(TypedDict, total=False):
    """The optional fields of `DecideRequest`."""

    layout: Layout | None
    rotations: int | None
    calibrated: bool | None
    request_id: str | None
    priority: PriorityName | None


class EmbedArguments(TypedDict, total=False):
    """The optional fields of `EmbedRequest`."""

    dimensions: int | None
    truncate: bool | None
    request_id: str | None
    priority: PriorityName | None


def chat_request(messages: Conversation, model: str, options: ChatArguments) -> pb.ChatRequest:
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    with _checking("messages"):
        request = pb.ChatRequest(messages=[_message(message) for message in messages], model=model)
    _fill(request, options, ChatArguments.__annotations__)
    return request


def tokenize_request(
    given: Conversation, model: str, add_special_tokens: bool | None, chat: ChatArguments
) -> pb.TokenizeRequest:
    if isinstance(given, str) and chat:
        raise invalid(f"{next(iter(chat))} needs a list of messages, and a string is a plain prompt here")
    with _checking("prompt"):
        if isinstance(given, str):
            return pb.TokenizeRequest(prompt=given, add_special_tokens=add_special_tokens, model=model)
        return pb.TokenizeRequest(chat=chat_request(given, model, chat), add_special_tokens=add_special_tokens)


def detokenize_request(token_ids: Sequence[int], model: str) -> pb.DetokenizeRequest:
    with _checking("token_ids"):
        return pb.DetokenizeRequest(token_ids=token_ids, model=model)


def generate_request(prompt: Prompt, model: str, sampling: GenerateArguments) -> pb.GenerateRequest:
    given: dict[str, Any] = {"prompt": prompt} if isinstance(prompt, str) else {"prompt_token_ids": prompt}
    with _checking("prompt"):
        request = pb.GenerateRequest(**given, model=model)
    _fill(request, sampling, GenerateArguments.__annotations__)
    return request


def decide_request(state: Content, questions: Questions, model: str, options: DecisionArguments) -> pb.DecideRequest:
    checked = parse_questions(questions)
    with _checking("questions"):
        request = pb.DecideRequest(questions={id_: pack_question(question) for id_, question in checked.items()})
    _merge(request, options, DecisionArguments.__annotations__, state=as_text(state, "state"), model=model)
    return request


def embed_request(inputs: EmbedInputs, model: str, options: EmbedArguments) -> pb.EmbedRequest:
    request = pb.EmbedRequest()
    with _checking("inputs"):
        for each in [inputs] if isinstance(inputs, str) else inputs:
            request.inputs.append(_embed_input(each, len(request.inputs)))
    _merge(request, options, EmbedArguments.__annotations__, model=model)
    return request


def _embed_input(given: str | Sequence[int], number: int) -> pb.EmbedInput:
    if isinstance(given, str):
        return pb.EmbedInput(text=given)
    # Protobuf would send None or an empty list as an empty text, and bytes as token ids.
    if isinstance(given, bytes | bytearray) or not isinstance(given, Collection) or len(given) == 0:
        raise TypeError(f"input {number} should be a text or a list of token ids (got {reprlib.repr(given)})")
    return pb.EmbedInput(token_ids=given)


def _merge(request: Any, options: Mapping[str, Any], known: Collection[str], **fields: Any) -> None:
    """Sets the fields and the options of a request that has no sampling."""
    for name in options.keys() - known:
        raise invalid(f"there is no option {name}; {did_you_mean(name, known)}")
    for name, given in {**fields, **options}.items():
        if given is not None:
            with _checking(name):
                request.MergeFrom(type(request)(**{name: _converted(name, given)}))


def _fill(request: Any, options: Mapping[str, Any], known: Collection[str]) -> None:
    for name, given in options.items():
        if name not in known:
            raise invalid(f"there is no sampling option {name}; {did_you_mean(name, known)}")
        target = request.sampling if name in SamplingArguments.__annotations__ else request
        if given is not None:
            with _checking(name):
                target.MergeFrom(type(target)(**{name: _converted(name, given)}))


def _converted(name: str, given: Any) -> Any:
    return _CONVERSIONS[name](given) if name in _CONVERSIONS else given


def _message(given: Mapping[str, Any]) -> pb.Message:
    calls = [_call(call) for call in given.get("tool_calls") or ()]
    content = given.get("content") or ""
    parts = content if isinstance(content, list | tuple) else [content]
    files = (decode_image(each) if isinstance(each, str) else _image(each) for each in given.get("images") or ())
    text, images = join_parts([*files, *map(_part, parts)])
    return pb.Message(**{**given, "content": text, "images": map(asdict, images), "tool_calls": calls})


def _part(given: object) -> Part:
    match given:
        case (str() as text) | {"type": "text", "text": str(text)}:
            return text
        case {"type": "image_url", "image_url": {"url": str(url)}}:
            return decode_image(url)
    return _image(given)


def _image(given: object) -> bytes:
    if not isinstance(given, bytes | Path):
        raise TypeError(f"an image is a file's bytes or a Path, not {reprlib.repr(given)}")
    return given if isinstance(given, bytes) else given.read_bytes()


def _call(given: ToolCall | Mapping[str, Any]) -> pb.ToolCall:
    fields = asdict(given) if isinstance(given, ToolCall) else _unwrap(given)
    return pb.ToolCall(**{**fields, "arguments": _json_text(fields.get("arguments"))})


def _tool(given: Mapping[str, Any]) -> pb.Tool:
    fields = _unwrap(given)
    return pb.Tool(**{**fields, "parameters": _json_text(fields.get("parameters"))})


def _unwrap(given: Mapping[str, Any]) -> dict[str, Any]:
    """Flattens a tool or a call that is in OpenAI's shape, where most fields are one level down."""
    outer = {name: value for name, value in given.items() if name not in ("type", "function")}
    return outer | dict(given.get("function", {}))


def _json_text(given: Mapping[str, Any] | str | None) -> str | None:
    return given if given is None or isinstance(given, str) else json.dumps(dict(given))


def _tool_choice(given: str) -> int:
    choices = {"auto": pb.TOOL_CHOICE_UNSPECIFIED, "none": pb.TOOL_CHOICE_NONE, "required": pb.TOOL_CHOICE_REQUIRED}
    if not isinstance(given, str) or given not in choices:
        raise ValueError("it must be auto, none or required; required_tool names one tool")
    return choices[given]


def _layout(given: Layout) -> int:
    if given not in LAYOUT_CODES:
        raise ValueError("it must be question_first or state_first")
    return LAYOUT_CODES[given]


def _priority(given: PriorityName) -> int:
    if given not in list(Priority):
        raise ValueError("it must be high, normal or background")
    return PRIORITY_CODES[Priority(given)]


_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "stop": lambda given: [given] if isinstance(given, str) else given,
    "json_schema": _json_text,
    "chat_template_kwargs": _json_text,
    "tools": lambda given: [_tool(tool) for tool in given],
    "tool_choice": _tool_choice,
    "layout": _layout,
    "priority": _priority,
}


@contextmanager
def _checking(argument: str) -> Iterator[None]:
    """Names the argument in protobuf's errors, which do not say which field they are about."""
    try:
        yield
    except (TypeError, ValueError, AttributeError, OSError) as error:
        parent = "sampling." if argument in SamplingArguments.__annotations__ else ""
        raise invalid(f"{argument} cannot be sent: {error}", parent + argument) from None
