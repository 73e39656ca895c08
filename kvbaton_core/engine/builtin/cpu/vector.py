"""A vector of float32 lanes for kernels to compute with, in LLVM instructions that every processor has."""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import lower_builtin, models, register_model, type_callable

from kvbaton_core.engine.builtin.cpu.jit import Call, primitive, target_features
from kvbaton_core.engine.builtin.cpu.support import LANES

Value = Any
"""The result of an LLVM instruction."""

FLOAT, INT32, INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
FLOATS, INTS = ir.VectorType(FLOAT, LANES), ir.VectorType(INT32, LANES)
SHORTS = ir.VectorType(ir.IntType(16), LANES)
_LARGEST_FLOAT16 = 65504.0
_EXP_LIMIT = 87.0


class _BFloat(ir.Type):  # type: ignore[misc]
    """LLVM's type for bfloat16, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


BFLOAT = _BFloat()


class _VectorType(types.Type):  # type: ignore[misc]
    pass


_vector = _VectorType("Vector")
register_model(_VectorType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, FLOATS))


def _define_operator(operation: Callable[[Any, Any], Any], instruction: str) -> None:
    type_callable(operation)(lambda _: lambda left, right: _vector if left == right == _vector else None)
    lower_builtin(operation, _vector, _vector)(lambda _, builder, __, pair: getattr(builder, instruction)(*pair))


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


def emit_shuffle(call: Call, first: Value, second: Value, lanes: list[int]) -> Value:
    return call.builder.shuffle_vector(first, second, ir.VectorType(INT32, len(lanes))(lanes))


def emit_splat(call: Call, scalar: Value, lanes: int = LANES) -> Value:
    single = call.builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, INT32(0))
    return emit_shuffle(call, single, single, [0] * lanes)


def emit_multiply_add(call: Call, left: Value, right: Value, addend: Value) -> Value:
    """Emits a multiply-add, fused if the processor can. Where it cannot, `llvm.fma` is a library call for each lane."""
    return call.llvm(f"llvm.fmuladd.v{LANES}f32", FLOATS, left, right, addend)


def emit_element_pointer(call: Call, array: Value, index: tuple[Value, ...], pointee: Any) -> Value:
    """Emits an element's address, for a primitive whose arguments start with an array and an index into it."""
    array_type = call.argument_types[0]
    fields = call.context.make_array(array_type)(call.context, call.builder, array)
    pointer = cgutils.get_item_pointer(call.context, call.builder, array_type, fields, index)
    return call.builder.bitcast(pointer, pointee.as_pointer())


@primitive(types.int64)
def address(call: Call, array: Value, *index: Value) -> Value:
    return call.builder.ptrtoint(emit_element_pointer(call, array, index, FLOAT), INT64)


@primitive(_vector)
def load(call: Call, array: Value, *index: Value) -> Value:
    return call.builder.load(emit_element_pointer(call, array, index, FLOATS), align=4)


@primitive(types.void)
def store(call: Call, array: Value, *index_then_vector: Value) -> None:
    """Stores the lanes in the array's own type."""
    vector = _emit_narrowed(call, index_then_vector[-1])
    call.builder.store(vector, emit_element_pointer(call, array, index_then_vector[:-1], vector.type), align=4)


@primitive(types.void)
def scatter(call: Call, array: Value, *index_stride_vector: Value) -> None:
    """Stores the lanes so many elements apart, in the array's own type."""
    builder, (*index, stride, vector) = call.builder, index_stride_vector
    vector = _emit_narrowed(call, vector)
    first = emit_element_pointer(call, array, tuple(index), vector.type.element)
    for lane in range(LANES):
        target = builder.gep(first, [builder.mul(stride, INT64(lane))])
        builder.store(builder.extract_element(vector, INT32(lane)), target)


def _emit_narrowed(call: Call, vector: Value) -> Value:
    """Emits the vector as the first argument holds it: uint16 stands for float16, and int16 for bfloat16."""
    dtype = call.argument_types[0].dtype
    if dtype == types.float32:
        return vector
    return _emit_float16_bits(call, vector) if dtype == types.uint16 else _emit_bfloat16_bits(call, vector)


