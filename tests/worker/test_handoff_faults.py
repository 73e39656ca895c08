"""Whatever goes wrong between the workers, the answer is the same and nothing stays held."""

import asyncio

import numpy as np
import pytest

from kvbaton import KvbatonError
from kvbaton_core.jobs import Job, Sampling
from kvbaton_core.kv.chunk import KvChunk
from kvbaton_core.rpc.wire import pack_job
from kvbaton_core.stubs.worker_pb2 import Command
from tests.support.engines import GREEDY, TOKEN_BYTES, B, prompt_of
from tests.support.in_process import never_arrive
from tests.support.waiting import eventually

PROMPT = prompt_of(200, "faults")  # four steps of 64 tokens


@pytest.fixture
async def cluster(start_cluster):
    return await start_cluster("prefill", "decode")


async def start_with_the_fetch_waiting(cluster, max_tokens):
    """The tiny model would otherwise finish the whole prompt before the decode worker asks for it."""
    prefill = cluster.workers[0]
    prefill.gate.allow(0)
    stream = cluster.client.generate(PROMPT, max_tokens=max_tokens, **GREEDY)
    await eventually(lambda: any(lease.has_receiver for lease in prefill.prefill._leases.values()))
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


async def test_kv_leaves_and_enters_while_both_engines_are_in_a_pass(start_cluster, monkeypatch):
    monkeypatch.setattr("kvbaton_core.kv.format._CHUNK_BYTES", 1)  # a chunk for each page
    cluster = await start_cluster()
    prefill, decode = await cluster.add_worker("prefill", step_tokens=30 * B), await cluster.add_worker("decode")
    prefill.gate.allow(0)
    stream = cluster.client.generate(prompt_of(60 * B, "window"), max_tokens=2, **GREEDY)
    await eventually(lambda: any(lease.has_receiver for lease in prefill.prefill._leases.values()))
    decode.gate.allow(0)
    cluster.dispatcher.model.directory.workers[decode.id].connection.send(Command(run=busy_job()))
    await eventually(lambda: decode.gate.waiting)

    prefill.gate.allow(1)
    await eventually(lambda: decode.decode.stats.kv_bytes_received == 30 * B * TOKEN_BYTES and prefill.gate.waiting)
    assert (decode.gate.waiting, decode.loop.stats.kv_pages_cached) == (True, 0)
    for worker in (prefill, decode):
        worker.gate.allow()
    assert (await stream.result()).timings.recomputed_n == 0


async def test_a_long_chunk_is_committed_in_slices(start_cluster, reference, monkeypatch):
    monkeypatch.setattr("decode_worker.handoff._SLICE_TOKENS", 4 * B)
    cluster, ends = await start_cluster("decode"), []
    await cluster.add_worker("prefill", step_tokens=len(PROMPT))
    engine = cluster.workers[0].loop.engine
    commit = engine.commit
    monkeypatch.setattr(engine, "commit", lambda job_id, end: (ends.append(end), commit(job_id, end)))
    answer = await cluster.client.generate(PROMPT, max_tokens=8, **GREEDY).result()
    assert (answer.choices[0].token_ids, answer.timings.recomputed_n) == (reference.greedy(PROMPT, 8), 0)
    assert ends == [4 * B, 8 * B, 12 * B, len(PROMPT)]


async def test_a_chunk_whose_pages_are_lost_as_it_is_read_is_read_again(cluster, reference, monkeypatch):
    prefill, _ = cluster.workers
    memory, reads = prefill.loop.engine.kv_memory, []
    read = memory.read

    async def preempted_in_the_first_read(span):
        reads.append(span.start)
        if len(reads) > 1:
            return await read(span)
        (lease,) = prefill.prefill._leases.values()
        lease._table.revoked = True
        prefill.gate.allow()
        return [np.zeros(memory.size_bytes(span), np.uint8)]

    monkeypatch.setattr(memory, "read", preempted_in_the_first_read)
    stream = await start_with_the_fetch_waiting(cluster, max_tokens=8)
    prefill.gate.allow(1)
    answer = await stream.result()
    assert (answer.choices[0].token_ids, answer.timings.recomputed_n) == (reference.greedy(PROMPT, 8), 0)
    assert reads[:2] == [0, 0]


