from dataclasses import replace

import pytest

from kvbaton.cluster.control.link_check import check_pairing
from kvbaton.cluster.sizing.builtin import choose_dtype, size_builtin_workers
from kvbaton.cluster.sizing.defaults import choose_engine
from kvbaton.cluster.sizing.machine import Machine
from kvbaton.cluster.sizing.vllm import check_vllm_settings, size_vllm_pool
from kvbaton_core.engine.builtin.config import parse_config
from kvbaton_core.engine.builtin.cuda.memory import working_bytes
from kvbaton_core.errors import SetupError
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.settings import Settings

GB = 10**9
RAW_LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "torch_dtype": "bfloat16",
}
LLAMA_8B = parse_config(RAW_LLAMA_8B)
ZEN_3, ZEN_4 = Machine(16, 200 * GB), Machine(16, 200 * GB, has_bfloat16=True)


def test_cpu_workers_share_the_cores_and_the_spare_memory():
    options = size_builtin_workers(
        Settings(prefill=1, decode=2), LLAMA_8B, Machine(cores=16, free_memory=60 * GB)
    ).options
    assert (options.device, options.dtype, options.kernels, options.threads) == ("cpu", "float32", True, 5)
    assert 1 * GB < options.page_count * 16 * LLAMA_8B.kv_values_per_token * 4 < 2 * GB


def test_without_the_kernels_float32_weights_take_twice_the_memory():
    with pytest.raises(SetupError, match=r"too little memory: .* \(2 x 32.1 GB of weights.* 60.0 GB is available"):
        size_builtin_workers(Settings(kernels=False), LLAMA_8B, Machine(16, 60 * GB))


def test_pytorch_takes_over_where_the_kernels_cannot_run(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "riscv64")
    sizing = size_builtin_workers(Settings(), LLAMA_8B, Machine(16, 200 * GB))
    assert (sizing.options.kernels, "riscv64" in sizing.summary) == (False, True)


@pytest.mark.parametrize(("gpus", "share"), [(1, 0.3333), (2, 0.5), (4, 1)])
def test_workers_share_gpus_only_when_there_are_too_few(gpus, share):
    sizing = size_builtin_workers(Settings(prefill=1, decode=2), LLAMA_8B, Machine(16, 60 * GB, (80 * GB,) * gpus))
    assert (sizing.options.device, sizing.options.dtype, sizing.gpus_per_worker) == ("cuda", "bfloat16", share)


def test_a_gpu_gets_the_kernels_unless_they_are_turned_off_or_triton_cannot_work():
    machine = Machine(16, 60 * GB, (80 * GB,) * 2)
    assert size_builtin_workers(Settings(), LLAMA_8B, machine).summary.startswith("GPU kernels, bfloat16")
    assert not size_builtin_workers(Settings(kernels=False), LLAMA_8B, machine).options.kernels
    lacking = size_builtin_workers(Settings(), LLAMA_8B, replace(machine, triton_problem="vLLM needs a C compiler"))
    assert not lacking.options.kernels and "no kernels: the engine needs a C compiler" in lacking.summary


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_workers_that_share_a_gpu_each_keep_room_for_graphs_and_sampling(dtype):
    small, size = replace(LLAMA_8B, layers=2), 4 if dtype == "float32" else 2
    options = size_builtin_workers(Settings(dtype=dtype), small, Machine(16, 60 * GB, (20 * GB,))).options
    held = size * (small.parameter_count + options.page_count * options.block_size * small.kv_values_per_token)
    assert 2 * (held + working_bytes(small, size, options.step_tokens)) == pytest.approx(20 * GB, abs=GB / 1000)


def test_a_kv_cache_with_no_unit_is_caught():
    with pytest.raises(SetupError, match="kv_cache is 2 bytes, but one page takes"):
        size_builtin_workers(Settings(kv_cache=2), LLAMA_8B, Machine(16, 60 * GB))


def gpus(count, has_vllm=True):
    return Machine(64, 500 * GB, (80 * GB,) * count, has_vllm)


@pytest.mark.parametrize(
    ("gpu_count", "installed", "engine", "hint"),
    [(1, True, "vllm", False), (1, False, "builtin", True), (0, True, "builtin", False), (0, False, "builtin", False)],
)
def test_auto_picks_vllm_for_a_gpu_or_says_how_to_get_it(gpu_count, installed, engine, hint):
    said = []
    assert choose_engine("auto", gpus(gpu_count, installed), said.append) == engine
    assert ["pip install '.[vllm]'" in line for line in said] == [True] * hint


