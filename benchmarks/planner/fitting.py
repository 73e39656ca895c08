"""Fits the planner's efficiencies to serving runs, and predicts each architecture from a fit to the others."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, fields
from pathlib import Path

import numpy as np

from benchmarks.planner.predictions import TARGETS, Configs, print_coverage, print_errors
from benchmarks.planner.serving_runs import ServingRun, read_runs
from benchmarks.planner.steady_state import Conditions, SteadyState
from kvbaton.planner.hardware.roofline import Efficiency, Values

# Round figures, so that a model that is left out has no say in where the fit starts.
_GUESS = (
    Efficiency(
        memory=0.9,
        bandwidth_limit=30e12,
        arithmetic=0.7,
        attention=0.5,
        expert_memory=0.7,
        fp4_expert_memory=0.7,
        unpacked_expert_memory=0.5,
        expert_arithmetic=0.4,
        link=0.7,
        evenness=1.5,
        passes=12,
        kernel_seconds=5e-6,
        reduce_seconds=3e-6,
        exchange_seconds=10e-6,
        stream_seconds=15e-6,
    ),
    Conditions(sglang_kernels=1, trtllm_kernels=1, request_seconds=0.02, bunching=0.05),
)
_ROUNDS = 10
_NUDGE = 0.02
_LONGEST_MOVE = 0.7
_OUTLIER = 0.05  # beyond this error a run counts for less, since engines' versions and flags differ and are not given
_CAUTION = 0.3  # the pull towards the guess, for what the runs cannot tell apart
_TTFT_WEIGHT = 0.1  # it is mostly queueing, which depends on the load generator
_USUAL_GROUP = 300  # runs; an architecture counts as the square root of its runs, so that none decides the fit


def fit(file: Path, configs: Configs) -> None:
    """Fits to serving_runs.csv from ai-dynamo/aiconfigurator, and prints the errors on architectures left out."""
    expressed, refused = read_runs(file, configs)
    print_coverage(expressed, refused)
    measured = [run for run in expressed if run.tpot_ms]
    for fitted in _fit(measured):
        print(", ".join(f"{field.name} {getattr(fitted, field.name):.2g}" for field in fields(fitted)))
    held_out: list[ServingRun] = []
    times = []
    for architecture in sorted({run.architecture for run in measured}):
        own = [run for run in measured if run.architecture == architecture]
        others = [run for run in measured if run.architecture != architecture]
        held_out += own
        times.append(SteadyState(own).predict(*_fit(others) if others else _GUESS))
    ttfts, tpots = np.hstack(times)
    print("Each architecture, from a fit to the others:")
    print_errors(held_out, ttfts, tpots)
    for family in TARGETS:
        if errors := [
            abs(tpot / run.tpot_ms - 1) for run, tpot in zip(held_out, tpots, strict=True) if run.family == family
        ]:
            print(f"error band, {family}: two in three runs are within {np.quantile(errors, 2 / 3):.0%}")


def _fit(runs: Sequence[ServingRun]) -> tuple[Efficiency, Conditions]:
    """Fits by reweighted Gauss-Newton, on the logarithms of the parameters and of the errors."""
    state, groups = SteadyState(runs), Counter((run.architecture, run.family) for run in runs)
    measured = np.log([run.ttft_ms or 1 for run in runs] + [run.tpot_ms or 1 for run in runs])
    each = np.sqrt([_USUAL_GROUP / groups[run.architecture, run.family] for run in runs])
    weights = np.concatenate([each * [_TTFT_WEIGHT * bool(run.ttft_ms) for run in runs], each])

    def misfit(logs: Values) -> Values:
        return np.log(np.concatenate(state.predict(*_parameters(logs)))) - measured

    guess = logs = np.log([value for part in _GUESS for value in astuple(part)])
    unit = np.eye(len(logs))
    for _ in range(_ROUNDS):
        now = misfit(logs)
        slopes = np.array([(misfit(logs + _NUDGE * nudge) - now) / _NUDGE for nudge in unit]).T
        scale = np.sqrt(weights * _OUTLIER / np.maximum(np.abs(now), _OUTLIER))
        terms = np.vstack([slopes * scale[:, None], _CAUTION * unit])
        move = np.linalg.lstsq(terms, np.concatenate([now * scale, _CAUTION * (logs - guess)]))[0]
        logs = logs - np.clip(move, -_LONGEST_MOVE, _LONGEST_MOVE)
    return _parameters(logs)


def _parameters(logs: Values) -> tuple[Efficiency, Conditions]:
    values, count = np.exp(logs).tolist(), len(fields(Efficiency))
    return Efficiency(*values[:count]), Conditions(*values[count:])
