"""What the CPU kernels promise beyond right answers, which test_models.py checks."""

import importlib
import logging
import os
import random
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numba
import numpy as np
import pytest
import torch

from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.engine.builtin.config import parse_config
from kvbaton_core.engine.builtin.cpu import jit, kernel_model, support, vector
from kvbaton_core.engine.builtin.cpu.kernel_model import KernelModel
from kvbaton_core.engine.builtin.cpu.matmul import multiply
from kvbaton_core.engine.builtin.cpu.packing import MATRIX, Packer
from kvbaton_core.engine.builtin.cpu.support import LANES, why_not_kernels
from kvbaton_core.engine.builtin.cpu.team import Share
from kvbaton_core.engine.builtin.cpu.tile import STREAMS
from kvbaton_core.engine.builtin.factory import load_engine
from kvbaton_core.engine.builtin.kv_cache import KvCache
from kvbaton_core.engine.builtin.model import Span
from kvbaton_core.engine.builtin.torch_model import TorchModel
from kvbaton_core.engine.builtin.weights import StoredWeights
from kvbaton_core.engine.options import BuiltinOptions
from tests.support.models import TINY, VOCAB_SIZE, save_tiny_model
from tests.support.programs import need_nixl

PAGES = 32
PROMPTS = [random.Random(length).choices(range(VOCAB_SIZE), k=length) for length in (101, 64, 37, 1)]
CONFIG = parse_config(TINY | {"architectures": ["LlamaForCausalLM"]})
MODELS = {
    "grouped": {"num_attention_heads": 6, "hidden_size": 96, "intermediate_size": 1056},
    "ungrouped-float16": {"num_key_value_heads": 4, "dtype": torch.float16, "head_dim": 48},
    "sliding-float32": {"family": "Mistral", "sliding_window": 19, "dtype": torch.float32},
    "normed": {"family": "Qwen3", "attention_bias": True, "tie_word_embeddings": True},
}


@pytest.fixture(scope="module", params=MODELS)
def checkpoint(request, tmp_path_factory):
    return Checkpoint.open(save_tiny_model(tmp_path_factory.mktemp("model"), **MODELS[request.param]))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return Checkpoint.open(save_tiny_model(tmp_path_factory.mktemp("model")))


def build(checkpoint, threads=1, block_size=16):
    config = parse_config(checkpoint.config)
    cache = KvCache(config, PAGES, block_size, torch.float32, "cpu")
    return KernelModel(config, StoredWeights(checkpoint.weight_files, config), cache.host, threads), cache


def stored(tensor):
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def run(model, cache, seed=0, largest_chunk=40):
    """Feeds all the prompts in random chunks and batches. Returns the bytes of each one's last logits and its KV."""
    rng = random.Random(seed)
    pages = rng.sample(range(PAGES), PAGES)
    tables = [pages[index :: len(PROMPTS)] for index in range(len(PROMPTS))]
    done, logits = [0] * len(PROMPTS), {}
    while unfinished := [index for index, prompt in enumerate(PROMPTS) if done[index] < len(prompt)]:
        spans = {}
        for index in rng.sample(unfinished, rng.randint(1, len(unfinished))):
            start, chunk = done[index], PROMPTS[index][done[index] :][: rng.randint(1, largest_chunk)]
            done[index] += len(chunk)
            spans[index] = Span(chunk, start, tables[index], done[index] == len(PROMPTS[index]) or rng.random() < 0.3)
        wanting = [index for index, span in spans.items() if span.wants_logits]
        logits |= zip(wanting, model.forward(list(spans.values())), strict=True)
    assert all(np.isfinite(row).all() for row in logits.values())
    kv = [torch.empty(len(prompt) * cache.token_bytes, dtype=torch.uint8) for prompt in PROMPTS]
    for i, prompt in enumerate(PROMPTS):
        cache.gather(tables[i], len(prompt), kv[i])
    return [(logits[i].tobytes(), kv[i].numpy().tobytes()) for i in range(len(PROMPTS))]


