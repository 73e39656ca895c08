"""The planner's part: each system's best step, the requests of a run, and the rate to try first."""

import math
from dataclasses import replace
from functools import cache

from benchmarks.cluster.results import OURS, PEER, SYSTEMS, Cell, Plan, Results
from benchmarks.cluster.servers import VllmSetting
from kvbaton.bench.load_generator import LoadSpec
from kvbaton.planner.goodput import RESOLUTION, Scenario, measure
from kvbaton.planner.layout import Layout, WorkerKind
from kvbaton.planner.simulator.cluster import Options, simulate
from kvbaton.planner.tuning import best_colocated, pinnable
from kvbaton.workloads.outcome import Outcome, strain
from kvbaton.workloads.shapes import SHAPES, USUAL_TARGETS
from kvbaton_core.settings import Settings

VLLM_STEPS = (128, 64, 32, 16, 256, 512, 2048)
_WARM_UP = 0.1  # of a run's requests, which are not scored
_LEAST_REQUESTS = 11
_SAMPLE = 300
_SEEDS = range(12)
_REACH = 2.5  # how far a short trace's goodput may be from a long one's
_LEAST_RATE = 0.01  # for a system that the planner has no hope for


def load(workload: str, count: int, rate: float, seed: int) -> LoadSpec:
    """Returns the same arrivals for every system, brought closer or spread out to make the rate."""
    shape = SHAPES[workload]
    return LoadSpec(shape.requests(count, rate, seed), shape.block_tokens, USUAL_TARGETS[workload], skips_idle=True)


def scored(outcomes: list[Outcome]) -> list[Outcome]:
    return outcomes[int(len(outcomes) * _WARM_UP) :]


def plan_workload(results: Results, workload: str, seconds: float, vllm_step: int | None) -> dict[str, Cell]:
    """Plans a workload's cells. Every system gets the requests that busy `auto` for `seconds`."""
    cells = results.cells.setdefault(workload, {})
    profiled = [name for name in SYSTEMS if (PEER if name == PEER else "kvbaton") in results.profiles]
    plans = {name: _plan(results, workload, name, vllm_step) for name in profiled if name not in cells}
    counts = {name: cell.requests for name, cell in cells.items()}
    for name, (_, plan) in plans.items():
        shared = next((counts[each] for each in OURS if each in counts), 0)
        counts[name] = shared or max(_LEAST_REQUESTS, round(seconds / plan.busy_seconds))

    @cache
    def predicted(name: str, seed: int) -> float:
        layout, plan = plans[name]
        return _goodput_on(workload, layout, counts[name], seed, max(plan.goodput, _LEAST_RATE))

    def oddness(seed: int) -> float:
        """Returns how far a seed's goodputs are from a long trace's, since a short trace may suit one system."""
        hopeful = {name: plan.goodput for name, (_, plan) in plans.items() if plan.goodput}
        return sum(math.log(predicted(name, seed) / goodput) ** 2 for name, goodput in hopeful.items())

    seed = next((cell.seed for cell in cells.values()), results.setup.seed)
    seed = min(_SEEDS, key=oddness) if seed is None else seed
    for name, (_, plan) in plans.items():
        cells[name] = Cell(plan=plan, requests=counts[name], seed=seed, predicted=predicted(name, seed))
    return cells


def _plan(results: Results, workload: str, system: str, vllm_step: int | None) -> tuple[Layout, Plan]:
    scenario = Scenario(SHAPES[workload], USUAL_TARGETS[workload])
    if system == PEER:
        kind, replicas = results.profiles[PEER].worker_kind(), results.setup.vllm_replicas
        settings = [VllmSetting(step, replicas) for step in ([vllm_step] if vllm_step else VLLM_STEPS)]
        kinds = [replace(kind, step_tokens=each.step_tokens, max_running=each.most_streams) for each in settings]
        best = best_colocated(scenario, replicas, kinds)
    elif system == "colocated":
        best = best_colocated(scenario, 2, list(pinnable(_our_worker(results))))
    else:
        kind = _our_worker(results)
        best = measure(scenario, Layout(1, 1, kind, kind, "auto" if system == "auto" else "split"), 0, long_run=False)
    outcomes = _simulate(best.layout, load(workload, _SAMPLE, max(best.goodput, _LEAST_RATE), 0))
    kind, busy = best.layout.decode_kind, _busy_seconds(outcomes) / _SAMPLE
    return best.layout, Plan(
        step_tokens=kind.step_tokens, paced=bool(kind.gap_growth), goodput=best.goodput, busy_seconds=busy
    )


def _our_worker(results: Results) -> WorkerKind:
    return replace(results.profiles["kvbaton"].worker_kind(), gap_growth=Settings.model_construct().paced_growth)


def _simulate(layout: Layout, sent: LoadSpec) -> list[Outcome]:
    queue_seconds = None if layout.decode_kind.kv_format.engine == "vllm" else 60
    options = Options(sent.block_tokens, queue_seconds=queue_seconds, targets=sent.targets)
    return simulate(layout, sent.requests, options).outcomes


def _goodput_on(workload: str, layout: Layout, count: int, seed: int, near: float) -> float:
    good, bad = near / _REACH, near * _REACH
    while bad / good > RESOLUTION:
        sent = load(workload, count, rate := math.sqrt(good * bad), seed)
        good, bad = (rate, bad) if strain(scored(_simulate(layout, sent)), sent.targets) <= 1 else (good, rate)
    return good


def _busy_seconds(outcomes: list[Outcome]) -> float:
    total = busy_until = 0.0
    for outcome in outcomes:
        if math.isfinite(end := outcome.at + outcome.ttft + outcome.streaming):
            total += max(0.0, end - max(outcome.at, busy_until))
            busy_until = max(busy_until, end)
    return total
