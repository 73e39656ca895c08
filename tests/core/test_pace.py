import pytest

from kvbaton_core.rates import Pace, StepRates


@pytest.mark.parametrize(
    ("streams", "waiting", "tokens"),
    [
        pytest.param(0, 0, 500, id="no stream to spare"),
        pytest.param(10, 0, 16, id="under twice the ITL"),
        pytest.param(70, 0, 16, id="near the target, a quarter of that"),
        pytest.param(10, 12, 75, id="flooded, up to the target"),
    ],
)
def test_the_prefill_budget_of_a_step(streams, waiting, tokens):
    pace = Pace(StepRates(base=10, per_token=1, per_stream=1), growth=2, tpot=100)
    assert pace.budget(500, streams, context=0, depth=0, waiting=waiting) == tokens
