"""Names for blocks of tokens that every process computes alike."""

import hashlib
import struct
from collections.abc import Sequence

HASH_BYTES = 16


def token_bytes(tokens: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(tokens)}I", *tokens)


def cache_root(checkpoint: str, tenant: str = "") -> bytes:
    """The parent of a prompt's first block. Prompts under different roots share nothing."""
    return _digest(_digest(checkpoint.encode()) + tenant.encode())


def hash_blocks(parent: bytes, tokens: Sequence[int], block_size: int) -> list[bytes]:
    """One hash for each full block, each covering everything before it too."""
    hashes = []
    for end in range(block_size, len(tokens) + 1, block_size):
        parent = _digest(parent + token_bytes(tokens[end - block_size : end]))
        hashes.append(parent)
    return hashes


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=HASH_BYTES).digest()
