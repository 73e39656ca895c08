"""Works out how many workers each pool needs to meet the latency targets. The supervisor and `plan` both run it."""

import math
import statistics
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvbaton_core.balance import Demand
from kvbaton_core.registry.interface import Role
from kvbaton_core.settings import PlacementMode

USUAL_START_SECONDS = 180
_SAMPLE_SECONDS = 5
_SILENCE_SECONDS = 15  # with no report for this long, what came before no longer shows that workers are spare
_LEAST_SAMPLES = 3
_MEMORY_STARTS = 3  # a worker that went too soon costs a start to get back, so slow starts call for more evidence
_MEMORY_SECONDS = (60, 1800)
_MOST_USE = 0.9  # of a worker's time; the rest is for the traffic's changes from one minute to the next
_MOST_UNSERVED = 3  # for each request that was served: clients retry, so refusals overstate the demand


@dataclass(frozen=True, slots=True, kw_only=True)
class ScalingRules:
    """The settings that scaling follows. The TPOT target is not here, since `Demand.decode` is measured at it."""

    min_workers: int
    max_workers: int
    ttft: float
    placement: PlacementMode = "auto"
    min_prefill: int = 1
    min_decode: int = 1
    roles_move: bool = True
    """Whether workers can change pools. If not, each pool is sized for its own work."""


class Decision(NamedTuple):
    pools: dict[Role, int]
    reason: str


class _Sample(NamedTuple):
    """The demand per second over a few seconds, that of unserved requests included."""

    at: float
    prefill: float
    decode: float
    requests: float


class Scaler:
    """Advises on the pools' sizes. It grows them for the demand that a new worker will meet, and shrinks them late."""

    def __init__(self, rules: ScalingRules, start_seconds: float = USUAL_START_SECONDS) -> None:
        self.rules = rules
        self.start_seconds = start_seconds
        """How long a worker takes from being asked for to being ready, its host included."""
        self._noted_at = self._sampled_at = -math.inf
        self._heard_since = math.inf
        self._demand = Demand()
        self._waiting = 0
        self._samples: deque[_Sample] = deque()
        self._needs: deque[tuple[float, float, float]] = deque()

    def note(self, now: float, demand: Demand, waiting: int) -> None:
        """Adds the routers' demand since the last call, and the requests now in their queues.

        Call it only if a router has answered, since silence does not mean that there is no traffic.
        """
        was_silent, self._noted_at = now - self._noted_at > _SILENCE_SECONDS, now
        if was_silent:  # this demand has built up over an unknown time
            self._samples.clear()
            self._heard_since = self._sampled_at = now
            self._demand, self._waiting = Demand(), waiting
            return
        self._demand.add(*demand.figures)
        if (seconds := now - self._sampled_at) < _SAMPLE_SECONDS:
            return
        served, unserved = self._demand, self._demand.refused + waiting - self._waiting
        scale = (1 + min(unserved / max(served.requests, 1), _MOST_UNSERVED)) / seconds
        decode = served.decode + served.whole
        self._samples.append(_Sample(now, scale * served.prefill, scale * decode, scale * served.requests))
        self._demand, self._waiting, self._sampled_at = Demand(), waiting, now
        while self._samples[0].at < now - self._memory_seconds:
            self._samples.popleft()
        if len(self._samples) >= _LEAST_SAMPLES:
            self._needs.append((now, *self._need()))
            while self._needs[0][0] < now - self._memory_seconds:
                self._needs.popleft()

    def advise(self, now: float, pools: Mapping[Role, int], ready: Mapping[Role, int]) -> Decision | None:
        """Returns new sizes for the pools, or None to keep them. `pools` counts workers that are still to start."""
        held = {"prefill": pools.get("prefill", 0), "decode": pools.get("decode", 0)}
        total = sum(held.values())
        wanted, why = total, f"The cluster may have {self.rules.min_workers} to {self.rules.max_workers} workers"
        if self._needs and now - self._noted_at <= _SILENCE_SECONDS:
            need, most = sum(self._needs[-1][1:]), max(sum(each[1:]) for each in self._needs)
            if need > total:
                wanted, why = math.ceil(need), f"The traffic will need {need:.1f} workers"
            elif now - self._heard_since >= self._memory_seconds and sum(ready.values()) >= total:
                wanted, why = min(total, math.ceil(most)), f"The traffic has needed at most {most:.1f} workers"
        wanted = min(max(wanted, self.rules.min_workers), self.rules.max_workers)
        if wanted == total:
            return None
        most_prefill = max(0, wanted - self.rules.min_decode)
        prefill = min(max(round(wanted * held["prefill"] / max(total, 1)), self.rules.min_prefill), most_prefill)
        sizes: dict[Role, int] = {"prefill": prefill, "decode": wanted - prefill}
        return Decision(sizes, f"{why}, so the pools become {prefill} prefill and {wanted - prefill} decode")

    def _need(self) -> tuple[float, float]:
        times, prefill, decode, _ = zip(*self._samples, strict=True)
        return self._forecast(times, prefill) / _MOST_USE, self._forecast(times, decode) / _MOST_USE

    def _forecast(self, times: Sequence[float], values: Sequence[float]) -> float:
        slope, intercept = statistics.linear_regression(times, values)
        ahead = min(self.start_seconds, times[-1] - times[0]) if slope > 0 else 0
        return max(0, intercept + slope * (times[-1] + ahead))

    @property
    def _memory_seconds(self) -> float:
        least, most = _MEMORY_SECONDS
        return min(max(_MEMORY_STARTS * self.start_seconds, least), most)
