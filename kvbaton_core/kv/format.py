"""What two workers must agree on before KV may pass between them."""

from dataclasses import dataclass, fields

from kvbaton_core.engine.pages import pages_for

_CHUNK_BYTES = 8 << 20  # for each rank


@dataclass(frozen=True, slots=True)
class KvFormat:
    checkpoint: str
    """A hash of the weights and their configuration."""
    tokenizer: str
    engine: str
    kv_dtype: str
    block_size: int
    page_bytes: int
    """Over all layers and ranks, or 0 if the KV is immovable."""
    layout: str
    """The order of the values in a page, which the attention back end decides."""
    ranks: int = 1
    overrides: str = ""
    """Changes that the settings make to the model."""
    whole_pages: bool = False
    """A partial page travels whole, since only the back end knows which of its bytes are in use."""
    immovable: str = ""
    """Why this KV cannot leave its worker at all."""
    replicated: bool = False
    """Every rank holds the same KV, as with MLA. `page_bytes` counts one copy, and one copy travels."""

    @property
    def shards(self) -> int:
        """The number of different parts that the ranks hold of each page."""
        return 1 if self.replicated else self.ranks

    @property
    def chunk_tokens(self) -> int:
        """The most tokens in a chunk: whole blocks, and at least one however large it is."""
        return max(1, _CHUNK_BYTES * self.shards // max(1, self.page_bytes)) * self.block_size

    @property
    def shard_chunk_bytes(self) -> int:
        """The most bytes that one rank holds of a chunk."""
        return self.size_bytes(self.chunk_tokens) // self.shards

    def size_bytes(self, tokens: int) -> int:
        """Of a range that starts on a block boundary."""
        if self.whole_pages:
            return pages_for(tokens, self.block_size) * self.page_bytes
        return tokens * self.page_bytes // self.block_size

    def mismatch(self, other: "KvFormat") -> str | None:
        """Why the two cannot pair. It names the first field that differs, with both values."""
        if reason := self.immovable or other.immovable:
            return f"this model's KV cannot be moved: {reason}"
        if self == other:
            return None
        name = next(field.name for field in fields(self) if getattr(self, field.name) != getattr(other, field.name))
        return f"{name} differs ({getattr(self, name)} and {getattr(other, name)})"
