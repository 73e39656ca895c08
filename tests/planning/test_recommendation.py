"""Every settings file that a plan writes passes the checks of `kvbaton serve`, on the hosts that it was planned for."""

import json
from importlib.resources import files

import pytest
import yaml

from kvbaton.cluster.control.assignment import Host, assign_hosts
from kvbaton.cluster.credentials import Credentials
from kvbaton.cluster.hub import Description
from kvbaton.cluster.launch.preflight import prepare_release
from kvbaton.cluster.sizing.machine import Machine
from kvbaton.planner.hardware.catalog import find_model
from kvbaton.planner.hardware.devices import PRESETS
from kvbaton_core.settings_loader import load_settings

CONFIGS = yaml.safe_load(files("kvbaton.planner.hardware").joinpath("presets.yaml").read_text())
SHORT = ("--input", 2000, "--output", 4)


def host(number, device):
    gpus = (int(device.memory_gb * 1e9),) * device.per_host
    machine = Machine(64, 2 * 10**12, gpus, has_vllm=True, has_nixl=True, shared_memory=10**12)
    return Host(
        f"id{number}", f"10.0.0.{number}", "", machine, not number, {"ray.io/accelerator-type": device.ray_name}
    )


@pytest.fixture
def serve(plan_json, tmp_path, monkeypatch):
    """Plans, and takes the settings through `serve`'s checks. Returns them, with each pool's arguments for vLLM."""

    def run(model, *flags):
        found = plan_json("--model", model, *SHORT, *flags)
        best, config = found["best"], CONFIGS[model] | {"dtype": "bfloat16"}
        weights = round(find_model(model).weight_bytes)
        monkeypatch.setattr("kvbaton.cluster.hub.describe", lambda source, _: Description(source, config, weights, ""))
        devices = [best["prefill_gpu"] or best["decode_gpu"], *[best["decode_gpu"]] * (found["host_loss"]["hosts"] - 1)]
        hosts = [host(number, PRESETS[name]) for number, name in enumerate(devices)]
        settings, credentials = load_settings(tmp_path / "settings.yaml"), Credentials("secret", {}, None, None)
        release = prepare_release(settings, credentials, [each.machine for each in hosts], lambda _: None)
        placed = assign_hosts(release, hosts, [], [role for role, size in settings.pools.items() for _ in range(size)])
        assert sum(each.sizing.gpus_per_worker for each in placed) == best["gpus"]
        pools = {each.role: each.sizing.options.arguments for each in placed}
        for role, arguments in pools.items():
            planned = best[f"{role}_worker"]
            assert arguments["tensor_parallel_size"] == planned["gpus"]
            assert arguments.get("enable_expert_parallel", False) == (planned["expert_parallel"] > 1)
            assert arguments["max_num_seqs"] <= arguments["max_num_batched_tokens"] == planned["step_tokens"]
            assert "max_model_len" not in arguments
        assert release.settings.paced_growth == (best["decode_worker"]["gap_growth"] or 0)
        if best["link"]:
            assert (release.settings.transport == "nixl") == (best["link"]["path"] == "device_to_device")
        return release.settings, pools

    return run


@pytest.mark.parametrize(
    ("model", "layout", "flags"),
    [
        ("llama-3.1-8b", "2 colocated l4, paced, step 128", ()),
        ("llama-3.1-8b", "1P + 1D a100", ("--link", "1GB/s", "--kv-host-cache", "100GB", "--kv-store", "/mnt/kv")),
        ("llama-3.1-8b", "1P + 1D h100 TP2, auto", ("--link", "1GB/s")),
        ("llama-3.1-70b", "4P TP2 + 1D h200 TP8, step 8192", ()),  # spread first, the small ones would leave no host
        ("llama-3.1-70b", "1P h100 TP4 + 1D h200 TP2", ()),
        ("qwen3-235b-a22b", "1P TP4 + 1D h200 TP8 EP8", ()),
        ("deepseek-v3", "1P + 1D gb300 TP4 EP4", ()),
        ("gpt-oss-120b", "2P + 2D h200", ("--link", "1GB/s")),
        ("gemma-4-26b-a4b", "1P TP1 + 1D mi300x TP2, auto", ()),
    ],
)
def test_serve_accepts_the_settings_of_a_layout(serve, model, layout, flags):
    serve(model, "--layout", layout, *flags)


def test_serve_accepts_what_a_search_recommends_for_a_model_with_sliding_windows(serve):
    serve("gpt-oss-120b", "--gpu", "h200", "--gpus", 4, "--tensor-parallel", 2)


@pytest.mark.parametrize(("model", "quantization"), [("llama-3.1-70b", "fp8"), ("gpt-oss-120b", None)])
def test_only_weights_of_16_bits_are_quantized(serve, model, quantization):
    _, pools = serve(model, "--layout", "1P + 1D h200", "--fp8", "--kv-bits", 8)
    for arguments in pools.values():
        assert (arguments.get("quantization"), arguments["kv_cache_dtype"]) == (quantization, "fp8")


def test_a_model_with_states_gets_no_more_streams_than_fit_and_the_same_drafts_in_both_pools(serve):
    settings, pools = serve("qwen3.5-27b", "--layout", "1P + 1D h100", "--draft-tokens", 2, "--acceptance", 0.5)
    state_bytes = find_model("qwen3.5-27b").kv_bytes(0)
    assert 64 < pools["decode"]["max_num_seqs"] < (0.9 * 80e9 - find_model("qwen3.5-27b").weight_bytes) / state_bytes
    assert settings.speedups("prefill") == settings.speedups("decode")


def test_a_precision_that_the_config_leaves_out_is_planned_with_and_never_asked_of_vllm(plan_json, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["deepseek-v3"]))
    flags = ("--layout", "1 colocated b200 TP4", "--weights", "nvfp4", *SHORT)
    assert 380e9 < plan_json("--model", tmp_path, *flags)["model"]["weight_bytes"] < 420e9
    assert "quantization" not in load_settings(tmp_path / "settings.yaml").vllm_args

    found = plan_json("--model", "deepseek-v3", *flags)  # whose own weights would not fit
    assert "give --model a checkpoint in nvfp4" in found["warnings"][0]
    assert not (tmp_path / "settings.yaml").exists()


@pytest.mark.parametrize("flags", [("--tensor-parallel", 16), ("--tensor-parallel", 8, "--gpus-per-host", 4)])
def test_a_worker_that_is_larger_than_a_host_is_shown_and_never_written(plan_json, tmp_path, flags):
    found = plan_json("--model", "llama-3.1-70b", "--gpu", "h200", "--gpus", flags[1], *flags, *SHORT)
    assert found["best"] is None
    assert found["verdict"][0].startswith("Only layouts that kvbaton cannot serve yet")
    assert "a worker must fit on one host" in found["verdict"][1]
    assert {(each["standing"], each["goodput_rps"] > 0) for each in found["layouts"]} == {("cannot be served", True)}
    assert not (tmp_path / "settings.yaml").exists()
