"""What `serve` refuses of the KV tiers' settings, before it starts anything."""

import os
from dataclasses import replace

import pytest

from kvbaton.cluster.credentials import Credentials
from kvbaton.cluster.launch.check import check_settings
from kvbaton.cluster.launch.preflight import check_local_cluster, prepare_release
from kvbaton.cluster.sizing.builtin import size_builtin_workers
from kvbaton.cluster.sizing.machine import Machine
from kvbaton.cluster.sizing.tiers import describe_tiers
from kvbaton.cluster.sizing.vllm import size_vllm_pool
from kvbaton_core.errors import SetupError
from kvbaton_core.kv_config import token_kv_bytes, why_no_tiers
from kvbaton_core.settings import Settings
from kvbaton_core.settings_loader import load_settings
from tests.commands.test_sizing import GB, LLAMA_8B, RAW_LLAMA_8B

MACHINE = Machine(2, 16 * GB, has_vllm=True, shared_memory=64 * GB)


@pytest.fixture
def check(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def check(machine=MACHINE, **flags):
        settings = load_settings(model=str(tiny_model), grpc_port=0, http_port=0, **{"engine": "builtin"} | flags)
        return check_local_cluster(settings, machine, print)

    return check


@pytest.mark.parametrize("engine", ["builtin", "vllm"])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"kv_store_size": "1GB"}, "kv_store names no folder"),
        ({"kv_store": "file"}, "file is not a folder"),
        ({"kv_store": "file/kv"}, "file is not a folder"),
        ({"kv_store": "dangling"}, "dangling is not a folder"),
        ({"kv_store": "/proc/kv"}, "cannot write to /"),
        ({"kv_store": "x" * 300}, "name too long"),
        ({"kv_store": "~nobody-at-all/kv"}, "no such user"),
        ({"kv_store": "kv", "kv_store_size": "100"}, r"kv_store_size is 100 bytes, but one page takes \d+"),
        ({"kv_host_cache": "8"}, "kv_host_cache is 8 bytes"),
        ({"kv_host_cache": "65GB"}, "/dev/shm holds 64.0 GB.*--shm-size"),
        ({"kv_host_cache": "15GB"}, r"15.0 GB, and the workers leave 1[2-4]\.\d GB of the 16.0 GB"),
        ({"kv_host_cache": "1GB", "machine": replace(MACHINE, shared_memory=0)}, "needs /dev/shm"),
    ],
)
def test_refusals(check, tmp_path, engine, flags, message):
    (tmp_path / "file").touch()
    (tmp_path / "dangling").symlink_to("nowhere")
    with pytest.raises(SetupError, match=message):
        check(engine=engine, **flags)


def test_a_store_that_is_not_writable(check, tmp_path):
    (tmp_path / "locked").mkdir(0o500)
    locked = "/sys" if os.getuid() == 0 else tmp_path / "locked"  # permissions do not stop root
    with pytest.raises(SetupError, match=f"cannot write to {locked}"):
        check(kv_store=f"{locked}/kv")


def test_a_relative_store_is_resolved_here_and_refused_for_other_hosts(check, tiny_model, tmp_path):
    release = check(kv_store="a/kv", kv_host_cache="1GB")
    assert (release.settings.kv_store, list(tmp_path.iterdir())) == (str(tmp_path / "a/kv"), [])
    described = describe_tiers(release.settings)
    assert described.startswith(f"up to 1.0 GB of each host's memory, and up to 100.0 GB in {tmp_path}/a/kv (or ")
    with pytest.raises(SetupError, match="must start with /"):
        check_settings(Settings(model=str(tiny_model), ray_address="auto", kv_store="a/kv"), print)


def test_workers_on_gpus_leave_the_host_tier_the_rest_of_the_memory():
    machine = replace(MACHINE, gpu_memory=(80 * GB,) * 2)
    for fit in (
        lambda settings: size_builtin_workers(settings, LLAMA_8B, machine),
        lambda settings: size_vllm_pool(settings, "decode", 16 * GB, machine),
    ):
        fit(Settings(kv_host_cache="12GB"))
        with pytest.raises(SetupError, match="the workers leave"):
            fit(Settings(kv_host_cache="15GB"))


@pytest.mark.parametrize(
    ("config", "arguments", "reason"),
    [
        ({"mamba_d_state": 16}, {}, "state-space"),
        ({"sliding_window": 4096}, {}, "disable_sliding_window"),
        ({"text_config": {"layer_types": ["sliding_attention", "full_attention"]}}, {}, "disable_hybrid"),
        ({}, {"enable_prefix_caching": False}, "prefix cache is off"),
        ({}, {"scheduling_policy": "priority"}, "priority policy"),
        ({"sliding_window": 4096}, {"disable_sliding_window": True}, None),
        ({"sliding_window": 4096, "use_sliding_window": False}, {}, None),
    ],
)
def test_models_that_vllm_cannot_keep_in_a_tier(config, arguments, reason):
    found = why_no_tiers(Settings(engine="vllm", placement="colocated", vllm_args=arguments), RAW_LLAMA_8B | config)
    assert reason in found if reason else found is None


def test_either_pools_prefix_cache_is_needed(check):
    with pytest.raises(SetupError, match="cannot keep this model's KV: vLLM's prefix cache is off"):
        check(engine="vllm", kv_store="kv", prefill_vllm_args={"enable_prefix_caching": False})


def test_the_size_of_kv_by_the_config():
    assert token_kv_bytes(RAW_LLAMA_8B, "bfloat16") == 2 * LLAMA_8B.kv_values_per_token
    assert token_kv_bytes({"num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64}, "fp8") == 61 * 576
    assert token_kv_bytes({}, "float32") == 0


def test_workers_are_replaced_when_their_tiers_or_the_name_of_their_kv_change(tiny_model):
    def version(**settings):
        settings = Settings(model=str(tiny_model), engine="builtin", cluster="a", **settings)
        return prepare_release(settings, Credentials("secret", {}, None, None), [MACHINE], print).version("prefill")

    changes = [{}, {"kv_store_size": "1GB"}, {"kv_host_cache": "1GB"}, {"decode_weight_bits": 8}]
    assert len({version(), *(version(kv_store="/kv", **change) for change in changes)}) == 5
    assert version() == version(decode_weight_bits=8)
