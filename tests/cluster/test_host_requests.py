"""What each version of Ray's autoscaler launches for the supervisor's requests. Both schedulers are Ray's own."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
from ray.autoscaler._private.resource_demand_scheduler import ResourceDemandScheduler as SchedulerV1
from ray.autoscaler.tags import TAG_RAY_NODE_KIND, TAG_RAY_USER_NODE_TYPE
from ray.autoscaler.v2.instance_manager.config import NodeTypeConfig
from ray.autoscaler.v2.scheduler import ResourceDemandScheduler as SchedulerV2
from ray.autoscaler.v2.scheduler import SchedulingRequest
from ray.autoscaler.v2.schema import AutoscalerInstance
from ray.core.generated import autoscaler_pb2, common_pb2, gcs_pb2, instance_manager_pb2

from kvbaton.cluster.control.assignment import Occupant, assign_hosts
from kvbaton.cluster.control.host_requests import requests_for
from kvbaton_core.errors import SetupError
from tests.cluster.test_assignment import GB, host, release

MEMORY = {"memory": 100 * GB}
MOST_OF_A_TYPE = 4


def launched_by_v1(types, running, requests):
    """`running` has each node's type and free resources, the head's first."""
    kinds = {id_: "worker" if number else "head" for number, id_ in enumerate(running)}
    provider = SimpleNamespace(
        internal_ip=lambda id_: id_,
        node_tags=lambda id_: {TAG_RAY_USER_NODE_TYPE: running[id_][0], TAG_RAY_NODE_KIND: kinds[id_]},
    )
    configs = {name: {"resources": it, "max_workers": MOST_OF_A_TYPE * (name != "head")} for name, it in types.items()}
    groups = [
        gcs_pb2.PlacementGroupTableData(
            strategy=request.strategy, bundles=[common_pb2.Bundle(unit_resources=each) for each in request.bundles]
        )
        for request in requests
    ]
    free, total = {id_: it for id_, (_, it) in running.items()}, {id_: types[it] for id_, (it, _) in running.items()}
    scheduler = SchedulerV1(provider, configs, 100, "head", upscaling_speed=1)
    return scheduler.get_nodes_to_launch(list(running), {}, [], free, groups, total, [], None)[0]


def launched_by_v2(types, running, requests):
    def gang(number, request):
        apart = {"anti_affinity": {"label_name": f"_PG_{number}", "label_value": ""}}
        bundles = []
        for bundle, selector in zip(request.bundles, request.bundle_label_selector, strict=True):
            constraints = [
                {"label_key": key, "operator": "LABEL_OPERATOR_NOT_IN", "label_values": value[4:-1].split(",")}
                for key, value in selector.items()
            ]
            selectors = [{"label_constraints": constraints}]
            bundles.append({"resources_bundle": bundle, "placement_constraints": [apart], "label_selectors": selectors})
        return autoscaler_pb2.GangResourceRequest(requests=bundles)

    def instance(id_, name, free):
        resources = {"total_resources": types[name], "available_resources": free, "labels": {"ray.io/node-id": id_}}
        node = autoscaler_pb2.NodeState(node_id=id_.encode(), ray_node_type_name=name, status="RUNNING", **resources)
        record = instance_manager_pb2.Instance(instance_id=id_, instance_type=name, status="RAY_RUNNING", node_id=id_)
        return AutoscalerInstance(cloud_instance_id=id_, ray_node=node, im_instance=record)

    configs = {name: NodeTypeConfig(name, 0, 1 if name == "head" else MOST_OF_A_TYPE) for name in types}
    request = SchedulingRequest(
        disable_launch_config_check=True,
        node_type_configs={name: replace(config, resources=types[name]) for name, config in configs.items()},
        gang_resource_requests=[gang(*each) for each in enumerate(requests)],
        current_instances=[instance(id_, *node) for id_, node in running.items()],
    )
    launched = Counter()
    for launch in SchedulerV2().schedule(request).to_launch:
        launched[launch.instance_type] += launch.count
    return launched


@pytest.fixture(params=[launched_by_v1, launched_by_v2])
def launched(request):
    def launched(release, roles, types, *running):
        """The hosts are a head and `running`, whose GPUs are all taken."""
        types = {name: MEMORY | resources for name, resources in ({"head": {}} | types).items()}
        hosts = {host(number, gpus=0).id: name for number, name in enumerate(("head", *running), 1)}
        known = [host(number, gpus=0) for number in range(1, len(hosts) + 1)]
        nodes = [{"NodeID": it.id, "NodeManagerAddress": it.address, "Resources": types[hosts[it.id]]} for it in known]
        free = {id_: (name, types[name] | {"GPU": 0}) for id_, name in hosts.items()}
        return request.param(types, free, requests_for(release, roles, known, nodes))

    return launched


@pytest.mark.parametrize(("workers", "hosts"), [(1, 1), (2, 1), (3, 2), (20, MOST_OF_A_TYPE - 1)])
def test_gpu_workers_get_as_many_hosts_as_hold_them_or_as_ray_may_launch(launched, workers, hosts):
    types = {"small": {"GPU": 1}, "large": {"GPU": 8}}
    assert launched(release(decode_gpus=4), ["decode"] * workers, types, "large") == {"large": hosts}


def test_a_resource_named_like_a_selector_picks_the_node_type(launched):
    types = {role: {"GPU": 4, f"pool={role}": 1} for role in ("prefill", "decode")}
    wanted = release(prefill_gpus=4, decode_gpus=4, prefill_hosts="pool=prefill", decode_hosts="pool=decode")
    roles = ["prefill", "decode", "decode"]
    assert launched(wanted, roles, types, "prefill", "decode") == {"prefill": 1, "decode": 2}


@pytest.mark.parametrize(("threads", "workers", "hosts"), [(None, 1, 1), (None, 2, 2), (32, 3, 2), (None, 9, 3)])
def test_cpu_workers_get_new_hosts_though_they_reserve_nothing(launched, threads, workers, hosts):
    on_cpus = replace(release(threads=threads), on_gpus=False)
    assert launched(on_cpus, ["prefill", *["decode"] * (workers - 1)], {"cpu": {}}, "cpu") == {"cpu": hosts}


def test_scaling_adds_a_cpu_worker_only_where_it_has_cores_of_its_own():
    def place(count, **settings):
        on_cpus = replace(release(min_workers=2, max_workers=9, **settings), on_gpus=False)
        hosts, present = [host(1, gpus=0), host(2, gpus=0)], [Occupant("id2", "decode", 0)]
        return Counter(each.host.name for each in assign_hosts(on_cpus, hosts, present, ["decode"] * count, True))

    assert place(1) == {"host1": 1}
    assert place(3, threads=16) == {"host1": 3}
    with pytest.raises(SetupError, match=r"its 64 cores are taken by other workers \(threads\)"):
        place(2)
