"""`kvbaton calibrate` on a binary, a categorical and an ordinal task. Start `kvbaton serve` first.

It takes the test split of BANKING77 (PolyAI, CC BY 4.0) as CSV, and the rated tweets of VADER (Hutto and Gilbert, MIT).
"""

import argparse
import bisect
import csv
import json
import random
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.checkout import export_python_path
from benchmarks.options import choose_output, parse_options

TARGET = 0.10
_CUTS = (-2, -0.5, 0.5, 2)
_LEVELS = ["terrible", "bad", "neutral", "good", "wonderful"]

Task = tuple[dict[str, Any], list[tuple[str, str | int]]]


def _tweets(path: Path) -> list[tuple[str, float]]:
    cells = (line.split("\t") for line in path.read_text(encoding="utf-8").split("\n") if line.strip())
    return [(text, float(rating)) for _, rating, text in cells]


def _binary(options: argparse.Namespace) -> Task:
    question = {"type": "noul", "instructions": "Is the message positive?"}
    return question, [(text, "yes" if rating > 0 else "no") for text, rating in _tweets(options.tweets) if rating]


def _ordinal(options: argparse.Namespace) -> Task:
    question = {"type": "score", "instructions": "How does the writer of the message feel?", "criteria": _LEVELS}
    return question, [(text, bisect.bisect(_CUTS, rating)) for text, rating in _tweets(options.tweets)]


def _intents(options: argparse.Namespace, keep: Callable[[list[str]], list[str]] = list) -> Task:
    with options.banking.open(encoding="utf-8", newline="") as file:
        rows = [(row["text"], row["category"]) for row in csv.DictReader(file)]
    intents = keep(sorted({intent for _, intent in rows}))
    question = {"type": "choice", "instructions": "What is the message about?", "criteria": dict.fromkeys(intents)}
    return question, [(text, intent) for text, intent in rows if intent in intents]


def _some_intents(options: argparse.Namespace) -> Task:
    """Ten at random among those that start with different words, so that their names are their labels."""

    def keep(intents: list[str]) -> list[str]:
        by_first_word = {intent.split("_")[0].lower(): intent for intent in intents}
        return sorted(random.Random(0).sample(list(by_first_word.values()), 10))

    return _intents(options, keep)


_TASKS: dict[str, Callable[[argparse.Namespace], Task]] = {
    "binary": _binary,
    "ordinal": _ordinal,
    "ten_intents": _some_intents,
    "all_intents": _intents,
}


def _calibrate(name: str, options: argparse.Namespace) -> None:
    question, rows = _TASKS[name](options)
    sample = random.Random(0).sample(rows, min(options.rows, len(rows)))
    (folder := options.out / name).mkdir(parents=True, exist_ok=True)
    (folder / "question.json").write_text(json.dumps({name: question}))
    (folder / "rows.jsonl").write_text("\n".join(json.dumps({"text": text, "label": label}) for text, label in sample))
    command = ["calibrate", folder / "rows.jsonl", "--questions", folder / "question.json", "--out", folder, "--json"]
    command += ["--address", options.address] if options.address else []
    done = subprocess.run([sys.executable, "-m", "kvbaton", *command], check=True, stdout=subprocess.PIPE)
    report = json.loads(done.stdout)
    error = report["calibrated"]["calibration_error"]
    print(f"{name}: {report['basis']} Temperature {report['temperature']:.2f}, label mass {report['label_mass']:.2f}.")
    for kind in ("raw", "calibrated", "majority"):
        line = "accuracy {accuracy:.1%}, Brier score {brier:.3f}, calibration error {calibration_error:.3f}"
        print(f"  {kind:10} {line.format(**report[kind])}")
    print(f"  {report['verdict'][1]}")
    print(f"  target {TARGET:.2f} {'met' if error <= TARGET else 'missed'}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decisions.calibration", description=__doc__)
    parser.add_argument("--banking", type=Path, required=True, help="CSV with the columns text and category")
    parser.add_argument("--tweets", type=Path, required=True, help="lines of id, rating and text, with tabs")
    parser.add_argument("--address", help="the router's gRPC HOST:PORT")
    parser.add_argument("--tasks", nargs="+", choices=_TASKS, default=list(_TASKS))
    parser.add_argument("--rows", type=int, default=600, help="for each task; half are held out")
    parser.add_argument("--out", type=Path, help="in place of benchmarks/results/decisions")
    options = parse_options(parser, rows=40)
    options.out = choose_output(options.out, "decisions", options.smoke)
    export_python_path()
    for name in options.tasks:
        _calibrate(name, options)
    print(f"Saved in {options.out}")


if __name__ == "__main__":
    main()
