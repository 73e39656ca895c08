"""The registry in Redis. Every key expires, so a cluster that has gone leaves nothing behind for long.

Under `kvbaton:v1:<cluster>:`

    workers           set of worker ids
    worker:<id>       JSON of the worker's record
    blocks:<id>       set of the block hashes in its prefix cache
    changes           stream of changes to those sets, which routers follow
    tier:<id>:
      entries         hash of each segment's size and priority, which are empty once it is removed
      order           sorted set of the same names, by the number of their last change
      removed         sorted set of those that are removed, of which only the latest are kept
      state           hash of the `epoch`, the last `number`, and the last removal that was `forgotten`
    routers           set of router ids
    router:<id>       JSON of the router's record, with the load that it has booked on each worker
    request:<id>      JSON of where the request was placed
    answer:<id>       hash of the places from which a gRPC answer was resumed or counted, with the tokens counted
    recent:<name>     list of the JSON records of the last requests: `all`, or one tenant's
    recent:<name>:tallies  list of the JSON tallies of what routers saw that left no record
    counts            hash of the counts behind the status and /metrics
    batch:<id>        the number of the last batch of history that one router has added
    limits:<tenant>   JSON of what a tenant has used of its limits, and of its open requests on each router
    responses:<owner>:
      data:<id>       a stored response
      order           sorted set of their ids, oldest first
      sizes           hash of their sizes by id, with the `total`, and the `clock` that orders them
"""

import math
import secrets
from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import to_json

from kvbaton_core.hashing import HASH_BYTES
from kvbaton_core.registry.answers import MOST_MARKS, AnswerMark
from kvbaton_core.registry.interface import (
    CHANGES_KEPT,
    RECENT_TTL_SECONDS,
    REQUEST_TTL_SECONDS,
    ROUTER_TTL_SECONDS,
    TIER_PAGE,
    TIER_REMOVALS_KEPT,
    TIER_TTL_SECONDS,
    WORKER_TTL_SECONDS,
    HistoryBatch,
    IndexChange,
    PlacementRecord,
    RouterRecord,
    SegmentEntry,
    StoredResponse,
    TierChanges,
    TierCursor,
    WorkerRecord,
)
from kvbaton_core.registry.limits import OPEN_TTL_SECONDS, Amount, LimitReply, LimitUpdate, Verdict
from kvbaton_core.registry.redis_client import RedisClient