def test_each_pool_gets_its_own_vllm_arguments_and_gpus():
    settings = Settings(
        prefill_gpus=2,
        step_tokens=512,
        vllm_args="{kv-cache-dtype: fp8, max_num_seqs: 8}",
        prefill_vllm_args={"max_num_batched_tokens": 8192},
        decode_vllm_args='{"tensor_parallel_size": 2, "max_num_seqs": 256, "quantization": "fp8"}',
    )
    check_vllm_settings(settings)
    prefill, decode = (size_vllm_pool(settings, role, 16 * GB, gpus(4)) for role in ("prefill", "decode"))
    shared = {"kv_cache_dtype": "fp8", "tensor_parallel_size": 2}
    assert prefill.options.arguments == shared | {"max_num_seqs": 8, "max_num_batched_tokens": 8192}
    assert decode.options.arguments == shared | {
        "max_num_seqs": 256,
        "max_num_batched_tokens": 512,
        "quantization": "fp8",
    }
    assert (prefill.gpus_per_worker, decode.gpus_per_worker) == (2, 2)


def test_over_nixl_the_pools_may_have_different_numbers_of_gpus():
    check_vllm_settings(settings := Settings(prefill_gpus=1, decode_gpus=4, transport="nixl"))
    pools = [size_vllm_pool(settings, role, 16 * GB, gpus(8)).options for role in settings.pools]
    assert [(options.ranks, options.direct) for options in pools] == [(1, True), (4, True)]


def test_on_a_gpu_vllm_drafts_on_the_device_and_picks_its_own_threads():
    def choices(machine, **settings):
        options = size_vllm_pool(Settings(draft_tokens=3, **settings), "decode", GB, machine).options
        return options.arguments["speculative_config"]["method"], options.threads, options.on_gpu

    assert choices(gpus(2)) == ("ngram_gpu", None, True)
    assert choices(gpus(2), threads=3) == ("ngram_gpu", 3, True)
    assert choices(gpus(0)) == ("ngram", 32, False)


def test_vllm_workers_that_share_a_gpu_share_its_memory():
    sizing = size_vllm_pool(Settings(), "decode", 16 * GB, gpus(1))
    assert (sizing.gpus_per_worker, sizing.options.arguments["gpu_memory_utilization"]) == (0.5, 0.425)


@pytest.mark.parametrize(
    ("settings", "gpu_count", "message"),
    [
        ({"prefill_gpus": 2, "decode_gpus": 2}, 0, "finds no GPU"),
        ({"prefill_gpus": 2, "decode_gpus": 2}, 3, "need 4 GPUs, and the machine has 3"),
        ({"prefill_gpus": 2, "transport": "grpc"}, 8, r"over grpc: ranks differs \(2 and 1\); use --transport nixl"),
        ({"prefill_gpus": 2, "decode_gpus": 3, "transport": "nixl"}, 8, "make one a multiple of the other"),
        ({"prefill_gpus": 2, "decode_gpus": 2, "transport": "ray"}, 8, "one rank only"),
        ({"decode_gpus": 2, "vllm_args": {"tensor_parallel_size": 4}}, 8, "set only one"),
        ({"vllm_args": {"pipeline_parallel_size": 2}}, 8, "pipeline_parallel_size cannot be set"),
        ({"decode_vllm_args": {"kv_transfer_config": {}}}, 8, "kv_transfer_config cannot be set"),
    ],
)
def test_vllm_settings_that_cannot_work_are_refused_before_anything_loads(settings, gpu_count, message):
    with pytest.raises(SetupError, match=message):
        check_vllm_settings(Settings(**settings))
        size_vllm_pool(Settings(**settings), "prefill", 16 * GB, gpus(gpu_count))


def test_vllm_arguments_are_not_dropped_in_silence_by_the_builtin_engine():
    with pytest.raises(SetupError, match="vllm_args is set, but the engine is builtin"):
        size_builtin_workers(Settings(vllm_args={"quantization": "fp8"}), LLAMA_8B, gpus(1))


