"""Rearranges weight matrices into the order in which the matrix product reads them, at 8 bits if asked."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvbaton_core.engine.builtin.cpu.jit import target_features
from kvbaton_core.engine.builtin.cpu.rounding import WEIGHT_BIAS
from kvbaton_core.engine.builtin.cpu.support import DOT_GROUP, GROUP, GROUP_BYTES, LANES
from kvbaton_core.engine.builtin.cpu.tile import BFLOAT16, CACHE_LINE, FLOAT16, FLOAT32, INT8, STREAMS
from kvbaton_core.kv.buffers import aligned_bytes
from kvbaton_core.kv.format import pages_for
from kvbaton_core.tensor_files import BFLOAT16_BITS, Stored, widen

_FIELDS = ("address", "slabs", "panels", "panel_bytes", "encoding", "depth", "width", "inputs")
MATRIX = np.dtype([(field, np.int64) for field in _FIELDS])
"""A packed matrix as the kernels see it. `width` is how many panels `multiply` takes in a tile of over two rows."""

_ENCODINGS = {np.dtype(np.float32): FLOAT32, BFLOAT16_BITS: BFLOAT16, np.dtype(np.float16): FLOAT16}
_MAX_DEPTH = 1024  # a tile's rows of this many inputs stay in the first-level cache
_ARENA_BYTES = 64 << 20
_SCALE_ROWS = GROUP_BYTES - GROUP
_PACKED_AT_ONCE = 1 << 20  # weights, so that their float32 copies stay small
_LARGEST = 127
_BFLOAT16_STEP = 1 << 16  # in the bits of a float32
_NAN = 0x7FC00000


@dataclass(frozen=True, slots=True)
class PackedMatrix:
    """`values` is [slab, panel, input, lane]: a slab is a range of inputs, and a panel is a vector's worth of outputs.

    In bfloat16 the two halves of a panel alternate, so that a shift widens one half and a mask the other.
    """

    values: Stored

    @property
    def outputs(self) -> int:
        """The number of outputs, with the zeros that fill the last panel."""
        return int(self.values.shape[1]) * LANES

    def describe(self) -> tuple[int, ...]:
        """Returns the fields of `MATRIX`. They hold a bare address, so this object must outlive them."""
        (slabs, panels), (encoding, depth, width) = self.values.shape[:2], self._arithmetic()
        return self.values.ctypes.data, slabs, panels, self.values[0, 0].nbytes, encoding, depth, width, slabs * depth

    def _arithmetic(self) -> tuple[int, int, int]:
        """Returns the encoding, the depth and the width."""
        encoding = _ENCODINGS[self.values.dtype]
        width = STREAMS if encoding == BFLOAT16 and "avx512f" in target_features() else 1
        return encoding, self.values.shape[2], width

    def copy_rows(self, rows: NDArray[np.int64], out: NDArray[np.float32]) -> None:
        """Reads rows of the original matrix, which lets tied embeddings share the head's copy."""
        panels, lanes = np.divmod(rows, LANES)
        if self.values.dtype == BFLOAT16_BITS:
            bits = self.values[:, panels, :, _alternating(lanes)]
            np.left_shift(bits.reshape(out.shape), 16, out=out.view(np.uint32), dtype=np.uint32)
        else:
            out[:] = self.values[:, panels, :, lanes].reshape(out.shape)


class QuantizedMatrix(PackedMatrix):
    """`values` is [slab, panel, group, row, lane] in bytes. A group has its scales first, then a row for each input."""

    __slots__ = ()

    def _arithmetic(self) -> tuple[int, int, int]:
        return INT8, self.values.shape[2] * GROUP, 1

    def copy_rows(self, rows: NDArray[np.int64], out: NDArray[np.float32]) -> None:
        panels, lanes = np.divmod(rows, LANES)
        bits = _group_scales(self.values)[:, panels, :, _alternating(lanes)]
        out[:] = (self.values[:, panels, :, _SCALE_ROWS:, lanes] * widen(bits)[..., None]).reshape(out.shape)


