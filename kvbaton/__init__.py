"""Clients for a kvbaton cluster. Importing this loads neither torch nor Ray."""

from kvbaton.client import AsyncClient, Client
from kvbaton.streams import Answer, AsyncStream, Choice, Stream
from kvbaton_core.errors import KvbatonError
from kvbaton_core.results import Chunk, Logprob, Timings, TokenLogprobs, Usage

__all__ = [
    "Answer",
    "AsyncClient",
    "AsyncStream",
    "Choice",
    "Chunk",
    "Client",
    "KvbatonError",
    "Logprob",
    "Stream",
    "Timings",
    "TokenLogprobs",
    "Usage",
]
