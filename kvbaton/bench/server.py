"""What the load generator needs of a server."""

from dataclasses import dataclass, field
from typing import Any, Protocol


class RequestFailedError(Exception):
    pass


@dataclass(slots=True)
class Reply:
    """Times are `time.monotonic()`, and spans are in seconds. None is for what the server does not say."""

    chunk_times: list[float] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    prefill: float | None = None
    transfer: float = 0.0
    transfer_bytes: int = 0
    split: bool = False


class Server(Protocol):
    notes: list[str]

    async def describe(self) -> dict[str, Any]:
        """With its `model` and `address`, once it is known to serve."""

    async def generate(self, prompt: list[int], output_tokens: int, into: Reply | None = None) -> Reply:
        """Raises `RequestFailedError`. `into` is filled as the answer comes, for a caller that may not wait for all."""
