"""The built-in engine against `transformers`, on both of its paths."""

import json
import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.engine.builtin.config import parse_config
from kvbaton_core.engine.builtin.factory import load_engine
from kvbaton_core.engine.builtin.model import Span
from kvbaton_core.engine.options import BuiltinOptions
from kvbaton_core.errors import SetupError
from kvbaton_core.jobs import Job, Sampling, Token
from tests.support.gpus import needs_gpu
from tests.support.models import TINY, Reference, downloaded, save_tiny_model

PAGES = 24
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
MODELS = {
    "llama2": {"dtype": torch.float16, "num_key_value_heads": 4, "vocab_size": 32001, "head_dim": 16},
    "llama3": {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 5e5}, "head_dim": 64},
    "linear-rope": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}},
    "attention-bias": {"attention_bias": True, "head_dim": 96},
    "tied": {"tie_word_embeddings": True},
    "tied-float16": {"tie_word_embeddings": True, "dtype": torch.float16},
    "float32": {"dtype": torch.float32, "tie_word_embeddings": True},
    "odd-multiples": {
        "hidden_size": 112,
        "intermediate_size": 1072,
        "num_attention_heads": 7,
        "num_key_value_heads": 1,
    },
    "wide": {"hidden_size": 1056, "num_hidden_layers": 1, "tie_word_embeddings": True},
    "mistral": {"family": "Mistral", "sliding_window": 21},
    "qwen2": {"family": "Qwen2"},
    "qwen2-sliding": {"family": "Qwen2", "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "qwen3": {"family": "Qwen3", "head_dim": 128, "attention_bias": True},
}
OLD_STYLE_CONFIGS = {
    "theta": ("Llama", {"rope_theta": 300.0, "rope_scaling": None}),
    "linear": ("Llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
    "llama3": ("Llama", {"rope_theta": 5e5, "rope_scaling": LLAMA3_ROPE}),
    "llama3-without-length": ("Llama", {"rope_scaling": dict(list(LLAMA3_ROPE.items())[:-1])}),
    "unused-window": ("Qwen2", {"sliding_window": 8, "max_window_layers": 0}),
    "window-by-count": ("Qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
    "alternating": ("Mistral", {"sliding_window": 8, "layer_types": ["full_attention", "sliding_attention"]}),
    "tied-but-with-a-head": ("Llama", {"tie_word_embeddings": True}),
}

on_cpu_paths = pytest.mark.parametrize("kernels", [True, False], ids=["kernels", "pytorch"])


def load(folder, **options):
    engine = load_engine(Checkpoint.open(folder), BuiltinOptions(PAGES, **options))
    assert type(engine.model).__name__ == ("KernelModel" if options.get("kernels") else "TorchModel")
    return engine


def edit_config(folder, without=(), **changes):
    path = folder / "config.json"
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in without}
    path.write_text(json.dumps(kept | changes))


def edit_tensors(folder, changes):
    path = folder / "model.safetensors"
    tensors = load_file(path) | changes
    save_file({name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, path)


def worst_error(folder, **options):
    """Two sequences side by side on shuffled pages, in uneven chunks and then token by token. Relative to a logit."""
    model, reference, rng = load(folder, **options).model, Reference(folder), random.Random(0)
    pages = rng.sample(range(PAGES), PAGES)
    tables = [pages[::2], pages[1::2]]
    ends = [[0, 1, 18, 32, 75, 76, 77, 78], [0, 47, 48, 49, 63, 64, 65, 66]]
    tokens = [rng.choices(range(reference.model.config.vocab_size), k=each[-1]) for each in ends]
    expected = [reference.logits(each) for each in tokens]
    errors = []
    for step in range(1, len(ends[0])):
        chunks = [(each[step - 1], each[step]) for each in ends]
        spans = [Span(tokens[i][start:end], start, tables[i], True) for i, (start, end) in enumerate(chunks)]
        wanted = np.stack([expected[i][end - 1] for i, (_, end) in enumerate(chunks)])
        errors.append(np.abs(model.forward(spans) - wanted).max() / wanted.std())
    return np.max(errors)


@on_cpu_paths
@pytest.mark.parametrize("name", MODELS)
def test_logits_match_transformers(tmp_path, name, kernels):
    assert worst_error(save_tiny_model(tmp_path, **MODELS[name]), kernels=kernels) < 3e-4


@on_cpu_paths
@pytest.mark.parametrize("block_size", [32, 48])
def test_larger_blocks(tmp_path, block_size, kernels):
    assert worst_error(save_tiny_model(tmp_path, **MODELS["mistral"]), block_size=block_size, kernels=kernels) < 3e-4


@on_cpu_paths
@pytest.mark.parametrize("name", OLD_STYLE_CONFIGS)
def test_older_and_looser_configs_are_read_as_transformers_reads_them(tmp_path, name, kernels):
    family, keys = OLD_STYLE_CONFIGS[name]
    edit_config(save_tiny_model(tmp_path, family), without=["rope_parameters", "layer_types"], **keys)
    assert worst_error(tmp_path, kernels=kernels) < 3e-4


@on_cpu_paths
def test_sharded_checkpoint(tmp_path, kernels):
    model = Reference(save_tiny_model(tmp_path)).model.bfloat16()
    (tmp_path / "model.safetensors").unlink()
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    assert len(Checkpoint.open(tmp_path).weight_files) > 2
    assert worst_error(tmp_path, kernels=kernels) < 3e-4


@on_cpu_paths
def test_a_float32_tensor_in_a_16_bit_checkpoint_is_not_rounded(tmp_path, kernels):
    edit_tensors(save_tiny_model(tmp_path), {"model.layers.1.self_attn.v_proj.weight": torch.randn(64, 64)})
    assert worst_error(tmp_path, kernels=kernels) < 3e-4


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 3e-4), ("float16", 0.05), ("bfloat16", 0.4)])
@pytest.mark.parametrize("name", ["mistral", "qwen3"])
def test_pytorch_path_in_each_dtype(tmp_path, name, dtype, tolerance, device):
    assert worst_error(save_tiny_model(tmp_path, **MODELS[name]), dtype=dtype, device=device) < tolerance


