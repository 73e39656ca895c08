"""Anthropic's request bodies, and their conversion to `RawRequest`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from kvbaton_core.jobs import Priority
from router.api.http.anthropic.messages import Effort, TextBlocks, Turn, chat_messages
from router.api.http.cache_hints import CacheHints
from router.api.http.fields import EMPTY, UNSET, Fields, Many, OpenFields, only, without_empty_strings
from router.api.http.priorities import PRIORITY_NAMES, PriorityFields
from router.errors import FieldError
from router.processing.chat import MAX_MESSAGES, MAX_TOOLS, Chat, Tool
from router.processing.json_input import to_text
from router.processing.options import StopStrings, Whole
from router.processing.request import RawRequest

# Tools that Anthropic's servers run. Clients offer them by default, and a model may always answer without them.
_SERVER_TOOLS = ("web_search_", "web_fetch_", "code_execution_", "tool_search_tool_", "advisor_")


class _Tool(OpenFields):
    name: str
    description: str = ""
    input_schema: dict[str, Any]
    input_examples: Many[dict[str, Any]] = []
    strict: bool = False

    def as_tool(self) -> Tool:
        examples = "".join(f"\nExample input: {to_text(each, 'input_examples')}" for each in self.input_examples)
        return Tool(self.name, self.description + examples, self.input_schema, self.strict)


def _unless_server_tool(given: Any) -> Any:
    return None if isinstance(given, dict) and str(given.get("type")).startswith(_SERVER_TOOLS) else given


_OfferedTool = Annotated[_Tool | None, only("custom", "tools"), BeforeValidator(_unless_server_tool)]


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ThinkingConfig(Fields):
    ignored = frozenset({"block_binding"})

    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: Whole | None = Field(None, ge=0, lt=2**31)
    display: str = ""


class _Format(Fields):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class _OutputConfig(Effort):
    neutral = {"format": EMPTY}

    format: _Format | None = None


class CountBody(CacheHints, PriorityFields):
    """The body of a count. It takes all that a message does, since clients send the same body to both."""

    ignored = frozenset(
        {"metadata", "cache_control", "diagnostics", "speed", "inference_geo", "billing_policy"}
        | {"fallbacks", "fallback_credit_token", "server_timeout_minutes", "user_profile_id", "workspace_id"}
        | {"anthropic_version", "anthropic_beta", "betas"}
    )
    neutral = UNSET | {"output_format": EMPTY, "mcp_servers": ([],), "resumption": ({"type": "disabled"},)}
    priority_names = PRIORITY_NAMES | {"auto": Priority.HIGH}  # to Anthropic, priority capacity for those who have it

    model: str = ""
    messages: Many[Turn] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: TextBlocks = []
    tools: Many[_OfferedTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None
    """The older name of `output_config.format`."""
    context_management: dict[str, Any] | None = None
    """Edits that the server may make to shorten a prompt. It makes none, and the answer says so."""
    max_tokens: Whole = Field(1, ge=0)
    stop_sequences: Annotated[StopStrings, BeforeValidator(without_empty_strings)] = []
    temperature: Any = None
    top_k: Any = None
    top_p: Any = None
    stream: bool = False

    def raw_request(self, size_bytes: int) -> RawRequest:
        output = self.output_config.format or self.output_format
        options = self.given("temperature", "top_k", "top_p") | {
            "max_tokens": self.max_tokens or 1,  # 0 asks only for the prompt to be cached
            "stop": self.stop_sequences,
            "json_schema": output.definition if output else None,
        }
        return RawRequest(
            options,
            self.model,
            self._chat(),
            trim_max_tokens=True,
            size_bytes=size_bytes,
            keep_seconds=self._keep_seconds,
            priority=self.asked_priority(),
        )

    def _chat(self) -> Chat:
        messages, choice = chat_messages(self.system, self.messages), self.tool_choice
        if (choice.type == "tool") != bool(choice.name):
            raise FieldError("tool_choice", "tool_choice needs a name if, and only if, its type is tool")
        last = messages[-1] if messages else None
        is_prefill = last is not None and last.role == "assistant" and not last.tool_calls
        if is_prefill and not messages[-1].content:  # there is no text to carry on from
            messages, is_prefill = messages[:-1], False
        thinking = self.thinking.type in ("enabled", "adaptive") if self.thinking else None
        configs = [self.output_config, *(turn.output_config for turn in self.messages if turn.role == "system")]
        effort = next((config.effort for config in reversed(configs) if config.effort), "")
        return Chat(
            messages=messages,
            tools=[tool.as_tool() for tool in self.tools if tool],
            tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
            required_tool=choice.name,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            thinking=thinking,
            thinking_budget=self.thinking.budget_tokens if self.thinking and thinking else None,
            reasoning_effort="" if thinking is False else effort,
            continue_final_message=is_prefill,
        )


class MessagesBody(CountBody):
    max_tokens: Whole = Field(ge=0)
