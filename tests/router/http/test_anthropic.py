"""Anthropic's API, through its official client."""

import json

import anthropic
import pytest
from grpc import StatusCode
from pydantic import BaseModel

from kvbaton import KvbatonError
from router.api.http.anthropic.requests import MessagesBody
from router.api.http.errors import error_response
from router.processing.chat import Message, PastCall

HI = [{"role": "user", "content": "hi"}]
ASK = {"model": "tiny", "max_tokens": 400, "messages": HI}
GREEDY = {"extra_body": {"temperature": 0}}
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Bern"]}}, "required": ["city"]}
TOOLS = [{"name": name, "input_schema": CITY} for name in ("weather", "time")]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}


def text(words):
    return {"type": "text", "text": words}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def call(arguments, name="weather"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def blocks(message):
    return [block.model_dump(include={"type", "text", "thinking", "name", "input"}) for block in message.content]


def chat_of(**fields):
    return MessagesBody.model_validate(ASK | fields).raw_request(0).chat


async def answer(apis, recited, **fields):
    """Returns the whole message, which must equal the one that the SDK puts together from a stream."""
    apis.recite(recited)
    whole = await apis.anthropic.messages.create(**ASK | GREEDY | fields)
    async with apis.anthropic.messages.stream(**ASK | GREEDY | fields) as stream:
        streamed = await stream.get_final_message()
    assert blocks(streamed) == blocks(whole)
    assert (streamed.stop_reason, streamed.stop_sequence) == (whole.stop_reason, whole.stop_sequence)
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    anthropic.types.Message.model_validate(whole.to_dict())
    return whole


async def send_back(apis, message, **fields):
    results = [
        {"type": "tool_result", "tool_use_id": b.id, "content": "x"} for b in message.content if b.type == "tool_use"
    ]
    messages = [*HI, {"role": "assistant", "content": message.content}, user(*results, text("Go on"))]
    apis.recite("Fine")
    return await apis.anthropic.messages.create(**ASK | {"messages": messages} | fields)


async def test_the_answer_is_that_of_the_other_apis_and_usage_adds_up_to_the_prompt(apis):
    system, ask = "Be brief. " * 10, ASK | {"max_tokens": 5}
    first = await apis.anthropic.messages.create(**ask, system=system, **GREEDY)
    same = [{"role": "system", "content": system}, *HI]
    theirs = await apis.openai.chat.completions.create(**ask | {"messages": same}, temperature=0)
    assert (first.content[0].text, first.stop_reason) == (theirs.choices[0].message.content, "max_tokens")
    count = await apis.anthropic.beta.messages.count_tokens(model="tiny", messages=HI, system=[text(system)])
    assert count.input_tokens == first.usage.input_tokens == theirs.usage.prompt_tokens
    assert (first.id, first.timings["placement"]) == (f"msg_{first._request_id}", "split")

    billed = [text("x-anthropic-billing-header: cc_version=2; cch=fa690;"), text(system)]
    async with apis.anthropic.beta.messages.stream(**ask, system=billed, **GREEDY) as stream:
        at_start = (await anext(stream)).message.usage
        usage = (await stream.get_final_message()).usage
    assert at_start == usage.model_copy(update={"output_tokens": 0})
    assert usage.cache_read_input_tokens >= 96
    assert (usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens) == (count.input_tokens, 5)


async def test_thinking_text_and_calls_are_blocks_that_can_be_sent_back(start_apis, qwen):
    apis = await start_apis(model=qwen)
    recited = "<think>Hmm</think>Looking." + call('{"city": "Oslo"}') + "\n" + call('{"city": "Bern"}', "time")
    message = await answer(apis, recited, tools=TOOLS, thinking={"type": "enabled", "budget_tokens": 1024})
    assert message.stop_reason == "tool_use"
    assert blocks(message) == [
        {"type": "thinking", "thinking": "Hmm"},
        text("Looking."),
        {"type": "tool_use", "name": "weather", "input": {"city": "Oslo"}},
        {"type": "tool_use", "name": "time", "input": {"city": "Bern"}},
    ]
    events = [event async for event in await apis.anthropic.messages.create(**ASK, tools=TOOLS, stream=True)]
    outline = [event.type for event in events if event.type != "content_block_delta"]
    assert outline == [
        "message_start",
        *["content_block_start", "content_block_stop"] * 4,
        "message_delta",
        "message_stop",
    ]
    assert len([event for event in events if event.type == "content_block_delta" and event.index == 2]) > 5
    assert blocks(await send_back(apis, message, tools=TOOLS)) == [text("Fine")]

    hidden = await answer(apis, "<think>Hmm ☃</think>Yes", thinking={"type": "adaptive", "display": "omitted"})
    assert blocks(hidden) == [{"type": "thinking", "thinking": ""}, text("Yes")]
    turn = {"role": "assistant", "content": hidden.to_dict()["content"]}
    assert chat_of(messages=[*HI, turn, *HI]).messages[1] == Message("assistant", "Yes", "Hmm ☃")


async def test_thinking_stays_within_its_budget(start_apis, qwen):
    apis = await start_apis(model=qwen)
    apis.recite("<think>" + "a" * 100 + "</think>Yes")
    message = await apis.anthropic.messages.create(**ASK, thinking={"type": "enabled", "budget_tokens": 20}, **GREEDY)
    assert 0 < len(message.content[0].thinking) <= 20
    assert message.content[1].type == "text"


async def test_a_cut_or_malformed_call_is_not_passed_off_as_sound_and_can_be_sent_back(start_apis, qwen):
    apis = await start_apis(model=qwen)
    cases = [
        (call('{"days": 2, "city": "Somewhere far away"}'), 65, "max_tokens"),
        (call("""{"days": 2, 'city': Oslo}"""), 400, "schema_enforcement_failed"),
    ]
    for recited, max_tokens, reason in cases:
        message = await answer(apis, recited, tools=TOOLS, max_tokens=max_tokens)
        assert (message.stop_reason, message.content[0].input) == (reason, {"days": 2})
        assert (await send_back(apis, message, tools=TOOLS)).stop_reason == "end_turn"
    long = {"city": 'A "long" name ☃\n' * 20}
    message = await answer(apis, call(json.dumps(long)), tools=TOOLS, max_tokens=1000)
    assert (message.stop_reason, message.content[0].input) == ("tool_use", long)


async def test_a_call_has_no_value_that_the_model_did_not_finish(start_apis, qwen):
    apis = await start_apis(model=qwen)
    for value in ("12345", "1.2345e9", '"12345"', "[1, 2, 345]", '{"a": 12, "b": "345"}'):
        recited = call(f'{{"days": 2, "n": {value}}}')
        cut_at = recited.index("345") - len("<tool_call>") + 1
        for fields, reason in [
            ({"stop_sequences": ["345"]}, "schema_enforcement_failed"),
            ({"max_tokens": cut_at}, "max_tokens"),
        ]:
            message = await answer(apis, recited, tools=TOOLS, **fields)
            assert (message.stop_reason, message.content[0].input) == (reason, {"days": 2})
    message = await answer(apis, call('{"days": 2, "run": "echo "hi" > f"}'), tools=TOOLS)
    assert (message.stop_reason, message.content[0].input) == ("schema_enforcement_failed", {"days": 2})


async def test_tool_choice_strict_tools_and_output_formats_are_enforced(start_apis, qwen):
    apis, off = await start_apis(model=qwen), {"thinking": {"type": "disabled"}}
    two = call('{"city": "Oslo"}') + "\n" + call('{"city": "Bern"}')
    for choice, names in [
        ({"type": "any", "disable_parallel_tool_use": True}, ["weather"]),
        ({"type": "tool", "name": "time"}, ["time"]),
        ({"type": "none"}, []),
    ]:
        apis.recite(two)
        message = await apis.anthropic.messages.create(**ASK, tools=TOOLS, tool_choice=choice, **off, **GREEDY)
        assert [block.name for block in message.content if block.type == "tool_use"] == names
    strict = await answer(apis, call('{"city": "Rome"}'), tools=[TOOLS[0] | {"strict": True}], **off)
    assert strict.content[0].input["city"] in ("Oslo", "Bern")

    class Verdict(BaseModel):
        fine: bool

    apis.recite("No JSON")
    parsed = await apis.anthropic.messages.parse(**ASK, output_format=Verdict, **off, **GREEDY)
    assert isinstance(parsed.parsed_output, Verdict)


async def test_each_way_to_stop_has_its_reason(apis):
    stopped = await answer(apis, "one, two; three", stop_sequences=["four", "; "])
    assert (blocks(stopped), stopped.stop_reason, stopped.stop_sequence) == ([text("one, two")], "stop_sequence", "; ")
    for recited, content in (("", []), (" \n", [text(" \n")]), (" a ", [text(" a ")])):
        ended = await answer(apis, recited)
        assert (blocks(ended), ended.stop_reason) == (content, "end_turn")
        await send_back(apis, ended)
    warmed = await answer(apis, "one", max_tokens=0)
    assert (warmed.content, warmed.stop_reason, warmed.usage.output_tokens) == ([], "max_tokens", 0)

    nearly_full = {"messages": [user(text("a" * 2000))], "max_tokens": 8000}
    apis.recite("b" * 100)
    cut = await apis.anthropic.messages.create(**ASK | nearly_full)
    assert cut.stop_reason == "model_context_window_exceeded"
    assert cut.usage.input_tokens + cut.usage.output_tokens == 2048


async def test_a_last_message_from_the_assistant_is_carried_on(apis):
    messages = [*HI, {"role": "assistant", "content": "Once upon"}]
    ours = await apis.anthropic.messages.create(**ASK | {"messages": messages, "max_tokens": 8}, **GREEDY)
    theirs = await apis.grpc.chat(messages, continue_final_message=True, max_tokens=8, temperature=0).result()
    assert (ours.content[0].text, ours.usage.input_tokens) == (theirs.text, theirs.usage.prompt_tokens)
    assert chat_of(messages=[*HI, {"role": "assistant", "content": ""}]) == chat_of()


def test_a_history_becomes_the_chat_that_it_means():
    use = {"type": "tool_use", "id": "t1", "name": "weather", "input": {"city": "Oslo"}, "caller": {"type": "direct"}}
    result = {"type": "tool_result", "tool_use_id": "t1", "content": [text("No"), text("signal")], "is_error": True}
    document = {
        "type": "document",
        "title": "Notes",
        "source": {"type": "text", "media_type": "text/plain", "data": "Wet"},
    }
    messages = [
        user(document, text("Weather?") | {"cache_control": {"type": "ephemeral"}}),
        {"role": "system", "content": "Only once", "clear_at": "next_user_message"},
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}]},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hmm", "signature": "theirs"}, use]},
        user(result),
        user(text("Again")),
        {"role": "system", "content": "Hurry", "clear_at": "next_user_message", "output_config": {"effort": "low"}},
    ]
    chat = chat_of(
        messages=messages,
        system="x-anthropic-billing-header: cch=1;\nBe brief.",
        tools=[
            {"type": "web_search_20250305", "name": "web_search"},
            TOOLS[0] | {"input_examples": [{"city": "Bern"}]},
        ],
        thinking={"type": "enabled", "budget_tokens": 2000},
        output_config={"effort": "high"},
    )
    assert chat.messages == [
        Message("system", "Be brief."),
        Message("user", "Notes\nWet\nWeather?"),
        Message("assistant", "", "Hmm", [PastCall("weather", {"city": "Oslo"}, "t1")]),
        Message("tool", "Error: No\nsignal", tool_call_id="t1"),
        Message("user", "Again"),
        Message("system", "Hurry"),
    ]
    assert [(tool.name, "Bern" in tool.description) for tool in chat.tools] == [("weather", True)]
    assert (chat.thinking, chat.thinking_budget, chat.reasoning_effort) == (True, 2000, "low")


