"""Estimates how many workers the traffic needs, from the last minutes of demand.

The demand is replayed through a queue, to find the fewest workers with which few requests would have waited too long.
So the headroom follows from the traffic's own bursts, and is not a setting. The same replay on the workers that there
were, beside the requests that really missed their targets, shows how much of that demand one worker can take.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# A worker that goes too soon takes a start to get back, so slow starts call for more evidence.
_MEMORY_STARTS, _MEMORY_SECONDS = 10, (30, 1800)
_LATE_SHARE = 0.1  # of requests, as goodput allows
_WAIT_SHARE = 0.5  # of the TTFT target; the rest is for the prompt's own prefill
_DECODE_SLACK_SECONDS = 5  # an answer's work is counted when it begins, and done over about this long
_TREND_PARTS = 4  # one step in the demand shows in at most two of the three changes between them
_LEAST_TREND_SAMPLES = 40
_SURGE = 1.25  # times the highest earlier rate
_SURGE_SECONDS, _SURGE_REQUESTS = 15, 50  # with less of either, it may be chance
_CATCH_UP_SECONDS = 20  # or a start, if that is longer
_MOST_REFUSED = 3  # for each request that was placed: clients retry, so refusals overstate the demand
_LEAST_EVIDENCE = 200  # requests
_ENDED_SHARE = 0.9  # of the samples, whose answers are taken to have ended
_BACK_OFF = 0.95  # from a load at which too many missed
_LEAST_CAPACITY, _MOST_CAPACITY = 1 / 3, 1.5
_LEAST_CAPACITY_UNQUEUED = 0.8  # misses with no queue may be those of prompts that are too long for any cluster
_LEARNING, _FORGETTING = 0.1, 0.001  # at each estimate
_PRECISION = 0.005


class Sample(NamedTuple):
    """A second or so: the figures of its `Demand`, the routers' queues at its end, and the workers that were ready."""

    seconds: float
    prefill: float
    decode: float
    requests: float
    whole: float
    refused: float
    missed: float
    waiting: int
    ready_prefill: int
    ready_decode: int


class Need(NamedTuple):
    """Numbers of workers, in fractions."""

    prefill: float
    decode: float
    total: float
    """Less than their sum if either pool can take the other's bursts."""
    busy: float
    """The workers that the latest demand would keep busy, with no headroom."""


class _Columns:
    """The samples, with an array for each of their fields."""

    def __init__(self, samples: np.ndarray) -> None:
        self.seconds, self.prefill, self.decode, self.placed, self.whole, self.refused, self.missed = samples.T[:7]
        self.waiting, self.ready_prefill, self.ready_decode = samples.T[7:]
        self.work = self.prefill + self.decode + self.whole
        self.queued = np.diff(self.waiting, prepend=self.waiting[0])

    def with_unplaced(self, work: np.ndarray, requests: np.ndarray) -> np.ndarray:
        """Adds these requests to the work. Theirs is known only once they are placed, so they count as of mean size."""
        return np.asarray(work + requests * work.sum() / max(self.placed.sum(), 1))


