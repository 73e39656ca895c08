"""A smoke run of `make bench-adapters`."""

import pytest

from tests.benchmarks.running import run_smoke, table_rows

pytestmark = pytest.mark.bench


def test_each_kind_of_adapter_is_timed_against_the_base_model(bench_model):
    output = run_smoke("adapters", "--model", bench_model)
    _, (_, base_rate, *_), *rows = table_rows(output)
    assert [name.split(",")[0] for name, *_ in rows] == ["rank 16", "rank 8", "rank 64"]
    for _, rate, ratio, *_ in rows:
        expected = float(rate.split()[0]) / float(base_rate.split()[0])
        assert float(ratio.split("x")[0]) == pytest.approx(expected, abs=0.01)
    assert output.rstrip().endswith((": met.", ": missed."))
