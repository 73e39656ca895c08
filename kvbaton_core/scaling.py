"""Decides when to add and remove workers, and in which pool. The supervisor and `kvbaton plan` both run it."""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from kvbaton_core.balance import Demand
from kvbaton_core.need import Need, NeedEstimator, Sample
from kvbaton_core.registry.interface import Role
from kvbaton_core.settings import PlacementMode

USUAL_START_SECONDS = 180
_SAMPLE_SECONDS = 1
_ESTIMATE_SECONDS = 10
_SILENCE_SECONDS = 15  # with no report for this long, what came before no longer shows that workers are spare
_HOLD_STARTS, _HOLD_SECONDS = 3, (60, 1800)
_SHRINK_MARGIN = 1.02  # or a need that stays near a whole number would add and remove a worker by turns

_Sizes = tuple[int, int]  # of the prefill pool and the decode pool


@dataclass(frozen=True, slots=True, kw_only=True)
class ScalingRules:
    """The settings that scaling follows. The TPOT target is not here, since `Demand` is measured at it."""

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


class Scaler:
    """Advises on the pools' sizes. It grows them for the demand that a new worker will meet, and shrinks them late."""

    def __init__(self, rules: ScalingRules, start_seconds: float = USUAL_START_SECONDS) -> None:
        self.rules = rules
        self.start_seconds = start_seconds
        """How long a worker takes from being asked for to being ready, its host included."""
        self.need: Need | None = None
        """The latest estimate."""
        self._estimator = NeedEstimator()
        self._samples: list[Sample] = []  # since the last estimate
        self._needs: deque[tuple[float, Need]] = deque()  # with their times
        self._highest: Need | None = None  # of those, once they span the time for which a worker is held
        self._noted_at = self._heard_since = self._sampled_at = self._estimated_at = -math.inf
        self._demand, self._waiting = Demand(), 0
        self._ready: _Sizes = 0, 0

    def note(self, now: float, demand: Demand, waiting: int) -> None:
        """Adds the routers' demand since the last call, and the requests now in their queues.

        Call it only if a router has answered, since silence does not mean that there is no traffic.
        """
        was_silent, self._noted_at, self._waiting = now - self._noted_at > _SILENCE_SECONDS, now, waiting
        if was_silent:  # this demand has built up over an unknown time
            self._estimator.forget_samples()
            self._samples.clear()
            self._heard_since = self._sampled_at = self._estimated_at = now
            self._demand, self.need, self._highest = Demand(), None, None
            return
        self._demand.add(*demand.figures)
        if (seconds := now - self._sampled_at) >= _SAMPLE_SECONDS:
            self._samples.append(Sample(seconds, *self._demand.take_all().figures, waiting, *self._ready))
            self._sampled_at = now
            if now - self._estimated_at >= _ESTIMATE_SECONDS:
                self._estimate(now)

    def advise(self, now: float, pools: Mapping[Role, int], ready: Mapping[Role, int]) -> Decision | None:
        """Returns new sizes for the pools, or None to keep them. `pools` counts workers that are still to start."""
        held, self._ready, rules = _sizes(pools), _sizes(ready), self.rules
        if self.need and now - self._noted_at <= _SILENCE_SECONDS:
            if (grown := self._resized(held, self.need, grow=True)) != held:
                return self._decide(held, grown, self._reason_to_grow(held, self.need))
            if highest := self._highest:
                # Both guard against the same noise, so a falling need pays for the larger and not for their sum.
                kept = Need(*map(max, highest, (_SHRINK_MARGIN * each for each in self.need)))
                if (shrunk := self._resized(held, kept, grow=False)) != held:
                    most = self._in_words(held, highest)
                    why = f"For {self._hold_seconds:.0f} s the traffic has needed at most {most}"
                    return self._decide(held, shrunk, why)
        return self._decide(held, held, f"The cluster may have {rules.min_workers} to {rules.max_workers} workers")

    @property
    def _hold_seconds(self) -> float:
        """How long the need must stay low for a worker to go. One that goes too soon takes a start to get back."""
        return min(max(_HOLD_STARTS * self.start_seconds, _HOLD_SECONDS[0]), _HOLD_SECONDS[1])

    def _estimate(self, now: float) -> None:
        samples, self._samples, rules = self._samples, [], self.rules
        if any(each.waiting or each.refused for each in samples) and not any(each.requests for each in samples):
            self._heard_since = now  # work is measured as it is placed, so this is no sign that there is none
        self.need = self._estimator.estimate(samples, rules.ttft, rules.placement == "split", self.start_seconds)
        self._needs.append((now, self.need))
        self._estimated_at, since = now, now - self._hold_seconds
        while self._needs[0][0] < since:
            self._needs.popleft()
        highest = Need(*map(max, zip(*(need for _, need in self._needs), strict=True)))
        self._highest = highest if self._heard_since <= since else None

    def _resized(self, held: _Sizes, need: Need, grow: bool) -> _Sizes:
        """Returns the pools with only the growth, or only the shrinking, that the need calls for."""
        keep = max if grow else min
        prefill, decode, total = (max(1, math.ceil(each)) for each in need[:3])
        least_prefill, least_decode = self._least(held)
        if self._needs_each_pool(held, need):
            prefill, decode = max(prefill, least_prefill), max(decode, least_decode)
            if not self.rules.roles_move:
                return keep(held[0], prefill), keep(held[1], decode)
            total = prefill + decode
        return self._divide(held, keep(sum(held), max(total, least_prefill + least_decode)))

    def _needs_each_pool(self, held: _Sizes, need: Need) -> bool:
        """Returns whether each pool must be large enough for its own phase, and not only the two together."""
        is_divided = self.rules.placement == "split" or (self.rules.placement == "auto" and not self.rules.roles_move)
        return is_divided and all(held) and need.prefill > 0

    def _divide(self, sizes: _Sizes, total: int) -> _Sizes:
        """Returns the pools at another total. The busier one gains, or the idler one loses, and no worker is moved."""
        (prefill, decode), (least_prefill, least_decode) = sizes, self._least(sizes)
        prefill_work, decode_work = self.need[:2] if self.need else sizes
        while prefill + decode < total:
            is_busier = prefill > 0 and prefill_work * decode >= decode_work * prefill
            to_prefill = decode >= least_decode and (prefill < least_prefill or is_busier)
            prefill, decode = prefill + to_prefill, decode + (not to_prefill)
        while prefill + decode > total:
            is_idler = prefill_work * (decode - 1) <= decode_work * (prefill - 1)
            from_prefill = prefill > 0 and (decode <= least_decode or (prefill > least_prefill and is_idler))
            prefill, decode = prefill - from_prefill, decode - (not from_prefill)
        return prefill, decode

    def _least(self, held: _Sizes) -> _Sizes:
        """Returns each pool's least size. A pool that was left empty stays so."""
        floor = int(not self.rules.roles_move)  # or nothing would ever fill it again
        prefill, decode = max(floor, self.rules.min_prefill), max(floor, self.rules.min_decode)
        return prefill if held[0] else 0, decode if held[1] else 0

    def _decide(self, held: _Sizes, wanted: _Sizes, why: str) -> Decision | None:
        """Returns the wanted pools within their bounds, or None if those are the pools that there are."""
        total = min(max(sum(wanted), self.rules.min_workers, sum(self._least(held))), self.rules.max_workers)
        # Otherwise a cluster at a bound would drain a worker in one pool only to start one in the other.
        keeps_ratio = self.rules.roles_move or sum(wanted) < total == sum(held)
        if (sizes := self._divide(held if keeps_ratio else wanted, total)) == held:
            return None
        prefill, decode = sizes
        outcome = (
            f"the pools become {prefill} prefill and {decode} decode" if prefill else f"the workers become {total}"
        )
        limit = ", the most allowed" * (total < sum(wanted)) + ", the fewest allowed" * (total > sum(wanted))
        return Decision({"prefill": prefill, "decode": decode}, f"{why}, so {outcome}{limit}")

    def _reason_to_grow(self, held: _Sizes, need: Need) -> str:
        queued = f", with {self._waiting} requests queued" * (self._waiting > 1)
        return (
            f"The traffic is enough to keep {need.busy:.1f} workers busy{queued}, and allowing for its bursts and a "
            f"start of {self.start_seconds:.0f} s it needs {self._in_words(held, need)}"
        )

    def _in_words(self, held: _Sizes, need: Need) -> str:
        prefill, decode, total = (math.ceil(10 * each) / 10 for each in need[:3])
        is_divided = self._needs_each_pool(held, need)
        return f"{prefill} workers for prefill and {decode} for decode" if is_divided else f"{total} workers"


def _sizes(pools: Mapping[Role, int]) -> _Sizes:
    return pools.get("prefill", 0), pools.get("decode", 0)
