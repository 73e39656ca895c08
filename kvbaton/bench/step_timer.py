"""Times one engine's prefill and decode steps through ordinary requests, in rounds.

A machine's speed drifts within a round, so sizes are timed in turns, and each is compared with the one just before it.
"""

import asyncio
import math
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median
from typing import TypeVar

from kvbaton.bench.server import Reply, Server
from kvbaton.planner.profile import Decode, Prefill
from kvbaton_core.errors import SetupError

_SLOW_PROMPT = 2.5  # seconds; after a prompt, or a batch's prompts, that take this long, no larger one is tried
_SLOW_STEP = 0.1
_POINT_SECONDS = 0.4  # for one point in one round
_MOST_PREFILLS = 3
_SHORT_CONTEXT = 33  # one more than whole pages, so that all but a token of it can come from the cache
_ANSWER_TOKENS = (12, 128)
_LEAST_STEPS = 4
_KV_SHARE = 0.7

_Point = TypeVar("_Point")


@dataclass(frozen=True, slots=True)
class Limits:
    step_tokens: int
    context_tokens: int
    kv_tokens: int
    most_prompt: int
    most_streams: int


@dataclass(frozen=True, slots=True)
class _Batch:
    streams: int
    context: int
    answer: int


@dataclass(slots=True)
class Round:
    """One round's step times, in seconds."""

    prefills: dict[int, float] = field(default_factory=dict)
    repeats: list[dict[int, float]] = field(default_factory=list)
    """Further turns through the prefills that are quick."""
    decodes: dict[_Batch, float] = field(default_factory=dict)
    overheads: list[float] = field(default_factory=list)
    """What the trip to the engine and back added to each TTFT."""


