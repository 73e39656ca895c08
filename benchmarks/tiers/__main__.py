"""Times a restore from disk, and the goodput with and without a store. It needs Linux."""

import argparse
import asyncio
import json
import os
import sys
import tempfile
from contextlib import AsyncExitStack
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.checkout import RESULTS
from benchmarks.cluster.servers import kvbaton_serve
from benchmarks.engine.comparison import paired_ratio
from benchmarks.options import add_model_flag, choose_output, fetch_model, parse_options
from benchmarks.tiers.conversations import (
    BLOCK,
    TARGETS,
    Conversations,
    Run,
    Sender,
    bracket,
    goodput,
    next_rate,
    simulate_runs,
)
from benchmarks.tiers.overhead import capacities_side_by_side, goodputs_in_turns, new_prompts
from kvbaton.bench.cluster import Cluster, as_running
from kvbaton.bench.profiler import Measurements, Profiler, Scope
from kvbaton.planner.layout import Layout, Tiers
from kvbaton.planner.simulator.cluster import Options, simulate
from kvbaton.workloads.outcome import Outcome, summarise
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.engine.builtin.config import parse_config
from kvbaton_core.settings import USUAL_STORE_BYTES

_WORKERS, _TIMES_THEIR_KV = 2, 4
_FIRST_SHARE = 0.85  # of the predicted goodput
_SIMULATED_RATES = 16


class System:
    """One cluster under test. Each measurement is predicted from the rounds of its profile on either side."""

    def __init__(self, options: argparse.Namespace, cluster: Cluster, status: dict[str, Any]) -> None:
        self.cluster = cluster
        self._options = options
        self._status = status
        self._tiers = Tiers(store_bytes=USUAL_STORE_BYTES) if status["tiers"] else Tiers()
        scope = Scope(most_prompt=options.history_tokens + BLOCK, most_streams=4)
        self._profiler = Profiler(cluster, status, scope, lambda text: None)
        self._rounds: list[Measurements] = []
        number = round(_TIMES_THEIR_KV * _WORKERS * options.kv_tokens / options.history_tokens)
        self._conversations = Conversations(number, options.history_tokens)
        self._openings = self._conversations.openings(options.spacing)
        self._sender = Sender(cluster)

    @property
    def layout(self) -> Layout:
        kind = as_running(self._profiler.profile(self._rounds[-2:]).worker_kind(), self._status)
        return Layout(1, 1, kind, kind, "auto").with_tiers(self._tiers)

    async def profile(self) -> None:
        self._rounds.append(await self._profiler.take_round())

    async def open_conversations(self) -> None:
        await self._sender.send(self._openings, scored=False)

    async def time_restores(self, store: Path) -> dict[str, Any]:
        """Times the oldest conversations, which the workers have evicted, in turns with new prompts of that length."""
        times = dict[str, list[float]](computed=[], restored=[])
        for opening in self._openings[: self._options.repeats]:
            for name, request in (("computed", opening._replace(blocks=())), ("restored", opening)):
                await asyncio.to_thread(_drop_from_page_cache, store)
                (outcome,) = await self._sender.send([request._replace(at=0, output_tokens=1)], scored=False)
                if outcome.restored_tokens != (name == "restored") * (request.input_tokens - 1) // BLOCK * BLOCK:
                    raise SystemExit(f"a prompt that was to be {name} restored {outcome.restored_tokens} tokens")
                times[name].append(outcome.ttft)
        (tier,) = (await self.cluster.status())["tiers"]
        if speed := tier["read_bytes_per_second"]:  # a smoke run reads too little to time
            self._tiers = replace(self._tiers, store_bytes_per_second=speed)
        return times | {"bytes_per_second": speed}

    async def find_goodput(self, requests: int) -> dict[str, Any]:
        options, runs = self._options, list[Run]()
        rate = _FIRST_SHARE * self._predict_goodput(requests)
        while len(runs) < options.rates + (0 if goodput(runs) else options.further_rates):
            runs.append(Run(rate, await self._sender.send(self._conversations.turns(rate, requests, options.seed))))
            print(f"{rate:.2f} requests/s: at {runs[-1].strain:.2f} of the targets", file=sys.stderr)
            rate = next_rate(runs)
        await self.profile()
        return {
            "goodput": goodput(runs),
            "bracket": [run and run.rate for run in bracket(runs)],
            "hit_rate": _hit_rate([outcome for run in runs for outcome in run.outcomes]),
            "predicted_goodput": self._predict_goodput(requests),
            "predicted_hit_rate": _hit_rate(self._sender.replay(self.layout)),
            "runs": [{"rate": run.rate} | summarise(run.outcomes, TARGETS) for run in runs],
            "profile": self._profiler.profile(self._rounds[-2:]).model_dump(),
        }

    def _predict_goodput(self, requests: int) -> float:
        layout, rate, runs = self.layout, 1.0, list[Run]()
        for _ in range(_SIMULATED_RATES):
            turns = self._conversations.turns(rate, requests, self._options.seed)
            runs.append(Run(rate, simulate_runs(layout, [self._openings, turns])[-requests:]))
            rate = next_rate(runs)
        return goodput(runs) or runs[-1].rate


async def _compare_without_reuse(options: argparse.Namespace, plain: System, stored: System) -> dict[str, Any]:
    run = [plain.cluster, stored.cluster], options.turns, options.turn_requests
    without, with_store = await goodputs_in_turns(*run)
    await stored.profile()
    load = new_prompts(options.turn_requests)
    simulated = simulate(stored.layout, load.requests, Options(concurrency=load.concurrency, targets=load.targets))
    capacities = await capacities_side_by_side(*run)
    return {
        "rates": {"no tier": without, "store": with_store},
        "predicted": summarise(simulated.outcomes, load.targets)["good_requests_per_second"],
        "in turns": asdict(paired_ratio(with_store, without)),
        "side by side": asdict(paired_ratio(*reversed(capacities))),
    }


