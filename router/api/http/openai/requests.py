"""OpenAI's request bodies, and their conversion to `RawRequest`."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, PlainValidator, model_validator
from pydantic_core import PydanticCustomError

from kvbaton_core.inline_images import join_parts
from router.api.http.cache_hints import CacheHints
from router.api.http.fields import (
    EMPTY,
    UNSET,
    Call,
    Fields,
    ImageFile,
    Many,
    MessageFields,
    OpenFields,
    SamplingFields,
    TokenLimit,
    Tools,
    TopLogprobs,
    only,
)
from router.api.http.priorities import PriorityFields
from router.errors import FieldError
from router.processing.chat import MAX_MESSAGES, Chat, Message, Tool, ToolChoice
from router.processing.json_input import JsonObject
from router.processing.options import NO_LIMIT, Whole
from router.processing.request import RawRequest

T = TypeVar("T")

# Bookkeeping and hints of OpenAI, OpenRouter, vLLM, llama.cpp, Ollama and front ends, which cannot change an answer.
_IGNORED = frozenset(
    {"user", "metadata", "store", "safety_identifier", "prediction", "keep_alive"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_prompt", "cache_control"}
    | {"id", "request_id", "session_id", "chat_id", "conversation_id", "user_id", "litellm_session_id", "tags"}
    | {"usage", "provider", "route", "transforms", "stream_usage", "timeout", "max_retries"}
    | {"timings_per_token", "return_progress", "id_slot", "n_keep", "num_ctx", "guided_decoding_backend"}
    # These only tune a sampler or a beam search, which is refused unless it is off.
    | {"mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold", "dry_base", "dry_allowed_length"}
    | {"dry_penalty_last_n", "dry_sequence_breakers", "length_penalty", "early_stopping"}
)
_OFF_AT: list[tuple[tuple[Any, ...], tuple[str, ...]]] = [
    ((0,), ("mirostat", "mirostat_mode", "top_a", "dynatemp_range", "xtc_probability", "dry_multiplier", "n_probs")),
    ((1,), ("best_of", "typical_p", "tfs", "tfs_z")),
    ((0, -1), ("top_n_sigma", "min_keep", "no_repeat_ngram_size", "n_predict")),
    ((False,), ("include_stop_str_in_output", "use_beam_search", "return_token_ids", "return_tokens_as_token_ids")),
    ((True,), ("skip_special_tokens", "spaces_between_special_tokens")),
]
_MAY_BE_EMPTY = (
    *("suffix", "functions", "grammar", "guided_regex", "guided_choice", "guided_grammar", "bad_words", "plugins"),
    *("stream_options", "extra_body", "options"),
)


class _StreamOptions(OpenFields):
    include_usage: bool = False


class _NamedSchema(Fields):
    ignored = frozenset({"name", "description", "strict"})

    definition: dict[str, Any] = Field({"type": "object"}, alias="schema")


class _ResponseFormat(_NamedSchema):
    """OpenAI has the schema inside `json_schema`. llama.cpp's clients put it beside `type`."""

    neutral = {"type": ("",)}

    type: Literal["text", "json_object", "json_schema"] | None = None
    json_schema: _NamedSchema | None = None

    def to_enforce(self) -> dict[str, Any] | None:
        schemas = [each.definition for each in (self.json_schema, self) if each and each.given("definition")]
        if schemas[1:] and schemas[0] != schemas[1]:
            raise FieldError("response_format", "response_format has one schema in json_schema and another beside it")
        has_schema = bool(schemas)
        if self.type == "json_schema" and not (has_schema or self.json_schema):
            raise FieldError("response_format", "response_format needs json_schema if that is its type")
        if self.type == "text" and has_schema:
            raise FieldError("response_format", "response_format cannot have a schema if its type is text")
        if has_schema:
            return schemas[0]
        return self.definition if self.type in ("json_object", "json_schema") else None


class OpenAiSamplingFields(SamplingFields):
    """The sampling fields of all of OpenAI's routes."""

    neutral = {
        **UNSET,
        **{name: values for values, names in _OFF_AT for name in names},
        "repeat_last_n": (-1, 64),  # the whole context, and llama.cpp's default
    }
    other_names: ClassVar[dict[str, str]] = {"repeat_penalty": "repetition_penalty"}  # llama.cpp's

    repetition_penalty: Any = None
    logit_bias: Any = None
    stop_token_ids: Any = None
    min_tokens: Any = None
    ignore_eos: Any = None

    @model_validator(mode="before")
    @classmethod
    def _read_other_names(cls, given: Any) -> Any:
        names = cls.other_names
        if not isinstance(given, dict) or given.keys().isdisjoint(names):
            return given
        renamed = {own: given[other] for other, own in names.items() if given.get(other) and not given.get(own)}
        return given | dict.fromkeys(names) | renamed

    def sampling(self) -> dict[str, Any]:
        return self.given(*OpenAiSamplingFields.model_fields)


