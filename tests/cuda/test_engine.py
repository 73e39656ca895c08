"""A whole engine on the GPU's kernels, built as a worker builds it."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from kvbaton_core.engine.builtin.cuda import batch
from kvbaton_core.engine.builtin.cuda import factory as gpu_factory
from kvbaton_core.engine.builtin.cuda.model import CudaModel
from kvbaton_core.engine.builtin.torch_model import TorchModel
from scripts.gpu_check import values
from scripts.gpu_check.device import Device
from scripts.gpu_check.report import report
from tests.engine.test_adapter_models import Case
from tests.engine.test_gpu_check import verdicts
from tests.engine.test_speculation import KINDS, answers
from tests.support.engines import (
    make_engine,
    new_job,
    prompt_of,
    read_kv,
    run_alone,
    run_to_the_end,
    tokens_in,
    write_kv,
)
from tests.support.gpus import DEVICE, HAS_GPU, needs_gpu
from tests.support.models import save_tiny_model
from tests.support.replayed_cuda import ReplayedCuda

GPU = "cuda" if HAS_GPU else "cpu:0"  # the factory takes any name but "cpu" for a GPU


@pytest.fixture
def gpu_engine(monkeypatch):
    """With no GPU, the CPU's tensors and the stand-in for graphs take its place."""
    if not HAS_GPU:
        monkeypatch.setattr(batch, "PIECES", 2)
        monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
        monkeypatch.setattr(gpu_factory, "CudaModel", partial(CudaModel, graph_rows=(2,), cuda=ReplayedCuda()))
        monkeypatch.setattr(CudaModel, "warm_up", lambda model: None)  # the interpreter compiles nothing

    def make(folder, **options):
        engine = make_engine(folder, device=GPU, **options)
        assert isinstance(engine.model, CudaModel)
        return engine

    return make


def test_a_seeded_request_that_is_split_from_a_cpu_gives_the_cpus_own_answer(tmp_path, gpu_engine):
    folder = save_tiny_model(tmp_path, num_attention_heads=2, num_key_value_heads=1)
    prefill, decode = make_engine(folder, kernels=False), gpu_engine(folder)
    prompt, sampling = prompt_of(21, "split"), {"max_tokens": 4, "temperature": 1.5, "top_p": 0.95, "seed": 7}
    assert prefill.kv_format == decode.kv_format

    prefill.prefill(job := new_job(prompt, {0: [], 1: []}, **sampling))
    events = run_to_the_end(prefill)
    assert decode.reserve(job) == 0
    write_kv(decode, job, 0, len(prompt), read_kv(prefill, job, 0, len(prompt)))
    decode.resume(job.id, {choice: tokens_in(events, job, choice)[0] for choice in (0, 1)})
    events += run_to_the_end(decode)
    assert [tokens_in(events, job, choice) for choice in (0, 1)] == run_alone(prefill, prompt, 2, **sampling)


def test_adapters_match_peft_and_only_a_step_with_none_replays_a_graph(tmp_path, gpu_engine, monkeypatch):
    case = Case(tmp_path, num_attention_heads=2, num_key_value_heads=1)
    engine, replayed, replay = gpu_engine(tmp_path), [], CudaModel._replay
    monkeypatch.setattr(CudaModel, "_replay", lambda *args: replayed.append(args[-1]) or replay(*args))
    # The plan moves short spans ahead of long ones, and each row must keep its adapter.
    assert case.errors(engine, chunks=(17, 1), kinds=("usual", "uneven", None)).max() < 3e-4
    assert case.errors(engine, chunks=(1,), kinds=("sparse", None)).max() < 3e-4
    assert not replayed
    assert case.errors(engine, chunks=(1,), kinds=(None, None)).max() < 3e-4
    assert replayed == [2]


def test_if_a_kernel_fails_the_plain_path_takes_over_its_memory(tiny_model, gpu_engine, monkeypatch, caplog):
    def fail(config, weights, cache):
        caches.append(weakref.ref(cache))
        raise RuntimeError("out of shared memory")

    caches = []
    monkeypatch.setattr(gpu_factory, "CudaModel", fail)
    engine = make_engine(tiny_model, device=GPU)
    assert isinstance(engine.model, TorchModel) and [cache() for cache in caches] == [None]
    (warning,) = caplog.messages
    assert "GPU kernels cannot be used" in warning and "out of shared memory" in warning


@needs_gpu
@pytest.mark.parametrize("kind", KINDS)
def test_drafts_and_every_kind_of_sampling_give_the_cpus_answers(tiny_model, gpu_engine, kind):
    jobs = [new_job(prompt_of(length, kind), {0: [], 1: []}, max_tokens=60, **KINDS[kind]) for length in (5, 300)]
    engine = gpu_engine(tiny_model, draft_tokens=5)
    found, wanted = (answers(each, jobs)[0] for each in (engine, make_engine(tiny_model)))
    assert {place: each.token_id for place, each in found.items()} == {p: t.token_id for p, t in wanted.items()}


@needs_gpu
def test_graphs_replay_while_another_thread_copies_pages(tiny_model, gpu_engine):
    engine, prompt = gpu_engine(tiny_model), prompt_of(200, "copies")
    alone = run_alone(engine, prompt, max_tokens=300)
    engine.prefill(parked := new_job(prompt, max_tokens=1))
    run_to_the_end(engine)
    read = partial(read_kv, engine, parked, 0, 192)
    with ThreadPoolExecutor(1) as thread:
        first, copies = read(), [thread.submit(read) for _ in range(300)]
        assert run_alone(engine, prompt, max_tokens=300) == alone
    assert all((each.result() == first).all() for each in copies)


@needs_gpu
@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_prompt_of_100_000_tokens_takes_little_memory(tmp_path, dtype, kernels):
    folder = save_tiny_model(tmp_path, max_position_embeddings=131_072)
    engine = make_engine(folder, device="cuda", dtype=dtype, kernels=kernels, page_count=6400, step_tokens=2048)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert len(run_alone(engine, prompt_of(100_000, "long"), max_tokens=2)[0]) == 2
    assert torch.cuda.max_memory_allocated() - before < 2048 * 100_000 * 2  # one head's scores


async def test_gpu_check_passes_the_engine_and_times_it(monkeypatch, capsys):
    monkeypatch.setattr(batch, "PIECES", batch.PIECES if HAS_GPU else 2)
    assert await report(Device(DEVICE), ["values", "steps"], [])
    assert set(verdicts(capsys.readouterr().out).values()) == {"ok", "info"}


def test_gpu_check_fails_wrong_logits_and_other_noise(monkeypatch):
    errors = [(9e-4, 0), (2e-3, 0), (0.014, 0.01), (0.016, 0.01), (float("nan"), 0.01)]
    assert [values.judge_logits("", *each).verdict for each in errors] == ["ok", "FAILED", "ok", "FAILED", "FAILED"]
    real = values.numpy_noise
    monkeypatch.setattr(values, "numpy_noise", lambda keys, size: real(keys, size).roll(1, 1))
    assert values.check_sampler(Device(DEVICE), 300, 4).verdict == "FAILED"
