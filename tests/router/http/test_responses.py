"""The Responses API, through OpenAI's own package."""

import json

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, Field, TypeAdapter

from kvbaton_core.errors import invalid
from kvbaton_core.results import Chunk, Timings, ToolCall, Usage
from router.api.http.responses.answers import ResponsesFormatter
from router.api.http.responses.requests import ResponsesBody
from router.errors import ContextError
from tests.support.waiting import eventually

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Bern"]}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "description": "Today's.", "parameters": CITY}
CLOCK = {"type": "function", "name": "clock"}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: A"}}
EVENT = TypeAdapter(ResponseStreamEvent)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def events_in(stream):
    """Checks the framing and the numbering, and returns the events."""
    blocks = [block.split("\n") for block in stream.split("\n\n") if block.startswith("event: ")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in blocks]
    assert [name for name, _ in blocks] == [f"event: {event['type']}" for event in events]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def kinds_of(events):
    kinds = [event["type"].removeprefix("response.") for event in events]
    return [kind for kind, before in zip(kinds, [None, *kinds], strict=False) if kind != before]


def without_ids(output):
    return [{key: value for key, value in item.items() if key not in ("id", "call_id")} for item in output]


def chat_of(**fields):
    body = ResponsesBody.model_validate(fields)
    return body.convert(body.input, 0)[0].chat


def formatted(parts, **fields):
    """Returns the events for chunks with these fields."""
    body = ResponsesBody.model_validate({"input": "hi"} | fields)
    formatter = ResponsesFormatter({"id": "resp_0", "created_at": 0}, body.convert(body.input, 0)[1], False)
    last = Chunk("0", 0, "", [0], [], "stop", Usage(1, 1, 0, 2), Timings(*[0] * 13, "", "", ""))
    chunks = [Chunk("0", 0, **{"text": "", "token_ids": [0]} | part) for part in parts]
    return events_in(b"".join(map(formatter.format_chunk, [*chunks, last])).decode())


