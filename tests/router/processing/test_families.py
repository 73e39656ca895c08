"""The real templates of today's model families: what they write, what their models write, and what grammars allow."""

import json
import random
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer
from pydantic import BaseModel, Field, WithJsonSchema

from benchmarks.templates import round_trip
from kvbaton import KvbatonError
from router.processing.chat import Chat, Message, PastCall, Tool
from router.processing.grammars.builder import build_grammar
from router.processing.parsers.answer import AnswerParser, parse_whole
from router.processing.parsers.markup import Start
from router.processing.templates import ChatTemplate
from tests.router.processing.test_parsers import HI, accepts, cuts
from tests.support.chat_models import real_template
from tests.support.models import byte_tokenizer

QWEN, GEMMA, GPT_OSS, GLM, PYTHON = "qwen3_5_think", "gemma4_v5", "gptoss", "glm4_7", "lfm2_v2"
WITH_PARAMETERS = [QWEN, GEMMA, GLM, PYTHON, "MiniMax-M3", "deepseek-ai-DeepSeek-V3.2", "Kimi-K3"]
FAMILIES = [*WITH_PARAMETERS, GPT_OSS, "mistral_medium_3_5", "deepseekv3_v5", "moonshotai-Kimi-K2", "llama3_1"]
TYPES = {"s": {"type": "string"}, "n": {"type": "integer"}, "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]}}
F = Tool("f", "Does it.", {"properties": TYPES | {"r": {"$ref": "#/$defs/r"}}, "$defs": {"r": {"type": "array"}}})


@cache
def template(name):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = real_template(name)
    return ChatTemplate(tokenizer)


def render(name, messages=HI, **fields):
    return template(name).render(Chat(messages, **fields).checked())


def read(markup, pieces):
    reasoning, text, calls = parse_whole(markup, pieces)
    return reasoning, text, [(call.name, call.arguments) for call in calls]


@pytest.mark.parametrize("name", FAMILIES)
def test_what_a_familys_template_writes_is_read_back(name):
    verdict = round_trip.check(real_template(name))
    assert (verdict.calls, verdict.result, verdict.why) == ("template's", "round trip", "")


def qwen_call(**written):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in written.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


HARMONY_CALL = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n": 1}'
NEXT = "<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("name", "text", "reasoning", "content", "arguments"),
    [
        (GPT_OSS, f"<|channel|>analysis<|message|>Hm.{NEXT}{HARMONY_CALL}", "Hm.", "", {"n": 1}),
        (GPT_OSS, f"<|channel|>commentary<|message|>Plan.{NEXT}{HARMONY_CALL}", "", "Plan.", {"n": 1}),
        (GPT_OSS, f"<|channel|>analysis<|message|>Hm.{NEXT}<|channel|>fi", "Hm.", "", None),
        ("Mistral-Small-3.2-24B-Instruct-2506", '[TOOL_CALLS]f{"n": 1}', "", "", {"n": 1}),
        ("ibm-granite-granite-3.3-2B-Instruct", "<think>Hm.</think><response>Four.</response>", "Hm.", "Four.", None),
        (QWEN, f"Hm.\n{qwen_call(n=1)}", "Hm.", "", {"n": 1}),  # it never closed its thinking
        (QWEN, "<think>\nHm.\n</think>\n\nFour.", "Hm.", "Four.", None),
        (QWEN, f"Say {qwen_call(n=2)}?\n</think>\n\n{qwen_call(n=1)}", f"Say {qwen_call(n=2)}?", "", {"n": 1}),
        ("qwen3", '<think>As <tool_call>{"name": ...</think>Four.', 'As <tool_call>{"name": ...', "Four.", None),
        ("qwen3", '<tool_call>{"name": "f", "arguments": {}, "id": 1}\n</tool_call>', "", "", {}),
        (GLM, "</think>Write <tool_call>f and so on", "", "Write <tool_call>f and so on", None),
        (GPT_OSS, "<|channel|>final <|constrain|>json<|message|>{}", "", "{}", None),
        (GPT_OSS, "<|channel|>analysis to=python code<|message|>1 + 1", "1 + 1", "", None),
        (GPT_OSS, HARMONY_CALL.replace(".f ", ".other "), '{"n": 1}', "", None),
        (GPT_OSS, f"<|channel|>commentary{HARMONY_CALL}", "", "", {"n": 1}),
        (QWEN, "</think>So <function=f>\n<parameter=n>1</parameter></function></tool_call>", "", "So", {"n": 1}),
        (QWEN, "</think><tool_call><function=f><parameter=s>\na\n</function>\n</tool_call>", "", "", {"s": "a"}),
        (QWEN, "</think><tool_call>\n<function=f>\n<parameter=s>\na\n</parameter>\n", "", "", {"s": "a"}),
    ],
)
def test_what_models_write_beyond_their_templates_is_read_too(name, text, reasoning, content, arguments):
    _, markup = render(name, tools=[F], thinking=True)
    for pieces in cuts(text):
        *words, calls = read(markup, pieces)
        assert words == [reasoning, content], pieces
        assert [json.loads(given) for _, given in calls] == ([] if arguments is None else [arguments]), pieces


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        (QWEN, qwen_call(s="a\n</parameter> b\n"), {"s": "a\n</parameter> b\n"}),
        (QWEN, qwen_call(s="12", n="x", maybe="None"), {"s": "12", "n": "x", "maybe": None}),
        (QWEN, qwen_call(maybe="null ok", r="['a', True]"), {"maybe": "null ok", "r": ["a", True]}),
        (QWEN, qwen_call(new="[1]", other='"q"', s=""), {"new": [1], "other": '"q"', "s": ""}),
        (QWEN, qwen_call(n="1e999", r="[" * 300), {"n": "1e999", "r": "[" * 300}),
        (QWEN, qwen_call(s="a", n=1).replace("</parameter>\n", "", 1), {"s": "a", "n": 1}),
        (QWEN, qwen_call(s="a\n<parameter=s>\nb", **{"f(x)": 1}), {"s": "a\n<parameter=s>\nb", "f(x)": 1}),
        (GEMMA, '<|tool_call>call:f{"s": "a"}', {"s": "a"}),
        (GEMMA, '<|tool_call>call:f{n:<|"|>1<|"|>,s:12}', {"n": 1, "s": "12"}),
        (GEMMA, '<|tool_call>call:f{r:[{a-b:<|"|>}<|"|>}]}', {"r": [{"a-b": "}"}]}),
        (PYTHON, r"<|tool_call_start|>[f(s='a\'\x41\d', r=[None])]", {"s": "a'A\\d", "r": [None]}),
        (PYTHON, '<|tool_call_start|>[f(maybe="b,)")]', {"maybe": "b,)"}),
        ("MiniMax-M3", '@<tool_call>@<invoke name="f">@<r>@</r>@</invoke>'.replace("@", "]<]minimax[>["), {"r": []}),
    ],
)
def test_arguments_get_the_types_of_their_schema(name, text, arguments):
    _, markup = render(name, tools=[F], thinking=False)
    for pieces in cuts(text):
        (call,) = parse_whole(markup, pieces).calls
        assert json.dumps(json.loads(call.arguments)) == json.dumps(arguments), pieces


