"""How the engine's benchmark schedules its systems, and what it makes of their rates."""

import json
import sys
from pathlib import Path

import pytest

from benchmarks.engine import __main__ as benchmark
from benchmarks.engine.comparison import is_best_setting, ratio
from benchmarks.engine.conversions import converted
from benchmarks.engine.report import render
from benchmarks.engine.turns import Turns, group, take_turns
from benchmarks.processor import cpu_name
from tests.benchmarks.running import table_rows

SETUP = {"model": "m", "context": 512, "decode_steps": 16, "cpu": cpu_name()}


def timed(workload, known=None, **speeds):
    """The cells of systems with these speeds, on a machine whose own speed swings threefold between rounds."""

    def measure(speed):
        return lambda _, repeat, __: {"rate": speed * (1 + repeat % 3), "tokens": [7]}

    measures = {name: measure(speed) for name, speed in speeds.items()}
    cells = take_turns(measures, workload, Turns("now", 15, 5, 16), known or {})
    return {name: {workload: cell} for name, cell in cells.items()}


def verdicts(cells):
    return [row for row in table_rows(render({"setup": SETUP, "systems": {}, "cells": cells})) if row[4].endswith("x")]


def test_drift_cancels_and_only_a_plainly_slower_peer_stops_early():
    cells = timed("prefill", **{"kvbaton": 12, "openvino-16": 10, "openvino-16-kv8": 9, "llama.cpp-bf16": 5})
    assert [len(row["prefill"]["rates"]) for row in cells.values()] == [15, 15, 15, 2]
    assert verdicts(cells) == [["kvbaton", "prefill", "openvino-16", "1.20x (1.20-1.20)", "1.15x", "met"]]
    assert [is_best_setting(cells, name, "prefill") for name in list(cells)[1:]] == [True, False, True]
    assert is_best_setting(cells, "vllm-eager", "prefill")  # nothing is known against it

    later = timed("prefill", cells, **{"kvbaton": 6, "vllm-eager": 3})
    assert [len(row["prefill"]["rates"]) for row in later.values()] == [2, 2]


@pytest.mark.parametrize(("workload", "peer"), [("decode-1", "llama.cpp-q8_0"), ("decode-16", "openvino-int8")])
def test_with_8_bits_one_stream_is_set_against_llama_cpp_and_a_batch_against_the_best(workload, peer):
    cells = timed(workload, **{"kvbaton-int8": 15, "openvino-int8": 20, "llama.cpp-q8_0": 10})
    assert [row[2] for row in verdicts(cells)] == [peer]
    assert len(cells[peer][workload]["rates"]) == 5


def test_a_noisy_ratio_has_students_interval_and_says_that_it_settles_nothing():
    cells = {"vllm-eager": {"prefill": {"run": "", "rates": [1, 1, 1], "against": [1, 2, 4], "tokens": []}}}
    assert ratio(cells, "vllm-eager", "prefill").interval == pytest.approx((0.357, 11.19), rel=0.01)
    assert verdicts(cells)[0][5] == "met, but the target is inside the interval"


def test_systems_that_do_not_fit_together_each_take_turns_with_kvbaton():
    due = {"kvbaton": [], "openvino-16": ["prefill"], "vllm-eager": ["decode-8"], "llama.cpp-f16": ["decode-1"]}
    due |= {"kvbaton-int8": ["prefill"], "llama.cpp-q8_0": []}
    assert group(due, dict.fromkeys(due, 6), 20) == [
        {"kvbaton": ["prefill", "decode-8"], "openvino-16": ["prefill"], "vllm-eager": ["decode-8"]},
        {"kvbaton": ["decode-1"], "llama.cpp-f16": ["decode-1"]},
        {"kvbaton-int8": ["prefill"]},
    ]


def test_results_without_instructions_or_pairs_resume(bench_model, tmp_path, monkeypatch, capsys):
    rates = {"kvbaton": ("a", [4, 8]), "vllm-compiled": ("a", [2, 4]), "llama.cpp-f16": ("b", [1, 1])}
    cells = {name: {"prefill": {"run": run, "rates": each, "tokens": [1]}} for name, (run, each) in rates.items()}
    stored = {"format_version": 1, "setup": SETUP | {"model": str(bench_model)}, "systems": {}, "cells": cells}
    (path := tmp_path / "engine.json").write_text(json.dumps(stored))
    flags = ["--resume", "--systems", "kvbaton", "--workloads", "prefill", "--output", path, "--model", bench_model]
    monkeypatch.setattr(sys, "argv", ["engine", *map(str, flags)])
    monkeypatch.setattr("os.sched_setaffinity", lambda *_: None)
    monkeypatch.setenv("PYTHONPATH", "")
    benchmark.main()
    assert table_rows(capsys.readouterr().out)[-1][2:4] == ["vllm-compiled", "2.00x (2.00-2.00)"]

    path.write_text(json.dumps(stored | {"setup": stored["setup"] | {"instructions": ["another"]}}))
    with pytest.raises(SystemExit, match="another model or processor"):
        benchmark.main()


def test_a_conversion_is_kept_only_whole_and_only_for_its_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (model := tmp_path / "model").mkdir()
    (weights := model / "model.safetensors").write_text("one")

    def fail(target):
        target.touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        converted(model, "copy", fail)
    assert converted(model, "copy", lambda target: target.write_text("first")).read_text() == "first"
    assert converted(model, "copy", fail).read_text() == "first"
    weights.write_text("another")
    assert converted(model, "copy", Path.touch).read_text() == ""
