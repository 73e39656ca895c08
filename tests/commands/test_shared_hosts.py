"""How several models divide a host's cores, memory and GPUs."""

from dataclasses import replace

import pytest
import yaml

from kvbaton.cluster.control.assignment import Host, Occupant, assign_hosts
from kvbaton.cluster.launch.check import check_settings
from kvbaton.cluster.launch.preflight import check_local_cluster
from kvbaton.cluster.sizing.machine import Machine
from kvbaton_core.errors import SetupError
from kvbaton_core.settings_loader import load_settings

GB = 10**9


@pytest.fixture
def listing(tiny_model, tmp_path):
    def listing(*entries):
        models = [{"model": str(tiny_model), "served_model_name": f"m{at}"} | each for at, each in enumerate(entries)]
        (tmp_path / "settings.yaml").write_text(yaml.safe_dump({"models": models}))
        return load_settings(tmp_path / "settings.yaml", grpc_port=0, http_port=0)

    return listing


def sizing(model, machine, *occupants):
    return assign_hosts(model, [Host("id", "", "", machine)], occupants, ["decode"])[0].sizing


def test_models_that_each_fit_in_memory_are_refused_if_they_do_not_fit_together(listing):
    machine, entry = Machine(cores=8, free_memory=8 * GB), {"kv_cache": "2GB"}
    check_local_cluster(listing(entry), machine, print)
    with pytest.raises(SetupError, match=r"^m1: too little memory: .* \(other models' workers take 5.0 GB\)"):
        check_local_cluster(listing(entry, entry), machine, print)


def test_a_worker_leaves_other_models_their_cores(listing):
    machine = Machine(cores=8, free_memory=8 * GB)
    release = check_local_cluster(listing({}, {}), machine, print)
    others = [Occupant("id", "decode", 0, model_id="m1", memory=GB)] * 3
    assert (sizing(release, machine).options.threads, sizing(release, machine, *others).options.threads) == (8, 2)


def test_a_model_that_is_added_does_not_count_on_the_kv_cache_that_a_running_one_has_taken(listing):
    machine = Machine(cores=8, free_memory=8 * GB)
    first, second = check_local_cluster(listing({}, {"kv_cache": "2GB"}), machine, print).models.values()
    alone = sizing(first, machine)
    assert 0 < alone.extra_kv < sizing(second, machine).memory
    running = Occupant("id", "decode", 0, memory=alone.memory)
    sizing(second, machine, running)
    with pytest.raises(SetupError, match=r"^too little memory: .* \(other models' workers take 5.5 GB\)"):
        sizing(second, machine, replace(running, extra_kv=5 * GB))


def test_workers_that_ask_for_gpus_get_them_whole_and_the_others_share_the_rest(listing):
    machine, large = Machine(64, 500 * GB, (80 * GB,) * 10, has_vllm=True), {"prefill_gpus": 4, "decode_gpus": 4}
    release = check_local_cluster(listing({}, large, {}), machine, print)
    assert [sizing(model, machine).gpus_per_worker for model in release.models.values()] == [0.5, 4, 0.5]
    with pytest.raises(SetupError, match=r"^m2: 1 more GPUs are needed, and 0 of 10 are free"):
        check_local_cluster(listing({}, large, {"prefill_gpus": 1}), machine, print)


def test_check_names_the_model_that_is_at_fault(listing):
    with pytest.raises(SetupError, match=r"^m1: there is no model folder at /absent"):
        check_settings(listing({}, {"model": "/absent"}), print)
