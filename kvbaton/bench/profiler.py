"""Times one worker of a running cluster through its ordinary requests, so that any engine and link can be measured."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Any

from kvbaton.bench.cluster import Cluster, checkpoint_name
from kvbaton.bench.server import RequestFailedError
from kvbaton.bench.step_timer import (
    Limits,
    Round,
    StepTimer,
    answer_tokens,
    decode_points,
    new_prompt,
    prefill_points,
    step_seconds,
)
from kvbaton.planner.profile import Profile, Transfer
from kvbaton_core.errors import SetupError
from kvbaton_core.kv.format import KvFormat

_TRANSFER_SIZES = 5
_CROWDED_PROMPT = 1.0  # seconds, at most
_CROWDED_TURNS = 2
_START_STEPS = 4
_PROMPTS_BESIDE = 2.5  # how many the stream outlasts


@dataclass(frozen=True, slots=True)
class Scope:
    worker_id: str | None = None
    device: str | None = None
    most_prompt: int = 16_384
    most_streams: int = 256
    rounds: int = 3


@dataclass(slots=True)
class Measurements:
    """The timings of one round."""

    steps: Round
    transfers: list[Transfer] = field(default_factory=list)
    prompt_slowdowns: list[float] = field(default_factory=list)
    stream_slowdowns: list[float] = field(default_factory=list)


async def take_profile(cluster: Cluster, scope: Scope, show: Callable[[str], None]) -> Profile:
    await cluster.describe()
    rounds: list[Measurements] = []
    profiler = Profiler(
        cluster, await cluster.status(), scope, lambda text: show(f"Round {len(rounds) + 1} of {scope.rounds}. {text}")
    )
    while len(rounds) < scope.rounds:
        rounds.append(await profiler.take_round())
    return profiler.profile(rounds)


class Profiler:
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
        self._limits = Limits(
            step_tokens=worker["step_tokens"],
            context_tokens=min(each["context_tokens"] for each in (worker, self._peer) if each),
            kv_tokens=worker["kv_pages_total"] * worker["block_size"],
            most_prompt=scope.most_prompt,
            most_streams=scope.most_streams,
        )
        self._draft_tokens = max(each.get("draft_tokens", 0) for each in (worker, self._peer) if each)
        cluster = cluster.unpredictable() if self._draft_tokens else cluster
        if self._peer and self._peer.get("weight_bits") != worker.get("weight_bits"):
            cluster.notes.append(
                f"The {self._peer['role']} pool keeps its weights in another precision. Profile it too, with "
                f"--worker {self._peer['id']}, and give `kvbaton plan` both profiles."
            )
        self._timer = StepTimer(cluster, self._limits, show)
        self._cluster = cluster
        self._model = checkpoint_name(status)
        self._device = scope.device or "device"
        self._show = show

    async def take_round(self) -> Measurements:
        try:
            async with self._cluster.pinned("colocated", [self._worker["id"]]):
                measured = Measurements(await self._timer.take_round())
            if self._peer:
                async with self._cluster.pinned("split", [self._worker["id"], self._peer["id"]]):
                    await self._time_transfers(measured)
                    if self._peer["host"] == self._worker["host"]:
                        await self._time_crowding(measured)
        except RequestFailedError as error:
            raise SetupError(f"a request of the profile failed: {error}") from None
        return measured

    def profile(self, rounds: Sequence[Measurements]) -> Profile:
        """Returns the profile that these rounds make together."""
        steps, transfers = [each.steps for each in rounds], [point for each in rounds for point in each.transfers]
        return Profile(
            model=self._model,
            device=self._device,
            kv_format=self._format,
            kv_tokens=self._limits.kv_tokens,
            context_tokens=self._worker["context_tokens"],
            step_tokens=self._limits.step_tokens,
            request_ms=max(0.0, median(seconds for each in steps for seconds in each.overheads)) * 1000,
            crowding=(
                _crowding([ratio for each in rounds for ratio in each.prompt_slowdowns]),
                _crowding([ratio for each in rounds for ratio in each.stream_slowdowns]),
            ),
            draft_tokens=self._draft_tokens,
            weight_bits=self._worker.get("weight_bits"),
            kv_bits=self._worker.get("kv_bits"),
            prefill=prefill_points(steps),
            decode=decode_points(steps),
            transfer=[
                Transfer(tokens=tokens, bytes=size, ms=median(each.ms for each in transfers if each.tokens == tokens))
                for tokens, size in sorted({each.tokens: each.bytes for each in transfers}.items())
            ],
        )

    async def _time_transfers(self, measured: Measurements) -> None:
        """Times KV transfers of prompts that the prefill worker has cached, so that prefill hides none of the time."""
        for tokens in list(measured.steps.prefills)[-_TRANSFER_SIZES:]:
            self._show(f"Transfer: {tokens:,} tokens")
            prompt = self._timer.warm[tokens][-1] if self._worker["role"] == "prefill" else new_prompt(tokens)
            await self._cluster.generate(prompt, 1)
            reply = await self._cluster.generate(prompt, 2)
            if reply.transfer_bytes and reply.transfer:
                measured.transfers.append(Transfer(tokens=tokens, bytes=reply.transfer_bytes, ms=reply.transfer * 1000))

    async def _time_crowding(self, measured: Measurements) -> None:
        """Times how two workers on one host slow each other: each beside the other, in turns with each alone.

        The prompts are long, since a machine that is shared may run both cores at full speed for a moment.
        """
        self._show("Both workers at once")
        prefills, step = measured.steps.prefills, min(measured.steps.decodes.values(), default=_CROWDED_PROMPT)
        tokens = max((size for size, seconds in prefills.items() if seconds <= _CROWDED_PROMPT), default=1)
        short = min(answer_tokens(step), self._limits.context_tokens // 2)
        long = max(3 * short, round(_PROMPTS_BESIDE * prefills[tokens] / step))

        async def stream(length: int) -> float | None:
            reply = await self._cluster.generate(new_prompt(1), min(length, self._limits.context_tokens // 2))
            return step_seconds(reply, 0, time.monotonic())

        prompts_alone, streams_alone = [await self._timer.time_prefill(tokens)], [await stream(short)]
        prompts_beside, streams_beside = [], []
        for _ in range(_CROWDED_TURNS):
            crowded = asyncio.create_task(stream(long))
            await asyncio.sleep(_START_STEPS * step)  # or its prompt would wait for the first of the others
            while not crowded.done():
                if (seconds := await self._timer.time_prefill(tokens)) and not crowded.done():
                    prompts_beside.append(seconds)
            streams_beside.append(await crowded)
            prompts_alone.append(await self._timer.time_prefill(tokens))
            streams_alone.append(await stream(short))
        measured.prompt_slowdowns += [seconds / median(prompts_alone) for seconds in prompts_beside]
        if timed := [seconds for seconds in streams_alone if seconds]:
            measured.stream_slowdowns += [seconds / median(timed) for seconds in streams_beside if seconds]


def _crowding(slowdowns: list[float]) -> float:
    """Returns the share by which a busy neighbour slows a worker. It is a mean, as a queue adds up the slow steps."""
    return max(0.0, fmean(slowdowns or [1]) - 1)
