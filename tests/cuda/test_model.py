"""The GPU's model against transformers and the plain path. With no GPU, its graphs are stand-ins."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from triton.runtime.jit import KernelInterface

from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.engine.builtin.config import parse_config
from kvbaton_core.engine.builtin.cuda import batch
from kvbaton_core.engine.builtin.cuda.batch import Plan
from kvbaton_core.engine.builtin.cuda.model import CudaModel
from kvbaton_core.engine.builtin.kv_cache import KvCache
from kvbaton_core.engine.builtin.model import Span
from kvbaton_core.engine.builtin.torch_model import TorchModel
from kvbaton_core.engine.builtin.weights import Weights
from tests.engine.test_models import MODELS
from tests.support.gpus import DEVICE, HAS_GPU, needs_gpu
from tests.support.models import Reference, save_tiny_model
from tests.support.replayed_cuda import Recording, ReplayedCuda

PAGES = 40


def load(folder, dtype=torch.float32, kv_dtype=None, block_size=16, graphs=(), device=DEVICE):
    """Returns both paths, on one cache. It starts as NaN, which spreads from any slot that is used unwritten."""
    checkpoint = Checkpoint.open(folder)
    config = parse_config(checkpoint.config)
    cache = KvCache(config, PAGES, block_size, kv_dtype or dtype, device)
    cache.halves.fill_(255)
    weights = Weights(checkpoint.weight_files, config, dtype, device)
    cuda = torch.cuda if device == "cuda" else ReplayedCuda()
    return CudaModel(config, weights, cache, graphs, cuda), TorchModel(config, weights, cache), cache


def worst_error(folder, ends, **options):
    """Runs a sequence for each list of chunk ends, on shuffled pages. The error is over every token's logits."""
    ours, reference, rng = load(folder, **options)[0], Reference(folder), random.Random(0)
    pages = rng.sample(range(PAGES), PAGES)
    tokens = [rng.choices(range(256), k=each[-1]) for each in ends]
    expected, errors = [reference.logits(each) for each in tokens], []
    for step in range(1, max(map(len, ends))):
        chunks = {index: each[step - 1 : step + 1] for index, each in enumerate(ends) if step < len(each)}
        spans = [Span(tokens[i][a:b], a, pages[i :: len(ends)], True, scored=b - a) for i, (a, b) in chunks.items()]
        wanted = np.concatenate([expected[index][start:end] for index, (start, end) in chunks.items()])
        errors.append(np.abs(ours.forward(spans).float().cpu().numpy() - wanted).max() / wanted.std())
    return np.max(errors)


@pytest.mark.parametrize(
    ("name", "options", "tolerance"),
    [
        ("odd-multiples", {}, 3e-4),
        ("qwen2-sliding", {"block_size": 5}, 3e-4),
        ("attention-bias", {"kv_dtype": torch.float16}, 0.05),
        ("qwen3", {"dtype": torch.float16, "block_size": 48}, 0.05),
        pytest.param("llama3", {"dtype": torch.bfloat16}, 0.4, marks=needs_gpu),  # the interpreter has no bfloat16
    ],
)
def test_logits_match_transformers(tmp_path, name, options, tolerance):
    folder = save_tiny_model(tmp_path, **MODELS[name])
    assert worst_error(folder, [[0, 18, 19], [0, 1, 6]], **options) < tolerance


@pytest.mark.parametrize("window", [None, 70])
def test_contexts_that_are_cut_into_pieces_and_prompts_that_are_not(tmp_path, window, monkeypatch):
    monkeypatch.setattr(batch, "ENOUGH_TILES", 2)
    folder = save_tiny_model(tmp_path, "Mistral", sliding_window=window, num_attention_heads=2, num_key_value_heads=1)
    assert worst_error(folder, [[0, 120, 137, 146], [0, 3, 4]]) < 3e-4


@pytest.fixture
def small(tmp_path, monkeypatch):
    """A model that the interpreter runs quickly, in graphs with little padding."""
    if not HAS_GPU:
        monkeypatch.setattr(batch, "PIECES", 4)
    return save_tiny_model(tmp_path, num_attention_heads=2, num_key_value_heads=1)