_COUNTS_TTL_SECONDS = 7 * 24 * 3600
_WORKER = TypeAdapter(WorkerRecord)
_ROUTER = TypeAdapter(RouterRecord)
_PLACEMENT = TypeAdapter(PlacementRecord)
# Scripts, since several routers write at once. A response that has expired counts until it is dropped, which does no
# harm: it is older than any that has not.
_DROP_RESPONSE = """
local order, sizes, data = KEYS[1], KEYS[2], ARGV[1]
local function drop(id)
    local size = redis.call('HGET', sizes, id)
    if size then redis.call('HINCRBY', sizes, 'total', -size) end
    redis.call('HDEL', sizes, id)
    redis.call('ZREM', order, id)
    return redis.call('DEL', data .. id)
end
"""
_DELETE_RESPONSE = _DROP_RESPONSE + "return drop(ARGV[2])"
_STORE_RESPONSE = f"""{_DROP_RESPONSE}
local limit, ttl, bytes, id = tonumber(ARGV[2]), ARGV[3], ARGV[4], ARGV[#ARGV]
drop(id)
redis.call('SET', data .. id, bytes)
redis.call('HSET', sizes, id, #bytes)
redis.call('HINCRBY', sizes, 'total', #bytes)
for i = 5, #ARGV do
    if redis.call('PEXPIRE', data .. ARGV[i], ttl) == 1 then
        redis.call('ZADD', order, redis.call('HINCRBY', sizes, 'clock', 1), ARGV[i])
    end
end
redis.call('PEXPIRE', order, ttl)
redis.call('PEXPIRE', sizes, ttl)
while tonumber(redis.call('HGET', sizes, 'total')) > limit do
    drop(redis.call('ZRANGE', order, 0, 0)[1])
end
"""
_SYNC_TIER = """
local entries, order, removed, state = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local ttl, page, kept, cursor, began_at = ARGV[1], ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[6]), tonumber(ARGV[7])
redis.call('HSETNX', state, 'epoch', ARGV[4])
for i = 8, #ARGV, 2 do
    local name, value = ARGV[i], ARGV[i + 1]
    if redis.call('HGET', entries, name) ~= value then
        local number = redis.call('HINCRBY', state, 'number', 1)
        redis.call('HSET', entries, name, value)
        redis.call('ZADD', order, number, name)
        if value == '' then redis.call('ZADD', removed, number, name) else redis.call('ZREM', removed, name) end
    end
end
while redis.call('ZCARD', removed) > kept do
    local oldest = redis.call('ZPOPMIN', removed)
    redis.call('HDEL', entries, oldest[1])
    redis.call('ZREM', order, oldest[1])
    redis.call('HSET', state, 'forgotten', oldest[2])
end
for _, key in ipairs(KEYS) do redis.call('EXPIRE', key, ttl) end
local epoch, latest, forgotten = unpack(redis.call('HMGET', state, 'epoch', 'number', 'forgotten'))
local from_start = epoch ~= ARGV[5] or tonumber(forgotten or 0) > math.max(cursor, began_at)
    or cursor > tonumber(latest or 0)
if from_start then cursor, began_at = 0, tonumber(latest or 0) end
local names, values = redis.call('ZRANGEBYSCORE', order, cursor + 1, '+inf', 'LIMIT', 0, page), {}
if #names > 0 then
    values, cursor = redis.call('HMGET', entries, unpack(names)), tonumber(redis.call('ZSCORE', order, names[#names]))
end
return {epoch, cursor, began_at, from_start and 1 or 0, names, values}
"""
# The rules of `TenantLedger`, on Redis's clock. Figures go back as text, since Redis would round them down.
_UPDATE_LIMITS = """
local router, ttl, clock, replies = ARGV[1], tonumber(ARGV[2]), redis.call('TIME'), {}
local now = clock[1] + clock[2] / 1e6
for index, update in ipairs(cjson.decode(ARGV[3])) do
    local key, limits, own = KEYS[index + 1], update.limits, update.open_requests
    local stored = redis.call('GET', key)
    local state = stored and cjson.decode(stored) or {used = update.known, at = now, open = {}}
    local used, minutes, elsewhere, verdicts = state.used, math.max(0, now - state.at) / 60, 0, {}
    local function add(amount)
        for i = 1, 2 do used[i] = limits[i] > 0 and math.max(0, used[i] + amount[i]) or 0 end
    end
    local function overflows(claim, i) return claim[i] > 0 and limits[i] > 0 and used[i] + claim[i] > limits[i] end
    for i = 1, 2 do
        if state.limits and limits[i] < state.limits[i] then used[i] = used[i] * limits[i] / state.limits[i] end
    end
    add({-minutes * limits[1], -minutes * limits[2]})
    for i = 1, 2 do used[i] = math.max(used[i], math.min(used[i] + update.granted_alone[i], update.known[i])) end
    add(update.charge)
    for id, entry in pairs(state.open) do
        if id == router or entry[2] <= now then state.open[id] = nil else elsewhere = elsewhere + entry[1] end
    end
    for _, claim in ipairs(update.claims) do
        local refused_by = overflows(claim, 1) and 'requests_per_minute' or overflows(claim, 2) and 'tokens_per_minute'
            or claim[1] > 0 and limits[3] > 0 and own + elsewhere >= limits[3] and 'concurrent_requests'
        if not refused_by then
            add(claim)
            own = own + claim[1]
        end
        table.insert(verdicts, {refused_by or '', tostring(used[1]), tostring(used[2])})
    end
    state.at, state.limits, state.open[router] = now, limits, {own, now + ttl}
    local minutes_to_drain = math.max(1, used[2] / math.max(1, limits[2]))
    redis.call('SET', key, cjson.encode(state), 'EX', math.ceil(60 * minutes_to_drain + 60))
    replies[index] = {verdicts, tostring(used[1]), tostring(used[2])}
end
return {redis.call('SCARD', KEYS[1]), replies}
"""
# The rules of `AnswerMarks`.
_MARK_ANSWERS = """
local replies = {}
for index, mark in ipairs(cjson.decode(ARGV[2])) do
    local key, most = KEYS[index], 0
    local earlier = redis.call('HVALS', key)
    for _, tokens in ipairs(earlier) do most = math.max(most, tonumber(tokens)) end
    replies[index] = #earlier < tonumber(ARGV[1]) and redis.call('HSETNX', key, mark[2], mark[3]) == 1 and most
    if replies[index] and redis.call('TTL', key) < mark[4] then redis.call('EXPIRE', key, mark[4]) end
end
return replies
"""


