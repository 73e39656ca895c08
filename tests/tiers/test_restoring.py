"""What was computed once is restored, by any worker, and gives the same answer."""

import asyncio
from dataclasses import replace

import pytest

from kvbaton_core.tiers import cache
from tests.support.engines import GREEDY, B, new_job, prompt_of
from tests.support.request_kinds import KINDS
from tests.support.tiers import PROMPT, WHOLE_BLOCKS, ask, on_linux, replace_workers, saved, segment_files
from tests.support.waiting import eventually


@pytest.mark.parametrize("roles", [["decode"], ["prefill", "decode"]], ids=["colocated", "split"])
async def test_a_new_cluster_restores_every_kind_of_request(start, roles):
    first = await start(*roles)
    requests = [(prompt_of(200, name), sampling) for name, sampling in KINDS.items()]
    expected = [await first.client.generate(prompt, **sampling).result() for prompt, sampling in requests]
    await saved(first)

    second = await start(*roles)
    for (prompt, sampling), computed in zip(requests, expected, strict=True):
        answer = await second.client.generate(prompt, **sampling).result()
        timings = answer.timings
        assert [each.token_ids for each in answer.choices] == [each.token_ids for each in computed.choices]
        assert (computed.timings.restored_n, timings.restored_host_n) == (0, 0)
        assert timings.restored_n == timings.restored_store_n == timings.cache_n == answer.usage.cached_tokens == 192
    assert second.workers[0].loop.stats.prompt_tokens_computed == 8 * len(requests)
    again = await ask(second, requests[0][0])
    assert (again.timings.cache_n, again.timings.restored_n) == (192, 0)


