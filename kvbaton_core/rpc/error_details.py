"""A `KvbatonError` to and from a call's trailers, in gRPC's standard form: a `google.rpc.Status` with details."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta

from google.protobuf.message import DecodeError
from google.rpc.error_details_pb2 import BadRequest, ErrorInfo, RetryInfo  # type: ignore[import-untyped]
from google.rpc.status_pb2 import Status  # type: ignore[import-untyped]
from grpc import StatusCode

from kvbaton_core.errors import KvbatonError
from kvbaton_core.rpc.network import RETRY_TRAILER

Trailer = tuple[str, str | bytes]

_DETAILS_TRAILER = "grpc-status-details-bin"
_DOMAIN = "kvbaton"
# A client drops trailers of over 8 KiB. They hold the message three times: once percent-encoded, and twice in base64.
_MESSAGE_BYTES = 1000
_FIELD_BYTES = 256


def pack_error(error: KvbatonError) -> tuple[StatusCode, str, tuple[Trailer, ...]]:
    """Returns the call's code, message and trailers."""
    message = _shortened(error.message, _MESSAGE_BYTES)
    status, trailers = Status(code=error.code.value[0], message=message), list[Trailer]()
    status.details.add().Pack(ErrorInfo(reason=error.reason, domain=_DOMAIN))
    if error.field:
        violation = BadRequest.FieldViolation(field=_shortened(error.field, _FIELD_BYTES), description=message)
        status.details.add().Pack(BadRequest(field_violations=[violation]))
    if seconds := error.retry_after_seconds:
        status.details.add().Pack(RetryInfo(retry_delay=timedelta(seconds=seconds)))
        trailers.append((RETRY_TRAILER, f"{seconds * 1000:.0f}"))
    return error.code, message, (*trailers, (_DETAILS_TRAILER, status.SerializeToString()))


def unpack_error(code: StatusCode, message: str, trailers: Iterable[Trailer]) -> KvbatonError:
    """Returns a failed call's error. It has no reason if it came from gRPC itself, a proxy or an earlier release."""
    given, info, bad_request = dict(iter(trailers)), ErrorInfo(), BadRequest()
    if isinstance(packed := given.get(_DETAILS_TRAILER), bytes):
        with suppress(DecodeError):
            for detail in Status.FromString(packed).details:
                detail.Unpack(info)  # which does nothing for a detail of another type
                detail.Unpack(bad_request)
    pushback = str(given.get(RETRY_TRAILER))
    return KvbatonError(
        code,
        message,
        int(pushback) / 1000 if pushback.isdecimal() else None,
        reason=info.reason if info.domain == _DOMAIN else None,
        field=next((violation.field for violation in bad_request.field_violations), None),
    )


def _shortened(text: str, most_bytes: int) -> str:
    return text.encode(errors="replace")[:most_bytes].decode(errors="ignore").strip()