def test_chunks_and_batch_mates_change_no_bit(checkpoint):
    token_by_token = run(*build(checkpoint), largest_chunk=1)
    for seed, largest_chunk in enumerate([2, 3, 7, 20, 40, 40, 1000]):
        assert run(*build(checkpoint), seed, largest_chunk) == token_by_token


@pytest.mark.parametrize("threads", [2, 3, 7])
def test_the_thread_count_changes_no_bit(checkpoint, threads):
    assert run(*build(checkpoint, threads)) == run(*build(checkpoint))


def test_the_block_size_changes_no_logit(checkpoint):
    small, large = ([logits for logits, _ in run(*build(checkpoint, block_size=size))] for size in (16, 48))
    assert small == large


@pytest.mark.parametrize("stale", [np.nan, np.inf, 1e30])
def test_what_a_page_held_before_changes_no_bit(checkpoint, stale):
    model, cache = build(checkpoint)
    cache.keys.fill_(stale)
    cache.values.fill_(stale)
    assert run(model, cache) == run(*build(checkpoint))


def test_a_pass_writes_only_the_slots_of_its_own_tokens(tiny):
    model, cache = build(tiny)
    model.forward([Span([1, 2, 3], start=14, pages=[5, 2, 9], wants_logits=False)])
    for written in (cache.keys.abs().sum((1, 2, 3)), cache.values.abs().sum((1, 2, 4))):
        assert written.nonzero().tolist() == [[2, 0], [5, 14], [5, 15]]


def test_logits_outlive_the_next_pass(tiny):
    model, _ = build(tiny)
    first = model.forward([Span([1], 0, [0], True)])
    kept = first.copy()
    model.forward([Span([2], 0, [0], True)])
    assert np.array_equal(first, kept)


def test_engines_can_run_side_by_side_in_one_process(tiny):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda seed: run(*build(tiny, threads=1 + seed % 2), seed, 5), range(8)))
    assert results == [run(*build(tiny))] * 8


def test_one_thread_means_no_helper(tiny):
    before = set(threading.enumerate())
    model, cache = build(tiny)
    run(model, cache)
    assert set(threading.enumerate()) <= before


def test_python_runs_while_a_pass_does(tmp_path):
    """Keys of the first layer without those of the last can only be seen in the middle of the compiled call."""
    model, cache = build(Checkpoint.open(save_tiny_model(tmp_path, num_hidden_layers=8, intermediate_size=4096)))
    keys, span = cache.keys.numpy(), Span([1] * 512, 0, list(range(PAGES)), True)

    def watch_one_pass(pool):
        keys[:] = 0
        running, seen = pool.submit(model.forward, [span]), False
        while not running.done():
            seen |= bool(keys[0, 0, 0, 0, 0]) and not keys[0, -1, 0, 0, 0]
        return seen

    with ThreadPoolExecutor(1) as pool:
        assert any(watch_one_pass(pool) for _ in range(20))


@pytest.mark.parametrize(
    ("span", "named"),
    [
        (Span([VOCAB_SIZE], 0, [0], True), f"token {VOCAB_SIZE}"),
        (Span([-1], 0, [0], True), "token -1"),
        (Span([1], 0, [PAGES], True), f"page {PAGES}"),
        (Span([1, 2], 15, [0], True), "do not fit 1 pages"),
    ],
)
def test_a_span_that_points_outside_memory_is_refused(tiny, span, named):
    with pytest.raises(ValueError, match=named):
        build(tiny)[0].forward([span])


def product(out, x, matrices):
    multiply(out, x, len(x), matrices[0], False, Share(0, 1))


