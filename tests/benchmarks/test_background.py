"""Smoke runs of the background benchmark."""

import asyncio
import re

import pytest

from benchmarks.background import live
from kvbaton.workloads.outcome import Outcome
from kvbaton.workloads.workload import Targets
from tests.benchmarks.running import run_smoke, table_rows

pytestmark = pytest.mark.bench


async def test_the_same_arrivals_run_alone_and_beside_each_batch(start_cluster):
    cluster = await start_cluster("prefill", "decode", placement="auto")
    output = await asyncio.to_thread(run_smoke, "background", "--address", cluster.router.record.grpc)
    sides = ["alone", "beside a background batch"]
    cells = [[side, rate, "3"] for rate in ("8.50", "10.00", "11.50") for side in sides]
    assert [row[:3] for row in table_rows(output)[1:]] == [*cells, ["beside a normal batch", "10.00", "3"]]
    assert re.search(r"Background work costs -?[\d.]+% \(95% interval ", output)


def test_the_simulated_cluster_gets_batch_work_done():
    output = run_smoke("background", "--simulated", "streams")
    assert re.search(r"A background batch gets [1-9][\d,]* tokens/s beside nothing", output)


def test_the_cost_is_the_fall_in_the_rate_that_gives_the_same_attainment():
    def turn(load):
        misses = round(1000 / (1 + load**-10))
        return live._Turn([Outcome(0, 1, 1, ttft=2 * (number < misses)) for number in range(1000)], 0)

    cells = {(None, rate): turn(rate) for rate in (0.7, 0.8, 0.9)}
    cells |= {("background", rate): turn(rate / 0.8) for rate in (0.7, 0.8, 0.9)}
    assert live._goodput_cost([cells], Targets(1, 1)) == pytest.approx(0.2, abs=0.005)
