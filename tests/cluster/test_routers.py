"""Several routers on one cluster, and workers and routers that leave under traffic."""

import asyncio

import pytest

from kvbaton import AsyncClient
from tests.support.engines import GREEDY, prompt_of
from tests.support.waiting import eventually


async def held_request(client, workers, prompt):
    """Returns the answer to come, and the worker that is stopped in its first step."""
    for worker in workers:
        worker.gate.allow(0)
    answer = asyncio.create_task(client.generate(prompt, max_tokens=30, **GREEDY).result())
    busy = await eventually(lambda: next((worker for worker in workers if worker.gate.waiting), None))
    for worker in set(workers) - {busy}:
        worker.gate.allow()
    return answer, busy


async def test_a_router_steers_round_the_load_that_another_has_booked(start_cluster):
    cluster = await start_cluster("decode", "decode")
    second = await cluster.add_router()
    async with AsyncClient(second.record.grpc) as client:

        async def worker_for_warm_prompt():
            answer = await client.generate(prompt_of(40, "warm"), max_tokens=1, timeout=20).result()
            return answer.timings.decode_worker

        warm = await worker_for_warm_prompt()
        await cluster.index_catches_up()
        answer, busy = await held_request(cluster.client, cluster.workers, prompt_of(40, "warm") + prompt_of(500, 1))
        seen = second.dispatcher.model.directory.workers[warm]
        await eventually(lambda: seen.others_prefill_load + seen.others_decode_load > 0)
        assert (busy.id, await worker_for_warm_prompt() == warm) == (warm, False)
        assert sorted(router["active_requests"] for router in (await client.status())["routers"]) == [0, 1]

        busy.gate.allow()
        await answer
        await eventually(lambda: seen.others_prefill_load + seen.others_decode_load == 0)


@pytest.mark.parametrize("in_time", [True, False])
async def test_a_draining_worker_gets_nothing_new_and_finishes_or_hands_on_the_rest(start_cluster, reference, in_time):
    cluster, prompt = await start_cluster("decode", "decode"), prompt_of(40, "drain")
    answer, busy = await held_request(cluster.client, cluster.workers, prompt)
    busy.gate.allow(5)
    await eventually(lambda: busy.loop.stats.tokens_generated >= 4)
    draining = asyncio.create_task(busy.drain(60 if in_time else 0))
    await eventually(lambda: cluster.dispatcher.model.directory.workers[busy.id].record.draining)
    assert [member.record.id == busy.id for member in cluster.dispatcher.model.directory.usable()] == [False]
    if in_time:
        assert not draining.done()
        busy.gate.allow()
    await draining
    await busy.stop()
    result = await answer
    assert (result.choices[0].token_ids, result.timings.migrations) == (reference.greedy(prompt, 30), int(not in_time))
    await cluster.router.wait_for_workers({}, gone=(busy.id,))


async def test_a_router_hands_its_ports_to_the_next_and_completes_its_answers(start_cluster, reference):
    cluster, prompt = await start_cluster("decode"), prompt_of(40, "old router")
    old = cluster.router
    answer, worker = await held_request(cluster.client, cluster.workers, prompt)
    new = await cluster.add_router(
        tuple(int(address.rpartition(":")[2]) for address in (old.record.grpc, old.record.http))
    )
    draining = asyncio.create_task(old.drain())
    await asyncio.sleep(0.3)
    later = asyncio.create_task(cluster.client.generate(prompt, max_tokens=30, **GREEDY).result())
    await eventually(lambda: new.dispatcher.active_requests)
    assert (new.record.grpc, draining.done()) == (old.record.grpc, False)
    worker.gate.allow()
    assert [(await each).choices[0].token_ids for each in (answer, later)] == [reference.greedy(prompt, 30)] * 2
    await draining