class NeedEstimator:
    def __init__(self) -> None:
        self.capacity = 1.0
        """The seconds of demand that a worker has been seen to serve each second, within the targets."""
        self._samples = np.empty((0, len(Sample._fields)))

    def forget_samples(self) -> None:
        self._samples = self._samples[:0]

    def estimate(self, new: Sequence[Sample], ttft: float, is_split: bool, start_seconds: float) -> Need:
        """Adds the samples, and returns the need at the time when a worker that is asked for now will be ready."""
        memory = round(min(max(_MEMORY_STARTS * start_seconds, _MEMORY_SECONDS[0]), _MEMORY_SECONDS[1]))
        self._samples = np.vstack([self._samples, new])[-memory:]
        past, wait = _Columns(self._samples), _WAIT_SHARE * ttft
        if 2 * len(self._samples) >= memory and past.placed.sum() >= _LEAST_EVIDENCE:
            self._learn(past, wait, is_split)
        unplaced = past.queued + np.minimum(past.refused, _MOST_REFUSED * np.maximum(past.placed, past.placed.mean()))
        requests = np.maximum(past.placed + unplaced, 0)
        # Workers that only keep up would leave a queue as long as it is, and every later request late.
        overdue = max(0.0, past.waiting[-1] - ttft * past.placed[-_SURGE_SECONDS:].mean())
        catch_up = round(max(start_seconds, _CATCH_UP_SECONDS))

        def workers_for(work: np.ndarray, slack: float) -> float:
            if work.sum() <= 0:
                return 0.0
            to_catch_up = work.sum() / max(past.placed.sum(), 1) * overdue / catch_up
            offered = past.with_unplaced(work, unplaced)
            forecast = _forecast(past.seconds, offered, requests, slack, start_seconds)
            to_keep_up = offered[-catch_up:].sum() / past.seconds[-catch_up:].sum() if overdue else 0
            return float(max(forecast, to_keep_up) + to_catch_up)

        prefill = workers_for(past.prefill, wait)
        decode = workers_for(past.decode, _DECODE_SLACK_SECONDS) + workers_for(past.whole, wait)
        total = prefill + decode if is_split or not prefill else workers_for(past.work, wait)
        busy = max(0.0, float(_rolling_rates(past.seconds, past.with_unplaced(past.work, unplaced), requests)[-1]))
        return Need(*(workers / self.capacity for workers in (prefill, decode, total, busy)))

    def _learn(self, past: _Columns, wait: float, is_split: bool) -> None:
        """Moves the capacity towards that at which the replay has as many late requests as there really were."""
        if not (ready := past.ready_prefill + past.ready_decode).all():
            return
        queues = [(past.work, ready, wait)]
        if is_split and past.ready_prefill.all() and past.ready_decode.all() and not past.whole.any():
            queues = [(past.prefill, past.ready_prefill, wait), (past.decode, past.ready_decode, _DECODE_SLACK_SECONDS)]
        share = (past.missed + past.refused).sum() / (past.placed + past.refused).sum()
        # A miss is known only when its answer ends, so the latest load can explain misses, but not prove their absence.
        known = slice(int(_ENDED_SHARE * len(ready)) if share <= _LATE_SHARE else None)
        seconds, requests = past.seconds[known], np.maximum(past.placed + past.queued, 0)[known]
        shown = max(
            _least_speed(seconds, past.with_unplaced(work, past.queued)[known], requests, workers[known], slack, share)
            for work, workers, slack in queues
        )
        if share <= _LATE_SHARE:  # they may have had time to spare, so it is only a lower bound
            goal = max(self.capacity, min(shown, _MOST_CAPACITY))
        else:
            has_queued = np.mean(past.waiting + past.refused > 0) > _LATE_SHARE
            least = _LEAST_CAPACITY if has_queued else _LEAST_CAPACITY_UNQUEUED
            goal = min(self.capacity, max(_BACK_OFF * shown, least))
        # Misses correct a capacity that is too high. One that is too low is never put to the test, so it fades.
        self.capacity += _LEARNING * (goal - self.capacity) + _FORGETTING * max(0, 1 - self.capacity)


def _forecast(seconds: np.ndarray, work: np.ndarray, requests: np.ndarray, slack: float, ahead: float) -> float:
    """Returns the workers that the work will need `ahead` seconds from now, if it may wait for `slack`."""
    slope, age = _trend(seconds, work), seconds.sum() - seconds.cumsum()
    # Each sample is moved along the trend. Demand that falls must still be served until it has fallen.
    moved = work + slope * (age + ahead * (slope > 0)) * seconds
    need = _least_speed(seconds, moved, requests, np.ones_like(work), slack, _LATE_SHARE)
    rates, lately = _rolling_rates(seconds, work, requests), age < ahead
    earlier = rates[: -np.count_nonzero(lately) or None]
    # The replay takes minutes to weigh a new level, which is too long for one that is far beyond anything before it.
    if rates[-1] <= max(need, _SURGE * (earlier.max() if earlier.size else need)):
        return need
    return float(rates[-1] + max(0.0, _trend(seconds[lately], work[lately])) * ahead)


def _trend(seconds: np.ndarray, work: np.ndarray) -> float:
    """Returns the change each second in the rate of work: the least that every part of the samples shows."""
    if len(work) < _LEAST_TREND_SAMPLES:
        return 0.0
    edges = np.arange(_TREND_PARTS) * len(work) // _TREND_PARTS
    changes = np.diff(np.add.reduceat(work, edges) / np.add.reduceat(seconds, edges))
    return float((max(0, changes.min()) + min(0, changes.max())) * _TREND_PARTS / seconds.sum())


def _rolling_rates(seconds: np.ndarray, work: np.ndarray, requests: np.ndarray) -> np.ndarray:
    """Returns the rate of work in each window, of the least length at which the last tells a surge from chance."""
    is_enough = (seconds[::-1].cumsum() >= _SURGE_SECONDS) & (requests[::-1].cumsum() >= _SURGE_REQUESTS)
    width = min(1 + int(np.count_nonzero(~is_enough)), len(work))
    done, time = np.append(0, work.cumsum()), np.append(0, seconds.cumsum())
    return np.asarray((done[width:] - done[:-width]) / (time[width:] - time[:-width]))


def _least_speed(
    seconds: np.ndarray, work: np.ndarray, requests: np.ndarray, workers: np.ndarray, slack: float, late_share: float
) -> float:
    """Returns how fast the workers must be to keep up, with only `late_share` of requests waiting beyond `slack`."""
    time = workers * seconds
    low, high = max(0.0, work.sum() / time.sum()), (work / time).max()
    while high - low > _PRECISION * max(high, _PRECISION):
        speed = (low + high) / 2
        excess = np.append(0, (work - speed * time).cumsum())
        backlog = (excess - np.minimum.accumulate(excess))[:-1]  # as each sample begins
        is_enough = requests[backlog > speed * workers * slack].sum() <= late_share * requests.sum()
        low, high = (low, speed) if is_enough else (speed, high)
    return float(max(low, high))
