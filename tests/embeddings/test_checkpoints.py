"""Vectors are what sentence-transformers gives for the checkpoint, and a checkpoint that cannot be served says why."""

import json
import shutil

import numpy as np
import pytest

from kvbaton.cluster.sizing.embedding import size_embedding_workers
from kvbaton.cluster.sizing.machine import Machine
from kvbaton_core.checkpoint import Checkpoint, checkpoint_task
from kvbaton_core.embeddings.encoder import Encoder
from kvbaton_core.embeddings.options import EmbeddingFormat, EmbeddingOptions
from kvbaton_core.errors import KvbatonError, SetupError
from kvbaton_core.settings import Settings
from router.embeddings.inputs import InputReader, RawEmbedRequest
from router.processing.tokenizer import PromptTokenizer
from tests.support.embeddings import CONTEXT, DIMENSIONS, amend_json, reference_vectors, save_embedding_model

TEXTS = ["Short", "", "A Longer One, with Ünicode", "a text that is far too long for the model " * 3]


def vectors_of(folder, texts=TEXTS):
    checkpoint, raw = Checkpoint.open(folder), RawEmbedRequest(texts, truncate=True)
    encoder = Encoder(checkpoint, EmbeddingOptions())
    reader = InputReader(raw, PromptTokenizer(checkpoint).backend, encoder.format, encoder.context)
    return encoder.encode(reader.read(checkpoint.vocab_size), has_prompt=True)


@pytest.fixture
def folder(embedding_model, tmp_path):
    return shutil.copytree(embedding_model, tmp_path / "copy")


@pytest.mark.parametrize(
    "options",
    [
        {"pooling": {"pooling_mode": "cls"}, "do_lower_case": True},
        {"pooling": {"pooling_mode": "mean", "include_prompt": False}, "prompt": "query: "},
        {"family": "Qwen3", "pooling": {"pooling_mode": "lasttoken"}, "prompt": "Find: "},
    ],
    ids=["cls, lower case", "mean without the prompt", "a decoder's last token"],
)
def test_texts_are_read_and_pooled_as_the_checkpoint_says(tmp_path, options):
    save_embedding_model(tmp_path, **options)
    np.testing.assert_allclose(vectors_of(tmp_path), reference_vectors(tmp_path, TEXTS), atol=1e-4)


def test_modules_after_the_pooling_run_and_so_does_truncation_from_the_left(tmp_path):
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize

    save_embedding_model(tmp_path, after=[Dense(DIMENSIONS, 8), Normalize()])
    amend_json(tmp_path / "tokenizer_config.json", truncation_side="left")
    vectors = vectors_of(tmp_path)
    assert vectors.shape == (len(TEXTS), 8)
    np.testing.assert_allclose(vectors, reference_vectors(tmp_path, TEXTS), atol=1e-4)


def test_a_special_token_in_a_text_is_kept_where_the_tokenizer_lowers_case_itself(folder):
    amend_json(folder / "sentence_bert_config.json", do_lower_case=True)
    amend_json(folder / "tokenizer.json", normalizer={"type": "Lowercase"})
    checkpoint, raw = Checkpoint.open(folder), RawEmbedRequest(["A[SEP]"])
    (tokenizer := PromptTokenizer(checkpoint).backend).add_special_tokens(["[SEP]"])
    reader = InputReader(raw, tokenizer, EmbeddingFormat(DIMENSIONS, lower_case=True), CONTEXT)
    assert reader.read(tokenizer.get_vocab_size())[0].tolist()[1:-1] == [ord("a"), tokenizer.token_to_id("[SEP]")]


def test_a_token_that_the_model_has_no_embedding_for_is_refused(embedding_model):
    tokenizer = PromptTokenizer(Checkpoint.open(embedding_model)).backend
    vocab_size, raw = tokenizer.get_vocab_size(), RawEmbedRequest(["a", "an <image>"])
    tokenizer.add_special_tokens(["<image>"])
    with pytest.raises(KvbatonError, match="input 1 has the token <image>"):
        InputReader(raw, tokenizer, EmbeddingFormat(DIMENSIONS), CONTEXT).read(vocab_size)


def test_a_model_that_cannot_run_is_refused_at_the_start(tmp_path):
    from sentence_transformers.sentence_transformer.modules import Dense

    save_embedding_model(tmp_path, after=[Dense(DIMENSIONS + 1, 8)])
    with pytest.raises(SetupError, match="loads, but cannot embed a text"):
        Encoder(Checkpoint.open(tmp_path), EmbeddingOptions())


def test_the_task_comes_from_the_files_and_the_hash_covers_the_pooling(folder, tiny_model):
    before = Checkpoint.open(folder).weights_hash
    amend_json(folder / "1_Pooling" / "config.json", pooling_mode="cls")
    assert Checkpoint.open(folder).weights_hash != before
    assert (checkpoint_task(folder), checkpoint_task(tiny_model)) == ("embed", "generate")
    (folder / "modules.json").unlink()
    assert checkpoint_task(folder) == "embed"
    np.testing.assert_allclose(vectors_of(folder), reference_vectors(folder, TEXTS), atol=1e-4)


def test_code_in_a_checkpoint_is_refused_and_never_run(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    amend_json(folder / "config.json", auto_map={"AutoModel": "own.OwnBert"})
    with pytest.raises(SetupError, match="needs its own code for OwnBert"):
        vectors_of(folder)
    modules = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([*modules, {"idx": 2, "name": "2", "path": "", "type": "own.Own"}]))
    with pytest.raises(SetupError, match=r"needs the module own\.Own"):
        vectors_of(folder)
    assert not (folder / "ran").exists()


def test_a_reranker_is_refused_by_name(folder):
    amend_json(folder / "config_sentence_transformers.json", model_type="CrossEncoder")
    with pytest.raises(SetupError, match="is a CrossEncoder"):
        vectors_of(folder)


def test_workers_share_the_cores_and_must_fit_in_memory():
    settings, config, gigabyte = Settings(prefill=2, decode=0), {"dtype": "bfloat16"}, 10**9
    on_cpu = size_embedding_workers(settings, config, gigabyte, Machine(8, 16 * gigabyte))
    on_gpu = size_embedding_workers(settings, config, gigabyte, Machine(8, 16 * gigabyte, (24 * gigabyte,)))
    assert (on_cpu.options.threads, on_cpu.options.dtype, on_cpu.gpus_per_worker) == (4, "float32", 0)
    assert (on_gpu.options.device, on_gpu.options.dtype, on_gpu.gpus_per_worker) == ("cuda", "bfloat16", 0.5)
    with pytest.raises(SetupError, match="too little memory: the embedding workers need 2 x"):
        size_embedding_workers(settings, config, gigabyte, Machine(8, 8 * gigabyte))


def test_a_large_model_needs_room_on_its_gpu_for_a_batch():
    config, weights = {"dtype": "bfloat16", "hidden_size": 4096, "intermediate_size": 12288}, 15_100_000_000
    settings, machine = Settings(prefill=1, decode=0), Machine(8, 64 * 10**9, (20 * 10**9,))
    with pytest.raises(SetupError, match=r"too little GPU memory.*a lower step_tokens"):
        size_embedding_workers(settings, config, weights, machine)
    assert size_embedding_workers(settings.model_copy(update={"step_tokens": 4096}), config, weights, machine).options
