"""Whatever happens to a tier costs a counted recompute, and never a wrong token or a stalled stream."""

import asyncio
import errno
import os
import shutil
import threading
import time

import pytest
from redis.asyncio import Redis

from kvbaton.worker import server
from kvbaton_core.kv import page_files
from kvbaton_core.registry.redis import key_prefix
from kvbaton_core.tiers import cache, tier
from kvbaton_core.tiers.saver import Saver
from tests.support.engines import GREEDY, TOKEN_BYTES, B, prompt_of
from tests.support.models import save_tiny_model
from tests.support.tiers import (
    PROMPT,
    WHOLE_BLOCKS,
    ask,
    flip_a_bit,
    on_linux,
    replace_workers,
    saved,
    segment_files,
    size_of,
    stalled,
)
from tests.support.waiting import assert_idle, eventually


@pytest.fixture
async def cluster(start):
    """One with a new worker, and `PROMPT` in its store."""
    cluster = await start("decode")
    await ask(cluster)
    await replace_workers(cluster, "decode")
    return cluster


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr(tier, "_FIRST_PAUSE_SECONDS", 0.2)


def swap(paths):
    first, second = (path.read_bytes() for path in paths)
    paths[0].write_bytes(second.ljust(len(first)))
    paths[1].write_bytes(first)


