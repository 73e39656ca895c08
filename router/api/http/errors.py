"""Turns a `KvbatonError` into an HTTP status and an error body in the shape of each API."""

from typing import Any

from grpc import StatusCode
from starlette.responses import JSONResponse

from kvbaton_core.errors import KvbatonError
from router.errors import ContextError, TooLargeError, http_status, is_overload
from router.lifecycle.call import note_error
from router.processing.images import RefusedImageError

# OpenAI's `type` and `code`.
_KINDS = {
    StatusCode.INVALID_ARGUMENT: ("invalid_request_error", None),
    StatusCode.UNAUTHENTICATED: ("invalid_request_error", "invalid_api_key"),
    StatusCode.PERMISSION_DENIED: ("permission_error", None),
    StatusCode.NOT_FOUND: ("invalid_request_error", "model_not_found"),
    StatusCode.RESOURCE_EXHAUSTED: ("rate_limit_error", "rate_limit_exceeded"),
    StatusCode.ABORTED: ("server_error", "too_many_tries"),
    StatusCode.DEADLINE_EXCEEDED: ("server_error", "timeout"),
}
_OTHER_KINDS = ("server_error", None)
_OWN_CODES: dict[type, str] = {ContextError: "context_length_exceeded", TooLargeError: "request_too_large"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    504: "timeout_error",
    529: "overloaded_error",
}
# Clients tell these from other bad requests by their words, and then shorten the conversation or drop its image.
_OLLAMA_WORDS: dict[type, str] = {ContextError: "This model's maximum context length is exceeded"}
_OPENAI_WORDS = _OLLAMA_WORDS | {
    RefusedImageError: "The image data you provided does not represent a valid image for this model"
}
_ANTHROPIC_WORDS: dict[type, str] = {ContextError: "prompt is too long", RefusedImageError: "Could not process image"}


def error_response(path: str, error: KvbatonError, request_id: str = "", anthropic: bool = False) -> JSONResponse:
    """Returns the error in the shape of the API at `path`. The response is an ASGI app, so middleware can send it."""
    note_error(error)
    if anthropic:
        status, body = _anthropic_status(error), anthropic_error(error, request_id)
    else:
        status, body = http_status(error), ollama_error(error) if path.startswith("/api/") else openai_error(error)
    headers = {}
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    if error.retry_after_seconds:
        headers["Retry-After"] = f"{error.retry_after_seconds:.0f}"
    if error.code is StatusCode.ABORTED:  # the official clients would send it again, to bring down more workers
        headers["x-should-retry"] = "false"
    return JSONResponse(body, status, headers)


def openai_error(error: KvbatonError) -> dict[str, Any]:
    kind, code = _KINDS.get(error.code, _OTHER_KINDS)
    return {
        "error": {
            "message": _message(error, _OPENAI_WORDS),
            "type": kind,
            "param": "tool_choice" if error.field == "required_tool" else error.field or None,
            "code": _OWN_CODES.get(type(error), code),
        }
        | _retry(error)
    }


def ollama_error(error: KvbatonError) -> dict[str, Any]:
    return {"error": _message(error, _OLLAMA_WORDS)} | _retry(error)


def anthropic_error(error: KvbatonError, request_id: str, in_stream: bool = False) -> dict[str, Any]:
    status = 529 if in_stream and is_overload(error) else _anthropic_status(error)  # as Anthropic ends a stream
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error")
    message = _message(error, _ANTHROPIC_WORDS)
    return {"type": "error", "error": {"type": kind, "message": message} | _retry(error), "request_id": request_id}


def router_failure() -> KvbatonError:
    return KvbatonError(StatusCode.INTERNAL, "the router failed; its log has the details")


def _anthropic_status(error: KvbatonError) -> int:
    return 529 if (status := http_status(error)) == 503 else status


def _retry(error: KvbatonError) -> dict[str, Any]:
    """Returns `Retry-After` as a field, since a stream that has started can send no header."""
    return {"retry_after_seconds": round(error.retry_after_seconds)} if error.retry_after_seconds else {}


def _message(error: KvbatonError, words: dict[type, str]) -> str:
    if is_overload(error):
        return f"overloaded: {error.message}"
    return f"{words[type(error)]}: {error.message}" if type(error) in words else error.message
