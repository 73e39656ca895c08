"""The errors that HTTP clients tell apart: a context overflow, a bad field and an overload."""

import math

from grpc import StatusCode
from pydantic import ValidationError

from kvbaton_core.errors import KvbatonError, describe

_LONGEST_MESSAGE = 500  # a field's name is the client's to choose

_RETRY_SECONDS = (1, 60)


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


def overloaded(message: str, retry_after_seconds: float = 0) -> KvbatonError:
    least, most = _RETRY_SECONDS
    seconds = min(max(math.ceil(retry_after_seconds), least), most)
    return KvbatonError(StatusCode.RESOURCE_EXHAUSTED, f"{message}; try again in {seconds} s", seconds)
