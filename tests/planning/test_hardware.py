"""Models read from their configs, and the workers that they make on a device."""

from dataclasses import replace

import pytest
import torch
import transformers

from kvbaton.planner.cost import LinkCost
from kvbaton.planner.hardware.catalog import find_model
from kvbaton.planner.hardware.configs import MODEL_TYPES, from_config
from kvbaton.planner.hardware.devices import find_device
from kvbaton.planner.hardware.models import BF16, FP8, FP8_BLOCK, INT4, INT8, MXFP4, NVFP4
from kvbaton.planner.hardware.roofline import Efficiency, step_seconds
from kvbaton.planner.hardware.shard import MeanLengths, shard_of
from kvbaton.planner.hardware.workers import worker_kind
from kvbaton.planner.layout import Layout, Parallelism
from kvbaton_core.errors import SetupError

LLAMA = {"num_hidden_layers": 4, "hidden_size": 64, "num_attention_heads": 4, "vocab_size": 100}
NEMOTRON_H_56B = {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "M-M-M-M*-" + "M-M-M-M-M*-" * 9 + "M-M-M-M-M-",
    **{"hidden_size": 8192, "intermediate_size": 32768, "vocab_size": 131_072, "num_hidden_layers": 118},
    **{"num_attention_heads": 64, "num_key_value_heads": 8, "attention_head_dim": 128},
    **{"mamba_num_heads": 256, "mamba_head_dim": 64, "ssm_state_size": 256, "n_groups": 8, "conv_kernel": 4},
}
UNSET = {  # what transformers has no default for, or one that the planner refuses
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "gemma4_text": {"hidden_size_per_layer_input": 0},
}


def kind(model, device="h200", *parallelism, context=1024, link=50e9):
    model = find_model(model) if isinstance(model, str) else model
    lengths = MeanLengths(context, context / 2, context)
    return worker_kind(model, find_device(device), Parallelism(*parallelism), LinkCost(link), lengths)


@pytest.mark.parametrize("model_type", [name for name in MODEL_TYPES if name in transformers.CONFIG_MAPPING])
def test_parameters_are_those_of_the_model_that_transformers_builds(model_type):
    config = transformers.AutoConfig.for_model(model_type, **UNSET.get(model_type, {})).get_text_config()
    with torch.device("meta"):
        layers = transformers.AutoModel.from_config(config).num_parameters()
    model = from_config(model_type, config.to_dict())
    head = 0 if model.tied else model.vocabulary * model.hidden
    assert model.parameters == pytest.approx(layers + head, rel=0.01)


@pytest.mark.parametrize(
    ("name", "billions", "active", "gigabytes"),
    [
        ("llama-3.1-70b", 70.6, 70.6, 141.1),
        ("mixtral-8x7b", 46.7, 12.9, 93.4),
        ("deepseek-v3", 671, 37.5, 673),
        ("qwen3.5-397b-a17b", 397, 17.3, 794),
        ("gpt-oss-120b", 116.8, 5.7, 65.2),
        ("gemma-4-26b-a4b", 25.2, 3.8, 50.5),
    ],
)
def test_presets_have_their_published_sizes(name, billions, active, gigabytes):
    model = find_model(name)
    sizes = model.parameters, model.active_parameters, model.weight_bytes
    assert [size / 1e9 for size in sizes] == pytest.approx([billions, active, gigabytes], rel=0.01)


def test_weights_and_kv_have_their_known_sizes():
    small, large, mixtral = map(find_model, ("llama-3.1-8b", "llama-3.1-70b", "mixtral-8x7b"))
    assert (small.weight_bytes, large.weight_bytes) == pytest.approx((2 * 8.03e9, 2 * 70.55e9), rel=0.001)
    assert mixtral.weight_bytes == pytest.approx(2 * 46.7e9, rel=0.002)
    assert 4 * large.kv_bytes(8192, ranks=4) == pytest.approx(2.7e9, rel=0.01)


def test_a_state_space_model_has_a_mixer_or_an_mlp_in_each_layer():
    assert from_config("nemotron", NEMOTRON_H_56B).weight_bytes == pytest.approx(112.6e9, rel=0.005)


