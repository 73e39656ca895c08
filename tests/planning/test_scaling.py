"""The scaling policy in the simulator, and `kvbaton plan --max-workers`."""

import html
import json
from dataclasses import replace

import pytest

from kvbaton.planner.autoscaling import Bounds, Replay, replay, smallest_for
from kvbaton.planner.cost import LinkCost
from kvbaton.planner.goodput import Scenario
from kvbaton.planner.hardware.catalog import find_model
from kvbaton.planner.hardware.devices import find_device
from kvbaton.planner.hardware.workers import worker_kind
from kvbaton.planner.layout import Layout, Parallelism, Tiers
from kvbaton.planner.simulator.cluster import Options, simulate
from kvbaton.planner.simulator.supervisor import Census, Scaling
from kvbaton.planner.space import paced
from kvbaton.workloads.shapes import SHAPES
from kvbaton.workloads.workload import Request, Targets
from kvbaton_core.errors import SetupError
from kvbaton_core.scaling import ScalingRules
from kvbaton_core.settings_loader import load_settings

KIND = worker_kind(find_model("llama-3.1-70b"), find_device("h100"), Parallelism(4), LinkCost(12.5e9, 1e-3))
SCENARIO = Scenario(SHAPES["chat"], Targets(3, 0.1))
PROMPT = 8000  # some 0.6 s of a worker
START = 10
MODEL = ("--model", "llama-3.1-70b", "--gpu", "h100", "--ttft", "3s", "--tpot", "100ms")


def phases(*rates_and_seconds, answer=8):
    requests, began = [], 0
    for rate, seconds in rates_and_seconds:
        requests += [Request(began + number / rate, PROMPT, answer) for number in range(round(rate * seconds))]
        began += seconds
    return requests


WAVE = phases((0.5, 100), (6, 150), (0.5, 400))


@pytest.mark.parametrize(
    "layout",
    [
        paced(Layout.colocated(1, KIND)),
        paced(Layout(1, 1, KIND, KIND)),
        Layout(1, 1, KIND, KIND),
        Layout(1, 1, KIND, replace(KIND, device="other")),
    ],
    ids=["colocated", "auto", "split", "pools that differ"],
)
def test_the_workers_follow_a_wave_up_and_down(layout):
    scaled, small = replay(SCENARIO, WAVE, layout, Bounds(1, 20, START)), replay(SCENARIO, WAVE, layout)
    workers = [each.workers for each, _ in scaled.spans]
    assert workers[0] == workers[-1] == layout.workers
    assert 4 <= max(workers) <= 9
    assert scaled.attainment > 0.7 > 0.3 > small.attainment
    asked_at = scaled.decisions[0][0]
    assert next(each.at for each in scaled.censuses if each.prefill + each.decode > layout.workers) == asked_at
    assert next(each.at for each in scaled.censuses if each.serving > layout.workers) == asked_at + START


def test_a_worker_that_goes_finishes_its_answers_and_is_paid_for_meanwhile():
    rules = ScalingRules(min_workers=1, max_workers=4, ttft=3, placement="colocated")
    run = simulate(Layout.colocated(4, KIND), phases((0.2, 200), answer=1500), Options(scaling=Scaling(rules, START)))
    assert all(not each.error and each.streaming for each in run.outcomes)
    draining = [each.at for each in run.censuses if each.decode > each.serving]
    assert (draining[0], run.censuses[-1].decode) == (run.decisions[0][0], 1)
    assert draining[-1] - draining[0] > 5


@pytest.mark.parametrize(("tiers", "restored"), [(Tiers(), False), (Tiers(store_bytes=10**12), True)])
def test_a_new_worker_has_nothing_cached_but_what_a_store_holds(tiers, restored):
    shared = [each._replace(blocks=(1, 2, 3, 4)) for each in phases((0.5, 20), (12, 60))]
    rules = ScalingRules(min_workers=1, max_workers=3, ttft=3, placement="colocated")
    layout, options = Layout.colocated(1, KIND).with_tiers(tiers), Options(1024, scaling=Scaling(rules, START))
    outcomes = [each for each in simulate(layout, shared, options).outcomes[1:] if not each.error]
    assert any(each.restored_tokens for each in outcomes) == restored
    assert sum(each.cached_tokens == 0 for each in outcomes) == (0 if restored else 2)


def test_hours_count_every_worker_and_whole_hosts():
    censuses = [Census(0, 1, 1, 2, 0), Census(1800, 2, 1, 2, 0), Census(5401, 9, 9, 18, 0)]
    priced = replace(KIND, device_price=2)
    found = Replay(Layout(1, 1, priced, priced), censuses, 5400, 1)
    assert (found.device_hours, found.host_hours, found.price) == (4 + 12, 0.5 + 2, 32)


