"""What every engine must do with LoRA adapters, against PEFT.

A process can hold only one vLLM, and this one has LoRA turned on, so with it this file needs a run of its own.
"""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from kvbaton_core.adapters import Adapter
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.engine.factory import load_engine
from kvbaton_core.engine.options import VllmOptions
from kvbaton_core.jobs import PromptLogprobs, Recomputed, Refused, Token
from tests.engine.test_contract import prefill
from tests.support.adapters import AdaptedReference, save_adapter
from tests.support.engines import (
    BLOCK,
    PAGES,
    STEP_TOKENS,
    TOKEN_BYTES,
    make_small_engine,
    new_job,
    prompt_of,
    run_to_the_end,
    tokens_in,
    write_kv,
)

KINDS = {
    "usual": {"r": 16},
    "uneven": {"r": 3, "rank_pattern": {"k_proj": 9}, "alpha_pattern": {"up_proj": 2}, "use_rslora": True, "std": 0.07},
    "sparse": {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [0], "std": 0.2},
}
PROMPT, ANSWER = prompt_of(STEP_TOKENS + 9, "adapters"), 20
MEAN_ERROR = 1e-4


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return {
        kind: Adapter.open(kind, save_adapter(root / kind, tiny_model, seed, **options), Checkpoint.open(tiny_model))
        for seed, (kind, options) in enumerate(KINDS.items())
    }


@pytest.fixture(scope="module")
def lora_engine(engine_name, tiny_model):
    # With fewer slots than adapters, so that vLLM has to swap them.
    arguments = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 16, "dtype": "float32", "enforce_eager": True}
    arguments |= {"block_size": BLOCK, "max_num_batched_tokens": STEP_TOKENS, "max_num_seqs": STEP_TOKENS}
    arguments |= {"kv_cache_memory_bytes": (PAGES + 1) * BLOCK * TOKEN_BYTES}
    if engine_name == "vllm":
        engine = load_engine(Checkpoint.open(tiny_model), VllmOptions(arguments))
    else:
        engine = make_small_engine(engine_name, tiny_model)
    with closing(engine):
        yield engine


@pytest.fixture
def engine(lora_engine, adapters):
    """It has every adapter, some of them added twice."""
    for adapter in adapters.values():
        lora_engine.add_adapter(adapter, lora_engine.read_adapter(adapter))
    yield lora_engine
    run_to_the_end(lora_engine)
    assert (lora_engine.stats().active_requests, lora_engine.stats().kv_pages_held) == (0, 0)


@pytest.fixture(scope="module")
def job_for(adapters):
    def make(kind, **sampling):
        job = new_job(PROMPT, **{"max_tokens": ANSWER, "logprobs": 0} | sampling)
        return replace(job, adapter=adapters[kind].hash if kind else "")

    return make


@pytest.fixture(scope="module")
def assert_answered(tiny_model, reference, adapters):
    """Checks a job's answer against PEFT's with this kind of adapter, and that no other kind would pass."""
    references = {None: reference} | {
        kind: AdaptedReference(tiny_model, each.folder) for kind, each in adapters.items()
    }

    def check(events, job, kind):
        own = [event for event in events if event.job_id == job.id]
        answer = tokens_in(own, job)
        found = [value for each in own if isinstance(each, PromptLogprobs) for value in each.logprobs]
        found += [each.logprob for each in own if isinstance(each, Token)]
        assert (len(answer), len(found)) == (ANSWER, ANSWER + (len(PROMPT) - 1) * (job.sampling.prompt_logprobs == 0))
        for name, each in references.items():
            rows = each.logprobs(PROMPT + answer)[-len(found) :]
            wanted = rows[range(len(found)), (PROMPT + answer)[-len(found) :]]
            assert (np.abs(found - wanted).mean() < MEAN_ERROR) == (name == kind)
        assert answer == references[kind].greedy(PROMPT, ANSWER)

    return check


