"""Smoke runs of `make bench-transfer` and `make bench-handoff`."""

import json

import pytest

from tests.benchmarks.running import need_vllm, run_smoke, table_rows
from tests.support.programs import need_nixl

pytestmark = pytest.mark.bench


def test_each_transport_is_set_against_its_library(bench_model, tmp_path):
    need_nixl()
    output = run_smoke("transfer", "--model", bench_model, "--output", path := tmp_path / "transfer.json")
    cells = json.loads(path.read_text())["cells"]
    assert [row[0] for row in table_rows(output)] == ["Transport", "`grpc`", "`ray`", "`nixl`"]
    for name in ("grpc", "ray", "nixl"):
        assert min(cells[name]["bytes_per_second"] + cells[name]["bare_bytes_per_second"]) > 0
    assert len(cells["hidden"]["hidden"]) == 3


def test_four_ranks_hand_off_with_no_blocking_call(tmp_path):
    path = tmp_path / "handoff.json"
    output = run_smoke("handoff", "--output", path, python=need_vllm() / "bin" / "python")
    figures = json.loads(path.read_text())["layouts"]["70b-grpc"]
    assert ["Blocking calls to the ranks for each prompt", "0", "0"] in table_rows(output)
    assert min(figures[name] for name in ("usual_step_seconds", "idle_bytes_per_second", "importing_steps")) > 0