@pytest.fixture
def hold_writes(monkeypatch):
    """Makes a worker's copies into its pages hang, as a NIXL read may, until the returned event is set."""

    def hold(worker):
        may_end = asyncio.Event()
        may_end.writes = 0

        async def write(span, buffers):
            may_end.writes += 1
            await may_end.wait()

        monkeypatch.setattr(worker.loop.engine.kv_memory, "write", write)
        return may_end

    return hold


async def test_the_pages_of_a_cancelled_request_stay_held_until_its_copies_end(cluster, hold_writes):
    prefill, decode = cluster.workers
    may_end = hold_writes(decode)
    stream = cluster.client.generate(PROMPT, max_tokens=8, **GREEDY)
    await eventually(lambda: may_end.writes)
    stream.cancel()
    await eventually(lambda: not prefill.loop.stats.kv_pages_held)
    await asyncio.sleep(0.2)
    assert decode.loop.stats.kv_pages_held == 13
    may_end.set()
    await eventually(lambda: not decode.loop.stats.kv_pages_held)


async def test_a_copy_that_hangs_has_the_request_run_in_other_pages(start_cluster, reference, hold_writes, monkeypatch):
    monkeypatch.setattr("decode_worker.handoff._STOP_SECONDS", 0.1)
    cluster = await start_cluster("prefill", "decode", lease_seconds=0.3)
    decode = cluster.workers[1]
    may_end = hold_writes(decode)
    answer = await cluster.client.generate(PROMPT, max_tokens=8, **GREEDY).result()
    assert (answer.choices[0].token_ids, answer.timings.migrations) == (reference.greedy(PROMPT, 8), 1)
    assert (decode.decode.stats.transfers_failed, decode.loop.stats.kv_pages_held) == (1, 13)
    may_end.set()


async def test_nothing_is_reserved_for_a_request_that_is_still_queued(cluster):
    prefill, decode = cluster.workers
    prefill.gate.allow(0)
    streams = [cluster.client.generate(prompt_of(200, seed), max_tokens=2, **GREEDY) for seed in range(3)]
    await eventually(lambda: len(prefill.prefill._leases) == 3 and decode.loop.stats.active_requests)
    assert decode.loop.stats.active_requests == 1
    prefill.gate.allow()
    await asyncio.gather(*(stream.result() for stream in streams))


async def flip_a_byte(chunk):
    data = np.concatenate(chunk.buffers)  # a copy, since the buffers are the sender's own pages
    data[100] ^= 1
    return KvChunk(chunk.header, [data])


async def cut_short(chunk):
    return KvChunk(chunk.header, [*chunk.buffers[:-1], chunk.buffers[-1][:-4]])


@pytest.mark.parametrize("fault", [flip_a_byte, cut_short, never_arrive])
async def test_a_bad_chunk_is_a_counted_recompute_and_the_pair_serves_again(start_cluster, reference, fault):
    cluster = await start_cluster("prefill", "decode", lease_seconds=0.5)
    prefill, decode = cluster.workers

    async def from_the_second_chunk(request):
        chunk = await prefill.prefill.take(request)
        return await fault(chunk) if chunk.header.start else chunk

    prefill.sender._chunks = from_the_second_chunk
    stream = await start_with_the_fetch_waiting(cluster, max_tokens=8)
    cluster.workers[0].gate.allow()
    answer = await stream.result()
    assert answer.choices[0].token_ids == reference.greedy(PROMPT, 8)
    assert answer.timings.recomputed_n == 200 - 64
    assert decode.decode.stats.transfers_failed == 1

    prefill.sender._chunks = prefill.prefill.take
    assert (await cluster.client.generate(prompt_of(99, 0), max_tokens=2, **GREEDY).result()).timings.recomputed_n == 0


