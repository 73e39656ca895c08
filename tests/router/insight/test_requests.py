"""Recent requests: what is kept, who sees it, and the trace that it makes."""

import asyncio
import json
import logging

import httpx
import pytest

from kvbaton import KvbatonError
from kvbaton.connection import Connection
from kvbaton.workloads.trace_files import read_trace
from kvbaton_core.errors import SetupError
from kvbaton_core.registry.interface import RegistryError
from kvbaton_core.rpc.secret import ADMIN_HEADER
from router.insight import history
from tests.support.commands import kvbaton
from tests.support.engines import GREEDY, prompt_of
from tests.support.peering import ADMIN_TOKEN
from tests.support.waiting import eventually


async def listed(router, *flags):
    return json.loads(await kvbaton("requests", "--json", *flags, at=router))


async def test_a_request_is_shown_by_its_id_with_its_timings_and_no_text(start_cluster):
    cluster = await start_cluster("prefill", "decode")
    assert "No request" in await kvbaton("requests", at=cluster.router)
    short = await cluster.client.generate("a secret word", max_tokens=2, **GREEDY).result()
    long = await cluster.client.generate(prompt_of(100, 1), max_tokens=300, **GREEDY).result()

    first, second = await listed(cluster.router)
    assert (first["id"], first["outcome"], first["version"]) == (short.request_id, "ok", 1)
    assert second["timings"]["ttft_ms"] == long.timings.ttft_ms
    assert "secret" not in json.dumps(first)
    assert await listed(cluster.router, "--by", "decode", "--limit", 1) == [second]
    assert long.request_id[:8] in await kvbaton("requests", "--slowest", at=cluster.router)
    for given in (long.request_id[:8], f"chatcmpl-{long.request_id}", f"{long.request_id}.0"):
        shown = await kvbaton("requests", given, at=cluster.router)
        assert all(word in shown for word in ("split", "transfer", "300 tokens", *(w.id for w in cluster.workers)))
    for flags, message in (
        (["nonesuch"], "among the last 2"),
        (["--by", "colour"], "one of total, ttft"),
        (["--limit", 0], "at least 1"),
    ):
        with pytest.raises(KvbatonError, match=message):
            await listed(cluster.router, *flags)


async def test_requests_that_are_cancelled_refused_or_fail_are_kept_too(start_cluster, caplog):
    cluster = await start_cluster("decode", max_queue_seconds=0, request_timeout_seconds=1)
    cluster.workers[0].gate.allow(0)
    streams = [cluster.client.generate(prompt_of(100, seed), max_tokens=2) for seed in range(4)]
    await eventually(lambda: cluster.workers[0].gate.waiting and cluster.dispatcher.active_requests == 4)
    with pytest.raises(KvbatonError, match="busy"):
        await cluster.client.generate(prompt_of(100, 5), max_tokens=2).result()
    streams[0].cancel()
    await asyncio.gather(*(stream.result() for stream in streams), return_exceptions=True)

    records = await listed(cluster.router)
    endings = sorted((record["outcome"], record["error"]) for record in records)
    assert endings == [("cancelled", ""), *3 * [("failed", "deadline_exceeded")], ("refused", "resource_exhausted")]
    assert (records[-1]["waited_for"], records[-1]["timings"]["prompt_n"]) == ("prefill", 100)
    for record in records:
        assert 0 < record["timings"]["ttft_ms"] < record["total_ms"] + 100
        assert record["outcome"] in await kvbaton("requests", record["id"], at=cluster.router)
        assert (f"request {record['id']} failed" in caplog.text) == (record["outcome"] == "failed")


async def test_any_router_shows_a_key_its_own_requests_and_the_operator_all(start_cluster, monkeypatch):
    cluster = await start_cluster("decode", api_key=["key-of-ann", "key-of-bob"])
    other = await cluster.add_router()
    ann = await cluster.client_with("key-of-ann").generate("Hi", max_tokens=2).result()
    bob = await cluster.client_with("key-of-bob", other).generate("Hi", max_tokens=2).result()
    monkeypatch.setattr(Connection, "admin_metadata", ((ADMIN_HEADER, ADMIN_TOKEN),))

    async def everyone_is_there():
        return [record["id"] for record in await listed(other)] == [ann.request_id, bob.request_id]

    await eventually(everyone_is_there)
    for key, answer in (("key-of-ann", ann), ("key-of-bob", bob)):
        assert [record["id"] for record in await listed(cluster.router, "--api-key", key)] == [answer.request_id]
        async with httpx.AsyncClient(trust_env=False, headers={"authorization": f"Bearer {key}"}) as http:
            figures = (await http.get(f"http://{other.record.http}/ui/live")).json()
        assert [request["ttft_ms"] for request in figures["requests"]] == [answer.timings.ttft_ms]
    with pytest.raises(KvbatonError, match="no request"):
        await listed(other, bob.request_id, "--api-key", "key-of-ann")
    monkeypatch.setattr(Connection, "admin_metadata", ())
    with pytest.raises(KvbatonError, match="needs an API key"):
        await listed(other)


