import random
from itertools import pairwise
from statistics import mean, stdev

import pytest

from kvbaton.workloads.shapes import BURSTINESS, SHAPES, TURN_SECONDS, Lengths, arrival_times
from kvbaton_core.errors import SetupError


@pytest.mark.parametrize(("name", "variation"), BURSTINESS.items())
def test_arrivals_have_the_rate_and_the_burstiness_asked_for(name, variation):
    gaps = [b - a for a, b in pairwise(arrival_times(5000, 4, variation, seed=1))]
    assert mean(gaps) == pytest.approx(0.25, rel=0.01)
    assert stdev(gaps) / mean(gaps) == pytest.approx(variation, rel=0.1, abs=1e-6)


def test_one_seed_gives_one_pattern_at_every_rate():
    slow, fast, other = (SHAPES["chat"].requests(20, rate, seed) for rate, seed in [(1, 7), (2, 7), (1, 8)])
    assert [request.at for request in slow] == pytest.approx([2 * request.at for request in fast])
    assert slow != other


@pytest.mark.parametrize("text", ["200", "100-300", "exponential:200", "LogNormal:200:0.8"])
def test_lengths_have_the_mean_that_they_name(text):
    lengths, source = Lengths.parse(text, "--input"), random.Random(0)
    assert mean(lengths.draw(source) for _ in range(5000)) == pytest.approx(200, rel=0.05)


@pytest.mark.parametrize("text", ["0", "-5", "300-100", "normal:5", "lognormal:100:99", "9" * 400, ""])
def test_a_bad_length_names_its_flag(text):
    with pytest.raises(SetupError, match="--input should be"):
        Lengths.parse(text, "--input")


def test_a_turn_extends_the_last_answer_after_a_pause():
    requests = SHAPES["turns"].requests(200, rate=1)
    assert {request.input_tokens for request in requests} == {560, 656, 752, 848}
    assert len({request.blocks[:32] for request in requests}) == 1
    turns = [request for request in requests if request.blocks[32] == requests[0].blocks[32]]
    assert len(turns) == 4
    for earlier, later in pairwise(turns):
        assert later.at - earlier.at >= TURN_SECONDS
        assert later.blocks[: (earlier.input_tokens + 48) // 16] == earlier.blocks
