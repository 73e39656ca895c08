"""Times the built-in engine against vLLM and llama.cpp on one core.

All systems are loaded at once and take turns, one measurement each, so that a slow minute of the machine is shared.
"""

import argparse
import json
import os
import platform
import sys
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from benchmarks.checkout import ROOT, export_python_path
from benchmarks.engine.process import SystemProcess
from benchmarks.engine.report import render
from benchmarks.engine.systems import SYSTEMS
from benchmarks.engine.workload import CONTEXT, DECODE_STEPS, MAX_STREAMS, WORKLOADS
from benchmarks.options import add_model_flag, choose_output, fetch_model, parse_options

FORMAT_VERSION = 1


def main() -> None:
    options = _parse_arguments()
    export_python_path()
    results = _open_results(options)
    due = {
        workload: [name for name in options.systems if workload not in results["cells"].get(name, {})]
        for workload in WORKLOADS
        if workload in options.workloads
    }
    os.sched_setaffinity(0, {options.core})
    run = datetime.now(UTC).isoformat(timespec="seconds")
    with ExitStack() as stack:
        processes = _start([name for name in SYSTEMS if any(name in names for names in due.values())], options, stack)
        for workload, names in due.items():
            # The decode workloads need every stream's prompt computed anyway, so all of them are timed.
            rounds = options.repeats + 1 if WORKLOADS[workload] else MAX_STREAMS
            for name, replies in _take_turns({name: processes[name] for name in names}, workload, rounds).items():
                _, *kept = replies  # the first round warms up
                results["systems"][name] = kept[-1]["about"]
                results["cells"].setdefault(name, {})[workload] = {
                    "run": run,
                    "rates": [reply["rate"] for reply in kept],
                    "tokens": kept[-1]["tokens"] if WORKLOADS[workload] else [reply["tokens"][0] for reply in kept],
                }
            _save(results, options.output)
    print(f"{render(results)}\n\nSaved in {options.output}")


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engine", description=__doc__)
    if not hasattr(os, "sched_setaffinity"):
        parser.error("this benchmark needs Linux, to pin each system to one core")
    usual, cores = [name for name, entry in SYSTEMS.items() if entry.by_default], sorted(os.sched_getaffinity(0))
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=usual)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=5, help="of each decode workload, after one to warm up")
    parser.add_argument("--core", type=int, choices=cores, default=cores[-1])
    parser.add_argument("--peers", type=Path, default=ROOT / ".venv-peers", help="the peers' Python environment")
    parser.add_argument("--output", type=Path, help="in place of benchmarks/results/engine.json")
    parser.add_argument("--resume", action="store_true", help="measure only what the output file lacks")
    add_model_flag(parser)
    options = parse_options(parser, repeats=1)
    options.output = choose_output(options.output, "engine.json", options.smoke, options.model)
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if any(SYSTEMS[name].is_peer for name in options.systems) and not (options.peers / "bin" / "python").exists():
        parser.error(f"no peers; run: python -m venv {options.peers} && benchmarks/peers/install.sh {options.peers}")
    return options


def _open_results(options: argparse.Namespace) -> dict[str, Any]:
    path = options.output
    setup = {"model": options.model, "context": CONTEXT, "decode_steps": DECODE_STEPS, "cpu": cpu_name()}
    if options.smoke:
        setup["smoke"] = True
    path.parent.mkdir(parents=True, exist_ok=True)
    if not (options.resume and path.exists()):
        return {"format_version": FORMAT_VERSION, "setup": setup, "systems": {}, "cells": {}}
    results: dict[str, Any] = json.loads(path.read_bytes())
    if (results.get("format_version"), results.get("setup")) != (FORMAT_VERSION, setup):
        raise SystemExit(f"cannot resume {path}: it is from a smoke run, or another model, processor or version")
    return results


def _start(names: list[str], options: argparse.Namespace, stack: ExitStack) -> dict[str, SystemProcess]:
    model = fetch_model(options.model)
    processes = {}
    for name in names:
        print(f"loading {name}", file=sys.stderr)
        python = options.peers.absolute() / "bin" / "python" if SYSTEMS[name].is_peer else Path(sys.executable)
        log = options.output.with_suffix(f".{name}.log")
        processes[name] = stack.enter_context(closing(SystemProcess(name, python, model, log)))
        processes[name].receive()
    return processes


def _take_turns(processes: dict[str, SystemProcess], workload: str, rounds: int) -> dict[str, list[Any]]:
    replies: dict[str, list[Any]] = {name: [] for name in processes}
    for repeat in range(rounds if processes else 0):
        for name, process in processes.items():
            replies[name].append(process.measure(workload, repeat))
        rates = ", ".join(f"{name} {replies[name][-1]['rate']:.0f}" for name in processes)
        print(f"{workload} {repeat + 1}/{rounds}: {rates}", file=sys.stderr)
    return replies


def _save(results: dict[str, Any], path: Path) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(results, indent=1))
    partial.replace(path)


def cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())


if __name__ == "__main__":
    main()
