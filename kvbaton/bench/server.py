"""What the load generator needs of a server."""

from dataclasses import dataclass, field
from typing import Any, Protocol


class RequestFailedError(Exception):
    pass


@dataclass(slots=True)
class Reply:
    """One request's response. Times are `time.monotonic()`, spans are in seconds, and None is for what is not told."""

    chunk_times: list[float] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    prefill: float | None = None
    transfer: float = 0.0
    transfer_bytes: int = 0
    split: bool = False
    restored_tokens: int = 0


class Server(Protocol):
    notes: list[str]

    async def describe(self) -> dict[str, Any]:
        """Checks that the server serves, and returns a description with its `model` and `address`."""

    async def generate(self, prompt: list[int], output_tokens: int, into: Reply | None = None) -> Reply:
        """Streams an answer, or raises `RequestFailedError`. `into` fills as it comes, for callers that stop early."""
