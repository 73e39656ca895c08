"""Turns a `KvbatonError` into an HTTP status and an OpenAI or Ollama error body."""

from typing import Any

from grpc import StatusCode
from starlette.responses import JSONResponse

from kvbaton_core.errors import KvbatonError
from router.errors import ContextError, FieldError

# The HTTP status, and OpenAI's `type` and `code`.
_KINDS = {
    StatusCode.INVALID_ARGUMENT: (400, "invalid_request_error", None),
    StatusCode.UNAUTHENTICATED: (401, "invalid_request_error", "invalid_api_key"),
    StatusCode.PERMISSION_DENIED: (403, "permission_error", None),
    StatusCode.NOT_FOUND: (404, "invalid_request_error", "model_not_found"),
    StatusCode.RESOURCE_EXHAUSTED: (429, "rate_limit_error", "rate_limit_exceeded"),
    StatusCode.FAILED_PRECONDITION: (503, "server_error", None),
    StatusCode.ABORTED: (500, "server_error", "too_many_tries"),
    StatusCode.UNAVAILABLE: (503, "server_error", None),
    StatusCode.DEADLINE_EXCEEDED: (504, "server_error", "timeout"),
}
_OTHER_KINDS = (500, "server_error", None)


class HttpError(KvbatonError):
    """A fault in the request for which only HTTP has a status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(StatusCode.INVALID_ARGUMENT, message)
        self.status = status


def error_response(path: str, error: KvbatonError) -> JSONResponse:
    """Returns the error in the shape of the API at `path`. The response is an ASGI app, so middleware can send it."""
    status = error.status if isinstance(error, HttpError) else _KINDS.get(error.code, _OTHER_KINDS)[0]
    body = ollama_error(error) if path.startswith("/api/") else openai_error(error)
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    if error.retry_after_seconds:
        headers["Retry-After"] = f"{error.retry_after_seconds:.0f}"
    if error.code is StatusCode.ABORTED:  # OpenAI's clients would send it again, to bring down more workers
        headers["x-should-retry"] = "false"
    return JSONResponse(body, status, headers)


def openai_error(error: KvbatonError) -> dict[str, Any]:
    _, kind, code = _KINDS.get(error.code, _OTHER_KINDS)
    return {
        "error": {
            "message": error.message,
            "type": kind,
            "param": error.field if isinstance(error, FieldError) else None,
            "code": "context_length_exceeded" if isinstance(error, ContextError) else code,
        }
    }


def ollama_error(error: KvbatonError) -> dict[str, Any]:
    return {"error": error.message}


def router_failure() -> KvbatonError:
    return KvbatonError(StatusCode.INTERNAL, "the router failed; its log has the details")