@pytest.mark.parametrize("shared", [B, 100, 512, 530, WHOLE_BLOCKS])
async def test_a_prompt_restores_up_to_where_it_parts_and_saves_only_the_rest(start, reference, store, shared):
    cluster, other = await start("decode"), PROMPT[:shared] + prompt_of(40, "another question")
    await ask(cluster, max_tokens=1)
    (worker,) = await replace_workers(cluster, "decode")
    answer = await ask(cluster, other, max_tokens=1)
    await saved(cluster)

    assert (answer.choices[0].token_ids, answer.timings.restored_n) == (reference.greedy(other, 1), shared // B * B)
    assert worker.cache.counters()["store_tokens_saved"] == (len(other) // B - shared // B) * B
    await replace_workers(cluster, "decode")
    assert (await ask(cluster, [*other, 1])).timings.restored_n == len(other) // B * B


async def test_the_next_turn_restores_the_decode_workers_answer_and_the_prompt_is_saved_once(start, reference):
    cluster = await start("prefill", "decode")
    turn = PROMPT + (await ask(cluster, max_tokens=70)).choices[0].token_ids + [1, 2, 3]
    await saved(cluster)
    assert [worker.cache.counters()["store_tokens_saved"] for worker in cluster.workers] == [WHOLE_BLOCKS, 80]

    await replace_workers(cluster, "prefill", "decode")
    answer = await ask(cluster, turn)
    assert (answer.choices[0].token_ids, answer.timings.restored_n) == (reference.greedy(turn, 4), 768)


@on_linux
async def test_host_memory_outlives_its_workers_and_is_filled_from_the_store(cluster_name, start, reference):
    first = await start("decode")
    await ask(first)
    await saved(first)

    cluster, found = await start(cluster=cluster_name, kv_host_cache="64MB"), []
    for _ in range(2):
        await replace_workers(cluster, "decode")
        answer = await ask(cluster)
        assert answer.choices[0].token_ids == reference.greedy(PROMPT, 4)
        found.append((answer.timings.restored_host_n, answer.timings.restored_store_n))
    assert found == [(0, WHOLE_BLOCKS), (WHOLE_BLOCKS, 0)]


async def test_prompts_that_a_small_cache_has_evicted_are_restored_side_by_side(start, reference, monkeypatch):
    monkeypatch.setattr("kvbaton_core.tiers.restorer._QUEUED_SECONDS", 60)  # or a slow machine computes the last one
    cluster, prompts = await start(), [prompt_of(200, seed) for seed in range(12)]
    worker = await cluster.add_worker("decode", page_count=48)
    for prompt in prompts:
        await ask(cluster, prompt)
        await saved(cluster)
    worker.loop.submit(lambda engine: engine.reset_stats())
    answers = await asyncio.gather(*(ask(cluster, prompt) for prompt in prompts[:8]))

    assert [each.choices[0].token_ids for each in answers] == [reference.greedy(each, 4) for each in prompts[:8]]
    assert worker.loop.stats.prompt_tokens_computed == 8 * 8


@pytest.mark.parametrize(("holder", "restored"), [("other/restore", WHOLE_BLOCKS), ("a hand-off", 0)])
async def test_a_refused_restore_waits_for_another_restore_but_not_for_a_handoff(start, monkeypatch, holder, restored):
    monkeypatch.setattr("kvbaton_core.tiers.restorer._QUEUED_SECONDS", 60)
    cluster = await start("decode")
    await ask(cluster)
    (worker,) = await replace_workers(cluster, "decode")
    await saved(cluster)
    engine, other = worker.loop.engine, new_job(prompt_of(120 * B, "fills the cap"), max_tokens=2)
    await worker.loop.call(lambda engine: engine.reserve(replace(other, id=holder)))
    reserve = engine.reserve

    def reserve_and_free_the_cap(job):  # before the event loop hears of the refusal
        worker.loop.release(holder)
        return reserve(job)

    monkeypatch.setattr(engine, "reserve", reserve_and_free_the_cap)
    assert (await ask(cluster)).timings.restored_n == restored


async def test_a_restore_does_not_evict_the_cached_prefix_of_a_job_that_is_queued(start):
    cluster, (evicted, cached, other) = await start(), (prompt_of(200, seed) for seed in range(3))
    worker = await cluster.add_worker("decode", page_count=64)
    for prompt in (evicted, prompt_of(1000, "takes every page"), cached, other, prompt_of(480, "fills the rest")):
        await ask(cluster, prompt)
        await saved(cluster)
    worker.gate.allow(0)
    asking = [asyncio.create_task(ask(cluster, prompt_of(100, "under way")))]
    await eventually(lambda: worker.gate.waiting)
    for count, prompt in enumerate((cached, evicted), 2):
        asking.append(asyncio.create_task(ask(cluster, prompt)))
        await eventually(lambda count=count: len(worker.cache._transcripts) == count)
    worker.gate.allow()
    timings = [answer.timings for answer in await asyncio.gather(*asking)]
    assert [(each.cache_n, each.restored_n) for each in timings] == [(0, 0), (192, 0), (192, 192)]


async def test_requests_that_come_together_read_their_prefix_once(start):
    cluster = await start("decode")
    await ask(cluster)
    (worker,) = await replace_workers(cluster, "decode")
    answers = await asyncio.gather(*(ask(cluster, [*PROMPT, token]) for token in range(6)))

    assert [answer.timings.cache_n for answer in answers] == [WHOLE_BLOCKS] * 6
    assert sum(answer.timings.restored_n for answer in answers) == WHOLE_BLOCKS
    assert worker.cache.counters()["store_tokens_restored"] == WHOLE_BLOCKS


@pytest.mark.parametrize("placement", ["split", "auto"])
async def test_a_worker_fetches_what_only_another_can_restore(start, reference, tmp_path, placement):
    cluster = await start(placement=placement, metered=True, ttft=60, tpot=0.02, step_tokens=64)
    await cluster.add_worker("decode")
    await ask(cluster)
    (decode,) = await replace_workers(cluster, "decode")
    cluster.settings = cluster.settings.model_copy(update={"kv_store": str(tmp_path / "another host's disk")})
    prefill = await cluster.add_worker("prefill")
    await prefill.link.measure(decode.record)
    directory = cluster.dispatcher.model.directory
    await eventually(lambda: directory.workers[prefill.id].record.link_bytes_per_second)
    await saved(cluster)
    longer = PROMPT + prompt_of(100, "more")
    answer = await ask(cluster, longer)

    assert answer.choices[0].token_ids == reference.greedy(longer, 4)
    assert answer.timings.restored_n == answer.timings.cache_n == WHOLE_BLOCKS
    if placement == "split":  # auto may take the request to the prefix instead
        assert (answer.timings.prefill_worker, answer.timings.fetched_n) == (prefill.id, WHOLE_BLOCKS)


async def test_a_request_in_the_routers_queue_has_its_prefix_restored_meanwhile(start):
    cluster = await start("decode")
    await ask(cluster)
    (worker,) = await replace_workers(cluster, "decode")
    await saved(cluster)
    state = cluster.dispatcher.model.directory.workers[worker.id]
    state.kv_load += (whole_cache := 256 * B)
    asking = asyncio.create_task(ask(cluster))
    await eventually(lambda: worker.loop.stats.kv_pages_cached == WHOLE_BLOCKS // B)
    assert cluster.dispatcher.model.queue.waiting == 1

    state.kv_load -= whole_cache
    assert (await asking).timings.restored_n == WHOLE_BLOCKS


async def test_a_stream_whose_worker_dies_computes_only_what_was_not_saved(start, reference, monkeypatch):
    monkeypatch.setattr(cache, "_SAVE_SECONDS", 0.01)
    cluster = await start("decode")
    (dying,) = cluster.workers
    dying.gate.allow(11 + 70)
    stream = cluster.client.generate(PROMPT, max_tokens=200, **GREEDY)
    while dying.cache.counters()["store_tokens_saved"] < 768:  # a save needs the engine to be between steps
        await eventually(lambda: dying.gate.waiting)
        await asyncio.sleep(0.02)
        dying.gate.allow(1)
    spare = await cluster.add_worker("decode")
    await dying._server.stop(grace=None)
    answer = await stream.result()

    assert (answer.choices[0].token_ids, answer.timings.migrations) == (reference.greedy(PROMPT, 200), 1)
    assert spare.loop.stats.prompt_tokens_computed == 0
    assert spare.cache.counters()["store_tokens_restored"] >= 768 > 100 > answer.timings.recomputed_n
    await dying.stop()


async def test_prompt_log_probabilities_are_computed_whatever_is_saved(start):
    cluster = await start("decode")
    await ask(cluster)
    (worker,) = await replace_workers(cluster, "decode")
    answer = await cluster.client.generate(PROMPT, max_tokens=1, prompt_logprobs=0).result()
    assert (answer.timings.cache_n, worker.cache.counters()["store_tokens_restored"]) == (0, 0)


async def test_nothing_is_saved_by_default(start_cluster):
    (worker,) = (await start_cluster("decode")).workers
    assert (worker.cache, worker.record.tiers) == (None, ())


async def test_a_worker_that_stops_saves_first(start, store):
    cluster = await start("decode")
    await ask(cluster)
    await cluster.workers[0].stop()
    assert len(segment_files(store)) == 2
