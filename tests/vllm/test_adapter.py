"""Parts of the adapter that depend on how vLLM queues requests, describes its cache and reads its environment."""

import os
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from kvbaton_core.engine.options import VllmOptions
from kvbaton_core.engine.vllm.factory import prepare_environment
from kvbaton_core.jobs import Priority, Token
from kvbaton_core.rates import StepRates
from kvbaton_core.rpc.peers import Peering
from tests.support.engines import BLOCK, STEP_TOKENS, assert_scored, new_job, prompt_of, run_to_the_end, tokens_in


@pytest.fixture
def engine(only_engine):
    """It also sets the environment, which has to come before any import of vLLM."""
    yield only_engine
    run_to_the_end(only_engine)
    assert only_engine.stats().kv_pages_held == 0


def resume(engine, length, arrived, priority=Priority.NORMAL):
    """Returns a job that has been handed over. Its tokens do not matter here, so its pages are left as found."""
    job = replace(new_job(prompt_of(length, "resumed"), max_tokens=4), priority=priority)
    engine.reserve(job)
    engine.commit(job.id, arrived)
    engine.resume(job.id, {0: 1})
    return job


def step(engine):
    """Returns the events of one step, and the prompt tokens that it computed."""
    events, before = [], engine.stats().prompt_tokens_computed
    engine.step(events.extend)
    return events, engine.stats().prompt_tokens_computed - before


def start_a_long_prompt(engine):
    engine.add(new_job(prompt_of(4 * STEP_TOKENS, "long"), max_tokens=1))
    assert step(engine)[1] == STEP_TOKENS


def resume_two_choices(engine):
    engine.reserve(job := new_job(prompt_of(5, "forked"), {0: [], 1: []}, max_tokens=4))
    engine.commit(job.id, 5)
    engine.resume(job.id, {0: 1, 1: 2})
    return job


def test_a_choice_that_the_cache_lets_go_first_waits_for_the_prompt_logprobs(engine, reference, monkeypatch):
    prompt = prompt_of(3 * BLOCK + 1, "overtaken")
    engine.add(new_job(prompt, root=b"overtaken", max_tokens=1))
    run_to_the_end(engine)
    monkeypatch.setattr(engine._scheduler.scheduler_config, "long_prefill_token_threshold", 10)
    engine.add(job := new_job(prompt, {0: [], 1: []}, b"overtaken", max_tokens=4, prompt_logprobs=1))
    events = run_to_the_end(engine)
    assert_scored(events, job, reference)
    assert [event.choice for event in events if isinstance(event, Token)] == [1] * 4 + [0] * 4


def test_logits_are_made_for_a_few_prompt_tokens_at_a_time(engine, reference, monkeypatch):
    model, rows = engine._core.model_executor.driver_worker.model_runner.model, []
    monkeypatch.setattr("kvbaton_core.engine.vllm.prompt_logprobs.MAX_SCORED_ROWS", 7)
    head = model.compute_logits
    monkeypatch.setattr(model, "compute_logits", lambda hidden: rows.append(len(hidden)) or head(hidden))
    engine.add(job := new_job(prompt_of(2 * STEP_TOKENS, "rows"), max_tokens=1, prompt_logprobs=1))
    assert_scored(run_to_the_end(engine), job, reference)
    assert max(rows) == 7


def test_a_failed_copy_for_a_choice_fails_the_engine_before_any_token(engine, monkeypatch):
    monkeypatch.setattr("kvbaton_core.engine.vllm.rank.copy_kv_cache_blocks_inplace", lambda *_: 1 / 0)
    job, events = resume_two_choices(engine), []
    with pytest.raises(ZeroDivisionError):
        engine.step(events.extend)
    engine.abort(job.id)
    assert events == []


@pytest.mark.parametrize("steps", [0, 1])
def test_an_abort_waits_for_the_device_only_while_a_copy_may_still_be_queued(engine, monkeypatch, steps):
    held_at_each_wait = []
    monkeypatch.setattr(
        "kvbaton_core.engine.vllm.rank.RankExtension.kvbaton_wait_for_device",
        lambda _: held_at_each_wait.append(engine.stats().kv_pages_held),
    )
    job = resume_two_choices(engine)
    for _ in range(steps):
        step(engine)
    engine.abort(job.id)
    assert held_at_each_wait == ([] if steps else [2])


def test_a_prompt_keeps_the_pace_of_a_stream_that_has_just_been_handed_over(engine, monkeypatch):
    monkeypatch.setattr(engine.pace, "rates", StepRates(base=10, per_token=1))
    monkeypatch.setattr(engine.pace, "growth", 2)
    start_a_long_prompt(engine)
    stream = resume(engine, 5, arrived=5)
    events, chunk = step(engine)
    assert (len(tokens_in(events, stream)), chunk) == (1, 8)


