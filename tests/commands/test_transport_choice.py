from dataclasses import replace

import pytest

from kvbaton.cluster.sizing.defaults import check_transport, choose_transport
from kvbaton.cluster.sizing.machine import Machine
from kvbaton_core.errors import SetupError
from kvbaton_core.settings import Settings

PLAIN = Machine(cores=1, free_memory=0)
NIXL = replace(PLAIN, has_nixl=True)
RDMA = replace(NIXL, has_rdma=True)
HOSTS = {"ray_address": "auto"}
SLIDING = {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"]}


@pytest.mark.parametrize(
    ("settings", "machines", "expected"),
    [
        ({}, [NIXL], "nixl"),
        ({}, [PLAIN], "ray"),
        ({"kv_interface": "lo"}, [NIXL], "grpc"),
        (HOSTS, [RDMA, RDMA], "nixl"),
        (HOSTS, [RDMA, NIXL], "grpc"),
        (HOSTS, [RDMA, replace(RDMA, has_nixl=False)], "grpc"),
        (HOSTS | {"transport": "nixl"}, [NIXL, NIXL], "nixl"),
        ({"transport": "grpc"}, [RDMA], "grpc"),
    ],
)
def test_auto_is_the_best_transport_that_every_host_has(settings, machines, expected):
    assert choose_transport(Settings(**settings), machines, SLIDING, pytest.fail) == expected


def test_auto_opens_no_port_without_a_token_on_one_hosts_network():
    said = []
    assert choose_transport(Settings(engine="vllm", kv_interface="eth0"), [NIXL], SLIDING, said.append) == "grpc"
    assert "set --transport nixl" in said[0]


def test_asking_for_nixl_without_it_says_how_to_get_it():
    with pytest.raises(SetupError, match=r"NIXL is not installed on 1 of the 2 hosts; .*pip install '\.\[nixl\]'"):
        check_transport(Settings(transport="nixl"), [NIXL, PLAIN])


@pytest.mark.parametrize(
    ("settings", "config", "machines", "expected"),
    [
        ({}, {}, [NIXL], "ray"),
        (HOSTS, {}, [RDMA, RDMA], "grpc"),
        ({"prefill_gpus": 2, "decode_gpus": 2}, {"kv_lora_rank": 512}, [RDMA], "grpc"),
        ({"decode_gpus": 2}, {}, [NIXL], "nixl"),
        (HOSTS | {"prefill_gpus": 4, "kv_interface": "ib0"}, {}, [RDMA, RDMA], "nixl"),
        ({"decode_gpus": 2, "placement": "colocated"}, SLIDING, [NIXL], "grpc"),
        ({}, SLIDING, [NIXL], "nixl"),
        ({}, {"text_config": {"sliding_window": 1024}}, [NIXL], "nixl"),
        ({}, {"attention_chunk_size": 8192}, [NIXL], "nixl"),
        ({}, {"sliding_window": 4096, "use_sliding_window": False}, [NIXL], "ray"),
        ({}, {"sliding_window": 4096, "layer_types": ["full_attention"]}, [NIXL], "ray"),
        ({"vllm_args": {"disable_hybrid_kv_cache_manager": True}}, SLIDING, [NIXL], "ray"),
        ({}, {"text_config": {"linear_conv_kernel_dim": 4}}, [NIXL], "nixl"),
        ({}, {"mamba_num_heads": 128}, [NIXL], "nixl"),
    ],
)
def test_under_vllm_auto_is_nixl_only_where_nothing_else_moves_the_kv(settings, config, machines, expected):
    assert choose_transport(Settings(engine="vllm", **settings), machines, config, pytest.fail) == expected


@pytest.mark.parametrize(
    ("machines", "remedy"), [([RDMA, NIXL], "set --transport nixl"), ([RDMA, PLAIN], "pip install '.[nixl]'")]
)
def test_where_nixl_is_needed_and_not_safe_start_up_says_what_to_change(machines, remedy):
    said = []
    assert choose_transport(Settings(engine="vllm", **HOSTS), machines, SLIDING, said.append) == "grpc"
    assert ["sliding-window layers" in line and remedy in line for line in said] == [True]