def _emit_bfloat16_bits(call: Call, vector: Value) -> Value:
    """Emits the bits of the nearest bfloat16, ties to even. x86's instruction gives zero for a subnormal number."""
    builder = call.builder
    if "avx512bf16" in target_features():
        narrowed = call.llvm("llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(BFLOAT, LANES), vector)
        return builder.bitcast(narrowed, SHORTS)
    bits = builder.bitcast(vector, INTS)
    is_odd = builder.and_(builder.lshr(bits, INTS(16)), INTS(1))
    return builder.trunc(builder.lshr(builder.add(builder.add(bits, INTS((1 << 15) - 1)), is_odd), INTS(16)), SHORTS)


def _emit_float16_bits(call: Call, vector: Value) -> Value:
    """Emits the bits of the nearest finite float16, ties to even. Not every processor has an instruction for it."""
    builder = call.builder
    size = call.llvm(f"llvm.fabs.v{LANES}f32", FLOATS, vector)
    size = builder.select(builder.fcmp_ordered("<", size, FLOATS(_LARGEST_FLOAT16)), size, FLOATS(_LARGEST_FLOAT16))
    bits = builder.sub(builder.bitcast(size, INTS), INTS((127 - 15) << 23))
    is_odd = builder.and_(builder.lshr(bits, INTS(13)), INTS(1))
    normal = builder.lshr(builder.add(builder.add(bits, INTS((1 << 12) - 1)), is_odd), INTS(13))
    # Beside 0.5, a float32 steps by the smallest float16, so the addition rounds and the low bits count the steps.
    subnormal = builder.and_(builder.bitcast(builder.fadd(size, FLOATS(0.5)), INTS), INTS(0xFFFF))
    unsigned = builder.select(builder.fcmp_ordered("<", size, FLOATS(2.0**-14)), subnormal, normal)
    sign = builder.and_(builder.lshr(builder.bitcast(vector, INTS), INTS(16)), INTS(0x8000))
    return builder.trunc(builder.or_(unsigned, sign), SHORTS)


@primitive(_vector)
def splat(call: Call, scalar: Value) -> Value:
    return emit_splat(call, call.context.cast(call.builder, scalar, call.argument_types[0], types.float32))


def _emit_maximum(call: Call, left: Value, right: Value) -> Value:
    return call.builder.select(call.builder.fcmp_ordered(">", left, right), left, right)


maximum = primitive(_vector)(_emit_maximum)


def _emit_fold(call: Call, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    width = LANES
    while width := width // 2:
        vector = combine(vector, emit_shuffle(call, vector, vector, [lane ^ width for lane in range(LANES)]))
    return vector


@primitive(_vector)
def lane_sum(call: Call, vector: Value) -> Value:
    """The sum of the lanes, in every lane."""
    return _emit_fold(call, vector, call.builder.fadd)


@primitive(_vector)
def lane_maximum(call: Call, vector: Value) -> Value:
    """The largest lane, in every lane."""
    return _emit_fold(call, vector, lambda left, right: _emit_maximum(call, left, right))


@primitive(_vector)
def sqrt(call: Call, vector: Value) -> Value:
    return call.llvm(f"llvm.sqrt.v{LANES}f32", FLOATS, vector)


@primitive(_vector)
def exp(call: Call, x: Value) -> Value:
    """e^x. It is exactly 0 below -87, so masked scores vanish, and level above 87."""
    x = call.builder.select(call.builder.fcmp_ordered(">", x, FLOATS(_EXP_LIMIT)), FLOATS(_EXP_LIMIT), x)
    coarse_log2 = round(math.log(2) * 2**12) / 2**12  # so few bits that its product with n is exact
    return _emit_exp(call, x, (coarse_log2, math.log(2) - coarse_log2), degree=7)


@primitive(_vector)
def rough_exp(call: Call, x: Value) -> Value:
    """`exp` of an x that is not positive, to one part in 15,000, for a result that is rounded to bfloat16."""
    return _emit_exp(call, x, (math.log(2),), degree=4)


def _emit_exp(call: Call, x: Value, log2_parts: tuple[float, ...], degree: int) -> Value:
    """Emits e^x as 2^n * e^r with a small r."""
    builder = call.builder
    # Adding this rounds to a whole number, and leaves n plus the exponent's bias in the low bits.
    rounder = FLOATS(1.5 * 2**23 + 127)
    biased = emit_multiply_add(call, x, FLOATS(1 / math.log(2)), rounder)
    n, r = builder.fsub(biased, rounder), x
    for part in log2_parts:
        r = emit_multiply_add(call, n, FLOATS(-part), r)
    series = FLOATS(1 / math.factorial(degree))
    for power in reversed(range(degree)):
        series = emit_multiply_add(call, series, r, FLOATS(1 / math.factorial(power)))
    two_to_n = builder.bitcast(builder.shl(builder.bitcast(biased, INTS), INTS(23)), FLOATS)
    vanishes = builder.fcmp_ordered("<", x, FLOATS(-_EXP_LIMIT))
    return builder.select(vanishes, FLOATS(0.0), builder.fmul(series, two_to_n))
