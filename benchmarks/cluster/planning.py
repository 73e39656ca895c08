"""The planner's part: each system's best step, how many requests fit in a run, and the rate to try first."""

import math
from dataclasses import replace

from benchmarks.cluster.results import PEER, Cell, Plan, Results
from benchmarks.cluster.servers import VllmSetting
from kvbaton.bench.load import Load
from kvbaton.planner.goodput import Question, measure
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
_STRIDE = 1.03
_LEAST_RATE = 0.01  # for a system that the planner has no hope for


def load(results: Results, workload: str, count: int, rate: float) -> Load:
    """The same arrivals for every system, brought closer or spread out to make the rate."""
    shape = SHAPES[workload]
    requests = shape.requests(count, rate, results.setup.seed)
    return Load(requests, shape.block_tokens, USUAL_TARGETS[workload], skips_idle=True)


def scored(outcomes: list[Outcome]) -> list[Outcome]:
    return outcomes[int(len(outcomes) * _WARM_UP) :]


def plan_cell(results: Results, workload: str, system: str, seconds: float, vllm_step: int | None) -> Cell:
    """Ours all get the requests that keep `auto` busy for `seconds`. So does vLLM on chat, however long it takes."""
    cells = results.cells.setdefault(workload, {})
    if system not in cells:
        layout, plan = _plan(results, workload, system, vllm_step)
        if system == "auto" or (system == PEER and (workload != "chat" or "kvbaton" not in results.profiles)):
            count = max(_LEAST_REQUESTS, round(seconds / plan.busy_seconds))
        else:
            count = plan_cell(results, workload, "auto", seconds, vllm_step).requests
        predicted = _goodput_on(results, workload, layout, count, plan.goodput)
        cells[system] = Cell(plan=plan, requests=count, predicted=predicted)
    return cells[system]


def _plan(results: Results, workload: str, system: str, vllm_step: int | None) -> tuple[Layout, Plan]:
    question = Question(SHAPES[workload], USUAL_TARGETS[workload], results.setup.seed)
    if system == PEER:
        kind, replicas = results.profiles[PEER].worker_kind(), results.setup.vllm_replicas
        settings = [VllmSetting(step, replicas) for step in ([vllm_step] if vllm_step else VLLM_STEPS)]
        kinds = [replace(kind, step_tokens=each.step_tokens, max_running=each.most_streams) for each in settings]
        best = best_colocated(question, replicas, kinds)
    elif system == "colocated":
        best = best_colocated(question, 2, list(pinnable(_our_worker(results))))
    else:
        kind = _our_worker(results)
        best = measure(question, Layout(1, 1, kind, kind, "auto" if system == "auto" else "split"), 0, long_run=False)
    outcomes = _simulate(results, workload, best.layout, _SAMPLE, max(best.goodput, _LEAST_RATE))
    kind, busy = best.layout.decode_kind, _busy_seconds(outcomes) / _SAMPLE
    return best.layout, Plan(
        step_tokens=kind.step_tokens, paced=bool(kind.gap_growth), goodput=best.goodput, busy_seconds=busy
    )


def _our_worker(results: Results) -> WorkerKind:
    return replace(results.profiles["kvbaton"].worker_kind(), gap_growth=Settings.model_construct().paced_growth)


def _simulate(results: Results, workload: str, layout: Layout, count: int, rate: float) -> list[Outcome]:
    sent = load(results, workload, count, rate)
    queue_seconds = None if layout.decode_kind.kv_format.engine == "vllm" else 60
    options = Options(sent.block_tokens, queue_seconds=queue_seconds, targets=sent.targets)
    return simulate(layout, sent.requests, options).outcomes


def _goodput_on(results: Results, workload: str, layout: Layout, count: int, near: float) -> float:
    """The last rate before the first miss."""
    rate = max(near / 2, _LEAST_RATE)
    while rate < 4 * near:
        outcomes = _simulate(results, workload, layout, count, rate * _STRIDE)
        if strain(scored(outcomes), USUAL_TARGETS[workload]) > 1:
            break
        rate *= _STRIDE
    return rate


def _busy_seconds(outcomes: list[Outcome]) -> float:
    total = busy_until = 0.0
    for outcome in outcomes:
        if math.isfinite(end := outcome.at + outcome.ttft + outcome.streaming):
            total += max(0.0, end - max(outcome.at, busy_until))
            busy_until = max(busy_until, end)
    return total
