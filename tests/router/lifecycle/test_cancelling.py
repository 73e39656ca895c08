"""A client that leaves stops costing anything within a step, and one that reads slowly costs nobody else."""

import asyncio
import contextlib
import json
import socket

import pytest
from grpc import StatusCode

from kvbaton import KvbatonError
from kvbaton_core.jobs import Job, Sampling
from kvbaton_core.results import Chunk
from kvbaton_core.rpc.network import open_channel
from kvbaton_core.rpc.wire import pack_job
from kvbaton_core.stubs.worker_pb2 import Command
from kvbaton_core.stubs.worker_pb2_grpc import DecodeStub
from router.lifecycle.generation import Generation
from router.lifecycle.outbox import Outbox
from router.processing.request import RawRequest
from tests.support.engines import GREEDY, B, prompt_of
from tests.support.in_process import never_arrive
from tests.support.peering import PEERING
from tests.support.waiting import assert_idle, eventually

PROMPT = prompt_of(200, "cancelling")


@pytest.fixture
async def cluster(start_cluster):
    cluster = await start_cluster()
    for role in ("prefill", "decode"):
        await cluster.add_worker(role, page_count=1024)
    return cluster


def ask(cluster, count, length, wave=0):
    prompts = (prompt_of(length, (wave, number)) for number in range(count))
    return [cluster.client.generate(prompt, max_tokens=100, **GREEDY) for prompt in prompts]


async def cancel(cluster, streams):
    """Each worker may finish the step that it is in, and takes no other."""
    for stream in streams:
        stream.cancel()
    await eventually(lambda: not cluster.dispatcher.active_requests)
    await eventually(lambda: not any(worker.loop._listeners for worker in cluster.workers))
    limits = [worker.loop.stats.steps + 1 for worker in cluster.workers]
    for worker in cluster.workers:
        worker.gate.allow()
    await assert_idle(cluster.client)
    assert all(worker.loop.stats.steps <= limit for worker, limit in zip(cluster.workers, limits, strict=True))


async def test_cancelling_50_that_are_queued(cluster):
    prefill = cluster.workers[0]
    prefill.gate.allow(0)
    streams = ask(cluster, 54, 200)
    await eventually(lambda: cluster.dispatcher.model.queue.waiting == 50 and prefill.gate.waiting)
    await cancel(cluster, streams)
    assert prefill.loop.stats.prompt_tokens_computed == 64


async def test_cancelling_50_that_are_prefilling(cluster):
    prefill, decode = cluster.workers
    for wave in range(50):
        prefill.gate.allow(1)
        streams = ask(cluster, 1, 200, wave)
        await eventually(lambda: prefill.gate.waiting and decode.loop.stats.kv_pages_held)
        await cancel(cluster, streams)
    assert (prefill.loop.stats.tokens_generated, decode.loop.stats.steps) == (0, 0)


async def test_cancelling_50_that_are_shipping(cluster):
    decode = cluster.workers[1]
    decode.transport.tamper = never_arrive
    streams = ask(cluster, 50, 40)
    await asyncio.gather(*map(anext, streams))
    await eventually(lambda: decode.decode.handoffs == 50)
    await cancel(cluster, streams)


async def test_cancelling_50_that_are_decoding(cluster, monkeypatch):
    monkeypatch.setattr("kvbaton_core.engine.loop._LEAST_IMPORT_SECONDS", 60)  # so all 50 start on a slow machine too
    decode, go = cluster.workers[1], asyncio.Event()

    async def until_all_are_reserved(chunk):
        await go.wait()
        return chunk

    decode.transport.tamper = until_all_are_reserved
    streams = ask(cluster, 50, 40)
    await asyncio.gather(*map(anext, streams))
    await eventually(lambda: decode.decode.handoffs == 50)
    decode.gate.allow(0)
    go.set()
    await eventually(lambda: not decode.decode.handoffs)
    decode.gate.allow(3)
    await eventually(lambda: decode.loop.stats.steps == 3 and decode.gate.waiting)
    assert decode.loop.stats.tokens_generated > 50
    await cancel(cluster, streams)


async def test_cancelling_50_that_are_preempted(start_cluster, monkeypatch):
    monkeypatch.setattr(
        "router.scheduling.placement.prompt_kv", lambda *_: -10_000
    )  # as when answers outgrow the router's guess
    cluster = await start_cluster()
    worker = await cluster.add_worker("decode", page_count=40)
    for wave in range(5):
        worker.gate.allow(0)
        streams, before = ask(cluster, 20, 2, wave), worker.loop.stats
        await eventually(lambda: len(worker.loop._listeners) == 20)
        worker.gate.allow(4 * B)
        await eventually(lambda before=before: worker.loop.stats.steps == before.steps + 4 * B and worker.gate.waiting)
        assert worker.loop.stats.preemptions - before.preemptions >= 10
        await cancel(cluster, streams)


