"""Smoke runs of the background benchmark."""

import asyncio
import re

import pytest

from tests.benchmarks.running import run_smoke, table_rows

pytestmark = pytest.mark.bench


async def test_the_same_arrivals_run_alone_and_beside_each_batch(start_cluster):
    cluster = await start_cluster("prefill", "decode", placement="auto")
    output = await asyncio.to_thread(run_smoke, "background", "--address", cluster.router.record.grpc)
    rows = [row[:2] for row in table_rows(output)[1:]]
    assert rows == [["alone", "6"], ["beside a background batch", "6"], ["beside a normal batch", "6"]]
    assert re.search(r"Background work costs -?[\d.]+% \(95% interval ", output)


def test_the_simulated_cluster_gets_batch_work_done():
    output = run_smoke("background", "--simulated", "streams")
    assert re.search(r"A background batch gets [1-9][\d,]* tokens/s beside nothing", output)
