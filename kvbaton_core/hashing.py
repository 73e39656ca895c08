"""Block hashes for prefix caching, which every process computes alike."""

import hashlib
import struct
from collections.abc import Sequence

HASH_BYTES = 16


def token_bytes(tokens: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(tokens)}I", *tokens)


def cache_root(checkpoint: str, tenant: str = "", adapter: str = "") -> bytes:
    """Returns the parent hash of a prompt's first block. Prompts under different roots share nothing.

    The first `HASH_BYTES` are the same for all of a tenant's adapters, so that a tier can tell whose KV it holds.
    """
    root = _digest(_digest(checkpoint.encode()) + tenant.encode())
    return root + _digest(adapter.encode()) if adapter else root


def image_hash(data: bytes, tenant: str = "") -> bytes:
    """Returns the name of an image file in the workers' caches, which tenants do not share."""
    return _digest(hashlib.sha256(data).digest() + tenant.encode())


def hash_blocks(
    parent: bytes, tokens: Sequence[int], block_size: int, marks: Sequence[tuple[int, bytes]] = ()
) -> list[bytes]:
    """Returns one hash for each full block, each covering everything before it too.

    A mark is a token's index, and bytes that are hashed with its block: an image's tokens do not say what it shows.
    """
    if len(tokens) < block_size:
        return []
    packed, width = token_bytes(tokens), 4 * block_size
    if not marks:
        return [parent := _digest(parent + packed[end - width : end]) for end in range(width, len(packed) + 1, width)]
    blocks = [packed[end - width : end] for end in range(width, len(packed) + 1, width)]
    for index, mark in marks:
        if 0 <= index // block_size < len(blocks):
            blocks[index // block_size] += mark
    return [parent := _digest(parent + block) for block in blocks]


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=HASH_BYTES).digest()
