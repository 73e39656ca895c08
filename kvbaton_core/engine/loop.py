"""Runs an engine on a thread of its own, so that it never waits on the network, nor the network on it."""

import asyncio
import logging
import queue
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

from kvbaton_core.engine.interface import Engine, EngineStats, Report, adapter_refusal
from kvbaton_core.engine.meter import PassTimer, StepMeter
from kvbaton_core.jobs import Job, JobEvent, Refused

if TYPE_CHECKING:  # `make gpu-check` has only torch and NumPy
    from kvbaton_core.adapters import Adapter

logger = logging.getLogger(__name__)
T = TypeVar("T")
Command = Callable[[Engine], object]
_IMPORT_SHARE = 0.1  # of the time of a plain step
_LEAST_IMPORT_SECONDS = 0.0005


class EngineLoop:
    """Steps an engine. Commands run on its thread between steps, in order, and listeners run on the event loop."""

    engine: Engine
    """Other threads may read its fixed attributes, and must leave the rest to commands."""
    stats: EngineStats
    """The engine's counters, as of the last step or command."""

    def __init__(self) -> None:
        self.before_each_step: list[Command] = []
        self.on_cache_changes: Callable[[dict[bytes, bool]], None] = lambda changes: None
        self.amend_events: Callable[[list[JobEvent]], list[JobEvent]] = lambda events: events
        self.stopped = asyncio.Event()
        self._found_nothing = False
        self._event_loop = asyncio.get_running_loop()
        self._commands: queue.SimpleQueue[Command | None] = queue.SimpleQueue()
        self._imports: deque[Command] = deque()
        self._unsettled: deque[tuple[int, Callable[[], None]]] = deque()  # results, by the pass that each waits for
        self._listeners: dict[str, Report] = {}
        self._busy_since: float | None = None
        self._meter: StepMeter | None = None

    @classmethod
    async def start(cls, load: Callable[[], Engine], metered: bool = False) -> Self:
        """Loads the engine on the thread that will run it, since CUDA keeps its current stream by thread.

        If `metered`, its steps are timed from a warm-up on, and `engine.pace.rates` follows them.
        """
        loop, loaded = cls(), Future[None]()
        threading.Thread(target=loop._run, args=(load, metered, loaded), name="engine", daemon=True).start()
        await asyncio.wrap_future(loaded)
        return loop

    @property
    def seconds_in_step(self) -> float:
        """How long the engine's thread has been at its present step or command."""
        since = self._busy_since
        return 0 if since is None else time.monotonic() - since

    @property
    def is_idle(self) -> bool:
        """Whether its last step found nothing that could run, and no command has come since."""
        return self._commands.empty() and self._found_nothing

    async def stop(self) -> None:
        self._commands.put(None)
        await self.stopped.wait()
        await self.engine.kv_memory.close()

    def refusal(self, job: Job, answer_tokens: int) -> Refused | None:
        """Returns a refusal if the job's adapter is absent, its options are unsupported, or it could never fit."""
        if job.adapter and job.adapter not in self.engine.adapters:
            return adapter_refusal(job)
        if reason := self.engine.why_not(job):
            return Refused(job.id, reason, unsupported=True)
        if (needed := len(job.prompt) + answer_tokens) > self.engine.context:
            return Refused(job.id, f"it needs {needed} tokens of context, and the worker has {self.engine.context}")
        return None

    async def add_adapter(self, adapter: "Adapter") -> None:
        """Reads an adapter while the streams go on, and adds it between two steps. Raises `SetupError` if it cannot."""
        from kvbaton_core.errors import SetupError  # here, since it needs gRPC, which `make gpu-check` may lack

        weights = await asyncio.to_thread(self.engine.read_adapter, adapter)

        def add(engine: Engine) -> SetupError | None:
            try:
                engine.add_adapter(adapter, weights)
            except SetupError as error:  # raised on this thread, it would stop the engine
                return error
            return None

        if error := await self.call(add):
            raise error

    async def remove_adapter(self, adapter_hash: str) -> None:
        """Has new jobs with this adapter refused. Those that the engine has already run to their end."""
        await self.call(lambda engine: engine.remove_adapter(adapter_hash))

    def submit(self, command: Command) -> None:
        self._commands.put(command)

    def submit_import(self, command: Command) -> None:
        """Queues a command that commits received KV. Imports run in order, within a time budget for each step.

        So one may wait for a later step, and plain commands may run before it.
        """
        self._imports.append(command)
        self.wake()

    def wake(self) -> None:
        """Has the engine take a step soon, even if it is idle. Any thread may call it."""
        self.submit(lambda engine: None)

    def call(self, command: Callable[[Engine], T], settled: bool = False) -> asyncio.Future[T]:
        """Submits a command and returns a future of its result. Cancelling the future does not withdraw the command.

        If `settled`, the result waits for the passes that are in flight as the command runs.
        """
        future: asyncio.Future[T] = self._event_loop.create_future()

        def resolve(result: T) -> None:
            if not future.done():
                future.set_result(result)

        def run(engine: Engine) -> None:
            deliver = partial(self.on_event_loop, resolve, command(engine))
            if settled and engine.passes_in_flight:
                self._unsettled.append((engine.stats().steps, deliver))
            else:
                deliver()

        self.submit(run)
        return future

    def listen(self, job_id: str, listener: Report) -> None:
        """Sends a job's events to `listener`, which gets one call for each step however many jobs it listens to."""
        self._listeners[job_id] = listener

    def release(self, job_id: str) -> None:
        self._listeners.pop(job_id, None)
        self.submit(lambda engine: engine.abort(job_id))

    def report(self, events: list[JobEvent]) -> None:
        if events:
            self.on_event_loop(self._deliver, events)

    def on_event_loop(self, function: Callable[..., object], *arguments: Any) -> None:
        self._event_loop.call_soon_threadsafe(function, *arguments)

    def _deliver(self, events: list[JobEvent]) -> None:
        batches: dict[Report, list[JobEvent]] = defaultdict(list)
        for event in self.amend_events(events):
            if listener := self._listeners.get(event.job_id):
                batches[listener].append(event)
        for listener, batch in batches.items():
            listener(batch)

    def _run(self, load: Callable[[], Engine], metered: bool, loaded: Future[None]) -> None:
        try:
            self.engine = load()
            self.engine.kv_memory.wake = self.wake
            if metered:
                self._meter = StepMeter.warm_up(self.engine)
                self.engine.pace.rates = self._meter.rates
        except Exception as error:
            loaded.set_exception(error)
            return
        self.stats = self.engine.stats()
        loaded.set_result(None)
        try:
            with closing(self.engine):
                self._serve()
        except Exception:
            logger.exception("the engine failed, with these requests: %s", ", ".join(list(self._listeners)) or "none")
        finally:
            self.on_event_loop(self.stopped.set)

    def _serve(self) -> None:
        busy, timer = False, PassTimer()
        while self._run_commands(wait=not (busy or self._imports)):
            self._found_nothing = False
            self._run_imports()
            for hook in self.before_each_step:
                hook(self.engine)
            self._publish()
            before, began = self.stats, time.monotonic()
            self._busy_since = began
            busy = self.engine.step(self._report_step)
            timer.note_launch(before, self.stats, began)
            if (ended := timer.collect(self.engine.passes_in_flight, time.monotonic())) and self._meter:
                self._meter.note(*ended)
                self.engine.pace.rates = self._meter.rates
            while self._unsettled and self._unsettled[0][0] <= self.stats.steps - self.engine.passes_in_flight:
                self._unsettled.popleft()[1]()
            self._found_nothing = not busy
            busy = busy or self.engine.touch_pages()

    def _run_imports(self) -> None:
        """Runs at least one queued import, and more while the step's budget lasts."""
        deadline = time.monotonic() + max(_LEAST_IMPORT_SECONDS, _IMPORT_SHARE * self.engine.pace.rates.base)
        while self._imports:
            self._imports.popleft()(self.engine)
            if time.monotonic() >= deadline:
                return

    def _report_step(self, events: list[JobEvent]) -> None:
        # State goes first, so whoever sees a job's last token also sees its pages freed.
        self._publish()
        self.report(events)

    def _publish(self) -> None:
        self.stats = self.engine.stats()
        if changes := self.engine.take_cache_changes():
            self.on_event_loop(self.on_cache_changes, changes)

    def _run_commands(self, wait: bool) -> bool:
        """Runs the commands queued so far, and returns False to stop. Later ones wait, or a step might never come."""
        for _ in range(max(self._commands.qsize(), wait)):
            self._busy_since = None
            command, self._found_nothing = self._commands.get(), False
            if command is None:
                return False
            self._busy_since = time.monotonic()
            command(self.engine)
        return True
