"""Attention over the KV pages where they lie.

Positions are taken `LANES` at a time, in strips that start at multiples of `LANES`. A query that shares a block with
others only gains terms that are exactly zero, so its result is the same in any block.
"""

import math

from kvbaton_core.engine.builtin.cpu.jit import kernel
from kvbaton_core.engine.builtin.cpu.layout import Batch, Floats, Ints, Kv, Pages, Workspace
from kvbaton_core.engine.builtin.cpu.support import LANES
from kvbaton_core.engine.builtin.cpu.team import Share
from kvbaton_core.engine.builtin.cpu.tile import (
    STREAMS,
    TILE_ROWS,
    Prefetch,
    Strided,
    Tile,
    multiply_page_tile,
)
from kvbaton_core.engine.builtin.cpu.vector import (
    Value,
    address,
    exp,
    lane_maximum,
    lane_sum,
    load,
    maximum,
    splat,
    store,
)

_AS_CACHED = -1  # in place of an encoding, which follows from the type of the pages


@kernel
def attend(pages: Pages, batch: Batch, work: Workspace, layer: int, window: int, blocks: int, share: Share) -> None:
    """Fills `work.attended` for this share of the first `blocks` blocks."""
    kv_heads, _, group, head_dim = work.queries.shape
    scores, mixed = work.scores[share.number], work.mixed[share.number]
    # Dealt out in turn, since the later blocks of a prompt have more to read.
    for task in range(share.number, blocks * kv_heads, share.of):
        block, head = task // kv_heads, task % kv_heads
        row = batch.block_starts[block]
        tokens, position = batch.block_starts[block + 1] - row, batch.positions[row]
        seen = (max(0, position + 1 - window) // LANES * LANES, position + tokens)
        source = (batch.table_starts[row], layer, head)
        queries = Strided(address(work.queries, head, row, 0, 0), work.queries.strides[2])

        _score(scores, queries, tokens * group, pages, batch.page_tables, source, seen)
        for query in range(tokens * group):
            end = position + query // group + 1
            _softmax(scores[query], seen, (end - window, end))
        _mix(mixed, scores, tokens * group, pages.values, batch.page_tables, source, seen)

        for query in range(tokens * group):
            start = (head * group + query % group) * head_dim
            for dim in range(0, head_dim, LANES):
                store(work.attended, row + query // group, start + dim, load(mixed, query, dim))


Source = tuple[int, int, int]
"""The start of a sequence's page table, a layer and a KV head."""
Positions = tuple[int, int]
"""A start and an end."""


@kernel
def _score(
    scores: Floats, queries: Strided, count: int, pages: Pages, tables: Ints, source: Source, seen: Positions
) -> None:
    table, layer, head = source
    keys, head_dim, block_size = pages.keys, pages.keys.shape[3], pages.keys.shape[4]
    span = STREAMS * block_size
    for strip in range(seen[0], seen[1], LANES):
        page, slot = tables[table + strip // block_size], strip % block_size
        right = Strided(address(keys, page, layer, head, 0, slot), keys.strides[3])
        if (strip // span + 1) * span < seen[1]:
            prefetch = fetch_pages(keys, tables, source, block_size, strip + span)
        else:  # the first values come next
            prefetch = fetch_pages(pages.values, tables, source, block_size, seen[0] // span * span + strip % span)
        for query in range(0, count, TILE_ROWS):
            rows = min(TILE_ROWS, count - query)
            out = Strided(address(scores, query, strip), scores.strides[0])
            left = Strided(queries.address + query * queries.stride, queries.stride)
            multiply_page_tile(keys, Tile(rows, 1, 1, head_dim, out, left, right, _AS_CACHED, False, prefetch))


@kernel
def largest_visible(scores: Floats, seen: Positions, visible: Positions) -> Value:
    """Masks the scores that are not visible, and returns the largest of the rest, in every lane."""
    # Masked scores are overwritten and not added to, because a page's unused slots may hold anything, even NaN.
    for position in range(seen[0], visible[0]):
        scores[position] = -math.inf
    for position in range(visible[1], (seen[1] + LANES - 1) // LANES * LANES):
        scores[position] = -math.inf

    largest = splat(-math.inf)
    for strip in range(seen[0], seen[1], LANES):
        largest = maximum(largest, load(scores, strip))
    return lane_maximum(largest)


@kernel
def _softmax(scores: Floats, seen: Positions, visible: Positions) -> None:
    largest, total = largest_visible(scores, seen, visible), splat(0)
    for strip in range(seen[0], seen[1], LANES):
        weights = exp(load(scores, strip) - largest)
        store(scores, strip, weights)
        total = total + weights
    scale = splat(1) / lane_sum(total)
    for strip in range(seen[0], seen[1], LANES):
        store(scores, strip, load(scores, strip) * scale)


@kernel
def _mix(mixed: Floats, weights: Floats, count: int, values: Kv, tables: Ints, source: Source, seen: Positions) -> None:
    table, layer, head = source
    block_size, head_dim = values.shape[3], values.shape[4]
    for strip in range(seen[0], seen[1], LANES):
        page, slot = tables[table + strip // block_size], strip % block_size
        filled, add = min(LANES, seen[1] - strip), strip > seen[0]
        streams, offset, step = fetch_pages(values, tables, source, block_size, strip + STREAMS * block_size)
        for dim in range(0, head_dim, LANES):
            right = Strided(address(values, page, layer, head, slot, dim), values.strides[3])
            prefetch = Prefetch(streams, offset + dim * step, step)
            for query in range(0, count, TILE_ROWS):
                rows = min(TILE_ROWS, count - query)
                out = Strided(address(mixed, query, dim), mixed.strides[0])
                left = Strided(address(weights, query, strip), weights.strides[0])
                multiply_page_tile(values, Tile(rows, 1, 1, filled, out, left, right, _AS_CACHED, add, prefetch))


@kernel
def fetch_pages(cache: Kv, tables: Ints, source: Source, block_size: int, strip: int) -> Prefetch:
    """Returns a strip's part of the prefetch. Pages are read one after another but fetched `STREAMS` side by side."""
    table, layer, head = source
    span = STREAMS * block_size
    first, last = table + strip // span * STREAMS, len(tables) - 1
    start = address(cache, 0, layer, head, 0, 0)
    streams = (
        start + tables[min(first, last)] * cache.strides[0],
        start + tables[min(first + 1, last)] * cache.strides[0],
        start + tables[min(first + 2, last)] * cache.strides[0],
        start + tables[min(first + 3, last)] * cache.strides[0],
    )
    return Prefetch(streams, cache.strides[2] * (strip % span) // span, LANES * cache.itemsize // STREAMS)
