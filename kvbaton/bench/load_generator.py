"""Sends a workload's requests, each at its own time whatever has become of the others."""

import asyncio
import contextlib
import random
import re
import resource
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from kvbaton.bench.server import RequestFailedError, Server
from kvbaton.workloads.outcome import Outcome
from kvbaton.workloads.workload import Request, Targets, names_its_answer
from kvbaton_core.percentile import percentile

SATURATED = (
    "The load generator could not keep up, so the figures marked saturated are worse than the server's own. "
    "Give it a core or a machine to itself."
)
_TICK_SECONDS = 0.1
_REST_SECONDS = 0.05  # what is kept of an idle spell, for the server to tidy up in
_MOST_LAG = 0.05  # seconds, at the 99th percentile
_MOST_CPU = 0.85
_LEAST_TIMEOUT = 120  # seconds
_TIMEOUT_FACTOR = 5  # times as long as the targets allow


class Prompts:
    """Makes prompts that share just the prefixes that the workload says, of ids below 256 to suit any vocabulary.

    Each instance makes prompts that no server has seen, so its run starts as if every cache had been emptied.
    """

    def __init__(self, block_tokens: float | None) -> None:
        self._block_tokens = block_tokens or 0.0
        self._salt = secrets.token_hex(8)
        self._settled: dict[int, Sequence[int] | None] = {}  # None stands for a block's made-up tokens

    def make(self, request: Request) -> list[int]:
        prompt: list[int] = []
        for index, name in enumerate(request.blocks):
            if len(prompt) >= request.input_tokens:
                break
            size = self._start(index + 1) - len(prompt)
            prompt += self._settled.get(name) or random.Random(f"{self._salt} {name}").randbytes(size)
            if len(prompt) <= request.input_tokens:
                self._settled.setdefault(name, None)
        prompt += secrets.token_bytes(max(0, request.input_tokens - len(prompt)))
        return prompt[: request.input_tokens]

    def note_answer(self, request: Request, tokens: list[int]) -> None:
        """Remembers a prompt and its answer for the next turn to repeat, unless that turn has been sent."""
        if names_its_answer(request, self._block_tokens):
            for index, name in enumerate(request.blocks):
                if self._start(index + 1) <= len(tokens):
                    self._settled.setdefault(name, tokens[self._start(index) : self._start(index + 1)])

    def _start(self, index: int) -> int:
        return int(index * self._block_tokens)


@dataclass(frozen=True, slots=True)
class LoadSpec:
    requests: Sequence[Request]
    block_tokens: float | None
    targets: Targets
    concurrency: int | None = None
    """If set, that many clients each send their next request when their last one ends."""
    skips_idle: bool = False
    """The clock jumps to the next arrival whenever no request is open, which changes no request's batch."""
    prompts: Prompts | None = None
    """Those of an earlier run, to carry on its conversations."""


@dataclass(frozen=True, slots=True)
class Measured:
    outcomes: list[Outcome]
    lag: float
    """How late the generator was for its own timers, at the 99th percentile."""
    cpu_share: float

    @property
    def generator(self) -> dict[str, float | bool]:
        saturated = self.lag > _MOST_LAG or self.cpu_share > _MOST_CPU
        return {"saturated": saturated, "lag_p99_ms": self.lag * 1000, "cpu_share": self.cpu_share}


async def run_load(server: Server, load: LoadSpec, show: Callable[[str], None]) -> Measured:
    _allow_many_connections()
    return await _Generator(server, load).run(show)


class _Generator:
    def __init__(self, server: Server, load: LoadSpec) -> None:
        self._server = server
        self._load = load
        self._prompts = load.prompts or Prompts(load.block_tokens)
        self._outcomes: list[Outcome] = []
        self._lags = [0.0]
        self._errors: dict[tuple[str, str], str] = {}
        self._open: set[asyncio.Task[None]] = set()
        self._ended = 0
        self._began = time.monotonic()

    async def run(self, show: Callable[[str], None]) -> Measured:
        cpu_before, started_at, watcher = time.thread_time(), time.monotonic(), asyncio.create_task(self._watch(show))
        try:
            async with asyncio.TaskGroup() as tasks:
                requests = iter(self._load.requests)
                for _ in range(min(self._load.concurrency or 0, len(self._load.requests))):
                    tasks.create_task(self._be_a_client(requests))
                for request in () if self._load.concurrency else requests:
                    if self._load.skips_idle:
                        await self._skip_idle(request.at)
                    await self._sleep_until(self._began + request.at)
                    sending = tasks.create_task(self._send(request, self._began + request.at))
                    self._open.add(sending)
                    sending.add_done_callback(self._open.discard)
        finally:
            watcher.cancel()
        cpu_share = (time.thread_time() - cpu_before) / (time.monotonic() - started_at)
        return Measured(self._outcomes, percentile(self._lags, 99), cpu_share)

    async def _skip_idle(self, at: float) -> None:
        if self._open:
            await asyncio.wait(self._open, timeout=self._began + at - time.monotonic())
        if all(sending.done() for sending in self._open):
            self._began = min(self._began, time.monotonic() + _REST_SECONDS - at)

    async def _be_a_client(self, requests: Iterator[Request]) -> None:
        for request in requests:
            await self._send(request, time.monotonic())

    async def _send(self, request: Request, due: float) -> None:
        """Sends one request. Its times count from when it was due, so a generator that is late cannot hide a queue."""
        outcome, targets = Outcome(due - self._began, request.input_tokens, request.output_tokens), self._load.targets
        self._outcomes.append(outcome)
        prompt = self._prompts.make(request)
        timeout = max(_LEAST_TIMEOUT, _TIMEOUT_FACTOR * (targets.ttft + targets.tpot * request.output_tokens))
        try:
            async with asyncio.timeout(timeout):
                reply = await self._server.generate(prompt, request.output_tokens)
            if not reply.chunk_times:
                raise RequestFailedError("the answer was empty")
        except RequestFailedError as error:
            outcome.error = self._grouped(str(error))
        except TimeoutError:
            outcome.error = self._grouped(f"no whole answer in {timeout:.0f} s")
        else:
            self._prompts.note_answer(request, prompt + reply.token_ids)
            times = reply.chunk_times
            outcome.ttft, outcome.streaming = times[0] - due, times[-1] - times[0]
            outcome.gaps = [later - earlier for earlier, later in pairwise(times)]
            outcome.input_tokens = reply.input_tokens or request.input_tokens
            outcome.output_tokens = reply.output_tokens or len(times)
            outcome.cached_tokens, outcome.split = reply.cached_tokens, reply.split
            outcome.prefill, outcome.transfer = reply.prefill, reply.transfer
            outcome.restored_tokens = reply.restored_tokens
        self._ended += 1

    def _grouped(self, error: str) -> str:
        """Returns the first error that differs from this one only in its figures, so that they count as one."""
        return self._errors.setdefault((error[:8], re.sub(r"[\d.,]+", "", error)), error)

    async def _sleep_until(self, moment: float) -> None:
        await asyncio.sleep(moment - time.monotonic())
        self._lags.append(time.monotonic() - moment)

    async def _watch(self, show: Callable[[str], None]) -> None:
        while True:
            await self._sleep_until(time.monotonic() + _TICK_SECONDS)
            show(f"{self._ended:,} of {len(self._load.requests):,} done, {len(self._outcomes) - self._ended:,} open")


def _allow_many_connections() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS refuses its own hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
