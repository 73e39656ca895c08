import random
from dataclasses import replace

import pytest

from kvbaton.planner.cost import attention_pairs
from kvbaton.planner.hardware.catalog import find_model
from kvbaton.planner.hardware.devices import find_device
from kvbaton.planner.hardware.roofline import step_cost
from kvbaton.planner.hardware.shard import MeanLengths
from kvbaton.planner.layout import Parallelism
from kvbaton_core.engine.interface import EngineStats
from kvbaton_core.engine.meter import PassTimer, StepMeter
from kvbaton_core.rates import StepRates

TRUTH = StepRates(0.02, 0.003, 1e-6, 0.004, 3e-6)
GUESS = StepRates(0.025, 0.0022, 3e-7, 0.003, 2e-6, 0.0025)


def prompt_step(source):
    tokens = source.randint(16, 256)
    return 1, tokens, tokens * source.randint(0, 2000), 0, 0


def stream_step(source):
    streams = source.randint(1, 24)
    return 1, 0, 0, streams, streams * source.randint(50, 1500)


def run(meter, source, make_step, count, slowdown=1.0):
    for _ in range(count):
        step = make_step(source)
        for _ in range(1 if step[1] else 5):
            meter.note(step, TRUTH.step(*step[1:]) * slowdown * source.gauss(1, 0.08))


def assert_near_truth(meter, slowdown=1.0):
    assert meter.rates.prompt_token(1000) == pytest.approx(slowdown * TRUTH.prompt_token(1000), rel=0.15)
    assert meter.rates.decode_step(12, 6000) == pytest.approx(slowdown * TRUTH.decode_step(12, 6000), rel=0.15)


@pytest.fixture
def meter():
    meter, source = StepMeter(GUESS), random.Random(0)
    run(meter, source, lambda _: source.choice([prompt_step, stream_step])(source), 200)
    return meter


def test_it_finds_the_true_rates_from_a_poor_guess(meter):
    assert_near_truth(meter)


def test_it_follows_a_machine_that_slows_down_while_it_sees_one_kind_of_step(meter):
    run(meter, random.Random(1), stream_step, 100, slowdown=1.5)
    assert_near_truth(meter, 1.5)


def test_one_stall_moves_it_little(meter):
    meter.note((1, 0, 0, 1, 100), 30.0)
    assert_near_truth(meter)


@pytest.mark.parametrize(("model", "ranks"), [("llama-3.1-8b", 1), ("llama-3.1-70b", 4)])
def test_on_a_gpu_it_finds_the_prefill_that_the_weights_read_hides(model, ranks):
    cost, source = (
        step_cost(find_model(model), find_device("h100"), Parallelism(ranks), MeanLengths()),
        random.Random(0),
    )
    first = cost.rates(1024)
    meter = StepMeter(replace(first, overlap=first.base / 10))
    for _ in range(100):
        tokens = 2 ** source.randint(8, 13)
        for step in [(tokens, attention_pairs(0, tokens), 0, 0), *[(0, 0, 1, tokens)] * source.randint(1, 30)]:
            meter.note((1, *step), cost.seconds(*step) * source.gauss(1, 0.03))
    steps = [(2**power, attention_pairs(0, 2**power), 0, 0) for power in range(8, 14)]
    assert [meter.rates.step(*step) / cost.seconds(*step) for step in steps] == pytest.approx([1] * 6, abs=0.1)


def test_a_pass_is_timed_to_the_step_that_collects_it_and_from_the_end_of_the_one_before():
    timer, stats = PassTimer(), [EngineStats(steps=count, work=(100 * count, 0, 0, 0)) for count in range(4)]
    one_pass = (1, 100, 0, 0, 0)
    timer.note_launch(stats[0], stats[1], at=0)
    assert timer.collect(in_flight=1, now=7) is None
    timer.note_launch(stats[1], stats[2], at=7)
    assert timer.collect(in_flight=1, now=62) == (one_pass, 62)
    timer.note_launch(stats[2], stats[2], at=63)  # a step that only collects
    assert timer.collect(in_flight=0, now=124) == (one_pass, 62)
    timer.note_launch(stats[2], stats[3], at=500)  # after an idle spell
    assert timer.collect(in_flight=0, now=562) == (one_pass, 62)
