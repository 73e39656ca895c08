"""What real clients add to a request, or use for "unset", changes nothing. What they ask for is honoured."""

import json
import logging

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.errors import KvbatonError
from router.api.http.openai.requests import ChatBody
from router.processing.json_input import parse_object
from router.processing.options import ModelDefaults
from router.processing.request import RawRequest, RequestValidator
from router.processing.tokenizer import PromptTokenizer
from tests.router.http.test_refusals import CHAT, COMPLETE, HI, tool
from tests.support.chat_models import QWEN, save_chat_model
from tests.support.models import save_tiny_model
from tests.support.waiting import assert_idle

SAMPLED = {"seed": 5, "max_tokens": 8}


async def post(apis, path, body):
    response = await apis.http.post(path, content=body if isinstance(body, bytes) else json.dumps(body))
    assert response.status_code == 200, (body, response.text)
    return response.json()


async def choices(apis, **body):
    return (await post(apis, CHAT, {"messages": HI} | SAMPLED | body))["choices"]


def chat(**body):
    return ChatBody.model_validate({"messages": HI} | body).raw_requests(0)[0].chat


async def test_bookkeeping_and_unset_values_give_the_same_answer(apis):
    expected = await choices(apis)
    for extra in (
        {"messages": [HI[0] | {"id": 7, "opts": {}, "images": [], "parts": [{"text": "hi"}]}]},
        {"messages": [{"role": "user", "content": [{"type": "input_text", "text": "hi", "providerOptions": {}}]}]},
        {"messages": [{"role": "user", "content": ["hi"]}], "chat_id": "a", "usage": {"include": True}},
        {"stop": ["", None], "logit_bias": [], "tools": [], "tool_choice": "", "response_format": {}, "n": None},
        {"stop": "", "top_k": 0, "repetition_penalty": 0, "n": 0, "logprobs": 0, "top_logprobs": 0},
        {"seed": 5.0, "max_tokens": 8.0, "n": 1.0, "stop_token_ids": [257.0], "tool_choice": "auto"},
        {"max_tokens": -1, "max_completion_tokens": 8, "logprobs": False, "stream_options": {"other": 1}},
        {"typical_p": 1.0, "mirostat": 0, "mirostat_tau": 5, "dry_multiplier": 0, "id_slot": -1, "grammar": ""},
    ):
        assert await choices(apis, **extra) == expected, extra
    assert await choices(apis, repeat_penalty=50) == await choices(apis, repetition_penalty=50)


async def test_seeds_may_be_unsigned_and_minus_one_is_random_over_http_alone(apis):
    fixed = await apis.grpc.chat(HI, seed=-1, max_tokens=8).result()
    assert (await choices(apis, seed=2**64 - 1))[0]["message"]["content"] == fixed.text
    assert await choices(apis, seed=-1, max_tokens=30, n=2) != await choices(apis, seed=-1, max_tokens=30, n=2)


async def test_a_length_of_minus_one_or_zero_is_no_limit(apis):
    text = "longer than the sixteen tokens of a completion"
    for path, body in (
        (CHAT, {"messages": HI, "max_tokens": 0}),
        (CHAT, {"messages": HI, "max_tokens": -1, "max_completion_tokens": -1}),
        (COMPLETE, {"prompt": "a", "max_tokens": -1, "logprobs": False}),
        ("/api/chat", {"messages": HI, "stream": False, "options": {"num_predict": 0}}),
    ):
        apis.recite(text)
        assert text in json.dumps(await post(apis, path, body))


async def test_other_servers_ways_to_ask_for_a_schema_and_log_probabilities(apis):
    one = {"const": 1}
    for asked in (
        {"guided_json": one},
        {"json_schema": one},
        {"response_format": {"type": "json_object", "schema": one}},
        {"response_format": {"type": "json_object", "schema": one, "json_schema": {"name": "x"}}},
    ):
        assert (await choices(apis, **asked))[0]["message"]["content"] == "1"
    assert len((await choices(apis, logprobs=3))[0]["logprobs"]["content"][0]["top_logprobs"]) == 3


async def test_ollama_ignores_the_keys_that_ollama_does(apis):
    async def answer(options, **extra):
        body = {"messages": HI, "stream": False, "options": {"seed": 5, "num_predict": 20} | options}
        return (await post(apis, "/api/chat", body | extra))["message"]

    plain, penalized = await answer({}), await answer({"repeat_penalty": 50, "frequency_penalty": 2})
    assert plain != penalized
    assert (
        await answer({"max_tokens": 1, "stop": [""]}, tool_choice="auto", temperature=0, max_output_tokens=1) == plain
    )
    assert await answer({"repeat_penalty": 50, "frequency_penalty": 2, "repeat_last_n": 64}) == penalized
    assert await answer({"repeat_penalty": 50, "frequency_penalty": 2, "repeat_last_n": 0}) == plain


