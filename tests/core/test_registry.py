"""One contract for both registries."""

import asyncio
import secrets
from dataclasses import replace

import pytest
from redis import Redis

from kvbaton_core.kv.format import KvFormat
from kvbaton_core.registry import limits as limits_module
from kvbaton_core.registry import memory, redis
from kvbaton_core.registry.announcer import Announcer
from kvbaton_core.registry.answers import MOST_MARKS, AnswerMark
from kvbaton_core.registry.interface import (
    HistoryBatch,
    IndexChange,
    PlacementRecord,
    RouterRecord,
    SegmentEntry,
    StoredResponse,
    WorkerRecord,
)
from kvbaton_core.registry.limits import Amount, Limits, LimitUpdate
from tests.support.waiting import eventually

FORMAT = KvFormat("weights", "tokenizer", "builtin", "float32", 16, 8192, "layout")
WORKER = WorkerRecord(
    "w0", "decode", "127.0.0.1:1", "127.0.0.1:2", "host", 1, "version", FORMAT, 8, 128, index_version=1
)
A, B, C = (bytes([number]) * 16 for number in range(3))


@pytest.fixture(params=["redis", "memory"])
async def registry(request):
    if request.param == "redis":
        registry = redis.RedisRegistry(request.getfixturevalue("redis_url"), secrets.token_hex(4))
    else:
        registry = memory.MemoryRegistry()
    yield registry
    await registry.close()


async def blocks_are(registry, expected):
    index = await registry.index("w0")
    return index is not None and set(index.stored) == expected


async def test_routers_meet_and_one_that_falls_silent_is_forgotten(registry, monkeypatch):
    for module in (memory, redis):
        monkeypatch.setattr(module, "ROUTER_TTL_SECONDS", 1)
    first, second = (RouterRecord(id_, "host", 1, "version", "grpc", "http", loads={"w0": (1, 2)}) for id_ in "ab")
    assert await registry.meet_routers(first) == []
    assert await registry.meet_routers(second) == [first]

    async def alone():
        return not await registry.meet_routers(second)

    await eventually(alone)


async def test_a_tiers_index_is_read_in_pages_and_a_reader_that_missed_a_removal_starts_again(registry, monkeypatch):
    for module in (memory, redis):
        monkeypatch.setattr(module, "TIER_PAGE", 2)
        monkeypatch.setattr(module, "TIER_REMOVALS_KEPT", 1)
    old, new = SegmentEntry(10**12, 1.7e9 + 0.001), SegmentEntry(1, 1.8e9)
    first = await registry.sync_tier("t", None, dict.fromkeys("abc", old))
    second = await registry.sync_tier("t", first.cursor, {"a": new})
    third = await registry.sync_tier("t", second.cursor, {"b": None})
    assert [(each.from_start, each.segments) for each in (first, second, third)] == [
        (True, {"a": old, "b": old}),
        (False, {"c": old, "a": new}),
        (False, {"b": None}),
    ]

    assert not (await registry.sync_tier("t", third.cursor, {"c": None, "d": new})).from_start
    behind = await registry.sync_tier("t", second.cursor, {})
    assert (behind.from_start, behind.segments) == (True, {"a": new, "c": None})
    assert (await registry.sync_tier("t", behind.cursor, {})).segments == {"d": new}
    assert (await registry.sync_tier("another", behind.cursor, {})).from_start


async def test_a_worker_and_its_index_come_and_go(registry):
    assert await registry.announce(WORKER, IndexChange("w0", 1, [A, B], [], whole=True)) is False
    assert await registry.announce(replace(WORKER, index_version=2), IndexChange("w0", 2, [C], [A])) is True
    assert await registry.workers() == [replace(WORKER, index_version=2)]
    assert await blocks_are(registry, {B, C})
    await registry.announce(replace(WORKER, index_version=3), IndexChange("w0", 3, [A], [], whole=True))
    assert await registry.index("w0") == IndexChange("w0", 3, [A], [], whole=True)
    await registry.withdraw("w0")
    assert (await registry.workers(), await registry.index("w0")) == ([], None)


