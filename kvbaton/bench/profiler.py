"""Times one worker of a running cluster through its ordinary requests, so that any engine and link can be measured."""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import median
from typing import Any

from kvbaton.bench.cluster import Cluster
from kvbaton.bench.server import Reply, RequestFailedError
from kvbaton.planner.profile import Decode, Prefill, Profile, Transfer
from kvbaton_core.errors import SetupError
from kvbaton_core.kv.format import KvFormat

_SLOW_PROMPT = 2.5  # seconds; after a prompt, or a batch's prompts, that take this long, no larger one is tried
_SLOW_STEP = 0.1
_POINT_SECONDS = 2.0  # for the repeats of one measurement
_REPEATS = 5
_SHORT_CONTEXT = 33  # one more than whole pages, so that all but a token of it can come from the cache
_ANSWER_TOKENS = (16, 128)
_LEAST_STEPS = 4
_KV_SHARE = 0.7
_CROWDING_ROUNDS = 3


@dataclass(frozen=True, slots=True)
class Scope:
    worker_id: str | None = None
    device: str | None = None
    most_prompt: int = 16_384
    most_streams: int = 256


async def take_profile(cluster: Cluster, scope: Scope, show: Callable[[str], None]) -> Profile:
    await cluster.describe()
    try:
        return await _Profiler(cluster, await cluster.status(), scope, show).run()
    except RequestFailedError as error:
        raise SetupError(f"a request of the profile failed: {error}") from None


