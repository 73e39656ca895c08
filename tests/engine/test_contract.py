"""What every engine must do. `make test` runs this on the built-in engine, and `make test-vllm` on vLLM.

The one engine plays both parts of a hand-off, under two cache roots so that the second part finds nothing cached.
"""

import asyncio
import re
import threading
from dataclasses import astuple, replace

import numpy as np
import pytest
import torch

from kvbaton_core.engine.grammar import GrammarCompiler
from kvbaton_core.engine.meter import StepMeter
from kvbaton_core.hashing import cache_root, hash_blocks
from kvbaton_core.jobs import MAX_LABEL_IDS, FinishReason, Priority, PromptLogprobs, Recomputed, Refused, Started, Token
from kvbaton_core.kv.memory import PageSpan
from kvbaton_core.kv.page_files import FileSpan
from kvbaton_core.rates import StepRates
from tests.support.engines import (
    BLOCK,
    PAGES,
    STEP_TOKENS,
    assert_scored,
    new_job,
    prompt_of,
    read_kv,
    run_alone,
    run_to_the_end,
    tokens_in,
    write_kv,
)
from tests.support.models import EOS

THREE_CHUNKS = prompt_of(2 * STEP_TOKENS + 21, "contract")
DEMANDING = {
    "max_tokens": 24,
    "temperature": 0.9,
    "seed": 11,
    "presence_penalty": 1.5,
    "frequency_penalty": 0.5,
    "repetition_penalty": 1.3,
    "logit_bias": dict.fromkeys(range(4), 9.0),  # few likely tokens, so that the penalties decide between them
}
PATTERN = "<[a-f]{3}-[0-9]{2}>"
GRAMMAR = {"grammar": f"start: /{PATTERN}/", "stop_token_ids": frozenset({EOS}), "max_tokens": 12, "temperature": 1.5}


@pytest.fixture
def engine(only_engine):
    yield only_engine
    run_to_the_end(only_engine)
    assert (only_engine.stats().active_requests, only_engine.stats().kv_pages_held) == (0, 0)


def prefill(engine, job):
    """The first tokens, and the KV in the chunks in which it became ready."""
    events, chunks, start = [], [], 0
    engine.prefill(job)
    while start < len(job.prompt):
        assert engine.step(events.extend)
        end = table.tokens if (table := engine.page_table(job.id)) else 0
        end -= end % BLOCK if end < len(job.prompt) else 0
        if end > start:
            chunks.append((start, end, read_kv(engine, job, start, end)))
            start = end
    engine.abort(job.id)
    return [event for event in events if isinstance(event, Token)], chunks


def hand_off(engine, prompt, n=1, tamper=lambda chunks: chunks, **sampling):
    """The job, and all its events from the first tokens on."""
    job = new_job(prompt, {choice: [] for choice in range(n)}, **sampling)
    first, chunks = prefill(engine, new_job(prompt, job.choices, **sampling))
    assert engine.reserve(job) == 0
    for chunk in tamper(chunks):
        write_kv(engine, job, *chunk)
    engine.resume(job.id, {token.choice: token.token_id for token in first})
    return job, [replace(token, job_id=job.id) for token in first] + run_to_the_end(engine)


def recomputed(events):
    return sum(event.tokens for event in events if isinstance(event, Recomputed))


def test_greedy_output_equals_transformers(engine, reference):
    assert run_alone(engine, THREE_CHUNKS, max_tokens=40) == [reference.greedy(THREE_CHUNKS, 40)]