async def test_a_registry_that_has_missed_a_change_asks_for_the_whole_index(registry):
    await registry.announce(WORKER, IndexChange("w0", 1, [A], [], whole=True))
    assert await registry.announce(WORKER, None) is True
    assert await registry.announce(replace(WORKER, index_version=2), None) is False
    assert await registry.announce(replace(WORKER, index_version=4), IndexChange("w0", 4, [B], [])) is False


async def test_a_silent_worker_expires(registry, monkeypatch):
    for module in (memory, redis):
        monkeypatch.setattr(module, "WORKER_TTL_SECONDS", 1)
    await registry.announce(WORKER, None)
    assert await registry.workers() == [WORKER]
    await asyncio.sleep(1.1)
    assert await registry.workers() == []


async def test_a_follower_gets_each_later_change_once(registry):
    await registry.announce(WORKER, IndexChange("w0", 1, [A], []))
    cursor, earlier = await registry.changes(None, 0)
    waiting = asyncio.create_task(registry.changes(cursor, 2))
    await registry.announce(WORKER, change := IndexChange("w0", 2, [B, C], [A]))
    cursor, later = await waiting
    assert (earlier, later) == ([], [change])
    assert await registry.changes(cursor, 0) == (cursor, [])


PLACEMENT = PlacementRecord("split", "w0", "w1")
BATCH = HistoryBatch("r0", 1, {"requests": 1}, {"request": PLACEMENT}, {("all", 2): [b"first"]})


async def test_each_batch_of_history_is_added_once_however_often_and_late_it_is_sent(registry):
    second = HistoryBatch("r0", 2, {"requests": 2, "cached_tokens": 16}, {}, {("all", 2): [b"second", b"third"]})
    for batch in (BATCH, BATCH, second, BATCH, second, HistoryBatch("r1", 1, {"requests": 4}, {}, {})):
        await registry.add_history(batch)
    assert (await registry.placement("request"), await registry.placement("other")) == (PLACEMENT, None)
    assert await registry.counts() == {"requests": 7, "cached_tokens": 16}
    assert await registry.recent_requests("all", 5) == [b"second", b"third"]


async def test_sends_of_one_batch_that_overlap_add_it_once(registry):
    await asyncio.gather(*(registry.add_history(BATCH) for _ in range(8)), return_exceptions=True)
    assert await registry.counts() == {"requests": 1}


async def test_a_worker_rebuilds_an_index_that_was_lost(registry):
    announcer = Announcer(registry, WORKER)
    task = asyncio.create_task(announcer.run())
    announcer.note({A: True, B: True})
    await eventually(lambda: blocks_are(registry, {A, B}))
    await registry.withdraw("w0")
    announcer.note({A: False, C: True})
    await eventually(lambda: blocks_are(registry, {B, C}))
    task.cancel()


async def test_every_redis_key_is_under_the_clusters_prefix_and_expires(redis_url):
    registry = redis.RedisRegistry(f"{redis_url}?db=1", "mine")
    await registry.announce(WORKER, IndexChange("w0", 1, [A], []))
    await registry.add_history(BATCH)
    await registry.close()
    with Redis.from_url(f"{redis_url}?db=1") as client:
        assert [(key.startswith(b"kvbaton:v1:mine:"), client.ttl(key) > 0) for key in client.scan_iter()] == [
            (True, True)
        ] * 8


async def test_a_task_that_uses_the_registry_can_be_cancelled_at_any_moment(registry):
    async def keep_asking():
        while True:
            await registry.workers()
            await asyncio.sleep(0)

    for turns in range(60):
        task = asyncio.create_task(keep_asking())
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task], timeout=2)
        assert task.cancelled(), f"after {turns} turns of the event loop"


async def test_an_owner_s_oldest_responses_make_room_unless_a_newer_one_continues_them(registry):
    async def store(id_, *continues, owner="me"):
        await registry.store_response(owner, StoredResponse(id_, id_.encode() * 10, list(continues)), 30, 600)

    async def kept(owner="me"):
        return "".join(data[:1].decode() for data in await registry.responses(owner, list("abcdefz")) if data)

    await store("z", owner="you")
    for id_ in "abbc":
        await store(id_)
    await store("d", "a", "gone")
    assert (await kept(), await kept("you")) == ("acd", "z")
    assert [await registry.delete_response("me", id_) for id_ in "ddz"] == [True, False, False]
    await store("e")
    assert await kept() == "ace"
    await store("f")
    assert await kept() == "aef"


