"""What models are known to write, where their templates do not show it."""

import re
from collections.abc import Container
from dataclasses import replace
from itertools import chain

from router.processing.parsers.markup import AnswerFormat, CallFormat, Parameters, Wrap

HERMES = CallFormat(('<tool_call>\n{"name": "«name»", "arguments": ',), "}\n</tool_call>", "\n")
THINK = Wrap("<think>", "</think>")

_THINKING = (
    THINK,
    Wrap("[THINK]", "[/THINK]"),  # Mistral
    Wrap("<|channel>thought\n", "<channel|>"),  # Gemma 4
    Wrap("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    Wrap("Here is my thought process:", "Here is my response:"),  # Granite 3.2
)
_PYTHON = Parameters(Wrap('«key»="', '"'), Wrap("«key»="), ", ", escapes=True)
_LISTED_JSON = ('{"name": "«name»", "arguments": ',)
# By a string that only that family's templates have.
_CALLS = {
    "<|tool_call|>": CallFormat(_LISTED_JSON, "}", ", ", Wrap("<|tool_call|>[", "]")),  # Granite 3
    "List of tools: ": CallFormat(  # LFM2
        ("«name»(",), ")", ", ", Wrap("<|tool_call_start|>[", "]<|tool_call_end|>"), _PYTHON
    ),
    "<|tool_calls_section_begin|>": CallFormat(  # Kimi K2
        ("<|tool_call_begin|>functions.«name»:«index»<|tool_call_argument_begin|>",),
        "<|tool_call_end|>",
        section=Wrap("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    ),
}
_HARMONY_HEADS = (
    "<|channel|>commentary to=functions.«name» <|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.«name» json<|message|>",
    " to=functions.«name»<|channel|>commentary <|constrain|>json<|message|>",
    "<|channel|>«rest»to=functions.«name»«rest»<|message|>",
    " to=functions.«name»«rest»<|message|>",
)


def thinking_named_in(source: str) -> Wrap | None:
    """Returns the markers of thinking that a template mentions, as when it cuts them out of earlier turns."""
    listed = (wrap for wrap in _THINKING if wrap.open.strip() in source or wrap.close in source)
    closing_tags = re.findall(r"</([\w:]*(?:think|thought|reasoning)[\w:]*)>", source)
    return next(chain(listed, (Wrap(f"<{name}>", f"</{name}>") for name in closing_tags)), None)


def thinking_among(tokens: Container[str]) -> Wrap | None:
    return next((wrap for wrap in _THINKING if wrap.close in tokens), None)


def calls_named_in(source: str) -> CallFormat | None:
    if re.search(r'<tool_call>(\s|\\n)*\{\\?"name', source):  # other models put XML between the same markers
        return HERMES
    return next((form for sign, form in _CALLS.items() if sign in source), None)


def with_variants(form: AnswerFormat, source: str) -> AnswerFormat:
    """Returns the format with the other ways in which its models write the same things."""
    if "<response></response>" in source:  # Granite 3.3
        form = replace(form, text_opens=("<response>", ""), text_close="</response>")
    if not (calls := form.calls):
        return form
    heads = calls.heads
    if heads[0].startswith(" to=functions.«name»<|channel|>"):  # gpt-oss
        heads = tuple(dict.fromkeys(_HARMONY_HEADS + heads))
        text_opens = (*form.text_opens, "<|channel|>commentary<|message|>", "<|channel|>final«rest»<|message|>")
        form = replace(
            form, text_opens=text_opens, other_opens=("<|channel|>«rest»<|message|>", " to=«rest»<|message|>")
        )
    elif heads[0].startswith('{"name": "«name»", "parameters"') and not calls.section.open:  # Llama 3
        heads += ("<|python_tag|>" + heads[0],)
    elif heads[0] == "<tool_call>\n<function=«name»>":  # Qwen3-Coder often leaves out the first tag
        heads += ("<function=«name»>",)
    elif "[CALL_ID]" in heads[0]:  # Mistral Small 3.2 reads ids, and writes none
        heads = ("[TOOL_CALLS]«name»[ARGS]", *heads, "[TOOL_CALLS]«name»")
    return replace(form, calls=replace(calls, heads=heads))