def test_cached_pages_that_go_through_a_file_give_the_same_answer(engine, reference, tmp_path):
    engine.add(computed := new_job(THREE_CHUNKS, max_tokens=1))
    run_to_the_end(engine)
    pages = engine.cached_pages(hashes := computed.prompt_hashes(BLOCK))
    memory, end = engine.kv_memory.for_tiers, len(hashes) * BLOCK
    file = FileSpan("store", str(tmp_path / "pages.kv"), hashes, len(hashes))
    asyncio.run(memory.save(PageSpan("", 0, end, pages), file))

    job = new_job(THREE_CHUNKS, max_tokens=8)
    prefix = job.prefix("restore", THREE_CHUNKS[:end], BLOCK, job.prompt_hashes(BLOCK))
    assert (engine.cached_pages(job.prompt_hashes(BLOCK)), engine.reserve(prefix)) == ([], 0)
    asyncio.run(memory.restore(engine.page_table(prefix.id).span(0, end, BLOCK), file))
    engine.commit(prefix.id, end)
    engine.add(job)
    engine.abort(prefix.id)
    events = run_to_the_end(engine)
    assert (events[0].cached_tokens, tokens_in(events, job)) == (end, reference.greedy(THREE_CHUNKS, 8))


def test_prefill_is_chunked_to_keep_the_pace_of_a_stream_until_that_ends(engine, reference, monkeypatch):
    monkeypatch.setattr(engine.pace, "rates", StepRates(base=10, per_token=1))
    monkeypatch.setattr(engine.pace, "growth", 2)
    events, chunks = [], []
    engine.add(stream := new_job(prompt_of(5, "stream"), max_tokens=8))
    while not tokens_in(events, stream):
        engine.step(events.extend)
    engine.add(long := new_job(THREE_CHUNKS, max_tokens=2))
    while not tokens_in(events, long):
        before = engine.stats().prompt_tokens_computed
        engine.step(events.extend)
        chunks.append(engine.stats().prompt_tokens_computed - before)
    events += run_to_the_end(engine)

    assert (chunks[:5], max(chunks)) == ([8] * 5, STEP_TOKENS)
    assert tokens_in(events, long) == reference.greedy(THREE_CHUNKS, 2)
    assert tokens_in(events, stream) == reference.greedy(stream.prompt, 8)


def test_a_warm_up_measures_every_rate_and_leaves_no_trace(engine):
    engine.take_cache_changes()
    assert min(astuple(StepMeter.warm_up(engine).rates)) > 0
    assert (engine.stats().steps, any(engine.take_cache_changes().values())) == (0, False)


def test_kv_can_leave_chunk_by_chunk(engine):
    first, chunks = prefill(engine, new_job(THREE_CHUNKS, max_tokens=5))
    assert [(start, end) for start, end, _ in chunks[:2]] == [(0, BLOCK), (BLOCK, 2 * BLOCK)]
    assert [data.nbytes for _, _, data in chunks] == [
        engine.kv_format.size_bytes(end - start) for start, end, _ in chunks
    ]
    assert [(token.position, token.finish_reason) for token in first] == [(0, None)]


def test_only_the_tokens_of_passes_that_have_ended_are_settled(engine):
    engine.prefill(job := new_job(THREE_CHUNKS, max_tokens=2))
    reached = [0]
    while reached[-1] < len(THREE_CHUNKS) or engine.passes_in_flight:
        engine.step(lambda events: None)
        if reached[-1] < len(THREE_CHUNKS):
            reached.append(min(len(THREE_CHUNKS), reached[-1] + STEP_TOKENS))
        assert engine.page_table(job.id).tokens == reached[-1 - engine.passes_in_flight]
    engine.abort(job.id)


def test_a_page_table_keeps_its_bytes_or_is_revoked_when_pages_run_short(engine):
    engine.add(stream := new_job(prompt_of(BLOCK - 3, "grows"), max_tokens=2 * BLOCK))
    seen, events = [], []
    engine.step(events.extend)
    engine.prefill(job := new_job(prompt_of((PAGES - 2) * BLOCK, "squeezed"), {0: [], 1: []}, max_tokens=2))
    while engine.step(events.extend):
        if (table := engine.page_table(job.id)) and table.tokens >= BLOCK:
            seen.append((table, table.span(0, BLOCK, BLOCK)))
    kept = {asyncio.run(engine.kv_memory.read(span))[0].tobytes() for table, span in seen if not table.revoked}
    assert (len(kept), seen[-1][0].revoked, seen[-1][0].tokens) == (1, False, len(job.prompt))
    engine.abort(job.id)
    assert len(tokens_in(events + run_to_the_end(engine), stream)) == 2 * BLOCK


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("length", [1, BLOCK, len(THREE_CHUNKS)])
def test_a_handoff_keeps_the_seed_and_the_history_and_computes_no_prompt_token(engine, length, n):
    prompt, counts = THREE_CHUNKS[:length], []

    def note_the_count(chunks):
        counts.append(engine.stats().prompt_tokens_computed)
        return chunks

    job, events = hand_off(engine, prompt, n, note_the_count, **DEMANDING)
    assert (counts, recomputed(events)) == ([engine.stats().prompt_tokens_computed], 0)
    assert [tokens_in(events, job, choice) for choice in range(n)] == run_alone(engine, prompt, n, **DEMANDING)
    assert [event.position for event in events if event.choice == 0] == list(range(24))


