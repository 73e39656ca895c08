"""One worker as a router sees it: its connection, its booked load, and an index of its prefix cache."""

import asyncio
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from kvbaton_core.hashing import hash_blocks
from kvbaton_core.jobs import Image, image_marks
from kvbaton_core.registry.interface import IndexChange, TierRecord
from kvbaton_core.tiers.segments import SegmentIndex
from router.scheduling.interface import Candidate
from router.scheduling.load import WorkerLoad
from router.workers.connection import WorkerConnection


class PromptBlocks(dict[int, list[bytes]]):
    """The hashes of a prompt's reusable blocks, by block size. A request that waits is looked up many times."""

    def __init__(self, prompt: list[int], cache_root: bytes, images: Sequence[Image] = ()) -> None:
        self.prompt = prompt
        self._cache_root = cache_root
        self._marks = image_marks(images) if images else ()

    def __missing__(self, size: int) -> list[bytes]:
        return self.setdefault(size, hash_blocks(self._cache_root, self.prompt[:-1], size, self._marks))


@dataclass(eq=False, slots=True)
class WorkerState(WorkerLoad):
    connection: WorkerConnection
    connection_task: asyncio.Task[None]
    model_mismatch: str | None
    """Why it gets no requests, if it runs another model."""
    blocks: set[bytes] = field(default_factory=set)
    index_version: int = 0
    tier_indexes: Mapping[str, SegmentIndex] = field(default_factory=dict)
    """Every tier's, by its id."""
    _oldest_first: OrderedDict[bytes, None] | None = None
    """The order of `blocks`, while they are a guess."""

    @property
    def usable(self) -> bool:
        return self.connection.connected and self.model_mismatch is None

    def apply(self, change: IndexChange) -> None:
        """Updates the prefix index. A change that follows a missed one is skipped, and the next refresh reloads all."""
        if change.whole and change.version > self.index_version:
            self.blocks.clear()
            self._oldest_first = None
        elif change.version != self.index_version + 1:
            return
        self.blocks.update(change.stored)
        self.blocks.difference_update(change.evicted)
        self.index_version = change.version

    def assume_cached(self, prompt: PromptBlocks) -> None:
        """Guesses that it keeps this prompt and evicts the oldest, until a whole index says what it really has."""
        if self._oldest_first is None:
            self._oldest_first, self.index_version = OrderedDict.fromkeys(self.blocks), -1  # which no change follows
        hashes = prompt[self.record.kv_format.block_size]
        self.blocks.update(hashes)
        for block_hash in reversed(hashes):  # a prefix is evicted from its end
            self._oldest_first[block_hash] = None
            self._oldest_first.move_to_end(block_hash)
        while len(self.blocks) > self.record.page_count:
            self.blocks.remove(self._oldest_first.popitem(last=False)[0])

    def cached_blocks(self, hashes: list[bytes]) -> int:
        """Counts a prompt's cached blocks, by bisection, since workers evict a prefix from its end."""
        return bisect_left(hashes, True, key=lambda block_hash: block_hash not in self.blocks)


def scoring_candidates(prompt: PromptBlocks, max_tokens: int, workers: Iterable[WorkerState]) -> list[Candidate]:
    """Returns the candidates that give prompt log probabilities. They compute all of the prompt, cached or not."""
    able = candidates_for(prompt, max_tokens, (worker for worker in workers if worker.connection.scores_prompts))
    length = len(prompt.prompt)
    return [replace(each, uncached_tokens=length, prefix=None, saved_tokens=0, restore_seconds=0) for each in able]


def candidates_for(prompt: PromptBlocks, max_tokens: int, workers: Iterable[WorkerState]) -> list[Candidate]:
    """Returns the workers whose context holds the prompt, each with its load and the part that it has cached."""
    length, candidates = len(prompt.prompt), []
    size = cached = 0
    hashes: list[bytes] = []
    reached: dict[str, range] = {}
    for worker in workers:
        record, index = worker.record, worker.blocks
        if record.context <= length:
            continue
        if record.kv_format.block_size != size:
            size, cached = record.kv_format.block_size, 0
            hashes = prompt[size]
        # Most workers have as much as the one before: nothing, or a system prompt.
        has_less = cached and hashes[cached - 1] not in index
        if has_less or (cached < len(hashes) and hashes[cached] in index):
            cached = worker.cached_blocks(hashes)
        candidates.append(
            Candidate(
                record.id,
                record.role,
                record.kv_format,
                length - size * cached,
                worker.prefill_load + worker.others_prefill_load,
                worker.decode_load + worker.others_decode_load,
                record.context >= length + max_tokens,
                hashes[cached - 1] if cached else None,
            )
        )
        if record.tiers:
            candidates[-1].count_saved(record, length, partial(_reach, worker, hashes, reached))
    return candidates


def _reach(worker: WorkerState, hashes: list[bytes], known: dict[str, range], tier: TierRecord, start: int) -> int:
    """Returns the token at which a tier's copy of the prompt ends, from `start` on.

    `known` has the last run of blocks that was found in each tier, so that a long prompt is looked up about once.
    """
    size, index = worker.record.kv_format.block_size, worker.tier_indexes.get(tier.id)
    first, key = start // size, tier.id + tier.format_id
    last = known.get(key, range(len(hashes), len(hashes)))
    if first in last:
        return last.stop * size
    unknown = hashes[: last.start] if first < last.start < len(hashes) else hashes
    matches = index.cover(tier.format_id, unknown, first) if index else []
    end = matches[-1].end if matches else first
    if matches:
        known[key] = range(first, end := last.stop if end == last.start else end)
    return end * size
