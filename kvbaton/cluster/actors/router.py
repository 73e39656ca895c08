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
from kvbaton_core.registry.interface import Role
from kvbaton_core.rpc.peers import Peering
from kvbaton_core.rpc.secret import derive
from kvbaton_core.tasks import within
from kvbaton_core.tenants import TenantFile
from router.interpreter import calm_collector, hide_torch, keep_heap_trimmed

if TYPE_CHECKING:
    from router.server import RouterServer

_REACH_SECONDS = 20
_SILENCE_SECONDS = 10


class RouterActor(MemberActor):
    def __init__(self, identity: dict[str, Any]) -> None:
        super().__init__(identity)
        self._supervision = _Supervision()
        self._usage = SupervisorUsage()

    async def start(
        self,
        release: Release,
        checkpoint: Checkpoint,
        registry: RegistryLocation,
        workers: dict[str, Role],
        neighbour_ports: tuple[int, int],
    ) -> None:
        """Starts the router, with its ports closed. `workers` are those that are ready."""
        hide_torch()
        from router.api.auth import Authenticator
        from router.lifecycle.dispatcher import Dispatcher
        from router.server import RouterServer, RouterSetup

        settings, credentials = release.settings, release.credentials
        connection = self._registry = connect(registry, settings.cluster)
        peering = Peering(derive(credentials.secret, "workers"), hang_seconds=settings.hang_seconds)
        resume_secret = derive(credentials.secret, "resume")
        dispatcher = Dispatcher(settings, checkpoint, connection, peering, release.chat_template, resume_secret)
        dispatcher.model.starting = not workers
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

    async def inform(self, supervisor: Any, report: dict[str, Any]) -> tuple[float, ...] | None:
        """Stores the supervisor's report, and returns the demand seen since the last call.

        The report is pushed and never fetched, so that status needs neither the supervisor nor Ray's head.
        A supervisor that scales gets all of the demand's figures and the queue's length, and any other three figures.
        """
        self._supervision.update(supervisor, report)
        self._usage.follow(supervisor)
        model = self._server.dispatcher.model
        model.starting &= report["starting"]
        demand = (
            (*model.demand.take_all().figures, model.queue.waiting) if report.get("scaling") else model.demand.take()
        )
        return None if model.pinned and model.load.mode != "auto" else demand

    async def drain_and_stop(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            await within(self._server.drain(), seconds)
        await self._server.stop()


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

    def scale(self, prefill: int | None, decode: int | None, workers: int | None) -> AsyncIterator[str]:
        return self._forward("scale", prefill=prefill, decode=decode, workers=workers)

    def scale_with_traffic(self) -> AsyncIterator[str]:
        return self._forward("scale_with_traffic")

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
