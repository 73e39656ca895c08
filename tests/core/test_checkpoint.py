"""What is read from a config.json that leaves values to the defaults of `transformers`, or nests them."""

import json
import subprocess
import sys

import pytest
import transformers

from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.engine.builtin.config import parse_config
from kvbaton_core.errors import SetupError
from router.api.http.ollama.catalog import Catalog
from router.processing.tokenizer import PromptTokenizer
from tests.support.architectures import GEMMA_3, QWEN3_5
from tests.support.checkout import ROOT
from tests.support.models import EOS, byte_tokenizer


@pytest.fixture
def checkpoint_of(tmp_path):
    def write(config, generation_config=None):
        byte_tokenizer().save_pretrained(tmp_path)
        (tmp_path / "config.json").write_text(json.dumps(config))
        if generation_config is not None:
            (tmp_path / "generation_config.json").write_text(json.dumps(generation_config))
        return Checkpoint.open(tmp_path, weights_hash="none")

    return write


@pytest.mark.parametrize(
    ("config", "vocab_size", "context"),
    [
        (GEMMA_3.config, 262208, 131072),
        (QWEN3_5.config, 258, 262144),
        ({"model_type": "gemma3"}, 262208, 131072),
        ({"model_type": "llava", "vocab_size": 7, "text_config": {"model_type": "llama"}}, 32000, 2048),
        ({"model_type": "qwen2"}, 151936, 32768),
        ({"model_type": "gpt2", "n_positions": 512}, 50257, 512),
        ({"model_type": "mamba2"}, 32768, None),
        ({"model_type": "known_only_to_vllm", "text_config": {"vocab_size": 9, "max_position_embeddings": 8}}, 9, 8),
        ({"model_type": "llama", "vocab_size": 9, "hidden_size": "refused by transformers"}, 9, None),
    ],
)
def test_sizes_are_those_that_the_model_is_built_with(checkpoint_of, config, vocab_size, context):
    checkpoint = checkpoint_of(config)
    assert (checkpoint.vocab_size, checkpoint.text_config.get("max_position_embeddings")) == (vocab_size, context)
    assert checkpoint.config == config


def test_a_vocabulary_that_nothing_gives_is_refused(checkpoint_of):
    with pytest.raises(SetupError, match="gives no vocab_size"):
        _ = checkpoint_of({"model_type": "known_only_to_vllm"}).vocab_size


@pytest.mark.parametrize(
    ("config", "generation_config", "ids"),
    [
        (GEMMA_3.config, None, {106}),
        ({"model_type": "gemma3", "eos_token_id": [1, 106], "text_config": {"eos_token_id": 1}}, None, {1, 106}),
        ({"model_type": "gemma3", "eos_token_id": 106, "text_config": {"eos_token_id": None}}, {}, {106}),
        ({"model_type": "llama", "eos_token_id": 0}, {"eos_token_id": [5, 6]}, {0, 5, 6}),
        ({"model_type": "gemma3"}, None, {1}),
        ({"model_type": "llama"}, {"eos_token_id": 5}, {5}),  # the default, 2, is ordinary text in most vocabularies
        ({"model_type": "llama", "eos_token_id": None}, None, set()),
    ],
)
def test_every_named_end_of_text_id_counts_and_a_default_only_if_none_is_named(
    checkpoint_of, config, generation_config, ids
):
    assert PromptTokenizer(checkpoint_of(config, generation_config)).eos_ids == ids | {EOS}


def test_ollama_is_shown_the_defaults(checkpoint_of):
    checkpoint = checkpoint_of(GEMMA_3.config)
    shown = Catalog(checkpoint, PromptTokenizer(checkpoint).template).show_body(context_len=100)
    assert shown["model_info"]["gemma3_text.attention.head_count"] == 8
    assert shown["details"]["quantization_level"] == "BF16"


@pytest.mark.parametrize("family", ["Llama", "Mistral", "Qwen2", "Qwen3"])
def test_the_built_in_engine_assumes_what_transformers_does(family):
    named = {"architectures": [f"{family}ForCausalLM"]}
    assert parse_config(named) == parse_config(getattr(transformers, f"{family}Config")().to_dict() | named)


@pytest.mark.parametrize(
    ("config", "first", "loaded"),
    [
        (QWEN3_5.config, "", "258 False"),
        (GEMMA_3.config, "from router.interpreter import hide_torch; hide_torch()", "262208 True"),
    ],
    ids=["a worker that needs no default", "a router"],
)
def test_only_a_missing_value_loads_transformers_and_it_needs_no_torch(checkpoint_of, config, first, loaded):
    program = f"""{first}
import pathlib, sys
from kvbaton_core.checkpoint import Checkpoint
print(Checkpoint.open(pathlib.Path(sys.argv[1]), weights_hash="none").vocab_size, "transformers" in sys.modules)
"""
    command = [sys.executable, "-c", program, checkpoint_of(config).folder]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert (done.stdout.strip(), done.stderr) == (loaded, "")
