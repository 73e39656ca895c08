"""A smoke run of `make bench-startup`."""

import json

import pytest

from tests.benchmarks.running import run_smoke, table_rows

pytestmark = pytest.mark.bench


def test_a_start_and_a_recovery_are_timed(bench_model, tmp_path):
    output = run_smoke("startup", "--model", bench_model, "--output", path := tmp_path / "startup.json")
    (run,) = json.loads(path.read_text())["runs"]
    medians = [float(row[1].split()[0]) for row in table_rows(output)[1:]]
    assert medians == [round(run["this checkout"][figure], 1) for figure in ("ready", "cpu", "recovered")]
    assert min(medians) > 0
