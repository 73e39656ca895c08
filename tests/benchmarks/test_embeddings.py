"""A smoke run of `make bench-embeddings`."""

import json

import pytest

from tests.benchmarks.running import run_smoke, table_rows
from tests.support.embeddings import MINILM
from tests.support.models import downloaded

pytestmark = pytest.mark.bench


def test_a_default_cluster_is_timed_against_encode_and_gives_its_vectors(tmp_path):
    output = run_smoke("embeddings", "--model", downloaded(MINILM), "--output", path := tmp_path / "embeddings.json")
    workloads = json.loads(path.read_text())["workloads"]
    assert [row[0] for row in table_rows(output)[1:]] == list(workloads) == ["Paragraphs", "Sentences"]
    for row, result in zip(table_rows(output)[1:], workloads.values(), strict=True):
        (run,) = result["runs"]
        ratio = run["encode"]["seconds"] / run["kvbaton"]["seconds"]
        assert float(row[4].split()[0]) == pytest.approx(ratio, abs=0.006)
        assert result["difference"] < 1e-3