class PairedMatrix(PackedMatrix):
    """`values` is [slab, panel, pair of inputs, lane, 2] in bfloat16, for dot products."""

    __slots__ = ()

    def _arithmetic(self) -> tuple[int, int, int]:
        return BFLOAT16, 2 * self.values.shape[2], 1

    def copy_rows(self, rows: NDArray[np.int64], out: NDArray[np.float32]) -> None:
        panels, lanes = np.divmod(rows, LANES)
        out[:] = widen(self.values[:, panels, :, lanes]).reshape(out.shape)


class QuantizedDotMatrix(PackedMatrix):
    """`values` is [slab, panel, line, byte], for dot products. A slab's last group may be short.

    A panel has its scales as [group, lane], and then its numbers, with 128 added, as [four inputs, lane, 4].
    """

    __slots__ = ()

    def _arithmetic(self) -> tuple[int, int, int]:
        return INT8, 4 * _scales_and_quads(self.values)[1].shape[2], 1

    def copy_rows(self, rows: NDArray[np.int64], out: NDArray[np.float32]) -> None:
        panels, lanes = np.divmod(rows, LANES)
        scales, quads = _scales_and_quads(self.values)
        numbers = np.ascontiguousarray(quads[:, panels, :, lanes]).view(np.int8) ^ -WEIGHT_BIAS
        factors = widen(scales.view(BFLOAT16_BITS)[:, panels, :, lanes]).repeat(DOT_GROUP, -1)
        out[:] = (numbers * factors[..., : numbers.shape[2]]).reshape(out.shape)