async def test_a_response_expires_unless_a_newer_one_continues_it(registry):
    await registry.store_response("me", StoredResponse("a", b"a", []), 3, 1)
    await registry.store_response("me", StoredResponse("b", b"b", []), 3, 1)
    await registry.store_response("me", StoredResponse("c", b"c", ["a"]), 3, 600)

    async def expired():
        return await registry.responses("me", ["b"]) == [None]

    await eventually(expired)
    await registry.store_response("me", StoredResponse("d", b"d", []), 3, 600)
    assert await registry.responses("me", list("acd")) == [b"a", b"c", b"d"]


async def judge(registry, router, limits, *claims, open_requests=0, charge=(0, 0), known=(0, 0), alone=(0, 0)):
    claimed = [Amount(*claim) for claim in claims]
    update = LimitUpdate("t", Limits(*limits), open_requests, Amount(*charge), claimed, Amount(*known), Amount(*alone))
    (reply,) = await registry.update_limits(router, [update])
    return [verdict.refused_by for verdict in reply.verdicts], tuple(map(round, reply.used))


async def test_claims_are_granted_whole_and_charges_may_overflow(registry):
    limits = 2, 10, 0
    assert await judge(registry, "a", limits, (1, 0), (0, 6), known=(0, 1)) == (["", ""], (1, 7))
    verdicts = ["tokens_per_minute", "", "requests_per_minute", ""]
    assert await judge(registry, "b", limits, (0, 5), (1, 0), (1, 0), (0, 2), known=(2, 10)) == (verdicts, (2, 9))
    assert await judge(registry, "a", limits, (0, 1), charge=(-1, 20)) == (["tokens_per_minute"], (1, 29))
    assert await judge(registry, "a", limits, charge=(-5, -100)) == ([], (0, 0))
    assert await judge(registry, "b", limits, known=(2, 4), alone=(1, 3)) == ([], (1, 3))
    assert await judge(registry, "b", limits, known=(2, 4), alone=(1, 3)) == ([], (2, 4))


async def test_a_limit_that_is_lowered_keeps_its_share_in_use(registry):
    assert await judge(registry, "a", (60, 100, 0), charge=(60, 50)) == ([], (60, 50))
    assert await judge(registry, "a", (6, 10, 0), (0, 1)) == ([""], (6, 6))
    assert await judge(registry, "a", (12, 20, 0)) == ([], (6, 6))


async def test_a_bucket_drains(registry):
    limits = 0, 60_000, 0
    assert (await judge(registry, "a", limits, (0, 60_000), (0, 1)))[0] == ["", "tokens_per_minute"]
    await asyncio.sleep(0.06)
    assert (await judge(registry, "a", limits, (0, 50), (0, 30_000)))[0] == ["", "tokens_per_minute"]


async def test_a_silent_routers_open_requests_are_forgotten(registry, monkeypatch):
    limits, request = (0, 0, 3), (1, 0)
    assert (await judge(registry, "a", limits, request, open_requests=1))[0] == [""]
    assert (await judge(registry, "b", limits, request, request))[0] == ["", "concurrent_requests"]
    for module in (limits_module, redis):
        monkeypatch.setattr(module, "OPEN_TTL_SECONDS", 0.05)
    await judge(registry, "a", limits, open_requests=2)
    await asyncio.sleep(0.06)
    verdicts, _ = await judge(registry, "b", limits, request, request, request, open_requests=1)
    assert verdicts == ["", "", "concurrent_requests"]


async def test_more_calls_at_once_than_there_are_connections(registry):
    assert await asyncio.gather(*(registry.responses("owner", ["id"]) for _ in range(300))) == [[None]] * 300


async def test_an_answer_takes_each_mark_once_and_only_so_many(registry):
    given = [("a", "x", 5), ("a", "y", 3), ("a", "x", 9), ("b", "x", 1), ("a", "z", 7)]
    marks = [AnswerMark(*each, keep_seconds=60) for each in given]
    assert await registry.mark_answers(marks) == [0, 5, None, 0, 5]
    further = [AnswerMark("a", str(number), 0, 60) for number in range(MOST_MARKS - 2)]
    assert await registry.mark_answers(further) == [7] * (MOST_MARKS - 3) + [None]
