"""Predicts AIConfigurator's serving runs with the planner's efficiencies as they stand."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Annotated

import typer

from benchmarks.planner.errors import error_line
from benchmarks.planner.serving_runs import Pool, Row, ServingRun, read_runs
from benchmarks.planner.steady_state import LINK_BYTES_PER_SECOND, STEP_TOKENS, Conditions, SteadyState
from kvbaton.planner.cost import LinkCost
from kvbaton.planner.hardware.roofline import Efficiency
from kvbaton.planner.hardware.workers import worker_kind
from kvbaton.planner.layout import Layout, WorkerKind
from kvbaton.planner.simulator.cluster import Options, simulate
from kvbaton.workloads.shapes import Lengths, Synthetic

Configs = Annotated[Path, typer.Option(help="It holds ORG--NAME/config.json for each model.")]
TARGETS = {"dense": 0.07, "experts": 0.15, "split": 0.2}
_WAVES = 8  # of requests from each client, of which the first half and the last are not scored
_SPREAD = 0.2  # of the lengths, or the clients would stay in step
_MOST_SIMULATED_CLIENTS = 512


def runs(
    file: Path,
    configs: Configs,
    predictions: Annotated[Path | None, typer.Option(help="Write each run's TTFT and TPOT here, as JSON.")] = None,
    simulate_every: Annotated[int, typer.Option(help="Check one run in so many against the simulator.")] = 0,
) -> None:
    """Predicts a file shaped like serving_runs.csv from ai-dynamo/aiconfigurator, and compares what it has measured."""
    expressed, refused = read_runs(file, configs)
    ttfts, tpots = SteadyState(expressed).predict(Efficiency(), Conditions()) if expressed else ((), ())
    if predictions:
        times = {run.id: {"ttft_ms": a, "tpot_ms": b} for run, a, b in zip(expressed, ttfts, tpots, strict=True)}
        predictions.write_text(json.dumps(dict.fromkeys(refused) | times, indent=1))
    print_coverage(expressed, refused)
    print_errors(expressed, ttfts, tpots)
    if simulate_every:
        _compare_simulator([run for run in expressed[::simulate_every] if run.clients <= _MOST_SIMULATED_CLIENTS])


def print_coverage(expressed: Sequence[ServingRun], refused: dict[str, tuple[Row, str]]) -> None:
    split = sum(bool(run.prefill) for run in expressed)
    print(f"expressed: {len(expressed) - split} colocated runs and {split} split")
    for (mode, reason), count in Counter((row["mode"], reason) for row, reason in refused.values()).items():
        print(f"not expressed: {count} {mode} runs, since {reason}")


def print_errors(expressed: Sequence[ServingRun], ttfts: Sequence[float], tpots: Sequence[float]) -> None:
    errors = defaultdict(list)
    for run, ttft, tpot in zip(expressed, ttfts, tpots, strict=True):
        if run.tpot_ms:
            for label in ("", f", {run.engine}", f", {run.architecture}"):
                errors["TPOT", run.family, label].append(tpot / run.tpot_ms - 1)
        if run.ttft_ms:
            errors["TTFT", run.family, ""].append(ttft / run.ttft_ms - 1)
    for (name, family, label), own in sorted(errors.items()):
        print(error_line(f"{name}, {family}{label}", own, TARGETS[family]))


def _compare_simulator(sample: list[ServingRun]) -> None:
    """Prints how far the simulator's TPOT is from the steady state's, both for vLLM with no bunching."""
    errors: dict[str, list[float]] = defaultdict(list)
    for run, tpot in zip(sample, SteadyState(sample).predict(Efficiency(), Conditions(1, 1, 0, 0))[1], strict=True):
        errors[run.family] += [1000 * seconds / tpot - 1 for seconds in _simulated_tpot(run)]
    for family, own in sorted(errors.items()):
        print(error_line(f"the simulator over the steady state, {family}", own, 0.05))


def _simulated_tpot(run: ServingRun) -> Iterator[float]:
    """Yields the mean TPOT, unless the planner finds that the model does not fit."""

    def kind(pool: Pool) -> WorkerKind | None:
        found = worker_kind(run.model, run.device, pool.parallelism, LinkCost(LINK_BYTES_PER_SECOND), run.lengths)
        return found and replace(found, step_tokens=max(found.step_tokens, STEP_TOKENS + run.clients))

    prefill, decode = kind(run.prefill or run.decode), kind(run.decode)
    if prefill and decode:
        layout = Layout.colocated(1, decode)
        if run.prefill:
            layout = Layout(run.prefill.workers, run.decode.workers, prefill, decode)
        shape = Synthetic(run.id, Lengths(run.prompt), Lengths(run.answer, "uniform", _SPREAD * run.answer))
        options = Options(concurrency=run.clients, queue_seconds=1e6 if run.prefill else None)
        outcomes = simulate(layout, shape.requests(_WAVES * run.clients, 1), options).outcomes
        yield mean(outcome.tpot for outcome in outcomes[len(outcomes) // 2 : -run.clients])
