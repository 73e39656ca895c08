"""Smoke runs of the benchmarks that start whole servers: `make bench-cluster` and `make bench-vllm`."""

import json

import pytest

from benchmarks.cluster.results import OURS, Results
from benchmarks.options import SMOKE_NOTICE
from tests.benchmarks.running import need_vllm, run_smoke, table_rows

pytestmark = pytest.mark.bench


def test_each_placement_gets_its_goodput_and_token_gap(bench_model, tmp_path):
    output = run_smoke("cluster", "--model", bench_model, "--systems", *OURS, "--out", folder := tmp_path / "cluster")
    results = Results.model_validate_json((folder / "results.json").read_bytes())
    assert results.setup.smoke
    assert all(SMOKE_NOTICE in (folder / name).read_text() for name in ("results.md", "results.svg"))
    figures = {system: results.cells["chat"][system].runs[0].figures for system in OURS}
    assert [figures[system]["split_share"] for system in ("colocated", "split")] == [0, 1]
    for system in OURS:
        (gap,) = results.gaps[system]
        assert figures[system]["requests"] > figures[system]["failed"] == 0
        assert gap.usual > 0
        assert ["chat", system] in [row[:2] for row in table_rows(output)]


def test_kvbaton_around_vllm_is_set_against_vllm_alone(bench_model, tmp_path):
    python, path = need_vllm() / "bin" / "python", tmp_path / "overhead.json"
    output = run_smoke("vllm_overhead", "--model", bench_model, "--threads", 1, "--output", path, python=python)
    results = json.loads(path.read_text())
    assert results["setup"]["smoke"]
    for workload in ("1 stream", "16 streams"):
        (theirs,), (ours,) = (results["rates"][workload][system] for system in ("vllm serve", "kvbaton"))
        assert f"{workload}: vllm serve {theirs:.1f}" in output
        assert f"; {ours / theirs:.2f}x, target" in output
