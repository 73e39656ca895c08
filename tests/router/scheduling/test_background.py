"""Where background requests go, and that other requests' scheduling does not see them."""

from dataclasses import replace

from kvbaton_core.balance import Demand
from kvbaton_core.jobs import Priority
from kvbaton_core.rates import StepRates
from router.scheduling.background import try_place_background
from router.scheduling.load import BackgroundLoad
from router.scheduling.placement import NoCapacity, try_place
from router.scheduling.retries import RetryState
from tests.router.scheduling.test_queue import Router, shape


def metered_router(*names, kv_tokens=100_000):
    router = Router(*names, kv_tokens=kv_tokens)
    router.load.demand = Demand()
    for worker in router.load.workers.values():
        worker.record = replace(worker.record, step_cost=StepRates(0.01, 1e-4, 0, 1e-3, 0))
    return router


def place(router, prompt=100, priority=Priority.BACKGROUND, choices=1):
    request = shape(prompt, 100, choices, priority)
    find = try_place_background if priority is Priority.BACKGROUND else try_place
    return find(router.load, request, router.candidates(request))


def test_they_fill_both_pools_and_count_in_no_load_and_no_demand():
    router = metered_router("p", "d")
    bookings = [place(router) for _ in range(8)]
    assert [each.placement.decode.id for each in bookings] == ["p", "d"] * 4
    assert {(each.placement.kind, each.placement.reason) for each in bookings} == {("colocated", "background")}
    assert place(router) == NoCapacity()
    assert (set(router.booked().values()), router.load.demand, router.load.usual_prefill_tokens) == ({0}, Demand(), 0)
    for booking in bookings:
        booking.note_token(300)
        booking.release()
        booking.release()
    assert [worker.background for worker in router.load.workers.values()] == [BackgroundLoad()] * 2


def test_a_worker_with_a_prompt_gets_none_and_one_with_streams_gets_one_at_a_time():
    router = metered_router("d")
    chat = place(router, priority=Priority.NORMAL)
    assert place(router) == NoCapacity()
    chat.note_token(0)
    first = place(router)
    assert place(router) == NoCapacity()
    first.note_token(0)
    place(router).note_token(0)
    place(router, priority=Priority.NORMAL, choices=70).note_token(0)  # a step of 81 ms, and the target is 100
    assert place(router) == NoCapacity()


def test_they_take_half_of_the_pages_unless_one_is_alone():
    router = metered_router("d", kv_tokens=1000)
    with place(router, 800):
        assert place(router) == NoCapacity("decode_memory", "d")
    assert [isinstance(place(router), NoCapacity) for _ in range(3)] == [False, False, True]


def test_a_worker_whose_streams_hold_most_of_its_pages_gets_none():
    router = metered_router("d", kv_tokens=1000)
    place(router, 500, Priority.NORMAL).note_token(0)
    assert place(router, 1) == NoCapacity("decode_memory", "d")


def test_one_that_moves_stays_in_the_background():
    router, request = metered_router("p", "d"), shape(100, 1000, priority=Priority.BACKGROUND)
    with RetryState(3, 1, router.clock).place_again(router.load, request, router.candidates(request), [300]) as it:
        assert (it.decode.background, set(router.booked().values())) == (BackgroundLoad(1, 400, 400), {0})
