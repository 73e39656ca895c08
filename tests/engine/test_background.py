"""What background jobs get of a step, with the rates of a 70B model on four GPUs and no model at all."""

import pytest

from kvbaton_core.engine.scheduler import Sample, Scheduler
from kvbaton_core.jobs import Job, Priority, Sampling
from kvbaton_core.rates import Pace, StepRates

RATES = StepRates(base=0.007, per_token=6e-5, per_pair=1.5e-9, per_stream=4e-5, per_context_token=2.5e-8, overlap=0.003)
TPOT = 0.05


@pytest.fixture
def scheduler():
    scheduler = Scheduler(40_000, 16, 8192, lambda source, target: None)
    scheduler.pace = Pace(RATES, growth=2, tpot=TPOT)
    return scheduler


def add(scheduler, name, prompt_tokens, priority=Priority.BACKGROUND, max_tokens=10_000):
    scheduler.add(Job(name, [0] * prompt_tokens, Sampling(max_tokens), name.encode(), priority=priority))


def step(scheduler):
    """Returns the tokens that each job got, and the time that the rates give the step."""
    plan = scheduler.schedule()
    chunks = [(work.count, work.sequence.computed) for work in plan.work if not work.sequence.generated_count]
    contexts = [len(work.sequence.tokens) for work in plan.work if work.sequence.generated_count]
    pairs = sum(count * (depth + count / 2) for count, depth in chunks)
    seconds = RATES.step(sum(count for count, _ in chunks), pairs, len(contexts), sum(contexts))
    scheduler.update(plan, {each: Sample(0) for work in plan.work for each in work.samplers})
    return {work.sequence.job.id: work.count for work in plan.work}, seconds


def test_a_long_prompt_on_an_idle_worker_fills_steps_to_the_tpot_target_and_no_further(scheduler):
    add(scheduler, "long", 100_000, max_tokens=1)
    _, *times, _ = (seconds for _, seconds in iter(lambda: step(scheduler), ({}, RATES.base)))
    assert 0.95 * TPOT < min(times) <= max(times) < 1.02 * TPOT


def test_two_hundred_streams_pause_for_a_prompt_and_add_a_quarter_to_its_streams_steps(scheduler):
    for number in range(200):
        add(scheduler, f"batch {number}", 500)
    while len(step(scheduler)[0]) < 200:
        pass
    add(scheduler, "chat", 10_000, Priority.NORMAL, max_tokens=2)
    assert [step(scheduler)[0] for _ in range(2)] == [{"chat": 8192}, {"chat": 10_000 - 8192}]
    shared, seconds = step(scheduler)
    assert list(shared)[:3] == ["chat", "batch 0", "batch 1"]
    assert 1.24 < seconds / RATES.decode_step(1, 10_001) <= 1.25
    assert len(step(scheduler)[0]) == 200
    assert scheduler.stats().preemptions == 0


def test_streams_that_are_near_their_target_share_nothing(scheduler):
    scheduler.pace.tpot = 0.011
    add(scheduler, "chat", 120_000, Priority.NORMAL)
    add(scheduler, "batch", 10)
    assert {name for _ in range(20) for name in step(scheduler)[0]} == {"chat"}


def test_a_stream_whose_step_alone_is_over_the_target_still_runs_on_an_idle_worker(scheduler):
    scheduler.pace = Pace(StepRates(base=0.01, per_token=1, per_stream=1), tpot=TPOT)
    add(scheduler, "slow", 6, max_tokens=3)
    assert [step(scheduler)[0].get("slow") for _ in range(5)] == [4, 2, 1, 1, None]