@pytest.mark.parametrize("name", MODELS)
def test_in_bfloat16_the_kernels_err_no_more_than_pytorch(tmp_path, name):
    folder = save_tiny_model(tmp_path, **MODELS[name])
    ours, theirs = (worst_error(folder, dtype="bfloat16", kernels=kernels) for kernels in (True, False))
    assert ours < 1.25 * theirs  # the worst of many roundings is itself a matter of chance


@pytest.fixture(scope="module")
def real_case():
    folder = downloaded()
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompt = tokenizer.encode("A relay race is won or lost in the hand-off. The three things to practise most are").ids
    return folder, prompt, Reference(folder).greedy(prompt, 16)


@pytest.mark.parametrize(
    "options",
    [{"kernels": True}, {}, pytest.param({"device": "cuda"}, marks=needs_gpu)],
    ids=["kernels", "pytorch", "cuda"],
)
def test_real_model_gives_the_greedy_tokens_of_transformers(real_case, options):
    folder, prompt, expected = real_case
    engine, events = load(folder, step_tokens=13, **options), []
    engine.add(Job("job", prompt, Sampling(max_tokens=len(expected))))
    while engine.step(events.extend):
        pass
    assert [event.token_id for event in events if isinstance(event, Token)] == expected


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "architecture GPT2LMHeadModel; it runs LlamaForCausalLM"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"mlp_bias": True}, "mlp_bias=True"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, "rope_type='yarn'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, "rope_parameters.*full_attention"),
        ({"rope_scaling": {"type": "linear"}}, "lacks 'factor'"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"layer_types": ["full_attention"]}, "1 layer_types for 2 layers"),
        ({"num_key_value_heads": 3}, "3 KV heads"),
        ({"num_hidden_layers": 0}, "num_hidden_layers=0"),
        ({"hidden_size": "large"}, "wrong kind"),
    ],
)
def test_an_unsupported_config_is_refused_by_name(changes, named):
    with pytest.raises(SetupError, match=named):
        parse_config(TINY | {"architectures": ["LlamaForCausalLM"]} | changes)


@on_cpu_paths
@pytest.mark.parametrize(
    ("tensor", "named"),
    [
        (None, "lacks the tensor {}"),
        (torch.zeros(96, 48), r"{} has shape \(96, 48\), but config.json implies \(96, 64\)"),
        (torch.zeros(96, 64, dtype=torch.int8), "I8 of the tensor {}"),
    ],
    ids=["missing", "shape", "dtype"],
)
def test_a_bad_tensor_is_refused_by_name(tmp_path, caplog, tensor, named, kernels):
    name = "model.layers.1.mlp.up_proj.weight"
    edit_tensors(save_tiny_model(tmp_path), {name: tensor})
    with pytest.raises(SetupError, match=named.format(name)):
        load(tmp_path, kernels=kernels)
    assert "PyTorch path" not in caplog.text
