"""What KV tiers of several sizes would give one layout, and which size is worth having."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count, groupby
from typing import Literal

import numpy as np

from kvbaton.planner.goodput import RESOLUTION, WARM_UP, Result, Scenario, measure, request_count
from kvbaton.planner.layout import Layout
from kvbaton.planner.trials import Trials
from kvbaton.workloads.workload import Request
from kvbaton_core.registry.interface import TierKind

Reason = Literal["helps", "no_reuse", "caches_suffice", "too_slow", "other_bottleneck"]

_NOTABLE_HITS = 0.02  # of the prompt tokens
_NOTABLE_GAIN = 1.05
_NEARLY_ALL_GAIN = 0.9
_SPARE_WORK = 0.05  # what the largest size leaves to compute, beyond what an unlimited cache does
_GAIN_POWER = 2 / 3  # goodput gains less than prefill saves, since streams and attention take their time too
_MOST_HOST_BYTES = 125 * 10**9  # for each device: half of what a server with eight usually has


@dataclass(frozen=True, slots=True)
class Point:
    size_bytes: int
    """Of the tier that is varied, over the whole cluster."""
    result: Result

    @property
    def hit_rate(self) -> float:
        return float(self.result.figures["cache_hit_rate"] or 0)


@dataclass(frozen=True, slots=True)
class TierAdvice:
    reason: Reason
    possible_hit_rate: float = 0.0
    """With an unlimited cache, over the requests that are scored."""
    requests: int = 0
    """In each run."""
    points: list[Point] = field(default_factory=list)
    """Smallest first, from a size of 0."""
    recommended: Point | None = None

    @property
    def has_curve(self) -> bool:
        return len(self.points) > 2


def advise(trials: Trials, best: Result, varied: TierKind | None, on_result: Callable[[Result], None]) -> TierAdvice:
    """Sizes the `varied` tier. With None, it is host memory, and a store too for more than the hosts can spare."""
    scenario, layout = trials.scenario, best.layout
    if not (block_tokens := scenario.workload.block_tokens):
        return TierAdvice("no_reuse")
    cell, copies = layout.cell()
    length = request_count(scenario, cell, _needs_long_runs(scenario))
    requests = scenario.workload.requests(length, best.goodput / copies or scenario.estimate(cell), scenario.seed)
    distances, shares = reuse_distances(requests, block_tokens, int(length * WARM_UP))
    advice = TierAdvice("no_reuse", float(shares.sum()), length)
    if advice.possible_hit_rate < _NOTABLE_HITS:
        return advice
    possible, none = advice.possible_hit_rate, Point(0, best)
    if not layout.tiers and possible - none.hit_rate < _NOTABLE_HITS:
        return replace(advice, reason="caches_suffice")

    def points_at(sizes: Sequence[int], guesses: Sequence[float]) -> list[Point]:
        calls = [
            (_with_size(layout, varied, size), guess, best.steepness)
            for size, guess in zip(sizes, guesses, strict=True)
        ]
        return list(map(Point, sizes, trials.map(_measure, calls, on_result)))

    token_bytes = layout.decode_kind.kv_bytes_per_token * copies
    to_hold = max(0.5, 1 - _SPARE_WORK * (1 - possible) / possible)
    largest = _round_up(token_bytes * np.quantile(distances, to_hold, weights=shares, method="inverted_cdf"))

    def hits_at(size: int) -> float:
        return float(shares[distances * token_bytes <= size].sum())

    def hoped(size: int) -> float:
        saving = (1 - none.hit_rate) / max(1 - hits_at(size), _SPARE_WORK)
        return best.goodput * math.pow(max(saving, 1), _GAIN_POWER)

    # Two sizes at a time, so that those that come second can be guessed from the first.
    remeasured = [0] if layout.tiers or not _needs_long_runs(scenario) else []  # or the method would pass for a gain
    sizes = [*remeasured, largest // 4, largest]
    none, quarter, top = [none, *points_at(sizes, list(map(hoped, sizes)))][-3:]
    points = [none, top]
    if top.hit_rate - none.hit_rate < _NOTABLE_HITS:
        is_slow = not _beats_computing(top.result.layout, varied, round(scenario.mean_request(cell).context))
        has_missed = possible - top.hit_rate >= _NOTABLE_HITS
        return replace(advice, reason="too_slow" if is_slow and has_missed else "caches_suffice", points=points)

    def guess(size: int) -> float:
        known = none, quarter, top
        hit_rates = none.hit_rate, *(max(none.hit_rate, hits_at(each.size_bytes)) for each in (quarter, top))
        return float(np.interp(hits_at(size), hit_rates, [each.result.goodput for each in known]))

    sizes = [largest // 8, largest // 2]
    eighth, half = points_at(sizes, list(map(guess, sizes)))
    points = [none, eighth, quarter, half, top]
    plain, most = none.result.goodput, max(point.result.goodput for point in points)
    if most <= _NOTABLE_GAIN * plain:
        return replace(advice, reason="other_bottleneck", points=points)
    wanted = max(_NOTABLE_GAIN * plain, min(plain + _NEARLY_ALL_GAIN * (most - plain), most / RESOLUTION))
    recommended = next(point for point in points if point.result.goodput >= wanted)
    return replace(advice, reason="helps", points=points, recommended=recommended)


def reuse_distances(requests: Sequence[Request], block_tokens: float, unscored: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the tokens that an LRU cache must hold for each hit, and that hit's share of the scored prompt tokens."""
    last_user: dict[int, int] = {}
    held = np.zeros(len(requests))  # the tokens that each request was the last to use
    distances, hits = [], []
    for number, (_, prompt, answer, blocks) in enumerate(requests):
        left = float(prompt)
        for user, run in groupby(map(last_user.get, blocks)):
            if user is None:
                break
            tokens = min(len(list(run)) * block_tokens, left)
            if number >= unscored:
                distances.append(held[user:number].sum())
                hits.append(tokens)
            held[user], left = max(0, held[user] - tokens), left - tokens
        held[number] = prompt + answer
        last_user |= dict.fromkeys(blocks, number)
    return np.array(distances), np.array(hits) / sum(request.input_tokens for request in requests[unscored:])


