"""Starts, adopts, health-checks and retires the cluster's processes. The reconciler replaces those that die."""

import asyncio
import contextlib
import copy
import itertools
import math
import secrets
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError, RayTaskError

from kvbaton.cluster import Progress
from kvbaton.cluster.actors import spawn
from kvbaton.cluster.control.assignment import Host
from kvbaton.cluster.journal import explain
from kvbaton_core.errors import SetupError
from kvbaton_core.settings import Settings
from kvbaton_core.tasks import Tasks, within

SUPERVISOR_PREFIX = "supervisor-"
_HEARTBEAT_SECONDS = 0.5
_LOADING_NOTE_SECONDS = 20
_STOP_SECONDS = 10
_OWN_PAUSE_SECONDS = 2  # a deadline that is noticed this late passed while the supervisor was frozen
# An idle process stays below these, in CPU seconds, resident bytes and bytes read for each second.
_IDLE_USAGE = (0.05, 1 << 20, 1 << 20)


@dataclass(eq=False, slots=True)
class Process:
    """The supervisor's record of one actor, built from the plain values that `MemberActor.describe` returns."""

    actor: Any
    """None while the process is only reserved."""
    facts: dict[str, Any]
    id: str
    kind: Any
    """prefill, decode, router or redis."""
    host_id: str
    version: str
    gpus: float
    state: str = "waiting"
    """waiting, starting, ready or draining; or withdrawn, if it was no longer wanted before it was ready."""
    exit_reason: str = ""
    waits_for: str = "the model's files"
    registry: str = field(default="", repr=False)
    """The URL of the Redis that it was last told to use."""
    leaving: bool = False
    """Whether it is to be retired once others are ready. It serves until then."""
    started_at: float = field(default_factory=time.monotonic)
    retirement: asyncio.Task[None] | None = None
    answered_at: float = -math.inf
    """When a router last answered the supervisor's report."""
    still_needs: set[str] | None = None
    """The models that a router has requests for as it drains, once it has said so."""

    @classmethod
    def of(cls, actor: Any, facts: dict[str, Any]) -> "Process":
        return cls(actor, facts, facts["id"], facts["kind"], facts["host_id"], facts["version"], facts["gpus"])

    @property
    def model(self) -> str:
        """A worker's `Settings.model_id`."""
        return str(self.facts.get("model_id", ""))

    @property
    def is_worker(self) -> bool:
        return self.kind in ("prefill", "decode")

    @property
    def is_loading(self) -> bool:
        return self.state in ("waiting", "starting")

    @property
    def is_going(self) -> bool:
        return self.leaving or self.state == "draining"

    @property
    def refusals(self) -> dict[str, str]:
        """A router's reason for each model that it was meant to serve and does not, by id."""
        return {**self.facts.get("unread", {}), **self.facts.get("refused", {})}

    def serves(self, model_id: str) -> bool:
        return model_id in self.facts.get("models", [""]) and model_id not in self.refusals

    def needs(self, model_id: str) -> bool:
        """Returns whether a router may yet send work to that model's workers."""
        return self.serves(model_id) if self.still_needs is None else model_id in self.still_needs

    def describe_load(self) -> str:
        if self.state == "waiting":
            return f"{self.id} waits for {self.waits_for}"
        return f"{self.id} has been loading for {time.monotonic() - self.started_at:.0f} s"

    def __str__(self) -> str:
        if self.is_worker:
            return f"{self.kind} worker {self.id}"
        return "Redis" if self.kind == "redis" else f"router {self.id}"