class GenerationFields(OpenAiSamplingFields, CacheHints, PriorityFields):
    ignored = _IGNORED
    other_names = OpenAiSamplingFields.other_names | {"json_schema": "guided_json"}
    neutral = {
        **OpenAiSamplingFields.neutral,
        **dict.fromkeys(_MAY_BE_EMPTY, EMPTY),
        "logprobs": (False,),
        "modalities": (["text"], []),
        "verbosity": ("medium", ""),
        "function_call": ("none", "auto", ""),
        "reasoning_format": ("auto", "deepseek"),
    }

    model: str = ""
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    response_format: _ResponseFormat | None = None
    guided_json: JsonObject | None = None
    max_completion_tokens: TokenLimit | None = None
    max_tokens: Annotated[Any, BeforeValidator(lambda given: NO_LIMIT if given == -1 else given)] = None
    n: Any = None

    def options(self, logprobs: int | None) -> dict[str, Any]:
        schema = self.response_format.to_enforce() if self.response_format else None
        if schema is not None and self.guided_json:
            raise FieldError("response_format", "give a schema in response_format or beside it, not both")
        options = self.sampling() | self.given("max_tokens", "n")
        options |= {"logprobs": logprobs, "json_schema": self.guided_json or schema}
        if self.max_completion_tokens and (self.max_completion_tokens != NO_LIMIT or self.max_tokens is None):
            options["max_tokens"] = self.max_completion_tokens
        return options


class _Text(OpenFields):
    text: str


class _Thought(_Text):
    pass


class _Image(BaseModel):
    image_url: ImageFile


def _read_part(given: Any) -> _Text | _Image:
    """Returns a content part. Clients send an answer back with its refusal or thinking as parts."""
    match given:
        case str():
            return _Text(text=given)
        case {"type": "refusal", "refusal": text}:
            return _Text(text=text)
        case {"type": "thinking" | "reasoning" as kind}:
            return _Thought(text=given.get(kind) or given.get("text") or "")
        case {"type": "image_url" | "input_image"}:
            url = given.get("image_url")
            return _Image.model_validate({"image_url": url.get("url") if isinstance(url, dict) else url})
        case {"type": kind} if kind not in ("text", "input_text", "output_text", "", None):
            message = "only content parts of type text and image_url are supported, not {kind}"
            raise PydanticCustomError("kind", message, {"kind": str(kind)[:50]})
    return _Text.model_validate(given)


class _Message(MessageFields):
    role: str
    content: Annotated[
        Many[Annotated[_Text | _Image, PlainValidator(_read_part)]],
        BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
    ] = []
    refusal: Any = None
    name: str = ""
    reasoning: Any = None
    reasoning_content: str = ""
    thinking: Any = None
    tool_calls: Many[Annotated[Call, only("function", "tool calls")]] = []
    tool_call_id: str = ""
    prefix: Any = None
    partial: Any = None
    """Kimi's name for what Mistral and DeepSeek call `prefix`: that the answer carries this message on."""

    def as_message(self) -> Message:
        hidden = _Thought if self.role == "assistant" else ()  # templates show no other role's thinking
        shown = (part for part in self.content if not isinstance(part, hidden))
        content, images = join_parts(part.image_url if isinstance(part, _Image) else part.text for part in shown)
        thought = "\n".join(part.text for part in self.content if isinstance(part, hidden))
        calls = [call.as_past_call() for call in self.tool_calls]
        reasoning = _first_text(self.reasoning_content, self.reasoning, self.thinking, thought)
        content = _first_text(content, self.refusal)
        return Message(self.role, content, reasoning, calls, self.tool_call_id, self.name, images)


def _first_text(*given: Any) -> str:
    return next((each for each in given if isinstance(each, str) and each), "")


_Budget = Annotated[Whole, Field(ge=-1)]  # -1 is no limit


class _Reasoning(Fields):
    """OpenRouter's `reasoning`, or the `thinking` of DeepSeek, GLM and Kimi."""

    ignored = frozenset({"summary"})

    exclude: bool = False
    type: Literal["enabled", "disabled", "adaptive"] | None = None
    enabled: bool | None = None
    effort: str = ""
    max_tokens: _Budget | None = None
    budget_tokens: _Budget | None = None

    @property
    def switch(self) -> bool | None:
        return self.type == "enabled" if self.type in ("enabled", "disabled") else self.enabled


