"""The gRPC Inference service, with the standard health and reflection services beside it."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from typing import Any

import grpc
from grpc import StatusCode
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvbaton_core.decisions.messages import pack_decisions
from kvbaton_core.embeddings.results import pack_embeddings
from kvbaton_core.errors import KvbatonError
from kvbaton_core.results import pack_chunk
from kvbaton_core.rpc.network import READER_SECONDS, Context, header
from kvbaton_core.rpc.secret import ADMIN_HEADER
from kvbaton_core.settings import Task
from kvbaton_core.stubs import inference_pb2 as pb
from kvbaton_core.tenants import OPERATOR
from router.api.auth import Authenticator
from router.api.grpc.errors import abort
from router.api.grpc.requests import read_chat, read_decide, read_detokenize, read_embed, read_generate, read_tokenize
from router.api.models import find_model, listed, takes_images, tokenize
from router.api.rate_headers import rate_headers
from router.decisions.decider import Decider
from router.embeddings.embedder import Embedder
from router.insight.trace_context import TRACE_HEADER, trace_parent
from router.lifecycle.call import Call, this_call
from router.lifecycle.dispatcher import Dispatcher
from router.lifecycle.served_model import ServedModel
from router.processing import token_lookup
from router.processing.offload import off_loop_if_large
from router.processing.request import RawRequest

_INFERENCE = pb.DESCRIPTOR.services_by_name["Inference"].full_name
_LIVENESS = "liveness"
_HEALTH_POLL_SECONDS = 0.5


class InferenceService:
    def __init__(
        self, dispatcher: Dispatcher, decider: Decider, embedder: Embedder, auth: Authenticator, server: grpc.aio.Server
    ) -> None:
        self._auth = auth
        self._dispatcher = dispatcher
        self._decider = decider
        self._embedder = embedder
        self.health = _Health(dispatcher)
        self._add_handlers(server)
        health_pb2_grpc.add_HealthServicer_to_server(self.health, server)
        reflection.enable_server_reflection([_INFERENCE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)

    async def Chat(self, request: bytes, context: Context) -> None:
        await self._stream(lambda: read_chat(request), context)

    async def Generate(self, request: bytes, context: Context) -> None:
        await self._stream(lambda: read_generate(request), context)

    async def Decide(self, request: bytes, context: Context) -> pb.DecideResponse:
        async with self._authenticated(context) as (call, tenant):
            raw = await read_decide(request)
            call.note_client_id(raw.client_id)
            decisions = await self._decider.decide(raw, tenant, self._queue_timeout(context, raw.model))
            await _send_limits(call, context)
            return pack_decisions(decisions)

    async def Embed(self, request: bytes, context: Context) -> bytes:
        async with self._authenticated(context) as (call, tenant):
            raw = await read_embed(request)
            call.note_client_id(raw.client_id)
            async with self._embedder.embed(raw, tenant, self._queue_timeout(context, raw.model, "embed")) as result:
                await _send_limits(call, context)
                return await off_loop_if_large(result.vectors.nbytes, lambda: pack_embeddings(result))

    async def Tokenize(self, request: bytes, context: Context) -> pb.TokenizeResponse:
        async with self._authenticated(context):
            raw, add_special_tokens = await read_tokenize(request)
            model = self._dispatcher.find(raw.model)
            tokens = await tokenize(self._dispatcher, model, raw, add_special_tokens)
            return pb.TokenizeResponse(token_ids=tokens, context_tokens=model.context_len)

    async def Detokenize(self, request: bytes, context: Context) -> pb.DetokenizeResponse:
        async with self._authenticated(context):
            raw = await read_detokenize(request)
            model = self._dispatcher.find(raw.model)
            return pb.DetokenizeResponse(text=await token_lookup.detokenize(model.validator, raw, model.context_len))

    async def ListModels(self, request: bytes, context: Context) -> pb.ListModelsResponse:
        async with self._authenticated(context):
            return pb.ListModelsResponse(models=[_card(*entry) for entry in listed(self._dispatcher).items()])

    def _add_handlers(self, server: grpc.aio.Server) -> None:
        """Registers the methods to take bytes, so that nothing is parsed before its key and size are checked."""
        streaming, unary = grpc.unary_stream_rpc_method_handler, grpc.unary_unary_rpc_method_handler
        handlers: dict[str, Any] = {
            "Chat": streaming(self.Chat, None, pb.Chunk.SerializeToString),
            "Generate": streaming(self.Generate, None, pb.Chunk.SerializeToString),
            "Decide": unary(self.Decide, None, pb.DecideResponse.SerializeToString),
            "Embed": unary(self.Embed),
            "Tokenize": unary(self.Tokenize, None, pb.TokenizeResponse.SerializeToString),
            "Detokenize": unary(self.Detokenize, None, pb.DetokenizeResponse.SerializeToString),
            "ListModels": unary(self.ListModels, None, pb.ListModelsResponse.SerializeToString),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_INFERENCE, handlers)])

    async def _stream(self, read: Callable[[], Awaitable[RawRequest]], context: Context) -> None:
        # Writing, rather than yielding, lets a cancellation reach this frame and close the stream there and then.
        async with self._authenticated(context) as (call, tenant):
            raw, has_begun = replace(await read(), id=call.id), False
            call.note_client_id(raw.client_id)
            stream = self._dispatcher.stream(raw, tenant, self._queue_timeout(context, raw.model))
            async with aclosing(stream) as chunks, _writing(context) as write:
                async for chunk in chunks:
                    if not has_begun:
                        has_begun = True
                        await _send_limits(call, context)
                    assert call.resumable
                    message = pack_chunk(chunk)
                    message.resume_token = call.resumable.token_after(chunk)
                    await write(message)

    @asynccontextmanager
    async def _authenticated(self, context: Context) -> AsyncIterator[tuple[Call, str]]:
        """Checks the API key and yields its tenant. A KvbatonError, here or in the block, becomes the call's status."""
        trace_parent.set(header(context, TRACE_HEADER))
        call, authorization = this_call(), header(context, "authorization")
        is_operator = self._auth.has_keys and not authorization and self._auth.is_admin(header(context, ADMIN_HEADER))
        try:
            call.tenant = OPERATOR if is_operator else self._auth.tenant(authorization)
            yield call, call.tenant
        except KvbatonError as error:
            await abort(context, error)

    def _queue_timeout(self, context: Context, model: str, task: Task = "generate") -> float | None:
        """Returns at most half the call's time left, since work begun near its deadline would be thrown away."""
        if (left := context.time_remaining()) is None:
            return None
        return min(left / 2, find_model(self._dispatcher, model, task).settings.max_queue_seconds)


