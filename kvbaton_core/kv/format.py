"""What two workers must agree on before KV may pass between them."""

from dataclasses import dataclass, fields


@dataclass(frozen=True, slots=True)
class KvFormat:
    checkpoint: str
    """A hash of the weights and their configuration."""
    tokenizer: str
    engine: str
    layout: str
    """The order of the values in a page, which the attention back end decides."""
    kv_dtype: str
    block_size: int
    token_bytes: int
    """The size of one token's keys and values over all layers."""

    def mismatch(self, other: "KvFormat") -> str | None:
        """Names the first field that differs, with both values."""
        for field in fields(self):
            ours, theirs = getattr(self, field.name), getattr(other, field.name)
            if ours != theirs:
                return f"{field.name} differs ({ours} and {theirs})"
        return None
