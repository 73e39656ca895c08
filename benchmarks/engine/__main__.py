"""Times the built-in engine against OpenVINO GenAI, vLLM and llama.cpp on one core.

Systems that fit in memory together take turns, one measurement each, so that a slow minute of the machine is shared.
"""

import argparse
import json
import os
import sys
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import psutil

from benchmarks.checkout import ROOT, export_python_path
from benchmarks.engine.comparison import is_best_setting
from benchmarks.engine.process import SystemProcess
from benchmarks.engine.report import render
from benchmarks.engine.systems import SYSTEMS
from benchmarks.engine.turns import Due, Turns, group, take_turns
from benchmarks.engine.workload import CONTEXT, DECODE_STEPS, MAX_STREAMS, WORKLOADS, weight_file_bytes
from benchmarks.options import add_model_flag, choose_output, fetch_model, parse_options
from benchmarks.processor import cpu_name, instructions

FORMAT_VERSION = 1
_LARGE_MODEL_BYTES = 1_000_000_000
_MEMORY_SHARE = 0.9


def main() -> None:
    options = _parse_arguments()
    export_python_path()
    screened = _read(options.settings_from)["cells"] if options.settings_from else {}
    model = fetch_model(options.model)
    is_large = weight_file_bytes(model) > _LARGE_MODEL_BYTES
    results = _open_results(options, DECODE_STEPS // 2 if is_large else DECODE_STEPS)
    due = {
        name: [
            workload
            for workload in WORKLOADS
            if workload in options.workloads
            and workload not in results["cells"].get(name, {})
            and (not SYSTEMS[name].is_peer or is_best_setting(screened, name, workload))
        ]
        for name in SYSTEMS
        if name in options.systems
    }
    repeats = options.repeats or (4 if is_large else 5)
    # The largest batch needs every stream's prompt computed anyway, so all of them are timed.
    prefills = repeats if is_large and "decode-16" not in options.workloads else MAX_STREAMS - 1
    turns = Turns(datetime.now(UTC).isoformat(timespec="seconds"), prefills, repeats, results["setup"]["decode_steps"])
    os.sched_setaffinity(0, {options.core})
    sizes = {name: SYSTEMS[name].memory(model) for name in due}
    for together in group(due, sizes, _MEMORY_SHARE * psutil.virtual_memory().available):
        _measure(together, model, turns, options, results)
    print(f"{render(results)}\n\nSaved in {options.output}")


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engine", description=__doc__)
    if not hasattr(os, "sched_setaffinity"):
        parser.error("this benchmark needs Linux, to pin each system to one core")
    usual, cores = [name for name, entry in SYSTEMS.items() if entry.by_default], sorted(os.sched_getaffinity(0))
    add = parser.add_argument
    add("--systems", nargs="+", choices=SYSTEMS, default=usual, help="by default, those that suit this processor")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--repeats", type=int, help="of each decode workload, after one to warm up: 5, or 4 for a large model")
    add("--core", type=int, choices=cores, default=cores[-1])
    add("--peers", type=Path, default=ROOT / ".venv-peers", help="the peers' Python environment")
    add("--output", type=Path, help="in place of benchmarks/results/engine.json")
    add("--resume", action="store_true", help="measure only what the output file lacks")
    add("--settings-from", type=Path, metavar="RESULTS", help="time each peer only at the settings that won there")
    add_model_flag(parser)
    options = parse_options(parser, repeats=1)
    options.output = choose_output(options.output, "engine.json", options.smoke, options.model)
    if options.repeats is not None and options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if any(SYSTEMS[name].is_peer for name in options.systems) and not (options.peers / "bin" / "python").exists():
        parser.error(f"no peers; run: python -m venv {options.peers} && benchmarks/peers/install.sh {options.peers}")
    return options


def _read(path: Path) -> dict[str, Any]:
    try:
        results = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SystemExit(f"cannot read {path}: {error}") from None
    if not isinstance(results, dict) or "systems" not in results or results.get("format_version") != FORMAT_VERSION:
        raise SystemExit(f"{path} does not hold this benchmark's results, in version {FORMAT_VERSION}")
    return results


def _open_results(options: argparse.Namespace, decode_steps: int) -> dict[str, Any]:
    path = options.output
    setup = {"model": options.model, "context": CONTEXT, "decode_steps": decode_steps, "cpu": cpu_name()}
    setup |= {"instructions": instructions()} | ({"smoke": True} if options.smoke else {})
    path.parent.mkdir(parents=True, exist_ok=True)
    if not (options.resume and path.exists()):
        return {"format_version": FORMAT_VERSION, "setup": setup, "systems": {}, "cells": {}}
    results = _read(path)
    # Earlier results name no instructions, and have as many steps for any model.
    if {"instructions": instructions()} | results["setup"] | {"decode_steps": decode_steps} != setup:
        raise SystemExit(f"cannot resume {path}: it is from a smoke run, or another model or processor")
    return results


def _measure(due: Due, model: Path, turns: Turns, options: argparse.Namespace, results: dict[str, Any]) -> None:
    with ExitStack() as stack:
        processes = {name: stack.enter_context(closing(_start(name, model, options))) for name in due}
        for workload in (name for name in WORKLOADS if any(name in each for each in due.values())):
            measures = {name: processes[name].measure for name in due if workload in due[name]}
            for name, cell in take_turns(measures, workload, turns, results["cells"]).items():
                kept = results["cells"].setdefault(name, {}).setdefault(workload, cell)
                if kept is cell:
                    results["systems"][name] = processes[name].about
                elif kept["run"] == cell["run"]:  # kvbaton, in a further group
                    kept["rates"] += cell["rates"]
            _save(results, options.output)


def _start(name: str, model: Path, options: argparse.Namespace) -> SystemProcess:
    print(f"loading {name}", file=sys.stderr)
    python = options.peers.absolute() / "bin" / "python" if SYSTEMS[name].is_peer else Path(sys.executable)
    return SystemProcess(name, python, model, options.output.with_suffix(f".{name}.log"))


def _save(results: dict[str, Any], path: Path) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(results, indent=1))
    partial.replace(path)


if __name__ == "__main__":
    main()
