"""Errors whose message is written for the user, and shown without a traceback."""

import difflib
import reprlib
from collections.abc import Container, Iterable
from typing import TYPE_CHECKING

from grpc import StatusCode

if TYPE_CHECKING:
    from pydantic import ValidationError


class SetupError(Exception):
    """The cluster cannot start with these settings, this model or this machine."""


class KvbatonError(Exception):
    """A request failed. `code` is the gRPC status that says how. A busy cluster also says when to try again.

    `reason` is a stable name for the cause, and `field` the part of the request that is at fault.
    """

    def __init__(
        self,
        code: StatusCode,
        message: str,
        retry_after_seconds: float | None = None,
        *,
        reason: str | None = None,
        field: str | None = None,
    ) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message
        self.retry_after_seconds = retry_after_seconds
        self.reason = reason
        self.field = field

    def __str__(self) -> str:
        return self.message


def invalid(message: str, field: str | None = None) -> KvbatonError:
    reason = "INVALID_FIELD" if field else "INVALID_REQUEST"
    return KvbatonError(StatusCode.INVALID_ARGUMENT, message, reason=reason, field=field)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    return f"did you mean {difflib.get_close_matches(name, list(known), n=1, cutoff=0)[0]}?"


def describe(error: "ValidationError", secret_fields: Container[str] = ()) -> str:
    """Returns the first validation error on one line: the field, its limit and the value given."""
    fault = error.errors()[0]
    field = ".".join(str(part) for part in fault["loc"])
    problem = fault["msg"].removeprefix("Input ").removeprefix("String ")
    given = "" if field in secret_fields else f" (got {reprlib.repr(fault['input'])})"
    return f"{field}{' ' if problem.startswith('should') else ': '}{problem}{given}"
