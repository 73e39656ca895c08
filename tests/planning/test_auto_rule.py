"""`auto` in simulation, on traffic that a tuned colocated cluster serves well."""

from dataclasses import replace

import pytest

from benchmarks.placement import Prefixed, kind_of
from kvbaton.planner.layout import Layout
from kvbaton.planner.simulator.cluster import Options, simulate
from kvbaton.workloads.outcome import summarise
from kvbaton.workloads.shapes import SHAPES, USUAL_TARGETS, Lengths
from kvbaton.workloads.workload import Targets


def figures(layout, workload, targets, count, rate, seed=0):
    run = simulate(layout, workload.requests(count, rate, seed), Options(workload.block_tokens, targets=targets))
    return summarise(run.outcomes[count // 2 :], targets)


def auto(kind, workers):
    paced = replace(kind, gap_growth=2)
    return Layout(workers // 2, workers // 2, paced, paced, "auto")


@pytest.mark.parametrize(("name", "rate"), [("chat", 4.9), ("documents", 1.38), ("writing", 4.0)])
def test_two_cores_hold_a_rate_near_the_most_that_tuned_colocated_does(name, rate):
    kind, traffic = kind_of("cpu"), (SHAPES[name], USUAL_TARGETS[name], 400)
    tuned = Layout.colocated(2, replace(kind, step_tokens=64))
    assert figures(tuned, *traffic, 1.2 * rate)["attainment"] < 0.9
    assert figures(auto(kind, 2), *traffic, rate)["attainment"] >= 0.9


@pytest.mark.parametrize("seed", [0, 1])
def test_measured_cores_that_crowd_each_other_hold_chat_as_well_as_colocated_does(seed):
    kind, traffic = kind_of("cpu, measured"), (SHAPES["chat"], USUAL_TARGETS["chat"], 600)
    colocated = Layout.colocated(2, replace(kind, gap_growth=2))
    assert figures(colocated, *traffic, 4.2, seed)["attainment"] < 0.9
    assert figures(auto(kind, 2), *traffic, 3.7, seed)["attainment"] >= 0.9


def test_prefixes_that_only_all_the_caches_together_can_hold_stay_cached():
    kind = replace(kind_of("llama-3.1-8b"), kv_tokens=80_000)
    workload = Prefixed(48, 4096, Lengths(200), Lengths(50))
    found = figures(auto(kind, 4), workload, Targets(1, 0.03), 600, rate=50)
    assert found["cache_hit_rate"] > 0.9
    assert found["attainment"] >= 0.9