def test_graphs_follow_the_batch_as_it_changes(small, monkeypatch):
    replayed, replay = [], CudaModel._replay
    monkeypatch.setattr(CudaModel, "_replay", lambda *args: replayed.append(args[-1]) or replay(*args))
    ends = [[0, 127, 128, 129, 130, 133, 134], [0, 15, 16, 17], [0, 2, 3]]
    assert worst_error(small, ends, graphs=(1, 4)) < 3e-4
    assert replayed == [4, 4, 1, 4, 1]


@pytest.mark.skipif(HAS_GPU, reason="it tests the stand-in")
def test_a_replay_shows_an_input_that_was_not_refreshed(small, monkeypatch):
    real = CudaModel._replay

    def replay_with_new_pages(self, plan, rows):
        graph, inputs = self._graphs[rows]
        self._graphs[rows] = graph, replace(inputs, pages=inputs.pages.clone())
        return real(self, plan, rows)

    monkeypatch.setattr(CudaModel, "_replay", replay_with_new_pages)
    assert not worst_error(small, [[0, 17, 18]], graphs=(1,)) < 0.1


def test_capture_and_padding_write_to_no_page(small):
    ours, _, cache = load(small, graphs=(4,))
    assert cache.keys.isnan().all() and cache.values.isnan().all()
    ours.forward([Span([5, 6], 0, [7], True), Span([5], 0, [9], True)])
    ours.forward([Span([8], 1, [9], True)])  # the rows that held the other sequence are padding now
    for half in (cache.keys.transpose(3, 4), cache.values):
        written = half.isnan().logical_not().any(dim=(1, 2, 4))
        assert written.nonzero().tolist() == [[7, 0], [7, 1], [9, 0], [9, 1]]


def test_each_path_continues_from_the_others_pages(small):
    ours, plain, _ = load(small)
    tokens, pages = list(range(30, 70)), [3, 1, 2]
    plain.forward([Span(tokens[:19], 0, pages, False)])
    assert len(ours.forward([Span(tokens[19:39], 19, pages, False)])) == 0
    (logits,) = plain.forward([Span(tokens[39:], 39, pages, True)])
    np.testing.assert_allclose(logits, Reference(small).logits(tokens)[-1], atol=1e-3)


@pytest.mark.parametrize("graphs", [(), (32,)], ids=["eager", "graph"])
def test_a_step_never_waits_for_the_device_and_its_work_does_not_grow_with_the_batch(tiny_model, graphs, monkeypatch):
    """A tensor on the meta device has no values, so reading one raises, as does a shape that depends on them."""
    launches, counts = [], []
    monkeypatch.setattr(KernelInterface, "__getitem__", lambda kernel, grid: lambda *_, **__: launches.append(grid))
    monkeypatch.setattr(Recording, "replay", lambda graph: None)
    ours, _, _ = load(tiny_model, graphs=graphs, device="meta")
    for streams in (2, 30):
        launches.clear()
        with Recording() as recording:
            ours.forward([Span([1], 20 * index, list(range(PAGES)), True) for index in range(streams)])
        counts.append((len(recording.operations), len(launches)))
    assert counts[0] == counts[1]
    assert counts[0][1] == (0 if graphs else 2 * 3)


def test_no_step_needs_a_kernel_that_the_start_did_not_compile(tiny_model, monkeypatch):
    def launcher(kernel, grid):
        return lambda *args, **constants: variants.add((kernel, *(each is None for each in args), *constants.items()))

    variants = set()
    monkeypatch.setattr(KernelInterface, "__getitem__", launcher)
    ours, _, _ = load(tiny_model, graphs=(1,), device="meta")
    ours.warm_up()
    compiled = variants.copy()
    for count in (2, 17, 100, 2000):
        ours.forward([Span([0] * count, 40, [0] * 128, True), Span([0], 9, [1], True)])
    assert variants == compiled and len(compiled) == 5


@given(st.lists(st.tuples(st.integers(1, 16), st.integers(0, 130_000)), max_size=20), st.sampled_from([1, 2, 16]))
def test_any_plan_of_short_spans_fits_a_graphs_buffers(spans, tile_rows):
    plan = Plan([Span([0] * count, start, [0], True) for count, start in spans], 16, tile_rows, 32)
    tiles, partials = len(plan.short_tiles), plan.partials
    (room := Plan([], 16, tile_rows, 32)).pad(len(plan.rows))
    assert tiles <= len(room.short_tiles) and partials <= room.partials
    assert all(row.partials <= batch.PIECES for row in plan.rows)