async def test_an_answer_is_the_one_that_chat_completions_give(apis):
    options = {"model": "tiny", "temperature": 0.8, "top_logprobs": 2, "extra_body": {"seed": 3, "ignore_eos": True}}
    messages = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Name a river. " * 5}]
    chat = await apis.openai.chat.completions.create(messages=messages, max_tokens=12, logprobs=True, **options)
    await apis.cluster.index_catches_up()
    asked = {"instructions": "Be kind.", "input": messages[1]["content"]}
    raw = await apis.openai.responses.with_raw_response.create(max_output_tokens=12, **asked, **options)
    answer = Response.model_validate(raw.http_response.json())

    assert answer.output_text == chat.choices[0].message.content
    assert (answer.status, answer.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (answer.id, answer.store) == (f"resp_{raw.headers['x-request-id']}", False)
    logprobs, expected = answer.output[0].content[0].logprobs, chat.choices[0].logprobs.content
    assert [(each.bytes, len(each.top_logprobs)) for each in logprobs] == [(each.bytes, 2) for each in expected]
    assert [each.logprob for each in logprobs] == pytest.approx([each.logprob for each in expected], abs=1e-3)
    assert (answer.usage.input_tokens, answer.usage.output_tokens) == (chat.usage.prompt_tokens, 12)
    assert answer.usage.input_tokens_details.cached_tokens == answer.timings["cache_n"] > 0
    assert (await apis.openai.responses.input_tokens.count(**asked)).input_tokens == chat.usage.prompt_tokens


async def test_a_stream_builds_the_whole_response_and_it_can_be_sent_back(start_apis, qwen):
    apis = await start_apis(model=qwen)
    apis.recite(f"<think>Hmm.</think>\n\nUn café.\n{call('weather', city='Oslo')}\n{call('clock')}")
    include = ["reasoning.encrypted_content", "message.output_text.logprobs"]
    asked = {"model": "tiny", "input": "hi", "tools": [WEATHER, CLOCK], "include": include, "store": False}
    whole = (await apis.http.post("/v1/responses", json=asked)).json()
    events = events_in((await apis.http.post("/v1/responses", json=asked | {"stream": True})).text)

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    thought, text = (
        item("content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done")
        for kind in ("reasoning_text", "output_text")
    )
    calls = 2 * item("function_call_arguments.delta", "function_call_arguments.done")
    assert kinds_of(events) == ["created", "in_progress", *thought, *text, *calls, "completed"]
    for event in events:
        EVENT.validate_python(event)
    output = events[-1]["response"]["output"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == output
    assert without_ids(output) == without_ids(whole["output"])
    deltas = ["".join(event.get("delta", "") for event in events if event.get("item_id") == i["id"]) for i in output]
    assert deltas == ["Hmm.", "Un café.", '{"city": "Oslo"}', "{}"]
    assert bytes(byte for entry in output[1]["content"][0]["logprobs"] for byte in entry["bytes"]).decode() == deltas[1]
    assert whole["usage"]["output_tokens_details"]["reasoning_tokens"] == len(["<think>", *"Hmm."])

    async with apis.openai.responses.stream(**asked) as stream:
        final = await stream.get_final_response()
    results = [{"type": "function_call_output", "call_id": each.call_id, "output": "ok"} for each in final.output[2:]]
    history = [{"role": "user", "content": "hi"}, *(each.model_dump() for each in final.output), *results]
    _, said, first, second = chat_of(input=history).messages
    assert (said.reasoning, said.content, [each.name for each in said.tool_calls]) == (
        "Hmm.",
        "Un café.",
        ["weather", "clock"],
    )
    assert [each.id for each in said.tool_calls] == [first.tool_call_id, second.tool_call_id]
    history[1] = {"type": "reasoning", "summary": [], "encrypted_content": final.output[0].encrypted_content}
    assert chat_of(input=history).messages[1] == said
    assert chat_of(input=[*history, history[0]], reasoning={"context": "current_turn"}).messages[1].reasoning == ""
    apis.recite("Rain.")
    assert (await apis.openai.responses.create(**asked | {"input": history})).output_text == "Rain."


async def test_schemas_and_the_choice_of_tool_are_enforced(start_apis, qwen):
    class River(BaseModel):
        length_km: int = Field(ge=1, le=9)

    apis = await start_apis(model=qwen)
    apis.recite("Nothing that a schema allows.")
    asked = {"model": "tiny", "input": "hi", "temperature": 0, "reasoning": {"effort": "none"}}
    assert 1 <= (await apis.openai.responses.parse(text_format=River, **asked)).output_parsed.length_km <= 9

    digit = {"type": "custom", "name": "digit", "format": {"type": "grammar", "syntax": "regex", "definition": "[5-7]"}}
    tools = [CLOCK, digit, {"type": "namespace", "name": "sky", "tools": [WEATHER]}, {"type": "web_search"}]
    asked |= {"tools": tools, "parallel_tool_calls": False}
    only_sky = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "namespace", "name": "sky"}]}
    for choice in (only_sky, {"type": "function", "name": "sky.weather"}):
        answer = await apis.openai.responses.create(tool_choice=choice, **asked)
        (made,) = answer.output
        assert (made.namespace, made.name) == ("sky", "weather")
        assert json.loads(made.arguments)["city"] in ("Oslo", "Bern")
    assert [tool.type for tool in answer.tools] == ["function", "custom", "namespace"]
    (made,) = (await apis.openai.responses.create(tool_choice={"type": "custom", "name": "digit"}, **asked)).output
    assert (made.type, made.input in ("5", "6", "7")) == ("custom_tool_call", True)


@given(st.text(), st.booleans(), st.integers(1, 9))
def test_a_custom_tool_gets_its_text_however_the_arguments_are_cut(text, ascii_only, size):
    arguments = json.dumps({"input": text}, ensure_ascii=ascii_only)
    pieces = [ToolCall(0, arguments=arguments[start : start + size]) for start in range(0, len(arguments), size)]
    events = formatted([{"tool_calls": [piece]} for piece in (ToolCall(0, "c", "patch"), *pieces)], tools=[PATCH])
    (made,) = events[-1]["response"]["output"]
    assert made["input"] == "".join(event.get("delta", "") for event in events) == text
    assert chat_of(input=[made]).messages[0].tool_calls[0].arguments == {"input": text}


@pytest.mark.parametrize("arguments", ['{"patch": "a"}', '{"why": "b", "input": "a"}'])
def test_a_custom_tool_gets_its_text_under_another_name_or_beside_others(arguments):
    events = formatted([{"tool_calls": [ToolCall(0, "c", "patch", arguments)]}], tools=[PATCH])
    assert (events[-1]["response"]["output"][0]["input"], events[-1]["type"]) == ("a", "response.completed")


