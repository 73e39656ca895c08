"""Goodput and ITL of kvbaton's placements and of `vllm serve`, on the same cores with the same arrivals.

vLLM runs first, then kvbaton's most important cells, and the report is written again after every run.
"""

import argparse
import os
import sys
import time
from collections.abc import Awaitable
from contextlib import aclosing
from datetime import UTC, datetime
from math import inf, isfinite
from pathlib import Path
from typing import Any

from benchmarks.checkout import ROOT, export_python_path
from benchmarks.cluster import ladder, planning
from benchmarks.cluster.gap import QUIET_SECONDS, time_gap
from benchmarks.cluster.neighbours import Neighbours, noise_remarks
from benchmarks.cluster.report import write_report
from benchmarks.cluster.results import OURS, PEER, SYSTEMS, WORKLOADS, Cell, Results, Run, Setup
from benchmarks.cluster.stage import Stage
from benchmarks.cluster.vllm_profile import PROFILED_STEP, profile_vllm
from benchmarks.options import add_model_flag, choose_output, fetch_model, parse_options
from benchmarks.processor import cpu_name, has_bfloat16, instructions
from kvbaton.bench.load_generator import run_load
from kvbaton.bench.profiler import Scope, take_profile
from kvbaton.bench.server import RequestFailedError
from kvbaton.cli.progress import run_until_stopped
from kvbaton.workloads.outcome import strain, summarise
from kvbaton_core.errors import KvbatonError, SetupError

CELLS = ("chat", "gap", *WORKLOADS[1:])
_PEER_CELLS = CELLS[:3]
"""The cells in which a target is set against vLLM."""
_SCOPE = Scope(device="cpu", most_prompt=1024, most_streams=32)
_SMOKE_SCOPE = Scope(device="cpu", most_prompt=256, most_streams=2, rounds=1)
_SMOKE_QUIET_SECONDS = 0.3
_BEST_VLLM: dict[str, Any] = {
    "vllm_dtype": "bfloat16" if has_bfloat16() else "float32",  # without the instructions it is several times slower
    "vllm_replicas": 1,
    "vllm_compiled": True,
}


class _OutOfTimeError(Exception):
    pass


