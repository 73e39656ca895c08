"""Keeps the cluster's LoRA adapters on its workers, and carries out `kvbaton lora`.

The head copies an adapter's folder once, and every worker takes its files from that copy. An adapter gets its name
only when all of its model's workers have loaded it. One that has lost its name is *retired*: workers keep it until
no router has a request for it.
"""

import asyncio
import contextlib
import json
import shutil
from collections.abc import AsyncIterator, Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.experimental import internal_kv

from kvbaton.cluster import Progress
from kvbaton.cluster.actors.worker import FirstAdapters, actor_reader, adapters_folder
from kvbaton.cluster.control.lora_setting import check_names, check_takes_adapters, read_adapter
from kvbaton.cluster.control.processes import Process, Processes
from kvbaton.cluster.control.restart_loop import RestartLoop
from kvbaton.cluster.journal import explain
from kvbaton.cluster.release import Release
from kvbaton_core.adapter_copies import AdapterCopies, folder_reader
from kvbaton_core.adapters import AdapterSource
from kvbaton_core.errors import SetupError
from kvbaton_core.tasks import Tasks, within

_VERSION = 1
_POLL_SECONDS = 0.25
_ASK_SECONDS = 2


@dataclass(frozen=True, slots=True)
class AdapterSet:
    """The adapters, by name. They are stored in Ray's head, and so outlive a supervisor."""

    wanted: dict[str, AdapterSource] = field(default_factory=dict)
    in_settings: dict[str, AdapterSource] = field(default_factory=dict)
    """Those last deployed. A rollout undoes `kvbaton lora` only for the names whose entry or files it changes."""

    def deployed(self, in_settings: dict[str, AdapterSource], models: Container[str]) -> "AdapterSet":
        """Returns the set after a rollout. The adapters of a model that has gone go with it."""
        changed = {name for name, _ in in_settings.items() ^ self.in_settings.items()}
        kept = {name: it for name, it in self.wanted.items() if name not in changed and it.model in models}
        return AdapterSet(kept | {name: it for name, it in in_settings.items() if name in changed}, in_settings)

    def hashes(self, model: str) -> dict[str, str]:
        return {name: source.hash for name, source in self.wanted.items() if source.model == model}

    @classmethod
    def load(cls, cluster: str) -> "AdapterSet":
        stored = json.loads(internal_kv._internal_kv_get(_key(cluster)) or "{}")
        parts = (stored.get(part, {}) for part in ("wanted", "in_settings"))
        known = len(AdapterSource._fields)  # a later release may have stored more
        return cls(*({name: AdapterSource(*values[:known]) for name, values in part.items()} for part in parts))

    def save(self, cluster: str) -> None:
        stored = {"version": _VERSION, "wanted": self.wanted, "in_settings": self.in_settings}
        internal_kv._internal_kv_put(_key(cluster), json.dumps(stored))


