"""The queue, bookings and retry rules on their own, on a clock that the test runs."""

from collections import Counter
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
from grpc import StatusCode
from hypothesis import given
from hypothesis import strategies as st

from kvbaton import KvbatonError
from kvbaton.planner.simulator.clock import Clock
from kvbaton_core.balance import Demand
from kvbaton_core.jobs import Priority, Refused, Sampling
from kvbaton_core.rates import StepRates
from kvbaton_core.registry.interface import WorkerRecord
from router.scheduling.interface import Candidate, Placement
from router.scheduling.load import Booking, ClusterLoad, WorkerLoad
from router.scheduling.queue import QueueEntry, RequestQueue
from router.scheduling.retries import RetryState, WorkerLostError, WorkerRefusedError
from tests.planning.hardware import FORMAT

FOREGROUND = [Priority.NORMAL, Priority.HIGH]


def shape(prompt, max_tokens=2, choices=1, priority=Priority.NORMAL):
    return SimpleNamespace(prompt=[0] * prompt, sampling=Sampling(max_tokens), choice_count=choices, priority=priority)


class Router:
    """Each worker is named for its pool, and holds `kv_tokens`."""

    def __init__(self, *names, kv_tokens=120, mode="split"):
        roles = {name: "prefill" if name[0] == "p" else "decode" for name in names}
        records = [WorkerRecord(n, role, "", "", "", 0, "", FORMAT, kv_tokens // 4, 10**6) for n, role in roles.items()]
        self.load = ClusterLoad({record.id: WorkerLoad(record=record) for record in records}, mode, 3, 0.1)
        self.clock = Clock()
        self.queue = RequestQueue(self.load, self.clock)
        self.results = {}

    def candidates(self, request):
        return [
            Candidate(name, each.record.role, FORMAT, len(request.prompt), each.prefill_load, each.decode_load)
            for name, each in self.load.workers.items()
        ]

    def submit(self, name, request, tenant="", timeout=600, runs_for=None, weight=1):
        def on_result(result):
            assert name not in self.results
            self.results[name] = self.clock.now, result
            if runs_for is not None and isinstance(result, Booking):
                self.clock.call_later(runs_for, result.release)

        entry = QueueEntry(request, tenant, timeout, lambda: self.candidates(request), on_result, weight=weight)
        self.queue.submit(entry)
        return entry

    def booked(self):
        fields = ("prefill_load", "decode_load", "kv_load", "prompts", "streams")
        return {name: sum(getattr(each, name) for each in self.load.workers.values()) for name in fields}


def test_a_request_is_booked_before_anyone_hears_that_it_is_admitted():
    router = Router("d")
    for name in ("first", "second"):
        router.submit(name, shape(100))
    assert (list(router.results), router.queue.waiting, router.booked()["kv_load"]) == (["first"], 1, 102)


def test_a_request_is_refused_at_its_timeout_and_says_what_it_waited_for():
    router = Router("d")
    router.submit("running", shape(100), runs_for=10)
    late, patient = router.submit("late", shape(100), timeout=4), router.submit("patient", shape(100))
    router.clock.run()
    assert (router.results["late"][0], router.results["late"][1].code) == (4, StatusCode.RESOURCE_EXHAUSTED)
    assert (late.waited_seconds, late.waited_for, patient.waited_seconds) == (4, "decode_memory", 10)


def test_a_queue_that_is_known_to_be_too_long_refuses_at_once():
    router = Router("d")
    for number in range(100):
        router.submit(number, shape(100), runs_for=1)
    router.clock.call_later(10.5, lambda: router.submit("hurried", shape(100), timeout=60))
    router.clock.run()
    at, refusal = router.results["hurried"]
    assert (at, refusal.retry_after_seconds) == (10.5, 89 - 60)
    assert "about 89.0 s long, and this request may wait 60 s" in refusal.message


def test_tenants_that_both_wait_are_served_in_the_ratio_of_their_weights():
    router = Router("d")
    for number in range(100):
        router.submit(("light", number), shape(100), "light", runs_for=1, weight=0.5)
        router.submit(("heavy", number), shape(100), "heavy", runs_for=1, weight=1.5)
    router.clock.run()
    assert Counter(tenant for tenant, _ in list(router.results)[:80]) == {"light": 20, "heavy": 60}


@pytest.mark.parametrize("weight", [1, 3, 10, 100])
@pytest.mark.parametrize("per_second", [1.1, 3.3])
def test_weights_hold_under_steady_arrivals_that_time_out(weight, per_second):
    router = Router("d")
    for number in range(int(400 * per_second)):
        for tenant, own in (("heavy", weight), ("light", 1)):
            submit = partial(router.submit, (tenant, number), shape(100), tenant, 30, runs_for=1, weight=own)
            router.clock.call_later(number / per_second, submit)
    router.clock.run()
    served = Counter(
        name[0] for name, (at, result) in router.results.items() if isinstance(result, Booking) and at < 400
    )
    assert served["light"] == pytest.approx(400 / (1 + weight), rel=0.1, abs=1)


def test_a_long_prompt_is_not_kept_back_by_its_tenants_later_requests():
    router = Router("d", kv_tokens=1200)
    for number in range(400):
        for tenant, prompt in (("short", 100), ("long", 1000))[: 1 + (number > 30)]:
            submit = partial(router.submit, (tenant, number), shape(prompt), tenant, 30, runs_for=1)
            router.clock.call_later(number / 20, submit)
    router.clock.run()
    at, result = router.results["long", 31]
    assert isinstance(result, Booking)
    assert at < 5


def test_the_expected_wait_follows_the_weights():
    router, weights = Router("d"), {"light": 1, "heavy": 4}
    for tenant, count in (("light", 102), ("heavy", 48)):
        for number in range(count):
            router.submit((tenant, number), shape(100), tenant, runs_for=1, weight=weights[tenant])
    for tenant, weight in weights.items():
        router.clock.call_later(9.5, partial(router.submit, tenant, shape(100), tenant, 1, weight=weight))
    router.clock.run()
    assert "about 50.0 s long" in router.results["heavy"][1].message  # its own 40, and 10 of the other's
    assert "about 140.0 s long" in router.results["light"][1].message


def test_a_raised_weight_counts_at_once():
    router = Router("d")
    router.submit("before", shape(100), "raised", runs_for=1, weight=0.001)
    for number in range(50):
        router.submit(number, shape(100), "other", runs_for=1)
    router.submit("after", shape(100), "raised", runs_for=1, weight=1)
    router.clock.run()
    assert router.results["after"][0] <= 3


def test_a_high_stream_stops_counting_against_the_few_at_its_first_token():
    router = Router("d", kv_tokens=10_000)
    router.submit("high", shape(100, 50, priority=Priority.HIGH))
    assert router.load.priority_requests == 1
    router.results["high"][1].note_token(0)
    assert router.load.priority_requests == 0


def test_only_a_few_priority_requests_join_a_full_prefill_queue():
    router = Router("p", kv_tokens=10_000)
    for number in range(5):
        router.submit(number, shape(100, 1))
    for number in range(5):
        router.submit(f"priority {number}", shape(100, 1, priority=Priority.HIGH))
    assert list(router.results) == [0, 1, 2, 3, "priority 0", "priority 1", "priority 2"]


@given(
    st.lists(
        st.tuples(
            st.integers(0, 20),
            st.sampled_from("abc"),
            st.integers(1, 110),
            st.integers(0, 9),
            st.sampled_from(FOREGROUND),
        ),
        max_size=40,
    )
)
def test_every_request_gets_one_result_in_its_tenants_order_and_nothing_stays_booked(rows):
    router, rows = Router("p", "d1", "d2"), sorted(rows)
    for number, (at, tenant, prompt, timeout, priority) in enumerate(rows):
        arguments = number, shape(prompt, priority=priority), tenant, timeout, 3
        router.clock.call_at(at, lambda arguments: router.submit(*arguments), arguments)
    router.clock.run()

    assert sorted(router.results) == list(range(len(rows)))
    assert all(at <= rows[number][0] + rows[number][3] for number, (at, _) in router.results.items())
    admitted = [number for number, (_, result) in router.results.items() if isinstance(result, Booking)]
    for key in {(row[1], row[4]) for row in rows}:
        own = [number for number in admitted if (rows[number][1], rows[number][4]) == key]
        assert own == sorted(own)
    assert (router.queue.waiting, router.load.priority_requests, set(router.booked().values())) == (0, 0, {0})


@pytest.mark.parametrize(("generated", "booked_answer"), [([5000], 5000), ([10], 256), ([300, 10], 556)])
def test_a_stream_that_moves_is_booked_with_all_its_tokens_and_their_recompute(generated, booked_answer):
    router, request = Router("p", "d"), shape(70, 8000, choices=3)
    with RetryState(3, 1, router.clock).place_again(router.load, request, router.candidates(request), generated) as it:
        held = 70 + booked_answer
        expected = {"prefill_load": 70 + sum(generated), "decode_load": held, "kv_load": held}
        assert router.booked() == expected | {"prompts": 1, "streams": len(generated)}
        it.note_token(generated[0])
        assert (router.booked()["prefill_load"], router.booked()["kv_load"]) == (0, held + (generated[0] >= 256))
    assert set(router.booked().values()) == {0}


def test_a_booking_counts_the_prefix_that_its_worker_will_fetch():
    router, request = Router("d1", "d2"), shape(100)
    cold, warm = router.candidates(request)
    warm.uncached_tokens, warm.prefix = 4, b"prefix"
    Booking(router.load, request, Placement(cold, cold, prefix_source=warm))
    assert (router.load.workers["d1"].prefill_load, router.load.workers["d1"].prefixes) == (4, {b"prefix": 1})


def test_a_refused_request_tries_another_pair_and_then_runs_colocated():
    router, request = Router("p", "d1", "d2"), shape(100)
    retries, tried = RetryState(3, 1, router.clock), []
    for refuser in ("d1", "d2"):
        retries.note_failure(WorkerRefusedError(router.load.workers[refuser].record, Refused("", "")), had_job=True)
        with retries.place_again(router.load, request, router.candidates(request), []) as booking:
            tried.append((booking.placement.prefill.id, booking.placement.decode.id, booking.placement.reason))
    assert tried == [("p", "d2", "recovery"), ("p", "p", "recovery")]


def test_once_any_choice_has_had_a_token_a_retry_is_not_split():
    router, request = Router("p", "d"), shape(100, choices=2)
    for generated, is_split in (([], True), ([0], False), ([1, 0], False)):
        with RetryState(3, 1, router.clock).place_again(
            router.load, request, router.candidates(request), generated
        ) as it:
            assert it.placement.is_split == is_split


def test_an_error_in_placing_one_request_fails_that_one_alone():
    router = Router("d")
    router.submit("running", shape(100), runs_for=1)
    router.submit("faulty", shape(100), tenant="a").candidates = lambda: 1 / 0
    router.submit("other", shape(100), tenant="b", runs_for=1)
    router.clock.run()
    assert [(at, type(result)) for at, result in router.results.values()] == [
        (0, Booking),
        (0, ZeroDivisionError),
        (1, Booking),
    ]
    assert set(router.booked().values()) == {0}


def test_a_request_with_no_worker_is_given_up_after_recovery_seconds():
    router = Router("d")
    retries = RetryState(3, 120, router.clock)
    retries.note_failure(WorkerLostError(router.load.workers["d"].record, "it died"), had_job=True)
    for router.clock.now in (50, 169):
        assert not retries.check_workers([])
    router.clock.now = 170
    with pytest.raises(KvbatonError, match=r"for 120 s \(recovery_seconds\); worker d dropped the request: it died"):
        retries.check_workers([])


def test_a_long_queue_refuses_before_tokenizing_but_leaves_a_refusal_to_be_recorded_for_each_admission():
    router, seen = Router("d"), []
    for number in range(400):
        router.submit(number, shape(100), runs_for=0.1)

    def ask():
        if error := router.queue.early_refusal("", Priority.NORMAL, timeout=5):
            seen.append(("early", error.code))
            assert not router.queue.early_refusal("another tenant", Priority.NORMAL, timeout=5)
            assert not router.queue.early_refusal("", Priority.HIGH, timeout=5)
            assert not router.queue.early_refusal("", Priority.NORMAL, timeout=100)
        else:
            router.submit(name := f"at {router.clock.now}", shape(100), timeout=5)
            seen.append(("recorded", router.results[name][1].code))

    for tick in range(600):
        router.clock.call_later(10.005 + tick / 100, ask)
    router.clock.run()
    code = StatusCode.RESOURCE_EXHAUSTED
    assert Counter(seen[100:]) == {("recorded", code): 50, ("early", code): 450}


def test_prompts_that_a_worker_has_cached_do_not_keep_another_tenant_out():
    router = Router("d1", "d2", kv_tokens=10**6, mode="auto")
    for worker in router.load.workers.values():
        worker.record = replace(worker.record, step_cost=StepRates(0.01, 1e-4, 0, 1e-5, 0))
    cold = router.candidates

    def candidates(request):
        return [replace(each, uncached_tokens=100) if each.id == request.warm else each for each in cold(request)]

    router.candidates = candidates
    for number in range(400):
        request = SimpleNamespace(**vars(shape(1000)), warm=f"d{number % 2 + 1}")
        router.submit(number, request, "busy", runs_for=1 + number / 100)
    late = SimpleNamespace(**vars(shape(1000)), warm=None)
    router.clock.call_later(3, lambda: router.submit("late", late, "another", timeout=10, runs_for=1))
    router.clock.run()
    assert isinstance(router.results["late"][1], Booking)
    assert router.results[399][0] > 13


def test_refusals_count_as_demand_unless_they_are_of_background_work():
    router = Router("d")
    demand = router.load.demand = Demand()
    router.submit("running", shape(100))
    for priority in Priority:
        router.submit(priority, shape(100, priority=priority), timeout=1)
    router.clock.run()
    assert (demand.requests, demand.refused) == (1, 2)


@pytest.mark.parametrize(("mode", "immovable"), [("colocated", ""), ("auto", "its layers keep windows")])
def test_work_that_cannot_be_split_counts_for_scaling_and_not_for_the_ratio(mode, immovable):
    router = Router("d", kv_tokens=10**6, mode=mode)
    demand, worker = Demand(), router.load.workers["d"]
    kv_format, rates = replace(FORMAT, immovable=immovable), StepRates(0.05, 1e-3, 0, 1e-3, 0)
    router.load.demand, worker.record = demand, replace(worker.record, kv_format=kv_format, step_cost=rates)
    worker.record = replace(worker.record, step_tokens=2048)
    router.submit("only", shape(1000, max_tokens=100))
    booked, (_, booking) = demand.whole, router.results["only"]
    booking.note_token(0)
    booking.release()
    assert booked > demand.whole == pytest.approx(2)  # a second of arithmetic, in the half of a step that TPOT leaves
    assert demand.take() == (0, 0, 1)
