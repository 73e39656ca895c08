"""The pull of an adapter's requests towards workers that have it at hand."""

from collections import Counter
from dataclasses import replace
from functools import partial

from router.scheduling.adapters import prefer_warm
from router.scheduling.queue import QueueEntry
from tests.router.scheduling.test_queue import Router, shape


def cluster(*names, slots=0, kv_tokens=10**6):
    router = Router(*names, kv_tokens=kv_tokens, mode="colocated")
    for worker in router.load.workers.values():
        worker.record = replace(worker.record, adapter_slots=slots)
    return router


def place(router, adapter):
    """Starts a stream that stays, and returns its worker."""
    request, bookings = shape(50, max_tokens=100), []
    candidates, prefer = partial(router.candidates, request), partial(prefer_warm, router.load, adapter)
    router.queue.submit(QueueEntry(request, "", 60, candidates, bookings.append, prefer=prefer))
    (booking,) = bookings
    booking.note_token(0)
    booking.decode.begin_adapter_job(adapter, str(booking.decode.streams))
    return booking.decode.record.id


def test_adapters_keep_to_their_workers_while_the_load_is_even():
    router = cluster("d1", "d2")
    placed = {(adapter, place(router, adapter)) for adapter in "aabbccdd" * 4}
    assert len(placed) == 4
    assert [worker.streams for worker in router.load.workers.values()] == [16, 16]


def test_one_busy_adapter_spreads_over_all_workers():
    router = cluster("d1", "d2", "d3")
    assert Counter(place(router, "a") for _ in range(30)) == {"d1": 10, "d2": 10, "d3": 10}


def test_a_slot_that_holds_the_adapter_is_preferred_and_a_worker_with_none_free_is_avoided():
    router = cluster("d1", "d2", slots=1)
    second = router.load.workers["d2"]
    second.record = replace(second.record, warm_adapters=("a",))
    assert [place(router, adapter) for adapter in "ab"] == ["d2", "d1"]
    assert {place(router, "a") for _ in range(20)} == {"d2"}


def test_the_preference_gives_way_when_the_warm_worker_has_no_capacity():
    router = cluster("d1", "d2", kv_tokens=200)
    assert [place(router, "a") for _ in range(2)] == ["d1", "d2"]


def test_stranded_requests_are_passed_at_once_by_every_tenant():
    router, admitted = cluster("d"), []
    for tenant in "aabcde":
        router.queue.submit(QueueEntry(shape(50), tenant, 60, list, admitted.append, is_stranded=lambda: True))
    for tenant in "az":
        router.submit(tenant, shape(500), tenant)
    assert (list(router.results), admitted) == (["a", "z"], [])
