"""Gives every gRPC call its access line, and a deadline for its request to arrive."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from grpc import StatusCode

from kvbaton_core.errors import KvbatonError
from kvbaton_core.rpc.network import (
    IDLE_SECONDS,
    MAX_MESSAGE_BYTES,
    UPLOAD_SECONDS,
    Context,
    new_server,
    raise_open_file_limit,
)
from router.api.grpc.errors import abort
from router.lifecycle.call import Call, current_call

_POLLED = ("/grpc.health.", "/kvbaton.v1.Admin/GetStatus", "/kvbaton.v1.Admin/ListRequests")
_SHARE_OF_FILES = 0.25


def new_router_server() -> grpc.aio.Server:
    """Returns a server for clients, whose connections cannot use up the process's open files."""
    options = [
        ("grpc.max_connection_idle_ms", IDLE_SECONDS * 1000),
        ("grpc.max_allowed_incoming_connections", int(_SHARE_OF_FILES * raise_open_file_limit())),
    ]
    return new_server([_CallInterceptor()], share_port=True, more_options=options)


class _CallInterceptor(grpc.aio.ServerInterceptor):
    """Serves each method as if it took a stream. gRPC would wait for a single request unseen, and for ever."""

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        handler, method = await continuation(handler_call_details), handler_call_details.method
        if handler is None:
            return grpc.stream_stream_rpc_method_handler(_refuse_unknown)

        async def serve(requests: Any, context: Context) -> Any:
            with _logged(method, context):
                if not handler.request_streaming:
                    behaviour = handler.unary_stream or handler.unary_unary
                    return await behaviour(await _read_request(context), context)
                async for reply in handler.stream_stream(requests, context):  # reflection
                    await context.write(reply)
                return None

        make: Any = (
            grpc.stream_unary_rpc_method_handler if handler.unary_unary else grpc.stream_stream_rpc_method_handler
        )
        return make(serve, handler.request_deserializer, handler.response_serializer)


@contextmanager
def _logged(method: str, context: Context) -> Iterator[None]:
    call = Call("grpc", method, quiet=method.startswith(_POLLED))
    current_call.set(call)
    try:
        yield
        call.answered = True
    except grpc.aio.InternalError:  # a write to a call that the client has ended
        raise
    except Exception:
        call.error = call.error or KvbatonError(StatusCode.UNKNOWN, "")
        raise
    finally:
        call.end()


async def _read_request(context: Context) -> Any:
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            request = await context.read()
    except TimeoutError:
        message = f"the request did not arrive within the limit of {UPLOAD_SECONDS} s"
        await abort(context, KvbatonError(StatusCode.DEADLINE_EXCEEDED, message))
    if request is grpc.aio.EOF:
        message = f"the call has no request within the limit of {MAX_MESSAGE_BYTES >> 20} MiB"
        await abort(context, KvbatonError(StatusCode.RESOURCE_EXHAUSTED, message))
    return request


async def _refuse_unknown(_: object, context: Context) -> None:
    with _logged("unknown", context):
        await abort(context, KvbatonError(StatusCode.UNIMPLEMENTED, "this router has no such method"))
