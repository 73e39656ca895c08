"""Errors whose message is written for the user, and shown without a traceback."""

from grpc import StatusCode


class SetupError(Exception):
    """The cluster cannot start with these settings, this model or this machine."""


class KvbatonError(Exception):
    """A request failed. `code` is the gRPC status that says how."""

    def __init__(self, code: StatusCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


def invalid(message: str) -> KvbatonError:
    return KvbatonError(StatusCode.INVALID_ARGUMENT, message)
