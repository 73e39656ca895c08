"""A smoke run of `make bench-tiers`."""

import json

import pytest

from tests.benchmarks.running import run_smoke, table_rows

pytestmark = pytest.mark.bench


def test_a_store_is_set_against_no_tier_and_the_planner_against_both(bench_model, tmp_path):
    output = run_smoke("tiers", "--model", bench_model, "--output", path := tmp_path / "tiers.json")
    returning = json.loads(path.read_text())["returning"]
    for figure in ("hit_rate", "predicted_hit_rate"):
        assert returning["store"][figure] > returning["no tier"][figure]
    assert len(table_rows(output)) == 10
