"""The inner loop of every product: a few rows times a panel of `LANES` columns, summed in registers.

Each output is one chain of multiply-adds over the inputs, in order, whatever the tile's shape. That is why a token's
result does not depend on the tokens beside it.
"""

from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils, types

from kvbaton_core.engine.builtin.cpu.jit import Call, primitive
from kvbaton_core.engine.builtin.cpu.support import LANES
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

FLOAT32, BFLOAT16, FLOAT16 = range(3)
CACHE_LINE = 64
TILE_ROWS = 6
"""With AVX2 their sums take 12 of the 16 registers."""
STREAMS = 4
"""A core reads memory about half as fast again from this many places in turn as it does from one."""

# Rows and panels. One or two rows take several panels, or each multiply-add would wait for the one before it.
_NARROW_SHAPES = [(rows, 1) for rows in range(1, TILE_ROWS + 1)]
_WIDE_SHAPES = [(1, STREAMS), (2, STREAMS // 2)]


class Strided(NamedTuple):
    """Rows in memory: where the first one starts, and how many bytes on the next one does."""

    address: int
    stride: int


class Prefetch(NamedTuple):
    """What to ask memory for while a tile computes. Any address is safe."""

    streams: tuple[int, int, int, int]
    offset: int
    step: int
    """For each cache line of its own that the tile reads, it turns to the next stream and moves on this many bytes."""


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
    """Of `right`. The 16-bit ones need an even depth."""
    add: bool
    prefetch: Prefetch


@primitive(types.void)
def multiply_tile(call: Call, tile: Value) -> None:
    _emit_variants(call, tile, [FLOAT32, BFLOAT16, FLOAT16], _NARROW_SHAPES + _WIDE_SHAPES)


@primitive(types.void)
def multiply_narrow_float32_tile(call: Call, tile: Value) -> None:
    """All that attention needs, at a quarter of the code to compile."""
    _emit_variants(call, tile, [FLOAT32], _NARROW_SHAPES)


def _emit_variants(call: Call, packed: Value, encodings: list[int], shapes: list[tuple[int, int]]) -> None:
    """Writes one unrolled loop for each shape and encoding, and a jump to the one that the tile asks for."""
    builder = call.builder
    tile = Tile(*cgutils.unpack_tuple(builder, packed))
    streams, offset, step = cgutils.unpack_tuple(builder, tile.prefetch)
    tile = tile._replace(prefetch=Prefetch(cgutils.alloca_once_value(builder, streams), offset, step))
    done = builder.append_basic_block()
    by_encoding = builder.switch(tile.encoding, done)
    for encoding in encodings:
        _begin_case(call, by_encoding, encoding)
        by_shape = builder.switch(builder.add(builder.mul(tile.panels, INT64(TILE_ROWS)), tile.rows), done)
        for rows, panels in shapes:
            _begin_case(call, by_shape, panels * TILE_ROWS + rows)
            _emit_loop(call, tile._replace(rows=rows, panels=panels, encoding=encoding))
            builder.branch(done)
    builder.position_at_end(done)


def _begin_case(call: Call, switch: Value, key: int) -> None:
    block = call.builder.append_basic_block()
    switch.add_case(INT64(key), block)
    call.builder.position_at_end(block)


def _emit_loop(call: Call, tile: Tile) -> None:
    builder = call.builder
    inputs_per_line = 1 if tile.encoding == FLOAT32 else 2
    panels = [builder.mul(tile.spacing, INT64(panel)) for panel in range(tile.panels)]
    panel_bytes = builder.mul(tile.depth, builder.extract_value(tile.right, 1))
    sums = [[cgutils.alloca_once_value(builder, FLOATS(0.0)) for _ in panels] for _ in range(tile.rows)]
    # An empty `asm` hides this mask. LLVM turns a known one into a blend, which competes with the multiply-adds.
    mask = builder.asm(ir.FunctionType(INT32, [INT32]), "", "=r,0", [INT32(-1 << 16)], side_effect=False)
    high_halves = emit_splat(call, mask, LANES // 2)

    with cgutils.for_range(builder, builder.udiv(tile.depth, INT64(inputs_per_line))) as line:
        for panel in range(tile.panels):
            _emit_prefetch(call, tile.prefetch, builder.add(builder.mul(line.index, INT64(tile.panels)), INT64(panel)))
        for step in range(inputs_per_line):
            index = builder.add(builder.mul(line.index, INT64(inputs_per_line)), INT64(step))
            sources = [_pointer(call, tile.right, index, builder.mul(panel, panel_bytes)) for panel in panels]
            columns = [_widen(call, source, tile.encoding, high_halves) for source in sources]
            for row, row_sums in enumerate(sums):
                source = _pointer(call, tile.left, INT64(row), builder.mul(index, INT64(4)))
                factor = emit_splat(call, _load(call, source, FLOAT))
                for column, total in zip(columns, row_sums, strict=True):
                    builder.store(emit_multiply_add(call, factor, column, builder.load(total)), total)

    targets = [
        (total, _pointer(call, tile.out, INT64(row), builder.mul(panel, INT64(LANES * 4))))
        for row, row_sums in enumerate(sums)
        for panel, total in zip(panels, row_sums, strict=True)
    ]
    with builder.if_then(tile.add):
        for total, target in targets:
            builder.store(builder.fadd(builder.load(total), _load(call, target, FLOATS)), total)
    for total, target in targets:
        builder.store(builder.load(total), builder.bitcast(target, FLOATS.as_pointer()), align=4)


def _widen(call: Call, source: Value, encoding: int, high_halves: Value) -> Value:
    builder = call.builder
    if encoding == FLOAT32:
        return _load(call, source, FLOATS)
    if encoding == BFLOAT16:
        pairs = _load(call, source, ir.VectorType(INT32, LANES // 2))
        low, high = builder.shl(pairs, pairs.type(16)), builder.and_(pairs, high_halves)
        return builder.bitcast(emit_shuffle(call, low, high, list(range(LANES))), FLOATS)
    triple, _, features = call.context.codegen().magic_tuple()
    if not triple.startswith("x86") or "+f16c" in features:
        return builder.fpext(_load(call, source, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    # Without that instruction LLVM would call a library that may be absent. So move the bits, then fix the exponent.
    bits = builder.sext(_load(call, source, ir.VectorType(ir.IntType(16), LANES)), INTS)
    moved = builder.and_(builder.shl(bits, INTS(13)), INTS(~(0b111 << 28)))
    return builder.fmul(builder.bitcast(moved, FLOATS), FLOATS(2.0 ** (127 - 15)))


def _pointer(call: Call, strided: Value, row: Value, offset: Value) -> Value:
    builder = call.builder
    start, stride = cgutils.unpack_tuple(builder, strided)
    return builder.gep(builder.inttoptr(start, cgutils.voidptr_t), [builder.add(builder.mul(row, stride), offset)])


def _load(call: Call, pointer: Value, pointee: Value) -> Value:
    return call.builder.load(call.builder.bitcast(pointer, pointee.as_pointer()), align=4)


def _emit_prefetch(call: Call, prefetch: Prefetch, turn: Value) -> None:
    builder = call.builder
    stream = builder.load(builder.gep(prefetch.streams, [INT32(0), builder.urem(turn, INT64(STREAMS))]))
    offset = builder.add(prefetch.offset, builder.mul(turn, prefetch.step))
    pointer = builder.inttoptr(builder.add(stream, offset), cgutils.voidptr_t)
    for_reading, into_second_level, of_data = INT32(0), INT32(2), INT32(1)
    call.llvm("llvm.prefetch.p0", ir.VoidType(), pointer, for_reading, into_second_level, of_data)