async def test_a_late_chunk_cannot_land_in_another_requests_pages(start_cluster, reference):
    cluster = await start_cluster("prefill")
    decode = await cluster.add_worker("decode", page_count=4)
    held, release = asyncio.Event(), asyncio.Event()

    async def hold_back(chunk):
        decode.transport.tamper = None
        held.set()
        with contextlib.suppress(asyncio.CancelledError):  # like a transfer that cannot be called off
            await asyncio.Future()
        await release.wait()
        return chunk

    decode.transport.tamper = hold_back
    first = cluster.client.generate(prompt_of(40, "first"), max_tokens=8, **GREEDY)
    await held.wait()
    first.cancel()
    await eventually(lambda: not cluster.workers[0].loop.stats.kv_pages_held)

    prompt = prompt_of(40, "second")
    second = await cluster.client.generate(prompt, max_tokens=8, **GREEDY).result()
    assert second.choices[0].token_ids == reference.greedy(prompt, 8)
    assert (decode.loop.stats.kv_pages_held, decode.loop.stats.steps) == (3, 0)  # so the second ran elsewhere
    release.set()
    await eventually(lambda: not decode.loop.stats.kv_pages_held)
    third = await cluster.client.generate(prompt := prompt_of(40, "third"), max_tokens=8, **GREEDY).result()
    assert (third.choices[0].token_ids, third.timings.decode_worker) == (reference.greedy(prompt, 8), decode.id)


async def test_deadlines_end_the_request(start_cluster):
    cluster = await start_cluster("prefill", "decode", request_timeout_seconds=1)
    cluster.workers[1].gate.allow(0)
    for timeout, message in ((0.2, "Deadline"), (None, "server's limit of 1 s")):
        with pytest.raises(KvbatonError, match=message) as failure:
            await cluster.client.generate(PROMPT, timeout=timeout, **GREEDY).result()
        assert failure.value.code is StatusCode.DEADLINE_EXCEEDED


async def test_a_worker_drops_the_jobs_of_a_router_that_has_gone(cluster):
    decode = cluster.workers[1]
    async with open_channel(decode.record.address) as channel:
        call = DecodeStub(channel).Attach(metadata=PEERING.metadata)
        job = pack_job(Job("orphan", PROMPT, Sampling(max_tokens=8)))
        decode.gate.allow(0)
        await call.write(Command(run=job))
        await eventually(lambda: decode.gate.waiting)
    await eventually(lambda: not decode.loop._listeners)
    decode.gate.allow()
    await assert_idle(cluster.client)
    assert decode.loop.stats.steps == 1


async def test_a_client_that_does_not_read_is_cut_off_and_delays_nobody(cluster, reference, monkeypatch):
    monkeypatch.setattr("router.lifecycle.outbox._BURST", 1)
    decode, (host, port) = cluster.workers[1], cluster.router.record.http.split(":")
    request = {"prompt": "a", "n": 16, "max_tokens": 900, "ignore_eos": True, "logprobs": 20, "stream": True}
    body = json.dumps(request).encode()
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled.connect((host, int(port)))
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
        stalled.sendall(head.encode() + body)
        await eventually(lambda: decode.loop.stats.steps)
        answer = await cluster.client.generate(PROMPT, max_tokens=8, **GREEDY).result()
        assert answer.choices[0].token_ids == reference.greedy(PROMPT, 8)

        await eventually(lambda: not cluster.dispatcher.active_requests, 60)
        await assert_idle(cluster.client)
        with stalled.makefile("rb") as response:
            received = await asyncio.to_thread(response.read)
    assert b"the client reads too slowly" in received[-400:]
    assert b'"finish_reason":"length"' not in received


async def test_a_burst_is_forgiven_unless_the_client_stays_behind(monkeypatch):
    outbox, chunk = Outbox(), Chunk("id", 0, "text", [1])
    for _ in range(40_000):
        outbox.put(chunk)
    assert not outbox.closed
    monkeypatch.setattr("router.lifecycle.outbox._BURST_SECONDS", 0)
    outbox.put(chunk)
    with pytest.raises(KvbatonError, match="more than 32768 tokens"):
        await anext(aiter(outbox))


async def test_a_finished_answer_is_not_kept_for_a_client_that_has_stopped(monkeypatch):
    monkeypatch.setattr("router.lifecycle.outbox._STALL_SECONDS", 0.01)
    outbox = Outbox()
    outbox.put(Chunk("id", 0, "text", [1]))
    outbox.close()
    await outbox.wait_until_read()
    with pytest.raises(KvbatonError, match="it read nothing for"):
        await anext(aiter(outbox))


@pytest.mark.parametrize("turns", range(4))
async def test_a_request_cancelled_just_as_it_is_admitted_leaves_nothing_booked(start_cluster, turns):
    cluster = await start_cluster("decode")
    model = cluster.dispatcher.model
    (worker,) = model.directory.usable()
    request = await model.validator.validate(RawRequest({"max_tokens": 2}, token_ids=[1, 2, 3]), model.context_len)
    worker.kv_load += (full := 10**9)
    task = asyncio.create_task(Generation(request, model, cluster.dispatcher.history, Outbox()).run("", 60))
    await eventually(lambda: model.queue.waiting)
    worker.kv_load -= full
    model.queue.wake()
    for _ in range(turns):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert (task.cancelled(), model.queue.waiting, worker.kv_load, worker.prompts) == (True, 0, 0, 0)


async def test_a_moved_stream_is_booked_for_all_that_its_new_worker_holds(start_cluster):
    cluster = await start_cluster("decode")
    (first,) = cluster.workers
    first.gate.allow(400)
    async with cluster.client.generate(prompt_of(50, "moved"), max_tokens=600, **GREEDY) as stream:
        chunks = aiter(stream)
        for _ in range(400):
            await anext(chunks)
        second = await cluster.add_worker("decode")
        second.gate.allow(0)
        await first.stop()
        booked = cluster.dispatcher.model.directory.workers[second.id]
        await eventually(lambda: booked.prompts)
        assert (booked.prefill_load, booked.kv_load) == (450, 450)
        second.gate.allow()