class Packer:
    """Lays matrices end to end in large allocations, for which NumPy asks the system for huge pages.

    It rounds no value, unless `int8` is set, or `dots`, which packs for dot products and so in bfloat16 at most.
    """

    def __init__(self, int8: bool = False, dots: bool = False) -> None:
        self._dots = dots
        self._int8 = int8
        self._free = aligned_bytes(0)

    def pack(self, matrix: Stored, one_slab: bool = False) -> PackedMatrix:
        outputs, inputs = matrix.shape
        unit = GROUP if self._int8 else LANES
        depth = inputs if one_slab else max(size for size in range(unit, _MAX_DEPTH + 1, unit) if inputs % size == 0)
        kind, fill, dtype, panel = {
            (False, False): (PackedMatrix, _fill, matrix.dtype, [depth, LANES]),
            (False, True): (QuantizedMatrix, _fill_quantized, np.dtype(np.int8), [depth // GROUP, GROUP_BYTES, LANES]),
            (True, False): (PairedMatrix, _fill_pairs, BFLOAT16_BITS, [depth // 2, LANES, 2]),
            (True, True): (QuantizedDotMatrix, _fill_quads, np.dtype(np.int8), [_dot_lines(depth), CACHE_LINE]),
        }[self._dots, self._int8]
        whole, rest = divmod(outputs, LANES)
        values = self._allocate(dtype, inputs // depth, whole + bool(rest), *panel)
        step = max(1, _PACKED_AT_ONCE // (LANES * inputs))
        for start in range(0, whole, step):
            end = min(start + step, whole)
            fill(values[:, start:end], matrix[start * LANES : end * LANES])
        if rest:
            fill(values[:, whole:], np.pad(matrix[-rest:], [(0, LANES - rest), (0, 0)]))
        return kind(values)

    def _allocate(self, dtype: np.dtype, *shape: int) -> Stored:
        size = int(np.prod(shape)) * dtype.itemsize
        if size > len(self._free):
            self._free = aligned_bytes(max(size, _ARENA_BYTES), CACHE_LINE)
        taken, self._free = self._free[:size], self._free[size:]
        return taken.view(dtype).reshape(shape)


def _fill(values: Stored, matrix: Stored) -> None:
    slabs, panels, depth, _ = values.shape
    parts = 2 if values.dtype == BFLOAT16_BITS else 1
    source = matrix.reshape(panels, parts, LANES // parts, slabs, depth)
    for part in range(parts):
        values[..., part::parts] = source[:, part].transpose(2, 0, 3, 1)


def _fill_quantized(values: Stored, matrix: Stored) -> None:
    slabs, _, groups = values.shape[:3]
    numbers, scales = quantize(matrix)
    _fill(_group_scales(values), scales)
    values[..., _SCALE_ROWS:, :] = numbers.reshape(-1, LANES, slabs, groups, GROUP).transpose(2, 0, 3, 4, 1)


def _fill_pairs(values: Stored, matrix: Stored) -> None:
    _fill(values.view(np.int32)[..., 0], to_bfloat16(matrix).view(np.int32))


def _fill_quads(values: Stored, matrix: Stored) -> None:
    packed_scales, quads = _scales_and_quads(values)
    slabs = matrix.reshape(len(matrix) * len(values), -1)
    depth = slabs.shape[1]
    numbers, scales = quantize(np.pad(slabs, [(0, 0), (0, -depth % DOT_GROUP)]), DOT_GROUP)
    _fill(packed_scales, scales.view(np.int16))
    _fill(quads, (numbers.reshape(len(slabs), -1)[:, :depth] ^ -WEIGHT_BIAS).view(np.int32))


def _dot_lines(depth: int) -> int:
    """Returns the cache lines in a panel of a `QuantizedDotMatrix`. One holds the scales of two groups."""
    return pages_for(depth, 2 * DOT_GROUP) + depth // 4


def _scales_and_quads(values: Stored) -> tuple[Stored, Stored]:
    """Returns views of a `QuantizedDotMatrix`: the bits of its scales, and its numbers four to an element."""
    cut = values.shape[2] % (GROUP // 4)  # the numbers take a multiple of this many lines, and the scales fewer
    quads = values[:, :, cut:].view(np.int32)
    scales = values[:, :, :cut].view(np.int16).reshape(*values.shape[:2], -1, LANES)
    return scales[:, :, : pages_for(4 * quads.shape[2], DOT_GROUP)], quads


def _group_scales(values: Stored) -> Stored:
    """Returns a view of a `QuantizedMatrix`'s scales, as [slab, panel, group, lane]."""
    return values.reshape(*values.shape[:3], -1).view(BFLOAT16_BITS)[..., :LANES]


def to_bfloat16(matrix: Stored) -> Stored:
    """Rounds to the nearest, and a tie to the even one."""
    if matrix.dtype == BFLOAT16_BITS:
        return matrix
    bits = (values := widen(matrix)).view(np.uint32)
    rounded: Stored = np.where(np.isnan(values), _NAN, bits + (_BFLOAT16_STEP // 2 - 1) + (bits >> 16 & 1))
    return (rounded >> 16).astype(BFLOAT16_BITS)


def _alternating(lanes: NDArray[np.int64]) -> NDArray[np.int64]:
    return lanes % (LANES // 2) * 2 + lanes // (LANES // 2)


def quantize(matrix: Stored, group: int = GROUP) -> tuple[Stored, Stored]:
    """Returns whole numbers as [output, group, input], and bfloat16 scales as [output, group].

    A scale has so few bits that its products with them are exact in float32.
    """
    groups = widen(matrix).reshape(len(matrix), -1, group)
    exact = np.maximum(np.abs(groups).max(-1) / _LARGEST, np.finfo(np.float32).tiny)
    # Rounded up, so that the largest weight still fits.
    scales = ((exact.view(np.int32) + _BFLOAT16_STEP - 1) >> 16).astype(BFLOAT16_BITS)
    return np.rint(groups / widen(scales)[..., None]).astype(np.int8), scales
