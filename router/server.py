"""A running router: the dispatcher behind its two ports."""

import asyncio
from dataclasses import dataclass

from kvbaton_core.errors import SetupError
from kvbaton_core.network import join_address, listen, new_server
from kvbaton_core.tasks import Tasks
from router.dispatcher import Dispatcher
from router.grpc_door import GrpcDoor
from router.http_door import HttpServer


@dataclass(frozen=True, slots=True)
class RouterAddresses:
    grpc: str
    http: str


class RouterServer:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher = dispatcher
        self._tasks = Tasks()
        self._grpc = new_server()
        self._door = GrpcDoor(dispatcher, self._grpc)

        settings = dispatcher.settings
        listener = listen(settings.host, settings.http_port, "--http-port")
        try:
            grpc_port = self._grpc.add_insecure_port(join_address(settings.host, settings.grpc_port))
        except RuntimeError:
            listener.close()
            raise SetupError(f"cannot listen on port {settings.grpc_port}; choose another with --grpc-port") from None
        self._http = HttpServer(dispatcher, listener)
        self.addresses = RouterAddresses(
            join_address(settings.host, grpc_port), join_address(settings.host, listener.getsockname()[1])
        )

    async def start(self) -> None:
        self._tasks.start(self.dispatcher.view.run())
        self._tasks.start(self.dispatcher.ledger.run())
        self._tasks.start(self._door.health.keep_watchers_informed())
        self._serving_http = self._tasks.start(self._http.run_until_stopped())
        await self._grpc.start()

    async def wait_for_workers(self, worker_ids: list[str]) -> None:
        members = self.dispatcher.view.members
        while not all(id_ in members and members[id_].link.connected for id_ in worker_ids):  # noqa: ASYNC110
            await asyncio.sleep(0.02)

    async def stop(self) -> None:
        self._http.should_exit = True
        await self._grpc.stop(grace=None)
        await self._serving_http
        await self._tasks.stop()
