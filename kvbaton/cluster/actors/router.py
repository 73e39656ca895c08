"""A router as an actor."""

import contextlib
import time
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from grpc import StatusCode

from kvbaton.cluster.actors.member import MemberActor
from kvbaton.cluster.actors.registry import RegistryLocation, connect, move
from kvbaton.cluster.actors.usage import SupervisorUsage
from kvbaton.cluster.credentials.files import Setting
from kvbaton.cluster.journal import Following
from kvbaton.cluster.release import Release
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.errors import KvbatonError, SetupError
from kvbaton_core.registry.interface import Registry, Role
from kvbaton_core.rpc.peers import Peering
from kvbaton_core.rpc.secret import derive
from kvbaton_core.settings import Task
from kvbaton_core.tasks import within
from kvbaton_core.tenants import TenantFile
from router.interpreter import calm_collector, hide_torch, keep_heap_trimmed
from router.workers.adapters import spellings

if TYPE_CHECKING:
    from router.lifecycle.served_model import ServedModel
    from router.server import RouterServer

_REACH_SECONDS = 20
_SILENCE_SECONDS = 10

_Demand = tuple[float, ...] | None


class RouterActor(MemberActor):
    def __init__(self, identity: dict[str, Any]) -> None:
        super().__init__(identity)
        self._supervision = _Supervision()
        self._usage = SupervisorUsage()

    async def start(
        self,
        release: Release,
        checkpoints: dict[str, Checkpoint],
        registry: RegistryLocation,
        workers: dict[str, dict[str, Role]],
        neighbour_ports: tuple[int, int],
    ) -> None:
        """Starts the router, with its ports closed. `checkpoints` and the ready `workers` are by model id."""
        hide_torch()
        from router.api.auth import Authenticator
        from router.server import RouterServer, RouterSetup

        settings, credentials = release.settings, release.credentials
        connection = self._registry = connect(registry, settings.cluster)
        peering = Peering(derive(credentials.secret, "workers"), hang_seconds=settings.hang_seconds)
        resume_secret = derive(credentials.secret, "resume")
        self._models = RouterModels(release, checkpoints, connection, peering, resume_secret)
        dispatcher = self._models.dispatcher
        for model in dispatcher.models:
            model.starting = not workers.get(model.settings.model_id)
        self.facts["refused"] = self._models.refused
        dispatcher.usage.store = self._usage
        auth = Authenticator(credentials.api_keys, derive(credentials.secret, "admin"))
        router_id, version, tls = self.facts["id"], self.facts["version"], credentials.tls
        setup = RouterSetup(router_id, version, auth, self._supervision, tls, neighbour_ports, release.calibrations)
        self._server = RouterServer(setup, dispatcher, connection)
        self._files = RouterFiles(release, self._server)
        calm_collector()
        keep_heap_trimmed()

    async def open(self, revision: int, contents: dict[str, Any]) -> None:
        """Opens the ports. It takes the files as they are now, since a key may have been revoked while it started."""
        self.reload(revision, contents)
        await self._server.open()
        self.facts |= {"state": "ready", "grpc": self._server.record.grpc, "http": self._server.record.http}

    def reload(self, revision: int, contents: dict[str, Any]) -> int:
        self.facts["revision"] = revision = self._files.reload(revision, contents)
        return revision

    async def use_registry(self, location: str) -> None:
        """Moves to the Redis at this URL, unless it is the one in use."""
        await move(self._registry, location)

    async def reach(self, workers: dict[str, Role], gone: tuple[str, ...]) -> None:
        try:
            await within(self._server.wait_for_workers(workers, gone), _REACH_SECONDS)
        except TimeoutError:
            mirror = self._server.dispatcher.mirror
            known = mirror.workers
            for worker_id in workers.keys() - mirror.unserved:
                if worker_id not in known:
                    raise SetupError(f"a router does not find the worker {worker_id} in the registry") from None
                if not known[worker_id].connection.connected:
                    address = known[worker_id].record.address
                    raise SetupError(f"a router cannot reach the worker {worker_id} at {address}") from None

    async def reach_adapter(self, model_id: str, name: str, adapter: str) -> None:
        """Returns once requests for the name get the adapter with this hash, or are refused if that is empty."""
        try:
            await within(self._server.wait_for_adapter(model_id, name, adapter), _REACH_SECONDS)
        except TimeoutError:
            raise SetupError(f"a router does not find the change of the adapter {name} in the registry") from None

    async def adapters_in_use(self, model_id: str = "") -> list[str]:
        return sorted(self._server.dispatcher.adapters_in_use(model_id))

    async def inform(self, supervisor: Any, report: dict[str, Any]) -> dict[str, dict[str, Any]] | _Demand:
        """Stores the supervisor's report, and returns what `RouterModels.inform` does.

        The report is pushed and never fetched, so that status needs neither the supervisor nor Ray's head.
        """
        self._supervision.update(supervisor, report)
        self._usage.follow(supervisor)
        return self._models.inform(report)

    async def drain_and_stop(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            await within(self._server.drain(), seconds)
        await self._server.stop()


class RouterModels:
    """A router's side of supervising its models. One that it cannot serve is left out, and harms no other."""

    def __init__(
        self,
        release: Release,
        checkpoints: dict[str, Checkpoint],
        registry: Registry,
        peering: Peering,
        resume_secret: str,
    ) -> None:
        from router.lifecycle.dispatcher import Dispatcher

        self.refused: dict[str, str] = {}
        """Why a model whose files it has is left out, by id."""
        self._releases = release.models
        dispatcher, failure = None, None
        for model_id in filter(checkpoints.__contains__, self._releases):
            own, checkpoint = self._releases[model_id], checkpoints[model_id]
            try:
                if dispatcher:
                    dispatcher.add_model(own.settings, checkpoint, own.chat_template)
                else:
                    dispatcher = Dispatcher(
                        own.settings, checkpoint, registry, peering, own.chat_template, resume_secret
                    )
            except Exception as error:  # tokenizers and templates raise errors of every kind
                self.refused[model_id], failure = str(error), failure or error
        if not dispatcher:
            raise failure or SetupError("a router was given none of the models' files")
        self.dispatcher = dispatcher
        self._note_missing({})

    def inform(self, report: dict[str, Any]) -> dict[str, dict[str, Any]] | _Demand:
        """Returns each model's demand since the last call, and whether it is in use.

        A supervisor of an earlier release knows of one model, and gets its demand alone.
        """
        if "models" not in report:
            return _take_report(self.dispatcher.models[0], report)
        self._note_missing(report)
        replies = {}
        for model in self.dispatcher.models:
            model_id = model.settings.model_id
            if "adapters" in report and model_id in report["models"]:
                model.directory.adapters.expect(_adapters_of(model_id, report))
            part = self._part_for(model, report)
            if model.on_demand or len(self._releases) > 1:
                model.load_error = part.get("load_error", "")
            replies[model_id] = {"demand": _take_report(model, part), "in_use": model.take_use()}
        return replies

    def _note_missing(self, report: dict[str, Any]) -> None:
        """Has requests for a model that is left out refused with the reason, and never sent to another."""
        served = {model.settings.model_id: model for model in self.dispatcher.models}
        missing, defaults = dict[str, str](), dict[Task, str]()
        for model_id, own in self._releases.items():
            if model := served.get(model_id):
                defaults.setdefault(model.task, "")
                continue
            reason = self.refused.get(model_id) or report.get("models", {}).get(model_id, {}).get("load_error")
            problem = f"{own.settings.names[0]} is not loaded: {reason or 'its files have not arrived yet'}"
            for name in (*own.settings.names, *_adapters_of(model_id, report)):
                missing |= dict.fromkeys(spellings(name), problem)
            defaults.setdefault(own.settings.task or "generate", problem)
        catalog = self.dispatcher.catalog
        catalog.missing = missing
        catalog.missing_defaults = {task: problem for task, problem in defaults.items() if problem}

    def _part_for(self, model: "ServedModel", report: dict[str, Any]) -> dict[str, Any]:
        """Returns a model's part of the report. After a rollout, no request must wait for a worker that cannot come."""
        part: dict[str, Any] | None = report["models"].get(model.settings.model_id)
        if part is None:
            return {"load_error": "it is no longer in the settings"}
        if self.dispatcher.draining and any(worker.model_mismatch for worker in model.directory.workers.values()):
            return part | {"load_error": "a rollout has replaced it; ask again"}
        return part


def _take_report(model: "ServedModel", report: dict[str, Any]) -> _Demand:
    """Returns the demand. A supervisor that scales gets all its figures and the queue's length, and any other three."""
    model.starting &= report.get("starting", False)
    demand = (*model.demand.take_all().figures, model.queue.waiting) if report.get("scaling") else model.demand.take()
    return None if model.pinned and model.load.mode != "auto" else demand


def _adapters_of(model_id: str, report: dict[str, Any]) -> dict[str, str]:
    return {name: each["hash"] for name, each in report.get("adapters", {}).items() if each["model"] == model_id}


class RouterFiles:
    """A router's side of reloading: it puts in force what the supervisor has read."""

    def __init__(self, release: Release, server: "RouterServer") -> None:
        self._release = release
        self._server = server
        self._revision = -1

    def reload(self, revision: int, contents: dict[str, Any]) -> int:
        """Uses these contents of its files, unless it has later ones, and returns the revision that it has.

        Files at other paths, which are another release's, do not concern it.
        """
        if revision > self._revision:
            for file in self._release.credentials.files:
                if file.name in contents:
                    self._use(file.setting, contents[file.name])
            self._revision = revision
        return self._revision

    def _use(self, setting: Setting, content: Any) -> None:
        setup = self._server.setup
        if setting == "api_key_file":
            setup.auth.use(self._release.settings.api_key | content)
        elif setting == "tenant_file":
            self._server.dispatcher.tenants.use(TenantFile.model_validate(content))
        elif setup.tls:
            setup.tls.use(*(text.encode() for text in content))


class _Supervision:
    """The router's link to the supervisor: it keeps the last report, and forwards admin commands."""

    def __init__(self) -> None:
        self.update(None, {"pools": {}, "problems": [], "events": []})

    def update(self, supervisor: Any, report: dict[str, Any]) -> None:
        self._supervisor, self._report, self._updated_at = supervisor, report, time.monotonic()

    def report(self) -> dict[str, Any]:
        return self._report | {"problems": [silence]} if (silence := self._silence_problem()) else self._report

    def scale(
        self, prefill: int | None, decode: int | None, workers: int | None, model: str = ""
    ) -> AsyncIterator[str]:
        return self._forward("scale", prefill=prefill, decode=decode, workers=workers, **_naming(model))

    def scale_with_traffic(self, model: str = "") -> AsyncIterator[str]:
        return self._forward("scale_with_traffic", **_naming(model))

    def add_adapter(self, model: str, name: str, path: str) -> AsyncIterator[str]:
        return self._forward("add_adapter", model=model, name=name, path=path)

    def remove_adapter(self, name: str) -> AsyncIterator[str]:
        return self._forward("remove_adapter", name=name)

    def drain(self, worker_id: str, replace: bool) -> AsyncIterator[str]:
        return self._forward("drain", worker_id=worker_id, replace=replace)

    async def _forward(self, method: str, **arguments: Any) -> AsyncIterator[str]:
        if self._supervisor is None or self._silence_problem():
            raise KvbatonError(StatusCode.UNAVAILABLE, self._silence_problem() or "the cluster is still starting")
        try:
            async for line in Following(self._supervisor, method, **arguments):
                yield line
        except SetupError as error:
            raise KvbatonError(StatusCode.FAILED_PRECONDITION, str(error)) from None

    def _silence_problem(self) -> str | None:
        if (seconds := time.monotonic() - self._updated_at) < _SILENCE_SECONDS:
            return None
        return (
            f"the supervisor has been silent for {seconds:.0f} s, so nothing is replaced or reloaded; is Ray's head up?"
        )


def _naming(model_id: str) -> dict[str, str]:
    """Returns the argument that names a model. A supervisor of an earlier release takes none, and has the empty id."""
    return {"model": model_id} if model_id else {}
