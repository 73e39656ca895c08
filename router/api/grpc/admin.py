"""The Admin service. The router answers for status itself, and passes the rest on to the supervisor."""

import asyncio
import json
import math
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack, aclosing
from typing import Any, Protocol, get_args

from grpc import StatusCode

from kvbaton_core.errors import KvbatonError, SetupError, invalid
from kvbaton_core.rpc.network import Context, header
from kvbaton_core.rpc.secret import ADMIN_HEADER
from kvbaton_core.settings import PlacementMode
from kvbaton_core.stubs import admin_pb2 as pb
from kvbaton_core.stubs.admin_pb2_grpc import AdminServicer
from kvbaton_core.tasks import within
from kvbaton_core.tenants import OPERATOR
from router.api.auth import Authenticator
from router.api.grpc.errors import abort
from router.api.status import cluster_status, for_a_tenant
from router.api.tiers import clear_tiers
from router.lifecycle.call import note_tenant, this_call
from router.lifecycle.dispatcher import Dispatcher
from router.lifecycle.served_model import ServedModel
from router.scheduling.retries import WorkerLostError
from router.workers.peer_routers import PeerRouters

_MODES: dict[str, PlacementMode] = {mode: mode for mode in get_args(PlacementMode)}
_PIN_HANDOVER_SECONDS = 2  # for the end of one pin's call to arrive after the start of the next
_RECORDS_IN_A_MESSAGE = 500


class Supervision(Protocol):
    """The supervisor, as a router calls it. Commands yield lines of progress, and raise `KvbatonError`.

    A `model` is a `Settings.model_id`.
    """

    def report(self) -> dict[str, Any]:
        """Returns the `pools` that are wanted, the `problems` in keeping them, and recent `events`."""

    def scale(self, prefill: int | None, decode: int | None, workers: int | None, model: str) -> AsyncIterator[str]: ...

    def scale_with_traffic(self, model: str) -> AsyncIterator[str]: ...

    def drain(self, worker_id: str, replace: bool) -> AsyncIterator[str]: ...

    def add_adapter(self, model: str, name: str, path: str) -> AsyncIterator[str]: ...

    def remove_adapter(self, name: str) -> AsyncIterator[str]: ...