async def test_what_an_agent_sends_by_default_changes_nothing(apis):
    ask = ASK | GREEDY | {"max_tokens": 8}
    plain = await apis.anthropic.messages.create(**ask)
    dressed = await apis.anthropic.beta.messages.create(
        **ask,
        betas=["context-management-2025-06-27"],
        metadata={"user_id": "u"},
        cache_control={"type": "ephemeral"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        tools=[{"type": "web_search_20250305", "name": "web_search"}],
        service_tier="auto",
        thinking={"type": "adaptive"},
        output_config={"effort": "high"},
    )
    assert (blocks(dressed), dressed.context_management.applied_edits) == (blocks(plain), [])


async def test_models_are_listed_in_the_shape_of_the_client_that_asks(apis):
    (card,) = [model async for model in apis.anthropic.models.list()]
    assert anthropic.types.ModelInfo.model_validate(card.to_dict()).max_input_tokens == 2048
    assert (await apis.anthropic.beta.models.retrieve("tiny")).display_name == "tiny"
    assert (await apis.openai.models.retrieve("tiny")).object == "model"


BAD = [
    ({"max_tokens": None}, "max_tokens: Field required"),
    ({"max_tokens": -1}, "max_tokens should be greater"),
    ({"temperature": 9}, "temperature should be less"),
    ({"stop_sequences": "x"}, "stop_sequences should be a valid list"),
    ({"messages": []}, "at least 1"),
    ({"messages": [5]}, "messages.0"),
    ({"messages": [{"role": "tool", "content": "x"}]}, "'tool'"),
    ({"messages": [{"role": ["user"], "content": "x"}]}, "messages.0"),
    ({"messages": [{"role": "system", "content": ""}]}, "a chat needs"),
    ({"messages": [user(IMAGE)]}, "tiny takes no images"),
    ({"messages": [user({"type": ["text"]})]}, "is not supported here"),
    ({"messages": [user({"type": "tool_result", "tool_use_id": "t", "content": [IMAGE]})]}, "tiny takes no images"),
    ({"messages": [user({"type": "tool_use", "id": "t", "name": "f"})]}, "type tool_use is not supported here"),
    ({"messages": [user({"type": "document", "source": IMAGE["source"]})]}, "'base64'"),
    (
        {"messages": [user({"type": "document", "source": {"type": "text"}, "citations": {"enabled": True}})]},
        "citations",
    ),
    ({"messages": [{"role": "assistant", "content": [{"type": "thinking", "signature": "kvbaton.1.é"}]}]}, "signature"),
    ({"system": [IMAGE]}, "type image"),
    ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "not bash_20250124"),
    ({"tools": [{"name": "f"}]}, "input_schema"),
    ({"tools": [{"type": "web_search_20250305", "name": "s"}], "tool_choice": {"type": "tool", "name": "s"}}, "'s'"),
    ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, "needs a name"),
    ({"mcp_servers": [{"type": "url", "name": "m"}]}, "mcp_servers is not supported"),
    ({"output_config": {"task_budget": {"total": 5}}}, "task_budget is not supported"),
    ({"messages": [user(text("a" * 3000))]}, "prompt is too long: the prompt has 30"),
]


