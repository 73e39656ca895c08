"""Attention by bfloat16 dot products.

They sum over two neighbouring dims of a key, or tokens of a value, which a page keeps apart. So each chunk of
positions is first paired up into panels, in cache. Chunks start at multiples of `CHUNK`, and a query that shares a
block with others only gains terms that are exactly zero, so its result is the same in any block.
"""

from numba.core import cgutils, types

from kvbaton_core.engine.builtin.cpu.attention import Positions, Source, fetch_pages, largest_visible
from kvbaton_core.engine.builtin.cpu.dot_tile import multiply_dot_tile
from kvbaton_core.engine.builtin.cpu.jit import Call, kernel, primitive
from kvbaton_core.engine.builtin.cpu.layout import CHUNK, Batch, Floats, Ints, Kv, Pages, Rounded, Shorts, Workspace
from kvbaton_core.engine.builtin.cpu.support import LANES
from kvbaton_core.engine.builtin.cpu.team import Share
from kvbaton_core.engine.builtin.cpu.tile import (
    BFLOAT16,
    CACHE_LINE,
    STREAMS,
    TILE_ROWS,
    Prefetch,
    Strided,
    Tile,
    emit_load,
    emit_prefetch,
)
from kvbaton_core.engine.builtin.cpu.vector import (
    SHORTS,
    Value,
    address,
    emit_shuffle,
    lane_sum,
    load,
    rough_exp,
    splat,
    store,
)

_INPUT_BYTES = 2 * LANES
_FETCH_STEP = 32  # pairing up fetches half of the next chunk and multiplying the rest, so that memory is never idle
_Sources = tuple[int, int, int, int]


