import random
from dataclasses import dataclass, field, replace

import pytest

from kvbaton_core.balance import Demand
from kvbaton_core.scaling import Scaler, ScalingRules

START = 30
HOLD, MEMORY = 3 * START, 10 * START


@dataclass
class Cluster:
    """Follows a scaler's advice, with workers that are ready at once. `run` reports the demand of every second."""

    scaler: Scaler
    pools: dict
    speed: float = 1
    backlog: float = 0
    now: int = 0
    decisions: list = field(default_factory=list)

    @property
    def sizes(self):
        return self.pools["prefill"], self.pools["decode"]

    @property
    def total(self):
        return sum(self.sizes)

    def serve(self, demand):
        """Adds the misses of a queue in which requests may wait for half of the TTFT target."""
        is_late = self.backlog > self.speed * self.total * self.scaler.rules.ttft / 2
        self.backlog = max(0, self.backlog + demand.prefill + demand.decode + demand.whole - self.speed * self.total)
        return replace(demand, missed=demand.requests) if is_late else demand

    def run(self, seconds, demand, waiting=0):
        for second in range(seconds):
            self.now += 1
            if demand:
                self.scaler.note(self.now, self.serve(demand(second) if callable(demand) else demand), waiting)
            if decision := self.scaler.advise(self.now, self.pools, self.pools):
                self.pools = decision.pools
                self.decisions.append(decision)
        return self


def cluster(prefill=1, decode=1, **rules):
    rules = {"min_workers": 1, "max_workers": 100, "ttft": 2} | rules
    return Cluster(Scaler(ScalingRules(**rules), START), {"prefill": prefill, "decode": decode})


def steady(prefill, decode, **others):
    return Demand(prefill, decode, 20, **others)


@pytest.mark.parametrize(
    ("rules", "start", "demand", "sizes"),
    [
        ({"placement": "auto"}, (1, 1), steady(4.2, 1.2), (4, 2)),  # either pool takes what the other cannot
        ({"placement": "split"}, (1, 1), steady(4.2, 1.2), (5, 2)),
        ({"placement": "colocated"}, (0, 1), steady(0, 0, whole=5.4), (0, 6)),
        ({"placement": "auto", "roles_move": False}, (1, 1), steady(4.2, 1.2), (5, 2)),
        ({"placement": "auto", "min_decode": 3}, (1, 3), steady(4.2, 1.2), (3, 3)),
        ({"placement": "split", "max_workers": 4}, (1, 1), steady(4.2, 1.2), (3, 1)),
        ({"placement": "split", "max_workers": 4, "roles_move": False}, (1, 1), steady(4.2, 1.2), (3, 1)),
        ({"placement": "split"}, (0, 1), steady(4.2, 1.2), (0, 6)),  # an empty pool stays so
    ],
)
def test_the_pools_grow_to_the_demand_in_one_step(rules, start, demand, sizes):
    grown = cluster(*start, **rules).run(11, demand)
    assert (grown.sizes, len(grown.decisions)) == (sizes, 1)


def test_workers_that_cannot_change_pools_are_added_to_one_though_the_other_has_too_many():
    fixed, moving = (cluster(1, 8, placement="split", roles_move=moves) for moves in (False, True))
    assert fixed.run(11, steady(2.5, 1.5)).sizes == (3, 8)
    assert fixed.run(HOLD, steady(2.5, 1.5)).sizes == (3, 2)
    assert moving.run(11, steady(2.5, 1.5)).sizes == (1, 8)  # the balancer's to mend


def test_a_decision_gives_its_reason():
    grown = cluster(max_workers=5).run(11, steady(4.25, 2), waiting=7)
    assert grown.decisions[0].reason == (
        "The traffic is enough to keep 6.2 workers busy, with 7 requests queued, and allowing for its bursts and a "
        "start of 30 s it needs 6.3 workers, so the pools become 3 prefill and 2 decode, the most allowed"
    )
    assert cluster(0, 6, min_workers=3).run(HOLD + 1, steady(0, 0, whole=1.25)).decisions[0].reason == (
        "For 90 s the traffic has needed at most 1.3 workers, so the workers become 3, the fewest allowed"
    )


def test_bursts_get_headroom_unless_the_target_lets_them_wait():
    def bursts(second):
        return Demand(whole=8, requests=8) if second % 40 < 10 else Demand(whole=1, requests=1)

    strict, patient = (cluster(0, 1, ttft=ttft).run(2 * MEMORY, bursts).total for ttft in (1, 60))
    assert (strict, patient) == (8, 3)


def test_a_ramp_is_met_a_start_ahead():
    ramp = cluster(0, 10).run(MEMORY + 1, lambda second: Demand(whole=10 + second / 10, requests=20))
    assert ramp.total == pytest.approx(10 + (MEMORY + START) / 10, abs=1)


def test_a_step_is_met_within_half_a_minute_and_not_taken_for_a_trend():
    stepped = cluster(0, 2).run(MEMORY, Demand(whole=1.9, requests=10)).run(30, Demand(whole=7.6, requests=40))
    assert stepped.total == 8
    stepped.run(2 * MEMORY, Demand(whole=7.6, requests=40))
    assert max(each.pools["decode"] for each in stepped.decisions) <= 9  # one more clears the backlog


@pytest.mark.parametrize("seed", range(3))
def test_noise_around_a_whole_number_does_not_add_and_remove_workers_by_turns(seed):
    chance = random.Random(seed)
    noisy = cluster(0, 4).run(MEMORY, lambda _: Demand(whole=chance.gauss(3.95, 0.5), requests=20))
    noisy.decisions.clear()
    assert len(noisy.run(10 * MEMORY, lambda _: Demand(whole=chance.gauss(3.95, 0.5), requests=20)).decisions) <= 4