async def test_a_bad_request_is_a_400_that_names_the_cause(apis):
    for fields, cause in BAD:
        reply = await apis.http.post("/v1/messages", json=ASK | {"stream": True} | fields)
        body = reply.json()
        assert (reply.status_code, body["type"], body["error"]["type"]) == (400, "error", "invalid_request_error")
        assert cause in body["error"]["message"]
        assert body["request_id"] == reply.headers["request-id"]
    counted = await apis.anthropic.messages.count_tokens(model="tiny", messages=[user(text("a" * 3000))])
    assert counted.input_tokens > 3000


async def test_every_error_has_the_shape_of_this_api(start_apis):
    apis = await start_apis(api_key=["right"], request_timeout_seconds=1.5)
    client = apis.anthropic.with_options(api_key="right")
    for attempt, status, kind in [
        (lambda: apis.anthropic.messages.create(**ASK), 401, "authentication_error"),
        (lambda: apis.anthropic.models.list(), 401, "authentication_error"),
        (lambda: client.models.retrieve("other"), 404, "not_found_error"),
        (lambda: client.messages.create(**ASK | {"model": "other"}), 404, "not_found_error"),
        (lambda: client.messages.batches.list(), 404, "not_found_error"),
        (lambda: client.messages.create(**ASK, system=" " * (16 << 20)), 413, "request_too_large"),
    ]:
        with pytest.raises(anthropic.APIStatusError) as caught:
            await attempt()
        error = caught.value
        assert (error.status_code, error.body["error"]["type"]) == (status, kind)
        assert error.request_id == error.body["request_id"]

    apis.recite("abc")
    apis.cluster.workers[1].gate.allow(0)
    with pytest.raises(anthropic.APIStatusError, match="request_timeout_seconds") as caught:
        async with client.messages.stream(**ASK) as stream:
            await stream.get_final_message()
    assert (stream.current_message_snapshot.content[0].text, caught.value.type) == ("a", "timeout_error")

    for code, expected in {
        "RESOURCE_EXHAUSTED": (429, "rate_limit_error"),
        "UNAVAILABLE": (529, "overloaded_error"),
    }.items():
        response = error_response("/v1/messages", KvbatonError(StatusCode[code], "why", 3), "id", anthropic=True)
        assert (response.status_code, json.loads(response.body)["error"]["type"]) == expected
        assert response.headers["retry-after"] == "3"
