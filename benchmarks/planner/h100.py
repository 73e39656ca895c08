"""Simulates AIConfigurator's H100 serving runs from device figures, and fits the planner's efficiencies to some."""

import csv
from dataclasses import astuple, replace
from pathlib import Path
from statistics import mean

import numpy as np

from benchmarks.planner.errors import error_line
from kvbaton.planner import devices, models
from kvbaton.planner.cost import LinkCost
from kvbaton.planner.layout import Layout
from kvbaton.planner.roofline import Efficiency, worker_kind
from kvbaton.planner.simulator.cluster import Options, simulate
from kvbaton.workloads.workload import Request

Row = dict[str, str]
_STEP_TOKENS = 8192  # the default of both engines on this device
_WAVES = 4
_FIT_ROUNDS = 3
_OUTLIER = 0.1  # beyond this error a row counts for less, since some runs were limited by their load generator
_CAUTION = 0.1  # the pull towards the starting guess, for what the rows cannot tell apart
_GUESS = Efficiency(0.5, 0.85, 35e-6, 5e-6, 15e-6)


def h100(serving_rows: Path, fit: bool = False) -> None:
    """Compares TPOT with llama31_h100_serving.csv from ai-dynamo/aiconfigurator."""
    with serving_rows.open(newline="") as file:
        rows = list(csv.DictReader(file))
    fitting = [row for row in rows if "8B" in row["model_path"] and row["osl"] == "256"]
    efficiency = _fit(fitting) if fit else Efficiency()
    print(efficiency)
    held_out = [(row, _error(row, efficiency)) for row in rows if row not in fitting]
    print(error_line("used for fitting", [_error(row, efficiency) for row in fitting], 0.15))
    print(error_line("held out", [error for _, error in held_out], 0.15))
    for size in ("8B", "70B"):
        print(error_line(f"held out, {size}", [error for row, error in held_out if size in row["model_path"]], 0.15))


def _error(row: Row, efficiency: Efficiency) -> float:
    model = models.PRESETS["llama-3.1-70b" if "70B" in row["model_path"] else "llama-3.1-8b"]
    model = replace(model, weight_bytes=1 if row["precision"] == "fp8" else 2)
    kind = worker_kind(model, devices.PRESETS["h100"], int(row["tp_size"]), LinkCost(1), efficiency)
    assert kind is not None
    clients = int(row["batch_size"])
    requests = [Request(0, int(row["isl"]), int(row["osl"]))] * (_WAVES * clients)
    layout = Layout.colocated(1, replace(kind, step_tokens=_STEP_TOKENS))
    steady = simulate(layout, requests, Options(concurrency=clients, queue_seconds=None)).outcomes[clients:-clients]
    return mean(outcome.tpot for outcome in steady) * 1000 / float(row["silicon_tpot_ms"]) - 1


def _fit(rows: list[Row]) -> Efficiency:
    """Fits the efficiencies by Gauss-Newton, on the logarithms of the efficiencies and of the errors."""

    def misfit(logs: np.ndarray) -> np.ndarray:
        return np.log1p([_error(row, Efficiency(*map(float, np.exp(logs)))) for row in rows])

    guess = logs = np.log(astuple(_GUESS))
    unit = np.eye(len(logs))
    for _ in range(_FIT_ROUNDS):
        now = misfit(logs)
        slopes = np.array([(misfit(logs + 0.05 * nudge) - now) / 0.05 for nudge in unit]).T
        weights = np.sqrt(_OUTLIER / np.maximum(np.abs(now), _OUTLIER))
        terms = np.vstack([slopes * weights[:, None], _CAUTION * unit])
        logs = logs - np.linalg.lstsq(terms, np.concatenate([now * weights, _CAUTION * (logs - guess)]))[0]
    return Efficiency(*(float(f"{value:.2g}") for value in np.exp(logs)))
