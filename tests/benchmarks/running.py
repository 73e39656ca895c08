"""Runs a benchmark as `make` starts it."""

import os
import signal
import subprocess
import sys
import tempfile

from benchmarks.checkout import RESULTS, ROOT
from benchmarks.options import SMOKE_NOTICE
from tests.support.programs import missing

_RUN_SECONDS, _STOP_SECONDS = 480, 60


def run_benchmark(name, *arguments, python=sys.executable):
    """Returns the standard output of `python -m benchmarks.NAME`, which must succeed and leave real results alone.

    PYTHONPATH is unset, as in a fresh clone, so the benchmark's own children have to be told where it is.
    """
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    command, before = [python, "-m", f"benchmarks.{name}", *map(str, arguments)], _real_results()
    # Files, since a pipe would stay open for as long as any child of the benchmark lived.
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=stdout, stderr=stderr)
        try:
            process.wait(_RUN_SECONDS)
        finally:
            _stop(process)
            stdout.seek(0)
            stderr.seek(0)
            print(output := stdout.read(), stderr.read(), sep="\n")  # pytest shows it if the test fails
    assert process.returncode == 0
    assert _real_results() == before
    return output


def run_smoke(name, *arguments, python=sys.executable):
    """The same with `--smoke`, which the output must own up to."""
    output = run_benchmark(name, *arguments, "--smoke", python=python)
    assert output.startswith(SMOKE_NOTICE)
    return output


def table_rows(output):
    """Returns the cells of every Markdown table row, headers included."""
    lines = [line for line in output.splitlines() if line.startswith("|") and line.strip("|- ")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def need_vllm():
    """Returns the environment with vLLM's CPU build."""
    if not (ROOT / ".venv-vllm" / "bin" / "python").exists():
        missing("there is no .venv-vllm; `make .venv-vllm/installed` builds it")
    return ROOT / ".venv-vllm"


def _stop(process):
    """Interrupts it first, so that it stops the servers that it started."""
    process.send_signal(signal.SIGINT)
    try:
        process.wait(_STOP_SECONDS)
    finally:
        process.kill()


def _real_results():
    return {path: path.stat().st_mtime_ns for path in RESULTS.rglob("*")}
