from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton.planner.layout import Layout, Tiers
from kvbaton.planner.simulator.cluster import Options, simulate
from kvbaton.planner.simulator.tiers import Disk, Tier
from kvbaton.workloads.outcome import summarise
from kvbaton.workloads.shapes import Lengths, Synthetic
from kvbaton.workloads.workload import Request, Targets
from tests.planning.hardware import kind

SMALL = kind(kv_tokens=480)  # it holds one of these prompts
EXACT = Options(4, exact_pages=True)
STORE = Tiers(store_bytes=10**9, store_bytes_per_second=4e6)  # a token in 0.25 ms, a quarter of computing it
FOUR_PROMPTS = replace(STORE, store_bytes=1_600_000)


def prompt(at, name, tokens=401, answer=1):
    return Request(at, tokens, answer, tuple(range(1000 * name, 1000 * name + (tokens + answer) // 4)))


def run(tiers, requests, workers=1, options=EXACT):
    return simulate(Layout.colocated(workers, SMALL).with_tiers(tiers), requests, options).outcomes


@pytest.mark.parametrize(
    ("tiers", "restored", "ttft"),
    [
        (STORE, 324, 0.082),
        (Tiers(host_bytes=10**9, host_bytes_per_second=8e6), 324, 0.0415),
        (replace(STORE, host_bytes=10**9, host_bytes_per_second=8e6), 324, 0.0415),
        (replace(STORE, host_bytes=10**9, host_bytes_per_second=5e5), 324, 0.082),
        (replace(STORE, store_bytes_per_second=5e5), 0, 0.325),
        (replace(STORE, store_bytes=400_000), 0, 0.325),
        (Tiers(), 0, 0.325),
    ],
)
def test_an_evicted_prefix_is_restored_if_a_tier_has_kept_it_and_beats_computing(tiers, restored, ttft):
    *_, again = run(tiers, [prompt(0, 1), prompt(10, 2), prompt(20, 1)])
    assert (again.restored_tokens, again.cached_tokens) == (restored, 76 + restored)
    assert again.ttft == pytest.approx(ttft)


def test_an_answer_is_saved_too_and_a_reused_prompt_outlasts_a_newer_one():
    first = prompt(0, 1, 201, 201)
    *_, next_turn = run(STORE, [first, prompt(10, 2), first._replace(at=20, input_tokens=410, output_tokens=1)])
    assert next_turn.cached_tokens == 400
    names = (1, 1, 2, 3, 4, 5, 2, 1)
    *_, seen_once, reused = run(FOUR_PROMPTS, [prompt(9 * n, name) for n, name in enumerate(names)])
    assert (seen_once.restored_tokens, reused.restored_tokens) == (0, 400)


def test_reused_prompts_do_not_keep_new_ones_out_of_a_tier():
    names = (1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 5)
    assert run(FOUR_PROMPTS, [prompt(9 * n, name) for n, name in enumerate(names)])[-1].cached_tokens == 400


def test_workers_share_the_stores_speed_and_each_has_its_own_to_host_memory():
    requests = [prompt(10 * (n // 2), name) for n, name in enumerate((1, 2, 3, 4, 1, 2))]
    for tiers, later in ((STORE, 0.163), (Tiers(host_bytes=10**9, host_bytes_per_second=4e6), 0.082)):
        assert [each.ttft for each in run(tiers, requests, workers=2)[-2:]] == pytest.approx([0.082, later])


def test_a_prefix_in_another_hosts_memory_is_restored_there_and_fetched():
    tiers = Tiers(host_bytes=10**9, host_bytes_per_second=1e9, devices_per_host=1)
    layout = Layout.colocated(2, kind(kv_tokens=1600)).with_tiers(tiers)
    evicting = [prompt(10, 2, 1590), prompt(20, 3, 1000)]
    *_, again = simulate(layout, [prompt(0, 1), *evicting, prompt(20.05, 1)], EXACT).outcomes
    assert again.cached_tokens == 400
    assert again.restored_tokens > 390
    assert again.ttft < 0.4  # which computing takes, and the worker that has it is busy for longer


def test_workers_of_two_sizes_share_a_tiers_room_and_not_its_pages():
    tier, disk, pages = Tier("store", 40, page_tokens=512), Disk(1e9), [1, 2, 3, 4]
    tier.save(1, pages, 0, 10, disk, now=0)
    assert [tier.reach(ranks, pages, 0) for ranks in (1, 2)] == [4, 0]
    tier.save(2, pages, 0, 10, disk, now=1)
    assert [tier.reach(ranks, pages, 0) for ranks in (1, 2)] == [0, 4]


@settings(max_examples=25, deadline=None)
@given(
    st.sampled_from(["colocated", "split", "auto"]),
    st.sampled_from([0, 10**5, 10**7]),
    st.sampled_from([10**6, 10**9]),
    st.sampled_from([2, 40]),
    st.integers(0, 99),
)
def test_every_request_ends_however_short_the_pages_are(placement, host_bytes, store_bytes, rate, seed):
    talk = Synthetic("talk", Lengths(60, "exponential"), Lengths(10, "exponential"), shared_tokens=32, turns=4)
    tiers = replace(STORE, host_bytes=host_bytes, store_bytes=store_bytes, devices_per_host=2)
    layout = Layout(0 if placement == "colocated" else 1, 2, SMALL, SMALL, placement).with_tiers(tiers)
    requests = [each._replace(at=each.at * 2 / rate) for each in talk.requests(80, 2, seed)]
    outcomes = simulate(layout, requests, Options(talk.block_tokens)).outcomes
    assert all(each.error or each.restored_tokens <= each.cached_tokens < each.input_tokens for each in outcomes)
    assert summarise(outcomes, Targets(1, 1))["failed"] < 20


def test_a_cell_has_its_share_of_the_store():
    cell, copies = Layout.colocated(48, SMALL).with_tiers(replace(STORE, host_bytes=7)).cell()
    assert (copies, cell.tiers) == (2, Tiers(7, 5 * 10**8, store_bytes_per_second=2e6))
