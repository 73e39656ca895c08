"""How the Inference service is mounted, and those of its calls that need no worker."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NoReturn

import grpc

from kvbaton_core.errors import KvbatonError
from kvbaton_core.rpc.network import RETRY_TRAILER, Context, header
from kvbaton_core.stubs import inference_pb2 as pb
from router.api.auth import Authenticator
from router.api.grpc.requests import read_detokenize, read_tokenize
from router.lifecycle.dispatcher import Dispatcher
from router.processing import token_lookup


class TokenCalls:
    def __init__(self, dispatcher: Dispatcher, auth: Authenticator) -> None:
        self._dispatcher = dispatcher
        self._auth = auth

    async def Tokenize(self, request: bytes, context: Context) -> pb.TokenizeResponse:
        async with self._for_key_holder(context):
            limit = self._dispatcher.context
            tokens = await token_lookup.tokenize(self._dispatcher.validator, *await read_tokenize(request), limit)
            return pb.TokenizeResponse(token_ids=tokens, context_tokens=limit)

    async def Detokenize(self, request: bytes, context: Context) -> pb.DetokenizeResponse:
        async with self._for_key_holder(context):
            raw, limit = await read_detokenize(request), self._dispatcher.context
            return pb.DetokenizeResponse(text=await token_lookup.detokenize(self._dispatcher.validator, raw, limit))

    @asynccontextmanager
    async def _for_key_holder(self, context: Context) -> AsyncIterator[None]:
        try:
            self._auth.tenant(header(context, "authorization"))
            yield
        except KvbatonError as error:
            await abort(context, error)


async def abort(context: Context, error: KvbatonError) -> NoReturn:
    hint = ((RETRY_TRAILER, f"{seconds * 1000:.0f}"),) if (seconds := error.retry_after_seconds) else ()
    await context.abort(error.code, error.message, hint)


def mount_inference(server: grpc.aio.Server, service: Any, tokens: TokenCalls) -> None:
    """Unlike the generated code, this hands over bytes, so nothing is parsed before its key and size are checked."""
    streaming, unary = grpc.unary_stream_rpc_method_handler, grpc.unary_unary_rpc_method_handler
    handlers: dict[str, Any] = {
        "Chat": streaming(service.Chat, None, pb.Chunk.SerializeToString),
        "Generate": streaming(service.Generate, None, pb.Chunk.SerializeToString),
        "Decide": unary(service.Decide, None, pb.DecideResponse.SerializeToString),
        "Tokenize": unary(tokens.Tokenize, None, pb.TokenizeResponse.SerializeToString),
        "Detokenize": unary(tokens.Detokenize, None, pb.DetokenizeResponse.SerializeToString),
    }
    service = pb.DESCRIPTOR.services_by_name["Inference"].full_name
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
