"""More requests than the workers can take: who waits, who is refused, and what they are told."""

import asyncio

import httpx
import openai
import pytest
from grpc import StatusCode

from kvbaton import KvbatonError
from tests.support.engines import GREEDY, B, prompt_of
from tests.support.waiting import assert_idle, eventually

AT_THE_WORKER = 4  # prompts of this length that a prefill worker is given at once


def ask(client, seed, length=100, max_tokens=2, **options):
    return client.generate(prompt_of(length, seed), max_tokens=max_tokens, **GREEDY | options).result()


async def fill(cluster, count=AT_THE_WORKER):
    cluster.workers[0].gate.allow(0)
    tasks = [asyncio.create_task(ask(cluster.client, ("filling", number))) for number in range(count)]
    await eventually(lambda: cluster.workers[0].prefill.leases + cluster.dispatcher.model.queue.waiting == count)
    return tasks


async def test_a_refusal_has_a_retry_hint_in_every_api_and_costs_no_prefill(start_cluster):
    cluster = await start_cluster("prefill", "decode", max_queue_seconds=0.1)
    accepted, prefill = await fill(cluster), cluster.workers[0]

    with pytest.raises(KvbatonError, match=r"no worker had room in the 0\.1 s .* try again in 1 s") as refusal:
        await ask(cluster.client, "refused")
    assert (refusal.value.code, refusal.value.retry_after_seconds) == (StatusCode.RESOURCE_EXHAUSTED, 1)
    direct = openai.DefaultAsyncHttpxClient(trust_env=False)
    url = f"http://{cluster.router.record.http}"
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=direct) as http:
        with pytest.raises(openai.RateLimitError) as limited:
            await http.chat.completions.create(model="tiny", messages=[{"role": "user", "content": "hi"}], stream=True)
        ollama = await direct.post(f"{url}/api/generate", json={"prompt": "refused"})
    for response in (limited.value.response, ollama):
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")

    prefill.gate.allow()
    await asyncio.gather(*accepted)
    await assert_idle(cluster.client)
    assert prefill.loop.stats.prompt_tokens_computed == AT_THE_WORKER * 100


async def test_a_request_is_refused_while_its_deadline_leaves_time_to_go_elsewhere(start_cluster):
    cluster = await start_cluster("prefill", "decode")
    accepted = await fill(cluster)
    with pytest.raises(KvbatonError, match="the cluster is busy"):
        await ask(cluster.client, "hurried", timeout=2)
    cluster.workers[0].gate.allow()
    await asyncio.gather(*accepted)


async def test_a_batch_that_has_begun_is_not_refused_for_its_own_length(start_cluster):
    cluster = await start_cluster("prefill", "decode", max_queue_seconds=0.01)
    cluster.workers[0].gate.allow(0)
    body = {"prompt": [prompt_of(100, number) for number in range(8)], "max_tokens": 2}
    async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
        response = asyncio.create_task(http.post(f"http://{cluster.router.record.http}/v1/completions", json=body))
        await eventually(lambda: cluster.dispatcher.model.queue.waiting == 8 - AT_THE_WORKER)
        await asyncio.sleep(0.1)
        cluster.workers[0].gate.allow()
        assert len((await response).json()["choices"]) == 8


async def test_no_prompt_is_prefilled_while_the_decode_pool_has_no_pages_for_its_answer(start_cluster):
    cluster = await start_cluster("prefill")
    prefill, decode = cluster.workers[0], await cluster.add_worker("decode", page_count=16)
    decode.gate.allow(0)
    tasks = [asyncio.create_task(ask(cluster.client, number, B, 4 * B)) for number in range(10)]
    await eventually(lambda: cluster.dispatcher.model.queue.waiting == 7 and prefill.loop.stats.tokens_generated == 3)
    decode.gate.allow()
    answers = await asyncio.gather(*tasks)
    assert decode.loop.stats.preemptions == 0
    assert sum(answer.timings.recomputed_n for answer in answers) == 0


