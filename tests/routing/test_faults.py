"""Whatever goes wrong between the workers, the answer is the same and nothing stays held."""

import asyncio
import contextlib
import tempfile
from pathlib import Path

import pytest
from grpc import StatusCode

from kvbaton import KvbatonError
from kvbaton.cluster.redis_server import RedisServer
from kvbaton_core.jobs import Job, Sampling
from kvbaton_core.kv.chunk import KvChunk
from kvbaton_core.network import open_channel
from kvbaton_core.stubs.worker_pb2 import Command
from kvbaton_core.stubs.worker_pb2_grpc import DecodeStub, PrefillStub
from kvbaton_core.wire import pack_job
from tests.support.engines import GREEDY, B, prompt_of, run_alone
from tests.support.peering import PEERING
from tests.support.waiting import assert_idle, eventually

PROMPT = prompt_of(200, "faults")  # four steps of 64 tokens


@pytest.fixture
async def cluster(start_cluster):
    return await start_cluster("prefill", "decode")


async def start_with_the_fetch_waiting(cluster, max_tokens):
    """The tiny model would otherwise finish the whole prompt before the decode worker asks for it."""
    prefill = cluster.workers[0]
    prefill.gate.allow(0)
    stream = cluster.client.generate(PROMPT, max_tokens=max_tokens, **GREEDY)
    await eventually(lambda: any(lease._taken_to == 0 for lease in prefill.prefill._leases.values()))
    return stream


