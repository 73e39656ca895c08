"""vLLM's cache events as changes to the prefix index."""

from collections import Counter
from typing import Any

from vllm.distributed.kv_events import BlockRemoved, BlockStored, KVEventBatch, NullEventPublisher


class CacheEvents(NullEventPublisher):
    """Tracks which blocks are cached. kvbaton's own function hashes the requests, so the hashes are the router's.

    vLLM reports a block once for each group of layers, and for each copy that a group holds. A block is in the index
    while every one of `groups` holds a copy.
    """

    def __init__(self, groups: set[int]) -> None:
        super().__init__()
        self._copies: dict[int, Counter[bytes]] = {group: Counter() for group in groups}
        self._indexed: set[bytes] = set()
        self._changes: dict[bytes, bool] = {}

    @property
    def block_count(self) -> int:
        return len(self._indexed)

    def publish(self, batch: KVEventBatch) -> None:
        self.note(batch.events)

    def note(self, events: list[Any]) -> None:
        for event in events:
            if isinstance(event, BlockStored | BlockRemoved) and (group := event.group_idx or 0) in self._copies:
                for block_hash in event.block_hashes:
                    self._count(self._copies[group], block_hash, 1 if isinstance(event, BlockStored) else -1)

    def take_changes(self) -> dict[bytes, bool]:
        changes, self._changes = self._changes, {}
        return changes

    def _count(self, copies: Counter[bytes], block_hash: bytes, change: int) -> None:
        copies[block_hash] += change
        if copies[block_hash] <= 0:
            del copies[block_hash]
        if all(block_hash in group for group in self._copies.values()):
            self._indexed.add(block_hash)
            self._changes[block_hash] = True
        elif block_hash in self._indexed:
            self._indexed.remove(block_hash)
            self._changes[block_hash] = False
