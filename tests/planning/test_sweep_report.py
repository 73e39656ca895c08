import pytest

from kvbaton.bench.sweep import Design, Ratio
from kvbaton.bench.sweep_report import sweep_report
from kvbaton.workloads.outcome import Outcome, summarise
from kvbaton.workloads.shapes import SHAPES
from kvbaton.workloads.workload import Targets
from tests.planning.hardware import kind

RATES, TARGETS = [1, 2], Targets(1, 1)
MISSED, MET = (0.5, 0), (1, 1)


def report(split, colocated):
    """Each layout is given as its attainments at the two rates, for each repeat."""
    ratios, figures = [Ratio(1, 1), Ratio(0, 2)], summarise([Outcome(0, 5, 5, 0.1, 0.1)], TARGETS)
    runs = [
        {"layout": ratio.name, "rate_rps": rate, "repeat": repeat, "generator": {"saturated": False}}
        | dict.fromkeys(("measured", "predicted"), figures | {"attainment": share})
        for ratio, repeats in zip(ratios, (split, colocated), strict=True)
        for repeat, shares in enumerate(repeats)
        for rate, share in zip(RATES, shares, strict=True)
    ]
    design = Design(SHAPES["chat"], TARGETS, 0, ratios, RATES, len(split), 60, kind(), kind())
    setup = {
        "server": {"model": "m", "address": "a", "versions": []},
        "trace": {"mean_input_tokens": 5, "mean_output_tokens": 5},
        "predicted": {ratio.name: 1 for ratio in ratios},
        "price_per_hour": None,
    }
    return sweep_report(design, runs, setup, [])


@pytest.mark.parametrize(
    ("split", "colocated", "verdict", "rank"),
    [
        ([(1, 0.7)], [MISSED], "Cannot tell", "unclear"),
        ([(1, 0.7)], [(1, 0.7)], "Cannot tell", "unclear"),
        ([(1, 0.85), (1, 0)], [(1, 0), (1, 0.8)], "Cannot tell", "unclear"),
        ([MET] * 3, [MET] * 3, "Cannot tell", "unclear"),
        ([(1, 0.7)] * 3, [(1, 0.69)] * 3, "It is a tie", "tie"),
        ([(1, 0.7)] * 3, [MISSED] * 3, "Use 1P + 1D", "behind"),
    ],
    ids=["one repeat", "one equal repeat", "noise", "both met the top rate", "level", "ahead"],
)
def test_l6_a_tie_needs_evidence_as_a_win_does(split, colocated, verdict, rank):
    found = report(split, colocated)
    assert found.verdict[0].startswith(verdict)
    assert [layout["rank"] for layout in found.data["layouts"]] == ["best", rank]
