"""Times `kvbaton serve` until it is ready, and then until a killed worker's replacement has started.

The model and the kernels are cached, by a first start that is not counted.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path

import psutil

from benchmarks.checkout import ROOT
from benchmarks.options import add_model_flag, choose_output, fetch_model, parse_options
from kvbaton import Client

_READY_SECONDS = 12  # the target, on two cores
_FIGURES = {"ready": "Ready", "cpu": "CPU time until then", "recovered": "A killed worker is replaced"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.startup", description=__doc__)
    add_model_flag(parser)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--against", type=Path, metavar="FOLDER", help="another checkout, to take turns with this one")
    parser.add_argument("--output", type=Path)
    options = parse_options(parser, repeats=1)
    output = choose_output(options.output, "startup.json", options.smoke, options.model)
    output.parent.mkdir(parents=True, exist_ok=True)
    model = fetch_model(options.model)
    checkouts = {"this checkout": ROOT} | ({"the other": options.against.resolve()} if options.against else {})
    if not options.smoke:
        for checkout in checkouts.values():
            _measure(checkout, model)
    runs = [{name: _measure(path, model) for name, path in checkouts.items()} for _ in range(options.repeats)]

    print(f"| Seconds: median (range) of {len(runs)} | {' | '.join(checkouts)} |\n|---|{'---|' * len(checkouts)}")
    for figure, label in _FIGURES.items():
        columns = [[run[name][figure] for run in runs] for name in checkouts]
        cells = (f"{statistics.median(each):.1f} ({min(each):.1f} to {max(each):.1f})" for each in columns)
        print(f"| {label} | {' | '.join(cells)} |")
    print(f"\nThe target is to be ready in {_READY_SECONDS} s on two cores.")
    setup = {"model": options.model, "cores": len(os.sched_getaffinity(0)), "smoke": options.smoke}
    output.write_text(json.dumps({"version": 1, "setup": setup, "runs": runs}, indent=1) + "\n")


def _measure(checkout: Path, model: Path) -> dict[str, float]:
    """Starts a cluster with default settings from the checkout's code, kills its decode worker, and stops it."""
    command = [sys.executable, "-m", "kvbaton", "serve", f"--model={model}", "--grpc-port=0", "--http-port=0"]
    environment, began = os.environ | {"PYTHONPATH": str(checkout)}, time.monotonic()
    with subprocess.Popen(command, cwd=checkout, env=environment, stdout=subprocess.PIPE, text=True) as serve:
        try:
            address = _read_until(serve.stdout or (), "  gRPC ").split()[-1]
            ready, launcher = time.monotonic() - began, psutil.Process(serve.pid)
            cpu = sum(sum(process.cpu_times()[:4]) for process in [launcher, *launcher.children(recursive=True)])
            with Client(address) as client:
                (pid,) = (worker["pid"] for worker in client.status()["workers"] if worker["role"] == "decode")
            os.kill(pid, signal.SIGKILL)
            killed = time.monotonic()
            _read_until(serve.stdout or (), "Started the decode worker")
            return {"ready": ready, "cpu": cpu, "recovered": time.monotonic() - killed}
        finally:
            serve.terminate()
            serve.communicate()


def _read_until(lines: Iterable[str], text: str) -> str:
    for line in lines:
        if text in line:
            return line
    raise SystemExit(f"kvbaton serve ended before it printed {text.strip()!r}")


if __name__ == "__main__":
    main()
