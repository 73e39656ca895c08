"""Cache hints, as the official clients send them, become the time for which a worker is asked to keep a prompt."""

import math

import pytest

from kvbaton import KvbatonError
from kvbaton_core.tiers.cache import WorkerCache

MINUTE, HOUR, DAY = 60, 3600, 86_400
BRIEFLY, FOR_AN_HOUR = ({"cache_control": {"type": "ephemeral"} | ttl} for ttl in ({}, {"ttl": "1h"}))
HI = [{"role": "user", "content": "Hi"}]
ODD_VALUES = ["", "forever", -1, True, [], [{}], {}, {"ttl": 5}, {"ttl": "9" * 5000, "mode": []}, {"type": {}}]


@pytest.fixture
async def apis(start_apis, qwen, monkeypatch):
    apis = await start_apis(model=qwen)
    apis.kept = []
    start = WorkerCache.start

    def note(cache, job, command):
        apis.kept.append(job.keep_seconds)
        start(cache, job, command)

    monkeypatch.setattr(WorkerCache, "start", note)
    return apis


def said(kind="text", **hint):
    return [{"role": "user", "content": [{"type": kind, "text": "Hi"} | hint]}]


def point(**ttl):
    return {"prompt_cache_breakpoint": {"mode": "explicit"} | ttl}


async def test_anthropic(apis):
    def after_call(arguments, *result):
        call = {"type": "tool_use", "id": "1", "name": "f", "input": arguments}
        answer = {"type": "tool_result", "tool_use_id": "1", "content": list(result)}
        return [*HI, {"role": "assistant", "content": [call]}, {"role": "user", "content": [answer]}]

    tool, text = {"name": "f", "input_schema": {"type": "object"}}, {"type": "text", "text": "Hi"}
    cases = [
        ({}, 0),
        (BRIEFLY, 5 * MINUTE),
        ({"system": [text | FOR_AN_HOUR], "messages": said(**BRIEFLY)}, HOUR),
        ({"tools": [tool | BRIEFLY]}, 5 * MINUTE),
        ({"messages": after_call({}, text | FOR_AN_HOUR)}, HOUR),
        ({"messages": after_call(FOR_AN_HOUR, text), "tools": [tool | {"input_schema": FOR_AN_HOUR}]}, 0),
        ({"cache_control": {"type": "ephemeral", "ttl": "1e999h"}}, DAY),
        ({"cache_control": {"type": "ephemeral", "ttl": "a while"}}, 5 * MINUTE),
    ]
    for fields, _ in cases:
        await apis.anthropic.messages.create(**{"model": "tiny", "max_tokens": 1, "messages": HI} | fields)
    assert apis.kept == [seconds for _, seconds in cases]


async def test_openai(apis):
    explicit = {"prompt_cache_options": {"mode": "explicit"}}
    everywhere = [
        ({}, 0),
        ({"prompt_cache_key": "a"}, 5 * MINUTE),
        ({"prompt_cache_retention": "in_memory"}, 5 * MINUTE),
        ({"prompt_cache_retention": "24h", "prompt_cache_options": {"ttl": "30m"}}, DAY),
        ({"prompt_cache_options": {"mode": "implicit"}}, 30 * MINUTE),
        (explicit | {"prompt_cache_key": "a"}, 0),
    ]
    in_parts = [(point(), 30 * MINUTE), (point(ttl="12h"), 12 * HOUR), (FOR_AN_HOUR, HOUR)]
    chat, responses = apis.openai.chat.completions.create, apis.openai.responses.create
    for fields, seconds in everywhere:
        await chat(model="tiny", messages=HI, max_tokens=1, **fields)
        await responses(model="tiny", input="Hi", max_output_tokens=1, **fields)
        await apis.openai.completions.create(model="tiny", prompt="Hi", max_tokens=1, extra_body=fields)
        assert apis.kept[-3:] == [seconds] * 3, fields
    await responses(model="tiny", input="Hi", max_output_tokens=1, extra_body=FOR_AN_HOUR)
    assert apis.kept[-1] == HOUR
    for hint, seconds in in_parts:
        await chat(model="tiny", messages=said(**hint), max_tokens=1, **explicit)
        await responses(model="tiny", input=said("input_text", **hint), max_output_tokens=1, **explicit)
        assert apis.kept[-2:] == [seconds] * 2, hint
    await chat(model="tiny", messages=[HI[0] | BRIEFLY], max_tokens=1)  # where LiteLLM puts it
    assert apis.kept[-1] == 5 * MINUTE


async def test_no_hint_is_refused(apis):
    for odd in ODD_VALUES:
        inner = {"cache_control": odd, "prompt_cache_breakpoint": odd}
        outer = dict.fromkeys(("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"), odd)
        body = {"messages": said(**inner), "max_tokens": 1, "cache_control": odd}
        assert (await apis.http.post("/v1/chat/completions", json=body | outer)).status_code == 200
        assert (await apis.http.post("/v1/messages", json=body)).status_code == 200
    assert max(apis.kept) == 30 * MINUTE


async def test_grpc(apis):
    await apis.grpc.chat("Hi", max_tokens=1, keep_seconds=90).result()
    await apis.grpc.generate("Hi", max_tokens=1, keep_seconds=math.inf).result()
    assert apis.kept == [90, DAY]
    for bad in (-1, math.nan):
        with pytest.raises(KvbatonError, match="keep_seconds should be 0 or more"):
            await apis.grpc.generate("Hi", keep_seconds=bad).result()