@pytest.mark.parametrize("name", FAMILIES)
@given(data=st.data())
def test_any_jumble_of_markers_is_read_the_same_in_any_pieces(name, data):
    _, markup = render(name, tools=[F], thinking=True)
    markers = [each.replace("«name»", "f").replace("«key»", "s") for each in markup.format.markers() if each]
    pieces = data.draw(st.lists(st.sampled_from([*markers, *'{}[]",\\\n x1']), max_size=12))
    assert read(markup, pieces) == read(markup, ["".join(pieces)]) == read(markup, "".join(pieces))


@pytest.mark.parametrize("name", WITH_PARAMETERS)
def test_a_long_string_streams_and_is_left_open_if_it_is_cut_off(name):
    _, markup = render(name, tools=[F], thinking=False)
    form = markup.format.calls
    text = form.write([("f", form.write_arguments({"maybe": "words " * 50}))])
    parser = AnswerParser(markup)
    sent = [call.arguments for each in text[: text.rindex("words")] for call in parser.push(each).calls]
    assert len(sent) > 200 and "".join(sent) == '{"maybe": "' + "words " * 49
    assert parser.finish(cut_off=True) == ("", "", [])


class Part(BaseModel):
    kind: Literal["nut", "bolt"]
    parts: list["Part"] = Field([], max_length=2)


