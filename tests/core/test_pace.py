import pytest

from kvbaton_core.rates import Pace, StepRates


@pytest.mark.parametrize(
    ("streams", "waiting", "tokens"),
    [
        pytest.param(0, 0, 500, id="no stream to spare"),
        pytest.param(10, 0, 16, id="under twice the ITL"),
        pytest.param(70, 0, 17, id="near the target, what is left of it"),
        pytest.param(10, 1, 16, id="the same for one prompt"),
        pytest.param(10, 3, 48, id="as much again for each prompt"),
        pytest.param(10, 12, 77, id="flooded, up to the target"),
        pytest.param(90, 12, 20, id="flooded and past the target, still a quarter"),
    ],
)
def test_the_prefill_budget_of_a_step(streams, waiting, tokens):
    pace = Pace(StepRates(base=10, per_token=1, per_stream=1), growth=2, tpot=100)
    assert pace.budget(500, streams, context=0, depth=0, waiting=waiting) == tokens


@pytest.mark.parametrize("depth", [0, 1000, 30_000, 100_000])
@pytest.mark.parametrize("streams", [1, 64, 512])
def test_a_paced_chunk_uses_the_overlap_and_adds_no_more_than_its_allowance(depth, streams):
    rates = StepRates(7e-3, 17e-6, 1e-9, 34e-6, 45e-9, overlap=5e-3)
    tokens = rates.tokens_within(6e-3, depth, streams)
    added = [rates.step(n, n * depth, streams, 0) - rates.decode_step(streams, 0) for n in (tokens - 1, tokens + 2)]
    assert added[0] < 6e-3 < added[1]


@pytest.mark.parametrize(
    ("left", "waiting", "tokens"),
    [
        pytest.param(64, 1, 64, id="within twice the ITL"),
        pytest.param(65, 1, 17, id="any longer"),
        pytest.param(100_000, 1, 17, id="a long prompt"),
        pytest.param(30, 2, 17, id="not in a queue, which would do so at every step"),
    ],
)
def test_near_the_target_a_lone_short_prompt_is_not_cut_up(left, waiting, tokens):
    pace = Pace(StepRates(base=10, per_token=1, per_stream=1), growth=2, tpot=100)
    assert pace.budget(500, streams=70, context=0, depth=0, waiting=waiting, left=left) == tokens