def test_the_pools_shrink_only_once_the_demand_has_stayed_low():
    busy = cluster(5, 3, min_prefill=2).run(MEMORY, steady(4.8, 2.8))
    assert busy.run(HOLD, Demand()).sizes == (5, 3)
    assert busy.run(MEMORY + 20, Demand()).sizes == (2, 1)


def test_a_new_scaler_or_one_that_hears_nothing_does_not_shrink():
    assert cluster(4, 4).run(HOLD - 1, Demand()).total == 8
    silent = cluster(4, 4).run(HOLD - 1, Demand()).run(10 * HOLD, None)
    assert silent.run(HOLD - 1, Demand()).total == 8
    assert silent.run(12, Demand()).total == 2


def test_the_demand_that_built_up_in_a_silence_is_dropped():
    assert not cluster().run(1, Demand(3600, 3600, 9000)).run(60, steady(0.5, 0.5)).decisions


def test_a_size_outside_the_bounds_is_mended_with_no_data():
    assert cluster(1, 1, min_workers=4).run(1, None).sizes == (2, 2)
    assert cluster(6, 3, max_workers=3).run(1, None).sizes == (2, 1)


def test_refused_and_queued_requests_count_as_demand():
    full = Demand(whole=1.9, requests=10)
    assert cluster(0, 2).run(11, full).total == 2
    assert cluster(0, 2).run(11, Demand(whole=1.9, requests=10, refused=10)).total == 4
    assert cluster(0, 2).run(11, Demand(whole=1.9, requests=10, refused=10_000)).total == 8  # clients retry
    queueing = cluster(0, 2)
    for second in range(11):
        queueing.run(1, full, waiting=10 * second)
    assert queueing.total == 5  # one is to clear the queue


def test_requests_that_no_worker_takes_are_no_reason_to_shrink():
    assert cluster(4, 4).run(2 * MEMORY, Demand(), waiting=3).total == 8


def test_workers_that_do_less_than_their_step_times_promise_are_made_up_for():
    slow = cluster(0, 6)
    for _ in range(3 * MEMORY):  # each worker manages 0.6, and the rest is refused
        share = min(1, 0.6 * slow.total / 5.5)
        slow.run(1, Demand(whole=5.5 * share, requests=20 * share, refused=20 * (1 - share), missed=10 * (share < 1)))
    assert 10 <= slow.total <= 12


def test_misses_that_no_size_would_cure_cost_a_quarter_more_at_most():
    assert cluster(0, 8).run(5 * MEMORY, Demand(whole=7.9, requests=20, missed=6)).total == 10


def test_workers_that_are_seen_to_do_more_are_trusted_to():
    capped = cluster(0, 8, max_workers=8)
    capped.speed = 1.3
    capped.run(2 * MEMORY, Demand(whole=10, requests=20))
    assert capped.run(2 * MEMORY, Demand(whole=5.5, requests=20)).total == 5


def test_a_queue_that_stays_long_gets_workers_to_clear_it():
    keeping_up = Demand(whole=3.8, requests=10)
    assert cluster(0, 4).run(11, keeping_up, waiting=20).total == 4  # within the TTFT target
    assert cluster(0, 4).run(11, keeping_up, waiting=170).total == 6


def test_a_queue_is_cleared_on_top_of_the_demand_that_is_coming_in():
    def need_with(waiting):
        patient = cluster(0, 4, ttft=20).run(MEMORY + 1, Demand(whole=3.8, requests=10), waiting)
        return patient.run(START, Demand(whole=4.5, requests=10), waiting).scaler.need.total

    assert need_with(waiting=200) < 4  # all within the TTFT target
    assert need_with(waiting=201) > 4.5


def test_what_workers_were_seen_to_do_is_kept_until_they_miss():
    quick = cluster(0, 8, max_workers=8)
    quick.speed = 1.3
    quick.run(2 * MEMORY, Demand(whole=10, requests=20))
    assert quick.run(20 * MEMORY, Demand(whole=5.8, requests=20)).total == 5
    quick.speed = 1
    assert quick.run(2 * MEMORY, Demand(whole=5.8, requests=20)).total >= 6
    assert quick.backlog == 0


def test_misses_in_a_fresh_overload_are_not_blamed_on_the_workers():
    full = cluster(0, 4, max_workers=4).run(MEMORY + 1, Demand(whole=2, requests=10))
    full.run(START, Demand(whole=4.4, requests=100))
    assert full.scaler.need.busy == pytest.approx(4.4, rel=0.02)


def test_a_falling_need_waits_for_the_hold_or_the_margin_but_not_both():
    falling = cluster(0, 51)
    while falling.total == 51:
        falling.run(1, Demand(whole=50.5 - falling.now / 150, requests=20))
    assert 50 / 1.03 < falling.scaler.need.total <= 50 / 1.02


@pytest.mark.parametrize(
    ("rules", "demand"),
    [
        ({"min_workers": 6}, steady(0.2, 0.6)),
        ({"min_workers": 6, "roles_move": False}, steady(0.2, 0.6)),
        ({"max_workers": 6}, steady(3, 9)),
    ],
)
def test_a_cluster_at_a_bound_does_not_replace_workers_to_change_its_ratio(rules, demand):
    assert not cluster(5, 1, **rules).run(2 * HOLD, demand).decisions
