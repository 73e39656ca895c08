"""Real templates' formats through a split cluster."""

import json

import pytest

from tests.router.http.test_tools_and_reasoning import CITY, HI, TOOLS, calls_of
from tests.support import chat_models
from tests.support.waiting import eventually

HARMONY = ("<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>")
THOUGHT = "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant"
OSLO = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"


def save(folder, name, special=()):
    return chat_models.save_chat_model(folder, chat_models.real_template(name), special, max_position_embeddings=4096)


@pytest.fixture(scope="module")
def qwen_3_5(tmp_path_factory):
    return save(tmp_path_factory.mktemp("qwen"), "qwen3_5_think")


async def test_channels_come_apart_and_are_enforced(start_apis, tmp_path):
    apis = await start_apis(model=save(tmp_path, "gptoss", HARMONY))

    async def answer(script, **options):
        apis.recite(script)
        return (await apis.openai.chat.completions.create(model="tiny", messages=HI, **options)).choices[0].message

    final = THOUGHT + "<|channel|>final<|message|>"
    message = await answer(final + "Four.")
    assert (message.reasoning_content, message.content) == ("Hmm.", "Four.")
    schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    message = await answer(final + '{"city": "Oxxo"}', response_format=schema)
    assert (message.reasoning_content, message.content) == ("Hmm.", '{"city": "Oslo"}')
    call = THOUGHT + '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}'
    for tool_choice in ("auto", "required"):
        message = await answer(call, tools=TOOLS, tool_choice=tool_choice, max_tokens=120, temperature=0)
        assert (message.reasoning_content, message.content) == ("Hmm.", None)
        assert message.tool_calls[0].function.arguments == '{"city": "Oslo"}'


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
async def test_a_call_goes_on_when_its_worker_is_lost_inside_an_argument(start_apis, qwen_3_5, tool_choice):
    apis = await start_apis(model=qwen_3_5)
    script = f"Hm.\n</think>\n\n{OSLO}"
    apis.recite(script)
    decode = apis.cluster.workers[1]
    decode.gate.allow(script.index("slo") - len("</think><tool_call>") + 1)
    chunks = []
    async for chunk in apis.grpc.chat(HI, tools=TOOLS, tool_choice=tool_choice, temperature=0):
        chunks.append(chunk)
        if chunk.tool_calls and chunk.tool_calls[0].arguments == "O":
            await eventually(lambda: decode.gate.waiting)
            await decode.stop()
    pieces = [call for chunk in chunks for call in chunk.tool_calls]
    assert "".join(call.arguments for call in pieces) == '{"city": "Oslo"}'
    assert [call.name for call in pieces if call.id] == ["weather"]
    assert (chunks[-1].finish_reason, chunks[-1].timings.migrations) == ("tool_calls", 1)


async def test_a_cut_off_call_is_not_valid_and_can_be_sent_back(start_apis, qwen_3_5):
    apis = await start_apis(model=qwen_3_5)
    apis.recite(f"</think>{OSLO}")
    create = apis.openai.chat.completions.create
    (cut,) = (await create(model="tiny", messages=HI, tools=TOOLS, max_tokens=41)).choices
    (call,) = cut.message.tool_calls
    assert (call.function.arguments, cut.finish_reason) == ('{"city": "Os', "length")
    history = [*HI, cut.message, {"role": "tool", "tool_call_id": call.id, "content": "Not JSON"}]
    apis.recite("</think>Sorry.")
    assert (await create(model="tiny", messages=history, tools=TOOLS)).choices[0].message.content == "Sorry."


@pytest.mark.parametrize("schema", [None, CITY])
async def test_thinking_is_ended_at_its_budget_on_the_same_worker(start_apis, qwen_3_5, schema):
    apis = await start_apis(model=qwen_3_5)
    apis.recite('Thoughté..{"city": "Oslo"}')  # the marker takes the place of two tokens
    answer = await apis.grpc.chat(HI, thinking_budget=8, json_schema=schema, temperature=0, logprobs=0).result()
    (choice,) = answer.choices
    assert (choice.reasoning, choice.text) == ("Thoughté", '{"city": "Oslo"}')
    assert len(choice.logprobs) == len(choice.token_ids) == answer.usage.completion_tokens
    assert (answer.timings.migrations, answer.timings.placement) == (0, "split")


async def test_every_choice_gets_past_a_budget_that_its_first_token_uses_up(start_apis, qwen_3_5):
    apis = await start_apis(model=qwen_3_5)
    answer = await apis.grpc.chat(HI, thinking_budget=1, n=3, max_tokens=30, ignore_eos=True, seed=0).result()
    assert all(len(choice.token_ids) == 30 and choice.text for choice in answer.choices)


async def test_a_stop_string_inside_a_call_is_not_reported_as_a_call(start_apis, qwen_3_5):
    apis = await start_apis(model=qwen_3_5)
    apis.recite(f"</think>{OSLO}")
    (choice,) = (await apis.grpc.chat(HI, tools=TOOLS, stop=["slo"]).result()).choices
    assert (calls_of(choice), choice.finish_reason) == ([("weather", '{"city": "O')], "stop")


_NAME = '"name": "{{ call.function.name }}"'
UNKNOWN = chat_models.QWEN.replace(f"{_NAME}, ", "").replace("}}}\n", f"}}}}, {_NAME}}}\n")  # the name comes last
RESPONSE_TEMPLATE = {
    "start_anchor": "assistant: ",
    "fields": {
        "reasoning_content": {"open": "<think>", "close": "</think>"},
        "tool_calls": {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "content": "json",
            "repeats": True,
            "transform": {"function": "{content}"},
        },
        "content": {},
    },
}


async def test_a_format_that_is_not_understood_is_reported_and_refused(start_apis, tmp_path, caplog):
    apis = await start_apis(model=chat_models.save_chat_model(tmp_path, UNKNOWN))
    assert "tools cannot be used: the chat template is not understood" in caplog.text
    refusal = await apis.http.post("/v1/chat/completions", json={"messages": HI, "tools": TOOLS})
    assert refusal.status_code == 400 and "--chat-template" in refusal.text
    apis.recite("<think>Hm.</think>Four.")
    assert (await apis.grpc.chat(HI).result()).text == "Four."


async def test_the_checkpoints_response_template_reads_what_the_chat_template_does_not_tell(start_apis, tmp_path):
    config = chat_models.save_chat_model(tmp_path, UNKNOWN) / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"response_template": RESPONSE_TEMPLATE}))
    apis = await start_apis(model=tmp_path)
    apis.recite('<think>Hm.</think>So.<tool_call>\n{"arguments": {"city": "Oslo"}, "name": "weather"}\n</tool_call>')
    (choice,) = (await apis.grpc.chat(HI, tools=TOOLS).result()).choices
    assert (choice.reasoning, choice.text, calls_of(choice)) == ("Hm.", "So.", [("weather", '{"city": "Oslo"}')])
    apis.recite("<tool_call>{no}</tool_call>")
    (choice,) = (await apis.grpc.chat(HI, tools=TOOLS).result()).choices
    assert "{no}" in choice.text and not choice.tool_calls
    refusal = await apis.http.post(
        "/v1/chat/completions", json={"messages": HI, "tools": TOOLS, "tool_choice": "required"}
    )
    assert refusal.status_code == 400 and "cannot be enforced" in refusal.text
