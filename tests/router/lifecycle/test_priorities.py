"""Weights and priorities in a running cluster."""

import asyncio
import threading

from kvbaton_core.jobs import Job, Priority, Sampling
from kvbaton_core.tenants import TenantFile
from router.processing.request import RawRequest
from tests.support.engines import GREEDY, prompt_of
from tests.support.waiting import eventually


async def order_of_admission(cluster, requests):
    """Queues (key, priority) pairs behind a full worker, and returns them in the order in which they were answered."""
    (worker,), queue, order = cluster.workers, cluster.dispatcher.model.queue, []
    clients = {key: cluster.client_with(key) for key in cluster.settings.api_key}

    async def ask(number, key, priority):
        await clients[key].generate(prompt_of(40, number), max_tokens=2, priority=priority, **GREEDY).result()
        order.append((key, priority))

    worker.gate.allow(0)
    async with asyncio.TaskGroup() as group:
        for number, request in enumerate([("filler", None), *requests]):
            group.create_task(ask(number, *request))
            await eventually(lambda number=number: worker.gate.waiting and queue.waiting == number)
        worker.gate.allow()
    return order[1:]


async def test_the_queue_goes_by_weight_and_by_the_priority_that_a_tenant_is_allowed(start_cluster):
    cluster = await start_cluster(api_key={name: [name] for name in ("filler", "gold", "free")})
    await cluster.add_worker("decode", page_count=4)  # one request at a time
    cluster.dispatcher.tenants.use(TenantFile(tenants={"gold": {"weight": 3.5, "max_priority": "high"}}))
    free, gold, urgent = ("free", "high"), ("gold", None), ("gold", "high")
    order = await order_of_admission(cluster, [free] * 2 + [gold] * 4 + [urgent] * 2)
    assert order == [urgent, urgent, gold, gold, gold, free, gold, free]


async def test_a_paused_stream_outlasts_the_timeouts_and_stays_in_the_background_when_it_moves(
    start_cluster, reference
):
    cluster = await start_cluster("decode", lease_seconds=0.1, step_timeout_seconds=1, hang_seconds=1)
    (first,), prompt = cluster.workers, prompt_of(20, "paused")
    first.gate.allow(3)
    stream = cluster.client.generate(prompt, max_tokens=12, priority="background", **GREEDY)
    await eventually(lambda: first.gate.waiting)
    first.loop.submit(lambda engine: engine.reserve(Job("on its way", [0], Sampling(2))))  # which pauses it
    first.gate.allow()
    await asyncio.sleep(1.5)
    assert (first.failure, first.loop.stats.tokens_generated, first.loop.is_idle) == (None, 4, True)

    await cluster.add_worker("decode")
    await first.stop()
    answer = await stream.result()
    assert answer.choices[0].token_ids == reference.greedy(prompt, 12)
    assert (answer.timings.migrations, answer.timings.priority) == (1, "background")


async def test_background_requests_avoid_workers_of_an_older_release_while_there_are_others(start_cluster):
    cluster = await start_cluster("prefill", "decode")
    old, new = (cluster.dispatcher.model.directory.workers[worker.id] for worker in cluster.workers)

    async def worker_for_a_request():
        answer = await cluster.client.generate([1, 2], max_tokens=2, priority="background").result()
        return answer.timings.decode_worker

    old.connection.pauses_background = False
    assert await worker_for_a_request() == new.record.id
    new.connection.pauses_background = False
    assert await worker_for_a_request() in (old.record.id, new.record.id)


async def test_a_long_prompt_is_not_tokenized_behind_background_ones(start_cluster, monkeypatch):
    validator = (await start_cluster("decode")).dispatcher.model.validator
    may_end = threading.Event()
    monkeypatch.setattr(validator.tokenizer, "encode_text", lambda text, _: [1] * (text == "chat" or may_end.wait(60)))
    batch = RawRequest({}, text="batch", size_bytes=2 << 20, priority=Priority.BACKGROUND)
    waiting = asyncio.create_task(validator.validate(batch, 100))
    await asyncio.sleep(0)
    await validator.validate(RawRequest({}, text="chat", size_bytes=2 << 20), 100)
    assert not waiting.done()
    may_end.set()
    assert (await waiting).priority is Priority.BACKGROUND
