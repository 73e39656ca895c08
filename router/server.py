"""A running router: the dispatcher behind its two ports."""

import asyncio
import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass, replace

from kvbaton_core.decisions.calibration import Calibration
from kvbaton_core.errors import SetupError
from kvbaton_core.registry.interface import Registry, Role, RouterRecord
from kvbaton_core.rpc.network import free_port, join_address, listen
from kvbaton_core.stubs.admin_pb2_grpc import add_AdminServicer_to_server
from kvbaton_core.tasks import Tasks
from router.api.auth import Authenticator, Tls
from router.api.grpc.admin import AdminService, Supervision
from router.api.grpc.inference import InferenceService
from router.api.grpc.interceptor import new_router_server
from router.api.http.server import HttpServer, create_app
from router.decisions.decider import Decider
from router.embeddings.embedder import Embedder
from router.lifecycle.dispatcher import Dispatcher
from router.workers.peer_routers import PeerRouters

_POLL_SECONDS = 0.02


@dataclass(frozen=True, slots=True)
class RouterSetup:
    id: str
    version: str
    auth: Authenticator
    supervision: Supervision
    tls: Tls | None = None
    neighbour_ports: tuple[int, int] = (0, 0)
    """The gRPC and HTTP ports of this cluster's other routers on the host. Sharing them lets one replace another."""
    calibrations: tuple[Calibration, ...] = ()


class RouterServer:
    """A router. Opening its ports is a step of its own, so that a replacement gets no call until it can serve."""

    def __init__(self, setup: RouterSetup, dispatcher: Dispatcher, registry: Registry) -> None:
        self.dispatcher = dispatcher
        self._decider = Decider(dispatcher, setup.calibrations)
        self._embedder = Embedder(dispatcher)
        self.setup = setup
        self._tasks = Tasks()
        self._tasks.start(dispatcher.mirror.run())
        for model in dispatcher.models:
            self._tasks.start(model.poll_for_capacity())
        self._tasks.start(dispatcher.run())
        self._registry = registry
        dispatcher.history.router_id = setup.id
        if endpoint := dispatcher.settings.otlp_endpoint:
            from router.insight.spans import Spans

            dispatcher.history.spans = Spans(endpoint, dispatcher.model.name, setup.id)

    @property
    def record(self) -> RouterRecord:
        return self._routers.own

    async def wait_for_workers(self, roles: Mapping[str, Role], gone: tuple[str, ...] = ()) -> None:
        """Waits until it is connected to each of these workers in its role, and has forgotten the others named."""
        mirror = self.dispatcher.mirror

        def seen(worker_id: str) -> bool:
            if worker := mirror.workers.get(worker_id):
                return worker.connection.connected and worker.record.role == roles[worker_id]
            return worker_id in mirror.unserved

        while not all(map(seen, roles)) or mirror.workers.keys() & gone:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)

    async def wait_for_adapter(self, model_id: str, name: str, adapter: str) -> None:
        """Waits until the name stands for this hash on all of the model's workers, or for nothing if that is empty."""
        if not (directory := self.dispatcher.mirror.directories.get(model_id)):
            return

        def seen() -> bool:
            known = (directory.adapters.hashes, *(worker.record.adapters for worker in directory.usable()))
            return all(hashes.get(name, "") == adapter for hashes in known)

        while not seen():  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)

    async def open(self) -> None:
        setup, host = self.setup, self.dispatcher.settings.host
        grpc_port = self._port(self.dispatcher.settings.grpc_port, setup.neighbour_ports[0], "--grpc-port")
        http_port = self._port(self.dispatcher.settings.http_port, setup.neighbour_ports[1], "--http-port")
        while http_port == grpc_port and not self.dispatcher.settings.http_port:  # both could bind it, and share calls
            http_port = free_port(host, 0, "--http-port")
        addresses = join_address(host, grpc_port), join_address(host, http_port)
        record = RouterRecord(setup.id, socket.gethostname(), os.getpid(), setup.version, *addresses)
        self._routers = PeerRouters(self._registry, self.dispatcher.models, record)

        self._grpc = new_router_server()
        service = InferenceService(self.dispatcher, self._decider, self._embedder, setup.auth, self._grpc)
        admin = AdminService(self.dispatcher, self._routers, setup.auth, setup.supervision)
        add_AdminServicer_to_server(admin, self._grpc)
        self._bind_grpc(record.grpc)
        await self._grpc.start()
        listener = listen(host, http_port, "--http-port", share_port=True)
        app = create_app(self.dispatcher, self._decider, self._embedder, admin.status)
        self._http = HttpServer(
            app, listener, setup.auth, setup.tls, self.dispatcher.history, self.dispatcher.settings.cors_origins
        )
        self._serving_http = self._tasks.start(self._http.run_until_stopped())
        self._tasks.start(self._routers.run())
        self._tasks.start(service.health.keep_watchers_informed())

    async def drain(self) -> None:
        """Stops listening, and returns when its answers are complete. They cannot move: the clients are here."""
        self._routers.own = replace(self.record, draining=True)
        self.dispatcher.draining = True
        self._http.should_exit = True
        closing = self._tasks.start(self._grpc.stop(grace=self.dispatcher.settings.request_timeout_seconds))
        await asyncio.wait([self._serving_http])  # which a caller's timeout must not cancel
        while not closing.done():
            idle = not self.dispatcher.active_requests
            await asyncio.wait([closing], timeout=1)
            if idle and not self.dispatcher.active_requests:  # a health watch would keep the server open for ever
                return

    async def stop(self) -> None:
        self._http.should_exit = self._http.force_exit = True
        await self._grpc.stop(grace=None)
        await self._serving_http
        await self.dispatcher.close()
        await self._tasks.stop()

    def _port(self, wanted: int, neighbours: int, flag: str) -> int:
        if neighbours and wanted in (0, neighbours):
            return neighbours
        return free_port(self.dispatcher.settings.host, wanted, flag)

    def _bind_grpc(self, address: str) -> None:
        try:
            if tls := self.setup.tls:
                self._grpc.add_secure_port(address, tls.grpc_credentials())
            else:
                self._grpc.add_insecure_port(address)
        except RuntimeError:
            raise SetupError(f"cannot listen on {address}; choose another port with --grpc-port") from None
