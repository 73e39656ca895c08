"""Bad input gets a quick 4xx that names the cause, and a lost client or a failure never passes for an answer."""

import asyncio
import gzip
import json

import ollama
import openai
import pytest
from grpc import StatusCode

from kvbaton import KvbatonError
from router.api.http.errors import error_response
from tests.support.waiting import assert_idle, eventually

HI = [{"role": "user", "content": "hi"}]
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
LIMIT = 16 << 20


def tool(name="f", **fields):
    return {"type": "function", "function": {"name": name, **fields}}


def schema(definition):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": definition}}}


BAD_CHATS = [
    ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "should be inline"),
    ({"messages": [{"role": "user", "content": [{"type": "file", "file": {}}]}]}, "not file"),
    ({"messages": []}, "from 1 to 10000 messages"),
    ({"messages": HI * 10_001}, "at most 10000"),
    ({"messages": "hi"}, "messages should be a valid list"),
    ({"messages": [5]}, "messages.0 should be an object"),
    ({"messages": [{"role": "user", "content": 5}]}, "messages.0.content should be"),
    ({"messages": [{"role": "assistant", "tool_calls": [tool(arguments="{" * 40_000)]}]}, "40000 characters"),
    ({"temperature": "hot"}, "temperature should be a valid number"),
    ({"temperature": 10**400}, "temperature should be"),
    ({"max_tokens": 10**400}, "max_tokens should be less than"),
    ({"max_tokens": True}, "max_tokens should be a valid integer"),
    ({"max_completion_tokens": 0}, "max_completion_tokens should be greater"),
    ({"top_k": 2**40}, "top_k should be less than"),
    ({"seed": 2**64}, "seed should be less than"),
    ({"stream": "yes"}, "stream should be a valid boolean"),
    ({"stop": [1]}, "stop.0 should be a valid string"),
    ({"logit_bias": {"x": 1}}, "logit_bias.x"),
    ({"logit_bias": dict.fromkeys(range(1025), 1)}, "at most 1024"),
    ({"top_logprobs": 2}, "needs logprobs"),
    ({"modalities": ["audio"]}, "modalities is not supported"),
    ({"functions": [{"name": "f"}]}, "functions is not supported"),
    ({"temprature": 0}, "temprature is not supported"),
    ({"typical_p": 0.9}, "typical_p is not supported"),
    ({"max_tokens": -2}, "max_tokens should be greater"),
    ({"messages": [HI[0] | {"audio": {"id": "a"}}]}, "messages.0.audio is not supported"),
    ({"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, "function_call is not supported"),
    ({"messages": [{"role": "user", "parts": [{"text": "hi"}]}]}, "text in content, not in parts"),
    ({"tools": [tool(input_schema={"type": "object"})]}, "input_schema is not supported"),
    ({"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [tool()]}}}, "allows 'f'"),
    ({"guided_json": {"type": "null"}} | schema({}), "not both"),
    ({"add_generation_prompt": False}, "add_generation_prompt must be"),
    ({"continue_final_message": True}, "the assistant's"),
    ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set chat_template"),
    ({"tools": [tool(f"f{number}") for number in range(513)]}, "at most 512"),
    ({"tools": [tool(), tool()]}, "more than one tool called f"),
    ({"tools": [tool('a"b')]}, "a tool's name"),
    ({"tools": [tool(parameters={"type": "array"})]}, "of type object"),
    ({"tools": [tool(description="x" * (1 << 20))]}, "the limit is 1048576"),
    ({"tools": [{"type": "custom", "custom": {}}]}, "not custom"),
    ({"tools": [tool()], "tool_choice": tool("g")}, "not among the tools"),
    ({"tool_choice": "required"}, "no tools"),
    ({"tool_choice": ["auto"]}, "tool_choice must be"),
    ({"response_format": {"type": "xml"}}, "response_format.type should be"),
    ({"response_format": {"type": "json_schema"}}, "needs json_schema"),
    (schema({"description": "x" * (1 << 20)}), "the limit is 1048576"),
    (schema({}) | {"ignore_eos": True}, "ignore_eos cannot be used with"),
]
BAD_OTHERS = [
    (COMPLETE, {}, "prompt: Field required"),
    (COMPLETE, {"prompt": []}, "the prompt is empty"),
    (COMPLETE, {"prompt": [1, "a"]}, "should be a valid integer"),
    (COMPLETE, {"prompt": [2**70]}, "should be less than"),
    (COMPLETE, {"prompt": ["a"] * 129}, "limit of 128 prompts"),
    (COMPLETE, {"prompt": ["a"] * 9, "n": 128}, "limit of 1024 choices"),
    (COMPLETE, {"prompt": " " * 40_000}, "16 for each of the context's 2048 tokens"),
    (COMPLETE, {"prompt": "a", "suffix": "b"}, "suffix is not supported"),
    (COMPLETE, {"prompt": "a", "best_of": 2}, "best_of is not supported"),
    (COMPLETE, {"prompt": "a", "prompt_logprobs": 0, "stream": True}, "prompt_logprobs cannot be streamed"),
    (COMPLETE, {"prompt": [[999999], [1]], "echo": True, "n": "x"}, "n should be"),
    ("/tokenize", {}, "either prompt or messages"),
    ("/tokenize", {"prompt": "a" * 270_000}, "limit of 262144 tokens"),
    ("/detokenize", {"tokens": [1] * 270_000}, "limit of 262144 tokens"),
    ("/detokenize", {"tokens": [258]}, "ids go from 0 to 257"),
    ("/api/chat", {"messages": [HI[0] | {"images": ["AA=="]}]}, "tiny takes no images"),
    ("/api/chat", {"messages": HI, "think": True}, "does not support thinking"),
    ("/api/chat", {"messages": HI, "format": "yaml"}, "format should be"),
    ("/api/chat", {"messages": HI, "options": {"mirostat": 2}}, "options.mirostat is not supported"),
    ("/api/generate", {"prompt": "a", "context": [1]}, "context is not supported"),
    ("/api/generate", {"prompt": "a", "raw": True, "system": "b"}, "raw is set"),
]
BAD_BYTES = [
    (b"", "not valid JSON"),
    (b"[]", "must be a JSON object"),
    ('{"prompt": "a"}'.encode("utf-16"), "not valid JSON in UTF-8"),
    (rb'{"prompt": "\ud8"}', "not valid JSON"),
    (b'{"prompt": "a", "temperature": NaN}', "not valid JSON"),
    (b'{"prompt": "a", "temperature": 1e999}', "finite number"),
    (b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}", "not valid JSON"),
    (
        b'{"prompt": "a", "response_format": {"type": "json_schema", "json_schema": {"schema": {"const": 1e999}}}}',
        "too large",
    ),
    (b'{"metadata": ' + b"[" * 100 + b"]" * 100 + b"}", "limit of 100 levels"),
    (b"[" * 200_000, "limit of 100 levels"),
    (b'{"prompt": [' + b"1," * 1_000_000 + b"1]}", "limit of 1000000 JSON values"),
    (b'{"prompt": [' + b"[]," * 250_000 + b"1]}", "limit of 250000 fields, objects and arrays"),
]


def refusal(response):
    error = response.json()["error"]
    return response.status_code, error if response.url.path.startswith("/api/") else error["message"]


async def test_a_bad_request_is_a_400_that_names_the_cause(apis):
    chats = [(CHAT, {"messages": HI, "stream": True} | body, cause) for body, cause in BAD_CHATS]
    requests = [(path, json.dumps(body), cause) for path, body, cause in chats + BAD_OTHERS]
    for path, body, cause in requests + [(COMPLETE, *bad) for bad in BAD_BYTES]:
        status, message = refusal(await apis.http.post(path, content=body))
        assert (status, cause in message) == (400, True), (cause, message)
    assert [worker.loop.stats.steps for worker in apis.cluster.workers] == [0, 0]


async def test_brackets_and_quotes_inside_strings_are_not_nesting(apis):
    text = '\\"[{' * 300 + "\\"
    body = b"\xef\xbb\xbf" + json.dumps({"model": "tiny", "prompt": text, "add_special_tokens": False}).encode()
    assert (await apis.http.post("/tokenize", content=body)).json()["tokens"] == list(text.encode())


async def test_a_body_past_the_limit_is_refused_however_it_is_sent(apis):
    async def in_chunks():
        for _ in range(17):
            yield b" " * (1 << 20)

    too_large = (413, "the body is larger than the limit of 16 MiB")
    zipped = {"content-encoding": "gzip"}
    assert refusal(await apis.http.post("/api/chat", content=in_chunks())) == too_large
    assert refusal(await apis.http.post(CHAT, content=gzip.compress(b" " * (LIMIT + 1)), headers=zipped)) == too_large
    assert refusal(await apis.http.post(CHAT, content=b"{}", headers=zipped))[0] == 400
    assert refusal(await apis.http.post(CHAT, content=b"{}", headers={"content-encoding": "br"}))[0] == 415
    small = await apis.http.post("/tokenize", content=gzip.compress(b'{"prompt": "a"}'), headers=zipped)
    assert small.json()["count"] == 2

    reader, writer = await send_head(apis, CHAT, LIMIT + 1)  # and none of the body
    assert b" 413 " in await reader.readline()
    writer.close()


async def send_head(apis, path, length):
    reader, writer = await asyncio.open_connection(apis.http.base_url.host, apis.http.base_url.port)
    writer.write(f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {length}\r\n\r\n".encode())
    return reader, writer


async def test_a_closed_socket_stops_the_work_at_any_stage(apis):
    cluster, long = apis.cluster, {"max_tokens": 1000, "ignore_eos": True}
    requests = [
        (CHAT, {"messages": HI} | long),
        (CHAT, {"messages": HI, "stream": True} | long),
        (COMPLETE, {"prompt": ["a", "b"]} | long),
        ("/api/generate", {"prompt": "a", "stream": False, "options": {"temperature": 0}}),
    ]
    for held in cluster.workers:  # before the first token, and after it
        for path, request in requests:
            held.gate.allow(0)
            body = json.dumps(request).encode()
            _, writer = await send_head(apis, path, len(body))
            writer.write(body)
            await eventually(lambda held=held: held.gate.waiting)
            writer.close()
            await eventually(lambda held=held: not cluster.dispatcher.active_requests and not held.loop._listeners)
            steps = held.loop.stats.steps
            held.gate.allow()
            await assert_idle(apis.grpc)
            assert held.loop.stats.steps <= steps + 1


async def test_a_failure_in_mid_stream_is_an_error_and_not_a_finish(start_apis):
    apis = await start_apis(request_timeout_seconds=1.5)
    apis.recite("abc")
    apis.cluster.workers[1].gate.allow(0)

    async def through_openai():
        stream = await apis.openai.chat.completions.create(model="tiny", messages=HI, stream=True)
        assert (await anext(stream)).choices[0].finish_reason is None
        with pytest.raises(openai.APIError, match="request_timeout_seconds"):
            await anext(stream)

    async def through_ollama():
        stream = await apis.ollama.chat("tiny", HI, stream=True)
        assert (await anext(stream)).done is False
        with pytest.raises(ollama.ResponseError, match="request_timeout_seconds"):
            await anext(stream)

    *_, whole = await asyncio.gather(through_openai(), through_ollama(), apis.http.post(CHAT, json={"messages": HI}))
    assert whole.status_code == 504


def test_each_status_has_its_http_code_in_the_shape_of_the_path():
    for code, status in {
        "UNAUTHENTICATED": 401,
        "RESOURCE_EXHAUSTED": 429,
        "UNAVAILABLE": 503,
        "INTERNAL": 500,
    }.items():
        ours, theirs = (error_response(path, KvbatonError(StatusCode[code], "why")) for path in (CHAT, "/api/chat"))
        assert (ours.status_code, json.loads(ours.body)["error"]["message"]) == (status, "why")
        assert (theirs.status_code, json.loads(theirs.body)) == (status, {"error": "why"})
