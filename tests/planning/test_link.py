"""The hand-off that a plan simulates and recommends, and whether its speed counts as measured."""

import json
from dataclasses import asdict, replace

import pytest
import yaml

from kvbaton.planner.cost import LinkCost
from kvbaton.planner.goodput import Scenario, measure
from kvbaton.planner.layout import Layout
from kvbaton.planner.link import link_assumption, link_json, link_note
from kvbaton.planner.profile import Profile
from kvbaton.planner.recommendation import settings_text
from kvbaton.workloads.shapes import Lengths, Synthetic
from kvbaton.workloads.workload import Targets
from tests.planning.hardware import FORMAT
from tests.planning.test_speedups import profile_json


def profile(**kv_format):
    return Profile.model_validate(json.loads(profile_json(1, 10)) | {"kv_format": asdict(replace(FORMAT, **kv_format))})


@pytest.mark.parametrize(("direct", "path"), [(False, "host_memory"), (True, "device_to_device")])
def test_a_profiled_link_keeps_its_path_and_is_no_assumption(direct, path):
    kind = profile(engine="vllm", ranks=2, direct=direct).worker_kind()
    assert link_json(kind) == {"gb_per_second": pytest.approx(0.128), "measured": True, "path": path}
    assert link_assumption(kind) is None
    assert "two cores" not in link_note(kind)


@pytest.mark.parametrize(("engine", "path"), [("builtin", "host_memory"), ("vllm", "device_to_device")])
def test_a_speed_in_place_of_the_profiled_one_is_assumed_and_only_vllm_has_a_direct_path(engine, path):
    kind = profile(engine=engine, ranks=2).worker_kind(LinkCost(50e9))
    assert link_json(kind) == {"gb_per_second": 50, "measured": False, "path": path}
    assert "50 GB/s for each device, is an assumption" in link_assumption(kind)


@pytest.mark.parametrize(
    ("bytes_per_second", "placement", "transport"),
    [(2e9, "split", "nixl"), (2e9, "auto", "nixl"), (1e9, "split", None), (2e9, "colocated", None)],
)
def test_the_settings_name_nixl_only_where_the_link_needs_it(monkeypatch, bytes_per_second, placement, transport):
    monkeypatch.setattr("kvbaton.planner.goodput._SHORT_RUN", (60, 60))
    kind = profile(engine="vllm", ranks=2).worker_kind(LinkCost(bytes_per_second))
    scenario = Scenario(Synthetic("short", Lengths(100), Lengths(4)), Targets(1, 1))
    layout = Layout.colocated(2, kind) if placement == "colocated" else Layout(1, 1, kind, kind, placement)
    text = settings_text(measure(scenario, layout, 0, long_run=False), scenario, "toy", None, rate=1)
    assert yaml.safe_load(text).get("transport") == transport
