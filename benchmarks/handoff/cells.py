"""Plays the router for a prefill and a decode worker, and measures each row of the table."""

import asyncio
import random
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Any

from kvbaton_core.jobs import Job, JobEvent, Received, Recomputed, Refused, Sampling, Started, Token
from kvbaton_core.mailbox import Mailbox
from kvbaton_core.percentile import percentile
from kvbaton_core.rpc.wire import pack_job
from kvbaton_core.stubs.worker_pb2 import Command
from kvbaton_core.tasks import Tasks
from router.workers.connection import WorkerConnection

_STREAMS, _STREAM_PROMPT = 32, 256
_METER_PROMPTS = (256, 512, 1024, 2048, 4096, 8192)
_USUAL_STEPS = 8
_UNREAD_EVENTS = 1 << 20


@dataclass(frozen=True, slots=True)
class Sizes:
    stretch: float
    prompt_tokens: int
    prompts: int
    """That queue on the prefill worker."""
    repeats: int
    meter_rounds: int


@dataclass(frozen=True, slots=True)
class Worker:
    actor: Any
    link: WorkerConnection


class Pair:
    def __init__(self, prefill: Worker, decode: Worker, sizes: Sizes) -> None:
        self._prefill = prefill
        self._decode = decode
        self._sizes = sizes

    async def meter_error(self) -> dict[str, float]:
        """Returns the meter's median error on passes that it has not yet seen, which run at the device's real speed."""
        for _ in range(self._sizes.meter_rounds):
            await self._decode.actor.restart_device.remote(1)  # so that only the last round is scored
            for length in _METER_PROMPTS:
                async with self._on_decode_worker(job := _job(length, answer=8)) as events:
                    self._decode.link.send(Command(run=pack_job(job)))
                    await _until_finished(events)
        passes, _ = await self._decode.actor.device_log.remote()
        errors = [(each.prompt_tokens, abs(each.forecast_seconds / each.seconds - 1)) for each in passes]
        return {
            "prompt_forecast_error": median(error for tokens, error in errors if tokens),
            "worst_prompt_forecast_error": max(error for tokens, error in errors if tokens),
            "stream_forecast_error": median(error for tokens, error in errors if not tokens),
        }

    async def export(self) -> dict[str, float]:
        """Returns the share of the time that the prefill device is idle, though prompts wait for it."""
        await self._restart_devices(self._sizes.stretch, 0)
        await asyncio.gather(*(self._hand_off(early=True) for _ in range(self._sizes.prompts)))
        (passes, calls), (_, more_calls) = [await it.actor.device_log.remote() for it in (self._prefill, self._decode)]
        return {
            "idle_share": 1 - sum(each.seconds for each in passes) / (passes[-1].ended - passes[0].began),
            "blocking_calls_per_prompt": (calls + more_calls) / self._sizes.prompts,
        }

    async def imports(self) -> dict[str, float]:
        """Times the same hand-off into an idle and a busy decode worker, in turns, and the streams' ITL meanwhile."""
        await self._restart_devices(0, self._sizes.stretch)
        idle, busy, usual, gaps = [], [], [], []
        for _ in range(self._sizes.repeats):
            idle.append(await self._hand_off(early=False))
            async with self._streams() as arrivals:
                usual += await _gaps(arrivals, len(arrivals), _USUAL_STEPS)
                first = len(arrivals) - 1
                busy.append(await self._hand_off(early=False))
                gaps += await _gaps(arrivals, first, len(arrivals) - first)
        return {
            "usual_step_seconds": median(usual),
            "importing_steps": len(gaps),
            "p99_step_over_usual": percentile(gaps, 99) / median(usual),
            "worst_step_over_usual": max(gaps) / median(usual),
            "idle_bytes_per_second": median(idle),
            "busy_over_idle_rate": median(rate / alone for rate, alone in zip(busy, idle, strict=True)),
        }

    async def _restart_devices(self, prefill_stretch: float, decode_stretch: float) -> None:
        await self._prefill.actor.restart_device.remote(prefill_stretch)
        await self._decode.actor.restart_device.remote(decode_stretch)

    async def _hand_off(self, early: bool) -> float:
        """Splits a new prompt. If not `early`, its KV is fetched only once it is computed, and the rate is returned."""
        job, source, send = _job(self._sizes.prompt_tokens, answer=2), self._prefill.link.record, self._decode.link.send
        reserve = Command(
            reserve=Command.Reserve(job=pack_job(job), source_id=source.id, source_address=source.kv_address)
        )
        async with self._on_decode_worker(job) as events, aclosing(self._prefill.link.prefill(job)) as batches:
            async for batch in batches:
                if any(isinstance(event, Started if early else Token) for event in batch):
                    send(reserve)
                if isinstance(token := batch[-1], Token):
                    send(Command(resume=Command.Resume(job_id=job.id, first_tokens={0: token.token_id})))
                    received = next(event for event in await _until_finished(events) if isinstance(event, Received))
                    return received.size_bytes * 1000 / received.wait_ms if received.wait_ms else 0.0
        raise SystemExit("the prefill worker gave no first token")

    @asynccontextmanager
    async def _streams(self) -> AsyncIterator[list[float]]:
        """Keeps streams running on the decode worker. Yields a growing list of when the last one's tokens arrived."""
        jobs, arrivals, tasks = [_job(_STREAM_PROMPT, answer=10_000) for _ in range(_STREAMS)], list[float](), Tasks()

        async def listen(events: Mailbox[JobEvent]) -> None:
            async for batch in events:
                arrivals.extend(time.monotonic() for event in batch if isinstance(event, Token))

        await self._restart_devices(0, 0)  # for their prompts
        async with self._on_decode_worker(jobs[-1]) as events:
            tasks.start(listen(events))
            for job in jobs:
                self._decode.link.send(Command(run=pack_job(job)))
            await _gaps(arrivals, 0, 1)
            await self._restart_devices(0, self._sizes.stretch)
            await _gaps(arrivals, len(arrivals), 4)  # the passes that were under way were quick ones
            yield arrivals
            for job in jobs[:-1]:
                self._decode.link.send(Command(release=Command.Release(job_id=job.id)))
            await tasks.stop()
        while (counters := await self._decode.link.counters()) and counters["kv_pages_held"]:  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    @asynccontextmanager
    async def _on_decode_worker(self, job: Job) -> AsyncIterator[Mailbox[JobEvent]]:
        link, events = self._decode.link, Mailbox[JobEvent](_UNREAD_EVENTS)
        link.subscribe(job.id, events)
        yield events
        link.unsubscribe(job.id)
        link.send(Command(release=Command.Release(job_id=job.id)))


def _job(length: int, answer: int) -> Job:
    return Job(secrets.token_hex(4), random.choices(range(1, 256), k=length), Sampling(answer), secrets.token_bytes(16))


async def _until_finished(events: Mailbox[JobEvent]) -> list[JobEvent]:
    seen: list[JobEvent] = []
    async for batch in events:
        seen += batch
        if failed := [event for event in batch if isinstance(event, Refused | Recomputed)]:
            raise SystemExit(f"a hand-off failed: {failed[0]}")
        if isinstance(last := seen[-1], Token) and last.finish_reason:
            break
    return seen


async def _gaps(arrivals: list[float], first: int, count: int) -> list[float]:
    """Waits for, and returns, the `count` gaps that follow arrival number `first`."""
    while len(arrivals) <= first + count:  # noqa: ASYNC110 - nothing is timed by this wait
        await asyncio.sleep(0.01)
    return [later - earlier for earlier, later in pairwise(arrivals[first : first + count + 1])]
