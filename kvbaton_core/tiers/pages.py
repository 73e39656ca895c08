"""A worker's cached pages, as its tiers name and move them."""

import hashlib
import json
from bisect import bisect_left
from collections.abc import Container, Mapping, Sequence
from dataclasses import MISSING, fields

from kvbaton_core.engine.loop import EngineLoop
from kvbaton_core.kv.page_files import FileSpan, file_bytes
from kvbaton_core.tiers.segments import MOST_BLOCKS
from kvbaton_core.tiers.tier import Tier


class CachedPages:
    def __init__(self, loop: EngineLoop, blocks: Container[bytes], precision: Mapping[str, object]) -> None:
        """`blocks` follows the hashes in the engine's cache. `precision` has the settings that change KV's values."""
        self.loop = loop
        self.blocks = blocks
        self.memory = loop.engine.kv_memory.for_tiers
        kv_format = self.format = self.memory.format
        # Without the defaults, so that a later release's new fields leave the id as it is.
        described = {
            field.name: getattr(kv_format, field.name)
            for field in fields(kv_format)
            if field.default is MISSING or getattr(kv_format, field.name) != field.default
        }
        self.description = json.dumps(described | {"precision": precision}, sort_keys=True, default=str)
        self.format_id = hashlib.blake2b(self.description.encode(), digest_size=16).hexdigest()
        self.segment_blocks = min(MOST_BLOCKS, kv_format.chunk_tokens // kv_format.block_size)

    def count(self, hashes: Sequence[bytes]) -> int:
        """Counts a prompt's cached blocks, by bisection, since the engine evicts a prefix from its end."""
        return bisect_left(hashes, True, key=lambda block_hash: block_hash not in self.blocks)

    def file_bytes(self, blocks: int) -> int:
        return file_bytes(blocks, self.format.page_bytes, self.format.shards)

    def file_span(self, tier: Tier, name: str, hashes: Sequence[bytes], file_pages: int, first_page: int) -> FileSpan:
        keys = [self.format_id.encode() + block_hash for block_hash in hashes]
        return FileSpan(tier.kind, str(tier.folder.path / name), keys, file_pages, first_page)