async def test_only_so_many_are_kept_and_a_lost_registry_is_said_so(start_cluster, monkeypatch):
    monkeypatch.setattr(history, "KEPT", 3)
    cluster = await start_cluster("decode")
    ids = []
    for _ in range(5):
        ids.append((await cluster.client.generate("Hi", max_tokens=1).result()).request_id)
        await listed(cluster.router)
    assert [json.loads(each)["id"] for each in await cluster.registry.recent_requests("all", 100)] == ids[2:]

    async def unreachable(*_):
        raise RegistryError

    monkeypatch.setattr(cluster.registry, "recent_requests", unreachable)
    with pytest.raises(KvbatonError, match=r"registry.*cannot be reached"):
        await listed(cluster.router)


async def test_the_export_is_a_trace_with_the_same_lengths_and_shared_prefixes(start_cluster, tmp_path):
    cluster, path = await start_cluster("prefill", "decode"), tmp_path / "trace.jsonl"
    with pytest.raises(SetupError, match="nothing to export"):
        await kvbaton("requests", "--export", path, at=cluster.router)
    shared = prompt_of(128, 0)
    for prompt in (shared + prompt_of(64, 1), shared + prompt_of(65, 2), prompt_of(63, 3)):
        await cluster.client.generate(prompt, max_tokens=5, **GREEDY).result()
    await kvbaton("requests", "--export", path, at=cluster.router)

    trace = read_trace(path)
    assert trace.block_tokens == 64
    assert [tuple(row[1:]) for row in trace.rows] == [(192, 5, (0, 1, 2)), (193, 5, (0, 1, 3, 4)), (63, 5, (5,))]
    assert 0 == trace.rows[0].at < trace.rows[1].at < trace.rows[2].at
    with pytest.raises(SetupError, match="cannot write"):
        await kvbaton("requests", "--export", tmp_path, at=cluster.router)


async def test_one_id_is_in_the_answer_the_record_and_the_logs(start_cluster, caplog):
    cluster = await start_cluster("prefill", "decode")

    async def break_off(chunk):
        raise ConnectionError

    cluster.workers[1].transport.tamper = break_off
    body = {"prompt": "Hello there", "raw": True, "options": {"num_predict": 3, "temperature": 0}}
    async with httpx.AsyncClient(trust_env=False) as http:
        with caplog.at_level(logging.WARNING):
            reply = await http.post(f"http://{cluster.router.record.http}/api/generate", json=body)
    request_id = reply.headers["x-request-id"]
    assert f"request {request_id}.0 recomputes" in caplog.text
    assert (await listed(cluster.router, request_id))[0]["timings"]["recomputed_n"] > 0

    decided = await cluster.client.decide("It rains.", {name: {"type": "noul", "instructions": name} for name in "ab"})
    parts = sorted(record["id"] for record in await listed(cluster.router, decided.request_id))
    assert parts == [f"{decided.request_id}-0", f"{decided.request_id}-1"]


async def test_requests_that_share_an_id_stay_apart_and_so_do_their_tenants(start_cluster, reference):
    cluster, shared = await start_cluster("prefill", "decode", api_key=["ann", "bob"]), "cmpl-order_12345.1"
    keys, prompts = ["ann", "ann", "bob"], [prompt_of(40 + number, number) for number in range(3)]
    cluster.workers[1].gate.allow(0)
    streams = [
        cluster.client_with(key).generate(prompt, max_tokens=6, request_id=shared, **GREEDY)
        for key, prompt in zip(keys, prompts, strict=True)
    ]
    await eventually(lambda: cluster.dispatcher.active_requests == 3)
    cluster.workers[1].gate.allow()
    for stream, prompt in zip(streams, prompts, strict=True):
        answer = await stream.result()
        assert (answer.request_id, answer.choices[0].token_ids) == (shared, reference.greedy(prompt, 6))

    ann, (bob,) = [await listed(cluster.router, shared, "--api-key", key) for key in ("ann", "bob")]
    assert (sorted(record["timings"]["prompt_n"] for record in ann), bob["timings"]["prompt_n"]) == ([40, 41], 42)
    assert shared in await kvbaton("requests", "--api-key", "ann", at=cluster.router)
    shown = await kvbaton("requests", shared, "--api-key", "ann", at=cluster.router)
    assert [record["server_id"] in shown for record in (*ann, bob)] == [True, True, False]
    as_in_a_workers_log = f"{ann[0]['server_id']}.0"
    assert await listed(cluster.router, as_in_a_workers_log, "--api-key", "ann") == ann[:1]
    with pytest.raises(KvbatonError, match="no request"):
        await listed(cluster.router, as_in_a_workers_log, "--api-key", "bob")
