"""Rounds rows of activations for dot products: to bfloat16, or to 8 bits if the weights have 8."""

import numpy as np
from llvmlite import ir
from numba.core import types

from kvbaton_core.engine.builtin.cpu.jit import Call, kernel, primitive
from kvbaton_core.engine.builtin.cpu.layout import Floats, Rounded
from kvbaton_core.engine.builtin.cpu.support import GROUP, LANES
from kvbaton_core.engine.builtin.cpu.tile import INT8
from kvbaton_core.engine.builtin.cpu.vector import (
    FLOAT,
    FLOATS,
    INT32,
    INT64,
    INTS,
    Value,
    emit_element_pointer,
    lane_maximum,
    load,
    maximum,
    splat,
    store,
)

SCALE_AT, OFFSET_AT, ROUNDED_GROUP_BYTES = GROUP, GROUP + 4, GROUP + 8
"""A group in 8 bits is its numbers, their float32 scale, and an int32 that cancels the bias of the weights."""

_BYTES = ir.VectorType(ir.IntType(8), LANES)
_SMALLEST_SCALE = float(np.finfo(np.float32).tiny)


@kernel
def round_row(rounded: Rounded, source: Floats, row: int, matrix: np.void) -> None:
    """Rounds as many of a row's values as the matrix has inputs, to its encoding."""
    out, x, inputs = rounded.rows[row], source[row], matrix["slabs"] * matrix["depth"]
    if matrix["encoding"] != INT8:
        for index in range(0, inputs, LANES):
            store(out, index, load(x, index))
        return
    for group in range(inputs // GROUP):
        low, high = load(x, group * GROUP), load(x, group * GROUP + LANES)
        largest = lane_maximum(maximum(maximum(low, high), maximum(splat(0) - low, splat(0) - high)))
        scale = maximum(largest * splat(1 / 127), splat(_SMALLEST_SCALE))
        inverse = splat(1) / scale
        _store_group(out, group * ROUNDED_GROUP_BYTES // out.itemsize, low * inverse, high * inverse, scale)


@primitive(types.void)
def _store_group(call: Call, out: Value, index: Value, low: Value, high: Value, scale: Value) -> None:
    builder, start = call.builder, emit_element_pointer(call, out, (index,), _BYTES.element)

    def put(value: Value, offset: int, kind: ir.Type) -> None:
        builder.store(value, builder.bitcast(builder.gep(start, [INT64(offset)]), kind.as_pointer()), align=4)

    # Adding this rounds to a whole number, and leaves it in the low bits.
    biased = [builder.bitcast(builder.fadd(half, FLOATS(1.5 * 2**23)), INTS) for half in (low, high)]
    for half, bits in enumerate(biased):
        put(builder.trunc(bits, _BYTES), half * LANES, _BYTES)
    put(builder.extract_element(scale, INT32(0)), SCALE_AT, FLOAT)
    # The bits that the addition set are so high that they overflow here, and drop out.
    total = call.llvm(f"llvm.vector.reduce.add.v{LANES}i32", INT32, builder.add(*biased))
    put(builder.mul(total, INT32(-128)), OFFSET_AT, INT32)
