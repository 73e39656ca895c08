"""The errors that clients tell apart, with the HTTP status and the reason of each."""

import math
from http import HTTPStatus

from grpc import StatusCode
from pydantic import ValidationError

from kvbaton_core.errors import KvbatonError, describe, invalid
from kvbaton_core.settings import Task

_LONGEST_MESSAGE = 500  # a field's name is the client's to choose
_MOST_NAMES = 10

_RETRY_SECONDS = (1, 60)
_STATUSES = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.UNIMPLEMENTED: 501,
    StatusCode.FAILED_PRECONDITION: 503,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}
# docs/grpc.md lists the reasons, which programs rely on.
RATE_LIMITED = "RATE_LIMITED"
_REASONS = {
    StatusCode.INVALID_ARGUMENT: "INVALID_REQUEST",
    StatusCode.UNAUTHENTICATED: "INVALID_API_KEY",
    StatusCode.NOT_FOUND: "MODEL_NOT_FOUND",
    StatusCode.RESOURCE_EXHAUSTED: "LIMIT_EXCEEDED",
    StatusCode.UNAVAILABLE: "NOT_READY",
    StatusCode.ABORTED: "TOO_MANY_TRIES",
    StatusCode.DEADLINE_EXCEEDED: "REQUEST_TIMEOUT",
}


class HttpError(KvbatonError):
    """A fault in the request for which only HTTP has a status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(StatusCode.INVALID_ARGUMENT, message, reason=HTTPStatus(status).name)
        self.status = status


class TooLargeError(HttpError):
    """No wait would make room for the request in its tenant's limit."""

    def __init__(self, tokens: int, limit: int) -> None:
        problem = f"the request has {tokens} prompt tokens, and this tenant may use {limit} tokens a minute"
        super().__init__(413, f"{problem} (tokens_per_minute); shorten it, or ask the operator for a higher limit")
        self.reason = "REQUEST_TOO_LARGE"


class ContextError(KvbatonError):
    """The request does not fit the context. Some clients shorten a conversation when they are told so."""

    def __init__(self, message: str) -> None:
        super().__init__(StatusCode.INVALID_ARGUMENT, message)


class FieldError(KvbatonError):
    def __init__(self, field: str, message: str) -> None:
        super().__init__(StatusCode.INVALID_ARGUMENT, message[:_LONGEST_MESSAGE])
        self.field = field[:_LONGEST_MESSAGE]

    @classmethod
    def first_in(cls, error: ValidationError) -> "FieldError":
        """Returns the error to report: an unsupported field first, as it often explains why another is missing."""
        faults = error.errors()
        fault = next((each for each in faults if each["type"] == "extra_forbidden"), faults[0])
        field = ".".join(str(part) for part in fault["loc"])
        return cls(field, f"{field} is not supported" if fault["type"] == "extra_forbidden" else describe(error))


def model_not_found(name: str, served: list[str]) -> KvbatonError:
    listed = ", ".join(served[:_MOST_NAMES]) + (" and others" if len(served) > _MOST_NAMES else "")
    return KvbatonError(StatusCode.NOT_FOUND, f"this cluster serves {listed}, not {name[:200]!r}")


def wrong_task(name: str, wanted: Task, able: str) -> KvbatonError:
    """Returns the refusal of a request for a model of the other kind. `able` names one of the right kind, if any."""
    problem = "gives no embeddings" if wanted == "embed" else "is an embedding model, and generates no text"
    advice = f"ask for {able}" if able else f"this cluster has no model whose task is {wanted}"
    return invalid(f"{name} {problem}; {advice}", "model")


def overloaded(message: str, retry_after_seconds: float = 0) -> KvbatonError:
    least, most = _RETRY_SECONDS
    seconds = min(max(math.ceil(retry_after_seconds), least), most)
    return KvbatonError(StatusCode.RESOURCE_EXHAUSTED, f"{message}; try again in {seconds} s", seconds)


def router_full(message: str, reason: str = "ROUTER_FULL") -> KvbatonError:
    """Returns the overload of a router that takes no more open requests. The reason is for the doctor alone."""
    error = overloaded(message)
    error.reason = reason
    return error


def rate_limited(message: str, retry_after_seconds: float = 0) -> KvbatonError:
    """Returns a refusal for a tenant's own limit, which more workers would not cure."""
    seconds = max(math.ceil(retry_after_seconds), 1)
    message = f"{message}; try again in {seconds} s"
    return KvbatonError(StatusCode.RESOURCE_EXHAUSTED, message, seconds, reason=RATE_LIMITED)


def is_overload(error: KvbatonError) -> bool:
    may_pass = error.code is StatusCode.RESOURCE_EXHAUSTED and bool(error.retry_after_seconds)
    return may_pass and error.reason != RATE_LIMITED


def http_status(error: KvbatonError) -> int:
    return error.status if isinstance(error, HttpError) else _STATUSES.get(error.code, 500)


def reason_of(error: KvbatonError) -> str:
    if isinstance(error, ContextError):
        return "CONTEXT_LENGTH_EXCEEDED"
    if error.field:
        return "INVALID_FIELD"
    return "OVERLOADED" if is_overload(error) else error.reason or _REASONS.get(error.code, error.code.name)
