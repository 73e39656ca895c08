import multiprocessing
import os
from dataclasses import replace
from functools import partial

import pytest

from kvbaton.planner import space
from kvbaton.planner.capacity import families
from kvbaton.planner.cost import LinkCost
from kvbaton.planner.goodput import Scenario, challenge, measure
from kvbaton.planner.hardware.catalog import find_model
from kvbaton.planner.hardware.devices import find_device
from kvbaton.planner.hardware.workers import parallelisms, worker_kind
from kvbaton.planner.layout import Layout, Parallelism
from kvbaton.planner.search import best_for_budget
from kvbaton.planner.simulator.cluster import simulate
from kvbaton.planner.sizing import cheapest_for_rate
from kvbaton.planner.trials import Trials
from kvbaton.workloads.outcome import attainment
from kvbaton.workloads.shapes import Lengths, Synthetic
from kvbaton.workloads.workload import Targets
from kvbaton_core.errors import SetupError
from tests.planning.hardware import COST, FORMAT, kind

LINK = LinkCost(1e10)


@pytest.fixture(autouse=True)
def brief_runs(monkeypatch):
    monkeypatch.setattr("kvbaton.planner.goodput._SHORT_RUN", (80, 80))
    monkeypatch.setattr("kvbaton.planner.goodput._LONG_RUN", (150, 150))
    monkeypatch.setattr("kvbaton.planner.goodput._FAR_RATES", ())


def ask(prompt, answer, ttft=1.0, tpot=0.03):
    return Scenario(Synthetic("test", Lengths(prompt), Lengths(answer)), Targets(ttft, tpot))


def search(scenario, devices, **changes):
    return for_budget(scenario, [kind(**changes)], devices)


def sized(ranks, prefill=1.0, decode=1.0, **changes):
    """A worker of several devices, whose prefill and decode are so many times as fast as those of one."""

    def faster(curve, times):
        return replace(curve, seconds=tuple(seconds / times for seconds in curve.seconds))

    cost = replace(COST, prompts=faster(COST.prompts, prefill), streams=faster(COST.streams, decode))
    return kind(cost=cost, kv_format=replace(FORMAT, ranks=ranks, direct=True), **changes)


def for_budget(scenario, kinds, devices):
    return best_for_budget(Trials(scenario, 1), kinds, space.Budget(devices), lambda _: None)


def for_rate(scenario, kinds, rate):
    return cheapest_for_rate(Trials(scenario, 1), kinds, rate, lambda _: None)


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
    assert [each.layout.prefill for each in splits if each.layout.placement == "split"][:2] == [prefill, 2]
    assert [result.goodput for result in results] == sorted((result.goodput for result in results), reverse=True)


def test_splitting_wins_under_a_tight_tpot_target_unless_the_link_is_slow():
    scenario = ask(200, 30, ttft=0.5, tpot=0.015)
    assert search(scenario, 3)[0].layout.is_split
    assert search(scenario, 3, link=LinkCost(1e5))[0].layout.placement != "split"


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


def test_pools_pair_across_devices_and_sizes_only_with_the_same_back_end():
    kinds = [
        worker_kind(find_model("llama-3.1-8b"), find_device(name), Parallelism(n), LINK)
        for name in ("h100", "l4", "mi300x")
        for n in (1, 2)
    ]
    found = {(p.device, d.device, p.devices, d.devices) for p, d in space.pairs(kinds) if p.device == "h100"}
    assert found == {("h100", other, ours, theirs) for other in ("h100", "l4") for ours in (1, 2) for theirs in (1, 2)}
    through_host_memory = [replace(each, kv_format=replace(each.kv_format, direct=False)) for each in kinds]
    assert all(p.devices == d.devices for p, d in space.pairs(through_host_memory))


def test_each_pool_gets_the_worker_size_that_suits_it():
    scenario, kinds = ask(100, 10, tpot=0.008), [sized(1), sized(2, prefill=1.1, decode=4)]
    for results in (for_budget(scenario, kinds, 4), for_rate(scenario, kinds, 15)):
        split = next(each.layout for each in results if each.layout.is_split)
        assert (split.prefill_kind.devices, split.decode_kind.devices, split.decode) == (1, 2, 1)


def test_prefill_workers_too_small_for_the_ttft_target_give_way_to_larger_ones():
    kinds = [sized(1), sized(2, prefill=1.6), sized(4, prefill=3)]
    best = next(each for each in for_budget(ask(400, 10, ttft=0.2), kinds, 9) if each.layout.is_split)
    assert (best.layout.prefill_kind.devices, best.long_run) == (4, True)