class Adapters:
    def __init__(
        self, release: Release, workers: Callable[[str], list[Process]], processes: Processes, note: Progress
    ) -> None:
        """`workers` gives a model's ready workers that run this release."""
        self._releases = release.models
        self._settings = release.settings
        self._workers = workers
        self._processes = processes
        self._note = note
        self._set = AdapterSet()
        self._in_rollout: AdapterSet | None = None  # the set that a rollout will put in force, if it succeeds
        self._on_trial: set[str] = set()  # the models whose adapters or workers that rollout changes
        self._copied: set[str] = set()  # the hashes whose copies are known to be whole
        self._copy_lock = asyncio.Lock()
        self._loop = RestartLoop(self._reconcile, note)
        self._tasks = Tasks()

    @cached_property
    def _copies(self) -> AdapterCopies:
        return AdapterCopies(adapters_folder(self._settings.cluster) / "head")

    @property
    def problems(self) -> list[str]:
        return [self._loop.problem] if self._loop.problem else []

    def report(self) -> dict[str, dict[str, Any]]:
        """Returns each adapter's source, and how many of its model's workers serve it."""
        found = {}
        for name, source in self._set.wanted.items():
            workers = self._workers(source.model) if source.model in self._releases else []
            serving = sum(_named(worker).get(name) == source.hash for worker in workers)
            found[name] = source._asdict() | {"workers": serving, "of": len(workers)}
        return found

    def for_new_worker(self, model: str) -> FirstAdapters | None:
        hashes = (self._in_rollout or self._set).hashes(model)
        return FirstAdapters(hashes, _myself(), required=model in self._on_trial) if hashes else None

    @contextlib.asynccontextmanager
    async def rolling_out(self) -> AsyncIterator[None]:
        """Puts the settings' adapters in force if the rollout succeeds. Commands wait for it."""
        in_settings = {
            name: source._replace(model=model)
            for model, release in self._releases.items()
            for name, source in release.adapters.items()
        }
        async with self._loop.lock:
            self._tasks.start(self._loop.run())
            before = self._set = AdapterSet.load(self._settings.cluster)
            after = self._in_rollout = before.deployed(in_settings, self._releases)
            try:
                yield
                await self._load(self._changes())
                await self._put_in_force(after)
            finally:
                self._in_rollout, self._on_trial = None, set()
                if before.wanted or after.wanted:
                    await self._remove_unused_copies()

    async def deploy(self) -> None:
        """Loads a rollout's new adapters on the workers that it keeps, so that a bad one stops it at its start.

        Those that it leaves as they are stay the loop's to mend, and stop neither a rollout nor a supervisor's restart.
        """
        wanted, changes = (self._in_rollout or self._set).wanted, self._changes()
        if not wanted:
            return
        self._check_names(wanted)
        for name, source in wanted.items():
            check_takes_adapters(name, self._releases[source.model].settings)
        outdated = set(self._processes.ready("prefill", "decode")).difference(*map(self._workers, self._releases))
        self._on_trial = {each.model for each in changes.values()} | {worker.model for worker in outdated}
        for name, source in changes.items():
            await self._copy(name, source)
        await self._load(changes)

    async def stop(self) -> None:
        await self._tasks.stop()
        self._copied.clear()  # another supervisor may remove them

    async def add(self, model: str, name: str, path: str) -> None:
        """Adds or replaces an adapter, and returns once every worker and router has it."""
        async with self._turn():
            if not (release := self._releases.get(model)):
                raise SetupError("the cluster no longer has that model")
            others = [other for other, it in self._set.wanted.items() if (other, it.model) != (name, model)]
            self._check_names([*others, name])
            self._note(f"Reading the adapter {name}")  # not its path, since any API key can read the events
            reading = asyncio.to_thread(read_adapter, name, path, release.settings, release.model.source, self._note)
            try:
                async with self._deadline(name):
                    source = (await reading)._replace(model=model)
                await self._copy(name, source)
                while any(source.hash not in _loaded(worker) for worker in self._workers(model)):
                    await self._load({name: source})  # and again, if another worker has started meanwhile
                await self._put_in_force(replace(self._set, wanted=self._set.wanted | {name: source}))
            finally:
                await self._announce()  # which unloads it, if some worker has refused it
                await self._remove_unused_copies()

    async def remove(self, name: str) -> None:
        """Takes an adapter's name away, and returns once its open answers have ended and it is unloaded."""
        async with self._turn():
            wanted = dict(self._set.wanted)
            if not (source := wanted.pop(name, None)):
                known = f"the adapters are {', '.join(wanted)}" if wanted else "the cluster has none"
                raise SetupError(f"there is no adapter {name[:100]!r}; {known}")
            await self._put_in_force(replace(self._set, wanted=wanted))
            await self._remove_unused_copies()
        while source.hash in self._retired(source.model):  # noqa: ASYNC110 - the loop unloads it
            await asyncio.sleep(_POLL_SECONDS)
        self._note(f"Removed the adapter {name}")

    async def read(self, adapter_hash: str, file: str, offset: int) -> bytes:
        """Returns a piece of the head's copy, for a worker."""
        for name, source in (self._in_rollout or self._set).wanted.items():
            if source.hash == adapter_hash:
                await self._copy(name, source)
        return await self._copies.reader(adapter_hash)(file, offset)

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        if self._in_rollout:
            self._note("Waiting for the rollout to end")
        async with self._loop.lock:
            yield

    @contextlib.asynccontextmanager
    async def _deadline(self, name: str) -> AsyncIterator[None]:
        """Limits the reading of an operator's folder, whose file system may hang."""
        try:
            async with asyncio.timeout(seconds := self._settings.load_stall_seconds):
                yield
        except TimeoutError:
            raise SetupError(f"the adapter {name} was not read within {seconds:g} s (load_stall_seconds)") from None

    def _changes(self) -> dict[str, AdapterSource]:
        """Returns the adapters that the rollout adds or replaces."""
        return dict((self._in_rollout or self._set).wanted.items() - self._set.wanted.items())

    def _check_names(self, names: Iterable[str]) -> None:
        check_names([release.settings for release in self._releases.values()], names)

    async def _reconcile(self) -> None:
        if self._set.wanted or any(map(_loaded, self._processes.workers())):
            await self._announce()
            await self._load(self._set.wanted)

    async def _put_in_force(self, after: AdapterSet) -> None:
        """Stores the set, and returns once the routers go by it."""
        if after != self._set:
            after.save(self._settings.cluster)
        before, self._set = self._set.wanted, after
        await self._announce()
        for name, source in sorted(after.wanted.items() - before.items()):
            await self._until_routers_see(source.model, name, source.hash)
            count = self.report()[name]["workers"]
            where = f"on {count} worker{'s' * (count > 1)}" if count else "for workers to load as they start"
            self._note(f"The adapter {name} is {'replaced' if name in before else 'ready'} {where}")
        for name in sorted(before.keys() - after.wanted.keys()):
            if before[name].model in self._releases:
                await self._until_routers_see(before[name].model, name, "")
            self._note(f"The adapter {name} takes no more requests, and is unloaded when its answers are complete")

    async def _until_routers_see(self, model: str, name: str, adapter_hash: str) -> None:
        for router in _knowing_adapters(self._processes.ready("router")):
            try:
                await router.actor.reach_adapter.remote(model_id=model, name=name, adapter=adapter_hash)
            except RayError as error:
                self._note(f"Warning: the {router} may not have this change yet: {explain(error)}")

    async def _copy(self, name: str, source: AdapterSource) -> None:
        """Sees that the head has a copy. A new head gets it from the folder if that is unchanged, or from a worker."""
        if self._has_copy(source.hash):
            return
        async with self._copy_lock, self._deadline(name):
            with contextlib.suppress(SetupError):  # an earlier supervisor may have left one, or a part of one
                if self._has_copy(source.hash) or await self._copies.open(name, source.hash):
                    self._copied.add(source.hash)
                    return
            self._copied.discard(source.hash)
            holders = [worker for worker in self._processes.workers() if source.hash in _loaded(worker)]
            refusals = []
            for read in (folder_reader(Path(source.path)), *(actor_reader(it.actor, source.hash) for it in holders)):
                try:
                    await self._copies.fetch(name, source.hash, read)
                    self._copied.add(source.hash)
                    return
                except SetupError as error:
                    refusals.append(error)
            raise SetupError(f"on the head, {refusals[0]}")

    def _has_copy(self, adapter_hash: str) -> bool:
        return adapter_hash in self._copied and self._copies.has(adapter_hash)  # some systems clear out old files

    async def _remove_unused_copies(self) -> None:
        async with self._copy_lock:
            self._copied &= (wanted := {source.hash for source in self._set.wanted.values()})
            await self._copies.keep_only(wanted)

    async def _load(self, sources: Mapping[str, AdapterSource]) -> None:
        """Has the workers load those that they lack. It raises the first failure, once every worker has answered."""

        async def load(worker: Process, name: str, adapter_hash: str) -> None:
            try:
                worker.facts |= await worker.actor.load_adapter.remote(name, adapter_hash, _myself())
            except RayTaskError as error:
                raise SetupError(f"on the {worker}, {explain(error)}") from None
            except RayError:
                raise SetupError(f"the {worker} was lost while it loaded the adapter {name}") from None

        loads = [
            load(worker, name, source.hash)
            for name, source in sources.items()
            if source.model in self._releases
            for worker in self._workers(source.model)
            if source.hash not in _loaded(worker)
        ]
        for failure in filter(None, await asyncio.gather(*loads, return_exceptions=True)):
            raise failure

    async def _announce(self) -> None:
        """Has each worker name what it has loaded, and unload the retired adapters that no request needs."""

        async def tell(worker: Process, hashes: dict[str, str], retired: set[str]) -> None:
            loaded = _loaded(worker)
            named = {name: adapter_hash for name, adapter_hash in hashes.items() if adapter_hash in loaded}
            if named != _named(worker) or loaded - retired - set(named.values()):
                with contextlib.suppress(RayError):  # the next round tries again
                    worker.facts |= await worker.actor.announce_adapters.remote(named, retired)

        for model in self._releases:
            hashes, retired = self._set.hashes(model), await self._in_use(model, self._retired(model))
            await asyncio.gather(*(tell(worker, hashes, retired) for worker in self._workers(model)))

    def _retired(self, model: str) -> set[str]:
        return set[str]().union(*map(_loaded, self._workers(model))) - set(self._set.hashes(model).values())

    async def _in_use(self, model: str, hashes: set[str]) -> set[str]:
        """Returns those of the hashes that a router may still put in a job: all of them, if one does not answer."""
        if not hashes:
            return hashes
        routers = _knowing_adapters(self._processes.ready("router") + self._processes.draining("router"))
        asking = [router.actor.adapters_in_use.remote(model_id=model) for router in routers]
        try:
            return hashes & set[str]().union(*await within(asyncio.gather(*asking), _ASK_SECONDS))
        except (RayError, TimeoutError):
            return hashes


def forget_adapters(cluster: str) -> None:
    """Removes the stored set, and this host's copies."""
    internal_kv._internal_kv_del(_key(cluster))
    shutil.rmtree(adapters_folder(cluster), ignore_errors=True)


def _knowing_adapters(routers: list[Process]) -> list[Process]:
    """Leaves out the routers of a release from before adapters."""
    return [router for router in routers if hasattr(router.actor, "adapters_in_use")]


def _named(worker: Process) -> dict[str, str]:
    return dict(worker.facts.get("adapters", {}))


def _loaded(worker: Process) -> set[str]:
    return set(worker.facts.get("loaded_adapters", ()))


def _myself() -> Any:
    return ray.get_runtime_context().current_actor


def _key(cluster: str) -> str:
    return f"kvbaton:v1:{cluster}:adapters"
