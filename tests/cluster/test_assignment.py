"""Which host each worker goes to, what a change of settings replaces, and the shipped deployment files."""

import json
from collections import Counter
from dataclasses import replace

import pytest
import yaml

from kvbaton.cluster.control.assignment import Host, Occupant, assign_hosts
from kvbaton.cluster.credentials import Credentials
from kvbaton.cluster.hub import Description, ModelSource
from kvbaton.cluster.release import PACKAGES, Release
from kvbaton.cluster.sizing.machine import Machine
from kvbaton.cluster.sizing.vllm import check_vllm_settings
from kvbaton_core.errors import SetupError
from kvbaton_core.settings import Settings
from kvbaton_core.settings_loader import load_settings
from tests.support.checkout import ROOT

GB = 10**9


def release(settings=None, weights=16 * GB, **values):
    settings = settings or Settings(engine="vllm", cluster="same", **values)
    model = Description(ModelSource("model"), {"dtype": "bfloat16"}, weights, "edition")
    return Release(settings, Credentials("secret", settings.api_key, None, None), model, "code", on_gpus=True)


def host(number, gpus=2, gpu_memory=80 * GB, accelerator="H100", **labels):
    interfaces = (("eth0", f"10.0.0.{number}"), (f"ib{number}", f"10.1.0.{number}"))
    machine = Machine(64, 500 * GB, (gpu_memory,) * gpus, has_vllm=True, interfaces=interfaces)
    labels |= {"ray.io/accelerator-type": accelerator} if gpus else {}
    return Host(f"id{number}", f"10.0.0.{number}", f"host{number}", machine, number == 1, labels)


def layout(release, hosts):
    roles = [role for role, size in release.settings.pools.items() for _ in range(size)]
    return Counter((assignment.role, assignment.host.name) for assignment in assign_hosts(release, hosts, [], roles))


def test_workers_spread_out_and_spare_the_head_and_hosts_without_gpus():
    hosts = [host(1), host(2), host(3), host(4, gpus=0)]
    assert layout(release(), hosts) == {("prefill", "host2"): 1, ("decode", "host3"): 1}
    assert Counter(name for _, name in layout(release(prefill=3, decode=3), hosts).elements()) == {
        f"host{number}": 2 for number in (1, 2, 3)
    }


@pytest.mark.parametrize("selector", ["accelerator=l40s", "rack = a", "host2", "10.0.0.2"])
def test_a_pool_keeps_to_its_hosts_and_the_other_makes_way(selector):
    hosts = [host(1, gpus=0), host(2, accelerator="L40S", rack="a"), host(3, rack="b")]
    pools = release(prefill=2, decode=2, decode_hosts=["elsewhere", selector])
    assert layout(pools, hosts) == {("decode", "host2"): 2, ("prefill", "host3"): 2}


@pytest.mark.parametrize(
    ("pools", "message"),
    [
        (
            release(decode_hosts="accelerator=B200"),
            r"no host matches decode_hosts \(accelerator=B200\).*2 \(H100\)",
        ),
        (release(weights=141 * GB), "no host has room for a prefill worker; on 10.0.0.2: too little GPU memory"),
        (release(prefill=2, prefill_gpus=2, decode_gpus=2), "no host has room for a decode worker.* need 4 GPUs"),
        (release(kv_interface="ib7"), r"kv_interface is ib7, but the interfaces are eth0 \(10.0.0.2\), ib2"),
    ],
)
def test_what_is_missing_is_named(pools, message):
    with pytest.raises(SetupError, match=message):
        layout(pools, [host(1), host(2)])


def test_weights_are_sized_by_a_dtype_that_only_the_text_config_gives():
    plain = release(weights=141 * GB)
    nested = replace(plain, model=replace(plain.model, config={"text_config": plain.model.config}))
    with pytest.raises(SetupError, match=r"weights take 141\.0 GB"):
        layout(nested, [host(1)])


def test_a_replacement_cannot_have_the_gpus_of_a_worker_that_is_still_leaving():
    occupants = [Occupant("id1", "prefill", 1), Occupant("id1", "decode", 1, leaving=True)]
    with pytest.raises(SetupError, match="1 more GPUs are needed, and 0 of 2 are free"):
        assign_hosts(release(), [host(1)], occupants, ["decode"])
    assert assign_hosts(release(), [host(1)], occupants[:1], ["decode"])[0].sizing.gpus_per_worker == 1


