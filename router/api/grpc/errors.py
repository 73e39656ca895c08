"""Ends a gRPC call with an error. docs/grpc.md lists the reasons, which programs rely on."""

import re
from typing import NoReturn

from grpc import StatusCode

from kvbaton_core.errors import KvbatonError
from kvbaton_core.rpc.error_details import pack_error
from kvbaton_core.rpc.network import Context
from kvbaton_core.stubs import inference_pb2 as pb
from router.errors import ContextError

_REASONS = {
    StatusCode.INVALID_ARGUMENT: "INVALID_REQUEST",
    StatusCode.UNAUTHENTICATED: "INVALID_API_KEY",
    StatusCode.NOT_FOUND: "MODEL_NOT_FOUND",
    StatusCode.RESOURCE_EXHAUSTED: "LIMIT_EXCEEDED",
    StatusCode.UNAVAILABLE: "NOT_READY",
    StatusCode.ABORTED: "TOO_MANY_TRIES",
    StatusCode.DEADLINE_EXCEEDED: "REQUEST_TIMEOUT",
}


async def abort(context: Context, error: KvbatonError) -> NoReturn:
    field = error.field and _proto_path(error.field)
    explained = KvbatonError(error.code, error.message, error.retry_after_seconds, reason=_reason(error), field=field)
    await context.abort(*pack_error(explained))


def _reason(error: KvbatonError) -> str:
    if isinstance(error, ContextError):
        return "CONTEXT_LENGTH_EXCEEDED"
    if error.field:
        return "INVALID_FIELD"
    if error.code is StatusCode.RESOURCE_EXHAUSTED and error.retry_after_seconds:
        return "OVERLOADED"
    return error.reason or _REASONS.get(error.code, error.code.name)


def _proto_path(field: str) -> str:
    """Returns the field's path in the request message, such as `sampling.stop[0]` for `stop.0`."""
    parent = "sampling." if field.partition(".")[0] in pb.Sampling.DESCRIPTOR.fields_by_name else ""
    return parent + re.sub(r"\.(\d+)(?=\.|$)", r"[\1]", field)
