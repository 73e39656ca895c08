"""Renders a chat with the model's template, and knows from that template how the model marks its answer."""

import inspect
import json
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from kvbaton_core.errors import KvbatonError, invalid
from router.processing.chat import Chat, Message, Tool
from router.processing.dialect import Dialect
from router.processing.json_input import Json, as_object
from router.processing.parsers import known
from router.processing.parsers.inference import (
    ASKED,
    QUESTION,
    SAMPLE_TOOLS,
    TEXT,
    NotUnderstoodError,
    Samples,
    infer_calls,
    infer_parts,
)
from router.processing.parsers.markup import AnswerFormat, CallFormat, Markup, Start, Wrap
from router.processing.parsers.response_template import load_response_template
from router.processing.thinking import ThinkingControls, Variables, start_after, with_empty_thinking

_TOOL_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>

To call one, write its name and its arguments{as_json}, like this:
{example}"""
_HERMES_EXAMPLE = """<tool_call>\n{"name": <the function's name>, "arguments": <a JSON object>}\n</tool_call>"""
_PROMPT_ENDING_CHARACTERS = 4096


class ChatTemplate:
    """The model's chat template. One that does not list tools is given them as text."""

    def __init__(self, tokenizer: Any, stops: Collection[str] = ()) -> None:
        """`stops` are the texts of the model's end-of-text tokens."""
        self._tokenizer = tokenizer
        given = tokenizer.chat_template or ""
        self.source: str = "\n".join(given.values()) if isinstance(given, dict) else given
        # These would steer `transformers` and not the template; `chat_template` would run a client's program.
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "self", "messages"}
        self._no_tools: list[Any] | None = None
        self._probe_tools: list[Tool] = []
        if self._probe([{"role": "user", "content": QUESTION}]) is None:
            self._no_tools = []  # it goes through the tools without asking whether there are any
        self._probe_tools = SAMPLE_TOOLS
        if self._probe([{"role": "user", "content": QUESTION}]) is None:
            self._probe_tools = []
        self._dialect = Dialect(self._probe, self.source)
        asked = self._dialect.fields.of_all([ASKED])
        self.controls = ThinkingControls(lambda variables: self._probe(asked, True, variables), self.source)

        self.format = AnswerFormat()
        self.thinking_problem = self.calls_problem = ""
        """Why the model's thinking, or its calls, cannot be told from its text."""
        self.response_template: Any = None
        """The checkpoint's own description of its answers, where the chat template's is not understood."""
        self._has_own_calls = True
        if self.source:
            self._work_out_format({*stops, tokenizer.eos_token} - {None, ""})
        self.thinks = bool(self.format.thinking or self.thinking_problem)
        # A few models think, though their templates have no word of it.
        self._unannounced_thinking = known.thinking_among(tokenizer.get_added_vocab())
        if self.thinking_problem or self.calls_problem:
            self.response_template = load_response_template(getattr(tokenizer, "response_template", None))

    @property
    def calls_tools(self) -> bool:
        return bool(self.format.calls or self.response_template)

    def problems(self) -> list[str]:
        """Returns what will be refused because the model's format is not understood."""
        if self.response_template:
            return []
        if self.thinking_problem:
            return [f"chats cannot be served: the chat template is not understood, as {self.thinking_problem}"]
        if self.calls_problem:
            return [f"tools cannot be used: the chat template is not understood, as {self.calls_problem}"]
        return []

    def render(self, chat: Chat) -> tuple[str, Markup]:
        """Returns a validated chat's prompt text, and what to parse in its answer."""
        if not self.source:
            raise invalid("this model has no chat template; send a plain prompt instead")
        if (chat.tools or self.thinking_problem) and self.problems():
            raise invalid(f"{self.problems()[0]}; --chat-template can give the model another")
        variables, wants_thinking = self._variables(chat)
        try:
            text = self._render(chat, variables, tools_as_text=not self._dialect.lists_tools)
        except KvbatonError:
            if not (chat.tools and self._dialect.lists_tools and self.format.calls):
                raise
            text = self._render(chat, variables, tools_as_text=True)  # many templates fail on a schema with a union
        form = replace(self.format, calls=self.format.calls if chat.tools else None)
        text, start = self._settle_start(text, form, chat, wants_thinking)
        form = replace(form, thinking=form.thinking or self._unannounced_thinking)
        markup = Markup(form, start, {tool.name: as_object(tool.parameters, tool.name) for tool in chat.callable_tools})
        if self.response_template and (chat.tools or self.thinking_problem):
            ending = text[-_PROMPT_ENDING_CHARACTERS:]
            markup = replace(markup, response_template=self.response_template, prompt_ending=ending)
        return text, markup

    def _render(self, chat: Chat, variables: Variables, tools_as_text: bool) -> str:
        messages, calls = chat.messages, self.format.calls or known.HERMES
        if chat.tools and tools_as_text:
            messages = _with_tools_as_text(messages, chat.tools, calls, self._dialect.has_system_role)
        writes_calls = self._dialect.writes_calls
        shaped = self._dialect.shape(messages, None if writes_calls else calls, not self._has_own_calls)
        tools = [] if tools_as_text else chat.tools
        return self._apply(shaped, tools, not chat.continue_final_message, chat.continue_final_message, variables)

    def _variables(self, chat: Chat) -> tuple[Variables, bool | None]:
        """Returns the template's variables, and whether thinking is wanted."""
        given = dict(as_object(chat.template_kwargs or {}, "chat_template_kwargs"))
        if reserved := self._reserved & given.keys():
            raise invalid(f"chat_template_kwargs cannot set {min(reserved)}")
        wanted = False if chat.thinking_budget == 0 else chat.thinking
        if wanted is not None:
            given.pop("enable_thinking", None)
        elif isinstance(given.get("enable_thinking"), bool):
            wanted = given["enable_thinking"]
        elif chat.reasoning_effort:
            wanted = chat.reasoning_effort != "none"
        now = chat.now
        clock: Variables = {"strftime_now": lambda format: now.strftime(format)} if now else {}  # it may be by keyword
        return clock | self.controls.variables(wanted, chat.reasoning_effort) | given, wanted

    def _settle_start(self, text: str, form: AnswerFormat, chat: Chat, thinks: bool | None) -> tuple[str, Start]:
        """Returns the prompt, with what turns thinking off if that is wanted, and where it leaves the model."""
        if chat.continue_final_message:
            written = chat.messages[-1].content
            opened, closed = (marker.strip() in written for marker in form.thinking or Wrap())
            return text, Start.THINKING if opened and not closed else Start.IN_TEXT
        start = start_after(text, form)
        if thinks is not False:
            return text, start
        if start is Start.THINKING or (start is Start.MAY_THINK and not self.controls.off):
            text, start = with_empty_thinking(text, form, is_open=start is Start.THINKING), Start.AFTER_THINKING
        # The answer's first token is then a word, as decisions need.
        if start is not Start.IN_TEXT and form.text_opens and all(form.text_opens) and not form.calls:
            return text + form.text_opens[0], Start.IN_TEXT
        return text, start

    def _work_out_format(self, stops: Collection[str]) -> None:
        dialect, controls = self._dialect, self.controls

        def after_question(messages: list[Message], prompts: bool = False, variables: Variables = controls.on) -> str:
            text = self._probe(dialect.fields.of_all([ASKED, *messages]), prompts, variables) or ""
            return text.partition(QUESTION)[2]

        openings = [after_question([], True, variables) for variables in (controls.on, controls.off)]
        openings.append(after_question([Message("assistant", TEXT), ASKED]))
        samples = Samples(lambda message: after_question([message]), openings, stops)
        try:
            self.format = infer_parts(samples, known.thinking_named_in(self.source))
        except NotUnderstoodError as error:
            self.thinking_problem = str(error)
            return
        if dialect.writes_calls:
            try:
                self.format = infer_calls(samples, self.format, dialect.writes_parallel_calls)
            except NotUnderstoodError as error:
                self.calls_problem = str(error)
        elif dialect.lists_tools:
            self.format = replace(self.format, calls=known.calls_named_in(self.source))
            self.calls_problem = "" if self.format.calls else "it lists tools, but shows no call"
            self._has_own_calls = self.format.calls not in (None, known.HERMES)
        else:
            self.format, self._has_own_calls = replace(self.format, calls=known.HERMES), False
        self.format = known.with_variants(self.format, self.source)

    def _apply(
        self, messages: list[Json], tools: list[Tool], prompts: bool, continues: bool, variables: Variables
    ) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tools=[_tool(tool) for tool in tools] or self._no_tools,
                add_generation_prompt=prompts,
                continue_final_message=continues,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise invalid(f"the model's chat template refused the messages: {str(error)[:500]}") from None
        return text

    def _probe(self, messages: list[Json], prompts: bool = False, variables: Variables | None = None) -> str | None:
        try:
            return self._apply(messages, self._probe_tools, prompts, False, variables or {})
        except KvbatonError:
            return None


def _tool(tool: Tool) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _with_tools_as_text(
    messages: list[Message], tools: list[Tool], form: CallFormat, has_system: bool
) -> list[Message]:
    example = form.write([("function_name", form.write_arguments({"argument_name": "value"}))])
    instructions = _TOOL_INSTRUCTIONS.format(
        tools="\n".join(json.dumps(_tool(tool), ensure_ascii=False) for tool in tools),
        as_json="" if form.parameters else " as JSON",
        example=_HERMES_EXAMPLE if form == known.HERMES else example,
    )
    first, *rest = messages
    if first.role in ("system", "developer") or not has_system:
        return [replace(first, content=f"{first.content}\n\n{instructions}"), *rest]
    return [Message("system", instructions), *messages]
