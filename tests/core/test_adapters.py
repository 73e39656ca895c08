"""Reading the folders that PEFT saves, and refusing those that could not be served exactly."""

import json
import shutil

import numpy as np
import pytest
import torch
from peft.tuners.lora import LoraLayer
from safetensors.numpy import load_file, save_file

from kvbaton_core.adapters import CONFIG_FILE, WEIGHTS_FILE, Adapter
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.errors import SetupError
from tests.support.adapters import AdaptedReference, save_adapter
from tests.support.models import save_tiny_model

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def checkpoint(tiny_model):
    return Checkpoint.open(tiny_model, "tiny")


@pytest.fixture(scope="module")
def original(tiny_model, tmp_path_factory):
    return save_adapter(tmp_path_factory.mktemp("adapter"), tiny_model)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "adapter")


def edit_config(folder, **options):
    (folder / CONFIG_FILE).write_text(json.dumps(json.loads((folder / CONFIG_FILE).read_text()) | options))


def edit_tensors(path, change):
    save_file({name: tensor for name, tensor in change(load_file(path)).items() if tensor is not None}, path)


def refusal(folder, checkpoint):
    with pytest.raises(SetupError, match=r"^the adapter sql is refused: ") as raised:
        Adapter.open("sql", folder, checkpoint)
    return str(raised.value)


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.bfloat16, "task_type": None},
        {"dtype": torch.float16, "use_rslora": True, "rank_pattern": {"v_proj": 2}},
        {"rank_pattern": {r"^model\.layers\.1\..*": 4, "q_proj": 16}, "alpha_pattern": {"0.mlp.up_proj": 3}},
        {"target_modules": "all-linear", "exclude_modules": ["layers.1.mlp.up_proj"]},
        {"target_modules": r".*\.1\.self_attn\.[qv]_proj"},
        {"target_modules": ["q_proj", "mlp.down_proj"], "layers_to_transform": 0},
        {"layers_to_transform": [1], "layers_pattern": "layers", "init_lora_weights": "gaussian"},
    ],
)
def test_each_module_adds_what_it_does_in_peft(tiny_model, checkpoint, tmp_path, options):
    adapter = Adapter.open("sql", save_adapter(tmp_path, tiny_model, **options), checkpoint)
    model = AdaptedReference(tiny_model, tmp_path).model.base_model.model
    expected = {name: layer for name, layer in model.named_modules() if isinstance(layer, LoraLayer)}
    assert adapter.modules.keys() == expected.keys()
    for name, module in adapter.modules.items():
        a, b = module.read()
        np.testing.assert_allclose(module.scale * b @ a, expected[name].get_delta_weight("default").detach(), atol=1e-6)
    assert adapter.rank == max(layer.r["default"] for layer in expected.values())


def test_all_linear_may_be_left_unexpanded(folder, original, checkpoint):
    edit_config(folder, target_modules="all-linear")
    assert Adapter.open("sql", folder, checkpoint).hash == Adapter.open("sql", original).hash


def test_the_hash_changes_with_the_output_and_with_nothing_else(folder, original):
    def its_hash():
        return Adapter.open("sql", folder).hash

    edit_config(folder, lora_dropout=0.5, base_model_name_or_path="elsewhere")
    hashes = [its_hash()]
    assert hashes == [Adapter.open("another name", original).hash]
    for options in ({"lora_alpha": 17}, {"use_rslora": True}, {"alpha_pattern": {"1.mlp.up_proj": 1}}):
        edit_config(folder, **options)
        hashes.append(its_hash())
    for name in (f"{QUERY}.lora_A.weight", f"{QUERY}.lora_B.weight"):
        edit_tensors(folder / WEIGHTS_FILE, lambda tensors, name=name: tensors | {name: -tensors[name]})
        hashes.append(its_hash())
    assert len(set(hashes)) == len(hashes)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "sets use_dora"),
        ({"modules_to_save": ["norm"]}, "sets modules_to_save"),
        ({"lora_bias": True}, "sets lora_bias"),
        ({"bias": "all"}, "bias should be 'none' (got 'all')"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"alora_invocation_tokens": [1]}, "sets alora_invocation_tokens"),
        ({"trainable_token_indices": [1]}, "sets trainable_token_indices"),
        ({"layer_replication": [(0, 2), (0, 2)]}, "sets layer_replication"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "the embeddings or the LM head"),
        ({"target_modules": ["q_proj", "lm_head"]}, "the embeddings or the LM head"),
        ({"target_modules": ["q_proj"], "r": 513}, "rank 513, and the limit is 512"),
    ],
)
def test_what_peft_can_do_and_the_engines_cannot_is_refused(tiny_model, checkpoint, tmp_path, options, cause):
    assert cause in refusal(save_adapter(tmp_path, tiny_model, **options), checkpoint)


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ({"intermediate_size": 128}, {}, "down_proj of shape (64, 128), and that of tiny is (64, 96)"),
        ({"num_hidden_layers": 3}, {}, "it adapts model.layers.2.mlp.down_proj, which tiny does not have"),
        ({"num_hidden_layers": 1}, {}, "it targets model.layers.1.mlp.down_proj and has no weights for it"),
        ({"family": "Phi3", "pad_token_id": 0}, {"target_modules": ["qkv_proj"]}, "qkv_proj, which tiny does not have"),
        ({"family": "Qwen2"}, {"task_type": None}, "made for a Qwen2ForCausalLM, and tiny is a LlamaForCausalLM"),
    ],
)
def test_an_adapter_of_another_model_is_refused(checkpoint, tmp_path, model, options, cause):
    folder = save_adapter(tmp_path / "adapter", other := save_tiny_model(tmp_path / "other", **model), **options)
    assert cause in refusal(folder, checkpoint)
    assert Adapter.open("sql", folder, Checkpoint.open(other)).rank == 8