def test_generated_tokens_do_not_pass_for_prompt(engine):
    greedy = DEMANDING | {"temperature": 0, "repetition_penalty": 1, "presence_penalty": 2, "frequency_penalty": 2}
    (whole,) = run_alone(engine, THREE_CHUNKS, **greedy)
    engine.add(carried_on := new_job(THREE_CHUNKS, {0: whole[:8]}, **greedy))
    events = run_to_the_end(engine)

    assert tokens_in(events, carried_on) == whole[8:] != run_alone(engine, THREE_CHUNKS + whole[:8], **greedy)[0][:16]
    assert recomputed(events) == len(THREE_CHUNKS) + 7


def test_a_seeded_answer_resumes_from_a_cache_hit_that_passes_the_prompt(engine):
    sampling, root = DEMANDING | {"max_tokens": 2 * BLOCK}, b"past the prompt"
    engine.add(job := new_job([1, 2, 3], root=root, **sampling))
    whole = tokens_in(run_to_the_end(engine), job)
    engine.add(again := new_job([1, 2, 3], {0: whole[: BLOCK + 5]}, root, **sampling))
    events = run_to_the_end(engine)
    assert (events[0].cached_tokens, tokens_in(events, again)) == (BLOCK, whole[BLOCK + 5 :])


def test_seeds_and_choices_differ(engine):
    answers = [*run_alone(engine, [1], 2, **DEMANDING), *run_alone(engine, [1], **DEMANDING | {"seed": -1})]
    assert len(set(map(tuple, answers))) == 3


def test_min_tokens_and_logprobs_count_the_first_token(engine, reference):
    sampling = {"max_tokens": 9, "min_tokens": 3, "logit_bias": {7: 100.0}, "stop_token_ids": frozenset({7})}
    job, tokens = hand_off(engine, THREE_CHUNKS, logprobs=2, **sampling)
    ids = tokens_in(tokens, job)
    expected = torch.from_numpy(reference.logits(THREE_CHUNKS + ids[:-1])[-4:]).log_softmax(-1)

    assert [(token.token_id == 7, token.finish_reason) for token in tokens] == [(False, None)] * 3 + [(True, "stop")]
    assert [list(token.top_logprobs) for token in tokens] == expected.topk(2).indices.tolist()
    np.testing.assert_allclose([token.logprob for token in tokens], expected[range(4), ids], atol=1e-3)


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 0.0}, {"top_p": 1e-6}, {"min_p": 1.0}], ids=str)
def test_each_filter_can_leave_only_the_best_token(engine, reference, narrowing):
    assert run_alone(engine, [1], max_tokens=8, temperature=2.0, **narrowing) == [reference.greedy([1], 8)]


@pytest.mark.parametrize("arrived", [0, 1, 2])
def test_kv_that_does_not_arrive_is_a_counted_recompute(engine, arrived):
    job, events = hand_off(engine, THREE_CHUNKS, 2, lambda chunks: chunks[:arrived], **DEMANDING)
    assert [tokens_in(events, job, choice) for choice in (0, 1)] == run_alone(engine, THREE_CHUNKS, 2, **DEMANDING)
    assert 0 <= recomputed(events) - (len(THREE_CHUNKS) - arrived * BLOCK) < BLOCK


