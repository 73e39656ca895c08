"""Fits step costs as `kvbaton profile` does, to Splitwise's Llama 2 70B timings, and predicts those left out."""

import csv
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.planner.errors import error_line
from kvbaton.planner.cost import Timing, attention_pairs, fit_steps

Leaves = Callable[[Timing, Timing], bool]


class Point(NamedTuple):
    prefill: Timing
    decode: Timing


def splitwise(step_times: Path) -> None:
    """Compares step times with llama2_70b_step_times.csv from Mutinifni/splitwise-sim."""
    setups = _read(step_times)
    rules: dict[str, Leaves] = {
        "one point left out": lambda held, other: held.steps == other.steps,
        "every point of its size left out": lambda held, other: held.steps[0][0] == other.steps[0][0],
    }
    for name, leaves in rules.items():
        for phase in Point._fields:
            errors = [error for points in setups for error in _held_out_errors(points, phase, leaves)]
            print(error_line(f"{phase}, {name}", errors, 0.05))


def _held_out_errors(points: list[Point], phase: str, leaves: Leaves) -> list[float]:
    repeats = defaultdict(list)
    for point in points:
        timing = getattr(point, phase)
        repeats[timing.steps].append(timing.seconds)
    timings, errors = [Timing(steps, median(seconds)) for steps, seconds in repeats.items()], []
    for held in timings:
        rest = [timing for timing in timings if not leaves(held, timing)]
        cost, (size, attention) = fit_steps(rest, rest), held.steps[0]
        predicted = cost.seconds(size, attention) if phase == "prefill" else cost.seconds(0, 0, size, attention)
        errors.append(predicted / held.seconds - 1)
    return errors


def _read(path: Path) -> list[list[Point]]:
    setups = defaultdict(list)
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            prompt, batch, answer = (int(row[name]) for name in ("prompt_size", "batch_size", "token_size"))
            prefill = Timing(((batch * prompt, batch * attention_pairs(0, prompt)),), float(row["prompt_time"]) / 1000)
            decode = Timing(((batch, batch * (prompt + answer / 2)),), float(row["token_time"]) / 1000)
            setups[row["hardware"], row["tensor_parallel"]].append(Point(prefill, decode))
    return list(setups.values())