def _card(name: str, model: ServedModel) -> pb.Model:
    is_adapter = name != model.name
    return pb.Model(
        name=name,
        aliases=[] if is_adapter else model.aliases,
        context_tokens=model.context_len,
        task=model.task,
        parent=model.name if is_adapter else "",
        takes_images=takes_images(model),
    )


async def _send_limits(call: Call, context: Context) -> None:
    """Sends the rate-limit headers. It must wait for the answer, since gRPC retries no call that has had headers."""
    if headers := rate_headers(call):
        await context.send_initial_metadata(tuple(headers.items()))


@asynccontextmanager
async def _writing(context: Context) -> AsyncIterator[Callable[[pb.Chunk], Awaitable[None]]]:
    """Yields a write that fails once the client has stopped reading. One timer serves all, as tokens are many."""
    began_at = math.inf

    async def write(chunk: pb.Chunk) -> None:
        nonlocal began_at
        began_at = time.monotonic()
        await context.write(chunk)
        began_at = math.inf

    async def watch() -> None:
        while (left := READER_SECONDS - max(0, time.monotonic() - began_at)) > 0:  # noqa: ASYNC110
            await asyncio.sleep(left)
        deadline.reschedule(asyncio.get_running_loop().time())

    watching = asyncio.create_task(watch())
    try:
        async with asyncio.timeout(None) as deadline:
            yield write
    except TimeoutError:
        message = f"the client reads too slowly: it read nothing for {READER_SECONDS:g} s"
        raise KvbatonError(StatusCode.RESOURCE_EXHAUSTED, message) from None
    finally:
        watching.cancel()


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
        serving = self._dispatcher.unready_reason() is None
        if serving != self._serving:
            self._serving, states = serving, health_pb2.HealthCheckResponse
            await self.set(_LIVENESS, states.SERVING)
            for service in ("", _INFERENCE):
                await self.set(service, states.SERVING if serving else states.NOT_SERVING)
