"""Clients for a kvbaton cluster. Importing this loads neither torch nor Ray."""

from kvbaton.client import AsyncClient, Client
from kvbaton.streams import Answer, AsyncStream, Stream
from kvbaton_core.decisions.answers import Decision, Decisions
from kvbaton_core.embeddings.results import Embeddings
from kvbaton_core.errors import KvbatonError
from kvbaton_core.results import Choice, Chunk, Logprob, Model, Timings, TokenLogprobs, ToolCall, Usage

__all__ = [
    "Answer",
    "AsyncClient",
    "AsyncStream",
    "Choice",
    "Chunk",
    "Client",
    "Decision",
    "Decisions",
    "Embeddings",
    "KvbatonError",
    "Logprob",
    "Model",
    "Stream",
    "Timings",
    "TokenLogprobs",
    "ToolCall",
    "Usage",
]