def _measure(scenario: Scenario, layout: Layout, guess: float, steepness: float | None) -> Result:
    return measure(scenario, layout, guess, _needs_long_runs(scenario), steepness, rough=True)


def _needs_long_runs(scenario: Scenario) -> bool:
    """A trace's prefixes come back after minutes or hours, and a generated workload's within seconds."""
    return scenario.trace_rows is not None


def _with_size(layout: Layout, varied: TierKind | None, size_bytes: int) -> Layout:
    tiers = layout.tiers
    if varied == "store":
        return layout.with_tiers(replace(tiers, store_bytes=size_bytes))
    each_host = size_bytes // layout.hosts
    most = each_host if varied else _MOST_HOST_BYTES * min(layout.devices, tiers.devices_per_host)
    if each_host > most:  # the store holds what the hosts do as well, so it needs the whole size
        return layout.with_tiers(replace(tiers, host_bytes=most, store_bytes=size_bytes))
    return layout.with_tiers(replace(tiers, host_bytes=_to_three_digits(each_host)))


def _beats_computing(layout: Layout, varied: TierKind | None, tokens: int) -> bool:
    """Returns whether the varied tier restores a prompt of this length sooner than it is computed."""
    kind, tiers = layout.prefill_kind, layout.tiers
    speed = tiers.store_bytes_per_second if varied == "store" else tiers.host_bytes_per_second * kind.kv_format.shards
    return tokens * kind.kv_bytes_per_token / speed < kind.cost.rates(kind.step_tokens).prefill(0, tokens)


def _round_up(size_bytes: float) -> int:
    """Returns the next power of two of MB, GB or TB, so that the halves are round figures too."""
    sizes = (unit << doublings for unit in (10**6, 10**9) for doublings in range(10))
    return next(size for size in chain(sizes, (10**12 << doublings for doublings in count())) if size >= size_bytes)


def _to_three_digits(size_bytes: int) -> int:
    return int(float(f"{size_bytes:.3g}"))
