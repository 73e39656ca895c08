"""Prompt log probabilities on their way from the engine to the client: past faults, old workers and size limits."""

import asyncio
from array import array
from contextlib import closing
from dataclasses import replace

import pytest
from grpc import StatusCode

from decode_worker.service import DecodeService
from kvbaton import KvbatonError
from kvbaton_core.jobs import MAX_SCORED_ROWS, PromptLogprobs, Token
from kvbaton_core.rpc.network import MAX_MESSAGE_BYTES
from kvbaton_core.rpc.wire import pack_batches, pack_events, unpack_events
from router.insight.record import PREFIX_TOKENS
from router.lifecycle.outbox import Outbox
from router.processing.logprobs import Spellings, prompt_chunks
from router.processing.request import RawRequest
from tests.support.engines import GREEDY, assert_scored, make_engine, new_job, prompt_of, run_to_the_end
from tests.support.models import byte_tokenizer
from tests.support.waiting import eventually

PROMPT = prompt_of(200, "scored")  # four steps of 64 tokens
OPTIONS = {"prompt_logprobs": 1, "max_tokens": 8} | GREEDY


def start(cluster):
    return cluster.dispatcher.stream(RawRequest(OPTIONS, token_ids=PROMPT), tenant="")


async def rest_of(stream):
    return [chunk async for chunk in stream]


def assert_whole(chunks, reference):
    chosen = [entry.chosen for chunk in chunks for entry in chunk.prompt_logprobs]
    assert [each.token_id for each in chosen] == PROMPT[1:]
    expected = reference.logprobs(PROMPT)[range(len(PROMPT) - 1), PROMPT[1:]]
    assert [each.logprob for each in chosen] == pytest.approx(expected, abs=1e-3)
    assert [token for chunk in chunks[-8:] for token in chunk.token_ids] == reference.greedy(PROMPT, 8)


def long_prompt_rows(count):
    """As many rows of 20 alternatives, with ids from a large vocabulary."""
    return PromptLogprobs("job", 1, 21, array("I", range(199_979, 200_000)) * count, array("f", [-1.5]) * (21 * count))


@pytest.mark.parametrize(("lost", "steps"), [("prefill", 2), ("decode", 3)])
async def test_none_is_lost_or_repeated_when_a_worker_goes(start_cluster, reference, lost, steps):
    cluster = await start_cluster()
    other = await cluster.add_worker("decode" if lost == "prefill" else "prefill", step_tokens=50)
    worker = await cluster.add_worker(lost)
    worker.gate.allow(steps)
    stream, chunks = start(cluster), []
    while len(chunks) < (2 if lost == "prefill" else 6):
        chunks.append(await anext(stream))
    await worker.stop()
    chunks += await rest_of(stream)

    assert_whole(chunks, reference)
    assert (chunks[-1].timings.migrations, chunks[-1].usage.cached_tokens) == (1, 0)
    assert other.loop.stats.prompt_tokens_computed < 1.1 * len(PROMPT)  # once all are in, the cache counts again


async def test_placement_counts_on_no_cached_prefix(start_cluster, reference):
    cluster = await start_cluster("prefill", "decode")
    await cluster.client.generate(PROMPT, max_tokens=2).result()
    await cluster.index_catches_up()
    prefill, decode = cluster.workers
    prefill.gate.allow(0)
    answer = asyncio.create_task(rest_of(start(cluster)))
    await eventually(lambda: prefill.gate.waiting)
    assert cluster.dispatcher.model.directory.workers[prefill.id].prefill_load == len(PROMPT)

    received = decode.decode.stats.kv_bytes_received
    prefill.gate.allow()
    assert_whole(await answer, reference)
    assert decode.decode.stats.kv_bytes_received - received < received / 10  # the decode worker's cache still counts


