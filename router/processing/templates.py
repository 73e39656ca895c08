"""Renders a chat with the model's template. What a template supports is found by rendering probe chats."""

import inspect
import json
import re
from typing import Any

from kvbaton_core.errors import KvbatonError, invalid
from router.processing.chat import Chat, Message, PastCall, Tool
from router.processing.json_input import as_object
from router.processing.parsers.markup import HERMES, LLAMA, THINK_CLOSE, THINK_OPEN, CallFormat, Thought

_TOOL_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>

To call one, write its name and its arguments as JSON, like this:
<tool_call>
{{"name": <the function's name>, "arguments": <a JSON object>}}
</tool_call>"""

_PROBE_TOOL = Tool(
    "trial_tool", "A trial.", {"type": "object", "properties": {"x": {"type": "string", "description": "X"}}}
)
_PROBE_CHAT = [
    Message("user", "Hello"),
    Message("assistant", tool_calls=[PastCall("trial_call", {"x": "y"}, "trial0001")]),
    Message("tool", "Done", tool_call_id="trial0001", name="trial_call"),
]


class ChatTemplate:
    """The model's chat template. One that knows nothing of tools is given them as text, in the Hermes format."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        given = tokenizer.chat_template or ""
        self.source: str = "\n".join(given.values()) if isinstance(given, dict) else given
        self.thinks = THINK_OPEN in self.source or THINK_CLOSE in self.source
        # These would steer `transformers` and not the template; `chat_template` would run a client's program.
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "self", "messages"}
        listing, history = self._probe(_PROBE_CHAT[:1]), self._probe(_PROBE_CHAT)
        self._lists_tools, self._writes_calls = "trial_tool" in listing, "trial_call" in history
        self._has_system_role = "trial_system" in self._probe([Message("system", "trial_system"), _PROBE_CHAT[0]])
        knows_tools = self._lists_tools or self._writes_calls
        self.call_format = _format_in(history if self._writes_calls else listing) if knows_tools else HERMES

    def render(self, chat: Chat) -> tuple[str, Thought]:
        """Returns a validated chat's prompt text, and whether that leaves the model thinking."""
        if not self.source:
            raise invalid("this model has no chat template; send a plain prompt instead")
        if chat.tools and self.call_format is None:
            raise invalid("tools cannot be used: this model writes calls in neither the Hermes nor the Llama 3 format")
        messages = [self._message(message, index) for index, message in enumerate(chat.messages)]
        tools = [_tool(tool) for tool in chat.tools]
        if not self._writes_calls:
            messages = _with_calls_as_text(messages)
        if tools and not self._lists_tools:
            messages, tools = _with_tools_as_text(messages, tools, self._has_system_role), []
        variables = self._variables(chat)
        text = self._apply(messages, tools, chat.continue_final_message, variables)
        if not self.thinks:
            return text, Thought.NONE
        if chat.continue_final_message:
            written = chat.messages[-1].content
            return text, Thought.OPEN if THINK_OPEN in written and THINK_CLOSE not in written else Thought.NONE
        return _settle_thought(text, wanted=variables.get("enable_thinking") is not False)

    def _variables(self, chat: Chat) -> dict[str, Any]:
        variables = dict(as_object(chat.template_kwargs or {}, "chat_template_kwargs"))
        if reserved := self._reserved & variables.keys():
            raise invalid(f"chat_template_kwargs cannot set {min(reserved)}")
        if chat.thinking and not self.thinks:
            raise invalid("this model does not support thinking")
        if chat.reasoning_effort and "reasoning_effort" not in self.source:
            raise invalid("this model has no levels of reasoning_effort; thinking can only be on or off")
        if chat.reasoning_effort:
            variables["reasoning_effort"] = chat.reasoning_effort
        if chat.thinking is not None:
            variables["enable_thinking"] = chat.thinking
        return variables

    def _message(self, message: Message, index: int) -> dict[str, Any]:
        """Returns the message as a dictionary without empty keys, since templates test whether a key is there."""
        role = "system" if message.role == "developer" and "developer" not in self.source else message.role
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {
                    "name": call.name,
                    "arguments": as_object(call.arguments or {}, f"the arguments of a tool call in message {index}"),
                },
            }
            for call in message.tool_calls
        ]
        optional = {
            "reasoning_content": message.reasoning,
            "tool_calls": calls,
            "tool_call_id": message.tool_call_id,
            "name": message.name,
        }
        return {"role": role, "content": message.content} | {key: value for key, value in optional.items() if value}

    def _apply(self, messages: list[Any], tools: list[Any], continue_final: bool, variables: dict[str, Any]) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                add_generation_prompt=not continue_final,
                continue_final_message=continue_final,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise invalid(f"the model's chat template refused the messages: {str(error)[:500]}") from None
        return text

    def _probe(self, messages: list[Message]) -> str:
        try:
            return self._apply([self._message(message, 0) for message in messages], [_tool(_PROBE_TOOL)], False, {})
        except KvbatonError:
            return ""


def _format_in(text: str) -> CallFormat | None:
    if re.search(HERMES.open + r'\s*\{\s*"', text):  # some models put XML between the same markers
        return HERMES
    return LLAMA if '{"name": "trial_call", "parameters":' in text else None


def _settle_thought(text: str, wanted: bool) -> tuple[str, Thought]:
    ending = text.rstrip()
    if ending.endswith(THINK_CLOSE):
        return text, Thought.NONE
    if wanted:
        return text, Thought.OPEN if ending.endswith(THINK_OPEN) else Thought.MAY_OPEN
    # The template has no switch, so the model is shown an empty thought.
    opened = ending if ending.endswith(THINK_OPEN) else text + THINK_OPEN
    return f"{opened}\n\n{THINK_CLOSE}\n\n", Thought.NONE


def _tool(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _with_tools_as_text(
    messages: list[dict[str, Any]], tools: list[dict[str, Any]], has_system_role: bool
) -> list[dict[str, Any]]:
    instructions = _TOOL_INSTRUCTIONS.format(tools="\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools))
    first, *rest = messages
    if first["role"] == "system" or not has_system_role:
        return [first | {"content": f"{first['content']}\n\n{instructions}"}, *rest]
    return [{"role": "system", "content": instructions}, *messages]


def _with_calls_as_text(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    written: list[tuple[dict[str, Any], list[str]]] = []
    after_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if not is_result:
            calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.pop("tool_calls", ()))
            written.append((message, [message["content"], *(f"{HERMES.open}\n{c}\n{HERMES.close}" for c in calls)]))
        else:
            if not after_result:  # results share one turn, since many templates insist that roles alternate
                written.append(({"role": "user"}, []))
            written[-1][1].append(f"<tool_response>\n{message['content']}\n</tool_response>")
        after_result = is_result
    return [message | {"content": "\n".join(filter(None, parts))} for message, parts in written]
