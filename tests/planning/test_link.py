"""The hand-off that a plan simulates and recommends, and whether its speed counts as measured."""

import json
from dataclasses import asdict, replace

import pytest

from kvbaton.planner.cost import LinkCost
from kvbaton.planner.link import link_assumption, link_json, link_note
from kvbaton.planner.profile import Profile
from kvbaton_core.settings_loader import load_settings
from tests.planning.hardware import FORMAT
from tests.planning.test_speedups import profile_json


def profile(**kv_format):
    return Profile.model_validate(json.loads(profile_json(1, 10)) | {"kv_format": asdict(replace(FORMAT, **kv_format))})


@pytest.mark.parametrize(("direct", "path"), [(False, "host_memory"), (True, "device_to_device")])
def test_a_profiled_link_keeps_its_path_and_is_no_assumption(direct, path):
    kind = profile(engine="vllm 0.32.0", ranks=2, direct=direct).worker_kind()
    assert link_json(kind) == {"gb_per_second": pytest.approx(0.128), "measured": True, "path": path}
    assert link_assumption(kind) is None
    assert "two cores" not in link_note(kind)


@pytest.mark.parametrize(("engine", "path"), [("builtin", "host_memory"), ("vllm 0.32.0", "device_to_device")])
def test_a_speed_in_place_of_the_profiled_one_is_assumed_and_only_vllm_has_a_direct_path(engine, path):
    kind = profile(engine=engine, ranks=2).worker_kind(LinkCost(50e9))
    assert link_json(kind) == {"gb_per_second": 50, "measured": False, "path": path}
    assert "50 GB/s for each device, is an assumption" in link_assumption(kind)


@pytest.mark.parametrize(
    ("link", "layout", "transport"),
    [
        ("2GB/s", "1P + 1D TP2", "nixl"),
        ("2GB/s", "1P + 1D TP2, auto", "nixl"),
        ("1GB/s", "1P + 1D TP2", "auto"),
        ("2GB/s", "2 colocated TP2", "auto"),
    ],
)
def test_the_settings_name_nixl_only_where_the_link_needs_it(plan_json, tmp_path, link, layout, transport):
    (tmp_path / "profile.json").write_text(profile(engine="vllm 0.32.0", ranks=2).model_dump_json())
    plan_json("--profile", tmp_path, "--link", link, "--layout", layout, "--input", 100, "--output", 4)
    settings = load_settings(tmp_path / "settings.yaml")
    assert (settings.engine, settings.transport) == ("vllm", transport)
    assert (settings.decode_gpus, settings.vllm_args["tensor_parallel_size"]) == (None, 2)  # the ranks may be CPUs
