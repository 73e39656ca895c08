"""Each tenant's limits, across routers and APIs."""

import asyncio
import re
from datetime import UTC, datetime

import anthropic
import openai
import pytest
from redis.asyncio import Redis

from kvbaton import KvbatonError
from kvbaton_core.jobs import Priority
from kvbaton_core.registry.interface import RegistryError
from kvbaton_core.registry.limits import Amount
from kvbaton_core.rpc.network import RETRY_TRAILER, open_channel
from kvbaton_core.stubs.inference_pb2 import GenerateRequest, Sampling
from kvbaton_core.stubs.inference_pb2_grpc import InferenceStub
from kvbaton_core.tenants import TenantFile
from router.api.auth import tenant_of
from router.processing.request import RawRequest
from tests.router.tenants.conftest import CALLS, CHAT
from tests.support.in_process import Unsupervised
from tests.support.waiting import eventually

COMPLETE = "/v1/completions"


async def outcomes(streams):
    results = await asyncio.gather(*(stream.result() for stream in streams), return_exceptions=True)
    return sorted(result.reason if isinstance(result, Exception) else "ok" for result in results)


async def used(site):
    """What is in the tenant's buckets in Redis, once both routers have sent all that they have."""
    await site.has_open(0)
    verdicts = [await router.dispatcher.limiter.claim("group sales", Amount()) for router in site.routers]
    return verdicts[-1].used


