from dataclasses import replace

import pytest

from kvbaton.cluster.blueprint import choose_transport
from kvbaton.cluster.machine import Machine
from kvbaton_core.errors import SetupError
from kvbaton_core.settings import Settings

PLAIN = Machine(cores=1, free_memory=0)
NIXL = replace(PLAIN, has_nixl=True)
RDMA = replace(NIXL, has_rdma=True)
HOSTS = {"ray_address": "auto"}


@pytest.mark.parametrize(
    ("settings", "machines", "expected"),
    [
        ({}, [NIXL], "nixl"),
        ({}, [PLAIN], "ray"),
        ({"kv_interface": "lo"}, [NIXL], "grpc"),
        (HOSTS, [RDMA, RDMA], "nixl"),
        (HOSTS, [RDMA, NIXL], "grpc"),
        (HOSTS, [RDMA, replace(RDMA, has_nixl=False)], "grpc"),
        (HOSTS | {"prefill_gpus": 2, "decode_gpus": 2}, [RDMA, RDMA], "grpc"),
        (HOSTS | {"transport": "nixl"}, [NIXL, NIXL], "nixl"),
        ({"transport": "grpc"}, [RDMA], "grpc"),
    ],
)
def test_auto_is_the_best_transport_that_every_host_has(settings, machines, expected):
    assert choose_transport(Settings(**settings), machines) == expected


def test_asking_for_nixl_without_it_says_how_to_get_it():
    with pytest.raises(SetupError, match=r"NIXL is not installed on 1 of the 2 hosts; .*pip install '\.\[nixl\]'"):
        choose_transport(Settings(transport="nixl"), [NIXL, PLAIN])
