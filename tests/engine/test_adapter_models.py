"""Adapters on the built-in engine's CPU kernels and PyTorch path. test_adapters.py has what every engine must do."""

import gc
import random
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch

from kvbaton_core.adapters import Adapter
from kvbaton_core.engine.builtin.model import Span
from kvbaton_core.engine.loop import EngineLoop
from kvbaton_core.errors import SetupError
from kvbaton_core.jobs import Drafted
from tests.engine.test_kernels import python
from tests.engine.test_models import MODELS, load, on_cpu_paths
from tests.support.adapters import AdaptedReference, save_adapter
from tests.support.engines import assert_scored, make_engine, new_job, prompt_of, run_to_the_end, tokens_in
from tests.support.models import Reference, save_tiny_model

KINDS = {
    "usual": {"r": 16},
    "uneven": {"r": 3, "rank_pattern": {"k_proj": 21, "down_proj": 40}, "alpha_pattern": {"up_proj": 2}, "std": 0.05},
    "sparse": {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [0], "dtype": torch.bfloat16},
}


class Case:
    """A model with an adapter of each kind. `None` stands for the base model."""

    def __init__(self, folder, **model):
        self.folder, self.adapters = save_tiny_model(folder, **model), {}
        self.references = {None: Reference(folder)}
        for seed, (kind, options) in enumerate(KINDS.items()):
            self.adapters[kind] = Adapter.open(kind, save_adapter(folder / kind, folder, seed, **options))
            self.references[kind] = AdaptedReference(folder, folder / kind)

    def logits(self, engine, chunks=(9, 1, 18, 1), kinds=("usual", "usual", None, "uneven", "sparse", "usual")):
        """Returns the engine's logits and PEFT's for each token of a sequence of each kind, run in mixed batches."""
        weights = {kind: engine.read_adapter(each) for kind, each in self.adapters.items()}
        tokens = [prompt_of(sum(chunks), index) for index in range(len(kinds))]
        rows = [[] for _ in kinds]
        for step in range(len(chunks)):
            sizes, spans = [chunks[(step + index) % len(chunks)] for index in range(len(kinds))], []
            for index, (kind, size, done) in enumerate(zip(kinds, sizes, map(len, rows), strict=True)):
                own, pages = tokens[index][done : done + size], [2 * index, 2 * index + 1]
                spans.append(Span(own, done, pages, True, scored=size, adapter=weights.get(kind)))
            logits = torch.as_tensor(engine.model.forward(spans)).float().cpu()
            for own, part in zip(rows, logits.split(sizes), strict=True):
                own += part.tolist()
        return np.array(rows), np.array([self.references[k].logits(t) for k, t in zip(kinds, tokens, strict=True)])

    def errors(self, engine, **batches):
        """Returns each sequence's mean error, relative to a logit."""
        found, wanted = self.logits(engine, **batches)
        return np.abs(found - wanted).mean((1, 2)) / wanted.std()

    def add_all(self, engine):
        for adapter in self.adapters.values():
            engine.add_adapter(adapter, engine.read_adapter(adapter))
        return engine

    def job(self, kind, prompt, choices=None, **sampling):
        return replace(new_job(prompt, choices, **sampling), adapter=self.adapters[kind].hash if kind else "")


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return Case(tmp_path_factory.mktemp("llama"))


def test_each_adapter_changes_the_logits_far_more_than_the_tests_below_allow(case):
    base, *adapted = (each.logits(prompt_of(29, 0)) for each in case.references.values())
    assert min(np.abs(each - base).mean() for each in adapted) > 0.2 * base.std()


@pytest.mark.parametrize("name", ["odd-multiples", "mistral", "qwen2-sliding", "qwen3"])
def test_logits_match_peft_in_each_family(tmp_path, name):
    case = Case(tmp_path, **MODELS[name])
    for kernels in (True, False):
        assert case.errors(load(tmp_path, kernels=kernels)).max() < 3e-5


@pytest.mark.parametrize(
    "options",
    [
        {"kernels": True, "dtype": "bfloat16"},
        {"kernels": True, "int8": True},
        {"kernels": True, "int8": True, "dtype": "bfloat16"},
        {"dtype": "bfloat16"},
        {"dtype": "float16"},
    ],
    ids=str,
)
def test_logits_stay_near_peft_in_lower_precision(case, options):
    assert case.errors(load(case.folder, **options)).max() < 0.08


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_chunks_batch_mates_and_threads_change_no_bit(case, dtype):
    def logits(threads, **batches):
        return case.logits(load(case.folder, kernels=True, dtype=dtype, threads=threads), **batches)[0]

    alone = logits(1, chunks=[1] * 29, kinds=["usual"])
    usual = logits(1)
    assert np.array_equal(usual[:1], alone)
    assert np.array_equal(usual, logits(3, chunks=[2, 27]))


