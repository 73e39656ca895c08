"""The measurement on simulated H100s, where runs are long enough to find each side's goodput."""

import math
from typing import NamedTuple

from benchmarks.background import TARGET
from benchmarks.background.stepwise import Batch, StepwiseCluster
from benchmarks.placement import kind_of
from kvbaton.workloads.outcome import attainment
from kvbaton.workloads.shapes import Lengths, Synthetic
from kvbaton.workloads.workload import Targets
from kvbaton_core.registry.interface import Role
from kvbaton_core.tenants import Priority

_RESOLUTION, _STRIDE = 1.01, 1.1
_WARM_UP = 0.1  # the share of a run's requests that is not scored
_SECONDS, _SMOKE_SECONDS = 60, 1


class _Case(NamedTuple):
    batch: Batch
    model: str = "llama-3.1-70b"
    roles: tuple[Role, ...] = ("prefill", "prefill", "decode")
    shape: Synthetic = Synthetic("", Lengths(2000, "lognormal", 0.6), Lengths(150, "lognormal", 0.6))
    targets: Targets = Targets(2, 0.05)
    guess: float = 15

    def run(self, rate: float, priority: Priority | None, seconds: float) -> tuple[float, float]:
        """Returns the share of requests that meet the targets, and the batch's tokens per second."""
        batch = self.batch._replace(priority=priority) if priority else self.batch._replace(clients=0)
        cluster = StepwiseCluster(kind_of(self.model), self.roles, self.targets, batch, seconds)
        cluster.run(self.shape.requests(math.ceil(self.guess * seconds), rate) if rate else [])
        scored = cluster.outcomes[int(_WARM_UP * len(cluster.outcomes)) :]
        return attainment(scored, self.targets) if rate else 1, cluster.batch_tokens_per_second

    def goodput(self, priority: Priority | None, rate: float, seconds: float) -> float:
        good, bad = 0.0, math.inf
        while bad > good * _RESOLUTION and self.guess / 10 < rate < self.guess * 10:
            meets = self.run(rate, priority, seconds)[0] >= self.targets.attainment
            good, bad = (rate, bad) if meets else (good, rate)
            rate = bad / _STRIDE if not good else good * _STRIDE if bad == math.inf else math.sqrt(good * bad)
        return good


CASES = {
    "streams": _Case(Batch(Lengths(500, "lognormal", 0.6), Lengths(500, "lognormal", 0.6), clients=600)),
    "documents": _Case(Batch(Lengths(100_000), Lengths(200), clients=12)),
}


def measure(names: list[str], smoke: bool) -> None:
    seconds = _SMOKE_SECONDS if smoke else _SECONDS
    for name in names:
        case = CASES[name]
        if smoke:
            case = case._replace(batch=case.batch._replace(answer=Lengths(4), clients=4))
        alone = case.guess if smoke else case.goodput(None, case.guess, seconds)
        beside = case.guess if smoke else case.goodput(Priority.BACKGROUND, alone, seconds)
        cost = 1 - beside / alone
        print(f"{name}: goodput {alone:.2f} req/s alone, and {beside:.2f} beside the batch", end=", ")
        print(f"which costs {cost:.1%}; target {TARGET:.0%} {'met' if cost < TARGET else 'missed'}", flush=True)
        for priority, load in ((Priority.BACKGROUND, (1, 0.5, 0)), (Priority.NORMAL, (1, 0))):
            for share in load:
                met, tokens = case.run(share * alone, priority, seconds if share == 1 else seconds / 2)
                interactive = (
                    f"{share:.0%} of that goodput, of which {met:.0%} meets the targets" if share else "nothing"
                )
                print(f"  A {priority} batch gets {tokens:,.0f} tokens/s beside {interactive}", flush=True)