class Benchmark:
    def __init__(self, options: argparse.Namespace, results: Results, stage: Stage) -> None:
        self._options = options
        self._results = results
        self._stage = stage
        self._began = time.monotonic()
        self.failures: list[str] = []

    async def run(self) -> None:
        options = self._options
        ours, peer = ([each for each in group if each in options.systems] for group in (OURS, [PEER]))
        async with aclosing(self._stage):
            await self._take_profiles(bool(ours), bool(peer))
            if options.plan_only:
                await self._stage.aclose()
                self._print_plans(ours + peer)
                return
            # vLLM is still up from its profile, and takes longest to start. It also sets a rate for `auto`.
            for name in options.peer_cells:
                await self._measure(name, peer)
            for name in options.cells:
                await self._measure(name, ours)
                if name in _PEER_CELLS and "auto" in ours:
                    await self._attempt(f"{name}, auto at vLLM's rate", self._match_the_peer(name))

    async def _take_profiles(self, ours: bool, peer: bool) -> None:
        results, scope = self._results, _SMOKE_SCOPE if self._options.smoke else _SCOPE
        if ours and "kvbaton" not in results.profiles:
            cluster, neighbours = await self._stage.cluster(), Neighbours()
            results.profiles["kvbaton"] = await take_profile(cluster, scope, lambda _: None)
            self._done("profiled kvbaton", neighbours.cores)
        if peer and PEER not in results.profiles:
            step, dtype = self._options.vllm_step or PROFILED_STEP, results.setup.vllm_dtype
            server, neighbours = await self._stage.vllm(step), Neighbours()
            results.profiles[PEER] = await profile_vllm(server, self._stage.model, dtype, step, scope)
            self._done("profiled vLLM", neighbours.cores)

    def _print_plans(self, systems: list[str]) -> None:
        for workload in (name for name in WORKLOADS if name in self._options.cells):
            for system in systems:
                cell = self._cell(workload, system)
                self._done(
                    f"{workload}, {system}: steps of {cell.plan.step_tokens}{', paced' * cell.plan.paced}; "
                    f"{cell.requests} requests near {cell.predicted:.3g} a second; "
                    f"about {cell.requests * cell.plan.busy_seconds:.0f} s a run"
                )

    async def _measure(self, name: str, systems: list[str]) -> None:
        """Runs the systems in turns, backwards every other time, so that a machine that drifts favours none."""
        turns = list(systems)
        while turns:
            for system in list(turns):
                turn = self._time_gap(system) if name == "gap" else self._try_a_rate(name, system)
                if not await self._attempt(f"{name}, {system}", turn):
                    turns.remove(system)
            turns.reverse()

    async def _attempt(self, name: str, turn: Awaitable[bool]) -> bool:
        """Returns whether there was a run to make, and it did not fail."""
        try:
            return await turn
        except (SetupError, KvbatonError, RequestFailedError) as error:
            self.failures.append(f"{name}: {error}")
            self._done(f"{self.failures[-1]}; going on with the other cells")
            await self._stage.aclose()
            return False

    async def _try_a_rate(self, workload: str, system: str) -> bool:
        cell = self._cell(workload, system)
        if (rate := ladder.next_rate(cell, self._options.rates, self._options.first_share)) is None:
            return False
        cell.runs.append(run := await self._run(workload, system, cell, rate))
        outcome = f"{run.figures['attainment']:.0%} within the targets, strain {run.strain or inf:.2f}"
        self._done(f"{workload}, {system} at {rate:g} req/s: {outcome}", run.others_cores)
        return True

    async def _match_the_peer(self, workload: str) -> bool:
        """Sends `auto` the arrivals of vLLM's best run, so that their TTFTs can be compared."""
        cell, matched = self._results.cells.get(workload, {}).get(PEER), self._results.at_peer_rate
        if not (cell and (best := ladder.best_run(cell))) or (
            workload in matched and matched[workload].rate == best.rate
        ):
            return False
        matched[workload] = run = await self._run(workload, "auto", cell, best.rate)
        ttft = run.figures["ttft_ms"]["p90"]
        self._done(f"{workload}, auto at vLLM's {run.rate:g} req/s: p90 TTFT {ttft:,.0f} ms", run.others_cores)
        return True

    async def _run(self, workload: str, system: str, cell: Cell, rate: float) -> Run:
        """Sends a cell's requests to a system, which need not be the cell's own."""
        self._check_time()
        load = planning.load(workload, cell.requests, rate, cell.seed)
        async with self._stage.serving(system, self._cell(workload, system).plan, load.targets) as server:
            about, began = await server.describe(), datetime.now(UTC).isoformat(timespec="seconds")
            neighbours = Neighbours()
            measured = await run_load(server, load, lambda _: None)
        outcomes = planning.scored(measured.outcomes)
        figures, stretched = summarise(outcomes, load.targets), strain(outcomes, load.targets)
        if figures["failed"] == len(outcomes):
            raise RequestFailedError(f"every request failed: {next(iter(figures['errors']))}")
        return Run(
            rate=rate,
            strain=stretched if isfinite(stretched) else None,
            began=began,
            server=about,
            figures=figures,
            generator=measured.generator,
            others_cores=neighbours.cores,
        )

    async def _time_gap(self, system: str) -> bool:
        """Times one system's ITL. kvbaton keeps its default settings, and vLLM its best step for chat."""
        if len(gaps := self._results.gaps.setdefault(system, [])) >= self._options.gap_repeats:
            return False
        self._check_time()
        plan = self._cell("chat", PEER if system == PEER else "auto").plan
        quiet_seconds = _SMOKE_QUIET_SECONDS if self._options.smoke else QUIET_SECONDS
        async with self._stage.serving(system, plan) as server:
            gaps.append(gap := await time_gap(server, plan.step_tokens, quiet_seconds))
        self._done(
            f"ITL, {system}: usually {gap.usual * 1000:.0f} ms, at worst {gap.worst * 1000:.0f}", gap.others_cores
        )
        return True

    def _cell(self, workload: str, system: str) -> Cell:
        return planning.plan_workload(self._results, workload, self._options.seconds, self._options.vllm_step)[system]

    def _check_time(self) -> None:
        if time.monotonic() - self._began > 60 * self._options.minutes:
            raise _OutOfTimeError

    def _done(self, text: str, others_cores: float = 0) -> None:
        line = "; ".join([text, *noise_remarks(others_cores)])
        print(f"[{(time.monotonic() - self._began) / 60:4.1f} min] {line}", file=sys.stderr)
        self._results.save(self._options.out / "results.json")
        write_report(self._results, self._options.out)