@pytest.mark.parametrize("guess", [(1, 1), (2, 3), (12, 6)])
def test_the_fixed_cluster_is_the_smallest_at_its_best_ratio(guess):
    peak = phases((6, 40))
    layout, met = smallest_for(SCENARIO, peak, Layout(*guess, KIND, KIND))
    assert (layout.prefill, layout.decode, met) == (4, 1, replay(SCENARIO, peak, layout).attainment)
    assert replay(SCENARIO, peak, layout.resized(3, 1)).attainment < 0.9 <= met


def test_no_fixed_cluster_meets_a_target_that_an_idle_worker_misses():
    assert not smallest_for(replace(SCENARIO, targets=Targets(0.01, 1)), phases((1, 20)), Layout.colocated(2, KIND))


@pytest.fixture
def trace(tmp_path):
    rows = [f"{round(1000 * each.at)},{each.input_tokens},{each.output_tokens}\n" for each in WAVE]
    (path := tmp_path / "wave.csv").write_text("timestamp_ms,input_tokens,output_tokens\n" + "".join(rows))
    return path


def test_a_plan_reports_scaling_beside_a_fixed_cluster(plan, trace, tmp_path, monkeypatch):
    monkeypatch.setattr("kvbaton.planner.autoscaling._LEAST_PEAK_REQUESTS", 50)
    flags = "--layout", "1 colocated TP4", "--max-workers", 8, "--start-time", "10s", "--price", 2
    text = plan(*MODEL, "--trace", trace, *flags, "--out", tmp_path)
    found, page = json.loads((tmp_path / "plan.json").read_text())["scaling"], (tmp_path / "plan.html").read_text()
    scaled, fixed, hours = found["scaled"], found["fixed"], found["trace_seconds"] / 3600
    assert found["answer"] in text and found["answer"] in html.unescape(page)
    assert "device-hours  host-hours" in text and "Workers and demand" in page
    assert found["peak_rps"] == pytest.approx(6, rel=0.02)
    assert (fixed["workers"], fixed["device_hours"]) == ("4", pytest.approx(16 * hours))
    mean_workers = sum(each["workers"] for each in found["timeline"]) / len(found["timeline"])
    assert scaled["device_hours"] == pytest.approx(4 * mean_workers * hours, rel=1e-3)
    assert found["saving"] == pytest.approx(1 - scaled["price"] / fixed["price"])
    assert found["decisions"][0]["reason"].startswith("The traffic")
    assert load_settings(tmp_path / "settings.yaml").worker_bounds == (1, 8)


@pytest.mark.parametrize(
    ("layout", "flags", "bounds", "workers"),
    [
        ("1P + 1D TP4, auto", ("--max-workers", 3), (2, 3), 2),
        ("6P + 2D TP4", ("--max-workers", 3), (2, 3), 3),
        ("1P TP4 + 1D TP8", ("--min-workers", 4, "--max-workers", 9), (4, 9), 4),
    ],
)
def test_the_settings_start_within_their_bounds(plan_json, trace, tmp_path, layout, flags, bounds, workers):
    found = plan_json(*MODEL, "--trace", trace, "--layout", layout, *flags)["scaling"]
    settings = load_settings(tmp_path / "settings.yaml")
    assert (settings.worker_bounds, sum(settings.pools.values())) == (bounds, workers)
    assert all(bounds[0] <= each["serving"] <= bounds[1] for each in found["timeline"])
    assert found["answer"].endswith("raise --max-workers.") == (bounds[1] == 3)


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (("--min-workers", 2), "--min-workers is for scaling, so it needs --max-workers"),
        (("--start-time", "1min"), "--start-time is for scaling"),
        (("--max-workers", 0), "--max-workers should be from 1 to 4,096"),
        (("--max-workers", 2, "--min-workers", 3), r"--min-workers \(3\) is more than --max-workers \(2\)"),
        (("--max-workers", 2, "--start-time", "soon"), "--start-time should be a time"),
        (("--max-workers", 2, "--rate", 1e-4), r"up to 31 days \(it lasts 133\)"),
        (("--max-workers", 1, "--layout", "1P + 1D TP4"), "the best layout is split and needs 2"),
    ],
)
def test_bad_scaling_flags_are_refused(plan, trace, flags, error):
    with pytest.raises(SetupError, match=error):
        plan(*MODEL, "--trace", trace, *flags)


def test_scaling_needs_a_trace_with_times(plan, tmp_path):
    (tmp_path / "untimed.csv").write_text("input_tokens,output_tokens\n10,10\n20,20\n")
    for traffic, error in ((), "needs a --trace"), (("--trace", "untimed.csv"), "needs a trace with times"):
        with pytest.raises(SetupError, match=error):
            plan(*MODEL, *traffic, "--max-workers", 2)