class AdminService(AdminServicer):
    def __init__(
        self, dispatcher: Dispatcher, routers: PeerRouters, auth: Authenticator, supervision: Supervision
    ) -> None:
        self._dispatcher = dispatcher
        self._routers = routers
        self._auth = auth
        self._supervision = supervision
        self._pin_locks = defaultdict[ServedModel, asyncio.Lock](asyncio.Lock)

    async def status(self, name: str = "", counts: dict[str, int] | None = None) -> dict[str, Any]:
        report, call = self._supervision.report(), this_call()
        if call.tenant and call.tenant != OPERATOR:
            report = for_a_tenant(report)
        return await cluster_status(self._dispatcher, name, self._routers.everyone(), report, counts)

    async def GetStatus(self, request: pb.StatusRequest, context: Context) -> pb.Status:
        try:
            self._viewer(context)
            status = await self.status(request.model)
        except KvbatonError as error:
            await abort(context, error)
        return pb.Status(json=json.dumps(status))

    async def ListRequests(self, request: pb.RequestsQuery, context: Context) -> None:  # type: ignore[override]
        try:
            tenant = self._viewer(context)
            model = self._dispatcher.find(request.model).name if request.model else ""
            records = await self._dispatcher.history.recent(tenant, request.count, model)
            tallies = await self._dispatcher.history.tallies(tenant, model)
        except KvbatonError as error:
            await abort(context, error)
        for start in range(0, len(records) or 1, _RECORDS_IN_A_MESSAGE):
            part = records[start : start + _RECORDS_IN_A_MESSAGE]
            await context.write(pb.Requests(records=part, own_only=bool(tenant), tallies=() if start else tallies))

    async def GetUsage(self, request: pb.UsageQuery, context: Context) -> None:  # type: ignore[override]
        try:
            self._require_operator(context)
            rows = await self._dispatcher.usage.read(request.since, request.until, max(1, request.period_seconds))
        except SetupError as error:
            await abort(context, KvbatonError(StatusCode.FAILED_PRECONDITION, str(error)))
        except KvbatonError as error:
            await abort(context, error)
        for start in range(0, len(rows), _RECORDS_IN_A_MESSAGE):
            await context.write(pb.UsageRows(json=json.dumps(rows[start : start + _RECORDS_IN_A_MESSAGE])))

    async def Scale(self, request: pb.ScaleRequest, context: Context) -> None:  # type: ignore[override]
        prefill = request.prefill if request.HasField("prefill") else None
        decode = request.decode if request.HasField("decode") else None
        workers = request.workers if request.HasField("workers") else None

        def scale() -> AsyncIterator[str]:
            model_id = self._model_to_change(request.model).settings.model_id
            if not request.automatic:
                return self._supervision.scale(prefill, decode, workers, model_id)
            if (prefill, decode, workers) != (None, None, None):
                raise invalid("automatic leaves the sizes to the cluster, and cannot be given with one")
            return self._supervision.scale_with_traffic(model_id)

        await self._relay(scale, context)

    async def Drain(self, request: pb.DrainRequest, context: Context) -> None:  # type: ignore[override]
        def drain() -> AsyncIterator[str]:
            if request.model:
                _check_workers(self._model_to_change(request.model), [request.worker_id])
            return self._supervision.drain(request.worker_id, request.replace)

        await self._relay(drain, context)

    async def Pin(self, request: pb.PinRequest, context: Context) -> None:  # type: ignore[override]
        async with aclosing(self._hold_pin(request)) as lines:
            await self._relay(lambda: lines, context)

    async def ClearCache(self, request: pb.ClearCacheRequest, context: Context) -> None:  # type: ignore[override]
        tenant = request.tenant if request.HasField("tenant") else None

        def clear() -> AsyncIterator[str]:
            only = self._model_to_change(request.model) if request.model else None
            return clear_tiers(self._dispatcher.models, self._auth, tenant, only)

        await self._relay(clear, context)

    async def AddAdapter(self, request: pb.AddAdapterRequest, context: Context) -> None:  # type: ignore[override]
        def add() -> AsyncIterator[str]:
            model_id = self._model_to_change(request.model).settings.model_id
            return self._supervision.add_adapter(model_id, request.name, request.path)

        await self._relay(add, context)

    async def RemoveAdapter(self, request: pb.RemoveAdapterRequest, context: Context) -> None:  # type: ignore[override]
        await self._relay(lambda: self._supervision.remove_adapter(request.name), context)

    async def ListAdapters(self, request: pb.AdaptersQuery, context: Context) -> pb.Adapters:
        try:
            self._require_operator(context)
            models = [self._dispatcher.find(request.model)] if request.model else self._dispatcher.models
        except KvbatonError as error:
            await abort(context, error)
        names = {model.settings.model_id: model.name for model in models}
        adapters = self._supervision.report().get("adapters", {}).items()
        rows = [{"name": name, **it, "model": names[it["model"]]} for name, it in adapters if it["model"] in names]
        return pb.Adapters(json=json.dumps(rows))

    def _model_to_change(self, name: str) -> ServedModel:
        """Returns the model that a command is to change. None is assumed where there are several."""
        if not name and (len(self._dispatcher.models) > 1 or self._dispatcher.catalog.missing):
            names = ", ".join(model.name for model in self._dispatcher.models)
            raise invalid(f"the cluster has several models, so choose one with --model: {names}")
        model = self._dispatcher.find(name)
        if adapter := model.adapter_named(name):
            raise invalid(f"{adapter} is an adapter, which has no workers of its own; give --model {model.name}")
        return model

    def _viewer(self, context: Context) -> str:
        """Returns the caller's tenant, which is empty for one who may see everything."""
        is_admin = self._auth.is_admin(header(context, ADMIN_HEADER))
        tenant = "" if is_admin else self._auth.tenant(header(context, "authorization"))
        note_tenant(OPERATOR if is_admin else tenant)
        return tenant

    def _require_operator(self, context: Context) -> None:
        self._auth.require_admin(header(context, ADMIN_HEADER))
        note_tenant(OPERATOR)

    async def _hold_pin(self, request: pb.PinRequest) -> AsyncGenerator[str, None]:
        model = self._model_to_change(request.model)
        directory, load = model.directory, model.load
        if not (mode := _MODES.get(request.placement)):
            raise invalid(f"the placement should be auto, split or colocated (got {request.placement[:40]!r})")
        if not all(0 <= seconds < math.inf for seconds in (request.ttft_seconds, request.tpot_seconds)):
            raise invalid("a latency target should be above 0 and finite")
        _check_workers(model, request.worker_ids)
        try:
            await within(self._pin_locks[model].acquire(), _PIN_HANDOVER_SECONDS)
        except TimeoutError:
            raise KvbatonError(StatusCode.FAILED_PRECONDITION, "another profile or sweep is running") from None
        usual, pins_steps = (load.mode, load.ttft, load.tpot), request.step_tokens or request.tpot_seconds
        try:
            model.pinned, directory.pinned_workers = True, frozenset(request.worker_ids)
            load.mode, load.ttft, load.tpot = mode, request.ttft_seconds or load.ttft, request.tpot_seconds or load.tpot
            async with AsyncExitStack() as pins:
                for connection in (each.connection for each in directory.usable() if pins_steps):
                    await pins.enter_async_context(connection.steps_pinned(request.step_tokens, request.tpot_seconds))
                yield f"Placement is pinned to {mode}"
                await asyncio.Event().wait()
        except WorkerLostError as error:
            raise KvbatonError(StatusCode.UNAVAILABLE, f"worker {error.worker.id} did not take the pin") from None
        finally:
            model.pinned, directory.pinned_workers = False, frozenset()
            load.mode, load.ttft, load.tpot = usual
            self._pin_locks[model].release()

    async def _relay(self, work: Callable[[], AsyncIterator[str]], context: Context) -> None:
        try:
            self._require_operator(context)
            async for line in work():
                await context.write(pb.Progress(line=line))
        except KvbatonError as error:
            await abort(context, error)


def _check_workers(model: ServedModel, worker_ids: Iterable[str]) -> None:
    if unknown := set(worker_ids) - (known := model.directory.workers).keys():
        listed = f"the workers are {', '.join(known)}" if known else "it has none"
        raise invalid(f"there is no worker {min(unknown)[:100]!r} of {model.name}; {listed}")