DAMAGE = {
    "a flipped bit": lambda paths: [flip_a_bit(path) for path in paths],
    "a flipped checksum": lambda paths: [flip_a_bit(path, share=0) for path in paths],
    "a torn write": lambda paths: [os.truncate(path, path.stat().st_size - 1) for path in paths],
    "zeros after a crash": lambda paths: [path.write_bytes(bytes(path.stat().st_size)) for path in paths],
    "another segment's pages": swap,
    "a removed folder": lambda paths: shutil.rmtree(paths[0].parents[3]),
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_store_is_recomputed_and_mended(cluster, store, reference, damage):
    DAMAGE[damage](segment_files(store))
    answer = await ask(cluster)
    assert (answer.choices[0].token_ids, answer.timings.restored_n) == (reference.greedy(PROMPT, 4), 0)
    assert cluster.workers[0].cache.counters()["store_restores_failed"] == 1

    await replace_workers(cluster, "decode")
    again = await ask(cluster)
    assert (again.choices, again.timings.restored_n) == (answer.choices, WHOLE_BLOCKS)


async def test_what_comes_before_the_damage_is_restored(cluster, store, reference):
    flip_a_bit(min(segment_files(store), key=lambda path: path.stat().st_size))
    answer = await ask(cluster)
    assert (answer.choices[0].token_ids, answer.timings.restored_n) == (reference.greedy(PROMPT, 4), 512)


@on_linux
async def test_the_store_stands_in_for_damaged_host_memory(cluster_name, start):
    cluster = await start("decode", cluster=cluster_name, kv_host_cache="64MB")
    expected = await ask(cluster)
    (worker,) = await replace_workers(cluster, "decode")
    DAMAGE["a flipped bit"](segment_files(worker.cache.tiers[0].folder.path))
    answer = await ask(cluster)
    assert (answer.choices, answer.timings.restored_store_n) == (expected.choices, WHOLE_BLOCKS)


@pytest.mark.parametrize("differs", ["tenant", "checkpoint", "kv dtype", "block size", "weight bits", "loader"])
async def test_pages_serve_only_the_same_tenant_model_and_precision(cluster, start, store, tmp_path, differs):
    settings = {"tenant": {"api_key": ["key"]}, "weight bits": {"weight_bits": 8}}.get(differs, {})
    settings |= {"vllm_args": {"load_format": "dummy"}} if differs == "loader" else {}
    if differs == "checkpoint":
        settings["model"] = save_tiny_model(tmp_path / "other", rms_norm_eps=1e-3)
    options = {"kv dtype": {"kv_dtype": "float16"}, "block size": {"block_size": 2 * B}}.get(differs, {})
    other, theirs = await start(**settings), segment_files(store)
    await other.add_worker("decode", **options)
    expected = await ask(other)
    assert expected.timings.restored_n == 0

    # Nor do they under the names that the other cluster looks for.
    (worker,) = await replace_workers(other, "decode", **options)
    for path in set(segment_files(store)) - set(theirs):
        path.write_bytes(max((each.read_bytes() for each in theirs), key=len) * 2)
    answer = await ask(other)
    assert (answer.choices, answer.timings.restored_n) == (expected.choices, 0)
    assert worker.cache.counters()["store_restores_failed"] == 1


@on_linux
async def test_a_stalled_read_is_given_up_and_lands_in_no_page(cluster, store, reference, monkeypatch, short_pauses):
    monkeypatch.setattr(page_files, "READ_SECONDS", 0.5)
    (worker,), prompt = await replace_workers(cluster, "decode", page_count=48), prompt_of(760, "takes every page")
    with stalled(segment_files(store)):
        waiting = asyncio.create_task(ask(cluster))
        assert (await ask(cluster, [1, 2])).choices[0].token_ids == reference.greedy([1, 2], 4)
        answer = await waiting
        assert "cannot be read: it did not answer in 0.5 s" in worker.cache.tiers[0].reads.problem
        await ask(cluster, prompt)
    await eventually(lambda: not worker.loop.engine.kv_memory.ring.in_use)

    assert (answer.choices[0].token_ids, answer.timings.restored_n) == (reference.greedy(PROMPT, 4), 0)
    assert worker.cache.counters()["store_restores_failed"] == 1
    assert (await ask(cluster, prompt)).choices[0].token_ids == reference.greedy(prompt, 4)
    await eventually(lambda: not worker.cache.tiers[0].reads.active)
    assert (await ask(cluster)).timings.restored_n == WHOLE_BLOCKS


@on_linux
async def test_a_request_that_is_cancelled_during_its_restore_leaves_nothing_held(cluster, store):
    (worker,) = cluster.workers
    with stalled(segment_files(store)):
        asking = asyncio.create_task(ask(cluster))
        await eventually(lambda: worker.loop.stats.kv_pages_held)
        asking.cancel()
        await eventually(lambda: not worker.cache._transcripts)
    await assert_idle(cluster.client)
    assert worker.loop.stats.prompt_tokens_computed == 0


async def test_pages_that_are_reused_while_a_write_stalls_are_not_saved(start, store, monkeypatch):
    write, writing, may_write = page_files._write, threading.Event(), threading.Event()
    monkeypatch.setattr(page_files, "_write", lambda *given: (writing.set(), may_write.wait(), write(*given)))
    cluster = await start()
    worker = await cluster.add_worker("decode", page_count=48)
    expected = await ask(cluster)
    await eventually(writing.is_set)
    await ask(cluster, prompt_of(760, "takes every page"))
    may_write.set()
    await saved(cluster)

    assert worker.cache.counters()["store_tokens_dropped"] == WHOLE_BLOCKS
    assert not list(store.rglob("*.tmp.kv"))
    answer = await ask(cluster)
    assert (answer.choices, answer.timings.cache_n) == (expected.choices, 0)


async def test_a_full_disk_is_counted_and_reported_and_then_used_again(start, store, monkeypatch, short_pauses):
    def write_to_a_full_disk(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    cluster = await start("decode")
    (worker,) = cluster.workers
    with monkeypatch.context() as full:
        full.setattr(os, "pwritev", write_to_a_full_disk)
        await ask(cluster)
        await eventually(lambda: "cannot be written: No space left" in worker.record.tiers[0].problem)
        await saved(cluster)
    assert worker.cache.counters()["store_saves_failed"]
    assert not list(store.rglob("*.kv"))

    await eventually(lambda: not worker.cache.tiers[0].writes.active)
    await ask(cluster)
    await eventually(lambda: len(segment_files(store)) == 2 and not worker.record.tiers[0].problem)


async def test_a_folder_that_cannot_be_opened_leaves_the_worker_serving(start, store, monkeypatch, short_pauses):
    monkeypatch.setattr(tier, "_LEAST_SCAN_INTERVAL", 0.1)
    store.write_text("not a folder")
    cluster = await start("decode")
    (worker,) = cluster.workers
    await ask(cluster)
    assert "cannot be written" in worker.record.tiers[0].problem

    store.unlink()
    await eventually(lambda: worker.record.tiers[0].id and not worker.cache.tiers[0].writes.active)
    await ask(cluster)
    await eventually(lambda: segment_files(store))


async def test_a_slow_disk_is_not_used_until_its_measurement_is_stale(start, monkeypatch):
    cluster = await start("decode", metered=True)
    await ask(cluster)
    (worker,) = await replace_workers(cluster, "decode", page_count=48)
    (store,) = worker.cache.tiers
    store.meter.restart(1 << 20, (now := time.monotonic()) - 10, now)
    await eventually(lambda: worker.record.tiers[0].bytes_per_second)
    assert (await ask(cluster)).timings.restored_n == 0

    await ask(cluster, prompt_of(760, "takes every page"))
    monkeypatch.setattr(cache, "_STALE_SECONDS", 0)
    await eventually(lambda: worker.record.tiers[0].speed_is_stale)
    assert (await ask(cluster)).timings.restored_n == WHOLE_BLOCKS


async def test_two_clusters_share_one_folder_and_its_limit(start, store, reference, monkeypatch):
    monkeypatch.setattr(tier, "_LEAST_SCAN_INTERVAL", 0.1)
    monkeypatch.setattr(tier, "_SCAN_SHARE", 1)
    limit = 1000 * TOKEN_BYTES
    clusters = [await start(kv_store_size=limit) for _ in range(2)]
    prompts = [prompt_of(200, seed) for seed in range(8)]
    for each in clusters:
        await each.add_worker("decode", page_count=32)

    async def answers(cluster, prompts):
        return [(await ask(cluster, prompt)).choices[0].token_ids for prompt in prompts]

    first, second = await asyncio.gather(answers(clusters[0], prompts * 2), answers(clusters[1], prompts[::-1] * 2))
    assert first == second[::-1] == [reference.greedy(prompt, 4) for prompt in prompts] * 2
    await eventually(lambda: limit / 2 < size_of(store) <= limit)


async def test_the_index_comes_back_when_redis_loses_it(cluster, redis_url):
    directory, (worker,) = cluster.dispatcher.model.directory, cluster.workers
    await saved(cluster)
    before = directory.tiers[worker.record.tiers[0].id]
    async with Redis.from_url(redis_url) as redis:
        await redis.delete(*await redis.keys(f"{key_prefix(cluster.settings.cluster)}tier:*"))
    await eventually(
        lambda: any(each is not before and each.sizes == before.sizes for each in directory.tiers.values())
    )
    assert (await cluster.client.generate(PROMPT, max_tokens=1, **GREEDY).result()).timings.restored_n == WHOLE_BLOCKS


async def test_a_drain_waits_for_a_slow_disk_to_take_the_last_requests_kv(start, monkeypatch):
    monkeypatch.setattr(cache, "_FINISH_SECONDS", 0)
    monkeypatch.setattr(server, "_NOTICE_SECONDS", 0.01)
    cluster = await start("decode")
    (worker,), may_write, save = cluster.workers, asyncio.Event(), Saver._write_and_publish

    async def slowly(*arguments):
        await may_write.wait()
        await save(*arguments)

    monkeypatch.setattr(Saver, "_write_and_publish", slowly)
    await ask(cluster)
    asyncio.get_running_loop().call_later(0.5, may_write.set)
    await worker.drain(30)
    await worker.stop()
    cluster.workers.clear()
    await cluster.add_worker("decode")
    await saved(cluster)
    assert (await ask(cluster)).timings.restored_n == WHOLE_BLOCKS