def test_the_imported_kv_is_what_the_answer_rests_on(engine):
    def blank_the_last(chunks):
        return [*chunks[:-1], (*chunks[-1][:2], np.zeros_like(chunks[-1][2]))]

    job, events = hand_off(engine, THREE_CHUNKS, tamper=blank_the_last, max_tokens=24)
    assert [tokens_in(events, job)] != run_alone(engine, THREE_CHUNKS, max_tokens=24)


def test_streams_keep_going_while_a_reservation_waits(engine):
    waiting = new_job(THREE_CHUNKS, max_tokens=2)
    assert engine.reserve(waiting) == 0
    assert engine.step(print) is False  # waiting is not work
    assert len(run_alone(engine, [1], max_tokens=5)[0]) == 5
    engine.abort(waiting.id)


def test_a_job_that_waits_for_pages_is_not_work_and_runs_once_they_are_free(engine):
    hog, blocked = (new_job(prompt_of(pages * BLOCK, "wait"), max_tokens=2) for pages in (PAGES - 2, 3))
    engine.reserve(hog)
    engine.add(blocked)
    assert not all(engine.step(print) for _ in range(3))
    engine.abort(hog.id)
    assert len(tokens_in(run_to_the_end(engine), blocked)) == 2


def test_the_cache_is_keyed_as_the_router_keys_it_and_tenants_share_nothing(engine):
    prompt, (ours, theirs) = prompt_of(2 * BLOCK, "keys"), (cache_root("model", tenant) for tenant in "ab")
    engine.take_cache_changes()
    engine.add(job := new_job(prompt, root=ours, max_tokens=BLOCK + 1))
    answer = tokens_in(run_to_the_end(engine), job)
    stored = [block_hash for block_hash, present in engine.take_cache_changes().items() if present]
    assert stored == hash_blocks(ours, prompt + answer[:-1], BLOCK)

    for root, hit in ((ours, 2 * BLOCK), (theirs, 0)):
        job = new_job(prompt, root=root, max_tokens=2)
        assert engine.reserve(job) == hit
        engine.abort(job.id)
        engine.add(new_job(prompt, root=root, max_tokens=1))
        assert run_to_the_end(engine)[0].cached_tokens == hit // 2  # the last token is always computed


def test_a_block_leaves_the_index_with_its_last_copy(engine):
    prompt, root = prompt_of(BLOCK, "copies"), b"copies"
    (block,) = hash_blocks(root, prompt, BLOCK)
    for _ in range(2):  # the second run computes the block again, for the sake of its last token
        engine.add(new_job(prompt, root=root, max_tokens=1))
        run_to_the_end(engine)
    indexed, seen = True, set()
    for seed in range(PAGES + 2):
        run_alone(engine, prompt_of(BLOCK, seed), max_tokens=1)
        indexed = engine.take_cache_changes().get(block, indexed)
        seen.add(indexed)
        if not indexed:
            break
    job = new_job(prompt, root=root, max_tokens=2)
    assert engine.reserve(job) == 0
    engine.abort(job.id)
    assert seen == {True, False}


@pytest.mark.parametrize("steps", [0, 1, 6])
@pytest.mark.parametrize("way_in", ["add", "prefill", "reserve"])
def test_abort_frees_everything_at_any_stage(engine, way_in, steps):
    job = new_job(THREE_CHUNKS, {0: [], 1: []}, max_tokens=50)
    getattr(engine, way_in)(job)
    for _ in range(steps):
        engine.step(lambda events: None)
    assert engine.stats().active_requests == 1
    engine.abort(job.id)
    engine.abort(job.id)
    engine.commit(job.id, BLOCK)
    engine.resume(job.id, {0: 1})
    assert run_to_the_end(engine) == []


def test_aborting_one_choice_leaves_the_other(engine):
    engine.add(job := new_job([1], {0: [], 1: []}, **DEMANDING))
    events = []
    while len(tokens_in(events, job, 0)) < 2:
        engine.step(events.extend)
    engine.abort(job.id, choice=0)
    events += run_to_the_end(engine)
    assert (len(tokens_in(events, job, 0)), tokens_in(events, job, 1)) == (2, run_alone(engine, [1], 2, **DEMANDING)[1])


