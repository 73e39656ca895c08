"""Embedding requests under load and faults, and their accounts."""

import asyncio
import json

import numpy as np
import pytest
from grpc import StatusCode

from kvbaton import KvbatonError
from kvbaton_core.tenants import TenantFile
from kvbaton_core.usage import UsageFile
from router.embeddings import embedder
from router.embeddings.inputs import RawEmbedRequest
from tests.support.commands import kvbaton
from tests.support.embeddings import add_embedding_worker, reference_vectors
from tests.support.waiting import assert_idle, eventually

BULK = [f"{number:040}" for number in range(60)]  # each is a batch


async def held_bulk(apis, **options):
    """Starts a bulk request, and returns it once the first worker has stopped in its first batch, with two jobs."""
    worker = apis.cluster.workers[0]
    worker.gate.allow(0)
    bulk = asyncio.create_task(apis.grpc.embed(BULK, **options))
    await eventually(lambda: worker.gate.waiting and worker.open_jobs >= 2)
    return worker, bulk


async def records(apis):
    await assert_idle(apis.grpc)
    return json.loads(await kvbaton("requests", "--json", at=apis.cluster.router))


async def test_a_query_waits_for_two_batches_of_a_bulk_request_at_most(apis):
    worker, bulk = await held_bulk(apis)
    query = asyncio.create_task(apis.grpc.embed("a query"))
    await eventually(lambda: worker.open_jobs == 3)
    worker.gate.allow(3)
    await query
    assert not bulk.done()
    worker.gate.allow()
    await bulk


async def test_of_bulk_requests_the_one_with_least_left_gets_every_other_batch(apis):
    worker, first = await held_bulk(apis)
    shorter = asyncio.create_task(apis.grpc.embed(["x" * 41] * 20))
    await eventually(lambda: worker.open_jobs == 4)
    worker.gate.allow(9)
    await eventually(lambda: len(worker.batches) == 9)
    assert worker.batches.count([43]) == 4
    worker.gate.allow()
    await asyncio.gather(first, shorter)


@pytest.mark.parametrize("api", ["grpc", "http"])
async def test_a_client_that_leaves_stops_the_work(apis, api):
    (worker,) = apis.cluster.workers
    worker.gate.allow(0)
    asking = apis.grpc.embed(BULK) if api == "grpc" else apis.http.post("/v1/embeddings", json={"input": BULK})
    bulk = asyncio.create_task(asking)
    await eventually(lambda: worker.gate.waiting)
    bulk.cancel()
    assert [record["outcome"] for record in await records(apis)] == ["cancelled"]
    worker.gate.allow()
    await apis.grpc.embed("next")
    assert worker.batches == [[42], [6]]


async def test_the_jobs_of_a_lost_worker_wait_for_its_replacement(apis, embedding_model):
    worker, bulk = await held_bulk(apis)
    await worker.stop()
    await eventually(lambda: not apis.cluster.dispatcher.model.directory.usable())
    replacement = await add_embedding_worker(apis.cluster)
    np.testing.assert_allclose((await bulk).vectors, reference_vectors(embedding_model, BULK), atol=1e-4)
    (record,) = await records(apis)
    assert record["timings"]["migrations"] >= 2 and record["timings"]["prefill_worker"] == replacement.id


async def test_jobs_run_again_if_their_channel_is_closed_under_them(apis, embedding_model):
    worker, bulk = await held_bulk(apis)
    await add_embedding_worker(apis.cluster)
    apis.cluster.dispatcher.mirror.workers[worker.id].connection_task.cancel()  # as when a lost worker is forgotten
    np.testing.assert_allclose((await bulk).vectors, reference_vectors(embedding_model, BULK), atol=1e-4)


async def test_a_draining_worker_finishes_its_jobs_and_gets_no_more(apis):
    worker, bulk = await held_bulk(apis)
    other = await add_embedding_worker(apis.cluster)
    draining = asyncio.create_task(worker.drain(60))
    await eventually(lambda: apis.cluster.dispatcher.model.directory.workers[worker.id].record.draining)
    worker.gate.allow()
    await bulk
    draining.cancel()
    assert (len(worker.batches), len(other.batches)) == (14, len(BULK) - 14)  # a job has seven inputs


async def test_an_input_that_the_model_fails_on_is_given_up_and_the_worker_serves_on(apis):
    (worker,) = apis.cluster.workers
    forward = worker.forward
    worker.forward = lambda arguments: forward(arguments) if len(arguments[0][0]) < 10 else 1 / 0
    with pytest.raises(KvbatonError, match=r"max_tries.*ZeroDivisionError") as failure:
        await apis.grpc.embed("a text that it fails on")
    assert failure.value.code is StatusCode.ABORTED
    assert len((await apis.grpc.embed("fine")).vectors) == 1 and worker.failure is None


async def test_a_batch_that_fails_is_run_in_halves_so_that_only_a_bad_input_is_lost(start_apis, embedding_model):
    apis = await start_apis(max_tries=1)
    (worker,) = apis.cluster.workers
    forward, texts = worker.forward, list("abcdefg")

    def forward_unless_large_or_bad(arguments):
        if len(inputs := arguments[0]) > 2 or any(ord("!") in tokens for tokens in inputs):
            raise MemoryError
        return forward(arguments)

    worker.forward = forward_unless_large_or_bad
    worker.gate.allow(0)
    first = asyncio.create_task(apis.grpc.embed("the first"))
    await eventually(lambda: worker.gate.waiting)
    good, bad = (asyncio.create_task(apis.grpc.embed(given)) for given in (texts, "!"))
    await eventually(lambda: worker.open_jobs == 3)
    worker.gate.allow()
    with pytest.raises(KvbatonError, match="an input of 3 tokens with MemoryError"):
        await bad
    np.testing.assert_allclose((await good).vectors, reference_vectors(embedding_model, texts), atol=1e-4)
    await first


