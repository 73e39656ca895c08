import math
from itertools import pairwise

from kvbaton_core.balance import Balancer


def follow(traffic, prefill=4, bounds=(1, 7)):
    """The prefill pool's size at each second, of eight workers."""
    balancer, sizes = Balancer(0), []
    for now, demand in enumerate(traffic, 1):
        balancer.note(now, *demand, 10)
        sizes.append(prefill := balancer.advise(now, prefill, 8, bounds))
    return sizes


def moves(sizes):
    return sum(before != after for before, after in pairwise(sizes))


def test_the_ratio_follows_a_shift_in_traffic():
    sizes = follow([(4.5, 1.5)] * 60 + [(0.7, 4.9)] * 90)
    assert (sizes[59], sizes[-1]) == (6, 1)
    assert moves(sizes) <= 4

    # The last move, from 2 prefill workers to 1, eases the busier pool by only 1/7, and a small gain has to last.
    memory, least_relief, evidence, relief = 10, 0.08, 0.1, 1 - (4.9 / 7) / (4.9 / 6)
    until_it_pays = memory * math.log((4.5 - 0.7) / ((1 - least_relief) * 4.9 / 6 - 0.7))  # as the old mean decays
    until_proven = memory + memory * evidence / (relief - least_relief)  # the rest of that decay costs one memory
    assert sizes.index(1) + 1 - 60 == round(until_it_pays + until_proven) == 69


def test_bounds_hold():
    sizes = follow([(6, 0)] * 60 + [(0, 6)] * 90, bounds=(2, 5))
    assert (max(sizes), min(sizes)) == (5, 2)


def test_a_ratio_outside_the_bounds_returns_to_them_even_against_the_traffic():
    assert set(follow([(0, 6)] * 20, prefill=1, bounds=(3, 7))) == {3}
    assert set(follow([(0, 0)] * 20, prefill=8)) == {7}


def test_nothing_moves_for_a_burst_a_near_tie_or_a_light_load():
    assert set(follow([(3, 3)] * 40 + [(9, 3)] * 2 + [(3, 3)] * 40)) == {4}
    assert set(follow(([(3.4, 2.6)] * 20 + [(2.6, 3.4)] * 20) * 5)) == {4}
    assert set(follow([(0.5, 0)] * 100)) == {4}
