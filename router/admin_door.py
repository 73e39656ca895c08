"""The Admin service. The router answers for status itself, and passes the rest on to the supervisor."""

import json
from collections.abc import AsyncIterator, Callable
from typing import Any, Protocol

from kvbaton_core.errors import KvbatonError
from kvbaton_core.network import Context, header
from kvbaton_core.secret import ADMIN_HEADER
from kvbaton_core.stubs import admin_pb2 as pb
from kvbaton_core.stubs.admin_pb2_grpc import AdminServicer
from router.access import Access
from router.dispatcher import Dispatcher
from router.other_routers import OtherRouters
from router.status import cluster_status


class Supervision(Protocol):
    """The calls yield lines of progress, and raise `KvbatonError`."""

    def report(self) -> dict[str, Any]:
        """The `pools` that are wanted, the `problems` in keeping them, and recent `events`."""

    def scale(self, prefill: int | None, decode: int | None) -> AsyncIterator[str]: ...

    def drain(self, worker_id: str, replace: bool) -> AsyncIterator[str]: ...


class AdminDoor(AdminServicer):
    def __init__(self, dispatcher: Dispatcher, routers: OtherRouters, access: Access, supervision: Supervision) -> None:
        self._dispatcher = dispatcher
        self._routers = routers
        self._access = access
        self._supervision = supervision

    async def GetStatus(self, request: pb.StatusRequest, context: Context) -> pb.Status:
        try:
            if not self._access.is_admin(header(context, ADMIN_HEADER)):
                self._access.tenant(header(context, "authorization"))
        except KvbatonError as error:
            await context.abort(error.code, error.message)
        status = await cluster_status(self._dispatcher, self._routers.everyone(), self._supervision.report())
        return pb.Status(json=json.dumps(status))

    async def Scale(self, request: pb.ScaleRequest, context: Context) -> None:  # type: ignore[override]
        prefill = request.prefill if request.HasField("prefill") else None
        decode = request.decode if request.HasField("decode") else None
        await self._relay(lambda: self._supervision.scale(prefill, decode), context)

    async def Drain(self, request: pb.DrainRequest, context: Context) -> None:  # type: ignore[override]
        await self._relay(lambda: self._supervision.drain(request.worker_id, request.replace), context)

    async def _relay(self, work: Callable[[], AsyncIterator[str]], context: Context) -> None:
        try:
            self._access.require_admin(header(context, ADMIN_HEADER))
            async for line in work():
                await context.write(pb.Progress(line=line))
        except KvbatonError as error:
            await context.abort(error.code, error.message)