@pytest.mark.parametrize("prompt_logprobs", [None, 0])
def test_adapters_and_the_base_model_share_a_batch(
    engine, engine_name, job_for, assert_answered, prompt_logprobs, monkeypatch
):
    if engine_name == "vllm":  # on a GPU, this would write past the end of a prompt's logits
        monkeypatch.setattr("vllm.lora.punica_wrapper.punica_cpu.PunicaWrapperCPU.add_lora_logits", None)
    jobs = [(kind, job_for(kind, prompt_logprobs=prompt_logprobs)) for kind in ("usual", None, *KINDS)]
    for _, job in jobs:
        engine.add(job)
    events, adapters_in_step = [], []
    while engine.step((step := []).extend):
        events += step
        adapters_in_step.append(len({kind for kind, job in jobs if tokens_in(step, job)}))
    assert max(adapters_in_step) >= 3
    for kind, job in jobs:
        assert_answered(events, job, kind)


def test_an_answer_goes_on_after_a_hand_off(engine, job_for, assert_answered):
    prefilled = {kind: prefill(engine, job_for(kind)) for kind in (None, *KINDS)}
    jobs, events = {kind: job_for(kind) for kind in prefilled}, []
    for kind, ((first,), chunks) in prefilled.items():
        assert engine.reserve(jobs[kind]) == 0
        for chunk in chunks:
            write_kv(engine, jobs[kind], *chunk)
        engine.resume(jobs[kind].id, {0: first.token_id})
        events.append(replace(first, job_id=jobs[kind].id))
    events += run_to_the_end(engine)
    assert not any(isinstance(event, Recomputed) for event in events)
    for kind, job in jobs.items():
        assert_answered(events, job, kind)


def test_an_answer_goes_on_after_a_recovery(engine, job_for, assert_answered):
    engine.add(lost := job_for("usual", max_tokens=7))
    before = run_to_the_end(engine)
    engine.add(job := replace(job_for("usual"), choices={0: tokens_in(before, lost)}))
    assert_answered([replace(event, job_id=job.id) for event in before] + run_to_the_end(engine), job, "usual")


@pytest.mark.parametrize("entry", ["add", "prefill"])
def test_a_job_whose_adapter_is_not_loaded_is_refused(engine, job_for, entry):
    job = replace(job_for(None), adapter="never added")
    engine.remove_adapter(job.adapter)
    assert job.adapter not in engine.adapters
    assert engine.reserve(job) is None
    getattr(engine, entry)(job)
    (refusal,) = run_to_the_end(engine)
    assert (type(refusal), refusal.job_id, refusal.unsupported) == (Refused, job.id, False)


def test_a_removed_adapter_serves_the_jobs_that_have_it_and_no_new_one(engine, adapters, job_for, assert_answered):
    adapter, events = adapters["usual"], []
    running, reserved, waiting, late = (job_for("usual") for _ in range(4))
    (first,), chunks = prefill(engine, job_for("usual"))
    engine.add(running)
    while not tokens_in(events, running):
        engine.step(events.extend)
    assert engine.reserve(reserved) == 0
    engine.add(waiting)
    engine.remove_adapter(adapter.hash)
    assert adapter.hash not in engine.adapters

    engine.add(late)
    events += [*run_to_the_end(engine), replace(first, job_id=reserved.id)]
    for chunk in chunks:
        write_kv(engine, reserved, *chunk)
    engine.resume(reserved.id, {0: first.token_id})
    events += run_to_the_end(engine)
    assert [type(event) for event in events if event.job_id == late.id] == [Refused]
    for job in (running, reserved, waiting):
        assert_answered(events, job, "usual")


def test_an_adapter_can_come_back_before_its_last_job_has_ended(engine, adapters, job_for, assert_answered):
    adapter = adapters["uneven"]
    engine.add(earlier := job_for("uneven"))
    engine.remove_adapter(adapter.hash)
    engine.add_adapter(adapter, engine.read_adapter(adapter))
    assert_answered(run_to_the_end(engine), earlier, "uneven")
    engine.add(later := job_for("uneven"))
    assert_answered(run_to_the_end(engine), later, "uneven")