async def test_a_call_to_any_api_on_any_router_is_one_request(site):
    site.limit(requests_per_minute=len(CALLS))
    for number, path in enumerate(CALLS):
        reply = await site.post(path, number % 2, key=("sales-key", "sales-key-2")[number // 3])
        name = "anthropic-ratelimit-requests-remaining" if "messages" in path else "x-ratelimit-remaining-requests"
        assert (reply.status_code, int(reply.headers[name])) == (200, len(CALLS) - 1 - number)
    for path in CALLS:
        reply = await site.post(path)
        assert (reply.status_code, "requests_per_minute" in reply.text, "overload" in reply.text) == (429, True, False)
        assert 1 <= int(reply.headers["retry-after"]) <= 10
    assert await outcomes([site.generate(router=1)]) == ["RATE_LIMITED"]
    other = await site.post(COMPLETE, key="own-key")
    assert (other.status_code, [name for name in other.headers if "ratelimit" in name]) == (200, [])
    counts = await site.cluster.dispatcher.history.counts()
    assert [name for name in counts if name.startswith("refusals")] == ["refusals|rate_limited"]


async def test_a_burst_on_two_routers_gets_exactly_the_limit(site):
    site.limit(requests_per_minute=5)
    assert await outcomes(site.generate(router=n % 2) for n in range(150)) == ["RATE_LIMITED"] * 145 + ["ok"] * 5


async def test_the_headers_are_those_of_each_api_and_pages_may_read_them(site):
    site.limit(requests_per_minute=3, tokens_per_minute=600)
    headers = {"x-api-key": "sales-key", "origin": "https://example.org"}
    body = {"prompt": [5] * 300, "max_tokens": 1, "stream": True}
    given = (await site.http.post(site.url(COMPLETE), json=body, headers=headers)).headers
    assert [given[f"x-ratelimit-{name}"] for name in ("limit-requests", "limit-tokens")] == ["3", "600"]
    assert given["x-ratelimit-remaining-tokens"] == "300"
    assert re.fullmatch(r"(30|2\d(\.\d+)?)s", given["x-ratelimit-reset-tokens"])
    theirs = (await site.post("/v1/messages")).headers
    assert datetime.fromisoformat(theirs["anthropic-ratelimit-requests-reset"]) > datetime.now(UTC)
    names = {name for name in (*given, *theirs) if "ratelimit" in name}
    assert len(names) == 12
    assert names <= set(given["access-control-expose-headers"].split(", "))

    async with open_channel(site.routers[1].record.grpc) as channel:
        request, key = (
            GenerateRequest(prompt="a", sampling=Sampling(max_tokens=1)),
            [("authorization", "Bearer sales-key")],
        )
        answer = InferenceStub(channel).Generate(request, metadata=key)
        assert (await answer.initial_metadata())["x-ratelimit-remaining-requests"] == "0"
        assert len([chunk async for chunk in answer]) == 1
        trailers = await InferenceStub(channel).Generate(request, metadata=key).trailing_metadata()
    assert (trailers["x-ratelimit-limit-requests"], 0 < int(trailers[RETRY_TRAILER]) <= 20_000) == ("3", True)


async def test_open_requests_are_limited_across_routers_and_freed_at_once(site):
    site.limit(concurrent_requests=2)
    site.gate.allow(0)
    batch = asyncio.create_task(site.post(COMPLETE, router=1))
    async with site.generate():
        await eventually(lambda: len(site.cluster.workers[0].loop._listeners) == 3)
        assert await outcomes(site.generate(router=n) for n in (0, 1)) == ["RATE_LIMITED"] * 2
    site.gate.allow()
    assert (await batch).status_code == 200
    await site.has_open(0)
    site.limit(concurrent_requests=1)
    for number in range(10):
        await site.generate(router=number % 2).result()


async def test_a_prompt_needs_room_for_itself_alone_and_its_answer_is_charged_as_it_comes(site):
    site.limit(tokens_per_minute=120)
    for path, fields in [
        (COMPLETE, {"prompt": [5] * 121}),
        (COMPLETE, {"prompt": [[5] * 70] * 2}),
        ("/v1/systemone", {}),
    ]:
        reply = await site.post(path, **fields)
        assert (reply.status_code, reply.json()["error"]["code"]) == (413, "request_too_large")
        assert ("120 tokens a minute" in reply.text, "retry-after" in reply.headers) == (True, False)
    assert await outcomes([site.generate(121)]) == ["REQUEST_TOO_LARGE"]

    site.cluster.dispatcher.tenants.use(TenantFile(default={"tokens_per_minute": 120}))
    site.clients[0] = site.cluster.client_with("own-key")
    site.gate.allow(100)
    async with site.generate(60, max_tokens=None):
        await eventually(lambda: site.gate.waiting)
        site.routers[1].dispatcher.tenants.use(TenantFile(default={"tokens_per_minute": 120}))
        limiter, tenant = site.routers[1].dispatcher.limiter, tenant_of("own-key", "")

        async def overflows():
            return (await limiter.claim(tenant, Amount())).used.tokens > 130

        await eventually(overflows)
        refusal = await site.post(COMPLETE, router=1, key="own-key", prompt=[5] * 100)
    assert (refusal.status_code, refusal.headers["x-ratelimit-remaining-tokens"]) == (429, "0")
    assert int(refusal.headers["retry-after"]) > 50


async def test_a_request_is_charged_for_just_what_it_used(start_site):
    site = await start_site(max_queue_seconds=0)
    site.limit(requests_per_minute=6, tokens_per_minute=600)
    assert await outcomes([site.generate(100, temperature=-1)]) == ["INVALID_FIELD"]
    assert await used(site) == (0, 0)
    site.cluster.dispatcher.model.queue._try = lambda *_: None  # no worker has room
    assert await outcomes([site.generate(100)]) == ["OVERLOADED"]
    assert await used(site) == (0, 0)

    site.gate.allow(10)
    async with site.generate(60, router=1, max_tokens=400) as stream:
        chunks = aiter(stream)
        for _ in range(10):
            await anext(chunks)
    requests, tokens = await used(site)
    assert (0.5 < requests <= 1, 40 < tokens <= 70) == (True, True)  # less what has drained since


async def test_the_official_clients_wait_and_succeed(site):
    site.limit(tokens_per_minute=6000)
    statuses = []

    async def note(reply):
        statuses.append(reply.status_code)

    async def overdraw(request):  # as late as can be, since the bucket refills in under a second
        if request.headers["x-stainless-retry-count"] == "0":
            limiter = site.routers[0].dispatcher.limiter
            await limiter.claim("group sales", Amount(tokens=6000 - (await used(site)).tokens))
            limiter.charge("group sales", Amount(tokens=50))

    async def ask(module, make, url, create):
        http = module.DefaultAsyncHttpxClient(trust_env=False, event_hooks={"request": [overdraw], "response": [note]})
        async with make(base_url=url, api_key="sales-key", http_client=http) as client:
            return await create(client)(model="tiny", **CHAT)

    assert (await ask(openai, openai.AsyncOpenAI, site.url("/v1"), lambda it: it.chat.completions.create)).choices
    assert (
        await ask(anthropic, anthropic.AsyncAnthropic, site.url(), lambda it: it.messages.create)
    ).usage.input_tokens
    assert statuses == [429, 200, 429, 200]


async def test_a_tenant_with_no_limits_never_waits_for_the_registry(site, monkeypatch):
    site.limit(requests_per_minute=1)
    asked = []
    monkeypatch.setattr(site.cluster.registry, "update_limits", lambda *given: asked.append(given))
    for path in CALLS:
        assert (await site.post(path, key="own-key")).status_code == 200
    assert asked == []


async def test_without_redis_each_router_grants_its_share_and_redis_learns_of_it(site, redis_url, monkeypatch):
    monkeypatch.setattr("router.lifecycle.limiter.RENEW_SECONDS", 0.05)
    site.limit(requests_per_minute=4)
    limiters = [router.dispatcher.limiter for router in site.routers]
    async with Redis.from_url(redis_url) as redis:
        await redis.client_pause(20_000, all=False)  # of writes
        try:
            assert await outcomes(site.generate(router=n % 2) for n in range(8)) == ["RATE_LIMITED"] * 4 + ["ok"] * 4
            assert all(limiter.alone for limiter in limiters)
        finally:
            await redis.client_unpause()
        await eventually(lambda: not any(limiter.alone for limiter in limiters))
        assert await outcomes([site.generate()]) == ["RATE_LIMITED"]
        await used(site)  # so that each router has heard of the other's grants
        await redis.delete(*await redis.keys(f"*{site.cluster.settings.cluster}:limits:*"))  # as after a restart
        assert await outcomes([site.generate(router=1)]) == ["RATE_LIMITED"]

    async def gone(*_):
        raise RegistryError

    monkeypatch.setattr(site.cluster.registry, "update_limits", gone)
    site.limit(concurrent_requests=2)
    site.gate.allow(0)
    async with site.generate():
        await eventually(lambda: site.gate.waiting)
        assert await outcomes([site.generate()]) == ["RATE_LIMITED"]


@pytest.mark.parametrize("is_paused", [False, True])
async def test_what_is_granted_without_redis_is_charged_once(site, monkeypatch, is_paused):
    monkeypatch.setattr("router.lifecycle.limiter.RENEW_SECONDS", 0.05)
    site.limit(tokens_per_minute=600)
    limiter, registry, is_back = site.routers[0].dispatcher.limiter, site.cluster.registry, asyncio.Event()
    update_limits = registry.update_limits

    async def while_away(*arguments):
        if not (is_paused or is_back.is_set()):
            raise RegistryError
        await is_back.wait()
        return await update_limits(*arguments)

    assert await used(site) == (0, 0)
    monkeypatch.setattr(registry, "update_limits", while_away)
    assert not (await limiter.claim("group sales", Amount(tokens=400))).refused_by
    is_back.set()
    await eventually(lambda: not limiter.alone)
    assert 300 < (await used(site)).tokens <= 400


@pytest.mark.parametrize("by_policy", [False, True])
async def test_background_requests_leave_room_for_the_rest(start_site, by_policy):
    site = await start_site(max_requests=4)
    site.limit(max_priority="background" if by_policy else "normal")
    site.gate.allow(0)
    raw = RawRequest({"max_tokens": 1}, token_ids=[5], priority=None if by_policy else Priority.BACKGROUND)

    async def in_background():
        return [chunk async for chunk in site.cluster.dispatcher.stream(raw, "group sales")]

    held = [asyncio.create_task(in_background()) for _ in range(2)]
    await site.has_open(2)
    with pytest.raises(KvbatonError, match="background requests must wait"):
        await in_background()
    interactive = asyncio.create_task(site.post(COMPLETE, key="own-key" if by_policy else "sales-key"))
    await site.has_open(4)
    site.gate.allow()
    assert (await interactive).status_code == 200
    await asyncio.gather(*held)


async def test_a_tenant_is_not_shown_the_names_in_the_tenant_file(site, monkeypatch):
    line = "tenant_file names 'rivals', which no API key belongs to"
    report = {"pools": {}, "problems": [line], "events": [{"time": "", "text": line}]}
    monkeypatch.setattr(Unsupervised, "report", lambda _: report)
    page = await site.http.get(site.url("/ui/live"), headers={"x-api-key": "sales-key"})
    for shown in (str(await site.clients[0].status()), page.text):
        assert ("tenant_file has a problem" in shown, "rivals" in shown) == (True, False)
    assert (await site.cluster.client_with().status())["problems"] == [line]
