"""What a resumed answer adds to its tenant's usage and limits, and its place in the queue."""

import asyncio

import pytest

from kvbaton import KvbatonError
from kvbaton.calls import generate_request
from kvbaton_core.registry.interface import RegistryError
from kvbaton_core.registry.limits import Amount
from router.lifecycle import allowance, resume
from router.scheduling.placement import NoCapacity
from tests.support.resuming import after, chunks_from
from tests.support.waiting import assert_idle, eventually

KEY = "sales-key"
REQUEST = generate_request([5] * 50, "", {"max_tokens": 10, "ignore_eos": True})


async def usage(site):
    """Returns the requests, prompt tokens and output tokens in the usage file."""
    await site.has_open(0)
    for router in site.routers:
        rows = await router.dispatcher.usage.read(0, 2**40, 2**40)
    return [(requests, prompt, output) for *_, requests, prompt, _, output in rows]


async def begin(site, tokens=6):
    """Returns the first 4 chunks of an answer that the first router ends at so many tokens."""
    site.gate.allow(tokens)
    chunks = await chunks_from(site.routers[0], REQUEST, KEY, most=tokens)
    await site.has_open(0)
    site.gate.allow()
    await assert_idle(site.cluster.client)
    return chunks[:4]


@pytest.mark.parametrize("first_router", ["counts its part", "counts it all", "is killed", "reports last"])
async def test_usage_is_counted_once_and_a_replay_in_full(site, first_router, monkeypatch):
    meter, late = site.routers[0].dispatcher.usage, []
    if first_router in ("is killed", "reports last"):
        monkeypatch.setattr(meter, "note_resumable", lambda *given: late.append(given))
    resumed = after(await begin(site, 10 if first_router == "counts it all" else 6), REQUEST)
    await usage(site)
    rest = await chunks_from(site.routers[1], resumed, KEY)
    assert (rest[-1].usage.total_tokens, await usage(site)) == (60, [(1, 50, 10)])
    if first_router == "reports last":
        type(meter).note_resumable(meter, *late[0])
        assert await usage(site) == [(1, 50, 10)]
    await chunks_from(site.routers[1], resumed, KEY)
    assert await usage(site) == [(2, 100, 20)]


async def test_limits_charge_only_the_rest_unless_the_token_is_used_or_old(site, monkeypatch):
    site.limit(requests_per_minute=1, tokens_per_minute=60)
    chunks, limiter, charged = await begin(site), site.routers[1].dispatcher.limiter, []
    for name in ("charge", "claim"):
        real = getattr(limiter, name)
        monkeypatch.setattr(limiter, name, lambda who, amount, real=real: charged.append(amount) or real(who, amount))
    await chunks_from(site.routers[1], after(chunks, REQUEST), KEY)
    await eventually(lambda: Amount(*map(sum, zip(*charged, strict=True))) == Amount(requests=0, tokens=6))

    with pytest.raises(KvbatonError, match="requests_per_minute"):
        await chunks_from(site.routers[0], after(chunks, REQUEST), KEY)
    monkeypatch.setattr(resume, "_FRESH_SECONDS", 0)
    with pytest.raises(KvbatonError, match="requests_per_minute"):
        await chunks_from(site.routers[0], after(chunks[:3], REQUEST), KEY)


async def test_a_resumed_answer_waits_for_one_of_its_tenants_open_requests(site, monkeypatch):
    site.limit(concurrent_requests=1)
    chunks = await begin(site)
    site.gate.allow(0)
    async with site.generate():
        await eventually(lambda: site.gate.waiting)
        with monkeypatch.context() as patched:
            patched.setattr(allowance, "OPEN_TTL_SECONDS", -1)
            with pytest.raises(KvbatonError, match="concurrent_requests"):
                await chunks_from(site.routers[1], after(chunks[:3], REQUEST), KEY)
        rest = asyncio.create_task(chunks_from(site.routers[1], after(chunks, REQUEST), KEY))
        await site.has_open(2)
    site.gate.allow()
    assert len(await rest) == 6


@pytest.mark.parametrize("has_registry", [True, False])
async def test_a_token_passes_the_queue_once(start_site, monkeypatch, has_registry):
    site = await start_site(max_queue_seconds=0.05)
    resumed, router = after(await begin(site), REQUEST), site.routers[1]

    async def down(_):
        raise RegistryError

    if not has_registry:
        monkeypatch.setattr(site.cluster.registry, "mark_answers", down)
    monkeypatch.setattr(router.dispatcher.model.queue, "_place", lambda *_: NoCapacity())
    assert len(await chunks_from(router, resumed, KEY)) == 6
    for request in (REQUEST, resumed):
        with pytest.raises(KvbatonError, match="the cluster is busy"):
            await chunks_from(router, request, KEY)
