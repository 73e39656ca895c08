"""How the cluster benchmark chooses its rates, and what it makes of them."""

import asyncio
import time

import pytest

from benchmarks.cluster.gap import PROMPT_TOKENS, time_gap
from benchmarks.cluster.ladder import best_run, goodput, next_rate
from benchmarks.cluster.report import write_report
from benchmarks.cluster.results import Cell, Plan, Results, Run, Setup
from kvbaton.bench.server import Reply
from kvbaton.workloads.outcome import Outcome, summarise
from kvbaton.workloads.workload import Targets
from kvbaton_core.errors import SetupError

SETUP = Setup(model="m", cpu="c", cores=2, seed=0, vllm_replicas=1, vllm_compiled=False)
FIGURES = summarise([Outcome(0, 8, 8, ttft=1, streaming=1)], Targets(3, 1))


def climb(true_goodput, rates=2):
    """A cell that is predicted to serve 1 request a second."""
    cell = Cell(plan=Plan(step_tokens=64, paced=False, goodput=1, busy_seconds=1), requests=20, seed=0, predicted=1)
    while rate := next_rate(cell, rates):
        about = {"began": "", "server": {}, "figures": FIGURES, "generator": {"saturated": False}, "others_cores": 0}
        cell.runs.append(Run(rate=rate, strain=(rate / true_goodput) ** 2, **about))
    return cell


@pytest.mark.parametrize("truth", [0.5, 0.9, 1, 1.9])
def test_a_cell_finds_its_goodput_though_the_prediction_is_off(truth):
    found, closer = goodput(climb(truth)), goodput(climb(truth, rates=6))
    assert found.met <= closer.met <= truth < closer.missed <= found.missed
    assert found.between == pytest.approx(truth)


def test_a_report_claims_no_more_than_its_runs_show_and_results_resume(tmp_path):
    cells = {"auto": climb(1), "colocated": climb(1.9), "split": climb(0.01), "vllm": climb(0.25, rates=6)}
    unsettled = {"auto": climb(100), "colocated": climb(100), "split": climb(1)}
    results = Results(setup=SETUP, cells={"chat": cells, "writing": unsettled, "turns": {"auto": climb(1)}})
    lines = write_report(results, tmp_path).splitlines()
    rows = [[cell.strip() for cell in line.split("|")] for line in lines if ": auto over" in line]
    assert [(row[2].split()[0], row[5]) for row in rows] == [("4.00", "met"), ("0.53", "missed"), ("-", "not settled")]

    results.save(path := tmp_path / "results.json")
    assert Results.open(path, SETUP, resume=True) == results
    with pytest.raises(SetupError, match="its seed was 0, and is now 1"):
        Results.open(path, SETUP.model_copy(update={"seed": 1}), resume=True)


class OneEngine:
    """A long prompt stops every stream during its prefill."""

    def __init__(self):
        self.turn, self.open = asyncio.Lock(), 0

    async def generate(self, prompt, output_tokens, into=None):
        reply, self.open = into or Reply(), self.open + 1
        try:
            for step in range(output_tokens):
                async with self.turn:
                    await asyncio.sleep(0.3 if len(prompt) == PROMPT_TOKENS and not step else 0.002)
                reply.chunk_times.append(time.monotonic())
        finally:
            self.open -= 1
        return reply


async def test_the_worst_itl_is_the_delay_that_a_prefill_causes(tmp_path):
    gap = await time_gap(engine := OneEngine(), 2048, quiet_seconds=0.3)
    assert gap.usual < 0.15 < 0.3 <= gap.worst
    assert engine.open == 0
    assert "| missed |" in write_report(Results(setup=SETUP, gaps={"auto": [gap]}), tmp_path)


def test_results_from_before_vllm_had_a_dtype_resume_in_float32(tmp_path):
    stored = Results(setup=SETUP, cells={"chat": {"vllm": climb(1)}})
    added = {"at_peer_rate": True, "setup": {"vllm_dtype", "instructions"}}
    (path := tmp_path / "results.json").write_text(stored.model_dump_json(exclude=added))
    now = SETUP.model_copy(update={"vllm_dtype": "bfloat16", "instructions": ["AVX2"]})
    assert Results.open(path, now, resume=True, unasked={"vllm_dtype"}) == stored
    with pytest.raises(SetupError, match="its vllm_dtype was float32, and is now bfloat16"):
        Results.open(path, now, resume=True)


@pytest.mark.parametrize(
    ("ttfts", "stale", "expected"),
    [([0.5], 0, ["met"]), ([2], 0, ["missed"]), ([0.5, None], 0, ["missed"]), ([0.5], 0.01, [])],
)
def test_ttfts_are_compared_at_the_highest_rate_that_vllm_holds(tmp_path, ttfts, stale, expected):
    theirs = best_run(cell := climb(1))
    outcomes = [Outcome(0, 8, 8, ttft=ttft, streaming=1) if ttft else Outcome(0, 8, 8, error="full") for ttft in ttfts]
    ours = theirs.model_copy(update={"rate": theirs.rate - stale, "figures": summarise(outcomes, Targets(3, 1))})
    report = write_report(Results(setup=SETUP, cells={"chat": {"vllm": cell}}, at_peer_rate={"chat": ours}), tmp_path)
    assert [line.split("|")[5].strip() for line in report.splitlines() if "p90 TTFT over" in line] == expected
