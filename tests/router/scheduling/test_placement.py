import asyncio
from collections import Counter
from dataclasses import replace

import pytest

from kvbaton_core.kv.format import KvFormat
from kvbaton_core.registry.interface import PlacementRecord
from router.scheduling.interface import Candidate
from router.scheduling.least_loaded import least_loaded
from tests.support.engines import GREEDY, B, prompt_of
from tests.support.models import save_tiny_model
from tests.support.waiting import eventually

FORMAT = KvFormat("weights", "tokenizer", "builtin", "float32", 16, 8192, "layout")


def worker(name, uncached=1000, prefill_load=0, decode_load=0):
    return Candidate(name, "prefill" if name[0] == "p" else "decode", FORMAT, uncached, prefill_load, decode_load)


def place(max_tokens, workers, mode):
    placement = least_loaded(max_tokens, workers, mode)
    return f"{placement.prefill.id} {placement.decode.id}"


@pytest.mark.parametrize(
    ("mode", "workers", "expected"),
    [
        ("split", [worker("p1"), worker("p2", uncached=100), worker("d1")], "p2 d1"),
        ("split", [worker("p1"), worker("p2", uncached=100, prefill_load=2000), worker("d1")], "p1 d1"),
        ("split", [worker("p1"), worker("d1", decode_load=500), worker("d2")], "p1 d2"),
        ("split", [worker("p1"), worker("d1", uncached=8, decode_load=500), worker("d2")], "p1 d1"),
        ("split", [worker("d1", decode_load=10), worker("d2")], "d2 d2"),
        ("split", [worker("p1")], "p1 p1"),
        ("colocated", [worker("p1", uncached=100), worker("d1")], "p1 p1"),
        ("colocated", [worker("p1", decode_load=100), worker("d1")], "d1 d1"),
        ("auto", [worker("p1"), worker("d1")], "p1 d1"),
    ],
)
def test_placement_weighs_cache_hits_against_load(mode, workers, expected):
    assert place(64, workers, mode) == expected


def test_a_worker_with_room_for_the_prompt_alone_still_prefills():
    small = replace(worker("p1", uncached=0), fits_answer=False)
    assert place(64, [small, worker("d1")], "split") == "p1 d1"
    assert place(64, [small, worker("d1")], "colocated") == "d1 d1"


def test_kv_that_cannot_move_is_never_split():
    stuck = [replace(each, kv_format=replace(FORMAT, immovable="why")) for each in (worker("p1"), worker("d1"))]
    assert not any(least_loaded(64, stuck, mode).is_split for mode in ("auto", "split"))


@pytest.mark.parametrize("mode", ["auto", "split"])
def test_a_one_token_answer_needs_the_prefill_pool_alone(mode):
    assert place(1, [worker("p1"), worker("d1")], mode) == "p1 p1"


@pytest.mark.parametrize("mode", ["colocated", "split"])
async def test_a_shared_prefix_goes_to_the_warm_worker_and_spills_over_when_it_is_busy(start_cluster, mode):
    cluster = await start_cluster("prefill", "prefill", "prefill", *["decode"] * (mode == "split"), placement=mode)
    prefix = prompt_of(8 * B, "shared")

    def ask(seed):
        return cluster.client.generate(prefix + prompt_of(B, seed), max_tokens=4, **GREEDY).result()

    warm = (await ask("first")).timings.prefill_worker
    await cluster.index_catches_up()
    one_at_a_time = [await ask(("quiet", index)) for index in range(5)]
    assert {(a.timings.prefill_worker, a.usage.cached_tokens) for a in one_at_a_time} == {(warm, 8 * B)}

    for each in cluster.workers:
        each.gate.allow(0)
    burst = asyncio.gather(*map(ask, range(60)))
    states, queue = cluster.dispatcher.model.directory.workers.values(), cluster.dispatcher.model.queue
    await eventually(lambda: queue.waiting + sum(state.prompts for state in states) == 60)
    booked = {state.record.id: state.prompts for state in states if state.prompts}
    for each in cluster.workers:
        each.gate.allow()
    shares = Counter(answer.timings.prefill_worker for answer in await burst)
    assert len(shares) == len(booked) == 3
    assert max(booked, key=booked.get) == warm


async def test_redis_holds_the_workers_placements_index_and_hit_counts(start_cluster):
    cluster = await start_cluster("prefill", "decode")
    prefill, decode = cluster.workers
    for _ in range(2):
        answer = await cluster.client.generate(prompt_of(3 * B + 1, "redis"), max_tokens=2, **GREEDY).result()
    await cluster.index_catches_up()
    registry = cluster.registry

    assert {(record.id, record.role) for record in await registry.workers()} == {
        (prefill.id, "prefill"),
        (decode.id, "decode"),
    }
    assert len((await registry.index(prefill.id)).stored) == 3
    placement = await eventually(lambda: registry.placement(answer.request_id))
    assert placement == PlacementRecord("split", prefill.id, decode.id)
    totals = (await cluster.client.status())["totals"]
    assert (totals["requests"], totals["cache_hits"], totals["cached_tokens"]) == (2, 1, 3 * B)

    other = cluster.client_with(router=await cluster.add_router())  # it knows of these requests only through Redis

    async def other_router_agrees():
        status = await other.status()
        placements = [{"placement": "split", "reason": "setting", "requests": 2}]
        return (status["totals"], status["placements"]) == (totals, placements)

    await eventually(other_router_agrees)


async def test_eviction_reaches_the_routers_index(start_cluster):
    cluster = await start_cluster()
    await cluster.add_worker("decode", page_count=8)
    for seed in ("old", "new"):
        await cluster.client.generate(prompt_of(7 * B + 1, seed), max_tokens=2, **GREEDY).result()
    (state,) = cluster.dispatcher.model.directory.usable()
    await eventually(lambda: state.index_version > 2)
    await cluster.index_catches_up()
    assert len(state.blocks) == 7


@pytest.mark.parametrize("mode", ["split", "auto"])
async def test_workers_with_different_kv_dtypes_are_not_paired(start_cluster, mode):
    cluster = await start_cluster(placement=mode)
    await cluster.add_worker("prefill", dtype="float16", kernels=False)
    await cluster.add_worker("decode", dtype="bfloat16", kernels=False)
    difference = "kv_dtype differs (float16 and bfloat16)"

    assert any(difference in problem for problem in (await cluster.client.status())["problems"])
    answer = await cluster.client.generate(prompt_of(100, "dtype"), max_tokens=2, **GREEDY).result()
    assert (answer.timings.placement, answer.timings.transfer_bytes) == ("colocated", 0)


async def test_a_worker_with_another_checkpoint_of_the_same_shape_gets_nothing(start_cluster, reference, tmp_path):
    cluster = await start_cluster("prefill")
    stranger = await cluster.add_worker("decode", model=save_tiny_model(tmp_path, seed=1))
    prompt = prompt_of(100, "checkpoint")
    answer = await cluster.client.generate(prompt, max_tokens=8, **GREEDY).result()

    assert (answer.choices[0].token_ids, stranger.loop.stats.steps) == (reference.greedy(prompt, 8), 0)
    (problem,) = (await cluster.client.status())["problems"]
    assert f"worker {stranger.id} is refused: its checkpoint" in problem