async def test_a_cut_or_malformed_call_is_incomplete_and_never_done(start_apis, qwen):
    apis = await start_apis(model=qwen)
    search = {"type": "tool_search", "execution": "client"}
    command, opening = call("patch", input="list /tmp/x/build"), '<tool_call>\n{"name": "patch", "arguments": '
    for recited, fields in [
        (opening + '{"input": "echo "hi" > f"}}\n</tool_call>', {}),
        (opening + '{"input": "list /tmp/', {}),
        (call("patch", input=5), {}),
        (call("patch", verb="list", path="/tmp"), {}),
        (command, {"stop": "x/b"}),
        (command, {"max_output_tokens": 52}),
        (call("weather", days=12345), {"stop": "345"}),
        (call("weather", days=12345), {"max_output_tokens": 46}),
        (call("tool_search", query="sky"), {"stop": "ky"}),
    ]:
        apis.recite(recited)
        asked = {"input": "hi", "tools": [PATCH, WEATHER, search], "stream": True} | fields
        events = events_in((await apis.http.post("/v1/responses", json=asked)).text)
        response = Response.model_validate(events[-1]["response"] | {"tools": []})
        (made,) = response.output
        assert (response.status, made.status, made.type.endswith("_call")) == ("incomplete", "incomplete", True)
        assert not getattr(made, "input", "")
        assert not [kind for kind in kinds_of(events) if kind.endswith(".done")]
        assert bool(response.incomplete_details.reason) == ("max_output_tokens" in fields)
    apis.recite(command + "END")
    stopped = await apis.openai.responses.create(input="hi", tools=[PATCH], extra_body={"stop": "END"})
    assert (stopped.status, stopped.output[0].input) == ("completed", "list /tmp/x/build")


def test_tools_that_a_client_finds_or_adds_can_be_called():
    search = {"type": "tool_search", "execution": "client"}
    events = formatted([{"tool_calls": [ToolCall(0, "c", "tool_search", '{"query": "sky"}')]}], tools=[search])
    (made,) = events[-1]["response"]["output"]
    assert (made["type"], made["arguments"]) == ("tool_search_call", {"query": "sky"})

    sky = {"type": "namespace", "name": "sky", "description": "Above us.", "tools": [WEATHER]}
    found = {"type": "tool_search_output", "call_id": "c", "tools": [sky]}
    added = {"type": "additional_tools", "role": "developer", "tools": [PATCH, sky]}
    chat = chat_of(input=[added, made, found], tools=[search])
    assert [tool.name for tool in chat.tools] == ["tool_search", "patch", "sky__weather"]
    assert "start: A" in str(chat.tools[1].parameters)
    assert "Above us." in chat.tools[2].description
    assert "sky__weather" in chat.messages[-1].content


@pytest.mark.parametrize(
    ("parts", "kinds"),
    [
        ([], ["message"]),
        ([{"text": " "}], ["message"]),
        ([{"reasoning": "Hm"}], ["reasoning", "message"]),
        ([{"text": "\n"}, {"tool_calls": [ToolCall(0, "c", "f")]}, {"text": "\n"}], ["function_call"]),
        (
            [{"tool_calls": [ToolCall(0, "c", "f", "{")]}, {"text": "So", "tool_calls": [ToolCall(0, arguments="}")]}],
            ["function_call", "message"],
        ),
    ],
)
def test_a_turn_ends_with_a_message_or_a_call_and_has_no_blank_message_beside_one(parts, kinds):
    assert [item["type"] for item in formatted(parts)[-1]["response"]["output"]] == kinds


def test_bookkeeping_changes_nothing_and_verbosity_is_put_in_words():
    plain = chat_of(input="hi", tools=[CLOCK])
    message = {"type": "message", "id": 7, "role": "user", "content": [{"type": "input_text", "text": "hi", "a": 1}]}
    from_elsewhere = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "gAAAA"}
    extras = {"client_metadata": {"a": "b"}, "prompt_cache_key": "k", "reasoning": {"summary": "auto"}, "top_p": None}
    extras |= {"background": False, "truncation": "disabled", "text": {"verbosity": "medium"}, "metadata": {"a": "b"}}
    tools = [CLOCK | {"defer_loading": True}, {"type": "web_search", "external_web_access": False}]
    tools += [{"type": "web_search_2025_08_26"}, {"type": "web_search_preview_2025_03_11"}]
    assert chat_of(input=[message, from_elsewhere], tools=tools, **extras) == plain
    assert not ResponsesBody.model_validate({"seed": -1}).model_fields_set
    assert "brief" in chat_of(input="hi", text={"verbosity": "low"}).messages[0].content


