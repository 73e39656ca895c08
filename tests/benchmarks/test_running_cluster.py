"""Smoke runs of the benchmarks that are given a cluster. One in this process starts at once."""

import asyncio
import json
import re

import pytest

from tests.benchmarks.running import run_smoke

pytestmark = pytest.mark.bench
INTENTS = ["apple", "bill", "card", "debit", "exchange", "fee", "gift", "help", "id", "join", "join_late"]


@pytest.fixture
async def run_on_cluster(start_cluster):
    cluster = await start_cluster("prefill", "decode", placement="auto")

    async def run(*arguments):
        return await asyncio.to_thread(run_smoke, *arguments, "--address", cluster.router.record.grpc)

    return run


async def test_overload_finds_the_capacity_and_then_exceeds_it(run_on_cluster):
    output = await run_on_cluster("overload")
    capacity, overloaded = map(float, re.findall(r"([\d.]+) completed/s", output))
    assert capacity > 0
    assert f"The last is {overloaded / max(capacity, overloaded):.0%} of the peak" in output


async def test_decisions_are_timed_against_json(run_on_cluster):
    output = await run_on_cluster("decisions.speed")
    lines = re.findall(r"(noul|choice|score) +(decision|JSON).* (\d+) generated", output)
    assert [line[:2] for line in lines] == [
        (kind, side) for kind in ("noul", "choice", "score") for side in ("decision", "JSON", "JSON")
    ]
    assert all(int(generated) > len('{"answer":}') for _, side, generated in lines if side == "JSON")


async def test_decisions_are_calibrated_on_each_task(run_on_cluster, tmp_path):
    tweets, banking, folder = tmp_path / "tweets.tsv", tmp_path / "banking.csv", tmp_path / "out"
    tweets.write_text("".join(f"{row}\t{row % 7 - 3}\tTweet {row}\n" for row in range(60)))
    banking.write_text("text,category\n" + "".join(f"Text {row},{INTENTS[row % 11]}\n" for row in range(66)))
    output = await run_on_cluster("decisions.calibration", "--tweets", tweets, "--banking", banking, "--out", folder)
    tasks = ["binary", "ordinal", "ten_intents", "all_intents"]
    assert re.findall(r"(?m)^(\w+): .* Temperature", output) == tasks
    assert len(re.findall(r"calibrated +accuracy [\d.]+%", output)) == len(tasks)
    questions = [json.loads((folder / task / "question.json").read_text())[task] for task in tasks[2:]]
    assert [len(question["criteria"]) for question in questions] == [10, 11]


async def test_the_planner_is_set_against_a_live_cluster(run_on_cluster, tmp_path):
    output = await run_on_cluster("planner", "live", "--rate", 20, "--prompt", 32, "--out", folder := tmp_path / "out")
    results = json.loads((folder / "live.json").read_text())
    assert results["smoke"]
    assert [run["placement"] for run in results["runs"]] == ["split", "colocated"]
    assert all(len(run["measured"]) == len(run["simulated"]) == 4 for run in results["runs"])
    assert len(re.findall(r"20 req/s, 4 requests; TTFT [\d,.]+ ms, simulated", output)) == 2
