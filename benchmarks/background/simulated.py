"""The measurement for a 70B model on simulated H100s, where runs are long enough to find each side's goodput."""

import math

from benchmarks.background import TARGET
from benchmarks.background.stepwise import Batch, StepwiseCluster
from benchmarks.placement import kind_of
from kvbaton.workloads.outcome import attainment
from kvbaton.workloads.shapes import Lengths, Synthetic
from kvbaton.workloads.workload import Targets
from kvbaton_core.jobs import Priority
from kvbaton_core.registry.interface import Role

_MODEL = "llama-3.1-70b"
_ROLES: tuple[Role, ...] = ("prefill", "prefill", "decode")
_INTERACTIVE = Synthetic("", Lengths(2000, "lognormal", 0.6), Lengths(150, "lognormal", 0.6))
_TARGETS = Targets(2, 0.05)
CASES = {
    "streams": Batch(Lengths(500, "lognormal", 0.6), Lengths(500, "lognormal", 0.6), clients=600),
    "documents": Batch(Lengths(100_000), Lengths(200), clients=12),
}
_NO_BATCH = CASES["streams"]._replace(clients=0)
_FIRST_RATE, _STRIDE, _RESOLUTION = 15, 1.04, 1.01
_WARM_UP = 0.1  # the share of a run's requests that is not scored
_REQUESTS, _SMOKE_REQUESTS = 1000, 15


def measure(names: list[str], smoke: bool) -> None:
    requests = _SMOKE_REQUESTS if smoke else _REQUESTS
    alone = _FIRST_RATE if smoke else _goodput(_NO_BATCH, _FIRST_RATE)
    for name in names:
        batch = Batch(Lengths(100), Lengths(4), clients=4) if smoke else CASES[name]
        beside = alone if smoke else _goodput(batch, alone)
        cost = 1 - beside / alone
        print(f"{name}: goodput {alone:.2f} req/s alone, and {beside:.2f} beside the batch", end=", ")
        print(f"which costs {cost:.1%}; target {TARGET:.0%} {'met' if cost < TARGET else 'missed'}", flush=True)
        for priority, shares in ((Priority.BACKGROUND, (1, 0.5, 0)), (Priority.NORMAL, (1, 0))):
            for share in shares:
                met, tokens = _run(
                    batch._replace(priority=priority), share * alone, int(share * requests), requests / alone
                )
                others = f"{share:.0%} of that goodput, of which {met:.0%} meets the targets" if share else "nothing"
                print(f"  A {priority} batch gets {tokens:,.0f} tokens/s beside {others}", flush=True)


def _goodput(batch: Batch, rate: float) -> float:
    good, bad = 0.0, math.inf
    while bad > good * _RESOLUTION and rate > _FIRST_RATE / 10:
        met, _ = _run(batch, rate, _REQUESTS, _REQUESTS / rate)
        good, bad = (rate, bad) if met >= _TARGETS.attainment else (good, rate)
        rate = bad / _STRIDE if not good else good * _STRIDE if bad == math.inf else math.sqrt(good * bad)
    return good


def _run(batch: Batch, rate: float, requests: int, seconds: float) -> tuple[float, float]:
    """Returns the share of the requests that meet the targets, and the batch's tokens per second over that time."""
    cluster = StepwiseCluster(kind_of(_MODEL), _ROLES, _TARGETS, batch, seconds)
    cluster.run(_INTERACTIVE.requests(requests, rate) if requests else [])
    scored = cluster.outcomes[int(_WARM_UP * requests) :]
    return attainment(scored, _TARGETS) if scored else 1, cluster.batch_tokens / seconds