async def test_half_a_character_becomes_the_replacement_character(apis):
    for half in (rb"\ud83d", rb"\uDE00", "😀".encode()[:3]):
        answer = await post(apis, "/tokenize", b'{"add_special_tokens": false, "prompt": "a%b"}' % half)
        assert bytes(answer["tokens"]).decode() == "a\ufffd"

    async def prompt(text):
        call = {"role": "assistant", "tool_calls": [tool(arguments=json.dumps({"a": text}))]}
        return await post(apis, "/tokenize", {"messages": [*HI, call, {"role": "tool", "content": text}]})

    assert await prompt("\ud83d") == await prompt("\ufffd")


@given(st.lists(st.sampled_from(["\ud83d", "\ude00", "\\", "ud83d", "é", '"'])).map("".join))
def test_only_lone_surrogates_are_replaced(text):
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert parse_object(json.dumps({"a": text}).encode(), "it") == {"a": expected}


async def test_our_own_answers_can_be_sent_back(start_apis, qwen):
    apis = await start_apis(model=qwen)
    tools, call = [tool()], '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
    result = {"role": "tool", "content": [{"type": "text", "text": "2"}]}
    for text in (f"<think>Hm.</think>{call}", "<think>Hm.</think>", ""):
        apis.recite(text)
        answer = await apis.openai.chat.completions.create(model="", messages=HI, tools=tools)
        apis.recite("Two.")
        history = [*HI, answer.choices[0].message.model_dump(), result]
        again = await apis.openai.chat.completions.create(model="", messages=history, tools=tools)
        assert again.choices[0].message.content == "Two."

        apis.recite(text)
        answer = await apis.ollama.chat("tiny", HI, tools=tools)
        apis.recite("Two.")
        history = [*HI, answer.message, {"role": "tool", "tool_name": "f", "content": "2"}]
        assert (await apis.ollama.chat("tiny", history, tools=tools)).message.content == "Two."


@pytest.mark.parametrize(
    "message",
    [
        {"content": "No.", "reasoning": "Hm.", "reasoning_content": "Hm.", "annotations": [], "refusal": None},
        {"content": None, "refusal": "No.", "thinking": "Hm.", "reasoning_details": [{}]},
        {"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "refusal", "refusal": "No."}]},
    ],
)
def test_each_form_of_a_past_answer_keeps_its_text(message):
    (past,) = chat(messages=[{"role": "assistant"} | message]).messages
    assert (past.content, past.reasoning) == ("No.", "Hm.")


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"reasoning": {"effort": "low", "exclude": True}}, (None, "low", None)),
        ({"reasoning": {"effort": "none"}}, (False, "", None)),
        ({"reasoning": {"enabled": True, "max_tokens": 9}}, (True, "", 9)),
        ({"enable_thinking": False, "reasoning_effort": "low"}, (False, "", None)),
        ({"thinking": {"type": "disabled"}}, (False, "", None)),
        ({"think": True, "thinking_token_budget": 0}, (True, "", 0)),
        ({"reasoning": {"budget_tokens": 3}}, (None, "", 3)),
        ({"thinking": {"max_tokens": 3, "effort": "HIGH"}}, (None, "high", 3)),
        ({"thinking": {"effort": "none"}}, (False, "", None)),
        *(({"reasoning_effort": word}, (False, "", None)) for word in ("off", "None", "no_think")),
        ({"reasoning_effort": "default"}, (None, "", None)),
        ({"thinking_budget": -1}, (None, "", None)),
    ],
)
def test_each_way_to_steer_thinking(body, expected):
    given = chat(**body).checked()
    assert (given.thinking, given.reasoning_effort, given.thinking_budget) == expected


def test_an_unknown_effort_is_refused_unless_the_template_takes_one():
    own = chat(reasoning_effort="ultra")
    assert own.checked("{{ reasoning_effort }}").reasoning_effort == "ultra"
    with pytest.raises(KvbatonError, match=r"medium.*'ultra'"):
        own.checked("{{ messages }}")


async def test_ollama_takes_words_for_not_thinking(apis):
    for word in ("none", "False"):  # were it read as on, a model that cannot think would refuse it
        await post(apis, "/api/chat", {"messages": HI, "stream": False, "think": word, "options": {"num_predict": 1}})


def test_one_call_can_be_asked_for_as_anthropic_does():
    assert not chat(tool_choice={"type": "auto", "disable_parallel_tool_use": True}).parallel_tool_calls


def test_only_the_assistant_has_thoughts():
    parts = [{"type": "text", "text": "a", "is_thought": True}, {"type": "thinking", "thinking": "b"}]
    asked, said = chat(messages=[{"role": role, "content": parts} for role in ("user", "assistant")]).messages
    assert (asked.content, asked.reasoning, said.content, said.reasoning) == ("a\nb", "", "a", "b")


