"""The detached actor that runs the reconciler, and hands the cluster over from one release to the next.

A supervisor knows one release only: its own code and settings. To roll out another, that release's supervisor pauses
this one and replaces every process that is not of its version. If that fails it hands back, and this one does the same.
"""

import asyncio
import contextlib
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError

from kvbaton.cluster.actors.registry import RegistryLocation
from kvbaton.cluster.control.desired_state import DesiredState
from kvbaton.cluster.control.processes import SUPERVISOR_PREFIX, once_reached
from kvbaton.cluster.control.reconciler import Copies, Reconciler
from kvbaton.cluster.journal import Following, Journal
from kvbaton.cluster.local_ray import restore_home
from kvbaton.cluster.release import Release
from kvbaton.cluster.sizing.machine import Machine
from kvbaton_core.errors import SetupError
from kvbaton_core.tasks import stop_all, within
from kvbaton_core.usage import UsageFile, UsageRow, usage_path

T = TypeVar("T")


class Supervisor(Journal):
    """Another release calls `pause`, `resume`, `scale*`, `drain`, `lines_after` and `*_usage`, so they never change."""

    def __init__(self, name: str, release: Release, registry: RegistryLocation) -> None:
        super().__init__()
        restore_home()
        self._name = name
        self._release = release
        self._settings = release.settings
        self._reconciler = Reconciler(release, registry, self)
        self._usage = UsageFile(usage_path(self._settings.usage_file, self._settings.cluster))
        self._operations: set[asyncio.Task[Any]] = set()
        self._in_charge = False
        if DesiredState.load(self._settings.cluster).in_charge == name:
            self.note("The supervisor restarted")
            self._recovery = asyncio.create_task(self._recover())

    async def take_over(self, machines: dict[str, Machine], copies: Copies) -> list[dict[str, Any]]:
        """Rolls this release out, and returns the routers' facts once every process runs it."""
        if self._settings.usage_file:  # the usual one may be in a home that cannot be written, which status reports
            await self._prepare_usage_file()
        self._reconciler.seed(machines, copies)
        return await self._until_paused(self._take_over())

    async def pause(self) -> None:
        await self._step_down(end_processes=False)

    async def resume(self) -> None:
        await self._until_paused(self._take_charge(DesiredState.load(self._settings.cluster)))

    async def scale(self, prefill: int | None, decode: int | None, workers: int | None = None, model: str = "") -> None:
        """Resizes the pools of the model with this id."""
        self._check_in_charge()
        await self._until_paused(self._reconciler.scale({"prefill": prefill, "decode": decode}, workers, model))

    async def scale_with_traffic(self, model: str = "") -> None:
        self._check_in_charge()
        await self._until_paused(self._reconciler.scale_with_traffic(model))

    async def drain(self, worker_id: str, replace: bool) -> None:
        self._check_in_charge()
        await self._until_paused(self._reconciler.drain(worker_id, replace))

    async def add_adapter(self, model: str, name: str, path: str) -> None:
        self._check_in_charge()
        await self._until_paused(self._reconciler.adapters.add(model, name, path))

    async def remove_adapter(self, name: str) -> None:
        self._check_in_charge()
        await self._until_paused(self._reconciler.adapters.remove(name))

    async def read_adapter(self, adapter_hash: str, file: str, offset: int) -> bytes:
        return await self._reconciler.adapters.read(adapter_hash, file, offset)

    async def add_usage(self, writer: str, number: int, rows: list[UsageRow]) -> None:
        await self._usage.add(writer, number, rows)

    async def read_usage(self, since: int, until: int, period_seconds: int) -> list[UsageRow]:
        return await self._usage.read(since, until, period_seconds)

    async def _prepare_usage_file(self) -> None:
        try:
            await within(asyncio.to_thread(self._usage.prepare), self._settings.hang_seconds)
        except TimeoutError:
            limit = f"{self._settings.hang_seconds:g} s (hang_seconds)"
            raise SetupError(f"usage_file {self._usage.path} could not be opened within {limit}") from None

    async def _take_over(self) -> list[dict[str, Any]]:
        if predecessor := _find(DesiredState.load(self._settings.cluster).in_charge):
            await self._pause(predecessor)
        before = DesiredState.load(self._settings.cluster)
        is_running = bool(before.in_charge)  # even with no predecessor, which may have been lost with its head
        try:
            await self._reconciler.reloader.deploy()
            routers = await self._take_charge(before)
        except Exception as error:
            await self._step_down(end_processes=not is_running)
            before.save(self._settings.cluster)
            if predecessor:
                self.note(f"The rollout stops: {error}")
                raise SetupError(f"{error}; {await self._hand_back(predecessor)}") from None
            raise
        self._dismiss_other_supervisors()
        return routers

    async def _pause(self, predecessor: Any) -> None:
        try:
            with contextlib.suppress(RayError):
                await within(once_reached(predecessor.pause), self._settings.hang_seconds)
        except TimeoutError:
            ray.kill(predecessor, no_restart=False)
            raise SetupError("the running supervisor did not answer, and is restarted; try again") from None

    async def _hand_back(self, predecessor: Any) -> str:
        try:
            async for line in Following(predecessor, "resume"):
                self.note(line)
        except SetupError as error:
            return f"going back has failed too, and is being tried again: {error}"
        stale = ", which has the keys and certificate that it was deployed with"
        return "the cluster is back on the earlier release" + stale * self._reconciler.reloader.has_met_old_routers

    async def _recover(self) -> None:
        with contextlib.suppress(SetupError):  # the restart loops try again
            await self.resume()
            self._dismiss_other_supervisors()

    async def _take_charge(self, stored: DesiredState) -> list[dict[str, Any]]:
        self._in_charge, desired = True, replace(stored.deployed(self._release), in_charge=self._name)
        desired.save(self._settings.cluster)
        return await self._reconciler.take_charge(desired)

    async def _step_down(self, end_processes: bool) -> None:
        """Cancels every operation but the caller's own, and stops looking after the processes."""
        self._in_charge = False
        await stop_all(self._operations - {asyncio.current_task()})
        await self._reconciler.step_down(end_processes)

    async def _until_paused(self, work: Coroutine[Any, Any, T]) -> T:
        """Runs `work` as a task that `pause` can cancel, and returns its result."""
        task = asyncio.create_task(work)
        self._operations.add(task)
        await asyncio.wait([task])
        self._operations.discard(task)
        if task.cancelled():
            raise SetupError("another deployment has taken the cluster over")
        return task.result()

    def _check_in_charge(self) -> None:
        if not self._in_charge:
            raise SetupError("a rollout is starting; try again")

    def _dismiss_other_supervisors(self) -> None:
        self._reconciler.reloader.forget_other_files()
        for name in map(str, ray.util.list_named_actors()):
            if name.startswith(SUPERVISOR_PREFIX) and name != self._name and (other := _find(name)):
                ray.kill(other)


def _find(name: str) -> Any:
    try:
        return ray.get_actor(name) if name else None
    except ValueError:
        return None
