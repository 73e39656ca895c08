"""How an embedding worker is set up, and what it tells routers about its model."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class EmbeddingOptions:
    device: str = "cpu"
    dtype: str = "float32"
    threads: int = 1
    step_tokens: int = 512
    """The most tokens in a batch, padding included. A longer input is a batch by itself."""


@dataclass(frozen=True, slots=True)
class EmbeddingFormat:
    """What a router must know to tokenize texts as sentence-transformers would, and to read their vectors."""

    dimensions: int
    prompt: str = ""
    """The checkpoint's default prompt, which goes before each text."""
    lower_case: bool = False
    keeps_end: bool = False
    """Whether truncation drops the start of a text, rather than its end."""
