"""Conversations that come back in random order, and the highest rate at which a cluster serves them."""

import math
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import compress, count
from typing import NamedTuple

from kvbaton.bench.cluster import Cluster
from kvbaton.bench.load_generator import LoadSpec, Prompts, run_load
from kvbaton.planner.layout import Layout
from kvbaton.planner.simulator.cluster import Options, simulate
from kvbaton.workloads.outcome import Outcome, strain
from kvbaton.workloads.shapes import USUAL_TARGETS, arrival_times
from kvbaton.workloads.workload import Request

BLOCK = 16
MESSAGE_TOKENS = ANSWER_TOKENS = 32
TARGETS = USUAL_TARGETS["documents"]  # a prompt that is computed afresh must be able to meet them
_PAUSE_SECONDS = 5  # the least between two turns, unless no conversation has paused so long
_LEAST_STRIDE, _MOST_STRIDE = 1.2, 2.0
_BETWEEN_RUNS = 60  # simulated seconds


@dataclass(frozen=True, slots=True)
class Conversations:
    number: int
    history_tokens: int
    _names: Iterator[int] = field(default_factory=lambda: count(1 << 20))

    def openings(self, spacing: float) -> list[Request]:
        """Returns the requests that have each conversation's history computed."""
        blocks = self.history_tokens // BLOCK
        return [
            Request(index * spacing, self.history_tokens, 2, tuple(range(index * blocks, (index + 1) * blocks)))
            for index in range(self.number)
        ]

    def turns(self, rate: float, requests: int, seed: int) -> list[Request]:
        """Returns a run's requests. Every run goes on from the same histories, so the KV in use does not grow."""
        source, turns = random.Random(seed), []
        latest = [opening._replace(at=-math.inf, output_tokens=0) for opening in self.openings(0)]
        for at in arrival_times(requests, rate, 1.0, seed):
            paused = [index for index, turn in enumerate(latest) if at - turn.at >= _PAUSE_SECONDS]
            index = source.choice(paused or [latest.index(min(latest))])
            prompt = latest[index].input_tokens + latest[index].output_tokens + MESSAGE_TOKENS
            new_blocks = (prompt + ANSWER_TOKENS) // BLOCK - len(latest[index].blocks)
            blocks = (*latest[index].blocks, *(next(self._names) for _ in range(new_blocks)))
            latest[index] = Request(at, prompt, ANSWER_TOKENS, blocks)
            turns.append(latest[index])
        return turns


class Run(NamedTuple):
    rate: float
    outcomes: list[Outcome]

    @property
    def strain(self) -> float:
        return strain(self.outcomes, TARGETS)


class Sender:
    """Sends runs to one cluster, and keeps them, so that the simulator can be given the very same."""

    def __init__(self, cluster: Cluster) -> None:
        self._prompts = Prompts(BLOCK)
        self._cluster = cluster
        self._sent: list[list[Request]] = []
        self._scored: list[bool] = []  # for each request

    async def send(self, requests: list[Request], scored: bool = True) -> list[Outcome]:
        self._sent.append(requests)
        self._scored += [scored] * len(requests)
        load = LoadSpec(requests, BLOCK, TARGETS, skips_idle=True, prompts=self._prompts)
        return (await run_load(self._cluster, load, lambda text: None)).outcomes

    def replay(self, layout: Layout) -> list[Outcome]:
        """Simulates all that was sent, and returns the outcomes that are scored."""
        return list(compress(simulate_runs(layout, self._sent), self._scored))


def simulate_runs(layout: Layout, runs: Iterable[list[Request]]) -> list[Outcome]:
    requests: list[Request] = []
    for run in runs:
        began = requests[-1].at + _BETWEEN_RUNS if requests else 0
        requests += (request._replace(at=began + request.at) for request in run)
    return simulate(layout, requests, Options(BLOCK, exact_pages=True, targets=TARGETS)).outcomes


def bracket(runs: list[Run]) -> tuple[Run | None, Run | None]:
    """Returns the fastest run that met the targets below any that missed, and the slowest that missed."""
    missed = min((run for run in runs if run.strain > 1), key=lambda run: run.rate, default=None)
    below = [run for run in runs if not missed or run.rate < missed.rate]
    return max(below, key=lambda run: run.rate, default=None), missed


def next_rate(runs: list[Run]) -> float:
    """Returns a rate between one that met the targets and one that missed, or else a stride beyond the last."""
    met, missed = bracket(runs)
    if met and missed:
        return math.sqrt(met.rate * missed.rate)
    last = runs[-1]
    stride = min(max(math.exp(abs(math.log(last.strain)) / 2), _LEAST_STRIDE), _MOST_STRIDE)
    return last.rate * stride if met else last.rate / stride


def goodput(runs: list[Run]) -> float | None:
    """Returns the rate at which the strain reaches 1, if it has been seen on both sides."""
    met, missed = bracket(runs)
    if not (met and missed):
        return None
    return float(met.rate * (missed.rate / met.rate) ** (math.log(met.strain) / math.log(met.strain / missed.strain)))