def test_a_handed_over_job_with_priority_overtakes_a_long_prompt(engine):
    start_a_long_prompt(engine)
    urgent = resume(engine, 5, arrived=5, priority=Priority.HIGH)
    assert tokens_in(step(engine)[0], urgent)


def test_a_prompt_with_priority_overtakes_the_recompute_of_a_failed_transfer(engine):
    slow = resume(engine, 4 * STEP_TOKENS, arrived=BLOCK)
    engine.add(urgent := replace(new_job([1, 2, 3], max_tokens=1), priority=Priority.HIGH))
    assert tokens_in(step(engine)[0], urgent)
    assert len(tokens_in(run_to_the_end(engine), slow)) == 3


def test_background_streams_give_up_their_places_in_a_full_batch(engine, monkeypatch):
    monkeypatch.setattr(engine._scheduler, "max_num_active_reqs", 3)
    for token in range(3):
        engine.add(replace(new_job([token], max_tokens=4), priority=Priority.BACKGROUND))
    step(engine)
    before, chat = engine.stats().preemptions, resume(engine, 5, arrived=5)
    assert tokens_in(step(engine)[0] + step(engine)[0], chat)
    assert engine.stats().preemptions == before + 1


def layout_of(*specs):
    from vllm.v1.kv_cache_interface import KVCacheGroupSpec

    from kvbaton_core.engine.vllm.cache_layout import CacheLayout

    groups = [KVCacheGroupSpec(["layer"], spec) for spec in specs]
    return CacheLayout(SimpleNamespace(kv_cache_groups=groups, needs_kv_cache_zeroing=False, kv_cache_layout="LBHNC"))


def spec_of(kind, **own):
    from vllm.v1 import kv_cache_interface

    return getattr(kv_cache_interface, kind)(block_size=16, num_kv_heads=1, head_size=64, dtype=torch.float32, **own)


@pytest.mark.parametrize("direct", [False, True])
def test_a_kind_of_full_attention_that_drops_pages_is_not_moved(engine, direct):
    assert layout_of(spec_of("FullAttentionSpec")).why_immovable(direct) == ""
    assert layout_of(spec_of("RSWASpec", rswa_window=64)).why_immovable(direct) == "its cache is of the kind RSWASpec"


def test_a_block_is_indexed_while_every_group_of_full_attention_holds_it(engine):
    from vllm.distributed.kv_events import BlockRemoved, BlockStored

    from kvbaton_core.engine.vllm.cache_events import CacheEvents

    full, sliding = spec_of("FullAttentionSpec"), spec_of("SlidingWindowSpec", sliding_window=32)
    events = CacheEvents(layout_of(sliding, full, full).indexed_groups)

    def changes(stored=(), removed=()):
        events.note([BlockStored([b"a"], None, [], 16, None, None, None, group_idx=group) for group in stored])
        events.note([BlockRemoved([b"a"], None, group) for group in removed])
        return events.take_changes()

    assert changes(stored=[0, 1]) == {}
    assert changes(stored=[2]) == {b"a": True}
    assert (changes(removed=[0]), events.block_count) == ({}, 1)
    assert (changes(stored=[0], removed=[1]), events.block_count) == ({b"a": False}, 0)


def test_a_pull_that_may_have_ended_early_in_a_long_step_is_not_timed(engine):
    from kvbaton_core.engine.vllm.nixl_rank import RankReport

    reports = [RankReport("pull", False, 0, last_seen_running, ended=30) for last_seen_running in (None, 1, 20)]
    assert [report.well_timed for report in reports] == [True, False, True]


def test_on_a_gpu_vllm_shows_its_warnings_picks_its_threads_and_keeps_cuda_for_nixl(monkeypatch):
    def environment(**options):
        monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": "1"})  # as Ray sets it
        prepare_environment(VllmOptions({}, direct=True, peering=Peering("", kv_host="127.0.0.2"), **options))
        names = ("VLLM_LOGGING_LEVEL", "OMP_NUM_THREADS", "UCX_TLS", "VLLM_NIXL_SIDE_CHANNEL_HOST")
        return [os.environ.get(name) for name in names]

    assert environment(on_gpu=True, threads=None) == ["WARNING", None, "sm,self,cuda_ipc,cuda_copy", "127.0.0.2"]
    assert environment(threads=4) == ["ERROR", "4", "sm,self", "127.0.0.2"]
