"""8-bit weights and 16-bit KV: each rounds what it says, and loses nothing more."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.engine.builtin.config import parse_config
from kvbaton_core.engine.builtin.cpu import jit, vector
from kvbaton_core.engine.builtin.cpu.kernel_model import KernelModel
from kvbaton_core.engine.builtin.cpu.packing import MATRIX, Packer, quantize
from kvbaton_core.engine.builtin.cpu.support import GROUP, LANES
from kvbaton_core.engine.builtin.kv_cache import KvCache
from kvbaton_core.engine.builtin.model import Span
from kvbaton_core.engine.builtin.weights import StoredWeights
from kvbaton_core.errors import SetupError
from kvbaton_core.tensor_files import widen
from tests.engine.test_kernels import PAGES, product, run, stored
from tests.support.engines import make_engine, prompt_of
from tests.support.models import save_tiny_model


def rounded(matrix):
    numbers, scales = quantize(stored(matrix))
    return torch.from_numpy(numbers * widen(scales)[..., None]).flatten(1)


def build(folder, kv_dtype=torch.float32, **options):
    checkpoint = Checkpoint.open(folder)
    config = parse_config(checkpoint.config)
    cache = KvCache(config, PAGES, 16, kv_dtype, "cpu")
    return KernelModel(config, StoredWeights(checkpoint.weight_files, config), cache.host, **options), cache


def test_a_weight_moves_by_half_a_step_of_its_own_group_at_most():
    matrix = torch.randn(9, 4 * GROUP, generator=torch.Generator().manual_seed(0))
    matrix[0, 0], matrix[1, :GROUP], matrix[2] = 1e4, 0, matrix[2] * 1e-30
    largest = matrix.view(9, 4, GROUP).abs().amax(-1).repeat_interleave(GROUP, 1)
    assert ((rounded(matrix) - matrix).abs() <= 1.01 * largest / 254).all()


def check_the_product_reads_8_bits_exactly():
    """Several slabs, a last panel that is not full, and every height of tile."""
    matrix = torch.randn(5 * LANES + 3, 33 * GROUP, generator=torch.Generator().manual_seed(0))
    packed, expected = Packer(int8=True).pack(stored(matrix)), rounded(matrix).numpy()
    assert packed.values.nbytes == packed.outputs * matrix.shape[1] * 17 // 16
    identity = np.eye(matrix.shape[1], dtype=np.float32)
    for rows in (1, 2, 3, 4, 5, len(identity)):
        out = np.empty((rows, packed.outputs), np.float32)
        arguments = (out, identity[-rows:], np.array([packed.describe()], MATRIX))
        jit.compile_entry(product, arguments)(*arguments)
        assert np.array_equal(out[:, : len(matrix)].T, expected[:, -rows:])


def narrow(out, values):
    for index in range(0, len(values), LANES):
        vector.scatter(out, index, 1, vector.load(values, index))


def check_kv_is_rounded_to_the_nearest_float16():
    exact = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (exact + np.append(exact[1:], np.float32(1e30))) / 2
    values = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    values, out = np.append(values, -values), np.empty(2 * len(values), np.uint16)
    jit.compile_entry(narrow, (out, values))(out, values)
    assert np.array_equal(out, values.clip(-65504, 65504).astype(np.float16).view(np.uint16))


def test_the_product_reads_8_bits_exactly():
    check_the_product_reads_8_bits_exactly()


def test_kv_is_rounded_to_the_nearest_float16():
    check_kv_is_rounded_to_the_nearest_float16()


@pytest.mark.parametrize("tied", [False, True])
def test_8_bit_weights_give_the_bits_of_a_checkpoint_that_was_rounded_beforehand(tmp_path, tied):
    shape = {"tie_word_embeddings": tied, "intermediate_size": 1088}  # cut into the same two slabs either way
    original, copy = (save_tiny_model(tmp_path / name, **shape) for name in ("original", "rounded"))
    tensors = load_file(original / "model.safetensors")
    save_file({name: rounded(t) if t.dim() == 2 else t for name, t in tensors.items()}, copy / "model.safetensors")

    expected = run(*build(copy))
    assert expected != run(*build(original))
    for seed, (threads, largest_chunk) in enumerate([(1, 1), (1, 3), (3, 40)]):
        assert run(*build(original, threads=threads, int8=True), seed, largest_chunk) == expected


def test_with_16_bit_kv_neither_chunks_nor_stale_pages_change_a_bit(tiny_model):
    model, cache = build(tiny_model, torch.float16, threads=2)
    cache.keys.fill_(np.nan)
    cache.values.fill_(np.nan)
    assert run(model, cache, seed=1) == run(*build(tiny_model, torch.float16), largest_chunk=1)


@pytest.mark.parametrize("kernels", [True, False])
def test_16_bit_kv_is_half_the_size_and_moves_logits_a_little(tiny_model, kernels):
    full, half = (make_engine(tiny_model, kernels=kernels, kv_dtype=dtype) for dtype in ("", "float16"))
    span = Span(prompt_of(45, "kv"), 0, [3, 1, 2], True, drafts=20)
    assert 0 < np.abs(full.model.forward([span]) - half.model.forward([span])).max() < 0.05
    assert full.kv_format.page_bytes == 2 * half.kv_format.page_bytes
    assert full.kv_format.mismatch(half.kv_format) == "kv_dtype differs (float32 and float16)"


def test_8_bit_weights_are_never_dropped_in_silence(tmp_path):
    with pytest.raises(SetupError, match=r"8-bit weights need the CPU kernels.* 80 inputs"):
        make_engine(save_tiny_model(tmp_path, intermediate_size=80), int8=True)