def test_a_lease_survives_the_eviction_of_everything_else(engine):
    engine.prefill(job := new_job(THREE_CHUNKS, max_tokens=2))
    run_to_the_end(engine)
    before = read_kv(engine, job, 0, len(THREE_CHUNKS))
    run_alone(engine, prompt_of((PAGES - 5) * BLOCK, "flood"), max_tokens=1)
    assert np.array_equal(read_kv(engine, job, 0, len(THREE_CHUNKS)), before)
    engine.abort(job.id)


def test_reservations_are_capped(engine):
    jobs = [new_job(prompt_of(PAGES // 4 * BLOCK - 1, seed), max_tokens=2) for seed in range(3)]
    assert [engine.reserve(job) for job in jobs] == [0, 0, None]
    assert engine.reservations() == {job.id: PAGES // 4 for job in jobs[:2]}
    for job in jobs:
        engine.abort(job.id)


def test_preempted_streams_finish_with_the_same_tokens(engine):
    sampling = DEMANDING | {"max_tokens": 3 * BLOCK}
    jobs = [new_job(prompt_of((PAGES // 2 - 2) * BLOCK, seed), **sampling) for seed in range(2)]
    preemptions = engine.stats().preemptions
    for job in jobs:
        engine.add(job)
    events = run_to_the_end(engine)

    assert engine.stats().preemptions > preemptions
    assert [event.job_id for event in events if isinstance(event, Started)] == [job.id for job in jobs]
    assert [event.finish_reason for event in events if isinstance(event, Token)].count(FinishReason.LENGTH) == 2
    assert [[tokens_in(events, job)] for job in jobs] == [run_alone(engine, job.prompt, **sampling) for job in jobs]


@pytest.mark.parametrize("length", [1, 2, STEP_TOKENS + 1, len(THREE_CHUNKS)])
def test_prompt_logprobs_equal_transformers_whether_the_prompt_is_cached_or_not(engine, reference, length):
    prompt, root = THREE_CHUNKS[:length], f"scored {length}".encode()
    for start, alternatives in ((engine.add, 0), (engine.add, 20), (engine.prefill, 2)):
        start(job := new_job(prompt, {0: [], 1: []}, root, max_tokens=2, prompt_logprobs=alternatives))
        events = run_to_the_end(engine)
        engine.abort(job.id)
        assert_scored(events, job, reference)
        assert [event.cached_tokens for event in events if isinstance(event, Started)] == [0]
        assert [tokens_in(events, job, choice)[0] for choice in (0, 1)] == reference.greedy(prompt, 1) * 2


def test_prompt_logprobs_come_pass_by_pass_and_only_for_the_jobs_that_ask(engine, reference):
    engine.add(stream := new_job([1, 2], max_tokens=12))
    jobs = [new_job(prompt_of(45 + 20 * count, count), max_tokens=2, prompt_logprobs=count) for count in (3, 1)]
    for job in jobs:
        engine.add(job)
    steps = [[]]
    while engine.step(steps[-1].extend):
        steps.append([])

    events = [event for step in steps for event in step]
    for job in jobs:
        assert_scored(events, job, reference)
    scored = [{event.job_id for event in step if isinstance(event, PromptLogprobs)} for step in steps]
    assert [sum(job.id in step for step in scored) for job in (stream, jobs[0])] == [0, 3]
    assert tokens_in(events, stream) == reference.greedy([1, 2], 12)


@pytest.mark.parametrize("chunk", [3, STEP_TOKENS], ids=["in the prompt", "in the answer"])
def test_prompt_logprobs_survive_preemption(engine, reference, monkeypatch, chunk):
    monkeypatch.setattr(engine.pace, "pinned_tokens", chunk)
    engine.reserve(hog := new_job(prompt_of((PAGES - 6) * BLOCK - 1, "hog"), max_tokens=2))  # leaves six pages
    preemptions, events = engine.stats().preemptions, []
    engine.add(stream := new_job(prompt_of(BLOCK - 8, "grows"), max_tokens=BLOCK + 12))
    while not tokens_in(events, stream):
        engine.step(events.extend)
    engine.add(job := new_job(prompt_of(4 * BLOCK - 1, "preempted"), max_tokens=8, prompt_logprobs=2))
    while engine.stats().preemptions == preemptions:
        assert engine.step(events.extend)
    assert bool(tokens_in(events, job)) == (chunk == STEP_TOKENS)
    events += run_to_the_end(engine)
    engine.abort(hog.id)
    assert_scored(events, job, reference)
    assert tokens_in(events, job) == reference.greedy(job.prompt, 8)


def test_a_reservation_uses_its_cache_and_scores_no_prompt(engine):
    job, events = hand_off(engine, THREE_CHUNKS, max_tokens=3, prompt_logprobs=1)
    assert not any(isinstance(event, PromptLogprobs) for event in events)
    assert engine.reserve(replace(job, id="again")) == 3 * BLOCK
    engine.abort("again")


def matches(pattern, tokens):
    return tokens[-1] == EOS and re.fullmatch(pattern, bytes(tokens[:-1]).decode())


def test_a_grammar_resumes_after_a_handoff_and_after_a_move(engine):
    job, events = hand_off(engine, [1, 2, 3], n=2, **GRAMMAR)
    first, second = (tokens_in(events, job, choice) for choice in (0, 1))
    assert matches(PATTERN, first) and matches(PATTERN, second) and first != second

    engine.add(moved := new_job([1, 2, 3], {0: first[:3], 1: second[:-1]}, **GRAMMAR))
    engine.add(free := new_job([1], max_tokens=4))  # in the same batch, and not to be masked
    events = run_to_the_end(engine)
    assert (tokens_in(events, moved, 0), tokens_in(events, moved, 1)) == (first[3:], [EOS])
    assert [tokens_in(events, free)] == run_alone(engine, [1], max_tokens=4)


def test_a_grammar_survives_preemption(engine):
    engine.reserve(hog := new_job(prompt_of((PAGES - 3) * BLOCK - 1, "hog"), max_tokens=2))  # leaves three pages
    jobs = [new_job(prompt_of(BLOCK - 4, seed), **GRAMMAR) for seed in range(2)]
    preemptions = engine.stats().preemptions
    for job in jobs:
        engine.add(job)
    events = run_to_the_end(engine)
    engine.abort(hog.id)
    assert engine.stats().preemptions > preemptions
    assert all(matches(PATTERN, tokens_in(events, job)) for job in jobs)


@pytest.mark.parametrize(
    ("grammar", "generated", "sound"),
    [("start: nothing", [], b""), ('start: "ab"', [ord("x")], b""), ('start: "ab" loop\nloop: loop "c"', [], b"ab")],
    ids=["does not compile", "does not fit the history", "has a dead end"],
)
def test_a_failed_grammar_is_a_refusal_and_never_a_finish(engine, grammar, generated, sound):
    engine.add(job := new_job([1], {0: generated}, **GRAMMAR | {"grammar": grammar}))
    *_, last = events = run_to_the_end(engine)
    assert (type(last), last.unsupported) == (Refused, True)
    assert sound.startswith(bytes(tokens_in(events, job)))


def test_streams_keep_going_while_a_grammar_compiles(engine, monkeypatch):
    compiled, constraints = threading.Event(), GrammarCompiler.constraints
    monkeypatch.setattr(GrammarCompiler, "constraints", lambda *given: compiled.wait(30) and constraints(*given))
    slow, cancelled, plain = (
        new_job([1], {0: [], 1: []}, **GRAMMAR),
        new_job([1], **GRAMMAR),
        new_job([1], max_tokens=3),
    )
    for job in (slow, cancelled, plain):
        engine.add(job)
    assert engine.stats().active_requests == 3
    engine.abort(slow.id, choice=0)
    engine.abort(cancelled.id)
    events = []
    while len(tokens_in(events, plain)) < 3:
        assert engine.step(events.extend)
    assert {event.job_id for event in events} == {plain.id}

    compiled.set()
    events = run_to_the_end(engine)
    assert {(event.job_id, event.choice) for event in events if isinstance(event, Token)} == {(slow.id, 1)}
    assert matches(PATTERN, tokens_in(events, slow, 1))


def test_labels_are_reported_however_unlikely_and_a_neighbour_keeps_its_alternatives(engine, reference):
    expected = torch.tensor(reference.logits([5, 6, 7])[-1]).log_softmax(-1)
    unlikeliest = tuple(expected.argsort()[:MAX_LABEL_IDS].tolist())
    engine.add(decision := new_job([5, 6, 7], max_tokens=1, logprobs=MAX_LABEL_IDS, label_ids=unlikeliest))
    engine.add(neighbour := new_job([5, 6, 7], max_tokens=1, logprobs=3))
    found = {event.job_id: event.top_logprobs for event in run_to_the_end(engine) if isinstance(event, Token)}
    for job, tokens in ((decision, unlikeliest), (neighbour, expected.topk(3).indices.tolist())):
        assert found[job.id] == pytest.approx({token: expected[token].item() for token in tokens}, abs=1e-3)


def test_prompts_with_priority_run_ahead_of_a_long_one_together_and_do_not_starve_it(engine, reference):
    def add_urgent(length):
        engine.add(job := replace(new_job(prompt_of(length, "urgent"), max_tokens=1), priority=Priority.HIGH))
        return job

    prompt, events = prompt_of(6 * STEP_TOKENS, "long"), []
    engine.add(long := new_job(prompt, max_tokens=1))
    engine.add(queued := new_job(prompt, max_tokens=1))
    engine.step(events.extend)
    urgent = [add_urgent(10), add_urgent(12)]
    while not tokens_in(events, urgent[0]):
        engine.step(events.extend)
    assert [bool(tokens_in(events, job)) for job in (*urgent, long, queued)] == [True, True, False, False]
    for _ in range(30):
        add_urgent(STEP_TOKENS)
        engine.step(events.extend)
    assert [tokens_in(events, job) for job in (long, queued)] == [reference.greedy(prompt, 1)] * 2


def test_a_prompt_with_priority_that_lacks_pages_lets_their_holder_finish(engine):
    engine.add(holder := new_job(prompt_of((PAGES - 4) * BLOCK, "holder"), max_tokens=1))
    engine.step(lambda events: None)
    engine.add(
        urgent := replace(new_job(prompt_of((PAGES - 4) * BLOCK, "urgent"), max_tokens=1), priority=Priority.HIGH)
    )
    events = run_to_the_end(engine)
    assert [len(tokens_in(events, job)) for job in (holder, urgent)] == [1, 1]


def add_job(engine, priority, prompt_tokens, name, **sampling):
    engine.add(job := replace(new_job(prompt_of(prompt_tokens, name), **sampling), priority=priority))
    return job


def step_until(engine, events, job, tokens=1):
    while len(tokens_in(events, job)) < tokens:
        assert engine.step(events.extend)


def test_background_work_pauses_for_a_prompt_and_then_gives_the_same_tokens(engine):
    events, sampling = [], DEMANDING | {"max_tokens": 8}
    stream = add_job(engine, Priority.BACKGROUND, 5, "stream", **sampling)
    step_until(engine, events, stream, 2)
    long = add_job(engine, Priority.BACKGROUND, 4 * STEP_TOKENS, "long", max_tokens=1)
    engine.step(events.extend)
    in_flight, before = engine.passes_in_flight, engine.stats().prompt_tokens_computed
    had = len(tokens_in(events, stream))
    chat = add_job(engine, Priority.NORMAL, 3 * STEP_TOKENS, "chat", max_tokens=1)
    for _ in range(3):
        engine.step(events.extend)
    assert engine.stats().prompt_tokens_computed - before == 3 * STEP_TOKENS
    assert len(tokens_in(events, stream)) == had + in_flight
    step_until(engine, events, chat)
    assert not tokens_in(events, long)
    events += run_to_the_end(engine)
    assert [tokens_in(events, stream)] == run_alone(engine, stream.prompt, **sampling)
    assert [tokens_in(events, long)] == run_alone(engine, long.prompt, max_tokens=1)


def test_background_work_shares_a_streams_steps_as_far_as_they_have_time(engine, reference, monkeypatch):
    monkeypatch.setattr(engine.pace, "rates", StepRates(base=36, per_token=1, per_stream=6))
    events, chat = [], add_job(engine, Priority.NORMAL, 5, "chat", max_tokens=12)
    step_until(engine, events, chat)
    first, second = (add_job(engine, Priority.BACKGROUND, 20, seed, max_tokens=14) for seed in ("first", "second"))
    chunks = []
    while len(tokens_in(events, chat)) < 9:
        before = engine.stats().prompt_tokens_computed
        engine.step(events.extend)
        chunks.append(engine.stats().prompt_tokens_computed - before)
    assert chunks == [10, 10, 4, 4, 4, 4, 4, 0]
    assert [len(tokens_in(events, job)) > 1 for job in (first, second)] == [True, False]
    events += run_to_the_end(engine)
    assert [tokens_in(events, job) for job in (first, second)] == [
        reference.greedy(job.prompt, 14) for job in (first, second)
    ]


@pytest.mark.parametrize("is_handed_over", [False, True])
def test_background_work_gives_up_its_pages_and_carries_on_later(engine, reference, is_handed_over):
    events = []
    batch = [add_job(engine, Priority.BACKGROUND, 3, seed, max_tokens=6) for seed in range(5)]
    step_until(engine, events, batch[-1])
    chat = new_job(prompt_of((PAGES - 2) * BLOCK - 1, "chat"), max_tokens=1)
    if is_handed_over:
        assert engine.reserve(chat) == 0
        events += run_to_the_end(engine)
    else:
        engine.add(chat)
        while not any(event.job_id == chat.id for event in events):
            assert engine.step(events.extend)
    assert max(len(tokens_in(events, job)) for job in batch) <= 2
    engine.abort(chat.id)
    events += run_to_the_end(engine)
    assert [tokens_in(events, job) for job in batch] == [reference.greedy(job.prompt, 6) for job in batch]


@pytest.mark.parametrize(("older", "younger"), [("background", "normal"), ("normal", "high")])
def test_the_lower_priority_is_preempted_even_if_it_is_older(engine, older, younger):
    # A reservation in the background takes all but four pages, and holds up nobody.
    ballast = replace(new_job([0] * ((PAGES - 4) * BLOCK - 1), max_tokens=2), priority=Priority.BACKGROUND)
    assert engine.reserve(ballast) == 0
    events, low = [], add_job(engine, Priority(older), BLOCK - 1, "low", max_tokens=BLOCK + 8)
    step_until(engine, events, low, 3)
    high = add_job(engine, Priority(younger), BLOCK - 1, "high", max_tokens=BLOCK + 8)
    events += run_to_the_end(engine)
    engine.abort(ballast.id)
    assert {event.job_id for event in events if isinstance(event, Recomputed)} == {low.id}
    assert [len(tokens_in(events, job)) for job in (low, high)] == [BLOCK + 8] * 2


def test_background_work_evicts_its_own_pages_before_another_jobs_prefix(engine):
    def cached_tokens(priority, seed):
        add_job(engine, priority, 2 * BLOCK + 1, seed, root=b"evicted first", max_tokens=1)
        return next(event.cached_tokens for event in run_to_the_end(engine) if isinstance(event, Started))

    ballast = replace(new_job([0] * ((PAGES - 8) * BLOCK - 1), max_tokens=2), priority=Priority.BACKGROUND)
    assert engine.reserve(ballast) == 0
    assert [cached_tokens(priority, "chat") for priority in (Priority.NORMAL, Priority.BACKGROUND)] == [0, 2 * BLOCK]
    assert [cached_tokens(Priority.BACKGROUND, seed) for seed in (0, 0, 1, 2, 3, 4)] == [0, 2 * BLOCK, 0, 0, 0, 0]
    assert cached_tokens(Priority.NORMAL, "chat") == 2 * BLOCK
    engine.abort(ballast.id)