async def test_every_api_takes_the_unset_values(apis):
    unset = {"tool_choice": {}, "n": 0, "repetition_penalty": 0, "logit_bias": [], "seed": -1, "response_format": {}}
    only_responses = {"tool_choice": "", "text": {"verbosity": ""}, "repeat_penalty": 1.1, "stop_token_ids": [ord("c")]}
    apis.recite("abc")
    answer = await post(apis, "/v1/responses", unset | only_responses | {"input": "hi"})
    assert answer["output"][0]["content"][0]["text"] == "ab"
    apis.recite("abc")
    answer = await post(apis, "/v1/messages", unset | {"messages": HI, "max_tokens": 9, "stop_sequences": ["", "c"]})
    assert answer["content"][0]["text"] == "ab"


async def test_the_models_own_limit_gives_way_and_its_stop_string_ends_a_turn(start_apis, tmp_path):
    config = {"max_new_tokens": 4, "stop_strings": ["Z"]}
    (save_chat_model(tmp_path, QWEN) / "generation_config.json").write_text(json.dumps(config))
    apis, text = await start_apis(model=tmp_path), "abcdefghijklmnopqrst"
    for path, body in (
        (CHAT, {"messages": HI, "max_tokens": -1}),
        (CHAT, {"messages": HI, "max_completion_tokens": -1}),
        (CHAT, {"messages": HI, "min_tokens": 20}),
        (COMPLETE, {"prompt": "a", "max_tokens": -1}),
        (COMPLETE, {"prompt": "a", "min_tokens": 20}),
        ("/v1/responses", {"input": "hi", "max_output_tokens": -1}),
        *(("/api/chat", {"messages": HI, "stream": False, "options": {"num_predict": n}}) for n in (-1, -2)),
        ("/v1/messages", {"messages": HI, "max_tokens": 50}),
    ):
        apis.recite(text + "Z!")
        assert f'"{text}"' in json.dumps(answer := await post(apis, path, body))
        await assert_idle(apis.cluster.client)  # or the stopped stream would take the next answer's first step
    assert (answer["stop_reason"], answer["stop_sequence"]) == ("end_turn", None)


async def test_grpc_names_a_bad_schema_or_tool(apis):
    for fields, field in [
        ({"json_schema": "{"}, "sampling.json_schema"),
        ({"json_schema": {"type": "banana"}}, "sampling.json_schema"),
        ({"required_tool": "f"}, "required_tool"),
    ]:
        with pytest.raises(KvbatonError) as refusal:
            await apis.grpc.chat(HI, **fields).result()
        assert (refusal.value.reason, refusal.value.field) == ("INVALID_FIELD", field)


def test_allowed_tools_and_prefix_messages():
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [tool("g")]}}
    given = chat(tools=[tool("f"), tool("g") | {"id": 1}], tool_choice=allowed)
    assert ([each.name for each in given.callable_tools], given.must_call) == (["g"], True)
    assert chat(messages=[*HI, {"role": "assistant", "content": "So", "prefix": True}]).continue_final_message


async def test_generation_config_gives_defaults_that_give_way_to_the_request(tmp_path):
    config = {"do_sample": False, "temperature": 0.6, "max_length": 20, "max_new_tokens": 50, "min_new_tokens": 9}
    config |= {"stop_strings": "END", "presence_penalty": 1.5, "suppress_tokens": [1], "bad_words_ids": [[2], [3, 4]]}
    config |= {"sequence_bias": [[[5], 2.5]]}
    (save_tiny_model(tmp_path) / "generation_config.json").write_text(json.dumps(config))
    checkpoint = Checkpoint.open(tmp_path)
    validator = RequestValidator(checkpoint, PromptTokenizer(checkpoint))

    async def validated(context_len=100, **options):
        request = await validator.validate(RawRequest(options, token_ids=[1]), context_len)
        sampling = request.sampling
        return sampling.temperature, sampling.max_tokens, sampling.min_tokens, request.stop, sampling

    *defaults, sampling = await validated(max_tokens=None)
    assert defaults == [0, 50, 9, ["END"]]
    assert (sampling.presence_penalty, sampling.logit_bias) == (1.5, {1: -100, 2: -100, 5: 2.5})
    *own, sampling = await validated(temperature=1, max_tokens=70, min_tokens=0, stop=["a"], logit_bias={1: 0})
    assert (own, sampling.logit_bias[1]) == ([1, 70, 0, ["a", "END"]], 0)
    assert (await validated(context_len=5))[1:3] == (4, 4)
    assert (await validated(json_schema={}))[2:4] == (0, [])


def test_what_generation_config_asks_in_vain_is_logged_by_name(caplog):
    harmless = {"_from_model_config": True, "pad_token_id": 3, "do_sample": True, "num_beams": 1, "min_length": 0}
    in_vain = {"typical_p": 0.9, "begin_suppress_tokens": [1], "bad_words_ids": [[1, 2]], "max_new_tokens": "many"}
    with caplog.at_level(logging.WARNING):
        ModelDefaults(harmless | {"suppress_tokens": [1]}, 10)
        ModelDefaults(harmless | in_vain, 10)
        assert not ModelDefaults({"suppress_tokens": [1]}, 10, takes_biases=False).under({}).logit_bias
    assert [message.split(": ")[1] for message in caplog.messages] == [", ".join(in_vain), "suppress_tokens"]
