"""`make gpu-check`, on the CPU: that it runs with torch and numpy alone, and that each of its verdicts can fail."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from kvbaton_core.kv.staging import CudaLane, WholePages
from scripts.gpu_check.device import Device
from scripts.gpu_check.matmul_engine import MatmulEngine, Pass
from scripts.gpu_check.order import NoFinalWait, WaitsForPass
from scripts.gpu_check.report import main, report
from scripts.gpu_check.split import Outcome, judge_split
from scripts.gpu_check.timing import judge_export, judge_import, judge_meter
from tests.support.checkout import ROOT

# Any import from outside the standard library, the checkout and what `pip install torch numpy` brings then fails.
WITH_TORCH_ALONE = """
import importlib.metadata, runpy, sys
allowed = "torch torchgen functorch numpy filelock typing_extensions sympy mpmath networkx jinja2 markupsafe fsspec"
ours = "kvbaton_core scripts tests"
others = set(importlib.metadata.packages_distributions()) - set(allowed.split() + ours.split())
assert {"grpc", "ray", "redis", "xxhash", "google", "pydantic"} <= others
sys.modules.update(dict.fromkeys(others - set(sys.modules) - sys.stdlib_module_names))
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def verdicts(printed):
    return {name: verdict for verdict, name in re.findall(r"^(ok|FAILED|skipped|info) +(.{27}) ", printed, re.M)}


def failed(printed):
    return [name.strip() for name, verdict in verdicts(printed).items() if verdict == "FAILED"]


def test_it_runs_on_the_cpu_with_torch_and_numpy_alone(tmp_path):
    command = [sys.executable, "-c", WITH_TORCH_ALONE, ROOT / "scripts/gpu_check", "--device", "cpu"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    assert list(verdicts(done.stdout).values()) == ["ok"] * 5 + ["info"] * 5 + ["skipped"] * 4
    assert "SAYS NOTHING ABOUT A GPU" in done.stdout
    assert "it needs vLLM, an installed kvbaton, the nixl package" in done.stdout


def test_with_no_gpu_it_says_so_in_one_line():
    command = [sys.executable, ROOT / "scripts/gpu_check"]
    done = subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)

    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    assert "no GPU" in line


@pytest.mark.parametrize(("method", "count"), [("gather", "read"), ("scatter", "written")])
async def test_a_copy_whose_page_numbers_wrap_fails(method, count, monkeypatch, capsys):
    real = getattr(WholePages, method)
    monkeypatch.setattr(WholePages, method, lambda self, pages, *rest: real(self, [page % 64 for page in pages], *rest))

    assert not await report(Device("cpu"), ["copies"], [])

    printed = capsys.readouterr().out
    assert failed(printed) == ["page copies, layers first", "page copies, pages first"]
    assert len(re.findall(rf" [1-9]\d* (?:words )?{count} wrong", printed)) == 2


@pytest.mark.parametrize(
    ("lane", "wait", "failures"),
    [
        (CudaLane, NoFinalWait._wait, ["stream order, read", "stream order, write", "stream order, overlap"]),
        (WaitsForPass, CudaLane._wait, ["stream order, overlap"]),
    ],
    ids=["no lane waits", "a control passes"],
)
async def test_stream_order_fails_if_the_lane_does_or_the_control_does_not(lane, wait, failures, monkeypatch, capsys):
    monkeypatch.setattr(lane, "_wait", wait)

    assert not await report(Device("cpu"), ["order"], [])
    assert failed(capsys.readouterr().out) == failures


def test_an_engine_that_fails_is_reported_and_ends_in_a_failing_status(monkeypatch, capsys):
    def fail(engine):
        raise RuntimeError("a kernel failed")

    monkeypatch.setattr(MatmulEngine, "take_cache_changes", fail)
    monkeypatch.setattr(sys, "argv", ["gpu-check", "--device", "cpu", "--only", "timing"])

    with pytest.raises(SystemExit, match="1"):
        main()
    assert failed(capsys.readouterr().out) == ["timing"]


class At(float):
    """An event that was reached at this many milliseconds."""

    def elapsed_time(self, end):
        return end - self


def passes(durations, gap=0.0, forecast=10.0):
    made, now = [], 0.0
    for duration in durations:
        made.append(Pass(At(now), At(now + duration), 0, forecast / 1000, [], (now + duration) / 1000))
        now += duration + gap
    return made


def test_timings_are_judged_against_their_targets():
    usual = passes([10] * 100)
    inside_and_outside = [
        [judge_export(usual, passes([10] * 100, gap), "") for gap in (0.29, 0.33)],
        [judge_import(usual, passes([10] * 97 + [slow] * 3), "") for slow in (12.4, 12.6)],
        [judge_meter("", passes([10] * 3, forecast=forecast)) for forecast in (10.9, 11.1)],
        [judge_meter("", passes([10] * 3, forecast=forecast)) for forecast in (9.1, 8.9)],
    ]
    assert [[line.verdict for line in lines] for lines in inside_and_outside] == [["ok", "FAILED"]] * 4
    assert Device.timed(SimpleNamespace(is_gpu=True), inside_and_outside[0][1]).verdict == "FAILED"


def test_a_split_request_passes_only_if_its_kv_moved_and_gave_the_same_answer():
    whole = Outcome(list(range(8)), "colocated", 0, 0)
    split = replace(whole, placement="split", transfer_bytes=4096)
    faults = [{"tokens": [*range(7), 0]}, {"placement": "colocated"}, {"transfer_bytes": 0}, {"recomputed": 1}]

    assert judge_split("grpc", whole, split).verdict == "ok"
    assert {judge_split("grpc", whole, replace(split, **fault)).verdict for fault in faults} == {"FAILED"}
    repeating = [replace(outcome, tokens=[7] * 8) for outcome in (whole, split)]
    assert judge_split("grpc", *repeating).verdict == "FAILED"
