import multiprocessing
import os
from dataclasses import replace

import pytest

from kvbaton.planner import space
from kvbaton.planner.cost import LinkCost
from kvbaton.planner.goodput import Scenario, measure
from kvbaton.planner.hardware.catalog import find_model
from kvbaton.planner.hardware.devices import find_device
from kvbaton.planner.hardware.workers import worker_kind
from kvbaton.planner.layout import Layout, Parallelism
from kvbaton.planner.search import best_for_budget
from kvbaton.planner.simulator.cluster import simulate
from kvbaton.planner.sizing import cheapest_for_rate
from kvbaton.planner.trials import Trials
from kvbaton.workloads.outcome import attainment
from kvbaton.workloads.shapes import Lengths, Synthetic
from kvbaton.workloads.workload import Targets
from kvbaton_core.errors import SetupError
from tests.planning.hardware import FORMAT, kind

LINK = LinkCost(1e10)


@pytest.fixture(autouse=True)
def brief_runs(monkeypatch):
    monkeypatch.setattr("kvbaton.planner.goodput._SHORT_RUN", (80, 80))
    monkeypatch.setattr("kvbaton.planner.goodput._LONG_RUN", (150, 150))
    monkeypatch.setattr("kvbaton.planner.goodput._FAR_RATES", ())


def ask(prompt, answer, ttft=1.0, tpot=0.03):
    return Scenario(Synthetic("test", Lengths(prompt), Lengths(answer)), Targets(ttft, tpot))


def search(scenario, devices, **changes):
    return best_for_budget(Trials(scenario, 1), [kind(**changes)], space.Budget(devices), lambda _: None)


def test_goodput_is_a_rate_that_meets_the_targets_and_a_little_more_does_not():
    scenario, layout = ask(100, 20, ttft=0.4), Layout(1, 2, kind(), kind())
    goodput = measure(scenario, layout, 0, long_run=True).goodput
    shares = [
        attainment(simulate(layout, scenario.workload.requests(150, rate)).outcomes[15:], scenario.targets)
        for rate in (goodput, 1.1 * goodput)
    ]
    assert shares[0] >= 0.9 > shares[1]


def test_a_loose_target_does_not_pass_off_a_growing_queue_as_goodput():
    result = measure(ask(100, 2, ttft=1000), Layout(1, 1, kind(), kind()), 0, long_run=True)
    assert 8 < result.goodput < 10.001  # a prompt takes 0.1 s


@pytest.mark.parametrize(("prompt", "answer", "prefill"), [(300, 10, 3), (20, 100, 1)])
def test_the_ratio_follows_the_traffic(prompt, answer, prefill):
    results = search(ask(prompt, answer), 4)
    splits = [result for result in results if result.layout.is_split]
    assert (splits[0].layout.prefill, splits[0].long_run) == (prefill, True)
    assert sorted(result.layout.prefill for result in splits) == [1, 2, 3]
    assert [result.goodput for result in results] == sorted((result.goodput for result in results), reverse=True)


def test_splitting_wins_under_a_tight_tpot_target_unless_the_link_is_slow():
    scenario = ask(200, 30, ttft=0.5, tpot=0.015)
    assert search(scenario, 3)[0].layout.is_split
    assert not search(scenario, 3, link=LinkCost(1e5))[0].layout.is_split


@pytest.mark.parametrize(
    ("name", "scenario", "layout"),
    [
        ("prefill", ask(100, 5), Layout(1, 3, kind(), kind())),
        ("decode", ask(10, 100), Layout(3, 1, kind(), kind())),
        ("link", ask(100, 20), Layout(1, 1, *[kind(link=LinkCost(3e5))] * 2)),
        ("KV memory", ask(100, 100), Layout(1, 1, kind(), kind(kv_tokens=800))),
        ("interference", ask(100, 50, ttft=5, tpot=0.02), Layout.colocated(1, kind())),
        ("prompt length", ask(2000, 5), Layout(1, 1, kind(), kind())),
        ("context", ask(20_000, 5), Layout.colocated(1, kind())),
    ],
)
def test_the_bottleneck_is_named(name, scenario, layout):
    result = measure(scenario, layout, 0, long_run=False)
    assert result.bottleneck.name == name
    assert (result.goodput == 0) == (name in ("prompt length", "context"))


def test_a_rate_gets_the_fewest_devices_or_else_the_lowest_price():
    scenario = ask(100, 20)
    fast = kind(device="fast", device_price=None)
    slow_steps = replace(fast.cost, prompts=replace(fast.cost.prompts, seconds=(0.002, 2.0)))
    slow = kind(device="slow", cost=slow_steps, kv_format=replace(FORMAT, layout="other"))
    best, *others = cheapest_for_rate(Trials(scenario, 1), [fast, slow], 20, lambda _: None)
    assert (best.layout.decode_kind.device, best.long_run) == ("fast", True)
    assert best.goodput >= 20 > search(scenario, best.layout.devices - 1)[0].goodput
    assert all(each.layout.prefill_kind.device == each.layout.decode_kind.device for each in others)
    priced = [replace(fast, device_price=10), replace(slow, device_price=1)]
    assert cheapest_for_rate(Trials(scenario, 1), priced, 20, lambda _: None)[0].layout.decode_kind.device == "slow"


def test_pools_pair_across_devices_only_with_the_same_ranks_and_back_end():
    kinds = [
        worker_kind(find_model("llama-3.1-8b"), find_device(name), Parallelism(n), LINK)
        for name in ("h100", "l4", "mi300x")
        for n in (1, 2)
    ]
    found = {(p.device, d.device, p.devices, d.devices) for p, d in space.pairs(kinds) if p.device == "h100"}
    assert found == {("h100", other, ranks, ranks) for other in ("h100", "l4") for ranks in (1, 2)}


def test_ratios_stay_within_a_price_and_a_large_cluster_has_only_a_few():
    dear, cheap = kind(device_price=3), kind(device_price=1)
    assert [(each.prefill, each.decode) for each in space.ratios(dear, cheap, space.Budget(price=10))] == [
        (1, 7),
        (2, 4),
        (3, 1),
    ]
    large = space.ratios(kind(), kind(), space.Budget(1000))
    assert len(large) < 30
    assert all(each.devices == 1000 and 950 < each.cell()[0].devices * each.cell()[1] <= 1000 for each in large[1:-1])


def test_colocated_prefill_chunks_shrink_until_they_stop_delaying_decode():
    scenario = ask(200, 20, ttft=5, tpot=0.025)
    (best, *others) = search(scenario, 1, step_tokens=128)
    assert best.layout.decode_kind.step_tokens <= 16
    assert best.goodput > 1.5 * next(each.goodput for each in others if each.layout.decode_kind.step_tokens == 128)
    sized = cheapest_for_rate(Trials(scenario, 1), [kind(step_tokens=128)], 0.8 * best.goodput, lambda _: None)
    assert sized[0].layout.devices == 1


def die(scenario):
    os._exit(1)


def test_a_helper_process_that_dies_ends_the_search_with_a_message():
    with pytest.raises(SetupError, match="was killed"), Trials(ask(1, 1), processes=2) as trials:
        trials.map(die, [()], lambda _: None)
    assert not multiprocessing.active_children()
