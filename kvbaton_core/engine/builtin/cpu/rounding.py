"""Rounds rows of activations for dot products: to bfloat16, or to 8 bits if the weights have 8."""

import numpy as np
from llvmlite import ir
from numba.core import types

from kvbaton_core.engine.builtin.cpu.jit import Call, kernel, primitive
from kvbaton_core.engine.builtin.cpu.layout import Floats, Rounded
from kvbaton_core.engine.builtin.cpu.support import DOT_GROUP, LANES
from kvbaton_core.engine.builtin.cpu.tile import INT8
from kvbaton_core.engine.builtin.cpu.vector import (
    INT32,
    INT64,
    INTS,
    Value,
    address,
    lane_maximum,
    lane_sum,
    load,
    maximum,
    splat,
    store,
)

SCALE_AT, OFFSET_AT, NUMBERS_AT = 0, 4, 8
"""A group in 8 bits is a float32 scale, an int32 that cancels the bias of the weights, and then its numbers."""
WEIGHT_BIAS = 128  # x86's dot product takes one operand unsigned

_BYTES = ir.VectorType(ir.IntType(8), LANES)
_ROUNDER = 1.5 * 2**23  # adding this rounds to a whole number, and leaves it in the low bits
_SMALLEST_SCALE = float(np.finfo(np.float32).tiny)


@kernel
def round_row(rounded: Rounded, source: Floats, row: int, matrix: np.void) -> None:
    """Rounds as many of a row's values as the matrix has inputs, to its encoding. A slab's last group may be short."""
    out, x, depth = rounded.rows[row], source[row], matrix["depth"]
    if matrix["encoding"] != INT8:
        for index in range(0, matrix["inputs"], LANES):
            store(out, index, load(x, index))
        return
    place = address(out, 0)
    for slab in range(0, matrix["inputs"], depth):
        for start in range(slab, slab + depth, DOT_GROUP):
            end, largest, total = min(start + DOT_GROUP, slab + depth), splat(0), splat(0)
            for index in range(start, end, LANES):
                largest = maximum(largest, maximum(load(x, index), splat(0) - load(x, index)))
            scale = maximum(lane_maximum(largest) * splat(1 / 127), splat(_SMALLEST_SCALE))
            inverse = splat(1) / scale
            for index in range(start, end, LANES):
                biased = load(x, index) * inverse + splat(_ROUNDER)
                _store_numbers(place + NUMBERS_AT + index - start, biased)
                total = total + (biased - splat(_ROUNDER))
            _store_head(place, scale, lane_sum(total) * splat(-WEIGHT_BIAS))
            place += NUMBERS_AT + end - start


@kernel
def slab_bytes(matrix: np.void) -> int:
    """Returns what `round_row` writes for each of the matrix's slabs."""
    depth: int = matrix["depth"]
    return depth + NUMBERS_AT * -(-depth // DOT_GROUP) if matrix["encoding"] == INT8 else 2 * depth


@primitive(types.void)
def _store_numbers(call: Call, place: Value, biased: Value) -> None:
    _emit_store(call, call.builder.trunc(call.builder.bitcast(biased, INTS), _BYTES), place, 0)


@primitive(types.void)
def _store_head(call: Call, place: Value, scale: Value, offset: Value) -> None:
    builder = call.builder
    _emit_store(call, builder.extract_element(scale, INT32(0)), place, SCALE_AT)
    _emit_store(call, builder.fptosi(builder.extract_element(offset, INT32(0)), INT32), place, OFFSET_AT)


def _emit_store(call: Call, value: Value, place: Value, offset: int) -> None:
    builder = call.builder
    builder.store(value, builder.inttoptr(builder.add(place, INT64(offset)), value.type.as_pointer()), align=4)