def test_the_estimate_picks_how_a_worker_of_each_size_spreads_its_experts():
    model, scenario = find_model("minimax-m2.5"), ask(2000, 200, ttft=2, tpot=0.05)
    ways = list(parallelisms(model, (1, 2, 4, 8, 16, 32)))
    kinds = [each for way in ways if (each := worker_kind(model, find_device("h200"), way, LINK))]
    assert len(space.pairs(kinds)) > 150
    servable = [each for each in families(scenario, kinds) if each.is_split and not each.unservable]
    assert sorted((each.prefill_kind.devices, each.decode_kind.devices) for each in servable) == [
        (ours, theirs) for ours in (2, 4, 8) for theirs in (2, 4, 8)
    ]


@pytest.mark.parametrize("find", [partial(for_budget, devices=4), partial(for_rate, rate=15)])
def test_a_layout_that_cannot_be_served_is_shown_only_if_it_wins_and_changes_no_other(find, monkeypatch):
    monkeypatch.setattr("kvbaton.planner.goodput._LIFETIMES", 0)
    scenario, plain = ask(150, 10), sized(1)
    better, worse = (sized(2, times, times, unservable="it is too large") for times in (8, 1))
    alone = find(scenario, [plain])
    assert find(scenario, [plain, worse]) == alone
    best, *others = find(scenario, [plain, better])
    assert (best.layout.unservable, best.long_run) == ("it is too large", True)
    assert others == alone
    assert all(next(each for each in alone if each.layout.is_split == split).long_run for split in (True, False))
    assert find(scenario, [better])[0].long_run


@pytest.mark.parametrize("find", [partial(for_budget, devices=3), partial(for_rate, rate=10)])
def test_auto_and_colocated_workers_are_tried_with_paced_chunks(find):
    layouts = [each.layout for each in find(ask(200, 30), [kind()])]
    growths = {(each.placement, each.prefill_kind.gap_growth, each.decode_kind.gap_growth) for each in layouts}
    assert growths == {("split", 0, 0), ("auto", 2, 2), ("colocated", 0, 0), ("colocated", 2, 2)}


def test_searches_that_run_together_give_the_same_answer_whichever_ends_first(monkeypatch):
    monkeypatch.setattr("kvbaton.planner.goodput._LIFETIMES", 0)
    scenario, kinds = ask(100, 10), [sized(1), sized(2, 3, 3, unservable="it is too large")]
    in_order = for_budget(scenario, kinds, 3)
    monkeypatch.setattr(Trials, "together", lambda _, *searches: [search() for search in reversed(searches)])
    assert for_budget(scenario, kinds, 3) == in_order


def test_a_run_that_has_failed_is_cut_short(monkeypatch):
    runs = []
    monkeypatch.setattr("kvbaton.planner.goodput.simulate", lambda *given: runs.append(simulate(*given)) or runs[-1])
    assert challenge(ask(100, 2, ttft=0.11), Layout.colocated(1, kind()), 8) is None
    assert [len(run.outcomes) < 75 for run in runs] == [True]


@pytest.mark.parametrize(("prefill", "decode"), [(56, 1), (40, 3), (3, 40), (700, 37)])
def test_a_cell_keeps_the_proportions_of_pools_of_unequal_workers(prefill, decode):
    cell, copies = Layout(prefill, decode, sized(1), sized(8)).cell()
    assert (cell.prefill * copies, cell.decode * copies) == pytest.approx((prefill, decode), rel=0.04)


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
    best, *others = search(scenario, 1, step_tokens=128)
    fixed = {each.layout.decode_kind.step_tokens: each.goodput for each in others}
    assert best.layout.decode_kind.gap_growth
    assert max(fixed, key=fixed.get) <= 16
    smallest = Layout.colocated(1, kind(step_tokens=8))  # the search skips it, since it cannot beat paced chunks
    assert best.goodput > measure(scenario, smallest, 0, long_run=True).goodput > 1.5 * fixed[128]
    assert best.goodput > 1.5 * fixed[128]
    assert for_rate(scenario, [kind(step_tokens=128)], 0.8 * best.goodput)[0].layout.devices == 1


def die(scenario):
    os._exit(1)


def test_a_helper_process_that_dies_ends_the_search_with_a_message():
    with pytest.raises(SetupError, match="was killed"), Trials(ask(1, 1), processes=2) as trials:
        trials.together(partial(trials.map, die, [()], lambda _: None))
    assert not multiprocessing.active_children()