async def test_its_record_names_no_prefix_that_the_doctor_could_take_for_a_lost_hit(start_cluster, monkeypatch):
    cluster, records = await start_cluster("decode"), []
    monkeypatch.setattr(cluster.dispatcher.history, "note_end", lambda record, tenant: records.append(record))
    for options in ({}, OPTIONS):
        raw = RawRequest({"max_tokens": 1} | options, token_ids=prompt_of(PREFIX_TOKENS + 1, "doctor"))
        await rest_of(cluster.dispatcher.stream(raw, tenant=""))
    await eventually(lambda: len(records) == 2)
    assert [len(record.prefix_names) for record in records] == [1, 0]


async def test_workers_of_an_older_release_are_passed_over(start_cluster, reference, monkeypatch):
    attach = DecodeService.Attach

    async def attach_as_released(self, commands, context):
        async for message in attach(self, commands, context):
            message.ClearField("scores_prompts")
            yield message

    with monkeypatch.context() as patch:
        patch.setattr(DecodeService, "Attach", attach_as_released)
        cluster = await start_cluster("prefill", "decode")
    with pytest.raises(KvbatonError, match="older release") as refusal:
        await rest_of(start(cluster))
    assert refusal.value.code == StatusCode.UNAVAILABLE

    await cluster.add_worker("decode")
    assert_whole(await rest_of(start(cluster)), reference)
    assert [bool(worker.loop.stats.steps) for worker in cluster.workers] == [False, False, True]


async def test_an_answer_that_lacks_some_is_an_error(start_cluster, monkeypatch):
    cluster = await start_cluster("decode")
    engine = cluster.workers[0].loop.engine
    add = engine.add
    monkeypatch.setattr(
        engine, "add", lambda job: add(replace(job, sampling=replace(job.sampling, prompt_logprobs=None)))
    )
    with pytest.raises(KvbatonError) as failure:
        await rest_of(start(cluster))
    assert failure.value.code == StatusCode.INTERNAL


@pytest.mark.parametrize("kernels", [True, False])
def test_a_step_has_logits_for_a_few_prompt_tokens_however_large_its_budget(
    tiny_model, reference, kernels, monkeypatch
):
    with closing(make_engine(tiny_model, step_tokens=2048, kernels=kernels)) as engine:
        forward, rows = engine.model.forward, []
        monkeypatch.setattr(engine.model, "forward", lambda spans: rows.append(len(logits := forward(spans))) or logits)
        jobs = [new_job(prompt_of(300, seed), max_tokens=1, prompt_logprobs=2) for seed in range(3)]
        for job in jobs:
            engine.add(job)
        events = run_to_the_end(engine)
    for job in jobs:
        assert_scored(events, job, reference)
    assert max(rows) == MAX_SCORED_ROWS


def test_a_backlog_of_them_is_sent_in_messages_that_grpc_takes():
    rows = long_prompt_rows(120_000)
    events = [rows.between(start, start + MAX_SCORED_ROWS) for start in range(1, rows.end, MAX_SCORED_ROWS)]
    events += [Token("job", choice, 0, 5) for choice in range(2)]
    messages = list(pack_batches(events))

    together, largest = pack_events(events).ByteSize(), max(message.ByteSize() for message in messages)
    assert 16 * largest < MAX_MESSAGE_BYTES < together
    assert [event for message in messages for event in unpack_events(message)] == events
    assert unpack_events(messages[-1])[-2:] == events[-2:]  # the router hands on first tokens together


async def test_a_long_prompts_chunks_can_wait_for_the_client_and_let_other_tasks_run():
    outbox, turns = Outbox(), []
    for chunk in prompt_chunks("id", long_prompt_rows(100_000), Spellings(byte_tokenizer().backend_tokenizer)):
        outbox.put(chunk)
    outbox.close()
    rows = 0
    async for chunk in outbox:
        assert sum(turns[-1:]) == rows
        rows += len(chunk.prompt_logprobs)
        asyncio.get_running_loop().call_soon(turns.append, rows)
    assert rows == 100_000