@pytest.mark.parametrize(
    ("name", "by_hand"),
    [
        ("llama-3.1-70b", 80 * 8 * 256 * 2 * 16_500),
        ("gemma-4-26b-a4b", 25 * 8 * 512 * 2 * 1024 + 5 * 2 * 1024 * 2 * 16_500),
        ("gpt-oss-120b", 18 * 8 * 128 * 2 * (128 + 16_500)),
        ("qwen3.5-27b", 16 * 4 * 512 * 2 * 16_500 + 48 * (48 * 128 * 128 * 4 + 3 * 80 * 128 * 2)),
        ("deepseek-v3", 61 * 576 * 2 * 16_500),
        ("glm-5", 78 * (576 * 2 + 128) * 16_500),
    ],
)
def test_a_request_keeps_windows_states_and_latents_and_no_more(name, by_hand):
    assert find_model(name).kv_bytes(16_500) == by_hand


def test_gemma_3_leaves_its_heads_and_its_pattern_to_defaults():
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    model = from_config("gemma", {"model_type": "gemma3", "text_config": text | {"sliding_window": 1024}})
    assert model.parameters == pytest.approx(3.88e9, rel=0.005)
    assert [(each.kind, each.layers) for each in model.attention] == [("sliding", 29), ("full", 5)]
    assert model.max_context == 131_072


@pytest.mark.parametrize(
    ("scheme", "precision"),
    [
        (None, BF16),
        ({"quant_method": "fp8"}, FP8),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, FP8_BLOCK),
        ({"quant_method": "awq", "bits": 4}, INT4),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, INT8),
        ({"quant_method": "gptq", "bits": 4, "group_size": 32}, INT4._replace(bytes=9 / 16)),
        ({"quant_method": "mxfp4"}, MXFP4),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, NVFP4),
        ({"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"num_bits": 4}}}}, INT4),
        ({"config_groups": {"a": {"weights": {"num_bits": 8, "type": "float"}}}}, FP8),
    ],
)
def test_the_precision_is_the_checkpoints(scheme, precision):
    assert from_config("model", LLAMA | {"quantization_config": scheme}).precision == precision


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "rwkv7"}, "the architecture 'rwkv7'"),
        ({"text_config": {"model_type": "jamba"}}, "the architecture 'jamba'"),
        ({"layer_types": ["full_attention", "conv"]}, "layers of the kind 'conv'"),
        ({"num_kv_shared_layers": 2}, "num_kv_shared_layers"),
        ({"quantization_config": {"quant_method": "aqlm"}}, "the quantization 'aqlm'"),
        ({"num_hidden_layers": 10**9}, "over 10,000 layers"),
        ({"hidden_size": "wide"}, "whole number for hidden_size"),
        ({"layer_types": 3}, "needs a list"),
        ({"num_experts": 8, "intermediate_size": 8}, "whole number for num_experts_per_tok"),
    ],
)
def test_a_config_that_is_not_understood_is_refused_by_name(change, named):
    with pytest.raises(SetupError, match=named):
        from_config("model", LLAMA | change)


def test_a_precision_that_is_given_settles_what_the_config_leaves_open():
    assert from_config("model", LLAMA | {"quantization_config": {"quant_method": "quark"}}, FP8).precision == FP8


def test_a_worker_must_hold_the_weights_and_share_the_heads_and_experts():
    assert [bool(kind("llama-3.1-70b", "h100", ranks)) for ranks in (1, 4)] == [False, True]
    assert kind("qwen2.5-7b", "h100", 8) is None  # 28 heads
    assert kind("mixtral-8x7b", "h100", 1, 16, 16) is None


def test_experts_are_read_only_as_tokens_reach_them():
    cost = kind("mixtral-8x7b").cost
    assert 2.5 < cost.seconds(streams=32) / cost.seconds(streams=1) < 4


def test_uneven_load_slows_expert_parallelism_and_spares_a_small_batch_reads():
    model, device = find_model("deepseek-v3"), find_device("h200")

    def seconds(expert_ranks, evenness, streams):
        shard = shard_of(model, device, Parallelism(8, 1, expert_ranks), MeanLengths())
        return step_seconds(shard, replace(Efficiency(), evenness=evenness), 0, streams)

    assert seconds(8, 1, 1) > seconds(1, 1, 1)  # one device has the most of a token's eight experts
    assert seconds(8, 1, 4096) > seconds(8, 100, 4096)
    assert seconds(1, 1, 32) < seconds(1, 100, 32)  # favoured experts are read once for several tokens