async def test_each_chunk_is_shipped_while_the_next_is_computed(cluster):
    prefill, decode = cluster.workers
    stream = await start_with_the_fetch_waiting(cluster, max_tokens=2)
    for steps in (1, 2, 3):
        prefill.gate.allow(1)
        await eventually(lambda steps=steps: decode.loop.stats.kv_pages_cached == steps * 64 // B)
        assert prefill.loop.stats.tokens_generated == 0
    prefill.gate.allow()
    assert (await stream.result()).timings.recomputed_n == 0


async def test_a_whole_steps_kv_leaves_before_the_next_step_but_a_stalled_reader_costs_little(
    start_cluster, monkeypatch
):
    monkeypatch.setattr("kvbaton_core.kv.chunk._CHUNK_BYTES", 1)  # a chunk for each page
    cluster = await start_cluster()
    prefill = await cluster.add_worker("prefill", step_tokens=30 * B)
    await cluster.add_worker("decode")
    job = pack_job(Job("stalled", prompt_of(120 * B, "window"), Sampling(max_tokens=2)))
    prefill.gate.allow(0)
    async with open_channel(prefill.record.address) as channel:
        call = PrefillStub(channel).Run(job, metadata=PEERING.metadata)
        await eventually(lambda: prefill.gate.waiting)
        first = asyncio.create_task(prefill.prefill.next_chunk("stalled", 0))
        await asyncio.sleep(0)
        (lease,) = prefill.prefill._leases.values()
        prefill.gate.allow(1)
        await first
        await eventually(lambda: lease.chunks_waiting == 29)
        prefill.gate.allow()
        await eventually(lambda: prefill.loop.stats.tokens_generated)
        await prefill.loop.call(lambda engine: None)
        assert lease.chunks_waiting == 60
        call.cancel()


async def test_nothing_is_reserved_for_a_request_that_is_still_queued(cluster):
    prefill, decode = cluster.workers
    prefill.gate.allow(0)
    streams = [cluster.client.generate(prompt_of(200, seed), max_tokens=2, **GREEDY) for seed in range(3)]
    await eventually(lambda: len(prefill.prefill._leases) == 3 and decode.loop.stats.active_requests)
    assert decode.loop.stats.active_requests == 1
    prefill.gate.allow()
    await asyncio.gather(*(stream.result() for stream in streams))


async def flip_a_byte(chunk):
    chunk.data[100] ^= 1
    return chunk


async def cut_short(chunk):
    return KvChunk(chunk.header, chunk.data[:-4])


async def never_arrive(chunk):
    await asyncio.Future()


@pytest.mark.parametrize("fault", [flip_a_byte, cut_short, never_arrive])
async def test_a_bad_chunk_is_a_counted_recompute_and_the_pair_serves_again(start_cluster, reference, fault):
    cluster = await start_cluster("prefill", "decode", lease_seconds=0.5)
    decode = cluster.workers[1]

    async def from_the_second_chunk(chunk):
        return await fault(chunk) if chunk.header.start else chunk

    decode.transport.tamper = from_the_second_chunk
    stream = await start_with_the_fetch_waiting(cluster, max_tokens=8)
    cluster.workers[0].gate.allow()
    answer = await stream.result()
    assert answer.choices[0].token_ids == reference.greedy(PROMPT, 8)
    assert answer.timings.recomputed_n == 200 - 64
    assert decode.decode.stats.transfers_failed == 1

    decode.transport.tamper = None
    assert (await cluster.client.generate(prompt_of(99, 0), max_tokens=2, **GREEDY).result()).timings.recomputed_n == 0


async def test_a_lease_that_runs_out_frees_its_pages_and_is_recomputed(start_cluster, reference):
    cluster = await start_cluster("prefill", "decode", lease_seconds=0.2)
    prefill, decode = cluster.workers
    decode.gate.allow(0)
    cluster.dispatcher.view.members[decode.id].link.send(Command(run=busy_job()))
    await eventually(lambda: decode.gate.waiting)  # so it can neither reserve nor fetch

    stream = cluster.client.generate(PROMPT, max_tokens=8, **GREEDY)
    await eventually(lambda: prefill.prefill.stats.leases_expired and not prefill.loop.stats.kv_pages_held)
    decode.gate.allow()
    answer = await stream.result()
    assert (answer.choices[0].token_ids, answer.timings.recomputed_n) == (reference.greedy(PROMPT, 8), 200)


def busy_job():
    return pack_job(Job("busy", [1], Sampling(max_tokens=1)))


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
    await assert_idle(cluster.client)

    decode.gate.allow(2)
    prompt = prompt_of(40, "second")
    second = cluster.client.generate(prompt, max_tokens=8, **GREEDY)
    await eventually(lambda: decode.gate.waiting)
    received = decode.decode.stats.kv_bytes_received
    release.set()
    await eventually(lambda: decode.decode.stats.kv_bytes_received > received)
    decode.gate.allow()
    assert (await second.result()).choices[0].token_ids == reference.greedy(prompt, 8)


@pytest.mark.parametrize("stage", ["prefill", "transfer", "decode"])
async def test_a_cancel_stops_the_work_within_a_step(cluster, stage):
    prefill, decode = cluster.workers
    held = decode if stage == "decode" else prefill
    if stage == "transfer":
        decode.transport.tamper = never_arrive
    else:
        held.gate.allow(1)
    streams = [cluster.client.generate(prompt_of(200, seed), max_tokens=500, **GREEDY) for seed in range(5)]
    await eventually(lambda: prefill.loop.stats.tokens_generated == 5 if stage == "transfer" else held.gate.waiting)

    for stream in streams:
        stream.cancel()
    await eventually(lambda: not cluster.dispatcher.active_requests and not prefill.prefill._leases)
    await eventually(lambda: not decode.loop._listeners)
    steps = held.loop.stats.steps
    held.gate.allow()
    await assert_idle(cluster.client)
    assert held.loop.stats.steps <= steps + 1
    assert stage == "decode" or decode.loop.stats.steps == 0


async def test_deadlines_end_the_request(start_cluster):
    cluster = await start_cluster("prefill", "decode", request_timeout_seconds=1)
    cluster.workers[1].gate.allow(0)
    for timeout, message in ((0.2, "Deadline"), (None, "server's limit of 1 s")):
        with pytest.raises(KvbatonError, match=message) as failure:
            await cluster.client.generate(PROMPT, timeout=timeout, **GREEDY).result()
        assert failure.value.code is StatusCode.DEADLINE_EXCEEDED


async def test_a_full_decode_worker_has_the_request_placed_again(start_cluster, reference):
    cluster = await start_cluster("prefill")
    decode = await cluster.add_worker("decode", page_count=8)
    held, release = asyncio.Event(), asyncio.Event()

    async def hold_back(chunk):
        held.set()
        await release.wait()
        return chunk

    decode.transport.tamper = hold_back
    prompts = [prompt_of(4 * B, seed) for seed in range(2)]
    first = cluster.client.generate(prompts[0], max_tokens=2 * B, **GREEDY)
    await held.wait()
    second = await cluster.client.generate(prompts[1], max_tokens=2 * B, **GREEDY).result()
    release.set()

    assert (second.timings.migrations, second.timings.placement, second.usage.cached_tokens) == (1, "colocated", 0)
    for prompt, answer in zip(prompts, [await first.result(), second], strict=True):
        assert answer.choices[0].token_ids == reference.greedy(prompt, 2 * B)


@pytest.mark.parametrize("lost", ["prefill", "decode"])
async def test_the_stream_carries_on_when_a_worker_goes(cluster, only_engine, lost):
    worker = cluster.workers[lost == "decode"]
    sampling = {"seed": 3, "temperature": 0.9, "frequency_penalty": 0.5, "max_tokens": 20, "n": 2}
    worker.gate.allow(2)
    stream = cluster.client.generate(PROMPT, ignore_eos=True, **sampling)
    await eventually(lambda: worker.gate.waiting)
    await worker.stop()
    answer = await stream.result()

    assert [choice.token_ids for choice in answer.choices] == run_alone(only_engine, PROMPT, **sampling)
    assert answer.timings.migrations == 1


async def test_an_engine_that_raises_hands_its_requests_on(cluster, reference):
    cluster.workers[1].gate.model = None
    answer = await cluster.client.generate(PROMPT, max_tokens=8, **GREEDY).result()
    assert (answer.choices[0].token_ids, answer.timings.migrations) == (reference.greedy(PROMPT, 8), 1)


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


async def test_notices_for_unknown_jobs_are_ignored_and_counted(cluster):
    decode = cluster.workers[1]
    link = cluster.dispatcher.view.members[decode.id].link
    link.send(Command(resume=Command.Resume(job_id="unknown", first_tokens={0: 1})))
    link.send(Command(release=Command.Release(job_id="unknown")))
    await cluster.client.generate(PROMPT, max_tokens=2, **GREEDY).result()
    assert decode.decode.stats.notices_ignored == 2


async def test_serving_goes_on_without_redis_and_an_empty_one_is_refilled(start_cluster, redis_program):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        with RedisServer(redis_program, Path(folder)) as redis:
            cluster = await start_cluster("prefill", "decode", redis_url=redis.url)
        answer = await cluster.client.generate(PROMPT, max_tokens=2, **GREEDY).result()
        assert answer.timings.placement == "split"
        assert (await cluster.client.status())["problems"] == ["the registry cannot be reached"]

        with RedisServer(redis_program, Path(folder)):
            await cluster.index_catches_up()
            assert len(await cluster.registry.workers()) == 2
            assert (await cluster.client.status())["totals"]["requests"] == 1
