"""gRPC's requests as the one request type."""

from collections.abc import Iterable, Mapping
from typing import Any

from kvbaton_core.stubs import inference_pb2 as pb
from router.chat import MAX_MESSAGES, MAX_TOOLS, Chat, Message, PastCall, Tool, ToolChoice
from router.offload import off_loop_if_large
from router.request import Ask

_TOOL_CHOICES: dict[int, ToolChoice] = {pb.TOOL_CHOICE_NONE: "none", pb.TOOL_CHOICE_REQUIRED: "required"}


async def read_chat(request: pb.ChatRequest) -> Ask:
    size = request.ByteSize()
    return await off_loop_if_large(
        size, lambda: Ask(_options(request.sampling), request.model, _chat(request), size_bytes=size)
    )


async def read_generate(request: pb.GenerateRequest) -> Ask:
    size = request.ByteSize()

    def read() -> Ask:
        token_ids = _plain(request.prompt_token_ids)
        return Ask(_options(request.sampling), request.model, text=request.prompt, token_ids=token_ids, size_bytes=size)

    return await off_loop_if_large(size, read)


def _chat(request: pb.ChatRequest) -> Chat:
    """One entry past a limit is enough to have the request refused."""
    return Chat(
        messages=[_message(message) for message in request.messages[: MAX_MESSAGES + 1]],
        tools=[Tool(t.name, t.description, t.parameters, t.strict) for t in request.tools[: MAX_TOOLS + 1]],
        tool_choice=_TOOL_CHOICES.get(request.tool_choice, "auto"),
        required_tool=request.required_tool,
        parallel_tool_calls=request.parallel_tool_calls or not request.HasField("parallel_tool_calls"),
        thinking=request.thinking if request.HasField("thinking") else None,
        reasoning_effort=request.reasoning_effort,
        template_kwargs=request.chat_template_kwargs,
        continue_final_message=request.continue_final_message,
    )


def _message(message: pb.Message) -> Message:
    calls = [PastCall(call.name, call.arguments, call.id) for call in message.tool_calls]
    return Message(message.role, message.content, message.reasoning, calls, message.tool_call_id, message.name)


def _options(sampling: pb.Sampling) -> dict[str, Any]:
    """Only the fields that the client set."""
    return {field.name: _plain(value) for field, value in sampling.ListFields()}


def _plain(value: Any) -> Any:
    """Unlike `dict` and `list`, a comprehension lets go of the GIL on its way through millions of entries."""
    if isinstance(value, Mapping):
        return {key: value[key] for key in value}
    return [each for each in value] if isinstance(value, Iterable) and not isinstance(value, str) else value  # noqa: C416
