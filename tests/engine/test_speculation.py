"""Speculation changes how many steps an answer takes, and nothing else."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton_core.engine.lookup import PromptLookup
from kvbaton_core.engine.scheduler import Scheduler
from kvbaton_core.jobs import Drafted, Job, Sampling, Token
from kvbaton_core.rates import StepRates
from tests.support.engines import ScriptedModel, make_engine, new_job, prompt_of, run_to_the_end, tokens_in
from tests.support.models import EOS

FEW = {"logit_bias": dict.fromkeys(b"ab", 30.0)}  # the tiny model copies nothing, but two tokens must repeat
KINDS = {
    "greedy": FEW,
    "seeded": FEW | {"temperature": 1, "top_p": 0.9, "seed": 5, "logprobs": 2},
    "penalties": FEW | {"temperature": 0.7, "frequency_penalty": 0.3, "presence_penalty": 1, "repetition_penalty": 1.1},
    "grammar": {"grammar": "start: /(<[ab]{2}>-){9}/", "temperature": 1, "stop_token_ids": frozenset({EOS})},
    "stop token": FEW | {"stop_token_ids": frozenset(b"b"), "min_tokens": 30},
}
ALMOST_FREE = StepRates(base=1, per_stream=1e-6)
TEXT = prompt_of(90, "speculation")


@pytest.fixture(scope="module")
def plain(tiny_model):
    return make_engine(tiny_model)


def speculating(folder, rates=ALMOST_FREE, **options):
    engine = make_engine(folder, **{"draft_tokens": 5} | options)
    engine.pace.rates = rates
    return engine


def answers(engine, jobs):
    """Every token with all that is reported about it, and how many were drafted and accepted."""
    for job in jobs:
        engine.add(job)
    events = run_to_the_end(engine)
    assert (engine.stats().active_requests, engine.stats().kv_pages_held) == (0, 0)
    tokens = {(e.job_id, e.choice, e.position): replace(e, at=0) for e in events if isinstance(e, Token)}
    drafts = [event for event in events if isinstance(event, Drafted)]
    return tokens, sum(each.tokens for each in drafts), sum(each.accepted for each in drafts)


@pytest.mark.parametrize("kind", KINDS)
def test_the_answer_is_the_same(tiny_model, plain, kind):
    jobs = [new_job(prompt_of(length, kind), {0: [], 1: []}, max_tokens=60, **KINDS[kind]) for length in (5, 32)]
    tokens, drafted, accepted = answers(speculating(tiny_model), jobs)
    assert (tokens, 0, 0) == answers(plain, jobs)
    assert 0 < accepted < drafted


def test_the_answer_is_the_same_in_pytorch(tiny_model, plain):
    jobs = [new_job(prompt_of(length, "torch"), max_tokens=40, **KINDS["penalties"]) for length in (5, 32)]
    tokens, _, accepted = answers(speculating(tiny_model, kernels=False), jobs)
    assert accepted and tokens == answers(plain, jobs)[0]


def test_the_answer_is_the_same_when_pages_run_out(tiny_model, plain):
    engine = speculating(tiny_model, page_count=9)
    jobs = [new_job(prompt_of(20, seed), max_tokens=70, **KINDS["seeded"]) for seed in range(3)]
    tokens, _, accepted = answers(engine, jobs)
    assert accepted and engine.stats().preemptions
    assert tokens == answers(plain, jobs)[0]


def test_rejected_drafts_leave_nothing_in_the_cache(tiny_model, plain):
    engine, first = speculating(tiny_model), new_job(TEXT[:10], max_tokens=70, **KINDS["seeded"])
    engine.add(first)
    second = new_job(
        first.prompt + tokens_in(run_to_the_end(engine), first), root=first.cache_root, max_tokens=4, logprobs=3
    )
    assert answers(engine, [second])[0] == answers(plain, [second])[0]
    assert engine.stats().prompt_tokens_computed == 10 + 16


def scripted(tiny_model, script, rates, streams=1, **sampling):
    engine = speculating(tiny_model, rates)
    engine.model = ScriptedModel(len(TEXT), script)
    jobs = [new_job(TEXT, **{"max_tokens": len(script)} | sampling) for _ in range(streams)]
    return engine, *answers(engine, jobs)


def test_a_copy_takes_a_fraction_of_the_steps_and_drafts_count_as_work(tiny_model):
    engine, tokens, drafted, accepted = scripted(tiny_model, TEXT, StepRates())
    stats = engine.stats()
    assert [token.token_id for token in tokens.values()] == TEXT
    assert stats.steps == len(TEXT) - accepted < len(TEXT) / 4
    assert (stats.work[0], stats.work[2], stats.tokens_recomputed) == (len(TEXT), stats.steps - 1 + drafted, 0)


def test_a_stop_token_among_the_drafts_ends_the_answer(tiny_model):
    stop = next(token for token in TEXT[20:] if TEXT.count(token) == 1)
    _, tokens, _, _ = scripted(tiny_model, TEXT, ALMOST_FREE, stop_token_ids=frozenset({stop}))
    assert [token.token_id for token in tokens.values()] == TEXT[: TEXT.index(stop) + 1]


def test_it_stops_drafting_while_guesses_fail_and_starts_again_when_they_would_not(tiny_model):
    rates = StepRates(base=10, per_stream=1)
    misleading = [token for index in range(60) for token in (TEXT[0], 256 - index)]
    _, _, drafted, accepted = scripted(tiny_model, misleading, rates)
    assert (0 < drafted < 10, accepted) == (True, 0)
    assert scripted(tiny_model, misleading + TEXT, rates)[3] > len(TEXT) / 2


def running(streams, rates):
    """A scheduler whose streams have repeated themselves for long enough to be sure of their guesses."""
    scheduler = Scheduler(1024, 16, 10_000, None, draft_tokens=4)
    scheduler.pace.rates = rates
    for number in range(streams):
        scheduler.reserve(job := Job(str(number), [1, 2, 3] * 10, Sampling(100)))
        scheduler.advance(scheduler.reservation(job.id), len(job.prompt))
        scheduler.resume(job.id, {0: 1})
    return scheduler


@pytest.mark.parametrize(("streams", "drafted"), [(1, 4), (5, 0)])
def test_a_compute_bound_batch_gets_no_drafts(streams, drafted):
    plan = running(streams, StepRates(base=10, per_stream=1)).schedule()
    assert (len(plan.work), sum(len(work.drafts) for work in plan.work)) == (streams, drafted)


def test_a_step_with_prefill_gets_no_drafts():
    scheduler = running(1, ALMOST_FREE)
    scheduler.add(Job("prompt", TEXT, Sampling(1)))
    assert [(work.count, work.drafts) for work in scheduler.schedule().work] == [(1, ()), (len(TEXT), ())]


def test_the_longest_match_wins_and_a_loop_is_continued():
    assert [token for token, _ in PromptLookup([1, 2, 3, 4, 9, 3, 5, 2, 3]).guesses(2)] == [4, 9]
    assert [token for token, _ in PromptLookup([200_000, 0xD800] * 2).guesses(3)] == [200_000, 0xD800, 200_000]
    assert list(PromptLookup([1, 2, 3]).guesses(3)) == []


@settings(max_examples=50)
@given(st.lists(st.integers(0, 2), min_size=1, max_size=60), st.integers(1, 60))
def test_chances_are_probabilities_that_never_rise(tokens, known):
    lookup = PromptLookup(tokens[:known])
    lookup.catch_up(tokens)
    chances = [1, *(chance for _, chance in lookup.guesses(20)), 0]
    assert chances == sorted(chances, reverse=True)
