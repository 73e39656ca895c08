"""The processors' dot-product instructions, each with a portable form that gives the same sums.

An operand is a vector of 32-bit lanes, each of which holds two bfloat16 values or four bytes.
"""

from collections.abc import Callable
from functools import partial

from llvmlite import ir

from kvbaton_core.engine.builtin.cpu.jit import Call, Features
from kvbaton_core.engine.builtin.cpu.support import LANES
from kvbaton_core.engine.builtin.cpu.vector import BFLOAT, FLOATS, INT32, INTS, Value, emit_multiply_add, emit_shuffle

_BYTE, _SHORT = ir.IntType(8), ir.IntType(16)
_VNNI = {"avx512vnni": 512, "avxvnni": 256}


def pair_dot_steps(call: Call, features: Features) -> list[Callable[[Value, Value, Value], Value]]:
    """Returns functions of sums, weights and inputs which, in turn, add the products of each lane's two bfloat16s.

    The portable form takes a step for each value, so that a tile needs only one of them widened at a time. It rounds
    as x86's instruction does, except that it keeps subnormal numbers. Arm's rounds to odd.
    """
    builder = call.builder

    def native(name: str, bits: int) -> Callable[..., Value]:
        def emit(total: Value, *pairs: Value) -> Value:
            return call.llvm(name, total.type, total, *(_view(call, each, BFLOAT) for each in pairs))

        return partial(_by_register, call, bits, emit)

    def portable(widen: Callable[[Value, Value], Value], operand: Value, sums: Value, *pairs: Value) -> Value:
        left, right = (builder.bitcast(widen(each, operand), FLOATS) for each in pairs)
        return emit_multiply_add(call, left, right, sums)

    if "avx512bf16" in features:
        return [native("llvm.x86.avx512bf16.dpbf16ps.512", 512)]
    if "bf16" in features:
        return [native("llvm.aarch64.neon.bfdot.v4f32.v8bf16", 128)]
    return [partial(portable, builder.and_, INTS(-1 << 16)), partial(portable, builder.shl, INTS(16))]


def keeps_bias(features: Features) -> bool:
    """Returns whether `emit_byte_dot` leaves the weights' bias of 128 in its sums, for the caller to take out."""
    return bool(features & _VNNI.keys())


def emit_byte_dot(call: Call, features: Features, sums: Value, weights: Value, inputs: Value) -> Value:
    """Emits `sums` plus the products of each lane's four bytes. All are within ±127, but weights have 128 added."""
    builder = call.builder

    def native(name: str, bits: int, element: ir.Type, *operands: Value) -> Value:
        def emit(total: Value, *quads: Value) -> Value:
            return call.llvm(name, total.type, total, *(_view(call, each, element) for each in quads))

        return _by_register(call, bits, emit, sums, *operands)

    def with_avx2(total: Value, *quads: Value) -> Value:
        # The first operand is unsigned, so its sign moves to the second. No pair of products then saturates.
        left, right = (_view(call, each, _BYTE) for each in quads)
        moved = (call.llvm("llvm.x86.avx2.psign.b", left.type, each, left) for each in (left, right))
        pairs = call.llvm("llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(_SHORT, 16), *moved)
        return builder.add(total, call.llvm("llvm.x86.avx2.pmadd.wd", total.type, pairs, pairs.type(1)))

    for feature, bits in _VNNI.items():
        if feature in features:
            return native(f"llvm.x86.avx512.vpdpbusd.{bits}", bits, INT32, weights, inputs)
    signed = builder.xor(weights, INTS(0x80808080 - (1 << 32)))
    if "dotprod" in features:
        return native("llvm.aarch64.neon.sdot.v4i32.v16i8", 128, _BYTE, signed, inputs)
    if "avx2" in features:
        return _by_register(call, 256, with_avx2, sums, signed, inputs)
    for shift in range(0, 32, 8):
        left, right = (builder.ashr(builder.shl(each, INTS(shift)), INTS(24)) for each in (signed, inputs))
        sums = builder.add(sums, builder.mul(left, right))
    return sums


def _view(call: Call, lanes: Value, element: ir.Type) -> Value:
    width = 16 if element is BFLOAT else element.width
    return call.builder.bitcast(lanes, ir.VectorType(element, lanes.type.count * 32 // width))


def _by_register(call: Call, bits: int, emit: Callable[..., Value], *vectors: Value) -> Value:
    """Applies `emit` to each register's worth of the vectors. LLVM does not split a processor's own instructions."""
    count = bits // 32
    parts = [
        emit(*(emit_shuffle(call, each, each, list(range(start, start + count))) for each in vectors))
        for start in range(0, LANES, count)
    ]
    while len(parts) > 1:
        lanes = list(range(2 * parts[0].type.count))
        parts = [emit_shuffle(call, low, high, lanes) for low, high in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]