def key_prefix(cluster: str) -> str:
    return f"kvbaton:v1:{cluster}:"


class RedisRegistry:
    def __init__(self, url: str, cluster: str) -> None:
        self._prefix = key_prefix(cluster)
        self._client = RedisClient(url)
        self._cursor_moves = -1  # the client's `moves` when the cursor of `changes` was last checked
        self._limits_sent: dict[tuple[str, str], int] = {}  # the client's `moves`, by router and tenant

    async def move_to(self, url: str) -> None:
        """Uses another Redis from now on. To callers it is as if theirs had restarted, empty."""
        await self._client.move_to(url)

    async def announce(self, worker: WorkerRecord, change: IndexChange | None) -> bool:
        record, blocks = self._key("worker", worker.id), self._key("blocks", worker.id)
        async with self._client.call() as redis:
            batch = redis.pipeline(transaction=True)
            batch.get(record)
            batch.set(record, _WORKER.dump_json(worker))
            batch.sadd(self._key("workers"), worker.id)
            if change:
                if change.whole:
                    batch.delete(blocks)
                if change.stored:
                    batch.sadd(blocks, *change.stored)
                if change.evicted:
                    batch.srem(blocks, *change.evicted)
                batch.xadd(self._key("changes"), _pack_change(change), maxlen=CHANGES_KEPT)
            for key in (record, blocks, self._key("workers"), self._key("changes")):
                batch.expire(key, WORKER_TTL_SECONDS)
            before, *_ = await batch.execute()
        # A replica that has taken over may have the record, and lack the last changes.
        return bool(before) and _WORKER.validate_json(before).index_version == worker.index_version - bool(change)

    async def withdraw(self, worker_id: str) -> None:
        async with self._client.call() as redis:
            await redis.delete(self._key("worker", worker_id), self._key("blocks", worker_id))

    async def workers(self) -> list[WorkerRecord]:
        return [_WORKER.validate_json(record) for record in await self._records("worker")]

    async def index(self, worker_id: str) -> IndexChange | None:
        async with self._client.call() as redis:
            batch = redis.pipeline(transaction=True)
            batch.get(self._key("worker", worker_id)).smembers(self._key("blocks", worker_id))
            record, blocks = await batch.execute()
        if record is None:
            return None
        return IndexChange(worker_id, _WORKER.validate_json(record).index_version, list(blocks), [], whole=True)

    async def changes(self, cursor: str | None, wait_seconds: float) -> tuple[str, list[IndexChange]]:
        key, moves = self._key("changes"), self._client.moves
        async with self._client.call() as redis:
            if cursor and (streams := await redis.xread({key: cursor}, block=max(1, round(wait_seconds * 1000)))):
                entries = streams[0][1]
                return entries[-1][0].decode(), [_unpack_change(fields) for _, fields in entries]
            if cursor and moves == self._cursor_moves:  # the newest entry may be a whole index, so it is seldom read
                return cursor, []
            newest = await redis.xrevrange(key, count=1)
        self._cursor_moves = moves
        end = newest[0][0].decode() if newest else "0"
        # A cursor from another server may be ahead of this one's stream, and would then see nothing for a while.
        return min(cursor or end, end, key=lambda entry_id: [*map(int, entry_id.split("-"))]), []

    async def sync_tier(
        self, tier_id: str, cursor: TierCursor | None, changes: dict[str, SegmentEntry | None]
    ) -> TierChanges:
        keys = [self._key("tier", tier_id, name) for name in ("entries", "order", "removed", "state")]
        # A cursor holds on one server only: a replica that has taken over has the same epoch, and reuses numbers.
        server, (epoch, number, began_at) = f"@{self._client.moves}", cursor or ("", 0, 0)
        arguments = [TIER_TTL_SECONDS, TIER_PAGE, TIER_REMOVALS_KEPT, secrets.token_hex(8)]
        arguments += epoch.removesuffix(server), number, began_at
        for name, entry in changes.items():
            arguments += name, " ".join(map(str, entry or ()))
        async with self._client.call() as redis:
            stored, number, began_at, from_start, names, values = await redis.eval(_SYNC_TIER, 4, *keys, *arguments)
        segments = {name.decode(): _unpack_entry(value) for name, value in zip(names, values, strict=True)}
        return TierChanges(TierCursor(stored.decode() + server, number, began_at), segments, bool(from_start))

    async def meet_routers(self, router: RouterRecord) -> list[RouterRecord]:
        async with self._client.call() as redis:
            batch = redis.pipeline(transaction=True)
            batch.set(self._key("router", router.id), _ROUTER.dump_json(router), ex=ROUTER_TTL_SECONDS)
            batch.sadd(self._key("routers"), router.id).expire(self._key("routers"), ROUTER_TTL_SECONDS)
            await batch.execute()
        records = map(_ROUTER.validate_json, await self._records("router"))
        return [record for record in records if record.id != router.id]

    async def add_history(self, batch: HistoryBatch) -> None:
        last_batch, counts = self._key("batch", batch.writer_id), self._key("counts")
        async with self._client.call() as redis, redis.pipeline(transaction=True) as write:
            await write.watch(last_batch)  # an earlier send of this batch may still be on its way
            if int(await write.get(last_batch) or 0) >= batch.number:
                return
            write.multi()
            write.set(last_batch, batch.number, ex=RECENT_TTL_SECONDS)
            for name, amount in batch.counts.items():
                write.hincrby(counts, name, amount)
            for request_id, placement in batch.placements.items():
                write.set(self._key("request", request_id), _PLACEMENT.dump_json(placement), ex=REQUEST_TTL_SECONDS)
            for (list_name, kept), records in batch.records.items():
                key = self._key("recent", list_name)
                write.rpush(key, *records).ltrim(key, -kept, -1).expire(key, RECENT_TTL_SECONDS)
            await write.expire(counts, _COUNTS_TTL_SECONDS).execute()

    async def update_limits(self, router_id: str, updates: list[LimitUpdate]) -> list[LimitReply]:
        keys = [self._key("routers"), *(self._key("limits", update.tenant_id) for update in updates)]
        async with self._client.call() as redis:
            moves = self._client.moves
            # Another server may lack any of what the router knows of, and not only what it has granted alone.
            updates = [
                each
                if self._limits_sent.get((router_id, each.tenant_id), 0) == moves
                else replace(each, granted_alone=each.known)
                for each in updates
            ]
            arguments = router_id, OPEN_TTL_SECONDS, to_json(updates)
            routers, replies = await redis.eval(_UPDATE_LIMITS, len(keys), *keys, *arguments)
        self._limits_sent |= {(router_id, update.tenant_id): moves for update in updates}
        return [LimitReply([*map(_unpack_verdict, each)], _unpack_amount(used), routers) for each, *used in replies]

    async def mark_answers(self, marks: list[AnswerMark]) -> list[int | None]:
        keys = [self._key("answer", mark.answer_id) for mark in marks]
        async with self._client.call() as redis:
            return list(await redis.eval(_MARK_ANSWERS, len(keys), *keys, MOST_MARKS, to_json(marks)))

    async def placement(self, request_id: str) -> PlacementRecord | None:
        async with self._client.call() as redis:
            record = await redis.get(self._key("request", request_id))
        return _PLACEMENT.validate_json(record) if record else None

    async def recent_requests(self, list_name: str, count: int) -> list[bytes]:
        async with self._client.call() as redis:
            return list(await redis.lrange(self._key("recent", list_name), -count, -1)) if count else []

    async def counts(self) -> dict[str, int]:
        async with self._client.call() as redis:
            return {name.decode(): int(value) for name, value in (await redis.hgetall(self._key("counts"))).items()}

    async def store_response(self, owner: str, response: StoredResponse, limit_bytes: int, seconds: float) -> None:
        ids = [*response.continues, response.id]
        await self._on_responses(_STORE_RESPONSE, owner, limit_bytes, math.ceil(seconds * 1000), response.data, *ids)

    async def responses(self, owner: str, ids: list[str]) -> list[bytes | None]:
        keys = [self._key("responses", owner, "data", id_) for id_ in ids]
        return list(await self._client.call_through_failover(lambda redis: redis.mget(keys)))

    async def delete_response(self, owner: str, response_id: str) -> bool:
        return bool(await self._on_responses(_DELETE_RESPONSE, owner, response_id))

    async def close(self) -> None:
        await self._client.close()

    async def _records(self, kind: str) -> list[bytes]:
        async with self._client.call() as redis:
            ids = [member.decode() for member in await redis.smembers(self._key(f"{kind}s"))]
            records = await redis.mget([self._key(kind, id_) for id_ in ids]) if ids else []
            if expired := [id_ for id_, record in zip(ids, records, strict=True) if record is None]:
                await redis.srem(self._key(f"{kind}s"), *expired)
        return [record for record in records if record]

    async def _on_responses(self, script: str, owner: str, *arguments: str | int | bytes) -> Any:
        order, sizes, data = (self._key("responses", owner, name) for name in ("order", "sizes", "data:"))
        return await self._client.call_through_failover(
            lambda redis: redis.eval(script, 2, order, sizes, data, *arguments)
        )

    def _key(self, *parts: str) -> str:
        return self._prefix + ":".join(parts)


def _unpack_verdict(fields: list[Any]) -> Verdict:
    return Verdict(fields[0].decode(), _unpack_amount(fields[1:]))


def _unpack_amount(figures: list[bytes]) -> Amount:
    return Amount(*map(float, figures))


def _unpack_entry(value: bytes | None) -> SegmentEntry | None:
    if not value:
        return None
    size_bytes, priority = value.split()
    return SegmentEntry(int(size_bytes), float(priority))


def _pack_change(change: IndexChange) -> dict[str, str | int | bytes]:
    return {
        "worker": change.worker_id,
        "version": change.version,
        "stored": b"".join(change.stored),
        "evicted": b"".join(change.evicted),
        "whole": int(change.whole),
    }


def _unpack_change(fields: dict[bytes, bytes]) -> IndexChange:
    stored, evicted = (
        [joined[offset : offset + HASH_BYTES] for offset in range(0, len(joined), HASH_BYTES)]
        for joined in (fields[b"stored"], fields[b"evicted"])
    )
    return IndexChange(fields[b"worker"].decode(), int(fields[b"version"]), stored, evicted, fields[b"whole"] == b"1")