class StepTimer:
    def __init__(self, server: Server, limits: Limits, show: Callable[[str], None]) -> None:
        self.warm: dict[int, list[list[int]]] = {}
        """Prompts that the engine has prefilled, by length, the latest last."""
        self._server = server
        self._limits = limits
        self._show = show
        self._first: Round | None = None
        self._round = Round()

    async def take_round(self) -> Round:
        """Times every point. The first round finds how far it is worth going, and the others repeat its points."""
        self._round = Round()
        if self._first:
            for tokens in self._first.prefills:
                await self._prefill(tokens)
            await self._repeat_prefills()
            for batch in self._first.decodes:
                await self._decode(batch)
        else:
            await self._server.generate(new_prompt(min(_SHORT_CONTEXT, self._limits.context_tokens // 2)), 4)
            await self._explore_prefills()
            await self._repeat_prefills()
            await self._explore_decodes()
            self._first = self._round
        return self._round

    async def time_prefill(self, tokens: int) -> float:
        prompt, sent_at = new_prompt(tokens), time.monotonic()
        reply = await self._server.generate(prompt, 1)
        waited = reply.chunk_times[0] - sent_at
        seconds = max(waited if reply.prefill is None else reply.prefill, 1e-6)
        self._round.overheads.append(waited - seconds)
        self.warm.setdefault(tokens, []).append(prompt)
        return seconds

    async def _explore_prefills(self) -> None:
        step, context = self._limits.step_tokens, self._limits.context_tokens
        most = min(self._limits.most_prompt, context - min(_ANSWER_TOKENS[1], context // 2))
        # Beyond one step, whole steps only: then what is added can only be attention.
        for tokens in [*_doubling(1, min(step - 1, most)), *_doubling(step, most)]:
            if await self._prefill(tokens) > _SLOW_PROMPT and tokens > step:
                break

    async def _prefill(self, tokens: int) -> float:
        self._show(f"Prefill: {tokens:,} tokens")
        return self._round.prefills.setdefault(tokens, await self.time_prefill(tokens))

    async def _repeat_prefills(self) -> None:
        for turn in range(2, _MOST_PREFILLS + 1):
            quick = [tokens for tokens, seconds in self._round.prefills.items() if turn * seconds < _POINT_SECONDS]
            self._round.repeats.append({tokens: await self.time_prefill(tokens) for tokens in quick})

    async def _explore_decodes(self) -> None:
        limits, (longest, longest_seconds) = self._limits, max(self._round.prefills.items())
        step = _SLOW_STEP
        for context in dict.fromkeys((min(_SHORT_CONTEXT, longest), longest)):
            for streams in _doubling(1, limits.most_streams):
                # Streams start one after another, so a larger batch needs longer answers to overlap.
                answer = min(answer_tokens(step) + streams // 2, limits.context_tokens - context)
                warm_up = (streams - len(self.warm.get(context, ()))) * context / longest * longest_seconds
                too_large = warm_up > 2 * _SLOW_PROMPT or streams * (context + answer) > _KV_SHARE * limits.kv_tokens
                if (streams > 1 and too_large) or not (seconds := await self._decode(_Batch(streams, context, answer))):
                    break
                if (step := seconds) > _SLOW_STEP and streams > 1:
                    break
            step = next(iter(self._round.decodes.values()), step)
        if not self._round.decodes:
            raise SetupError("no decode step could be timed, since the answers came in one piece")

    async def _decode(self, batch: _Batch) -> float | None:
        """Returns the batch's decode step time while all its streams ran, or None if they hardly overlapped."""
        self._show(f"Decode: {batch.streams} streams after {batch.context:,} tokens")
        while len(self.warm.get(batch.context, ())) < batch.streams:
            await self.time_prefill(batch.context)
        prompts = self.warm[batch.context][-batch.streams :]
        replies = await asyncio.gather(*(self._server.generate(prompt, batch.answer) for prompt in prompts))
        start, end = max(each.chunk_times[0] for each in replies), min(each.chunk_times[-1] for each in replies)
        steps = [seconds for reply in replies if (seconds := step_seconds(reply, start, end))]
        return self._round.decodes.setdefault(batch, median(steps)) if steps else None


def prefill_points(rounds: Sequence[Round]) -> list[Prefill]:
    turns = [turn for each in rounds for turn in (each.prefills, *each.repeats)]
    return [Prefill(tokens=tokens, ms=1000 * seconds) for tokens, seconds in _without_drift(turns).items()]


def decode_points(rounds: Sequence[Round]) -> list[Decode]:
    return [
        Decode(streams=batch.streams, context_tokens=batch.context + batch.answer / 2, ms=1000 * seconds)
        for batch, seconds in _without_drift([each.decodes for each in rounds]).items()
    ]


def _without_drift(turns: Sequence[dict[_Point, float]]) -> dict[_Point, float]:
    """Returns each point's time at the machine's usual speed, within the range of its own timings.

    Points that were timed in a row met much the same speed, so the curve's shape comes from their median ratios. Each
    point's own median would be from a slow spell for some points and not for others.
    """
    logs = [{point: math.log(seconds) for point, seconds in turn.items()} for turn in turns]
    timings = {point: [turn[point] for turn in logs if point in turn] for turn in logs for point in turn}
    shape = dict.fromkeys(timings, 0.0)
    for before, point in pairwise(timings):
        rises = [turn[point] - turn[before] for turn in logs if before in turn and point in turn]
        shape[point] = shape[before] + median(rises or [median(timings[point]) - median(timings[before])])
    level = median([timing - shape[point] for point, own in timings.items() for timing in own] or [0])
    return {point: math.exp(min(max(level + shape[point], min(own)), max(own))) for point, own in timings.items()}


def step_seconds(reply: Reply, start: float, end: float) -> float | None:
    times = [at for at in reply.chunk_times[1:] if start < at <= end]
    tokens_in_a_chunk = len(reply.token_ids) / len(reply.chunk_times)
    return (times[-1] - times[0]) / (len(times) - 1) / tokens_in_a_chunk if len(times) > _LEAST_STEPS else None


def answer_tokens(step: float) -> int:
    """Returns an answer length that is enough to time a step of about that many seconds."""
    return min(max(round(_POINT_SECONDS / step), _ANSWER_TOKENS[0]), _ANSWER_TOKENS[1])


def new_prompt(tokens: int) -> list[int]:
    return list(secrets.token_bytes(tokens))


def _doubling(first: int, most: int) -> Iterator[int]:
    while first <= most:
        yield first
        first *= 2