class Order(BaseModel):
    code: str = Field(pattern=r"^[A-Z]{2}/\d$")
    note: str | None = Field(None, min_length=2, max_length=6)
    count: int = Field(ge=3, le=20)
    urgent: bool
    part: Part
    spare: list[Part] = Field([], max_length=1)
    mail: Annotated[str, WithJsonSchema({"type": "string", "pattern": r"^(?!\.)(?!.*\.\.)[a.]{1,4}@b$"})]
    pair: Annotated[list, WithJsonSchema({"type": "array", "items": [{"const": 1}, {"type": "null"}]})]
    size: tuple[int, Literal["m"]] | None = None


@pytest.mark.parametrize("name", FAMILIES)
def test_whatever_a_grammar_allows_is_read_as_a_valid_call(name):
    schema = Order.model_json_schema()
    chat = Chat(HI, [Tool("order", parameters=schema), Tool("order_2")], "required", thinking=False).checked()
    markup = replace(template(name).render(chat)[1], start=Start.AFTER_THINKING, enforced=True)
    start = LLMatcher(LLTokenizer("byte"), build_grammar(None, chat, markup, {}).text, log_level=0)
    names, draw = set(), random.Random(0)
    for _ in range(12):
        matcher, written = start.deep_copy(), bytearray()
        while not matcher.is_accepting():
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)[:256]).tolist()
            written.append(draw.choice([byte for byte in allowed if byte < 128] or allowed))
            assert matcher.consume_token(written[-1]) and len(written) < 10_000, (written, matcher.get_error())
        _, text, calls = parse_whole(markup, [written.decode()])
        assert calls and not text, written
        for call in calls:
            names.add(call.name)
            arguments = json.loads(call.arguments)
            assert Order(**arguments) if call.name == "order" else arguments == {}
            jsonschema.Draft7Validator(schema if arguments else {}).validate(arguments)
    assert names == {"order", "order_2"}


@pytest.mark.parametrize(
    ("name", "fields", "ending", "start"),
    [
        ("qwen3", {"reasoning_effort": "medium"}, "assistant\n", Start.MAY_THINK),
        ("qwen3_5_nothink", {"reasoning_effort": "medium"}, "<think>\n", Start.THINKING),
        ("qwen3", {"thinking_budget": 0}, "<think>\n\n</think>\n\n", Start.AFTER_THINKING),
        ("deepseekv3_v5", {"thinking": True}, "<think>", Start.THINKING),
        ("tencent-Hy3", {"thinking": True}, "<think:opensource>", Start.THINKING),
        (GPT_OSS, {}, "<|start|>assistant", Start.MAY_THINK),
        (GPT_OSS, {"thinking": False}, "<|channel|>final<|message|>", Start.IN_TEXT),
        ("llama3_1", {"reasoning_effort": "high"}, "<|end_header_id|>\n\n", Start.AFTER_THINKING),
    ],
)
def test_thinking_is_switched_by_the_templates_own_variable(name, fields, ending, start):
    text, markup = render(name, **fields)
    assert text.endswith(ending) and markup.start is start


def test_an_effort_becomes_the_nearest_that_the_template_has():
    assert "Reasoning: low\n" in render(GPT_OSS, reasoning_effort="minimal")[0]
    assert "Reasoning: high\n" in render(GPT_OSS, reasoning_effort="xhigh")[0]
    assert "is set to xhigh" in render("qwen3_8", reasoning_effort="high")[0]
    assert '"reasoning_effort": "high"' in render("mistral_medium_3_5", reasoning_effort="low")[0]


def test_no_message_is_dropped_in_silence():
    two = [Message("system", "Be brief."), Message("developer", "Use French."), *HI]
    assert "Be brief.\n\nUse French." in render("HuggingFaceTB-SmolLM3-3B", two)[0]
    assert "Be brief.\n\nUse French.\n\nhi" in render("google-gemma-2-2b-it", two)[0]
    for messages in ([Message("human", "hi")], [*HI, Message("function", "1")]):
        with pytest.raises(KvbatonError, match=f"no place for the role '{messages[-1].role}'"):
            render("qwen3", messages)
    assert "Orphan" in render(GEMMA, [*HI, Message("tool", "Orphan", tool_call_id="gone")])[0]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_later_system_message_leaves_the_start_of_the_prompt_as_it_was(name):
    earlier = [Message("system", "Be brief."), Message("user", "First"), Message("assistant", "Answer")]
    before, _ = render(name, [*earlier, Message("user", "Next")])
    after, _ = render(name, [*earlier, Message("user", "Next"), Message("system", "Reminder")])
    assert after.startswith(before[: before.index("Next")]) and "Reminder" in after