async def test_a_lease_that_runs_out_frees_its_pages_and_is_recomputed(start_cluster, reference):
    cluster = await start_cluster("prefill", "decode", lease_seconds=0.2)
    prefill, decode = cluster.workers
    decode.gate.allow(0)
    cluster.dispatcher.model.directory.workers[decode.id].connection.send(Command(run=busy_job()))
    await eventually(lambda: decode.gate.waiting)  # so it can neither reserve nor fetch

    stream = cluster.client.generate(PROMPT, max_tokens=8, **GREEDY)
    await eventually(lambda: prefill.prefill.stats.leases_expired and not prefill.loop.stats.kv_pages_held)
    decode.gate.allow()
    answer = await stream.result()
    assert (answer.choices[0].token_ids, answer.timings.recomputed_n) == (reference.greedy(PROMPT, 8), 200)


def busy_job():
    return pack_job(Job("busy", [1], Sampling(max_tokens=1)))


async def test_a_full_decode_worker_has_the_request_placed_again(start_cluster, reference, monkeypatch):
    monkeypatch.setattr(
        "router.scheduling.placement.prompt_kv", lambda *_: -10_000
    )  # as when two routers take the same free pages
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


async def test_a_small_pool_takes_turns_and_refuses_what_could_never_fit(start_cluster, reference):
    cluster = await start_cluster()
    workers = [await cluster.add_worker(role, page_count=8) for role in ("prefill", "decode")]
    with pytest.raises(KvbatonError, match="the context holds 128"):
        await cluster.client.generate(prompt_of(9 * B, "large"), max_tokens=1).result()
    assert [worker.loop.stats.steps for worker in workers] == [0, 0]

    prompts = [prompt_of(4 * B, seed) for seed in range(2)]
    streams = [cluster.client.generate(prompt, max_tokens=2 * B, **GREEDY) for prompt in prompts]
    for prompt, stream in zip(prompts, streams, strict=True):
        assert (await stream.result()).choices[0].token_ids == reference.greedy(prompt, 2 * B)


async def test_notices_that_are_repeated_late_or_for_unknown_jobs_are_ignored_and_counted(cluster, reference):
    decode = cluster.workers[1]
    link = cluster.dispatcher.model.directory.workers[decode.id].connection

    def resume(job_id):
        link.send(Command(resume=Command.Resume(job_id=job_id, first_tokens={0: 1})))

    async def start_decoding():
        decode.gate.allow(0)
        stream = cluster.client.generate(PROMPT, max_tokens=8, **GREEDY)
        await eventually(lambda: decode.gate.waiting)
        return stream, *decode.loop._listeners

    stream, job_id = await start_decoding()
    resume(job_id)
    resume("unknown")
    await eventually(lambda: decode.decode.stats.notices_ignored == 2)
    decode.gate.allow()
    assert (await stream.result()).choices[0].token_ids == reference.greedy(PROMPT, 8)
    await eventually(lambda: not decode.loop._listeners)

    stream, job_id = await start_decoding()
    stream.cancel()
    await eventually(lambda: not decode.loop._listeners)
    resume(job_id)
    link.send(Command(release=Command.Release(job_id=job_id)))
    await eventually(lambda: decode.decode.stats.notices_ignored == 4)


async def test_a_pair_recomputes_while_its_link_is_cut_and_ships_again_when_it_heals(start_cluster, reference):
    cluster = await start_cluster("decode", lease_seconds=0.5)
    prefill = await cluster.add_worker("prefill", cabled=["kv_address"])
    prefill.cable.cut()
    answer = await cluster.client.generate(PROMPT, max_tokens=4, **GREEDY).result()
    assert (answer.choices[0].token_ids, answer.timings.recomputed_n) == (reference.greedy(PROMPT, 4), 200)

    prefill.cable.heal()
    timings = (await cluster.client.generate(prompt_of(200, "healed"), max_tokens=4, **GREEDY).result()).timings
    assert (timings.placement, timings.recomputed_n, timings.transfer_bytes) == ("split", 0, 200 * TOKEN_BYTES)
