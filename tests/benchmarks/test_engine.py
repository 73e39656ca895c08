"""Smoke runs of `make bench-engine` and `make bench-decoding`."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.engine.perplexity import TEXT
from benchmarks.engine.workload import CONTEXT, DECODE_STEPS, WORKLOADS, prompt_for
from tests.benchmarks.running import need_vllm, run_smoke, table_rows
from tests.support.models import BOS, Reference

pytestmark = pytest.mark.bench


def test_the_engine_and_its_peer_are_timed_on_the_same_work(bench_model, tmp_path):
    # Said to be in float32, so that `auto` is too on any processor, and the tokens can be held to transformers'.
    bench_model = shutil.copytree(bench_model, tmp_path / "model")
    config = bench_model / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": "float32"}))
    systems, path = ["kvbaton", "vllm-eager"], tmp_path / "engine.json"
    output = run_smoke(
        "engine", "--model", bench_model, "--systems", *systems, "--peers", need_vllm(), "--output", path
    )
    results = json.loads(path.read_text())
    assert results["setup"]["smoke"]
    expected = Reference(bench_model).greedy(prompt_for(0)[: CONTEXT - DECODE_STEPS], DECODE_STEPS + 1)
    for system in systems:
        cells = results["cells"][system]
        assert list(cells) == list(WORKLOADS)
        assert all(min(cell["rates"]) > 0 for cell in cells.values())
        assert cells["decode-1"]["tokens"] == cells["decode-16"]["tokens"] == expected
    assert [row[1] for row in table_rows(output) if row[2] == "vllm-eager"] == list(WORKLOADS)


def test_speculation_is_timed_on_each_workload(bench_model, tmp_path):
    # With no layer writing to it, the hidden state is the last token's own, and greedy text repeats. Drafts then pay
    # at any step times, where those of a random text pay only on some machines.
    weights = load_file(path := shutil.copytree(bench_model, tmp_path / "repeating") / "model.safetensors")
    silenced = {name: each * 0 for name, each in weights.items() if "o_proj" in name or "down_proj" in name}
    save_file(weights | silenced | {"lm_head.weight": weights["model.embed_tokens.weight"].clone()}, path)
    _, *rows = table_rows(run_smoke("engine.speculation", "--model", path.parent))
    assert len(rows) == 7
    assert all(float(ratio.removesuffix("x")) > 0 for _, _, _, ratio, *_ in rows)
    assert any(int(accepted.split(" of ")[0]) for _, _, _, _, accepted, *_ in rows)  # some draft was accepted


def test_perplexity_is_that_of_transformers(bench_model):
    _, *rows = table_rows(run_smoke("engine.perplexity", "--model", bench_model))
    perplexities = {name: float(perplexity) for name, perplexity, *_ in rows}
    window = [BOS, *TEXT.read_bytes()][:CONTEXT]
    logits = torch.from_numpy(Reference(bench_model).logits(window[:-1]))
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(window[1:])).exp().item()
    assert perplexities["as stored"] == pytest.approx(expected, rel=1e-3)
    assert len(set(perplexities.values())) == 6  # so each precision was really used
