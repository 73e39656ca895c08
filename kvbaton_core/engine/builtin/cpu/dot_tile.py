"""The inner loop of bfloat16 arithmetic: a few rounded rows times `STREAMS` panels, by dot products.

As in `tile`, each output is one chain over the inputs, in order, whatever the tile's shape.
"""

from llvmlite import ir
from numba.core import cgutils, types

from kvbaton_core.engine.builtin.cpu.dots import emit_byte_dot, keeps_bias, pair_dot_steps
from kvbaton_core.engine.builtin.cpu.jit import Call, Features, kernel, primitive, target_features
from kvbaton_core.engine.builtin.cpu.rounding import NUMBERS_AT, OFFSET_AT, SCALE_AT
from kvbaton_core.engine.builtin.cpu.support import DOT_GROUP, LANES
from kvbaton_core.engine.builtin.cpu.tile import (
    BFLOAT16,
    CACHE_LINE,
    INT8,
    STREAMS,
    TILE_ROWS,
    Tile,
    each_case,
    emit_affine,
    emit_load,
    emit_pointer,
    emit_prefetch,
    emit_results,
    unpack_tile,
)
from kvbaton_core.engine.builtin.cpu.vector import (
    FLOAT,
    FLOATS,
    INT32,
    INT64,
    INTS,
    Value,
    emit_multiply_add,
    emit_splat,
)

_Sums = list[list[Value]]
"""A variable for each row and panel."""
_SCALES = ir.VectorType(ir.IntType(16), LANES)
_LINES_PER_GROUP = DOT_GROUP * LANES // CACHE_LINE


@kernel
def multiply_dot_tile(tile: Tile) -> None:
    """`left` is from `rounding`, and `right` is in the same encoding, as `packing` lays it out for dot products.

    The tile has `STREAMS` panels, or one with a spacing of 0, and `right`'s stride is the size of one. Each prefetches
    a stream of its own, and moves on by the step for each line that it reads.
    """
    _multiply(tile)


@primitive(types.void)
def _multiply(call: Call, tile: Value) -> None:
    emit_dot_tile(call, tile, target_features())


def emit_dot_tile(call: Call, packed: Value, features: Features) -> None:
    """Writes a loop for each encoding and height, which takes as many panels at once as the registers have room for."""
    builder, tile = call.builder, unpack_tile(call, packed)
    room = TILE_ROWS * (STREAMS if "avx512f" in features else 1)  # there, a vector is one of 32 registers
    for encoding in each_case(call, tile.encoding, (BFLOAT16, INT8)):
        for rows in each_case(call, tile.rows, range(1, TILE_ROWS + 1)):
            width = max(width for width in (1, 2, STREAMS) if rows * width <= room)
            with cgutils.for_range_slice(builder, INT64(0), tile.panels, INT64(width)) as (first, _):
                panels = [builder.add(first, INT64(panel)) for panel in range(width)]
                sums = [[cgutils.alloca_once_value(builder, FLOATS(0.0)) for _ in panels] for _ in range(rows)]
                _fetch_outputs(call, tile, panels, rows)
                (_sum_bytes if encoding == INT8 else _sum_pairs)(call, features, tile, panels, sums)
                emit_results(call, tile, [builder.mul(panel, tile.spacing) for panel in panels], sums)


def _sum_pairs(call: Call, features: Features, tile: Tile, panels: list[Value], sums: _Sums) -> None:
    builder, starts, streams = call.builder, _starts(call, tile, panels), _streams(call, tile, panels)
    with cgutils.for_range(builder, builder.udiv(tile.depth, INT64(2))) as pair:
        _fetch_lines(call, tile, streams, pair.index)
        for step in pair_dot_steps(call, features):
            # Has LLVM read the operands again, where it would keep them from the step before and spill the sums.
            builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)
            columns = _read_lines(call, starts, pair.index)
            for row, row_sums in enumerate(sums):
                inputs = _broadcast(call, tile, row, builder.mul(pair.index, INT64(4)), INT32)
                for column, total in zip(columns, row_sums, strict=True):
                    builder.store(step(builder.load(total), column, inputs), total)


