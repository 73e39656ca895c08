"""What a workload is, and the latency targets that its requests are held to."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

MOST_TOKENS = 10_000_000  # in a prompt or an answer


class Request(NamedTuple):
    """One request of a workload. A sweep's journal hashes its `repr`, so its name and fields are fixed."""

    at: float
    """Seconds from the start of the run."""
    input_tokens: int
    output_tokens: int
    blocks: tuple[int, ...] = ()
    """Names for the leading blocks of the prompt and its answer. A name stands for everything up to its block's end."""


class Workload(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def block_tokens(self) -> float | None:
        """The tokens in a named block, or None if no two requests share a prefix."""

    def requests(self, count: int, rate: float, seed: int = 0) -> list[Request]:
        """Returns requests in order, at a mean of `rate` a second. One seed gives the same pattern at every rate."""


@dataclass(frozen=True, slots=True)
class Targets:
    ttft: float
    """The time to first token, in seconds."""
    tpot: float
    """The mean time per output token after the first, in seconds."""
    attainment: float = 0.9
    """The share of requests that must meet both."""

    def met_by(self, ttft: float, tpot: float) -> bool:
        return ttft <= self.ttft and tpot <= self.tpot


def names_its_answer(request: Request, block_tokens: float) -> bool:
    """Returns whether the request's blocks cover its answer. One that the prompt fills in part does not count."""
    return (len(request.blocks) - 1) * block_tokens >= request.input_tokens


def cached_tokens(requests: Sequence[Request], block_tokens: float | None) -> Iterator[float]:
    """Yields how much of each prompt an unlimited cache would supply."""
    seen: set[int] = set()
    for request in requests:
        yield min(len(seen.intersection(request.blocks)) * (block_tokens or 0), request.input_tokens)
        seen.update(request.blocks)


def prefix_hit_rate(requests: Sequence[Request], block_tokens: float | None) -> float:
    return sum(cached_tokens(requests, block_tokens)) / sum(request.input_tokens for request in requests)


def summary(requests: Sequence[Request], block_tokens: float | None) -> dict[str, float]:
    return {
        "requests": len(requests),
        "mean_input_tokens": sum(request.input_tokens for request in requests) / len(requests),
        "mean_output_tokens": sum(request.output_tokens for request in requests) / len(requests),
        "prefix_hit_rate": prefix_hit_rate(requests, block_tokens),
    }
