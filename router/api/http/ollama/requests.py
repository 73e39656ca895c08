"""Ollama's request bodies, and their conversion to `RawRequest`."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from kvbaton_core.inline_images import InlineImage
from router.api.http.fields import (
    UNSET,
    Call,
    ImageFile,
    Many,
    MessageFields,
    OpenFields,
    SamplingFields,
    TokenLimit,
    Tools,
    TopLogprobs,
)
from router.api.http.priorities import PriorityFields
from router.errors import FieldError
from router.processing.chat import MAX_MESSAGES, NO_EFFORT, Chat, Message
from router.processing.options import Whole
from router.processing.request import RawRequest


class _Options(SamplingFields, PriorityFields, OpenFields):
    """As in Ollama, unknown options are ignored. So are those that say how it loads a model or truncates a prompt."""

    neutral = SamplingFields.neutral | {
        "num_predict": (0,),
        "repeat_penalty": UNSET["repeat_penalty"],
        "mirostat": (0,),
        "tfs_z": (0, 1),
        "typical_p": (0, 1),
    }

    num_predict: Annotated[TokenLimit | None, BeforeValidator(lambda given: -1 if given == -2 else given)] = None
    repeat_penalty: float | None = Field(None, ge=0.01, le=100)
    repeat_last_n: Whole = -1
    """0 turns the penalties off. The engines have no window, so any other value is the whole context."""

    def as_sampling(self) -> dict[str, Any]:
        options = self.given(*SamplingFields.model_fields)
        options |= {"max_tokens": self.num_predict, "repetition_penalty": self.repeat_penalty}
        no_penalties = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
        return options | no_penalties if self.repeat_last_n == 0 else options


def _false_if_off(think: Any) -> Any:
    return False if isinstance(think, str) and think.strip().lower() in NO_EFFORT else think


class GenerationFields(PriorityFields, OpenFields):
    """As in Ollama, unknown keys are ignored, even sampling options that belong in `options`."""

    neutral = {"format": ("",), "think": ("",), "options": ([],)}

    model: str = ""
    stream: bool = True
    options: _Options = _Options()
    format: Annotated[
        dict[str, Any] | None, BeforeValidator(lambda given: {"type": "object"} if given == "json" else given)
    ] = None
    think: Annotated[bool | str | None, BeforeValidator(_false_if_off)] = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    keep_alive: Any = None

    @property
    def unloads(self) -> bool:
        """Whether a request with no prompt asks to have the model unloaded, and not loaded."""
        return self.keep_alive in (0, "0", "0s", "0m")

    def _raw(self, size_bytes: int, chat: Chat | None = None, text: str = "") -> RawRequest:
        logprobs = self.top_logprobs if self.logprobs or self.top_logprobs else None
        options = self.options.as_sampling() | {"logprobs": logprobs, "json_schema": self.format}
        priority = self.asked_priority() or self.options.asked_priority()  # Ollama's clients pass on only `options`
        return RawRequest(
            options, self.model, chat, text, trim_max_tokens=True, size_bytes=size_bytes, priority=priority
        )

    def _chat(self, messages: list[Message], **fields: Any) -> Chat:
        thinking = None if self.think is None else bool(self.think)
        effort = self.think if isinstance(self.think, str) else ""
        return Chat(messages, thinking=thinking, reasoning_effort=effort, **fields)


class _Message(MessageFields):
    role: str
    content: str = ""
    images: Many[ImageFile] = []
    thinking: str = ""
    tool_calls: Many[Call] = []
    tool_call_id: str = ""
    tool_name: str = ""
    name: str = ""

    def as_message(self) -> Message:
        calls = [call.as_past_call() for call in self.tool_calls]
        name, images = self.tool_name or self.name, tuple(map(InlineImage, self.images))
        return Message(self.role.lower(), self.content, self.thinking, calls, self.tool_call_id, name, images)


class ChatBody(GenerationFields):
    messages: Many[_Message] = Field([], max_length=MAX_MESSAGES)
    tools: Tools = []

    def raw_request(self, size_bytes: int) -> RawRequest | None:
        """Returns None if the client only wants the model loaded."""
        if not self.messages:
            return None
        messages, tools = [message.as_message() for message in self.messages], [tool.as_tool() for tool in self.tools]
        last = messages[-1]
        unfinished = last.role == "assistant" and not last.tool_calls
        if unfinished and not last.content and len(messages) > 1:  # a front end's placeholder for the answer
            messages, unfinished = messages[:-1], False
        return self._raw(size_bytes, self._chat(messages, tools=tools, continue_final_message=unfinished))


class GenerateBody(GenerationFields):
    unsupported = frozenset({"suffix", "template", "context"})

    prompt: str = ""
    images: Many[ImageFile] = []
    system: str = ""
    raw: bool = False

    def raw_request(self, size_bytes: int, has_template: bool) -> RawRequest | None:
        """Returns None if the client only wants the model loaded."""
        if not (self.prompt or self.images):
            return None
        if has_template and not self.raw:
            opening = [Message("system", self.system)] if self.system else []
            asked = Message("user", self.prompt, images=tuple(map(InlineImage, self.images)))
            return self._raw(size_bytes, self._chat([*opening, asked]))
        if name := next((name for name in ("system", "think", "images") if getattr(self, name)), None):
            cause = "raw is set" if self.raw else "the model has none"
            raise FieldError(name, f"{name} needs a chat template, and {cause}")
        return self._raw(size_bytes, text=self.prompt)


class ModelBody(OpenFields):
    """The body of a route that only names the model."""

    model: str = ""
    name: str = ""
    stream: bool = True
