"""A cluster whose Redis is replaced by another server."""

import asyncio
import os
import signal
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from redis import Redis

from kvbaton.cluster.redis_server import RedisServer
from kvbaton_core.registry.interface import IndexChange, RegistryError
from kvbaton_core.registry.redis import RedisRegistry
from router.workers.state import PromptBlocks
from tests.core.test_registry import WORKER, A
from tests.support.engines import prompt_of
from tests.support.waiting import eventually


@pytest.fixture
def servers(redis_program):
    with ExitStack() as stack:
        folders = [Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))) for _ in range(2)]
        yield [stack.enter_context(RedisServer(redis_program, folder)) for folder in folders]


async def test_a_move_ends_a_blocked_read_unless_it_is_to_the_same_url(servers):
    old, new = servers
    registry = RedisRegistry(old.url, "moving")
    with Redis.from_url(old.url) as redis:
        reading = asyncio.create_task(registry.changes("0", 2))
        await eventually(lambda: redis.info()["blocked_clients"])
        await registry.move_to(old.url)
        await registry.announce(WORKER, change := IndexChange("w0", 1, [A], []))
        cursor, changes = await reading
        assert changes == [change]

        reading = asyncio.create_task(registry.changes(cursor, 2))
        await eventually(lambda: redis.info()["blocked_clients"])
        await registry.move_to(new.url)
        with pytest.raises(RegistryError, match="Redis has moved"):
            await reading
        assert await registry.workers() == []
        await eventually(lambda: redis.info()["connected_clients"] == 1)
    await registry.close()


async def test_a_cursor_from_a_server_whose_clock_was_ahead_misses_no_later_change(redis_url):
    registry = RedisRegistry(redis_url, "ahead")
    await registry.announce(WORKER, IndexChange("w0", 1, [A], []))
    cursor, _ = await registry.changes(f"{2**60}-0", 0)
    await registry.announce(WORKER, change := IndexChange("w0", 2, [], [A]))
    assert (await registry.changes(cursor, 0))[1] == [change]
    await registry.close()


async def test_workers_and_prefixes_follow_a_move_from_a_frozen_redis_under_a_stream(servers, start_cluster):
    old, new = servers
    cluster = await start_cluster("prefill", "decode", redis_url=old.url)
    expected = await cluster.client.generate(list(range(3, 70)), max_tokens=20, temperature=0).result()
    known = dict(cluster.dispatcher.model.directory.workers)
    cluster.workers[1].gate.allow(3)
    answer = asyncio.create_task(cluster.client.generate(list(range(3, 70)), max_tokens=20, temperature=0).result())
    await eventually(lambda: cluster.workers[1].gate.waiting)
    with Redis.from_url(old.url) as redis:
        pid = redis.info()["process_id"]
    os.kill(pid, signal.SIGSTOP)
    try:
        await cluster.registry.move_to(new.url)

        async def announced():
            indexes = [await cluster.registry.index(worker.id) for worker in cluster.workers]
            return all(index and len(index.stored) >= 4 for index in indexes)

        await eventually(announced)
        cluster.workers[1].gate.allow()
        assert (await answer).choices[0].token_ids == expected.choices[0].token_ids
        await cluster.client.generate(list(range(80, 150)), max_tokens=2).result()
        await cluster.index_catches_up()
        assert cluster.dispatcher.model.directory.workers == known
    finally:
        os.kill(pid, signal.SIGCONT)


async def test_without_redis_conversations_stay_with_their_kv_and_the_index_is_bounded(servers, start_cluster):
    redis = servers[0]
    cluster = await start_cluster("decode", "decode", "decode", redis_url=redis.url, placement="colocated")
    directory = cluster.dispatcher.model.directory
    redis.__exit__()
    await eventually(lambda: not cluster.dispatcher.mirror.reachable)

    async def ask(prompt):
        return (await cluster.client.generate(prompt, max_tokens=8).result()).timings

    prompts = [prompt_of(129, f"conversation {number}") for number in range(6)]
    first = await asyncio.gather(*map(ask, prompts))
    assert len({timings.decode_worker for timings in first}) > 1
    second = [await ask([*prompt, 5, 6]) for prompt in prompts]
    assert [(each.decode_worker, each.cache_n) for each in second] == [(each.decode_worker, 128) for each in first]

    worker = directory.workers[first[0].decode_worker]
    pages, size = worker.record.page_count, worker.record.kv_format.block_size
    older, newer = (PromptBlocks([token] * ((pages - 2) * size + 1), b"root") for token in (1, 2))
    for prompt in (older, newer):
        worker.assume_cached(prompt)
    assert worker.blocks == {*newer[size], *older[size][:2]}

    redis.__enter__()
    await eventually(lambda: all(directory.workers[w.id].blocks == w._announcer.blocks for w in cluster.workers))
