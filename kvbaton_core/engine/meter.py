"""Times a worker's steps, and fits its `StepRates` to them."""

import time
from collections import deque
from dataclasses import astuple
from operator import sub
from typing import Self

import numpy as np

from kvbaton_core.engine.interface import Engine, EngineStats
from kvbaton_core.jobs import Job, Sampling
from kvbaton_core.rates import StepRates

# A pass that is collected late makes the next look short, so single passes mislead. But in a long window, short and
# long prompts would mix, and hide the overlap.
_WINDOW_SECONDS = 0.05
_DRIFT_SECONDS = 0.2
# Standard deviations, as shares of the figure in question.
_NOISE = 0.1  # of one window
_FIRST_DEVIATION = (0.3, 0.3, 2.0, 1.0, 1.0, 4.0)  # of each rate after the warm-up, which hardly shows attention
_OWN_DRIFT = 0.005  # of each rate, in `_DRIFT_SECONDS` or one longer window
_COMMON_DRIFT = 0.02  # of all together, as when a neighbour takes the same cores
_MOST_DEVIATIONS = 2.0  # standard deviations, so that one stall moves little
_LEAST_SHARE = 0.02  # of its first value, below which no rate falls

_PROBE_ANSWER = 3
_PROBE_PROMPT = 64
_PROBE_GROWTH = 3  # probes grow until their prompts take this many plain steps
_LEAST_PROBES = 4
_FIRST_OVERLAP = 0.1  # of a step's base
# How many earlier tokens it takes for attention to cost as much as the token itself, in models of 1B to 70B.
_USUAL_PAIRS, _USUAL_CONTEXT = 10_000, 1_000


class PassTimer:
    """Times passes from end to end, where one step launches a pass and a later step collects it."""

    def __init__(self) -> None:
        self._launched: deque[tuple[tuple[int, ...], float]] = deque()
        self._last_ended = 0.0

    def note_launch(self, before: EngineStats, after: EngineStats, at: float) -> None:
        """Notes the pass that a step launched, if the engine's counters show one."""
        if steps := after.steps - before.steps:
            self._launched.append(((steps, *map(sub, after.work, before.work)), at))

    def collect(self, in_flight: int, now: float) -> tuple[tuple[int, ...], float] | None:
        """Returns the work and the time of the passes that have just ended, as `StepMeter.note` takes them."""
        ended = [self._launched.popleft() for _ in range(len(self._launched) - in_flight)]
        if not ended:
            return None
        works, launched_at = zip(*ended, strict=True)
        began, self._last_ended = max(launched_at[0], self._last_ended), now  # a pass starts when the one before ends
        return tuple(map(sum, zip(*works, strict=True))), now - began


class StepMeter:
    """Fits the rates with a Kalman filter, which keeps what it knows of one kind of step while it sees only others."""

    def __init__(self, first: StepRates) -> None:
        self.rates = first
        self._unit = np.array(astuple(first))
        self._state = np.ones(len(self._unit))  # each rate, over its first value
        self._covariance = np.diag(np.square(_FIRST_DEVIATION))
        self._counted = np.zeros(len(self._unit))
        self._seconds = 0.0

    @classmethod
    def warm_up(cls, engine: Engine) -> Self:
        """Times a few batches of made-up requests, and leaves no trace in the engine's counters."""
        _probe(engine, 1)  # a first step may compile or allocate
        jobs, (tokens, prefill, lone_step) = 1, _probe(engine, 1)
        batch_step, most = lone_step, min(engine.page_count // 2, engine.step_tokens // tokens)
        while 2 * jobs <= most and (jobs < _LEAST_PROBES or prefill < _PROBE_GROWTH * lone_step):
            jobs *= 2
            tokens, prefill, batch_step = _probe(engine, jobs)
        engine.reset_stats()
        per_token = max(prefill - lone_step, prefill / 10) / tokens
        per_stream = min(max((batch_step - lone_step) / max(1, jobs - 1), per_token / 2), lone_step / 2)
        attention = per_token / _USUAL_PAIRS, per_token / _USUAL_CONTEXT
        base = lone_step - per_stream
        return cls(StepRates(base, per_token, attention[0], per_stream, attention[1], _FIRST_OVERLAP * base))

    def note(self, counted: tuple[int, ...], seconds: float) -> None:
        """Records a timing. `counted` is in the rates' order: steps, prompt tokens, pairs, streams and context."""
        steps, prompt_tokens, _, streams, _ = counted
        hidden = min(prompt_tokens * self.rates.per_token, steps * self.rates.free_prefill(streams / steps))
        self._counted += (*counted, -hidden / self.rates.overlap if hidden else 0)  # the overlaps used, which save time
        self._seconds += seconds
        if self._seconds >= _WINDOW_SECONDS:
            self._learn(self._counted * self._unit, self._seconds)
            self._counted[:], self._seconds = 0, 0.0

    def _learn(self, terms: np.ndarray, seconds: float) -> None:
        state = self._state
        drift = _COMMON_DRIFT**2 * np.outer(state, state) + np.diag(np.square(_OWN_DRIFT * state))
        prior = self._covariance + drift * min(1, seconds / _DRIFT_SECONDS)
        expected = terms @ state
        variance = terms @ prior @ terms + (_NOISE * expected) ** 2
        gain, most = prior @ terms / variance, _MOST_DEVIATIONS * np.sqrt(variance)
        self._state = np.maximum(state + gain * np.clip(seconds - expected, -most, most), _LEAST_SHARE)
        self._covariance = prior - np.outer(gain, gain) * variance
        self.rates = StepRates(*(self._state * self._unit).tolist())


def _probe(engine: Engine, jobs: int) -> tuple[int, float, float]:
    """Runs a batch and returns its prompt tokens, prefill time and decode step time. No job fills a page to cache."""
    length = max(1, min(_PROBE_PROMPT, engine.kv_format.block_size - _PROBE_ANSWER, engine.context - _PROBE_ANSWER))
    for number in range(jobs):
        name = f"probe-{jobs}-{number}"
        engine.add(Job(name, [0] * length, Sampling(_PROBE_ANSWER), cache_root=name.encode()))
    times, generated = [time.perf_counter()], engine.stats().tokens_generated
    while engine.step(lambda events: None):
        if engine.stats().tokens_generated >= generated + jobs:  # with drafts, one step may give several rounds
            times.append(time.perf_counter())
            generated = engine.stats().tokens_generated
    prefill, *steps = np.diff(times).tolist() or [time.perf_counter() - times[0]]
    return jobs * length, prefill, min(steps, default=prefill)
