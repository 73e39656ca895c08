import math
from collections import deque
from dataclasses import replace
from statistics import mean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton.planner.cost import Curve, LinkCost, attention_pairs
from kvbaton.planner.layout import Layout
from kvbaton.planner.simulator.cluster import TOO_LONG, Options, simulate
from kvbaton.workloads.outcome import summarise
from kvbaton.workloads.shapes import SHAPES, Lengths, Synthetic
from kvbaton.workloads.workload import Request, Targets
from kvbaton_core.engine.scheduler import Sample, Scheduler
from kvbaton_core.jobs import Job, Sampling, Token
from tests.planning.hardware import COST, FORMAT, kind


def step_by_step(worker, requests):
    """The scheduler as an engine drives it, with real tokens and hashes. Returns first and last token times."""
    scheduler = Scheduler(worker.kv_tokens // 4, 4, worker.step_tokens, None)
    waiting, now, times = deque(enumerate(requests)), 0.0, [[] for _ in requests]
    streaming = {}
    while True:
        while waiting and waiting[0][1].at <= now:
            number, request = waiting.popleft()
            prompt = [name for name in request.blocks for _ in range(4)]
            prompt += [1000 + number] * (request.input_tokens - len(prompt))
            scheduler.add(Job(str(number), prompt, Sampling(request.output_tokens)))
        if not (plan := scheduler.schedule()).work:
            if not waiting:
                return [(each[0], each[-1]) for each in times], scheduler.stats().preemptions
            now = waiting[0][1].at
            continue
        streams = [
            work for work in plan.work if work.sequence in streaming and streaming[work.sequence] is work.sequence.pages
        ]
        prompts = [work for work in plan.work if work not in streams]
        pairs = sum(attention_pairs(work.sequence.computed, work.count) for work in prompts)
        context = sum(len(work.sequence.tokens) for work in streams)
        now += worker.cost.seconds(sum(work.count for work in prompts), pairs, len(streams), context)
        samples = {each: Sample(2000 + int(each.job.id)) for work in plan.work for each in work.samplers}
        streaming = {each: each.pages for each in samples}  # preemption gives a sequence a new list
        for event in scheduler.update(plan, samples):
            if isinstance(event, Token):
                times[int(event.job_id)].append(now)


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(st.integers(0, 200), st.integers(1, 30), st.integers(1, 25), st.integers(0, 2)),
        min_size=1,
        max_size=10,
    ),
    st.integers(14, 40),
    st.integers(1, 40),
)
def test_skipping_steps_gives_the_times_of_the_scheduler_run_step_by_step(rows, pages, step_tokens):
    cost = replace(COST, per_pair=1e-5, per_context_token=1e-4)
    worker, requests, at = kind(cost=cost, kv_tokens=4 * pages, step_tokens=step_tokens), [], 0.0
    for gap, prompt, answer, family in rows:
        at += (gap + 1) * math.pi / 3000  # never at the very end of a step
        requests.append(
            Request(at, prompt, answer, tuple(range(10 * family, 10 * family + min(family * 2, prompt // 4))))
        )
    run = simulate(Layout.colocated(1, worker), requests, Options(4, queue_seconds=None, exact_pages=True))
    expected, preemptions = step_by_step(worker, requests)
    for outcome, (first, last) in zip(run.outcomes, expected, strict=True):
        assert (outcome.at + outcome.ttft, outcome.streaming) == pytest.approx((first, last - first))
    assert run.preemptions == preemptions


def test_a_split_request_waits_only_for_the_kv_that_prefill_did_not_hide():
    worker = kind(link=LinkCost(2e6, 0.003), request_seconds=0.002)  # a chunk ships in half the time it takes
    (outcome,) = simulate(Layout(1, 1, worker, worker), [Request(5, 300, 11)]).outcomes
    assert outcome.split
    assert (outcome.ttft, outcome.transfer, outcome.streaming) == pytest.approx((0.302, 0.053, 0.053 + 10 * 0.011))


def test_a_direct_pull_starts_only_when_the_prompt_is_done():
    worker = kind(link=LinkCost(2e6, 0.003), kv_format=replace(FORMAT, direct=True))
    (outcome,) = simulate(Layout(1, 1, worker, worker), [Request(5, 300, 11)]).outcomes
    assert (outcome.ttft, outcome.transfer, outcome.streaming) == pytest.approx((0.3, 0.153, 0.153 + 10 * 0.011))


def test_transfers_queue_for_a_slow_link():
    worker = kind(link=LinkCost(1e5))
    outcomes = simulate(Layout(2, 1, worker, worker), [Request(0, 100, 2)] * 2).outcomes
    assert [outcome.transfer for outcome in outcomes] == pytest.approx([1, 2])


def test_a_prompt_holds_up_a_stream_only_on_its_own_worker():
    requests, worker = [Request(0, 10, 101), Request(0.5, 300, 2)], kind()
    together, apart = (
        simulate(each, requests).outcomes[0] for each in (Layout.colocated(1, worker), Layout(1, 1, worker, worker))
    )
    assert (together.held_up, apart.held_up) == pytest.approx((0.3, 0))
    assert together.streaming - apart.streaming == pytest.approx(0.3, abs=0.005)


def test_the_queue_of_one_worker_is_as_long_as_queueing_theory_says():
    requests = Synthetic("prompts", Lengths(100), Lengths(1)).requests(4000, rate=5)
    waits = [outcome.ttft - 0.1 for outcome in simulate(Layout.colocated(1, kind()), requests).outcomes]
    assert mean(waits) == pytest.approx(0.5 * 0.1 / (2 * (1 - 0.5)), rel=0.1)  # M/D/1 at half load


def test_a_conversation_goes_back_to_the_worker_that_has_it_unless_that_was_evicted():
    requests, options = SHAPES["turns"].requests(40, rate=0.2), Options(SHAPES["turns"].block_tokens, exact_pages=True)

    def computed(worker):
        outcomes = simulate(Layout.colocated(3, worker), requests, options).outcomes
        return max(each.input_tokens - each.cached_tokens for each in outcomes if each.input_tokens > 560)

    assert computed(kind()) == 48 + 4  # the page that the last answer did not fill
    assert computed(kind(kv_tokens=900)) > 96


@pytest.mark.parametrize("placement", ["split", "auto", "colocated"])
def test_with_too_little_kv_every_request_still_ends_and_only_the_too_long_fail(placement):
    worker = kind(kv_tokens=1000)
    workload = Synthetic("mixed", Lengths(200, "exponential"), Lengths(300, "exponential"))
    requests = workload.requests(120, rate=8, seed=3)
    run = simulate(Layout(1, 2, worker, worker, placement), requests, Options(queue_seconds=1e6))
    assert run.preemptions > 0
    assert [each.error for each in run.outcomes] == [TOO_LONG * (sum(each[1:3]) > 992) for each in requests]


def test_large_pages_change_nothing_while_there_is_room():
    requests, layout = SHAPES["chat"].requests(100, rate=3), Layout(1, 2, kind(), kind())
    quick, exact = (simulate(layout, requests, Options(exact_pages=exact)).outcomes for exact in (False, True))
    assert [each.ttft + each.streaming for each in quick] == pytest.approx(
        [each.ttft + each.streaming for each in exact]
    )


@pytest.mark.parametrize(
    "workload",
    [
        Synthetic("prefix", Lengths(1000), Lengths(64), shared_tokens=8000),
        Synthetic("odd prefix", Lengths(1000), Lengths(64), shared_tokens=8016),
        SHAPES["agents"],
    ],
    ids=lambda workload: workload.name,
)
def test_large_pages_lose_next_to_no_hits(workload):
    worker = kind(kv_format=replace(FORMAT, block_size=16), kv_tokens=10**7, max_context=10**6, step_tokens=2048)
    layout, requests = Layout.colocated(1, worker), workload.requests(40, rate=0.02)
    runs = (simulate(layout, requests, Options(workload.block_tokens, exact_pages=exact)) for exact in (False, True))
    quick, exact = (summarise(run.outcomes[1:], Targets(1, 1))["cache_hit_rate"] for run in runs)
    assert quick == pytest.approx(exact, abs=0.002)
    assert exact > 0.888


def test_paced_chunks_timed_as_runs_take_as_long_as_they_do_one_by_one(monkeypatch):
    cost = replace(COST, prompts=Curve((1, 1000), (0.011, 0.111)), per_pair=1e-8, per_context_token=1e-7)
    worker, requests = kind(cost=cost, gap_growth=2, step_tokens=1000), [Request(0, 4, 500), Request(0.02, 9000, 2)]

    def latencies():
        stream, prompt = simulate(Layout.colocated(1, worker), requests).outcomes
        return stream.held_up, prompt.ttft

    in_runs = latencies()
    monkeypatch.setattr("kvbaton.planner.simulator.worker._PACED_DRIFT", 0)
    assert in_runs == pytest.approx(latencies(), rel=0.02)


def test_a_prompt_has_only_its_own_replicas_share_of_a_step_and_of_the_link():
    flat = replace(COST, prompts=replace(COST.prompts, seconds=(0.1, 0.1)))
    worker = kind(cost=flat, step_tokens=400, replicas=4, link=LinkCost(4e6), kv_format=replace(FORMAT, direct=True))
    (alone,) = simulate(Layout(1, 1, worker, worker), [Request(0, 400, 2)]).outcomes
    assert (alone.ttft, alone.transfer) == pytest.approx((0.4, 0.4))
    together = simulate(Layout.colocated(1, worker), [Request(0, 400, 1)] * 4).outcomes
    assert max(each.ttft for each in together) <= 0.501


def test_a_transfer_between_workers_of_unequal_size_takes_as_long_as_the_smaller_needs():
    small, large = (kind(link=LinkCost(n * 1e6), kv_format=replace(FORMAT, direct=True, ranks=n)) for n in (1, 4))
    for layout in (Layout(1, 1, small, large), Layout(1, 1, large, small)):
        (outcome,) = simulate(layout, [Request(0, 300, 2)]).outcomes
        assert (outcome.split, outcome.transfer) == (True, pytest.approx(0.3))


def test_an_overloaded_router_refuses_what_has_waited_too_long():
    outcomes = simulate(Layout.colocated(1, kind()), [Request(0, 500, 1)] * 20, Options(queue_seconds=2.2)).outcomes
    assert [bool(outcome.error) for outcome in outcomes] == [False] * 8 + [True] * 12


def test_clients_wait_for_their_answers_and_a_busy_neighbour_slows_a_crowded_worker():
    layout = Layout.colocated(2, kind(crowding=(0.5, 0.0)))
    for clients, seconds in ((1, 0.1), (2, 0.15)):
        run = simulate(layout, [Request(0, 100, 1)] * 6, Options(concurrency=clients))
        assert (run.most_open, run.outcomes[3].ttft) == pytest.approx((clients, seconds))


def test_a_step_is_slowed_for_just_as_long_as_its_neighbour_is_busy():
    layout = Layout.colocated(2, kind(crowding=(0.5, 0.0)))
    first, second = simulate(layout, [Request(0, 100, 1), Request(0.04, 100, 1)]).outcomes
    assert (first.ttft, second.ttft) == pytest.approx((0.04 + 0.06 * 1.5, 0.06 * 1.5 + 0.04))


def test_roles_move_to_where_the_work_is():
    documents = Synthetic("documents", Lengths(1000), Lengths(4)).requests(400, 4.5)
    fixed = Layout(2, 6, kind(), kind())
    stuck, moving = (simulate(replace(fixed, moves_roles=moves), documents) for moves in (False, True))
    assert (stuck.moves, moving.moves) == (0, 5)
    assert moving.outcomes[-1].ttft < 3 < 30 < max(each.ttft for each in stuck.outcomes if not each.error)


def test_workers_that_cannot_split_serve_as_colocated_ones_do_and_keep_their_roles():
    stuck = kind(kv_format=replace(FORMAT, immovable="it has state-space layers"))
    requests = Synthetic("documents", Lengths(1000), Lengths(20)).requests(200, 4)
    pools = simulate(replace(Layout(2, 6, stuck, stuck), placement="auto", moves_roles=True), requests)
    one_pool = simulate(replace(Layout.colocated(8, stuck), placement="auto"), requests)
    assert pools.moves == 0
    assert [each.ttft for each in pools.outcomes] == pytest.approx([each.ttft for each in one_pool.outcomes])


def test_pacing_keeps_a_streams_token_gap_under_twice_its_usual():
    requests = [Request(0, 4, 50), Request(0.02, 2000, 2)]
    unpaced, paced = (simulate(Layout.colocated(1, kind(gap_growth=growth)), requests) for growth in (0, 2))
    assert paced.outcomes[0].tpot < 2 * 0.011 < unpaced.outcomes[0].tpot / 2
