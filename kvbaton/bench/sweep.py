"""Walks a running cluster through pool ratios, and gives each the same traffic."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from kvbaton.bench.cluster import Cluster, ready_pools
from kvbaton.bench.journal import SweepJournal
from kvbaton.bench.load_generator import LoadSpec, run_load
from kvbaton.planner.layout import Layout, WorkerKind
from kvbaton.planner.simulator.cluster import Options, simulate
from kvbaton.planner.tuning import step_to_pin
from kvbaton.reports.report import figure
from kvbaton.workloads.outcome import Outcome, summarise
from kvbaton.workloads.workload import Targets, Workload
from kvbaton_core.errors import SetupError
from router.insight.models import is_unloaded

_WARM_UP = 0.1  # further requests, sent first and not scored
_LEAST_REQUESTS = 10
_HOPELESS = 0.5  # of the attainment that is wanted; no higher rate is tried after that


class Ratio(NamedTuple):
    """The pool sizes of one layout. With no prefill workers, it is the colocated baseline."""

    prefill: int
    decode: int

    @property
    def name(self) -> str:
        return f"{self.prefill}P + {self.decode}D" if self.prefill else f"{self.decode} colocated"

    @property
    def placement(self) -> str:
        return "split" if self.prefill else "colocated"

    def layout(self, kind: WorkerKind, tuned: WorkerKind) -> Layout:
        return Layout(*self, kind, kind) if self.prefill else Layout.colocated(self.decode, tuned)


@dataclass(frozen=True, slots=True)
class Design:
    workload: Workload
    targets: Targets
    seed: int
    ratios: Sequence[Ratio]
    rates: Sequence[float]
    """Lowest first."""
    repeats: int
    seconds: float
    kind: WorkerKind
    tuned: WorkerKind
    """The same worker, with the steps that the colocated baseline gets."""

    def count(self, rate: float) -> int:
        return max(_LEAST_REQUESTS, round(rate * self.seconds))

    def load(self, rate: float, repeat: int) -> LoadSpec:
        count = self.count(rate) + math.ceil(self.count(rate) * _WARM_UP)
        requests = self.workload.requests(count, rate, self.seed + repeat)
        return LoadSpec(requests, self.workload.block_tokens, self.targets)

    def figures(self, outcomes: list[Outcome], rate: float) -> dict[str, Any]:
        return summarise(outcomes[-self.count(rate) :], self.targets)

    def turns(self) -> Iterator[tuple[int, Ratio]]:
        """Yields each repeat and ratio. Every other repeat goes backwards, so that a drifting machine favours none."""
        for repeat in range(self.repeats):
            for ratio in self.ratios[:: -1 if repeat % 2 else 1]:
                yield repeat, ratio


class Sweep:
    def __init__(self, cluster: Cluster, design: Design, journal: SweepJournal, folder: Path) -> None:
        self._cluster = cluster
        self._design = design
        self._journal = journal
        self._folder = folder

    async def run(self, show: Callable[[str], None]) -> None:
        """Runs the sweep into the journal, and leaves the pools as it found them however it ends."""
        design, journal = self._design, self._journal
        journal.save(self._folder)
        prefill, decode = journal.pools["prefill"], journal.pools["decode"]
        try:
            if journal.roles_move or journal.scales:  # naming a ratio stops both
                await self._cluster.scale(prefill, decode, show)
            for repeat, ratio in design.turns():
                for rate in design.rates:
                    run = self._recorded(ratio, rate, repeat) or await self._measure(ratio, rate, repeat, show)
                    if run["measured"]["attainment"] < _HOPELESS * design.targets.attainment:
                        break
        finally:
            await self._cluster.scale(prefill, decode, show)
            if journal.scales:
                await self._cluster.let_scale(show)
            elif journal.roles_move:
                await self._cluster.let_roles_move(prefill + decode, show)
        journal.finished = True
        journal.save(self._folder)

    def _recorded(self, ratio: Ratio, rate: float, repeat: int) -> dict[str, Any] | None:
        key = (ratio.name, rate, repeat)
        return next((run for run in self._journal.runs if (run["layout"], run["rate_rps"], run["repeat"]) == key), None)

    async def _measure(self, ratio: Ratio, rate: float, repeat: int, show: Callable[[str], None]) -> dict[str, Any]:
        design, cluster = self._design, self._cluster
        if is_unloaded(await cluster.status()):  # the predictions may have taken longer than its idle_seconds
            await cluster.load()
        if ratio.prefill and ready_pools(await cluster.status()) != ratio._asdict():
            await cluster.scale(*ratio, show)
        label = f"Repeat {repeat + 1} of {design.repeats}, {ratio.name} at {figure(rate)} req/s"
        load, workers = design.load(rate, repeat), await self._workers(sum(ratio))
        step_tokens = 0 if ratio.prefill else step_to_pin(design.tuned)
        async with cluster.pinned(ratio.placement, targets=design.targets, step_tokens=step_tokens):
            measured = await run_load(cluster, load, lambda text: show(f"{label}: {text}"))
        if await self._workers(sum(ratio)) != workers:
            raise SetupError("a worker was replaced during a run, which is therefore dropped; carry on with --resume")
        predicted = simulate(
            ratio.layout(design.kind, design.tuned), load.requests, Options(load.block_tokens, targets=design.targets)
        )
        run = {
            "layout": ratio.name,
            "rate_rps": rate,
            "repeat": repeat,
            "seed": design.seed + repeat,
            "generator": measured.generator,
            "measured": design.figures(measured.outcomes, rate),
            "predicted": design.figures(predicted.outcomes, rate),
        }
        self._journal.runs.append(run)
        self._journal.save(self._folder)
        return run

    async def _workers(self, expected: int) -> set[str]:
        ready = {worker["id"] for worker in (await self._cluster.status())["workers"] if worker["state"] == "ready"}
        if len(ready) != expected:
            raise SetupError(f"{len(ready)} of the {expected} workers are ready; when all are, carry on with --resume")
        return ready
