"""The inner loop of every product: a few rows times a panel of `LANES` columns, summed in registers.

Each output is one chain of multiply-adds over the inputs, in order, whatever the tile's shape. That is why a token's
result does not depend on the tokens beside it.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils, types

from kvbaton_core.engine.builtin.cpu.jit import Call, primitive
from kvbaton_core.engine.builtin.cpu.support import GROUP, GROUP_BYTES, LANES
from kvbaton_core.engine.builtin.cpu.vector import (
    FLOAT,
    FLOATS,
    INT32,
    INT64,
    INTS,
    Value,
    emit_multiply_add,
    emit_shuffle,
    emit_splat,
)

FLOAT32, BFLOAT16, FLOAT16, INT8 = range(4)
INPUT_BYTES = (LANES * 4, LANES * 2, LANES * 2, LANES * GROUP_BYTES // GROUP)
"""By encoding, what a panel takes for each input."""
CACHE_LINE = 64
TILE_ROWS = 6
"""With AVX2 their sums take 12 of the 16 registers."""
STREAMS = 4
"""A core reads memory about half as fast again from this many places in turn as it does from one."""

# Rows and panels. One or two rows take several panels, or each multiply-add would wait for the one before it.
_NARROW_SHAPES = [(rows, 1) for rows in range(1, TILE_ROWS + 1)]
_WIDE_SHAPES = [(1, STREAMS), (2, STREAMS // 2)]
_LARGE_SHAPES = [(rows, STREAMS) for rows in range(3, TILE_ROWS + 1)]
"""For 32 registers. They take long to compile, so only bfloat16, the usual encoding, has them."""
_BYTES = ir.VectorType(ir.IntType(8), LANES)
_FULLNESS = 8.5 / 9  # a panel's group of 8-bit weights takes nine turns to fetch, and its scales fill half a line


class Strided(NamedTuple):
    """Rows in memory: where the first one starts, and how many bytes on the next one does."""

    address: int
    stride: int


class Prefetch(NamedTuple):
    """What to ask memory for while a tile computes. Any address is safe."""

    streams: tuple[int, int, int, int]
    offset: int
    step: int
    """At each turn the tile goes to the next stream and moves on this many bytes. A turn reads a line, or less."""


class Tile(NamedTuple):
    """out[rows, panels * LANES] = left[rows, depth] @ right[depth, panels * LANES], or += if `add` is set."""

    rows: int
    panels: int
    spacing: int
    """How many panels apart the tile's panels are, in `right` and in `out`."""
    depth: int
    out: Strided
    left: Strided
    right: Strided
    encoding: int
    """The encoding of `right`. Weights in 16 bits need an even depth, and those in 8 whole groups."""
    add: bool
    prefetch: Prefetch


@primitive(types.void)
def multiply_tile(call: Call, tile: Value) -> None:
    _emit_variants(call, tile, {FLOAT32: 1, BFLOAT16: 2, FLOAT16: 2, INT8: 4}, _NARROW_SHAPES + _WIDE_SHAPES)


@primitive(types.void)
def multiply_page_tile(call: Call, cache: Value, tile: Value) -> None:
    """Multiplies only the tiles that attention needs, with far less to compile. `cache`'s type gives the encoding."""
    encoding = FLOAT32 if call.argument_types[0].dtype == types.float32 else FLOAT16
    _emit_variants(call, tile, {encoding: 1}, _NARROW_SHAPES)


@primitive(types.void)
def multiply_narrow_tile(call: Call, tile: Value) -> None:
    """Multiplies only the tiles that adapters need: of one panel, in float32 or bfloat16."""
    _emit_variants(call, tile, {FLOAT32: 1, BFLOAT16: 2}, _NARROW_SHAPES)


def _emit_variants(call: Call, packed: Value, encodings: dict[int, int], shapes: list[tuple[int, int]]) -> None:
    """Writes one unrolled loop for each shape and encoding, and a jump to the one that the tile asks for.

    `encodings` gives the inputs that one turn of the loop takes in each.
    """
    builder, tile = call.builder, unpack_tile(call, packed)
    shape = builder.add(builder.mul(tile.panels, INT64(TILE_ROWS)), tile.rows)
    for encoding in each_case(call, tile.encoding if len(encodings) > 1 else INT64(*encodings), encodings):
        large = _LARGE_SHAPES if encoding == BFLOAT16 and shapes != _NARROW_SHAPES else []
        by_key = {panels * TILE_ROWS + rows: (rows, panels) for rows, panels in shapes + large}
        for key in each_case(call, shape, by_key):
            rows, panels = by_key[key]
            _emit_loop(call, tile._replace(rows=rows, panels=panels, encoding=encoding), encodings[encoding])


