"""The measurement on a running cluster. The sides take turns, since a host's speed drifts."""

import argparse
import asyncio
import contextlib
import math
import random
import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from statistics import fmean, median

import numpy as np

from benchmarks.background import TARGET
from benchmarks.checkout import RESULTS
from benchmarks.cluster.servers import kvbaton_serve
from benchmarks.options import fetch_model
from kvbaton import AsyncClient, KvbatonError
from kvbaton.bench.cluster import Cluster
from kvbaton.bench.load_generator import LoadSpec, run_load
from kvbaton.calls import PriorityName
from kvbaton.connection import Connection
from kvbaton.workloads.outcome import Outcome, attainment, strain
from kvbaton.workloads.shapes import Lengths, Synthetic
from kvbaton.workloads.workload import Targets
from kvbaton_core.percentile import percentile

_BATCH_CLIENTS = 16
_LEAD_IN_SHARE = 0.15  # of a turn, in which the batch fills the cluster before anything is counted
_PROBES = 3
_MOST_STRIDE = 1.25
_LADDER = (0.85, 1, 1.15)  # times the goodput
_SIDES: tuple[PriorityName | None, ...] = (None, "background")
_DRAWS = 1000
_LONE_RATE = 0.3  # times a turn's seconds is the number of requests that go one at a time


@dataclass(slots=True)
class _Batch:
    """The tokens of the endless supply that have been done: a prompt's at its first token, and each of its answer."""

    tokens: int = 0


@dataclass(frozen=True, slots=True)
class _Turn:
    outcomes: list[Outcome]
    batch_tokens_per_second: float


_Cell = tuple[PriorityName | None, float]
"""The priority of the batch, if there is one, and the interactive rate."""
_Round = dict[_Cell, _Turn]


@dataclass(frozen=True, slots=True)
class _Bench:
    cluster: Cluster
    client: AsyncClient
    targets: Targets
    options: argparse.Namespace

    async def turn(
        self, rate: float, seed: int, beside: PriorityName | None = None, concurrency: int | None = None
    ) -> _Turn:
        """Sends the seed's arrivals, with new prompts, beside a batch of that priority or alone."""
        options = self.options
        shape = Synthetic("", Lengths(options.prompt_tokens), Lengths(options.answer_tokens))
        requests = shape.requests(max(2, round(rate * options.seconds)), rate, seed)
        load = LoadSpec(requests, None, self.targets, concurrency)
        async with self._batch(beside) as batch:
            began = time.monotonic()
            measured = await run_load(self.cluster, load, lambda progress: None)
            return _Turn(measured.outcomes, batch.tokens / (time.monotonic() - began))

    async def batch_alone(self, priority: PriorityName) -> float:
        async with self._batch(priority) as batch:
            await asyncio.sleep(self.options.seconds)
            return float(batch.tokens / self.options.seconds)

    async def near_goodput(self, rate: float) -> float:
        """Returns a rate at which about 90% of a turn's requests meet the targets, by stepping from this one."""
        for probe in range(_PROBES):
            found = strain((await self.turn(rate, seed=-1 - probe)).outcomes, self.targets)
            print(f"At {rate:.2f} req/s, the 90th percentile is at {found:.2f} of its target", flush=True)
            rate /= min(max(found**0.5, 1 / _MOST_STRIDE), _MOST_STRIDE)
        return rate

    @contextlib.asynccontextmanager
    async def _batch(self, priority: PriorityName | None) -> AsyncIterator[_Batch]:
        batch = _Batch()
        while (await self.client.status())["active_requests"]:  # noqa: ASYNC110 - the last turn's are being cancelled
            await asyncio.sleep(0.05)
        async with asyncio.TaskGroup() as group:
            count = _BATCH_CLIENTS if priority else 0
            clients = [group.create_task(self._keep_asking(batch, priority)) for _ in range(count)]
            await asyncio.sleep(_LEAD_IN_SHARE * self.options.seconds if priority else 0)
            batch.tokens = 0
            yield batch
            for client in clients:
                client.cancel()

    async def _keep_asking(self, batch: _Batch, priority: PriorityName | None) -> None:
        while True:
            prompt = list(secrets.token_bytes(self.options.prompt_tokens))
            uncounted, length = len(prompt), self.options.answer_tokens
            try:
                async with self.client.generate(prompt, max_tokens=length, ignore_eos=True, priority=priority) as it:
                    async for chunk in it:
                        batch.tokens, uncounted = batch.tokens + uncounted + len(chunk.token_ids), 0
            except KvbatonError as error:
                if not error.retry_after_seconds:
                    raise
                await asyncio.sleep(error.retry_after_seconds)