def check_every_value_survives(dtype):
    """Multiplies all the finite 16-bit patterns by the identity. In float32 it takes random values."""
    if dtype == torch.float32:
        matrix = torch.randn(61, 1040, generator=torch.Generator().manual_seed(0))
    else:
        patterns = (torch.arange(65 * 1040) % 2**16).to(torch.int16)
        matrix = patterns.view(dtype).nan_to_num(0, 0, 0).view(65, 1040)
    packed, expected = Packer().pack(stored(matrix)), matrix.float().numpy()
    assert packed.values.dtype == stored(matrix).dtype

    out = np.empty((1040, packed.outputs), np.float32)
    arguments = (out, np.eye(1040, dtype=np.float32), np.array([packed.describe()], MATRIX))
    jit.compile_entry(product, arguments)(*arguments)
    assert np.array_equal(out[:, : len(matrix)].T, expected)
    rows = np.empty_like(expected)
    packed.copy_rows(np.arange(len(matrix)), rows)
    assert np.array_equal(rows, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_packing_loses_nothing(dtype):
    check_every_value_survives(dtype)


@pytest.mark.parametrize("rows", [3, 4, 5, 14])
def test_the_tiles_for_32_registers_change_no_bit(rows):
    generator = torch.Generator().manual_seed(0)
    packed = Packer().pack(stored(torch.randn(9 * LANES, 1040, generator=generator).bfloat16()))
    x, matrices = torch.randn(rows, 1040, generator=generator).numpy(), np.array([packed.describe()], MATRIX)
    narrow, wide = np.full((2, rows, packed.outputs), np.nan, np.float32)
    for out, width in ((narrow, 1), (wide, STREAMS)):
        matrices["width"] = width
        jit.compile_entry(product, (out, x, matrices))(out, x, matrices)
    assert np.array_equal(narrow, wide)


def test_packing_loses_nothing_on_a_processor_with_only_the_baseline_instructions():
    code = (
        "import torch; from tests.engine.test_kernels import check_every_value_survives as check;"
        "check(torch.float16); check(torch.bfloat16); import tests.engine.test_precision as low;"
        "low.check_the_product_reads_8_bits_exactly(); low.check_kv_is_rounded_to_the_nearest_float16()"
    )
    python(code, NUMBA_CPU_NAME="generic")


def test_exp_is_accurate_and_vanishes_for_masked_scores():
    @numba.njit
    def exp(x):
        for index in range(0, len(x), LANES):
            vector.store(x, index, vector.exp(vector.load(x, index)))
        return x

    x = np.linspace(-87, 87, 2**16, dtype=np.float32)
    np.testing.assert_allclose(exp(x.copy()), np.exp(x.astype(np.float64)), rtol=2e-7)
    extremes = exp(np.array([-np.inf, -1e30, -88, 1e30] * 4, np.float32))
    assert extremes[:3].tolist() == [0, 0, 0]
    assert 1e37 < extremes[3] < np.inf


def python(code, **environment):
    root = Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, cwd=root, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def double(x):
    return 2 * x


@pytest.fixture
def compile_afresh(tmp_path, monkeypatch):
    """Compiles as a new process would, and says whether the disk cache served it."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def was_cached():
        compiled = jit._compile_once.__wrapped__(double, (numba.int64,))
        assert compiled(21) == 42
        return bool(compiled.stats.cache_hits)

    return was_cached


def test_the_cache_serves_later_starts_until_any_source_changes(compile_afresh, tmp_path, monkeypatch):
    sources = shutil.copytree(Path(jit.__file__).parent, tmp_path / "sources")
    monkeypatch.setattr(jit, "__file__", str(sources / "jit.py"))
    assert [compile_afresh(), compile_afresh()] == [False, True]
    (sources / "tile.py").write_text("changed")
    assert [compile_afresh(), compile_afresh()] == [False, True]


def test_the_cache_serves_the_same_code_at_another_path(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    hits = []
    for place in ("here", "there"):
        (tmp_path / place).mkdir()
        (source := tmp_path / place / "moved.py").write_text("def twice(number):\n    return 2 * number\n")
        monkeypatch.syspath_prepend(source.parent)
        monkeypatch.delitem(sys.modules, "moved", raising=False)
        hits.append(bool(jit.compile_entry(importlib.import_module("moved").twice, (1,)).stats.cache_hits))
    assert hits == [False, True]


@pytest.mark.parametrize("cache_works", [True, False])
def test_code_that_is_called_by_address_is_compiled_by_another_process_if_it_can_be(tmp_path, monkeypatch, cache_works):
    def call(address, counter):
        jit.call_address(address, counter)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ("cache" if cache_works else "late.py")))
    (tmp_path / "late.py").write_text("def count(counter):\n    counter[0] += 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "late", raising=False)
    count, counter = importlib.import_module("late").count, np.zeros(1)
    numba.njit(call)(jit.compile_address(count, (counter,)), counter)
    assert counter[0] == 1
    assert bool(jit._compile_once(count, (numba.typeof(counter),), by_address=True).stats.cache_hits) == cache_works


def test_a_damaged_cache_is_replaced(compile_afresh, tmp_path):
    compile_afresh()
    (compiled,) = (tmp_path / "cache").rglob("*.nbc")
    compiled.write_bytes(b"damaged")
    assert [compile_afresh(), compile_afresh(), compile_afresh()] == [False, False, True]


def test_a_cache_that_cannot_be_written_is_done_without(compile_afresh, tmp_path):
    (tmp_path / "cache").write_text("a file where the folder should be")
    assert [compile_afresh(), compile_afresh()] == [False, False]


def test_the_support_check_imports_nothing_heavy():
    code = f"import sys, {support.__name__}; print(sorted({{'torch', 'numba'}} & set(sys.modules)))"
    assert python(code) == "[]"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_worker_on_cached_kernels_loads_neither_torch_nor_the_compiler(tiny, dtype):
    need_nixl()
    load_engine(tiny, BuiltinOptions(PAGES, kernels=True, dtype=dtype))
    code = f"""
import sys, pathlib, kvbaton.worker.server, kvbaton_core.kv.factory
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.engine.factory import BuiltinOptions, load_engine
from kvbaton_core.jobs import Job, Sampling
from kvbaton_core.kv.nixl_agent import NixlAgent
engine = load_engine(Checkpoint.open(pathlib.Path("{tiny.folder}")), BuiltinOptions(8, kernels=True, dtype="{dtype}"))
NixlAgent("127.0.0.1", engine.kv_memory.host_regions).close()
engine.add(Job("job", [1, 2, 3], Sampling(2, prompt_logprobs=2), b""))
while engine.step(lambda events: None): pass
print(engine.stats().tokens_generated, {{"torch", "transformers", "numba.np.linalg"}} & set(sys.modules))
"""
    assert python(code) == "2 set()"


def test_the_support_check_says_what_is_in_the_way(monkeypatch):
    assert why_not_kernels(CONFIG, 16) is None
    assert "block size 8" in why_not_kernels(CONFIG, 8)
    assert "head size 24" in why_not_kernels(replace(CONFIG, head_dim=24), 16)
    assert "hidden size 72" in why_not_kernels(replace(CONFIG, hidden_size=72), 16)
    assert "MLP size 100" in why_not_kernels(replace(CONFIG, mlp_size=100), 16)
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    assert "NUMBA_DISABLE_JIT" in why_not_kernels(CONFIG, 16)
    monkeypatch.setattr(support, "find_spec", lambda name: None)
    assert "numba is not installed" in why_not_kernels(CONFIG, 16)
    monkeypatch.setattr(support.platform, "machine", lambda: "s390x")
    assert "s390x" in why_not_kernels(CONFIG, 16)


@pytest.mark.parametrize("trouble", ["import", "compile", "block size", "float16"])
def test_pytorch_takes_over_with_one_warning(tiny, monkeypatch, caplog, trouble):
    def fail(*_):
        raise RuntimeError("cannot compile")

    options = BuiltinOptions(PAGES, kernels=True)
    if trouble == "import":
        monkeypatch.setitem(sys.modules, kernel_model.__name__, None)
    elif trouble == "compile":
        monkeypatch.setattr(kernel_model, "compile_entry", fail)
    else:
        options = replace(options, block_size=4) if trouble == "block size" else replace(options, dtype=trouble)
    with caplog.at_level(logging.WARNING):
        assert isinstance(load_engine(tiny, options).model, TorchModel)
    (warning,) = caplog.messages
    assert trouble in warning
