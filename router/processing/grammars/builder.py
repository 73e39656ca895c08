"""Builds one grammar from a request's schema and tools, in the model's own format."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from kvbaton_core.errors import invalid
from router.processing.chat import Chat, Tool
from router.processing.grammars.lark import ANY, Rules, as_regex, one_of
from router.processing.grammars.parameters import ParameterGrammar
from router.processing.grammars.schemas import Schema, enforceable
from router.processing.json_input import as_object
from router.processing.parsers.markup import NAME, REST, CallFormat, Markup, Start, can_follow_text

_GAP = r"/[ \n]{1,8}/?"


@dataclass(frozen=True, slots=True)
class Grammar:
    text: str
    portable: str
    """The grammar with its markers spelled out, so that it compiles without the model's tokenizer."""
    sources: list[str]
    """Where each of that one's lines came from."""


def build_grammar(
    schema: Schema | None, chat: Chat | None, markup: Markup, marker_ids: Mapping[str, int]
) -> Grammar | None:
    """Returns the grammar that the answer must match, or None if the request leaves the model free."""
    tools = chat.callable_tools if chat else []
    must_call = bool(chat and chat.must_call)
    one_call = bool(chat and (chat.required_tool or not chat.parallel_tool_calls))
    if schema is None and not (tools and (must_call or one_call or any(tool.strict for tool in tools))):
        return None
    if markup.response_template:
        raise invalid("a schema or a tool call cannot be enforced: only the response_template has this model's format")
    answer = None if schema is None else enforceable(schema)
    arguments = {tool.name: _arguments(tool, must_call) for tool in tools}
    own, portable = Rules(marker_ids), Rules({})
    for rules in (own, portable):
        _Builder(rules, markup, arguments, one_call).define_start(answer, must_call)
    return Grammar("\n".join(own.lines), "\n".join(portable.lines), portable.sources)


def _arguments(tool: Tool, must_call: bool) -> Schema:
    """Returns the schema for a tool's arguments: any object, unless the tool is strict or a call is required."""
    return enforceable((as_object(tool.parameters, tool.name) if must_call or tool.strict else {}) | {"type": "object"})


class _Builder:
    def __init__(self, rules: Rules, markup: Markup, arguments: Mapping[str, Schema], one_call: bool) -> None:
        self._rules = rules
        self._format = markup.format
        self._start = markup.start
        self._calls: dict[str, str] = {}
        """The rule for all of the calls from the first one's name on, by the marker before that name."""
        self._may_follow_text: list[str] = []
        """The markers that the parser looks for in text."""
        if (form := markup.format.calls) and arguments:
            form = replace(form, heads=tuple(head for head in form.heads if REST not in head))
            self._calls = self._define_calls(form, arguments, one_call)
            starts = (form.section.open + head for head in form.heads)
            self._may_follow_text = [start.partition(NAME)[0] for start in starts if can_follow_text(start)]

    def define_start(self, schema: Schema | None, must_call: bool) -> None:
        """Defines the whole answer. A model that thinks does so freely first."""
        rules, form = self._rules, self._format
        options = self._calls_at_once()
        if not must_call:
            options += self._free_text() if schema is None else [self._json_text(schema)]
        rules.source = "the model's format"
        start = body = rules.rule(one_of(options))
        if form.thinking and self._start in (Start.THINKING, Start.MAY_THINK):
            start = one_of([f"{rules.text_until(form.thinking.close.strip())} {_GAP} {body}", *self._text_then_calls()])
            if self._start is Start.MAY_THINK:
                start = f"{_GAP} {rules.literal(form.thinking.open.strip())} {start} | {body}"
        rules.define("start", start)

    def _json_text(self, schema: Schema) -> str:
        self._rules.source = "the JSON schema"
        return f"{self._text_open()} {self._rules.json(schema)} {self._text_close()}"

    def _free_text(self) -> list[str]:
        rules, form = self._rules, self._format
        text, opening = f"/{ANY}/", self._text_open()
        bare_starts = {lead.lstrip()[:1] for lead in self._calls if lead not in self._may_follow_text}
        if bare_starts and not opening:  # text that started like a call would be read as one
            text = rf"/\s*[^\s{as_regex(''.join(sorted(bare_starts)))}]{ANY}/"
        if form.part_break:
            then_calls = [f"{rules.text_until(form.part_break.strip())} {one_of(self._calls_at_once())}"]
        else:
            then_calls = [] if bare_starts else self._text_then_calls()
        closed = [rules.text_until(form.text_close.strip())] if form.text_close else []
        return [f"{opening} {each}" for each in (text, *closed, *then_calls)]

    def _calls_at_once(self) -> list[str]:
        return [f"{_GAP} {self._rules.literal(lead.lstrip())} {rest}" for lead, rest in self._calls.items()]

    def _text_then_calls(self) -> list[str]:
        leads = [] if self._format.part_break else self._may_follow_text
        return [f"{self._rules.text_until(lead.lstrip())} {self._calls[lead]}" for lead in leads]

    def _text_open(self) -> str:
        opens = [each for each in self._format.text_opens if REST not in each and self._start is not Start.IN_TEXT]
        return f"{_GAP} {one_of([self._rules.literal(each.lstrip()) for each in opens])}" if opens else ""

    def _text_close(self) -> str:
        close = self._format.text_close.rstrip()
        return f"({self._rules.literal(close)})?" if close else ""

    def _define_calls(self, form: CallFormat, arguments: Mapping[str, Schema], one_call: bool) -> dict[str, str]:
        rules, written = self._rules, {}
        blank_line = form.tail.startswith("\n")  # which some models write in the place of no arguments
        for name, schema in arguments.items():
            rules.source = f"the parameters of tool {name}"
            own = ParameterGrammar(rules, form.parameters, schema).arguments() if form.parameters else None
            written[name] = rules.rule(f'{own} "\\n"?' if own and blank_line else own) if own else rules.json(schema)
        rules.source = "the model's format"
        endings: dict[str, list[str]] = {}
        for head in form.heads:
            lead, _, after_name = head.partition(NAME)
            endings.setdefault(lead, []).append(NAME + after_name)
        named = {}
        for lead, texts in endings.items():
            options = [
                f"{one_of([rules.literal(text.replace(NAME, name)) for text in texts])} {rule}"
                for name, rule in written.items()
            ]
            named[lead] = rules.rule(one_of(options))
        ending = f"{rules.literal(form.tail.rstrip())} {_GAP}"
        rest = f"{ending} {rules.literal(form.section.close.strip())}"
        if form.separator is not None and not one_call:
            further = one_of([f"{rules.literal(lead.lstrip())} {rule}" for lead, rule in named.items()])
            separator = f"{rules.literal(form.separator.strip())} {_GAP}" if form.separator.strip() else ""
            rest = f"({ending} {separator} {further})* {rest}"
        return {form.section.open + lead: rules.rule(f"{rule} {rest}") for lead, rule in named.items()}
