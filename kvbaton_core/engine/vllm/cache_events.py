"""vLLM's cache events as changes to the prefix index."""

from collections import Counter
from typing import Any

from vllm.distributed.kv_events import BlockRemoved, BlockStored, KVEventBatch, NullEventPublisher


class CacheEvents(NullEventPublisher):
    """Requests are hashed by kvbaton's own function, so the hashes in the events are the router's.

    vLLM may hold a block more than once, and reports each copy, hence the counts.
    """

    def __init__(self) -> None:
        super().__init__()
        self._copies: Counter[bytes] = Counter()
        self._changes: dict[bytes, bool] = {}

    @property
    def block_count(self) -> int:
        return len(self._copies)

    def publish(self, batch: KVEventBatch) -> None:
        self.note(batch.events)

    def note(self, events: list[Any]) -> None:
        for event in events:
            if isinstance(event, BlockStored):
                self._copies.update(event.block_hashes)
                self._changes |= dict.fromkeys(event.block_hashes, True)
            elif isinstance(event, BlockRemoved):
                self._copies.subtract(event.block_hashes)
                for block_hash in event.block_hashes:
                    if self._copies[block_hash] <= 0:
                        del self._copies[block_hash]
                        self._changes[block_hash] = False

    def take_changes(self) -> dict[bytes, bool]:
        changes, self._changes = self._changes, {}
        return changes