def test_a_quantized_model_has_the_shapes_of_its_config(folder, tmp_path):
    def packed(**config):
        model = save_tiny_model(tmp_path / "model", dtype=torch.float32, **config)
        edit_tensors(
            model / "model.safetensors",
            lambda tensors: {name.replace("_proj.weight", "_proj.qweight"): np.zeros(1, np.int32) for name in tensors},
        )
        return Checkpoint.open(model)

    assert Adapter.open("sql", folder, packed()).rank == 8
    assert "k_proj of shape (64, 64), and that of model is (32, 64)" in refusal(folder, packed(num_key_value_heads=1))


def test_a_checkpoint_may_nest_its_language_model_in_another_order(folder, tmp_path):
    model = save_tiny_model(tmp_path / "model", dtype=torch.float32)
    edit_tensors(model / "model.safetensors", lambda tensors: {f"language_model.{k}": v for k, v in tensors.items()})
    edit_tensors(
        folder / WEIGHTS_FILE,
        lambda tensors: {k.replace("layers", "language_model.layers"): v for k, v in tensors.items()},
    )
    assert "model.language_model.layers.0.mlp.up_proj" in Adapter.open("sql", folder, Checkpoint.open(model)).modules


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type should be 'LORA' (got 'IA3')"),
        ({"task_type": "SEQ_CLS"}, "task_type should be 'CAUSAL_LM'"),
        ({"an_option_of_a_later_peft": 1}, "sets an_option_of_a_later_peft"),
        ({"r": 4}, "gives it rank 4"),
        ({"r": 0}, "r should be greater than 0"),
        ({"lora_alpha": float("nan")}, "lora_alpha should be a finite number"),
        ({"lora_alpha": 1e300}, "is too large"),
        ({"target_modules": ["q_proj"]}, "does not target"),
        ({"layers_to_transform": [0]}, "weights for model.layers.1.mlp.down_proj, which"),
        ({"target_modules": "(q_proj"}, "'(q_proj' is no regex"),
    ],
)
def test_a_config_that_is_wrong_or_disagrees_with_the_weights_is_refused(folder, checkpoint, options, cause):
    edit_config(folder, **options)
    assert cause in refusal(folder, checkpoint)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"lora_A.weight": np.full((8, 64), np.nan, np.float32)}, "q_proj include NaN or infinity"),
        ({"lora_B.weight": np.full((128, 8), np.inf, np.float16)}, "q_proj include NaN or infinity"),
        ({"lora_A.weight": np.zeros((8, 64), np.int8)}, "has the dtype I8"),
        ({"lora_A.weight": np.zeros((8, 64, 1), np.float32)}, "is not the A or B matrix"),
        ({"lora_magnitude_vector": np.zeros(128, np.float32)}, "is not the A or B matrix"),
        ({"lora_B.weight": None}, "q_proj has only its A matrix"),
    ],
)
def test_bad_tensors_are_refused(folder, checkpoint, tensors, cause):
    edit_tensors(folder / WEIGHTS_FILE, lambda found: found | {f"{QUERY}.{name}": it for name, it in tensors.items()})
    assert cause in refusal(folder, checkpoint)


def test_damaged_and_missing_files_are_refused(folder, checkpoint):
    weights = folder / WEIGHTS_FILE
    weights.write_bytes(weights.read_bytes()[:-1])
    assert f"cannot read {weights}" in refusal(folder, checkpoint)
    save_file({}, weights)
    assert "has no tensors" in refusal(folder, checkpoint)
    weights.rename(folder / "adapter_model.bin")
    assert "a pickled adapter_model.bin is never read" in refusal(folder, checkpoint)
    (folder / CONFIG_FILE).write_text("{")
    assert f"cannot read {folder / CONFIG_FILE}" in refusal(folder, checkpoint)
    assert f"has no {CONFIG_FILE}" in refusal(folder.parent, checkpoint)
    assert "is not a folder" in refusal(folder / "absent", checkpoint)
