"""The gRPC front door: Inference, with the standard health and reflection services beside it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvbaton_core.decisions.messages import pack_decisions
from kvbaton_core.errors import KvbatonError
from kvbaton_core.results import pack_chunk
from kvbaton_core.rpc.network import Context, header
from kvbaton_core.stubs import inference_pb2 as pb
from router.api.auth import Authenticator
from router.api.grpc.requests import read_chat, read_decide, read_generate
from router.api.grpc.service import TokenCalls, abort, mount_inference
from router.decisions.decider import Decider
from router.insight.trace_context import TRACE_HEADER, trace_parent
from router.lifecycle.dispatcher import Dispatcher
from router.processing.request import RawRequest

_INFERENCE = pb.DESCRIPTOR.services_by_name["Inference"].full_name
_HEALTH_POLL_SECONDS = 0.5


class InferenceService:
    def __init__(self, dispatcher: Dispatcher, decider: Decider, auth: Authenticator, server: grpc.aio.Server) -> None:
        self._auth = auth
        self._dispatcher = dispatcher
        self._decider = decider
        self.health = _Health(dispatcher)
        mount_inference(server, self, TokenCalls(dispatcher, auth))
        health_pb2_grpc.add_HealthServicer_to_server(self.health, server)
        reflection.enable_server_reflection([_INFERENCE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)

    async def Chat(self, request: bytes, context: Context) -> None:
        await self._stream(lambda: read_chat(request), context)

    async def Generate(self, request: bytes, context: Context) -> None:
        await self._stream(lambda: read_generate(request), context)

    async def Decide(self, request: bytes, context: Context) -> pb.DecideResponse:
        try:
            tenant = self._let_in(context)
            raw = await read_decide(request)
            return pack_decisions(await self._decider.decide(raw, tenant, self._queue_timeout(context)))
        except KvbatonError as error:
            await abort(context, error)

    async def _stream(self, read: Callable[[], Awaitable[RawRequest]], context: Context) -> None:
        # Writing, rather than yielding, lets a cancellation reach this frame and close the stream there and then.
        try:
            tenant = self._let_in(context)
            async with aclosing(self._dispatcher.stream(await read(), tenant, self._queue_timeout(context))) as chunks:
                async for chunk in chunks:
                    await context.write(pack_chunk(chunk))
        except KvbatonError as error:
            await abort(context, error)

    def _let_in(self, context: Context) -> str:
        """Returns the tenant."""
        trace_parent.set(header(context, TRACE_HEADER))
        return self._auth.tenant(header(context, "authorization"))

    def _queue_timeout(self, context: Context) -> float | None:
        """Work that starts just before its deadline would be thrown away."""
        left = context.time_remaining()
        return None if left is None else min(left / 2, self._dispatcher.settings.max_queue_seconds)


class _Health(health.aio.HealthServicer):
    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__()
        self._dispatcher = dispatcher
        self._serving: bool | None = None

    async def Check(self, request: health_pb2.HealthCheckRequest, context: Any) -> health_pb2.HealthCheckResponse:
        await self._update()
        reply: health_pb2.HealthCheckResponse = await super().Check(request, context)
        return reply

    async def keep_watchers_informed(self) -> None:
        while True:
            await self._update()
            await asyncio.sleep(_HEALTH_POLL_SECONDS)

    async def _update(self) -> None:
        serving = self._dispatcher.unavailable_reason() is None
        if serving != self._serving:
            self._serving, states = serving, health_pb2.HealthCheckResponse
            for service in ("", _INFERENCE):
                await self.set(service, states.SERVING if serving else states.NOT_SERVING)