@pytest.mark.parametrize("name", ["llama3_1", GPT_OSS])
def test_a_template_that_takes_one_call_a_turn_gets_each_before_its_result(name):
    calls = [PastCall("f", {"s": "First"}, "a"), PastCall("f", {"s": "Second"}, "b")]
    results = [Message("tool", "Two", tool_call_id="b"), Message("tool", "One", tool_call_id="a")]
    text, _ = render(name, [*HI, Message("assistant", "Words", "Hm", calls), *results], tools=[F])
    places = [text.index(word) for word in ("Words", "First", "One", "Second", "Two")]
    assert places == sorted(places)


@pytest.mark.parametrize("name", FAMILIES)
def test_text_beside_a_call_is_kept_and_changes_nothing_else(name):
    called = Message("assistant", "", "Thought", [PastCall("f", "")])
    without, with_text = (
        render(name, [*HI, replace(called, content=text), Message("tool", "Result")], tools=[F], thinking=True)[0]
        for text in ("", "Words")
    )
    assert "Words" in with_text and ("Thought" in with_text) == ("Thought" in without)
    assert with_text.partition("Result")[2] == without.partition("Result")[2]


def test_an_empty_answer_can_be_sent_back():
    assert "Again" in render("mistral_medium_3_5", [*HI, Message("assistant"), Message("user", "Again")])[0]


def test_a_strict_call_is_enforced_in_each_form_and_place_in_which_it_would_be_read():
    chat = Chat(HI, [replace(F, strict=True)]).checked()
    _, markup = template(QWEN).render(chat)
    for before, call in product(("Hm ", "</think>So "), (qwen_call(n=1), qwen_call(n=1).removeprefix("<tool_call>"))):
        assert accepts(before + call, chat=chat, markup=markup)
        assert not accepts(before + call.replace("1", "x"), chat=chat, markup=markup)
    assert accepts("</think>" + qwen_call(s="").replace("\n\n", "\n"), chat=chat, markup=markup)
    assert not accepts("</think>" + qwen_call(s="a</parameter>\n<parameter=y>\nb"), chat=chat, markup=markup)


def test_thinking_that_a_template_only_cuts_out_is_told_from_the_answer():
    tokenizer = byte_tokenizer()
    turns = "{% for m in messages %}{{ m.role }}: {{ m.content.split('</thought>')[-1] }}</s>{% endfor %}"
    tokenizer.chat_template = turns + "{% if add_generation_prompt %}assistant: <thought>\n{% endif %}"
    assert read(ChatTemplate(tokenizer).render(Chat(HI))[1], "Hm</thought>Four") == ("Hm", "Four", [])


@pytest.mark.parametrize("arguments", ['{"s": "Buy mi', "Buy mi", '["Buy mi"]', '{"s": "Buy mi", "n": NaN}'])
@pytest.mark.parametrize("name", [QWEN, "deepseekv3_v5"])
def test_arguments_that_went_wrong_can_be_sent_back(name, arguments):
    history = [*HI, Message("assistant", tool_calls=[PastCall("f", arguments)]), Message("tool", "No")]
    assert "Buy mi" in render(name, history, tools=[F])[0]


def test_an_id_that_stands_for_the_name_is_made_from_it():
    source = "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ m.tool_call_id }}{% for c in m.tool_calls %}"
    source += "<call>{{ c.id }}<args>{{ c.function.arguments | tojson }}</call>{% endfor %}</s>{% endfor %}"
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = source + "{% if add_generation_prompt %}assistant:{% endif %}"
    history = [*HI, Message("assistant", tool_calls=[PastCall("f", "", "call_1")]), Message("tool", "No")]
    text, markup = ChatTemplate(tokenizer).render(Chat(history, [F]).checked())
    assert text.endswith("<call>functions.f:0<args>{}</call></s>tool:Nofunctions.f:0</s>assistant:")
    assert read(markup, "<call>functions.f:1<args>{}</call>") == ("", "", [("f", "{}")])


def test_the_check_of_templates_sees_a_parser_that_is_wrong(monkeypatch):
    monkeypatch.setattr("router.processing.parsers.parameters._typed", lambda text, *_: json.dumps(text))
    monkeypatch.setattr("router.processing.parsers.inference._check_reads_back", lambda *_: None)
    assert round_trip.check(real_template(QWEN)).result == "wrong"
