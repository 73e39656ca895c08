"""One tenant learns nothing of another's prompts, and the cluster keeps no text."""

import asyncio
import logging

import httpx
import pytest
from redis.asyncio import Redis

from kvbaton import KvbatonError
from tests.support.engines import GREEDY, TOKEN_BYTES, B, prompt_of
from tests.support.waiting import eventually

PROMPT = prompt_of(8 * B + 1, "tenants")


async def cached(cluster, key):
    answer = await cluster.client_with(key).generate(PROMPT, max_tokens=2, **GREEDY).result()
    await cluster.index_catches_up()
    return answer.usage.cached_tokens, answer.timings.transfer_bytes == TOKEN_BYTES


async def test_each_key_has_its_own_cache_whatever_the_request_says(start_cluster):
    claims = [{"user": "a"}, {"metadata": {"tenant": "a"}}, {"prompt_cache_key": "a"}, {"cache_salt": "a"}]
    cluster = await start_cluster("prefill", "decode", api_key=["a", "b", *(f"b{n}" for n in range(len(claims)))])
    assert [await cached(cluster, key) for key in "aab"] == [(0, False), (8 * B, True), (0, False)]

    hits = []
    async with httpx.AsyncClient(base_url=f"http://{cluster.router.record.http}", trust_env=False) as http:
        for number, claim in enumerate(claims):
            headers = {"authorization": f"Bearer b{number}", "openai-organization": "a", "x-tenant": "a"}
            body = {"prompt": PROMPT, "max_tokens": 2} | claim
            response = await http.post("/v1/completions", json=body, headers=headers)
            if response.status_code != 400:
                hits.append(response.json()["usage"]["prompt_tokens_details"]["cached_tokens"])
    assert set(hits) == {0}


async def test_keys_that_the_settings_group_share_a_cache(start_cluster):
    cluster = await start_cluster("prefill", "decode", api_key={"sales": ["a", "b"], "legal": ["c"], "": ["sales"]})
    assert [(await cached(cluster, key))[0] for key in ("a", "b", "c", "sales")] == [0, 8 * B, 0, 0]


async def test_prompts_answers_and_keys_reach_neither_logs_nor_redis(start_cluster, redis_url, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    commands = []

    async def record(monitor):
        async for entry in monitor.listen():
            commands.append(entry["command"])

    async with Redis.from_url(redis_url, protocol=2, encoding_errors="replace") as redis, redis.monitor() as monitor:
        recording = asyncio.create_task(record(monitor))
        cluster = await start_cluster("prefill", "decode", api_key=["zebra-key"])
        decode = cluster.workers[1]
        with pytest.raises(KvbatonError):
            await cluster.client.chat([{"role": "zebra", "content": "zebra"}]).result()
        decode.gate.allow(2)
        stream = cluster.client.chat("zebra " * 20, json_schema={"const": "zebra crossing"}, stop="zebra!")
        await eventually(lambda: decode.gate.waiting)
        decode.gate.model = None  # a crash, with its traceback
        decode.gate.allow()
        answer = await stream.result()
        await eventually(lambda: any("generated_tokens" in command for command in commands))
        recording.cancel()

    assert (answer.text, answer.timings.migrations) == ('"zebra crossing"', 1)
    assert answer.request_id in caplog.text and any(answer.request_id in command for command in commands)
    everything = caplog.text + "".join(capfd.readouterr()) + "".join(commands)
    assert "zebra" not in everything
    assert ", ".join(map(str, b"zebra")) not in everything