def test_attention_replicas_hold_more_of_a_latent_cache_and_prefill_one_prompt_slower():
    shared, replicated = (kind("deepseek-v3", "b200", *each, context=8192) for each in ([8], [1, 8, 8]))
    assert 5 < replicated.kv_tokens / shared.kv_tokens < 8
    one, eight = ((count * 8192, count * 8192 * 4096) for count in (1, 8))
    assert replicated.cost.seconds(*one) > 1.2 * shared.cost.seconds(*one)
    assert replicated.cost.seconds(*eight) < shared.cost.seconds(*eight)


def test_sparse_and_sliding_attention_stop_growing_with_the_context():
    def per_token(name, context):
        return kind(name, "b300", 8, context=context).cost.per_context_token

    assert per_token("glm-5", 50_000) < per_token("glm-5", 1000) / 3
    assert per_token("gpt-oss-120b", 50_000) == pytest.approx(per_token("gpt-oss-120b", 100) / 2, rel=0.01)


def test_narrow_types_are_faster_only_where_the_device_has_them():
    def prefill_gain(device, precision):
        model = find_model("llama-3.1-8b")
        return kind(model, device).cost.seconds(4096) / kind(replace(model, precision=precision), device).cost.seconds(
            4096
        )

    assert prefill_gain("b200", NVFP4) > prefill_gain("b200", FP8) > 1.3
    assert [prefill_gain("a100", FP8), prefill_gain("h100", NVFP4)] == pytest.approx([1, 1], abs=0.01)
    small = kind(replace(find_model("llama-3.1-8b"), kv_bits=8))
    assert small.kv_tokens == pytest.approx(2 * kind("llama-3.1-8b").kv_tokens, rel=0.001)


def test_collectives_slow_down_where_they_leave_the_fabric():
    def gain_from_sixteen(device):
        eight, sixteen = (kind("llama-3.1-70b", device, ranks).cost.seconds(streams=64) for ranks in (8, 16))
        return eight / sixteen

    assert gain_from_sixteen("b200") < 0.85 * gain_from_sixteen("gb200")
    assert [find_device(name).on_hosts_of(2).per_fabric for name in ("b200", "gb200")] == [2, 72]


@pytest.mark.parametrize("parallelism", [(8, 1, 1), (8, 1, 8), (1, 8, 8)])
@pytest.mark.parametrize("name", ["glm-5", "qwen3.5-397b-a17b", "gpt-oss-120b"])
def test_the_simulators_costs_are_exact_at_the_mean_lengths(name, parallelism):
    cost = kind(name, "b300", *parallelism, context=8192).cost
    shard = shard_of(find_model(name), find_device("b300"), Parallelism(*parallelism), MeanLengths(8192, 4096, 8192))
    assert cost.seconds(8192, 8192 * 4096) == pytest.approx(step_seconds(shard, Efficiency(), 8192, 0))
    assert cost.seconds(0, 0, 64, 64 * 8192) == pytest.approx(step_seconds(shard, Efficiency(), 0, 64))


def test_a_layout_says_why_it_cannot_be_served():
    def why(name, prefill, decode, link=50e9):
        return Layout(1, 1, kind(name, "h200", *prefill, link=link), kind(name, "h200", *decode, link=link)).unservable

    assert why("gpt-oss-120b", [2], [4, 1, 4], link=1e8) is None  # a hybrid goes from device to device on any link
    assert "differs" in why("llama-3.1-8b", [1], [2], link=1e8)
    assert "data-parallel" in why("qwen3-30b-a3b", [1], [1, 4, 4])
    assert "one host" in why("llama-3.1-70b", [16], [16])
    assert "more ranks than KV heads" in why("qwen3-30b-a3b", [8], [4])
    assert "pages differ" in why("qwen3.5-27b", [2], [8])
    assert why("qwen3.5-27b", [2], [4]) is None
    assert "blocks of 128" in why("minimax-m2.5", [8], [8])  # experts that are 1,536 wide
    assert why("minimax-m2.5", [4], [8, 1, 8]) is None
