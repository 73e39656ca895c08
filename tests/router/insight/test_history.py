"""The status, the metrics and the records count the same requests, once each."""

import asyncio
from dataclasses import replace

from prometheus_client.parser import text_string_to_metric_families
from redis.asyncio import Redis

from router.insight.metrics import Metrics
from router.insight.record import unpack_records
from tests.support.engines import GREEDY, prompt_of
from tests.support.waiting import assert_idle


async def test_a_cancelled_stream_is_in_every_account_with_the_tokens_that_it_got(start_cluster):
    cluster = await start_cluster("prefill", "decode")
    await cluster.client.generate(prompt_of(40, "whole"), max_tokens=4, **GREEDY).result()
    async with cluster.client.generate(prompt_of(50, "cut"), max_tokens=1900, **GREEDY) as stream:
        await anext(aiter(stream))
    await assert_idle(cluster.client)

    history, status = cluster.dispatcher.history, await cluster.client.status()
    records = unpack_records(await history.recent("", 10))
    families = text_string_to_metric_families(Metrics(status, await history.counts()).text().decode())
    metrics = {family.name: sum(sample.value for sample in family.samples) for family in families}
    generated = sum(record.timings.predicted_n for record in records)
    assert [record.outcome for record in records] == ["ok", "cancelled"]
    assert [status["totals"][name] for name in ("requests", "prompt_tokens", "completion_tokens")] == [2, 90, generated]
    assert [metrics[f"kvbaton_{name}"] for name in ("placements", "prompt_tokens", "generated_tokens")] == [
        2,
        90,
        generated,
    ]


async def test_counts_whose_reply_comes_too_late_are_added_once(start_cluster, monkeypatch):
    cluster = await start_cluster("decode")
    add, late = cluster.registry.add_history, []

    async def add_and_lose_the_reply(batch):
        await add(batch)
        if batch.counts and not late:
            late.append(batch)
            async with Redis.from_url(cluster.settings.redis_url) as redis:
                await redis.client_pause(3500)
            await cluster.registry.counts()  # which times out

    monkeypatch.setattr(cluster.registry, "add_history", add_and_lose_the_reply)
    for seed in range(2):
        await cluster.client.generate(prompt_of(10, seed), max_tokens=2, **GREEDY).result()
        assert ((await cluster.client.status())["totals"] is None) == (seed == 0)
        await asyncio.sleep(2 * (seed == 0))
    totals = (await cluster.client.status())["totals"]
    assert (len(late), totals["requests"], len(await cluster.dispatcher.history.recent("", 10))) == (1, 2, 2)


async def test_a_backlog_goes_in_small_batches_and_in_order(start_cluster, monkeypatch):
    cluster = await start_cluster("decode")
    await cluster.client.generate(prompt_of(10, "backlog"), max_tokens=2, **GREEDY).result()
    await assert_idle(cluster.client)
    history, add, sizes = cluster.dispatcher.history, cluster.registry.add_history, []
    (record,) = unpack_records(await history.recent("", 10))

    async def add_and_measure(batch):
        sizes.append(max(map(len, batch.records.values()), default=0))
        await add(batch)

    monkeypatch.setattr(cluster.registry, "add_history", add_and_measure)
    for number in range(450):
        history.note_end(replace(record, id=str(number)), "")
    ids = [each.id for each in unpack_records(await history.recent("", 450))]
    assert (ids, max(sizes)) == ([str(number) for number in range(450)], 200)
    assert (await cluster.client.status())["totals"]["requests"] == 451