@pytest.mark.parametrize("interface", ["ib2", "10.1.0.0/16", "10.1.0.7/24"])
def test_the_interface_for_kv_is_a_name_or_a_network(interface):
    assert host(2).machine.address_on(interface) == "10.1.0.2"


@pytest.mark.parametrize(
    ("change", "replaced"),
    [
        ({"prefill": 3, "routers": 2, "drain_seconds": 5}, set()),
        ({"api_key": "new", "http_port": 9000, "placement": "split"}, {"router"}),
        ({"served_model_name": "other"}, {"router"}),
        ({"cors_origins": "*", "stored_responses": "1MB", "stored_response_seconds": 60}, {"router"}),
        ({"decode_vllm_args": {"max_num_seqs": 8}}, {"decode", "router"}),
        ({"decode_draft_tokens": 4}, {"decode", "router"}),
        ({"decode_weight_bits": 8}, {"decode", "router"}),
        ({"weight_bits": 8}, {"prefill", "decode", "router"}),
        ({"dtype": "float16"}, {"prefill", "decode", "router"}),
    ],
)
def test_a_change_replaces_only_what_it_concerns(change, replaced):
    before, after = release(), release(**change)
    assert {kind for kind in ("prefill", "decode", "router") if before.version(kind) != after.version(kind)} == replaced
    assert replace(before, code_version="new").version("router") != before.version("router")


def test_workers_can_change_pool_only_if_the_pools_are_set_up_alike():
    alike, unlike = release(vllm_args={"max_num_seqs": 8}), release(decode_vllm_args={"max_num_seqs": 8})
    assert [pools.version("prefill") == pools.version("decode") for pools in (alike, unlike)] == [True, False]


def test_the_70b_example_fills_four_hosts_and_does_not_fit_on_three():
    example = release(load_settings(ROOT / "deploy" / "llama-70b.yaml"), weights=141 * GB)
    hosts = [host(number, gpus=8) for number in (1, 2, 3, 4)]
    check_vllm_settings(example.settings)
    assert Counter(name for _, name in layout(example, hosts).elements()) == {each.name: 2 for each in hosts}
    assert example.version("prefill") == example.version("decode")
    with pytest.raises(SetupError, match="no host has room"):
        layout(example, hosts[:3])


@pytest.mark.parametrize("name", ["cluster.yaml", "aws.yaml"])
def test_ray_accepts_the_cluster_file_and_it_ships_every_package(name):
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load((ROOT / "deploy" / name).read_text()))
    validate_config(config)
    shipped = {ROOT / path for path in config["file_mounts"].values()}
    assert [path for path in shipped if not path.exists()] == []
    assert {package.name for package in PACKAGES} <= {path.name for path in shipped}


def test_the_aws_example_puts_each_pool_on_its_own_node_type():
    kinds = yaml.safe_load((ROOT / "deploy" / "aws.yaml").read_text())["available_node_types"]
    hosts = [
        host(1, gpus=0),
        host(2, 4, 48 * GB, "L40S", **kinds["prefill"]["labels"]),
        host(3, 8, 40 * GB, "A100", **kinds["decode"]["labels"]),
    ]
    example = release(load_settings(ROOT / "deploy" / "aws-settings.yaml"))
    assert layout(example, hosts) == {("prefill", "host2"): 4, ("decode", "host3"): 8}
    assert all(
        getattr(example.settings, f"{pool}_hosts")[0] in kinds[pool]["resources"] for pool in ("prefill", "decode")
    )


def test_aws_hosts_offer_no_cpus_and_the_pools_share_a_placement_group(monkeypatch):
    from ray._private.resource_and_label_spec import ResourceAndLabelSpec

    text = (ROOT / "deploy" / "aws.yaml").read_text()
    kinds = yaml.safe_load(text)["available_node_types"]
    for kind in kinds.values():
        # The AWS provider fills in what the file leaves out, and hands the result to `ray start` in this variable.
        monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", json.dumps({"CPU": 48, "GPU": 4} | kind["resources"]))
        node = ResourceAndLabelSpec(num_cpus=0)  # as in deploy/host.sh
        node._resolve_resources(is_head=False, node_ip_address="127.0.0.1")
        assert (node.num_cpus, node.num_gpus) == (0, 4)
    (group,) = {kinds[pool]["node_config"]["Placement"]["GroupName"] for pool in ("prefill", "decode")}
    assert f"--group-name {group} --strategy cluster" in text