def _drop_from_page_cache(folder: Path) -> None:
    os.sync()
    for path in folder.rglob("*.kv"):
        if not path.name.endswith(".tmp.kv"):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _hit_rate(outcomes: list[Outcome]) -> float:
    return float(summarise(outcomes, TARGETS)["cache_hit_rate"])


def _report(results: dict[str, Any]) -> str:
    restore, returning, new = results["restore"], results["returning"], results["never_repeating"]
    restored, computed = median(restore["restored"]), median(restore["computed"])
    times = f"{restored * 1000:,.0f} over {computed * 1000:,.0f} ms"
    rows = [
        ("TTFT restored from disk, over computed", f"{restored / computed:.3f} ({times})", restored <= computed / 10)
    ]
    with_store, without = (returning[name]["goodput"] for name in ("store", "no tier"))
    gain = with_store / without if with_store and without else None
    figure = f"{gain:.2f}x ({with_store:.2f} over {without:.2f} requests/s)" if gain else "not settled"
    rows.append(("Goodput on returning conversations, over no tier", figure, bool(gain and gain >= 3)))
    for method in ("in turns", "side by side"):
        ratio, interval = new[method]["value"], new[method]["interval"]
        figure = f"{ratio:.3f}x" + (" ({:.3f}-{:.3f})".format(*interval) if interval else "")
        rows.append((f"The same on traffic that never repeats, {method}", figure, ratio >= 0.97))
    for name, cell in returning.items():
        predicted, measured = cell["predicted_hit_rate"], cell["hit_rate"]
        figure = f"{predicted:.1%} for {measured:.1%}"
        rows.append((f"Predicted hit rate, {name}", figure, abs(predicted - measured) <= 0.03))
    goodputs = {name: (cell["predicted_goodput"], cell["goodput"]) for name, cell in returning.items()}
    goodputs["never repeating"] = new["predicted"], median(new["rates"]["store"])
    for name, (predicted, measured) in goodputs.items():
        figure = f"{predicted:.2f} for {measured:.2f} ({predicted / measured - 1:+.0%})" if measured else "not settled"
        rows.append((f"Predicted goodput, {name}", figure, bool(measured and abs(predicted / measured - 1) <= 0.15)))
    lines = [f"| {name} | {figure} | {'met' if is_met else 'missed'} |" for name, figure, is_met in rows]
    return "\n".join(["| | Measured | Target |", "|---|---|---|", *lines])


async def _measure(options: argparse.Namespace, output: Path) -> dict[str, Any]:
    """Runs each cluster alone, except where they take turns, since an idle one takes a tenth of the two cores."""
    model, log = fetch_model(options.model), output.with_suffix(".log")
    kv_bytes = 2 * options.kv_tokens * parse_config(Checkpoint.open(model).config).kv_values_per_token

    async def start(stack: AsyncExitStack, **tiers: Path) -> System:
        cluster = await stack.enter_async_context(kvbaton_serve(model, log, kv_cache=kv_bytes, kv_bits=16, **tiers))
        system = System(options, cluster, await cluster.status())
        await system.profile()
        return system

    results: dict[str, Any] = {"version": 1, "model": options.model, "smoke": options.smoke}
    async with AsyncExitStack() as to_the_end:
        to_the_end.callback(lambda: output.write_text(json.dumps(results, indent=1)))
        store = Path(to_the_end.enter_context(tempfile.TemporaryDirectory(dir=options.disk or output.parent)))
        async with AsyncExitStack() as until_compared:
            plain = await start(until_compared)
            await plain.open_conversations()
            results["returning"] = {"no tier": await plain.find_goodput(options.requests[0])}
            stored = await start(to_the_end, kv_store=store)
            results["never_repeating"] = await _compare_without_reuse(options, plain, stored)
        await stored.open_conversations()
        results["restore"] = await stored.time_restores(store)
        results["returning"]["store"] = await stored.find_goodput(options.requests[1])
    return results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tiers", description=__doc__)
    add_model_flag(parser)
    parser.add_argument("--output", type=Path, help=f"in place of {RESULTS.name}/tiers.json")
    parser.add_argument("--disk", type=Path, help="a folder on the disk for the store; by default, the output's")
    parser.add_argument("--kv-tokens", type=int, default=8000, help="in each worker's cache")
    parser.add_argument("--history-tokens", type=int, default=2000, help="of each conversation")
    parser.add_argument("--spacing", type=float, default=1.5, help="seconds between the conversations' first turns")
    parser.add_argument("--repeats", type=int, default=5, help="of the lone restore")
    parser.add_argument("--requests", type=int, nargs=2, default=[30, 120], help="at a rate, without and with a store")
    parser.add_argument("--rates", type=int, default=3, help="for each cluster")
    parser.add_argument("--further-rates", type=int, default=2, help="until one has met the targets and one has missed")
    parser.add_argument("--turns", type=int, default=12, help="of each cluster, on traffic that never repeats")
    parser.add_argument("--turn-requests", type=int, default=18)
    parser.add_argument("--seed", type=int, default=0)
    small = {"kv_tokens": 1024, "history_tokens": 700, "spacing": 0.05, "repeats": 1, "requests": [4, 4], "rates": 1}
    options = parse_options(parser, **small, further_rates=0, turns=1, turn_requests=2)
    output = choose_output(options.output, "tiers.json", options.smoke, options.model)
    output.parent.mkdir(parents=True, exist_ok=True)
    print(_report(asyncio.run(_measure(options, output))))


if __name__ == "__main__":
    main()
