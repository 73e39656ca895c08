"""A smoke run of `make bench-router`."""

import json

import pytest

from tests.benchmarks.running import run_smoke

pytestmark = pytest.mark.bench


def test_every_cell_is_measured(bench_model, redis_program, tmp_path):
    output = run_smoke("router", "--model", bench_model, "--output", path := tmp_path / "router.json")
    cells = json.loads(path.read_text())["cells"]
    assert all(cell["smoke"] for cell in cells.values())
    figures = {name: cell["figures"] for name, cell in cells.items()}
    assert all(figures["first-token"][api]["median_ms"] > 0 for api in ("http", "grpc"))
    assert all(figures[name][0]["delivered"] > 0 for name in ("http", "grpc", "scale-out"))
    assert [len(rung["routers_busy"]) for rung in figures["scale-out"]] == [1, 2]
    assert len(figures["memory"]["resident_mb"]) == 10
    assert figures["placement"]["median_ms"] > 0
    for line in ("100 streams over grpc", "Memory over 100 requests", "Placing 2,048 tokens among 4 workers"):
        assert line in output