def unpack_tile(call: Call, packed: Value) -> Tile:
    """Returns a tile of LLVM values. Its streams are in memory, so that a loop can index them."""
    tile = Tile(*cgutils.unpack_tuple(call.builder, packed))
    streams, offset, step = cgutils.unpack_tuple(call.builder, tile.prefetch)
    return tile._replace(prefetch=Prefetch(cgutils.alloca_once_value(call.builder, streams), offset, step))


def each_case(call: Call, selector: Value, keys: Iterable[int]) -> Iterator[int]:
    """Yields each key. What the caller writes meanwhile runs only if the selector equals it."""
    builder = call.builder
    done = builder.append_basic_block()
    switch = builder.switch(selector, done)
    for key in keys:
        block = builder.append_basic_block()
        switch.add_case(INT64(key), block)
        builder.position_at_end(block)
        yield key
        builder.branch(done)
    builder.position_at_end(done)


def _emit_loop(call: Call, tile: Tile, inputs_per_turn: int) -> None:
    builder = call.builder
    panels = [builder.mul(tile.spacing, INT64(panel)) for panel in range(tile.panels)]
    panel_bytes = builder.mul(tile.depth, builder.extract_value(tile.right, 1))
    offsets = [builder.mul(panel, panel_bytes) for panel in panels]
    sums = [[cgutils.alloca_once_value(builder, FLOATS(0.0)) for _ in panels] for _ in range(tile.rows)]
    # An empty `asm` hides this mask. LLVM turns a known one into a blend, which competes with the multiply-adds.
    mask = builder.asm(ir.FunctionType(INT32, [INT32]), "", "=r,0", [INT32(-1 << 16)], side_effect=False)
    high_halves = emit_splat(call, mask, LANES // 2)

    read = _read_groups if tile.encoding == INT8 else _read_floats
    for index, columns in read(call, tile, offsets, inputs_per_turn, high_halves):
        for row, row_sums in enumerate(sums):
            source = emit_pointer(call, tile.left, INT64(row), builder.mul(index, INT64(4)))
            factor = emit_splat(call, emit_load(call, source, FLOAT))
            for column, total in zip(columns, row_sums, strict=True):
                builder.store(emit_multiply_add(call, factor, column, builder.load(total)), total)
    emit_results(call, tile, panels, sums)


def emit_results(call: Call, tile: Tile, panels: list[Value], sums: list[list[Value]]) -> None:
    """Writes each row's sums to these panels of `tile.out`."""
    builder = call.builder
    targets = [
        (total, emit_pointer(call, tile.out, INT64(row), builder.mul(panel, INT64(LANES * 4))))
        for row, row_sums in enumerate(sums)
        for panel, total in zip(panels, row_sums, strict=True)
    ]
    with builder.if_then(tile.add):
        for total, target in targets:
            builder.store(builder.fadd(builder.load(total), emit_load(call, target, FLOATS)), total)
    for total, target in targets:
        builder.store(builder.load(total), builder.bitcast(target, FLOATS.as_pointer()), align=4)


Columns = Iterator[tuple[Value, list[Value]]]
"""Each input's index, and its vector of weights in each panel. What the caller writes meanwhile lands in the loop."""


def _read_floats(call: Call, tile: Tile, offsets: list[Value], inputs_per_turn: int, high_halves: Value) -> Columns:
    builder = call.builder
    with cgutils.for_range(builder, builder.udiv(tile.depth, INT64(inputs_per_turn))) as turn:
        _emit_prefetches(call, tile, turn.index)
        for step in range(inputs_per_turn):
            index = emit_affine(call, turn.index, inputs_per_turn, INT64(step))
            sources = [emit_pointer(call, tile.right, index, offset) for offset in offsets]
            yield index, [_widen(call, source, tile.encoding, high_halves) for source in sources]


def _read_groups(call: Call, tile: Tile, offsets: list[Value], inputs_per_turn: int, high_halves: Value) -> Columns:
    """Yields 8-bit weights, already scaled. Scaling the sums would need a second set of them, which would not fit."""
    builder, turns = call.builder, GROUP // inputs_per_turn
    with cgutils.for_range(builder, builder.udiv(tile.depth, INT64(GROUP))) as group:
        first = builder.mul(group.index, INT64(GROUP))
        starts = [emit_pointer(call, tile.right, first, offset) for offset in offsets]
        scales = [_widen(call, start, BFLOAT16, high_halves) for start in starts]
        _emit_prefetches(call, tile, builder.mul(group.index, INT64(turns + 1)))
        with cgutils.for_range(builder, INT64(turns)) as turn:
            _emit_prefetches(call, tile, emit_affine(call, group.index, turns + 1, builder.add(turn.index, INT64(1))))
            for step in range(inputs_per_turn):
                within = emit_affine(call, turn.index, inputs_per_turn, INT64(step))
                place = emit_affine(call, within, LANES, INT64(LANES * (GROUP_BYTES - GROUP)))
                numbers = [
                    builder.sitofp(emit_load(call, builder.gep(start, [place]), _BYTES), FLOATS) for start in starts
                ]
                yield builder.add(first, within), list(map(builder.fmul, numbers, scales))


def emit_affine(call: Call, value: Value, factor: int, addend: Value) -> Value:
    return call.builder.add(call.builder.mul(value, INT64(factor)), addend)


def _widen(call: Call, source: Value, encoding: int, high_halves: Value) -> Value:
    builder = call.builder
    if encoding == FLOAT32:
        return emit_load(call, source, FLOATS)
    if encoding == BFLOAT16:
        pairs = emit_load(call, source, ir.VectorType(INT32, LANES // 2))
        low, high = builder.shl(pairs, pairs.type(16)), builder.and_(pairs, high_halves)
        return builder.bitcast(emit_shuffle(call, low, high, list(range(LANES))), FLOATS)
    triple, _, features = call.context.codegen().magic_tuple()
    if not triple.startswith("x86") or "+f16c" in features:
        return builder.fpext(emit_load(call, source, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    # Without that instruction LLVM would call a library that may be absent. So move the bits, then fix the exponent.
    bits = builder.sext(emit_load(call, source, ir.VectorType(ir.IntType(16), LANES)), INTS)
    moved = builder.and_(builder.shl(bits, INTS(13)), INTS(~(0b111 << 28)))
    return builder.fmul(builder.bitcast(moved, FLOATS), FLOATS(2.0 ** (127 - 15)))


def emit_pointer(call: Call, strided: Value, row: Value, offset: Value) -> Value:
    builder = call.builder
    start, stride = cgutils.unpack_tuple(builder, strided)
    return builder.gep(builder.inttoptr(start, cgutils.voidptr_t), [builder.add(builder.mul(row, stride), offset)])


def emit_load(call: Call, pointer: Value, pointee: Value) -> Value:
    return call.builder.load(call.builder.bitcast(pointer, pointee.as_pointer()), align=4)


def _emit_prefetches(call: Call, tile: Tile, turn: Value) -> None:
    builder, prefetch = call.builder, tile.prefetch
    for panel in range(tile.panels):
        count = emit_affine(call, turn, tile.panels, INT64(panel))
        stream = builder.load(builder.gep(prefetch.streams, [INT32(0), builder.urem(count, INT64(STREAMS))]))
        distance = builder.mul(count, prefetch.step)
        if tile.encoding == INT8:
            distance = builder.lshr(builder.mul(distance, INT64(round(256 * _FULLNESS))), INT64(8))
        emit_prefetch(call, builder.add(stream, builder.add(prefetch.offset, distance)))


def emit_prefetch(call: Call, address: Value) -> None:
    pointer = call.builder.inttoptr(address, cgutils.voidptr_t)
    for_reading, into_second_level, of_data = INT32(0), INT32(2), INT32(1)
    call.llvm("llvm.prefetch.p0", ir.VoidType(), pointer, for_reading, into_second_level, of_data)