def main() -> None:
    options = _parse_arguments()
    export_python_path()
    options.out.mkdir(parents=True, exist_ok=True)
    asked = {name: value for name in _BEST_VLLM if (value := getattr(options, name)) is not None}
    setup = Setup(
        model=options.model,
        cpu=cpu_name(),
        instructions=instructions(),
        cores=len(os.sched_getaffinity(0)),
        seed=options.seed,
        smoke=options.smoke,
        **_BEST_VLLM | asked,
    )
    try:
        resume = options.resume or options.again
        results = Results.open(options.out / "results.json", setup, resume, _BEST_VLLM.keys() - asked)
        if options.again:
            results.forget(options.cells, options.systems)
        model = fetch_model(options.model)
        benchmark = Benchmark(
            options, results, Stage(results.setup, model, options.vllm.absolute() / "bin/python", options.out)
        )
        run_until_stopped(benchmark.run())
    except (_OutOfTimeError, KeyboardInterrupt):
        print("Stopped. The same command with --resume carries on.", file=sys.stderr)
    except SetupError as error:
        raise SystemExit(str(error)) from None
    print(f"{write_report(results, options.out)}\nSaved in {options.out}")
    if benchmark.failures:
        raise SystemExit("\n".join(["These cells failed:", *benchmark.failures]))


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cluster", description=__doc__)
    if not hasattr(os, "sched_getaffinity"):
        parser.error("this benchmark needs Linux")
    add = parser.add_argument
    add("--cells", nargs="+", choices=CELLS, help=f"by default all, and for vLLM {', '.join(_PEER_CELLS)}")
    add("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    add("--seconds", type=float, default=45, help="about how long each run of a cell that is not yet planned lasts")
    add("--rates", type=int, default=2, help="to try in each cell, at least; more of them narrow its interval")
    add("--first-share", type=float, default=ladder.FIRST_SHARE, help="of the predicted rate, at which a cell starts")
    add("--gap-repeats", type=int, default=3)
    add("--minutes", type=float, default=inf, help="after which no run starts")
    add("--seed", type=int, help="of the arrivals; by default the planner picks a typical one for each workload")
    add("--vllm", type=Path, default=ROOT / ".venv-vllm", help="vLLM's Python environment")
    add("--vllm-step", type=int, help="in place of the planner's choices, each of which costs a start")
    add("--vllm-replicas", type=int, help="its --data-parallel-size")
    add("--vllm-compiled", action=argparse.BooleanOptionalAction)
    add("--vllm-dtype", choices=("bfloat16", "float32"), help="by default, the faster on this processor")
    add("--out", type=Path, help="in place of benchmarks/results/cluster")
    add("--plan-only", action="store_true", help="take the profiles, and say what would be run")
    add("--resume", action="store_true", help="measure only what the results lack")
    add("--again", action="store_true", help="plan and measure these cells anew, and keep the others")
    add_model_flag(parser)
    options = parse_options(
        parser,
        cells=CELLS[:2],
        seconds=0.2,
        rates=1,
        gap_repeats=1,
        seed=0,
        vllm_step=PROFILED_STEP,
        vllm_compiled=False,
    )
    options.peer_cells = [name for name in CELLS if name in (options.cells or _PEER_CELLS)]
    options.cells = [name for name in CELLS if name in (options.cells or CELLS)]
    options.out = choose_output(options.out, "cluster", options.smoke, options.model)
    for name in ("seconds", "rates", "first_share", "gap_repeats", "minutes", "vllm_step", "vllm_replicas"):
        if (value := getattr(options, name)) is not None and not value > 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0")
    if PEER in options.systems and not (options.vllm / "bin" / "python").exists():
        parser.error(f"there is no vLLM in {options.vllm}; `make .venv-vllm/installed` builds it")
    return options


if __name__ == "__main__":
    main()