def test_kv_that_cannot_be_moved_stops_a_split_cluster_from_starting_but_not_a_colocated_one():
    stuck = KvFormat("weights", "tokenizer", "vllm", "float32", 16, 0, "", immovable="its cache is odd")
    formats, said = {"prefill": stuck, "decode": stuck}, []
    with pytest.raises(SetupError, match="cannot be moved: its cache is odd; --placement colocated"):
        check_pairing(formats, "split", said.append)
    check_pairing(formats, "colocated", said.append)
    assert said == []


def test_the_decode_pool_alone_can_speculate_and_round_its_weights():
    settings = Settings(decode_draft_tokens=6, decode_weight_bits="8", kv_bits="16")
    prefill, decode = (size_builtin_workers(settings, LLAMA_8B, Machine(16, 200 * GB), role) for role in settings.pools)
    assert prefill.summary == "CPU kernels, float32, float16 KV for 32,768 tokens"
    assert "8-bit weights, drafts of up to 6 tokens, float16 KV" in decode.summary
    assert settings.pool_difference() == "draft_tokens and decode_draft_tokens differ"
    assert Settings(weight_bits=8, decode_weight_bits=8, draft_tokens=2).pool_difference() is None

    prefill, decode = (size_vllm_pool(settings, role, 16 * GB, gpus(2)).options.arguments for role in settings.pools)
    assert prefill == {"tensor_parallel_size": 1}
    assert (decode["quantization"], decode["speculative_config"]["num_speculative_tokens"]) == ("fp8", 6)


def test_the_kernels_run_bfloat16_with_or_without_8_bit_weights():
    for bits, weights in ((None, ""), (8, "8-bit weights, ")):
        sizing = size_builtin_workers(Settings(dtype="bfloat16", weight_bits=bits), LLAMA_8B, Machine(16, 200 * GB))
        assert sizing.summary == f"CPU kernels, bfloat16, {weights}KV for 32,768 tokens"


@pytest.mark.parametrize(
    ("settings", "machines", "config", "expected"),
    [
        ({}, [ZEN_4, ZEN_4], {}, "bfloat16"),
        ({"weight_bits": 8, "kv_bits": 16}, [ZEN_4], {}, "bfloat16"),
        ({}, [ZEN_4, ZEN_3], {}, "float32"),
        ({"dtype": "float32"}, [ZEN_4], {}, "float32"),
        ({"kernels": False}, [ZEN_4], {}, "float32"),
        ({"block_size": 8}, [ZEN_4], {}, "float32"),
        ({}, [ZEN_4], {"torch_dtype": "float16"}, "float32"),
        ({}, [ZEN_4], {"torch_dtype": "float32"}, "float32"),
        ({}, [replace(ZEN_4, gpu_memory=(80 * GB,))], {"torch_dtype": "float16"}, "float16"),
    ],
)
def test_auto_is_bfloat16_if_every_host_gains_and_no_weight_is_rounded(settings, machines, config, expected):
    settings, config = Settings(engine="builtin", **settings), RAW_LLAMA_8B | config
    settings = settings.model_copy(update={"dtype": choose_dtype(settings, machines, config)})
    for machine in machines:
        assert size_builtin_workers(settings, parse_config(config), machine).options.dtype == expected


def test_8_bit_weights_and_16_bit_kv_fit_where_full_ones_do_not():
    machine = Machine(16, 22 * GB)
    with pytest.raises(SetupError, match="too little memory"):
        size_builtin_workers(Settings(), LLAMA_8B, machine)
    wide, narrow = (
        size_builtin_workers(Settings(weight_bits=8, kv_bits=bits), LLAMA_8B, machine) for bits in (None, 16)
    )
    assert narrow.options.page_count // 2 == wide.options.page_count


@pytest.mark.parametrize(
    ("setting", "gpu_count", "named"),
    [({"kernels": False}, 0, "kernels is false"), ({"dtype": "float16"}, 0, "not float16"), ({}, 2, "--engine vllm")],
)
def test_the_built_in_engine_says_why_it_cannot_round_weights(setting, gpu_count, named):
    with pytest.raises(SetupError, match=named):
        size_builtin_workers(Settings(weight_bits=8, **setting), LLAMA_8B, gpus(gpu_count))


@pytest.mark.parametrize(("setting", "named"), [({"weight_bits": 8}, "only on a GPU"), ({"kv_bits": 16}, "--dtype")])
def test_what_vllm_cannot_do_on_a_cpu_is_refused(setting, named):
    with pytest.raises(SetupError, match=named):
        size_vllm_pool(Settings(**setting), "decode", GB, Machine(16, 60 * GB))
