"""Templates, parsers and grammars on their own. However the text is cut into pieces, it is read the same way."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from kvbaton import KvbatonError
from router.processing.chat import Chat, Message, PastCall, Tool
from router.processing.grammars.builder import build_grammar
from router.processing.parsers.answer import parse_whole
from router.processing.parsers.known import HERMES, THINK
from router.processing.parsers.markup import AnswerFormat, Markup, Start
from router.processing.templates import ChatTemplate
from tests.support import chat_models
from tests.support.models import CHAT_TEMPLATE

LLAMA = ChatTemplate(chat_models.chat_tokenizer(chat_models.LLAMA)).format.calls
TRICKY = r'{"a": "}\"</tool_call>\\", "b": {}}'
F = '{"name": "f", "arguments": {}}'
HI = [Message("user", "hi")]


def cuts(text):
    """Whole, a character at a time, and in two at every place."""
    return [[text], list(text), *([text[:at], text[at:]] for at in range(1, len(text)))]


def read_calls(form, pieces):
    parsed = parse_whole(Markup(AnswerFormat(calls=form), Start.AFTER_THINKING, {"f": {}, "g": {}}), pieces)
    return parsed.text, [(call.name, call.arguments) for call in parsed.calls]


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        (HERMES, f'So.\n<tool_call>\n{{"name": "f", "arguments": {TRICKY}}}\n</tool_call>\n', "So.", [("f", TRICKY)]),
        (HERMES, f"<tool_call>{F}</tool_call><tool_call>{F}", "", [("f", "{}")] * 2),
        (HERMES, f"<tool_call>{F}</tool_call> Done.", "Done.", [("f", "{}")]),
        (HERMES, '<tool_call>{"arguments": {"a":"é"}, "name": "g"}</tool_call>', "", [("g", '{"a": "é"}')]),
        (HERMES, r'<tool_call>{"name": "g", "arguments": "{\"a\": 1}"}</tool_call>', "", [("g", '{"a": 1}')]),
        (HERMES, '<tool_call>{"name": "g"}</tool_call>', "", [("g", "{}")]),
        (HERMES, f"Use <tool_call> so: <tool_call>{F}", "Use <tool_call> so:", [("f", "{}")]),
        (HERMES, 'a <tool_call>{"name": "h", "arguments": {}}</tool_call>', None, []),
        (HERMES, '<tool_call>{"name": ["f"]}</tool_call> <tool_call>{no}', None, []),
        (HERMES, 'a\n<tool_call>\n{"name": "f', None, []),
        (HERMES, "1 < 2 <tool \n", None, []),
        (
            LLAMA,
            '{"name": "f", "parameters": {"a": 1}}; {"type": "function", "name": "g"}',
            "",
            [("f", '{"a": 1}'), ("g", "{}")],
        ),
        (LLAMA, ' {"name": "Ada", "born": 1815} is one', None, []),
        (LLAMA, f"Write {F}", None, []),
    ],
)
def test_calls_are_found_and_other_text_is_untouched(form, text, content, calls):
    for pieces in cuts(text):
        assert read_calls(form, pieces) == (text if content is None else content, calls), pieces


@given(
    st.lists(
        st.sampled_from(["<tool_call>", "</tool_call>", F, F[:14], "{", "}", '"', "\\", " ", "<", "x"]), max_size=9
    )
)
def test_any_jumble_is_read_the_same_in_any_pieces(pieces):
    for form in (HERMES, LLAMA):
        text = "".join(pieces)
        assert read_calls(form, pieces) == read_calls(form, [text]) == read_calls(form, list(text))


@pytest.mark.parametrize(
    ("start", "text", "expected"),
    [
        (Start.MAY_THINK, "\n<think>\na </b>\n c\n</think>\n\nd </think> ", ("a </b>\n c", "d </think> ")),
        (Start.MAY_THINK, " <thing> <think>a</think>", ("", " <thing> <think>a</think>")),
        (Start.MAY_THINK, "<think>cut </thi", ("cut </thi", "")),
        (Start.MAY_THINK, "<thi", ("", "<thi")),
        (Start.THINKING, "\na</think>b", ("a", "b")),
    ],
)
def test_thinking_is_told_from_the_answer(start, text, expected):
    for pieces in cuts(text):
        assert parse_whole(Markup(AnswerFormat(THINK), start), pieces)[:2] == expected


def render(template, messages=HI, **fields):
    text, markup = ChatTemplate(chat_models.chat_tokenizer(template)).render(Chat(messages, **fields).checked())
    return text, markup.start


def test_thinking_follows_the_prompt_and_can_be_turned_off_without_the_templates_help():
    start = "<s>user: hi</s>assistant: "
    assert render(chat_models.QWEN) == (start, Start.MAY_THINK)
    assert render(chat_models.QWEN, template_kwargs={"enable_thinking": False}) == (
        f"{start}<think></think>",
        Start.AFTER_THINKING,
    )
    assert render(chat_models.ALWAYS_THINKS) == (f"{start}<think>", Start.THINKING)
    assert render(chat_models.ALWAYS_THINKS, thinking=False) == (
        f"{start}<think>\n\n</think>\n\n",
        Start.AFTER_THINKING,
    )
    assert render(chat_models.QWEN + "{{ reasoning_effort }}", reasoning_effort="low")[0] == f"{start}low"


def test_a_format_that_cannot_be_read_is_refused_rather_than_sent_as_text():
    with pytest.raises(KvbatonError, match="tools cannot be used: the chat template is not understood"):
        render(chat_models.ALWAYS_THINKS, tools=[Tool("f")])


def test_a_template_with_no_tools_gets_them_as_text():
    history = [*HI, Message("assistant", tool_calls=[PastCall("f", "")]), Message("tool", "1"), Message("tool", "2")]
    text, _ = render(CHAT_TEMPLATE, [Message("system", "Be brief."), *history], tools=[Tool("f", "Does it.")])
    system, *turns = text.split("</s>")
    assert system.startswith("<s>system: Be brief.\n\n") and '"description": "Does it."' in system
    results = "<tool_response>\n1\n</tool_response>\n<tool_response>\n2\n</tool_response>"
    assert turns == ["user: hi", f"assistant: <tool_call>\n{F}\n</tool_call>", f"user: {results}", "assistant: "]
    assert render(CHAT_TEMPLATE.replace("'system', ", ""), tools=[Tool("f")])[0].startswith(
        "<s>user: hi\n\nYou can call"
    )


def accepts(text, schema=None, chat=None, markup=None):
    matcher = LLMatcher(LLTokenizer("byte"), build_grammar(schema, chat, markup or Markup(), {}).text, log_level=0)
    assert matcher.get_error() == ""
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def test_an_object_gets_no_keys_beyond_its_properties_unless_the_schema_needs_them():
    a, b, both = {"properties": {"a": {}}}, {"properties": {"b": {}}}, '{"a": 1, "b": 2}'
    assert accepts('{"a": 1}', a) and not accepts(both, a) and not accepts(f"[{both}]", {"items": a})
    for schema in (
        a | {"additionalProperties": True},
        a | {"required": ["a", "b"]},
        {"allOf": [a, b]},
        a | {"anyOf": [b]},
    ):
        assert accepts(both, schema), schema
    assert not accepts('{"a":  1}', a)


def test_markers_that_are_plain_text_end_free_text_too():
    chat = Chat(HI, [Tool("f", strict=True)]).checked()
    markup, call = Markup(AnswerFormat(THINK, calls=HERMES), Start.MAY_THINK), f"<tool_call>\n{F}\n</tool_call>"
    for text in ("words", call, f"<think>a</think>\nSo {call}\n{call}", "<think>a</think> words"):
        assert accepts(text, chat=chat, markup=markup), text
    assert not accepts("So <tool_call>\nno", chat=chat, markup=markup)
    thinking = Markup(AnswerFormat(THINK), Start.THINKING)
    assert accepts("a</think>\n\n1", {"const": 1}, markup=thinking)
    assert not accepts("a</think>b</think>1", {"const": 1}, markup=thinking)