async def test_what_cannot_be_honoured_is_refused_by_name(apis):
    image = {"type": "input_image", "image_url": "data:,"}
    for fields, param, named in [
        ({"background": True}, "background", "background"),
        ({"max_tool_calls": 2}, "max_tool_calls", "max_tool_calls"),
        ({"conversation": "conv_1"}, "conversation", "conversation"),
        ({"prompt": {"id": "p"}}, "prompt", "prompt"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode", "mode"),
        ({"input": []}, "input", "input"),
        ({"input": [7]}, "input.0", "object"),
        ({"input": [{"role": "human", "content": "hi"}]}, "input.0.role", "human"),
        ({"input": [{"role": "user", "content": [image]}]}, "input.0.content.0.image_url", "inline"),
        ({"input": [{"type": "function_call_output", "output": [image]}]}, "input.0.output.0.image_url", "inline"),
        ({"input": [{"role": "user", "parts": ["hi"]}]}, "input.0", "parts"),
        ({"input": [{"role": "assistant", "tool_calls": [{}]}]}, "input.0.tool_calls", "tool_calls"),
        ({"input": [{"type": "compaction"}]}, "input.0", "compaction"),
        ({"input": [{"type": "reasoning", "encrypted_content": "kvbaton.1.é"}]}, None, "encrypted_content"),
        ({"reasoning": {"effort": "banana"}}, "reasoning_effort", "banana"),
        ({"min_tokens": 9, "max_output_tokens": 1}, "min_tokens", "9"),
        ({"input": [{"id": "msg_1"}]}, "input", "stored_responses"),
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stored_responses"),
        ({"tools": [{"type": "file_search"}]}, "tools.0", "file_search"),
        ({"tools": [{"type": "function", "function": CLOCK}]}, "tools.0.function", "function"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice", "web_search"),
        ({"tools": [CLOCK], "tool_choice": WEATHER}, "tool_choice", "not among"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "schema"),
        ({"max_output_tokens": 0}, "max_output_tokens", "1"),
        ({"temperature": 9}, "temperature", "2"),
    ]:
        answer = await apis.http.post("/v1/responses", json={"input": "hi", "stream": True} | fields)
        error = answer.json()["error"]
        assert (answer.status_code, error["param"], named in error["message"]) == (400, param, True), error
    none_allowed = {"type": "allowed_tools", "tools": []}
    hidden = json.dumps({"input": "hi", "tool_choice": none_allowed, "tools": [CLOCK | {"parameters": {"a": 1.5}}]})
    answer = await apis.http.post("/v1/responses", content=hidden.replace("1.5", "1e999"))
    assert (answer.status_code, "tools has a number too large" in answer.text) == (400, True)
    with pytest.raises(openai.NotFoundError, match="stored_responses"):
        await apis.openai.responses.retrieve("resp_" + "0" * 24)


async def test_a_full_context_is_an_error_unless_old_turns_may_be_dropped(apis):
    def turns(first, count):
        numbers = range(first, count)
        return [{"role": role, "content": f"{n:100}"} for n in numbers for role in ("assistant", "user")][1:]

    def create(items, **fields):
        fields |= {"instructions": "Be kind.", "temperature": 0, "max_output_tokens": 8}
        return apis.openai.responses.create(input=items, **fields)

    with pytest.raises(openai.BadRequestError) as refusal:
        await create(turns(0, 22), stream=True)
    assert refusal.value.code == "context_length_exceeded"
    cut = await create(turns(0, 22), truncation="auto")
    context = apis.cluster.dispatcher.model.context_len
    assert context // 3 < cut.usage.input_tokens <= context - 8
    counts = [
        await apis.openai.responses.input_tokens.count(input=turns(n, 22), instructions="Be kind.") for n in range(22)
    ]
    kept = turns([count.input_tokens for count in counts].index(cut.usage.input_tokens), 22)
    assert (await create(kept)).output_text == cut.output_text
    assert (await create(kept, truncation="auto")).usage.input_tokens == cut.usage.input_tokens
    await apis.cluster.index_catches_up()
    later = await create(turns(0, 23), truncation="auto")
    assert later.usage.input_tokens_details.cached_tokens > cut.usage.input_tokens - 32
    with pytest.raises(openai.BadRequestError, match="context holds"):
        await create("a" * context, truncation="auto")


async def test_a_failure_in_a_stream_ends_it_as_failed(start_apis):
    apis = await start_apis(max_tries=1)
    apis.recite("A long answer.")
    decode = apis.cluster.workers[1]
    decode.gate.allow(2)
    stream = await apis.openai.responses.create(input="hi", stream=True)
    await eventually(lambda: decode.gate.waiting)
    await decode.stop()
    events = events_in((await stream.response.aread()).decode())
    assert kinds_of(events)[-3:] == ["output_text.delta", "error", "failed"]
    failed = events[-1]["response"]
    assert (failed["status"], failed["error"]["message"]) == ("failed", events[-2]["message"])
    assert failed["output"][0]["status"] == "incomplete"


@pytest.mark.parametrize(
    ("error", "code"), [(ContextError("full"), "context_length_exceeded"), (invalid("bad"), "invalid_prompt")]
)
def test_a_failure_before_the_first_token_is_a_whole_stream(error, code):
    events = events_in(ResponsesFormatter({"id": "resp_0"}, None, False).format_error(error).decode())
    assert kinds_of(events) == ["created", "in_progress", "error", "failed"]
    assert events[-2]["code"] == events[-1]["response"]["error"]["code"] == code