_Switch = Annotated[_Reasoning, BeforeValidator(lambda given: {"enabled": given} if isinstance(given, bool) else given)]


class ChatFields(Fields):
    """The fields that decide a chat's prompt."""

    neutral = UNSET | dict.fromkeys(("chat_template", "documents"), EMPTY)

    messages: Many[_Message] = Field([], max_length=MAX_MESSAGES)
    tools: Tools = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str = ""
    reasoning: _Switch = _Reasoning()
    thinking: _Switch = _Reasoning()
    enable_thinking: bool | None = None
    think: bool | None = None
    thinking_token_budget: _Budget | None = None
    thinking_budget: _Budget | None = None
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    def as_chat(self) -> Chat:
        is_prefix = any(last.prefix is True or last.partial is True for last in self.messages[-1:])
        carry_on = self.continue_final_message or is_prefix
        if self.add_generation_prompt is carry_on:
            message = "add_generation_prompt must be false with continue_final_message, and true without it"
            raise FieldError("add_generation_prompt", message)
        tools, tool_choice, required_tool = _read_tool_choice(self.tool_choice, [tool.as_tool() for tool in self.tools])
        effort = self.reasoning_effort or self.reasoning.effort or self.thinking.effort
        thinking = _first_set(self.enable_thinking, self.think, self.thinking.switch, self.reasoning.switch)
        nested = (
            budget for each in (self.thinking, self.reasoning) for budget in (each.budget_tokens, each.max_tokens)
        )
        budgets = (self.thinking_token_budget, self.thinking_budget, *nested)
        one_call = isinstance(self.tool_choice, dict) and self.tool_choice.get("disable_parallel_tool_use")
        return Chat(
            messages=[message.as_message() for message in self.messages],
            tools=tools,
            tool_choice=tool_choice,
            required_tool=required_tool,
            parallel_tool_calls=self.parallel_tool_calls and not one_call,
            thinking=thinking,
            reasoning_effort=effort,
            thinking_budget=_first_set(*(each for each in budgets if each != -1)),
            template_kwargs=self.chat_template_kwargs,
            continue_final_message=carry_on,
        )


def _first_set(*given: T | None) -> T | None:
    return next((each for each in given if each is not None), None)


class ChatBody(GenerationFields, ChatFields):
    neutral = GenerationFields.neutral | ChatFields.neutral | {"echo": (False,), "max_tokens": (0,), "logprobs": (0,)}

    logprobs: bool | TopLogprobs = False
    """Some clients give the number of alternatives here, as for a text completion."""
    top_logprobs: TopLogprobs = 0
    include_reasoning: bool = True

    @property
    def shows_reasoning(self) -> bool:
        return self.include_reasoning and not (self.reasoning.exclude or self.thinking.exclude)

    def raw_requests(self, size_bytes: int) -> list[RawRequest]:
        if self.top_logprobs and not self.logprobs:
            raise FieldError("top_logprobs", "top_logprobs needs logprobs to be true")
        alternatives = self.top_logprobs or (0 if self.logprobs is True else self.logprobs)
        options = self.options(alternatives if self.logprobs else None)
        raw = RawRequest(
            options,
            self.model,
            self.as_chat(),
            size_bytes=size_bytes,
            keep_seconds=self._keep_seconds,
            priority=self.asked_priority(),
        )
        return [raw]


def _read_tool_choice(given: Any, tools: list[Tool]) -> tuple[list[Tool], ToolChoice, str]:
    """Returns the tools that the model is shown, whether it must call one, and which."""
    match given:
        case ("auto" | "none" | "required" as mode) | {"type": "auto" | "none" | "required" as mode}:
            return tools, mode, ""
        case "any" | {"type": "any"}:
            return tools, "required", ""
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(listed)}}:
            allowed = {_named_tool(each) for each in listed}
            if unknown := allowed - {tool.name for tool in tools}:
                raise FieldError("tool_choice", f"tool_choice allows {min(unknown)!r}, which is not among the tools")
            return [tool for tool in tools if tool.name in allowed], mode, ""
    return tools, "required", _named_tool(given)


def _named_tool(given: Any) -> str:
    match given:
        case {"function": {"name": str(name)}} | {"type": "function", "name": str(name)} if name:
            return name
    named = '{"type": "function", "function": {"name": ...}}'
    raise FieldError("tool_choice", f"tool_choice must be auto, none, required, allowed_tools or {named}")
