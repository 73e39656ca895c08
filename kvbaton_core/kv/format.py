"""What two workers must agree on before KV may pass between them."""

from dataclasses import dataclass, fields

_CHUNK_BYTES = 16 << 20  # for each rank; a call to a Ray actor takes as long as copying 10 MiB
_SMALL_CHUNK_BYTES = 8 << 20  # all that a worker of an earlier release accepts, during a rollout
_ANY_PROMPT_TOKENS = 1 << 31
# The sizes count every rank's copy of a head, and a worker with more ranks than KV heads has copies.
_SET_BY_RANKS = {"ranks", "replicated", "page_bytes", "window_page_bytes", "state_bytes"}


@dataclass(frozen=True, slots=True)
class KvFormat:
    checkpoint: str
    """A hash of the weights and their configuration."""
    tokenizer: str
    engine: str
    kv_dtype: str
    block_size: int
    page_bytes: int
    """Over all attention layers and ranks, or 0 if the KV is immovable."""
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
    direct: bool = False
    """The engine pulls a whole prompt's pages from device to device, and only a ticket goes through the transport."""
    window_tokens: int = 0
    window_page_bytes: int = 0
    """The part of `page_bytes` that is in sliding-window layers, which send only the last `window_tokens`."""
    state_bytes: int = 0
    """The size of the state-space layers' state, which is sent once however long the prompt is."""

    @property
    def shards(self) -> int:
        """The number of different parts that the ranks hold of each page."""
        return 1 if self.replicated else self.ranks

    @property
    def chunk_tokens(self) -> int:
        """The most tokens in a chunk: whole blocks, and at least one however large it is."""
        if self.direct:
            return _ANY_PROMPT_TOKENS
        return max(1, _CHUNK_BYTES * self.shards // max(1, self.page_bytes)) * self.block_size

    def chunk_tokens_for(self, accepts_large: bool) -> int:
        """Returns the most tokens in a chunk for a given receiver."""
        small = max(1, _SMALL_CHUNK_BYTES // max(1, self.page_bytes)) * self.block_size
        return self.chunk_tokens if accepts_large else min(small, self.chunk_tokens)

    @property
    def shard_chunk_bytes(self) -> int:
        """The most bytes that one rank holds of a chunk."""
        return 0 if self.direct else self.size_bytes(self.chunk_tokens) // self.shards

    def size_bytes(self, tokens: int) -> int:
        """Returns the size of a range that starts on a block boundary."""
        if not self.whole_pages:
            return tokens * self.page_bytes // self.block_size
        before_window = max(0, tokens - self.window_tokens + 1) // self.block_size
        attention = pages_for(tokens, self.block_size) * self.page_bytes - before_window * self.window_page_bytes
        return attention + self.state_bytes if tokens else 0

    def mismatch(self, other: "KvFormat") -> str | None:
        """Returns why the two cannot pair, with the first field that differs and both its values."""
        if reason := self.immovable or other.immovable:
            return f"this model's KV cannot be moved: {reason}"
        if self == other:
            return None
        if self.direct != other.direct:
            return "only one of them uses vLLM's NIXL connector"
        may_differ = _SET_BY_RANKS if self.direct else set()
        if self.direct and not ranks_divide(self.ranks, other.ranks):
            return f"ranks differs ({self.ranks} and {other.ranks}), and neither divides the other"
        for field in fields(self):
            ours, theirs = getattr(self, field.name), getattr(other, field.name)
            if ours != theirs and field.name not in may_differ:
                return f"{field.name} differs ({ours} and {theirs})"
        return None


def pages_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


def ranks_divide(ours: int, theirs: int) -> bool:
    """Returns whether each rank of the larger worker has all its heads on one rank of the smaller."""
    return max(ours, theirs) % min(ours, theirs) == 0