class _Profiler:
    def __init__(self, cluster: Cluster, status: dict[str, Any], scope: Scope, show: Callable[[str], None]) -> None:
        ready = sorted((each for each in status["workers"] if each["state"] == "ready"), key=lambda each: each["role"])
        if not (chosen := [worker for worker in ready if scope.worker_id in (None, worker["id"])]):
            names = ", ".join(worker["id"] for worker in ready)
            raise SetupError(f"there is no ready worker {scope.worker_id!r:.100}; the workers are {names}")
        self._worker = worker = chosen[-1]  # a prefill worker, whose prompts are then warm for the transfers
        self._format = KvFormat(**worker["kv_format"])
        peers = [each for each in ready if each["role"] != worker["role"]]
        peers = [each for each in peers if not self._format.mismatch(KvFormat(**each["kv_format"]))]
        self._peer = max(peers, key=lambda peer: peer["host"] != worker["host"], default=None)  # a real link, if any
        self._kv_tokens = worker["kv_pages_total"] * worker["block_size"]
        self._context = min(each["context_tokens"] for each in (worker, self._peer) if each)
        self._cluster = cluster
        self._model = status["model"]
        self._scope = scope
        self._show = show
        self._warm: dict[int, list[list[int]]] = {}  # prompts that the worker has read, by length
        self._overheads: list[float] = []

    async def run(self) -> Profile:
        worker, transfers, crowding = self._worker, [], (0.0, 0.0)
        async with self._cluster.pinned("colocated", [worker["id"]]):
            await self._cluster.generate(_new_prompt(min(_SHORT_CONTEXT, self._context // 2)), 4)
            prefills = await self._prefills()
            decodes = await self._decodes(prefills)
        if self._peer:
            async with self._cluster.pinned("split", [worker["id"], self._peer["id"]]):
                transfers = await self._transfers(prefills)
                if self._peer["host"] == worker["host"]:
                    crowding = await self._crowding(prefills, decodes[0].ms / 1000)
        return Profile(
            model=self._model,
            device=self._scope.device or "device",
            kv_format=self._format,
            kv_tokens=self._kv_tokens,
            context_tokens=worker["context_tokens"],
            step_tokens=worker["step_tokens"],
            request_ms=max(0.0, median(self._overheads)) * 1000,
            crowding=crowding,
            prefill=prefills,
            decode=decodes,
            transfer=transfers,
        )

    async def _prefills(self) -> list[Prefill]:
        step, points = self._worker["step_tokens"], []
        most = min(self._scope.most_prompt, self._context - min(_ANSWER_TOKENS[1], self._context // 2))
        # Beyond one step, whole steps only: then what is added can only be attention.
        for tokens in [*_doubling(1, min(step - 1, most)), *_doubling(step, most)]:
            self._show(f"Prefill: {tokens:,} tokens")
            times: list[float] = []
            while len(times) < _REPEATS and sum(times) < _POINT_SECONDS:
                times.append(await self._read_new(tokens))
            points.append(Prefill(tokens=tokens, ms=median(times) * 1000))
            if median(times) > _SLOW_PROMPT and tokens > step:
                break
        return points

    async def _read_new(self, tokens: int) -> float:
        prompt, sent_at = _new_prompt(tokens), time.monotonic()
        reply = await self._cluster.generate(prompt, 1)
        seconds = max(reply.prefill or 0.0, 1e-6)
        self._overheads.append(reply.chunk_times[0] - sent_at - seconds)
        self._warm.setdefault(tokens, []).append(prompt)
        return seconds

    async def _decodes(self, prefills: list[Prefill]) -> list[Decode]:
        longest, points, step = prefills[-1], [], _SLOW_STEP
        for context in dict.fromkeys((min(_SHORT_CONTEXT, longest.tokens), longest.tokens)):
            for streams in _doubling(1, self._scope.most_streams):
                # Streams start one after another, so a larger batch needs longer answers to overlap.
                answer = min(_answer_tokens(step) + streams // 2, self._context - context)
                to_read = (streams - len(self._warm.get(context, ()))) * context / longest.tokens * longest.ms / 1000
                if streams > 1 and (
                    to_read > _SLOW_PROMPT or streams * (context + answer) > _KV_SHARE * self._kv_tokens
                ):
                    break
                self._show(f"Decode: {streams} streams after {context:,} tokens")
                if not (point := await self._decode(streams, context, answer)):
                    break
                points.append(point)
                if (step := point.ms / 1000) > _SLOW_STEP and streams > 1:
                    break
            step = points[0].ms / 1000 if points else step
        if not points:
            raise SetupError("no decode step could be timed, since the answers came in one piece")
        return points

    async def _decode(self, streams: int, context: int, answer: int) -> Decode | None:
        """Over the time in which all of them ran. None if they hardly did."""
        while len(self._warm.get(context, ())) < streams:
            await self._read_new(context)
        calls = [self._cluster.generate(prompt, answer) for prompt in self._warm[context][-streams:]]
        replies = await asyncio.gather(*calls)
        start, end = max(each.chunk_times[0] for each in replies), min(each.chunk_times[-1] for each in replies)
        if not (steps := [seconds for reply in replies if (seconds := _step_seconds(reply, start, end))]):
            return None
        return Decode(streams=streams, context_tokens=context + answer / 2, ms=median(steps) * 1000)

    async def _transfers(self, prefills: list[Prefill]) -> list[Transfer]:
        """With the prompt cached on the sender, none of the transfer is hidden behind prefill."""
        points = []
        for tokens in [point.tokens for point in prefills[-5:]]:
            self._show(f"Transfer: {tokens:,} tokens")
            replies = []
            for prompt in self._warm[tokens][-3:]:
                prompt = prompt if self._worker["role"] == "prefill" else _new_prompt(tokens)
                await self._cluster.generate(prompt, 1)
                replies.append(await self._cluster.generate(prompt, 2))
            if moved := [reply for reply in replies if reply.transfer_bytes and reply.transfer]:
                ms = median(reply.transfer for reply in moved) * 1000
                points.append(Transfer(tokens=tokens, bytes=moved[0].transfer_bytes, ms=ms))
        return points

    async def _crowding(self, prefills: list[Prefill], step: float) -> tuple[float, float]:
        """Two workers on one host may slow each other. Each is timed alone and beside the other, in turns."""
        self._show("Both workers at once")
        point = max(
            (each for each in prefills if each.tokens <= self._worker["step_tokens"]), key=lambda each: each.tokens
        )
        answer = min(_answer_tokens(step) + round(point.ms / 1000 / step), self._context // 2)
        prompt_ratios, stream_ratios = [], []
        for _ in range(_CROWDING_ROUNDS):
            prompt_alone = await self._read_new(point.tokens)
            stream_alone = _step_seconds(
                await self._cluster.generate(_new_prompt(1), _ANSWER_TOKENS[0]), 0, time.monotonic()
            )
            stream, beside = asyncio.create_task(self._cluster.generate(_new_prompt(1), answer)), []
            while not stream.done():
                if (seconds := await self._read_new(point.tokens)) and not stream.done():
                    beside.append(seconds)
            stream_beside = _step_seconds(await stream, 0, time.monotonic())
            prompt_ratios += [seconds / prompt_alone for seconds in beside]
            stream_ratios += [stream_beside / stream_alone] if stream_alone and stream_beside else []
        return max(0.0, median(prompt_ratios or [1]) - 1), max(0.0, median(stream_ratios or [1]) - 1)


def _step_seconds(reply: Reply, start: float, end: float) -> float | None:
    times = [at for at in reply.chunk_times[1:] if start < at <= end]
    tokens_in_a_chunk = len(reply.token_ids) / len(reply.chunk_times)
    return (times[-1] - times[0]) / (len(times) - 1) / tokens_in_a_chunk if len(times) > _LEAST_STEPS else None


def _answer_tokens(step: float) -> int:
    return min(max(round(_POINT_SECONDS / step), _ANSWER_TOKENS[0]), _ANSWER_TOKENS[1])


def _new_prompt(tokens: int) -> list[int]:
    return list(secrets.token_bytes(tokens))


def _doubling(first: int, most: int) -> Iterator[int]:
    while first <= most:
        yield first
        first *= 2