@on_cpu_paths
def test_tokens_equal_peft_through_chunks_preemption_drafts_and_forks(case, kernels):
    engine = case.add_all(make_engine(case.folder, kernels=kernels, page_count=14, step_tokens=13, draft_tokens=4))
    engine.pace.rates = replace(engine.pace.rates, base=1.0)  # drafts then cost nothing
    prompt = random.Random(0).choices(range(256), k=30)
    jobs = {kind: case.job(kind, prompt, {0: [], 1: []}, max_tokens=40) for kind in case.references}
    for job in jobs.values():
        engine.add(job)
    events = run_to_the_end(engine)
    for kind, job in jobs.items():
        assert [tokens_in(events, job, choice) for choice in (0, 1)] == [case.references[kind].greedy(prompt, 40)] * 2
    assert engine.stats().preemptions
    assert {each.job_id for each in events if isinstance(each, Drafted)} - {jobs[None].id}


@on_cpu_paths
def test_prompt_logprobs_equal_peft_in_a_mixed_batch(case, kernels):
    engine = case.add_all(make_engine(case.folder, kernels=kernels, step_tokens=25))
    jobs = {kind: case.job(kind, prompt_of(19, kind), max_tokens=1, prompt_logprobs=2) for kind in case.references}
    for job in jobs.values():
        engine.add(job)
    events = run_to_the_end(engine)
    for kind, job in jobs.items():
        assert_scored(events, job, case.references[kind])


def test_a_removed_adapter_is_freed_with_its_last_job_even_one_that_awaits_its_grammar(case):
    engine, adapter = make_engine(case.folder), case.adapters["usual"]
    engine.add_adapter(adapter, weights := engine.read_adapter(adapter))
    memory = weakref.ref(weights.updates)
    del weights
    engine.add(job := case.job("usual", prompt_of(5, "freed"), max_tokens=3, grammar="start: /[a-f]{9}/"))
    reserved = case.job("usual", prompt_of(5, "reserved"), max_tokens=3)
    assert engine.reserve(reserved) == 0
    engine.remove_adapter(adapter.hash)
    assert len(tokens_in(run_to_the_end(engine), job)) == 3
    gc.collect()
    assert memory() is not None
    engine.abort(reserved.id)
    run_to_the_end(engine)
    assert memory() is None


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("model.layers.2.mlp.up_proj", "layers.2.mlp.up_proj, which is not a projection"),
        ("model.layers.0.mlp.gate", "mlp.gate, which is not a projection"),
        ("model.vision.layers.0.mlp.up_proj", "vision.layers.0.mlp.up_proj, which is not a projection"),
        ("model.layers.0.mlp.down_proj", r"shape \(96, 64\), and the model's is \(64, 96\)"),
    ],
)
def test_a_module_that_the_engine_would_not_apply_is_refused_by_name(case, name, cause):
    adapter = case.adapters["usual"]
    with pytest.raises(SetupError, match=cause):
        make_engine(case.folder).read_adapter(
            replace(adapter, modules={name: adapter.modules["model.layers.0.mlp.up_proj"]})
        )


async def test_the_loop_adds_and_removes_an_adapter_and_outlives_a_failure(case, monkeypatch):
    def refuse(adapter, weights):
        raise SetupError("no slot is free")

    loop, adapter = await EngineLoop.start(lambda: make_engine(case.folder)), case.adapters["usual"]
    job = case.job("usual", [1, 2], max_tokens=1)
    with monkeypatch.context() as patch, pytest.raises(SetupError, match="no slot is free"):
        patch.setattr(loop.engine, "add_adapter", refuse)
        await loop.add_adapter(adapter)
    refusal = loop.refusal(job, 1)
    assert "adapter" in refusal.reason and not refusal.unsupported
    await loop.add_adapter(adapter)
    assert loop.refusal(job, 1) is None
    await loop.remove_adapter(adapter.hash)
    assert loop.refusal(job, 1) == refusal
    await loop.stop()


def test_only_reading_an_adapter_compiles_for_it_and_nothing_imports_torch(case):
    code = f"""
import sys, pathlib
from kvbaton_core.adapters import Adapter
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.engine.builtin.cpu.jit import _compile_once
from kvbaton_core.engine.factory import BuiltinOptions, load_engine
from kvbaton_core.jobs import Job, Sampling
folder = pathlib.Path("{case.folder}")
engine = load_engine(Checkpoint.open(folder), BuiltinOptions(8, kernels=True))
adapter = Adapter.open("", folder / "usual")
counts = [_compile_once.cache_info().misses]
engine.add_adapter(adapter, engine.read_adapter(adapter))
counts.append(_compile_once.cache_info().misses)
engine.add(Job("job", [1, 2, 3], Sampling(2), adapter=adapter.hash))
while engine.step(lambda events: None): pass
print(*counts, _compile_once.cache_info().misses, engine.stats().tokens_generated, "torch" in sys.modules)
"""
    assert python(code) == "1 2 2 2 False"
