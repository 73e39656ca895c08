"""The planner's simulator against a real router: the same traffic on the same workers gets the same decisions."""

import asyncio
import random

import pytest

from kvbaton import KvbatonError
from kvbaton.planner.cost import LinkCost
from kvbaton.planner.layout import Layout
from kvbaton.planner.simulator.clock import Clock
from kvbaton.planner.simulator.cluster import Options, simulate
from kvbaton.planner.simulator.worker import metered_rates
from kvbaton.workloads.workload import Request
from router.scheduling.load import Booking
from tests.planning.hardware import kind
from tests.support.engines import GREEDY, B, prompt_of
from tests.support.waiting import assert_idle, eventually

ROLES = ("prefill", "prefill", "decode", "decode")
PAGES, STEP_TOKENS, LINK, TIMEOUT = 160, 64, 1e9, 1e-3


@pytest.fixture
def bookings(monkeypatch):
    """Every booking, by either router, as the numbers of its workers, its reason, and the prompt tokens to compute."""
    made, book = [], Booking.__init__

    def note(self, cluster, request, placement, *rest):
        book(self, cluster, request, placement, *rest)
        numbers = [list(cluster.workers).index(each.id) for each in (placement.prefill, placement.decode)]
        made.append((*numbers, placement.reason, placement.prefill.uncached_tokens))

    monkeypatch.setattr(Booking, "__init__", note)
    return made


@pytest.mark.parametrize("mode", ["auto", "split", "colocated"])
async def test_a_burst_and_its_follow_ups_are_placed_queued_and_refused_alike(start_cluster, bookings, mode):
    cluster = await start_cluster(placement=mode, max_queue_seconds=TIMEOUT)
    rates = metered_rates(kind(step_tokens=STEP_TOKENS))
    for role in ROLES:
        worker = await cluster.add_worker(role, page_count=PAGES, step_tokens=STEP_TOKENS)
        worker._transport.meter.restart(int(LINK), began=0, ended=1)
        worker.loop.engine.pace.rates = rates
        worker._announcer.amend(step_cost=rates, link_bytes_per_second=LINK)
        worker.gate.allow(0)  # so that, as in the simulator, no step ends before the queue's timeout
    model = cluster.dispatcher.model
    clock = model.queue._clock = Clock()  # so that timeouts fall in the same order on a busy machine
    await eventually(lambda: all(each.record.step_cost == rates for each in model.directory.usable()))
    chance = random.Random(0)
    burst = [(number, chance.randint(1, 12), chance.choice([1, 2, 8, 24])) for number in range(40)]
    follow_ups = [(number, pages + 1, 4) for number, pages, _ in burst[:5]]

    async def is_refused(conversation, pages, answer):
        prompt = [token for page in range(pages) for token in prompt_of(B, (conversation, page))] + [1]
        try:
            await cluster.client.generate(prompt, max_tokens=answer, **GREEDY).result()
        except KvbatonError:
            return True
        return False

    calls = []
    for request in burst:
        clock.now = len(calls) * 1e-6
        calls.append(asyncio.create_task(is_refused(*request)))
        await eventually(lambda: len(bookings) + model.queue.waiting == len(calls))
    clock.run()
    for worker in cluster.workers:
        worker.gate.allow()
    refused = await asyncio.gather(*calls)
    for request in follow_ups:
        await assert_idle(cluster.client)
        await cluster.index_catches_up()
        refused.append(await is_refused(*request))
    live, bookings[:] = list(bookings), []

    def traced(at, conversation, pages, answer):
        return Request(at, pages * B + 1, answer, tuple(100 * conversation + page for page in range(pages)))

    requests = [traced(number * 1e-6, *each) for number, each in enumerate(burst)]
    requests += [traced(100 * number, *each) for number, each in enumerate(follow_ups, 1)]
    record = cluster.workers[0].record
    worker = kind(
        kv_format=record.kv_format,
        gap_growth=record.gap_growth,
        kv_tokens=PAGES * B,
        step_tokens=STEP_TOKENS,
        link=LinkCost(LINK),
    )
    run = simulate(Layout(2, 2, worker, worker, mode), requests, Options(B, queue_seconds=TIMEOUT, exact_pages=True))

    assert bookings == live
    assert [bool(outcome.error) for outcome in run.outcomes] == refused
    assert 0 < sum(refused) < len(burst)
    assert [uncached for *_, uncached in live[-5:]] == [B + 1] * 5