def _sum_bytes(call: Call, features: Features, tile: Tile, panels: list[Value], sums: _Sums) -> None:
    """Sums each group exactly, in whole numbers, and then scales that sum into the total."""
    builder, starts, streams = call.builder, _starts(call, tile, panels), _streams(call, tile, panels)
    lines = builder.udiv(tile.depth, INT64(4))
    scale_bytes = builder.sub(builder.extract_value(tile.right, 1), builder.mul(lines, INT64(CACHE_LINE)))
    numbers = [builder.gep(start, [scale_bytes]) for start in starts]
    groups = builder.udiv(builder.add(tile.depth, INT64(DOT_GROUP - 1)), INT64(DOT_GROUP))
    with cgutils.for_range(builder, groups) as group:

        def read(row: int, offset: Value, scalar: ir.Type) -> Value:
            return _broadcast(call, tile, row, emit_affine(call, group.index, NUMBERS_AT + DOT_GROUP, offset), scalar)

        firsts = [read(row, INT64(OFFSET_AT), INT32) if keeps_bias(features) else INTS(0) for row in range(len(sums))]
        wholes = [[cgutils.alloca_once_value(builder, first) for _ in panels] for first in firsts]
        left = builder.sub(lines, builder.mul(group.index, INT64(_LINES_PER_GROUP)))
        with cgutils.for_range(builder, call.llvm("llvm.smin.i64", INT64, left, INT64(_LINES_PER_GROUP))) as quad:
            line = emit_affine(call, group.index, _LINES_PER_GROUP, quad.index)
            _fetch_lines(call, tile, streams, line)
            columns = _read_lines(call, numbers, line)
            for row, row_wholes in enumerate(wholes):
                inputs = read(row, emit_affine(call, quad.index, 4, INT64(NUMBERS_AT)), INT32)
                for column, whole in zip(columns, row_wholes, strict=True):
                    builder.store(emit_byte_dot(call, features, builder.load(whole), column, inputs), whole)

        place = builder.mul(group.index, INT64(2 * LANES))
        bits = [builder.zext(emit_load(call, builder.gep(start, [place]), _SCALES), INTS) for start in starts]
        scales = [builder.bitcast(builder.shl(each, INTS(16)), FLOATS) for each in bits]
        for row, (row_sums, row_wholes) in enumerate(zip(sums, wholes, strict=True)):
            row_scale = read(row, INT64(SCALE_AT), FLOAT)
            for scale, total, whole in zip(scales, row_sums, row_wholes, strict=True):
                factors = builder.sitofp(builder.load(whole), FLOATS), builder.fmul(scale, row_scale)
                builder.store(emit_multiply_add(call, *factors, builder.load(total)), total)


def _fetch_outputs(call: Call, tile: Tile, panels: list[Value], rows: int) -> None:
    """Asks for the lines that the sums will go to, or the stores would hold up the next tile."""
    builder = call.builder
    for row in range(rows):
        for panel in panels:
            offset = builder.mul(builder.mul(panel, tile.spacing), INT64(CACHE_LINE))
            emit_prefetch(call, builder.ptrtoint(emit_pointer(call, tile.out, INT64(row), offset), INT64))


def _starts(call: Call, tile: Tile, panels: list[Value]) -> list[Value]:
    return [emit_pointer(call, tile.right, call.builder.mul(panel, tile.spacing), INT64(0)) for panel in panels]


def _streams(call: Call, tile: Tile, panels: list[Value]) -> list[Value]:
    """Selects each panel's stream. To index them, LLVM would copy them in one load, which waits for their stores."""
    builder, (streams, offset, _) = call.builder, tile.prefetch
    every, chosen = cgutils.unpack_tuple(builder, builder.load(streams)), []
    for panel in panels:
        stream = every[0]
        for index in range(1, STREAMS):
            stream = builder.select(builder.icmp_signed("==", panel, INT64(index)), every[index], stream)
        chosen.append(builder.add(stream, offset))
    return chosen


def _fetch_lines(call: Call, tile: Tile, streams: list[Value], line: Value) -> None:
    builder = call.builder
    for stream in streams:
        emit_prefetch(call, builder.add(stream, builder.mul(line, tile.prefetch.step)))


def _read_lines(call: Call, starts: list[Value], line: Value) -> list[Value]:
    builder = call.builder
    return [emit_load(call, builder.gep(start, [builder.mul(line, INT64(CACHE_LINE))]), INTS) for start in starts]


def _broadcast(call: Call, tile: Tile, row: int, offset: Value, scalar: ir.Type) -> Value:
    return emit_splat(call, emit_load(call, emit_pointer(call, tile.left, INT64(row), offset), scalar))
