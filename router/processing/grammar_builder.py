"""Builds one grammar from a request's schema and tools, in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from router.processing.chat import Chat, Tool
from router.processing.json_input import as_object
from router.processing.parsers.markup import LLAMA_CALL_TOKEN, THINK_CLOSE, THINK_OPEN, CallFormat, Markup, Thought
from router.processing.schemas import Schema, enforceable

# Given free rein over white space, a model can write it until it runs out of tokens.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_TERMINALS = ["TEXT: /(?s:.*)/", r"GAP: /[ \n]{1,4}/", r"PROSE: /\s*[^\s{](?s:.*)/"]


@dataclass(frozen=True, slots=True)
class Grammar:
    text: str
    portable: str
    """The grammar with its markers spelled out, so that it compiles without the model's tokenizer."""
    sources: list[str]
    """Where the schema on each of its first lines came from."""


def build_grammar(
    schema: Schema | None, chat: Chat | None, markup: Markup, marker_ids: Mapping[str, int]
) -> Grammar | None:
    """Returns the grammar that the answer must match, or None if the request leaves the model free."""
    tools = chat.callable_tools if chat else []
    bound_calls = chat and tools and (chat.must_call or not chat.parallel_tool_calls or any(t.strict for t in tools))
    if schema is None and not bound_calls:
        return None
    must_call = bool(chat and chat.must_call)
    schemas = {
        f"the parameters of tool {tool.name}": f"arguments_{index}: {_json_rule(_arguments(tool, must_call))}"
        for index, tool in enumerate(tools)
    }
    if schema is not None:
        schemas["the JSON schema"] = f"answer: {_json_rule(schema)}"
    text, portable = (
        "\n".join([*schemas.values(), *_Rules(ids).around(schema is not None, chat, markup), *_TERMINALS])
        for ids in (marker_ids, {})
    )
    return Grammar(text, portable, list(schemas))


class _Rules:
    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        self._marker_ids = marker_ids
        self._lines: list[str] = []

    def around(self, has_schema: bool, chat: Chat | None, markup: Markup) -> list[str]:
        """Returns every rule but the schemas'. A model that thinks does so freely first."""
        body = self._with_calls(has_schema, chat, markup.calls) if chat and markup.calls else "answer"
        thought = ""
        if markup.thought is Thought.OPEN:
            thought = f"{self._text_up_to('thought', THINK_CLOSE)} GAP?"
        elif markup.thought is Thought.MAY_OPEN:
            thought = f"({self._text_up_to('thought', THINK_CLOSE, after=THINK_OPEN)} GAP?)?"
        return [*self._lines, f"start: {thought} ({body})"]

    def _with_calls(self, has_schema: bool, chat: Chat, form: CallFormat) -> str:
        heads = (f'{{"name": "{tool.name}", "{form.arguments_key}": ' for tool in chat.callable_tools)
        self._lines.append("call: " + " | ".join(f'{json.dumps(h)} arguments_{i} "}}"' for i, h in enumerate(heads)))
        if not form.open:  # such templates take one call to a message
            calls = f"{self._marker(LLAMA_CALL_TOKEN)}? call" if LLAMA_CALL_TOKEN in self._marker_ids else "call"
            unbound = f"{calls} | PROSE"
        else:
            rest = f'"\\n" call "\\n" {self._marker(form.close)}'
            if chat.parallel_tool_calls and not chat.required_tool:
                rest += f' ("\\n" {self._marker(form.open)} {rest})*'
            calls = f"{self._marker(form.open)} {rest}"
            unbound = f"{self._text_up_to('preamble', form.open)} {rest} | TEXT"
        return calls if chat.must_call else f"{calls} | answer" if has_schema else unbound

    def _marker(self, marker: str) -> str:
        """Returns a marker's terminal: by token id if it is an added token, which to llguidance is not text."""
        return f"<[{self._marker_ids[marker]}]>" if marker in self._marker_ids else json.dumps(marker)

    def _text_up_to(self, rule: str, marker: str, after: str = "") -> str:
        opening = self._marker(after) if after else ""
        if marker in self._marker_ids:
            return f"{opening} TEXT {self._marker(marker)}"
        self._lines.append(f"{rule}[lazy]: TEXT {json.dumps(marker)}")
        return f"{opening} {rule}"


def _arguments(tool: Tool, must_call: bool) -> Schema:
    """Returns the schema for a tool's arguments: any object, unless the tool is strict or a call is required."""
    return (as_object(tool.parameters, tool.name) if must_call or tool.strict else {}) | {"type": "object"}


def _json_rule(given: Schema) -> str:
    schema = enforceable(given)
    own = schema.get("x-guidance", {})
    return f"%json {json.dumps(schema | {'x-guidance': _SPACING | own if isinstance(own, dict) else own})}"