async def test_an_input_of_many_steps_has_the_time_of_as_many(start_apis):
    apis = await start_apis(options={"step_tokens": 1}, step_timeout_seconds=0.5, recovery_seconds=0)
    (worker,) = apis.cluster.workers
    worker.gate.allow(0)
    long = asyncio.create_task(apis.grpc.embed(BULK[0]))
    await eventually(lambda: worker.gate.waiting)
    await asyncio.sleep(0.55)
    worker.gate.allow()
    assert len((await long).vectors) == 1 and worker.failure is None


@pytest.mark.parametrize("fault", ["hangs", "breaks"])
async def test_a_worker_whose_model_is_of_no_use_asks_to_be_replaced(start_apis, fault):
    apis = await start_apis(recovery_seconds=0, **{"step_timeout_seconds": 0.05} if fault == "hangs" else {})
    (worker,) = apis.cluster.workers
    if fault == "hangs":
        worker.gate.allow(0)
    else:
        worker.forward = lambda _: 1 / 0
    with pytest.raises(KvbatonError):
        await apis.grpc.embed("a text")
    assert ("step_timeout_seconds" if fault == "hangs" else "division by zero") in worker.failure


async def test_a_request_that_cannot_start_in_time_is_refused_but_one_that_has_started_is_not(start_apis):
    apis = await start_apis(max_queue_seconds=0)
    worker, bulk = await held_bulk(apis)
    late = asyncio.create_task(apis.http.post("/v1/embeddings", json={"input": "late"}))
    await eventually(lambda: worker.open_jobs == 3)
    await asyncio.sleep(0.11)  # past the least queue timeout
    worker.gate.allow()
    assert ((await late).status_code, (await late).headers["retry-after"]) == (429, "1")
    assert len((await bulk).vectors) == len(BULK)


async def test_the_memory_of_open_requests_is_bounded_but_a_small_one_gets_in(apis, monkeypatch):
    monkeypatch.setattr(embedder, "_MOST_HELD_BYTES", 110_000)
    (worker,) = apis.cluster.workers
    worker.gate.allow(0)
    first = asyncio.create_task(apis.grpc.embed(large := ["a"] * 600))
    await eventually(lambda: worker.gate.waiting)
    assert (await apis.http.post("/v1/embeddings", json={"input": large})).status_code == 429
    small = asyncio.create_task(apis.grpc.embed(["b"] * 200))
    await eventually(lambda: worker.open_jobs == 4)
    worker.gate.allow()
    await asyncio.gather(first, small)
    assert len((await apis.grpc.embed(large)).vectors) == 600


async def test_one_tenant_cannot_take_all_of_the_memory(start_apis, monkeypatch):
    monkeypatch.setattr(embedder, "_MOST_HELD_BYTES", 500_000)
    apis = await start_apis(api_key={"": ["own-key"], "sales": ["sales-key"]})
    (worker,) = apis.cluster.workers

    def post(count, key):  # each input takes about 137 bytes
        body = {"input": ["a"] * count}
        return asyncio.create_task(apis.http.post("/v1/embeddings", json=body, headers={"x-api-key": key}))

    worker.gate.allow(0)
    first = post(2000, "sales-key")
    await eventually(lambda: worker.open_jobs == 2)
    second = post(1100, "sales-key")
    await eventually(second.done)
    others = post(1100, "own-key")
    await eventually(lambda: worker.open_jobs == 4)
    worker.gate.allow()
    assert [(await each).status_code for each in (first, second, others)] == [200, 429, 200]


async def test_token_ids_and_an_answer_that_is_being_sent_count_as_memory(apis, monkeypatch):
    monkeypatch.setattr(embedder, "_MOST_HELD_BYTES", 110_000)
    with pytest.raises(KvbatonError, match="no room"):
        await apis.grpc.embed([[1] * 40] * 100)
    async with apis.cluster.router._embedder.embed(RawEmbedRequest(large := ["a"] * 600), tenant=""):
        assert (await apis.http.post("/v1/embeddings", json={"input": large})).status_code == 429


async def test_keys_limits_usage_metrics_and_records_apply(start_apis, tmp_path):
    apis = await start_apis(api_key={"": ["own-key"], "sales": ["sales-key"]})
    dispatcher = apis.cluster.dispatcher
    dispatcher.tenants.use(TenantFile(tenants={"sales": {"tokens_per_minute": 100, "requests_per_minute": 1}}))
    dispatcher.usage.store = UsageFile(tmp_path / "usage.sqlite")

    def post(texts, key="sales-key"):
        return apis.http.post("/v1/embeddings", json={"input": texts}, headers={"x-api-key": key, "x-request-id": "r1"})

    assert (await post("private", key="wrong")).status_code == 401
    assert (await post(BULK[:3])).status_code == 413
    assert (await post(["private", "words"])).headers["x-ratelimit-limit-tokens"] == "100"
    assert (await post("private")).status_code == 429
    await assert_idle(apis.grpc)

    (line,) = await dispatcher.history.recent("", 10)
    record = json.loads(line)
    assert (record["id"], record["task"], record["choices"], record["timings"]["prompt_n"]) == ("r1", "embed", 2, 16)
    assert b"private" not in line
    assert [row[1:] for row in await dispatcher.usage.read(0, 2**40, 3600)] == [("sales", "tiny", 1, 16, 0, 0)]
    assert (await dispatcher.history.counts())["embedded_tokens|"] == 16