async def measure(options: argparse.Namespace) -> None:
    async with contextlib.AsyncExitStack() as stack:
        if options.address:
            cluster = await stack.enter_async_context(Cluster(Connection.to(options.address, None, None)))
        else:
            RESULTS.mkdir(exist_ok=True)
            serving = kvbaton_serve(fetch_model(options.model), RESULTS / "background.log")
            cluster = await stack.enter_async_context(serving)
        client = await stack.enter_async_context(AsyncClient((await cluster.describe())["address"]))
        targets = (await client.status())["targets"]
        await _compare(_Bench(cluster, client, Targets(targets["ttft_seconds"], targets["tpot_seconds"]), options))


async def _compare(bench: _Bench) -> None:
    options = bench.options
    capacity, idle = await bench.batch_alone("normal"), await bench.batch_alone("background")
    print(f"On an idle cluster the batch gets {idle:.0f} tokens/s in the background, and {capacity:.0f} as normal")
    for beside in _SIDES:  # far below the goodput, where workers that share a CPU slow each other most
        lone = await bench.turn(_LONE_RATE, 0, beside, concurrency=1)
        ttft, tpot = _medians_ms(lone.outcomes)
        figures = f"TTFT {ttft:.0f} ms, TPOT {tpot:.1f} ms, batch {lone.batch_tokens_per_second:.0f} tokens/s"
        print(f"One request at a time, {_name(beside)}: {figures}", flush=True)
    rate = options.rate or await bench.near_goodput(capacity / (options.prompt_tokens + options.answer_tokens))
    rounds: list[_Round] = []
    for seed in range(options.rounds):
        cells: list[_Cell] = [(beside, share * rate) for share in _LADDER for beside in _SIDES]
        if seed % 2:
            cells.reverse()
        elif not seed:  # the control
            cells.append(("normal", rate))
        rounds.append({(beside, rate): await bench.turn(rate, seed, beside) for beside, rate in cells})
        shares = (f"{attainment(rounds[-1][cell].outcomes, bench.targets):.0%}" for cell in rounds[0] if cell in cells)
        print(f"Round {seed + 1}, in the table's order:", *shares, flush=True)
    _report(rounds, bench.targets)


def _report(rounds: list[_Round], targets: Targets) -> None:
    print(f"\nInteractive traffic against {targets.ttft:g} s and {targets.tpot * 1000:g} ms:\n")
    headings = "Requests/s | Requests | Within targets | Median TTFT, ms | Median TPOT, ms | Batch, tokens/s"
    print(f"| | {headings} |\n" + "|---" * 7 + "|")
    for (beside, rate), turns in _by_cell(rounds).items():
        outcomes = [outcome for turn in turns for outcome in turn.outcomes]
        ttft, tpot = _medians_ms(outcomes)
        figures = f"{len(outcomes)} | {attainment(outcomes, targets):.1%} | {ttft:.0f} | {tpot:.1f}"
        batch = fmean(each.batch_tokens_per_second for each in turns)
        print(f"| {_name(beside)} | {rate:.2f} | {figures} | {batch:.0f} |")
    rng = random.Random(0)  # whole rounds are drawn, since their turns meet the same drift
    draws = [_goodput_cost(rng.choices(rounds, k=len(rounds)), targets) for _ in range(_DRAWS)]
    cost, low, high = _goodput_cost(rounds, targets), percentile(draws, 2.5), percentile(draws, 97.5)
    verdict = "met" if high < TARGET else "missed" if low >= TARGET else "not settled by this run"
    interval = f"95% interval {low:.1%} to {high:.1%}"
    print(f"\nBackground work costs {cost:.1%} ({interval}) of the goodput; target {TARGET:.0%} {verdict}")


def _by_cell(rounds: list[_Round]) -> dict[_Cell, list[_Turn]]:
    cells = dict.fromkeys(cell for each in rounds for cell in each)
    return {cell: [each[cell] for each in rounds if cell in each] for cell in cells}


def _goodput_cost(rounds: list[_Round], targets: Targets) -> float:
    """Returns how much lower a rate gives the same attainment beside background work, or 1 if the rates do not tell.

    It fits two parallel lines to the log odds of a miss against the log of the rate.
    """
    terms, log_odds = [], []
    for (beside, rate), turns in _by_cell(rounds).items():
        if beside in _SIDES:
            met = [outcome.meets(targets) for turn in turns for outcome in turn.outcomes]
            terms.append((1, math.log(rate), beside is not None))
            log_odds.append(math.log((met.count(False) + 0.5) / (met.count(True) + 0.5)))  # finite with no miss too
    _, slope, shift = np.linalg.lstsq(np.array(terms), np.array(log_odds))[0]
    return 1 - math.exp(min(-shift / slope, 1)) if slope > 0 else 1


def _medians_ms(outcomes: list[Outcome]) -> tuple[float, float]:
    return 1000 * median(each.ttft for each in outcomes), 1000 * median(each.tpot for each in outcomes)


def _name(beside: PriorityName | None) -> str:
    return f"beside a {beside} batch" if beside else "alone"