class Processes:
    """A call to one of these needs no deadline of its own: one that falls silent is killed, which fails its calls."""

    def __init__(self, settings: Settings, progress: Progress, on_death: Callable[[Process], None]) -> None:
        self.by_id: dict[str, Process] = {}
        self.lost: dict[str, list[Process]] = defaultdict(list)
        """By model id, the workers that are yet to be replaced. Other models must leave their room free."""
        self._settings = settings
        self._progress = progress
        self._on_death = on_death
        self._tasks = Tasks()
        self._model_id: str | None = None

    def of(self, model_id: str, progress: Progress | None = None) -> "Processes":
        """Returns a view of the same processes whose lists leave out the workers of other models."""
        view = copy.copy(self)
        view._model_id, view._progress = model_id, progress or self._progress
        return view

    def ready(self, *kinds: str) -> list[Process]:
        return [process for process in self._in_view() if process.kind in kinds and process.state == "ready"]

    def loading(self, *kinds: str) -> list[Process]:
        return [process for process in self._in_view() if process.kind in kinds and process.is_loading]

    def draining(self, *kinds: str) -> list[Process]:
        return [process for process in self._in_view() if process.kind in kinds and process.state == "draining"]

    def workers(self) -> list[Process]:
        return [process for process in self._in_view() if process.is_worker]

    def create(self, actor_class: type, kind: str, host: Host, version: str, gpus: float = 0, **facts: Any) -> Process:
        return self.spawn(self.reserve(kind, host, version, gpus, **facts), actor_class)

    def reserve(self, kind: str, host: Host, version: str, gpus: float = 0, **facts: Any) -> Process:
        """Records a process that is to come. It counts in its pool, and against its host's capacity, from now."""
        identity = {"id": self._new_id(kind), "kind": kind, "host_id": host.id, "version": version, "gpus": gpus}
        process = Process.of(None, identity | {"host": host.address} | facts)
        self.by_id[process.id] = process
        if process.is_worker and (lost := self.lost[process.model]):
            lost.remove(max(lost, key=lambda worker: (worker.kind == kind, worker.host_id == host.id)))
        return process

    def spawn(self, process: Process, actor_class: type) -> Process:
        """Gives a reserved process an idle actor, for `start` to load."""
        process.actor = spawn(actor_class, process.host_id, process.facts, name=process.id, num_gpus=process.gpus)
        return self._watch(process)

    async def start(self, process: Process, *arguments: Any, then: Callable[[], Awaitable[None]] | None = None) -> None:
        """Calls the actor's `start`, and `then`, and kills it on failure. It has no time limit while it progresses."""
        process.state, process.started_at = "starting", time.monotonic()
        try:
            await process.actor.start.remote(*arguments)
            if then:
                await then()
            process.facts |= await process.actor.describe.remote()
            process.state = "ready"
        except RayError as error:
            where = "" if process.facts["host"] == "127.0.0.1" else f" on {process.facts['host']}"
            if isinstance(error, RayTaskError) and isinstance(error.cause, SetupError) and not where:
                raise SetupError(explain(error)) from None
            raise SetupError(f"the {process}{where} did not start: {process.exit_reason or explain(error)}") from None
        finally:
            if process.state != "ready":
                self.kill(process)

    def retire(self, process: Process) -> asyncio.Task[None]:
        if not process.retirement:
            process.state, process.retirement = "draining", self._tasks.start(self._retire(process))
        return process.retirement

    def withdraw(self, process: Process) -> None:
        """Ends a process that is still loading, and is no longer wanted."""
        process.state = "withdrawn"
        self.kill(process)
        self._progress(f"Stopped the {process}, which was still loading")

    def kill(self, process: Process) -> None:
        if self.by_id.pop(process.id, None) and process.is_worker and process.state not in ("draining", "withdrawn"):
            self.lost[process.model].append(process)
        if process.actor:
            ray.kill(process.actor)

    async def adopt(self) -> None:
        """Starts monitoring every process that an earlier supervisor left."""
        names: Any = ray.util.list_named_actors()
        await asyncio.gather(*(self._adopt(name) for name in names if not name.startswith(SUPERVISOR_PREFIX)))

    async def detach(self) -> None:
        """Stops monitoring. The processes keep running, for another supervisor to adopt."""
        await self._tasks.stop()
        self.by_id.clear()
        self.lost.clear()

    def _in_view(self) -> list[Process]:
        return [each for each in self.by_id.values() if not each.is_worker or self._model_id in (None, each.model)]

    def _new_id(self, kind: str) -> str:
        prefix = {"router": "r", "redis": "redis"}.get(kind, "w")
        taken = {process_id.partition("-")[0] for process_id in self.by_id}
        lowest_free = next(number for number in itertools.count() if f"{prefix}{number}" not in taken)
        return f"{prefix}{lowest_free}-{secrets.token_hex(3)}"

    async def _adopt(self, name: str) -> None:
        try:
            actor = ray.get_actor(name)
        except ValueError:  # it has just died
            return
        try:
            facts: dict[str, Any] = await within(once_reached(actor.describe), self._settings.hang_seconds)
        except (RayError, TimeoutError):
            facts = {"state": "lost"}
        if facts["state"] not in ("ready", "draining"):
            ray.kill(actor)
            return
        process = self._watch(Process.of(actor, facts))
        process.state = "ready"
        if facts["state"] == "draining":
            self.retire(process)

    async def _retire(self, process: Process) -> None:
        seconds = self._settings.drain_seconds if process.is_worker else self._settings.request_timeout_seconds
        with contextlib.suppress(RayError, TimeoutError):
            await within(process.actor.retire.remote(seconds=seconds), seconds + _STOP_SECONDS)
        self.kill(process)

    def _watch(self, process: Process) -> Process:
        self.by_id[process.id] = process
        self._tasks.start(self._monitor(process))
        return process

    async def _monitor(self, process: Process) -> None:
        try:
            process.exit_reason = await self._wait_for_failure(process)
        except RayError:
            process.exit_reason = "its process or its host was lost" if process.state == "ready" else ""
        if process.id in self.by_id:
            self.kill(process)
            if process.state == "ready":
                self._on_death(process)

    async def _wait_for_failure(self, process: Process) -> str:
        """Polls the process until it fails, hangs or stalls in loading, and returns the reason."""
        alive_at = noted_at = began_at = time.monotonic()
        usage, usage_at = (0, 0, 0), began_at
        while process.id in self.by_id:
            loading = process.is_loading
            limit = self._settings.load_stall_seconds if loading else self._settings.hang_seconds
            try:
                facts = await within(once_reached(process.actor.describe), alive_at + limit - time.monotonic())
            except TimeoutError:
                if time.monotonic() > alive_at + limit + _OWN_PAUSE_SECONDS:  # the silence was the head's
                    alive_at = time.monotonic()
                    continue
                if not loading:
                    return f"it did not answer for {limit:g} s (hang_seconds)"
                waits_for_gpus = process.gpus and not any(usage)
                hint = f"; does other work hold the {process.gpus:g} GPUs it needs?" if waits_for_gpus else ""
                return f"it showed no sign of work for {limit:g} s (load_stall_seconds){hint}"
            if facts.get("failure") and process.state == "ready":
                return str(facts["failure"])
            now = time.monotonic()
            must_progress = process.state == "starting" and "effort" in facts
            if not must_progress or _made_progress(usage, facts["effort"], now - usage_at):
                alive_at = now
            usage, usage_at = facts.get("effort", usage), now
            if process.state == "waiting":  # for the model to download, or for its turn
                noted_at = began_at = now
            elif loading and now - noted_at > _LOADING_NOTE_SECONDS:
                seconds, resident_gb = now - began_at, usage[1] / 1e9
                self._progress(f"The {process} is still loading: {seconds:.0f} s, {resident_gb:.1f} GB in memory")
                noted_at = now
            await asyncio.sleep(_HEARTBEAT_SECONDS)
        return process.exit_reason


async def once_reached(method: Any) -> Any:
    """Calls an actor's method, and again while Ray cannot reach it: it may be restarting, or the head cut off."""
    while True:
        with contextlib.suppress(ActorUnavailableError):
            return await method.remote()
        await asyncio.sleep(_HEARTBEAT_SECONDS)


def _made_progress(before: tuple[float, ...], after: tuple[float, ...], seconds: float) -> bool:
    return any(abs(new - old) > least * seconds for old, new, least in zip(before, after, _IDLE_USAGE, strict=True))
