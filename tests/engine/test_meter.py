import random
from dataclasses import astuple

import numpy as np
import pytest

from kvbaton_core.engine.interface import EngineStats
from kvbaton_core.engine.meter import PassTimer, StepMeter
from kvbaton_core.rates import StepRates

TRUTH = StepRates(0.02, 0.003, 1e-6, 0.004, 3e-6)
GUESS = StepRates(0.025, 0.0022, 3e-7, 0.003, 2e-6)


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
            meter.note(step, np.dot(step, astuple(TRUTH)) * slowdown * source.gauss(1, 0.08))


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