@kernel
def attend_by_dots(
    rounded: Rounded, pages: Pages, batch: Batch, work: Workspace, layer: int, window: int, blocks: int, share: Share
) -> None:
    """Fills `work.attended` for this share of the first `blocks` blocks."""
    kv_heads, _, group, head_dim = work.queries.shape
    scores, mixed = work.scores[share.number], work.mixed[share.number]
    left, panels = rounded.attending[share.number], address(rounded.panels, share.number, 0)
    for task in range(share.number, blocks * kv_heads, share.of):
        block, head = task // kv_heads, task % kv_heads
        row = batch.block_starts[block]
        tokens, position = batch.block_starts[block + 1] - row, batch.positions[row]
        seen = (max(0, position + 1 - window) // CHUNK * CHUNK, position + tokens)
        source, count = (batch.table_starts[row], layer, head), tokens * group

        for query in range(count):
            for dim in range(0, head_dim, LANES):
                store(left, query, dim, load(work.queries, head, row + query // group, query % group, dim))
        _score(scores, left, count, panels, pages, batch.page_tables, source, seen)
        for query in range(count):
            end = position + query // group + 1
            _exponentiate(left[query], scores[query], seen, (end - window, end))
        _mix(mixed, left, count, panels, pages.values, batch.page_tables, source, seen)

        for query in range(count):
            start, scale = (head * group + query % group) * head_dim, splat(1) / load(scores, query, 0)
            for dim in range(0, head_dim, LANES):
                store(work.attended, row + query // group, start + dim, load(mixed, query, dim) * scale)


@kernel
def _score(
    scores: Floats,
    queries: Shorts,
    count: int,
    panels: int,
    pages: Pages,
    tables: Ints,
    source: Source,
    seen: Positions,
) -> None:
    keys, head_dim, block_size = pages.keys, pages.keys.shape[3], pages.keys.shape[4]
    span, apart, last = STREAMS * block_size, keys.strides[3], (seen[1] - 1) // LANES * LANES
    for chunk in range(seen[0], seen[1], CHUNK):
        if (chunk // span + 1) * span < seen[1]:
            ahead = fetch_pages(keys, tables, source, block_size, chunk + span)
        else:  # the first values come next
            ahead = fetch_pages(pages.values, tables, source, block_size, seen[0] // span * span + chunk % span)
        strips = (
            _keys_at(keys, tables, source, chunk),
            _keys_at(keys, tables, source, min(chunk + LANES, last)),
            _keys_at(keys, tables, source, min(chunk + 2 * LANES, last)),
            _keys_at(keys, tables, source, min(chunk + 3 * LANES, last)),
        )
        fetched = _pair_up(Strided(panels, head_dim * _INPUT_BYTES), strips, apart, head_dim // 2, ahead, ahead.offset)
        ahead = Prefetch(ahead.streams, fetched, ahead.step)
        out = Strided(address(scores, 0, chunk), scores.strides[0])
        _multiply(out, Strided(address(queries, 0, 0), queries.strides[0]), count, panels, head_dim, False, ahead)


@kernel
def _keys_at(keys: Kv, tables: Ints, source: Source, position: int) -> int:
    table, layer, head = source
    start: int = address(keys, tables[table + position // keys.shape[4]], layer, head, 0, position % keys.shape[4])
    return start


@kernel
def _exponentiate(weights: Shorts, scores: Floats, seen: Positions, visible: Positions) -> None:
    """Writes the numerators of the softmax, and leaves their sum in the first `LANES` scores."""
    largest, total = largest_visible(scores, seen, visible), splat(0)
    for strip in range(seen[0], seen[1], LANES):
        numerators = rough_exp(load(scores, strip) - largest)
        store(weights, strip, numerators)
        total = total + numerators
    store(scores, 0, lane_sum(total))


@kernel
def _mix(
    mixed: Floats, weights: Shorts, count: int, panels: int, values: Kv, tables: Ints, source: Source, seen: Positions
) -> None:
    table, layer, head = source
    block_size, head_dim, apart = values.shape[3], values.shape[4], values.strides[3]
    for chunk in range(seen[0], seen[1], CHUNK):
        end = min(chunk + CHUNK, seen[1])
        depth = end - chunk + end % 2
        ahead = fetch_pages(values, tables, source, block_size, chunk + STREAMS * block_size)
        left = Strided(address(weights, 0, chunk), weights.strides[0])
        for dim in range(0, head_dim, CHUNK):
            fetched, last = ahead.offset + dim * _INPUT_BYTES, 2 * (head_dim - dim - LANES)
            for strip in range(chunk, end, LANES):
                start = address(values, tables[table + strip // block_size], layer, head, strip % block_size, dim)
                target = Strided(panels + (strip - chunk) * _INPUT_BYTES, depth * _INPUT_BYTES)
                pairs = min(LANES, end - strip) // 2
                fetched = _pair_up(target, _dims_at(start, last), apart, pairs, ahead, fetched)
                # An unused slot may hold NaN, which a weight of zero would not cancel. So the last token repeats.
                if strip + 2 * pairs + 1 == end:
                    target = Strided(target.address + pairs * CACHE_LINE, target.stride)
                    fetched = _pair_up(target, _dims_at(start + 2 * pairs * apart, last), 0, 1, ahead, fetched)
            out = Strided(address(mixed, 0, dim), mixed.strides[0])
            _multiply(out, left, count, panels, depth, chunk > seen[0], Prefetch(ahead.streams, fetched, ahead.step))


@kernel
def _dims_at(start: int, last: int) -> _Sources:
    """Returns where each panel's part of a value starts, which is no more than `last` bytes on."""
    step = _INPUT_BYTES
    return start, start + min(step, last), start + min(2 * step, last), start + min(3 * step, last)


@kernel
def _pair_up(panels: Strided, sources: _Sources, apart: int, lines: int, ahead: Prefetch, fetched: int) -> int:
    """Fills each panel's lines from two rows of its source at a time. Returns how far it has prefetched."""
    for line in range(lines):
        for panel in range(STREAMS):
            even = sources[panel] + 2 * line * apart
            _interleave(panels.address + panel * panels.stride + line * CACHE_LINE, even, even + apart)
            _prefetch(ahead.streams[panel] + fetched + line * _FETCH_STEP)
    return fetched + lines * _FETCH_STEP


@kernel
def _multiply(out: Strided, left: Strided, count: int, panels: int, depth: int, add: bool, ahead: Prefetch) -> None:
    """Multiplies every query by the panels. Past the last position or dim, a panel repeats another."""
    tiles = (count + TILE_ROWS - 1) // TILE_ROWS
    step = (CACHE_LINE - _FETCH_STEP + tiles - 1) // tiles
    for index in range(tiles):
        query = index * TILE_ROWS
        target = Strided(out.address + query * out.stride, out.stride)
        rows, right = Strided(left.address + query * left.stride, left.stride), Strided(panels, depth * _INPUT_BYTES)
        prefetch = Prefetch(ahead.streams, ahead.offset + index * step * depth // 2, step)
        height = min(TILE_ROWS, count - query)
        multiply_dot_tile(Tile(height, STREAMS, 1, depth, target, rows, right, BFLOAT16, add, prefetch))


@primitive(types.void)
def _prefetch(call: Call, place: Value) -> None:
    emit_prefetch(call, place)


@primitive(types.void)
def _interleave(call: Call, *addresses: Value) -> None:
    """Writes a line at the first address, with the 16-bit values at the other two in turn."""
    target, *sources = (call.builder.inttoptr(each, cgutils.voidptr_t) for each in addresses)
    even, odd = (emit_load(call, source, SHORTS) for source in sources)
    line = emit_shuffle(call, even, odd, [lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)])
    call.builder.store(line, call.builder.bitcast(target, line.type.as_pointer()), align=4)