async def test_one_key_cannot_fill_the_queue_ahead_of_another(start_cluster):
    cluster = await start_cluster("prefill", "decode", api_key=["greedy", "modest"])
    flood = await fill(cluster, 40)
    modest = asyncio.create_task(ask(cluster.client_with("modest"), "modest", max_tokens=1))
    await eventually(lambda: cluster.dispatcher.model.queue.waiting == 41 - AT_THE_WORKER)
    cluster.workers[0].gate.allow(12)  # enough for seven of these prompts
    await asyncio.wait_for(modest, 20)
    cluster.workers[0].gate.allow()
    await asyncio.gather(*flood)


async def test_a_large_request_keeps_one_worker_and_other_keys_pass_it(start_cluster):
    cluster = await start_cluster(api_key=["large", "small"])
    workers = [await cluster.add_worker("decode", page_count=32) for _ in range(2)]
    small, queue = cluster.client_with("small"), cluster.dispatcher.model.queue
    for worker in workers:
        worker.gate.allow(0)
    tasks = [asyncio.create_task(ask(small, number, 12 * B)) for number in range(2)]
    await eventually(lambda: all(worker.loop._listeners for worker in workers))
    tasks.append(asyncio.create_task(ask(cluster.client, "large", 21 * B)))
    await eventually(lambda: queue.waiting == 1)
    tasks += (asyncio.create_task(ask(small, ("passing", number), 9 * B)) for number in range(3))
    await eventually(lambda: cluster.dispatcher.active_requests == 6 and queue.waiting == 2)
    for worker in workers:
        worker.gate.allow()
    await asyncio.gather(*tasks)


async def test_requests_go_where_there_are_pages_and_a_pinned_prefix_is_counted_once(start_cluster):
    cluster = await start_cluster()
    small, large = [await cluster.add_worker("decode", page_count=count) for count in (8, 64)]
    for worker in (small, large):
        worker.gate.allow(0)
    tasks = [asyncio.create_task(ask(cluster.client, number, 4 * B)) for number in range(5)]
    await eventually(lambda: (len(small.loop._listeners), len(large.loop._listeners)) == (1, 4))
    for worker in (small, large):
        worker.gate.allow()
    await asyncio.gather(*tasks, ask(cluster.client, "shared", 40 * B + 1))
    await cluster.index_catches_up()

    large.gate.allow(0)
    tasks = [asyncio.create_task(ask(cluster.client, "shared", 40 * B + 1)) for _ in range(3)]
    await eventually(lambda: len(large.loop._listeners) == 3)
    assert cluster.dispatcher.model.directory.workers[large.id].kv_load == 40 * B + 3 * (1 + 2)
    large.gate.allow()
    await asyncio.gather(*tasks)


async def test_one_key_cannot_take_all_of_the_open_requests(start_cluster):
    cluster = await start_cluster("prefill", "decode", api_key=["greedy", "modest"], max_requests=10)
    flood = await fill(cluster, 8)
    with pytest.raises(KvbatonError, match="this API key has 8 requests open, which is its share"):
        await ask(cluster.client, "ninth")
    modest = asyncio.create_task(ask(cluster.client_with("modest"), "modest"))
    await eventually(lambda: cluster.dispatcher.active_requests == 9)
    cluster.workers[0].gate.allow()
    await asyncio.gather(modest, *flood)


async def test_a_stream_of_short_prompts_does_not_starve_a_long_one(start_cluster):
    cluster = await start_cluster()
    for role in ("prefill", "decode"):
        await cluster.add_worker(role, page_count=32)
    finished = []

    async def keep_asking(number):
        while "long" not in finished:
            await ask(cluster.client, (number, len(finished)), 2 * B, B)
            finished.append("short")

    async with asyncio.timeout(60), asyncio.TaskGroup() as clients:
        for number in range(16):
            clients.create_task(keep_asking(number))
        await eventually(lambda: cluster.dispatcher.model.queue.waiting)
        before = len(finished)
        await ask(cluster.client, "long", 30 * B)  # it needs the whole pool
        finished.append("long")
    assert finished.index("long") - before <= 2 * 16
