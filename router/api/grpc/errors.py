"""Ends a gRPC call with an error."""

import re
from typing import NoReturn

from kvbaton_core.errors import KvbatonError
from kvbaton_core.rpc.error_details import pack_error
from kvbaton_core.rpc.network import Context
from kvbaton_core.stubs import inference_pb2 as pb
from router.api.rate_headers import rate_headers
from router.errors import reason_of
from router.lifecycle.call import this_call


async def abort(context: Context, error: KvbatonError) -> NoReturn:
    field, call = error.field and _proto_path(error.field), this_call()
    explained = KvbatonError(error.code, error.message, error.retry_after_seconds, reason=reason_of(error), field=field)
    code, message, trailers = pack_error(explained)
    trailers += tuple(rate_headers(call).items())
    call.error = error
    call.end()  # first, since the status waits behind any chunk that the client has not read
    await context.abort(code, message, trailers)


def _proto_path(field: str) -> str:
    """Returns the field's path in the request message, such as `sampling.stop[0]` for `stop.0`."""
    parent = "sampling." if field.partition(".")[0] in pb.Sampling.DESCRIPTOR.fields_by_name else ""
    return parent + re.sub(r"\.(\d+)(?=\.|$)", r"[\1]", field)
