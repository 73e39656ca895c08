"""OpenAI's request bodies, and their conversion to `RawRequest`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from router.api.http.fields import Call, Fields, Many, OpenFields, SamplingFields, Tools, TopLogprobs, only
from router.errors import FieldError
from router.processing.chat import MAX_MESSAGES, Chat, Message, ToolChoice
from router.processing.request import RawRequest, Whole

_PASSED_ON = (
    *SamplingFields.model_fields,
    *("max_tokens", "repetition_penalty", "logit_bias", "stop_token_ids", "min_tokens", "ignore_eos", "n"),
)


class _StreamOptions(Fields):
    ignored = frozenset({"include_obfuscation", "continuous_usage_stats"})

    include_usage: bool = False


class _NamedSchema(Fields):
    ignored = frozenset({"name", "description", "strict"})

    definition: dict[str, Any] = Field({"type": "object"}, alias="schema")


class _ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None

    def to_enforce(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise FieldError("response_format", "response_format needs json_schema if, and only if, that is its type")
        if self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class GenerationFields(SamplingFields):
    ignored = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "keep_alive", "cache_prompt"}
        | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "timings_per_token"}
    )
    neutral = {
        "best_of": (1,),
        "suffix": ("",),
        "stop": ("",),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "functions": ([],),
        "function_call": ("none",),
        "skip_special_tokens": (True,),
        "include_stop_str_in_output": (False,),
        "use_beam_search": (False,),
    }

    model: str = ""
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    response_format: _ResponseFormat | None = None
    max_completion_tokens: Whole | None = Field(None, ge=1)
    max_tokens: Any = None
    repetition_penalty: Any = None
    logit_bias: Any = None
    stop: Annotated[Any, BeforeValidator(lambda given: [given] if isinstance(given, str) else given)] = None
    stop_token_ids: Any = None
    min_tokens: Any = None
    ignore_eos: Any = None
    n: Any = None

    def options(self, logprobs: int | None) -> dict[str, Any]:
        schema = self.response_format.to_enforce() if self.response_format else None
        length = {"max_tokens": self.max_completion_tokens} if self.max_completion_tokens else {}
        return self.given(*_PASSED_ON) | length | {"logprobs": logprobs, "json_schema": schema}


class _TextPart(OpenFields):
    text: str


class _Message(OpenFields):
    unsupported = frozenset({"audio", "images", "function_call"})

    role: str
    content: Annotated[
        Many[Annotated[_TextPart, only("text", "content parts")]],
        BeforeValidator(lambda given: [{"text": given}] if isinstance(given, str) else given),
    ] = []
    name: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: Many[Annotated[Call, only("function", "tool calls")]] = []
    tool_call_id: str = ""

    def as_message(self) -> Message:
        content = "\n".join(part.text for part in self.content)
        calls = [call.as_past_call() for call in self.tool_calls]
        reasoning = self.reasoning_content or self.reasoning
        return Message(self.role, content, reasoning, calls, self.tool_call_id, self.name)


class ChatFields(Fields):
    """The fields that decide a chat's prompt."""

    messages: Many[_Message] = Field([], max_length=MAX_MESSAGES)
    tools: Tools = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str = ""
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    def as_chat(self) -> Chat:
        if self.add_generation_prompt is self.continue_final_message:
            message = "add_generation_prompt must be false with continue_final_message, and true without it"
            raise FieldError("add_generation_prompt", message)
        tool_choice, required_tool = _read_tool_choice(self.tool_choice)
        no_thinking = self.reasoning_effort == "none"
        return Chat(
            messages=[message.as_message() for message in self.messages],
            tools=[tool.as_tool() for tool in self.tools],
            tool_choice=tool_choice,
            required_tool=required_tool,
            parallel_tool_calls=self.parallel_tool_calls,
            thinking=False if no_thinking else None,
            reasoning_effort="" if no_thinking else self.reasoning_effort,
            template_kwargs=self.chat_template_kwargs,
            continue_final_message=self.continue_final_message,
        )


class ChatBody(GenerationFields, ChatFields):
    neutral = GenerationFields.neutral | {"echo": (False,)}

    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    def raw_requests(self, size_bytes: int) -> list[RawRequest]:
        if self.top_logprobs and not self.logprobs:
            raise FieldError("top_logprobs", "top_logprobs needs logprobs to be true")
        options = self.options(self.top_logprobs if self.logprobs else None)
        return [RawRequest(options, self.model, self.as_chat(), size_bytes=size_bytes)]


def _read_tool_choice(given: Any) -> tuple[ToolChoice, str]:
    match given:
        case "auto" | "none" | "required":
            return given, ""
        case {"type": "function", "function": {"name": str(name)}} if name:
            return "required", name
    named = '{"type": "function", "function": {"name": ...}}'
    raise FieldError("tool_choice", f"tool_choice must be auto, none, required or {named}")
