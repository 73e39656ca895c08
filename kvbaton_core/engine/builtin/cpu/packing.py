"""Rearranges weight matrices into the order in which the matrix product reads them, at 8 bits if asked."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvbaton_core.engine.builtin.cpu.support import GROUP, GROUP_BYTES, LANES
from kvbaton_core.engine.builtin.cpu.tile import BFLOAT16, FLOAT16, FLOAT32, INT8
from kvbaton_core.engine.builtin.kv_cache import aligned_bytes

MATRIX = np.dtype([(field, np.int64) for field in ("address", "encoding", "slabs", "panels", "depth")])
"""A packed matrix as the kernels see it."""

_ENCODINGS = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}
_MAX_DEPTH = 1024  # a tile's rows of this many inputs stay in the first-level cache
_ARENA_BYTES = 64 << 20
_SCALE_ROWS = GROUP_BYTES - GROUP
_QUANTIZED_AT_ONCE = 1 << 20  # weights, so that their float32 copies stay small
_LARGEST = 127
_BFLOAT16_STEP = 1 << 16  # in the bits of a float32


@dataclass(frozen=True, slots=True)
class PackedMatrix:
    """`values` is [slab, panel, input, lane]: a slab is a range of inputs, and a panel is a vector's worth of outputs.

    In bfloat16 the two halves of a panel alternate, so that a shift widens one half and a mask the other.
    """

    values: Tensor

    @property
    def outputs(self) -> int:
        """The number of outputs, with the zeros that fill the last panel."""
        return self.values.shape[1] * LANES

    def describe(self) -> tuple[int, ...]:
        """Returns the fields of `MATRIX`. They hold a bare address, so this object must outlive them."""
        return (self.values.data_ptr(), _ENCODINGS[self.values.dtype], *self.values.shape[:3])

    def copy_rows(self, rows: NDArray[np.int64], out: NDArray[np.float32]) -> None:
        """Reads rows of the original matrix, which lets tied embeddings share the head's copy."""
        panels, lanes = np.divmod(rows, LANES)
        if self.values.dtype == torch.bfloat16:
            bits = self.values.view(torch.uint16).numpy()[:, panels, :, _alternating(lanes)]
            np.left_shift(bits.reshape(out.shape), 16, out=out.view(np.uint32), dtype=np.uint32)
        else:
            out[:] = self.values.numpy()[:, panels, :, lanes].reshape(out.shape)


class QuantizedMatrix(PackedMatrix):
    """`values` is [slab, panel, group, row, lane] in bytes. A group has its scales first, then a row for each input."""

    __slots__ = ()

    def describe(self) -> tuple[int, ...]:
        slabs, panels, groups = self.values.shape[:3]
        return (self.values.data_ptr(), INT8, slabs, panels, groups * GROUP)

    def copy_rows(self, rows: NDArray[np.int64], out: NDArray[np.float32]) -> None:
        panels, lanes = np.divmod(rows, LANES)
        values = self.values.numpy()
        bits = values.reshape(*values.shape[:3], -1).view(np.uint16)[:, panels, :, _alternating(lanes)]
        scales = (bits.astype(np.uint32) << 16).view(np.float32)
        out[:] = (values[:, panels, :, _SCALE_ROWS:, lanes] * scales[..., None]).reshape(out.shape)


class Packer:
    """Lays matrices end to end in large allocations, for which NumPy asks the system for huge pages.

    It rounds no value, unless `int8` is set.
    """

    def __init__(self, int8: bool = False) -> None:
        self._int8 = int8
        self._free = torch.empty(0, dtype=torch.uint8)

    def pack(self, matrix: Tensor) -> PackedMatrix:
        outputs, inputs = matrix.shape
        unit, fill = (GROUP, _fill_quantized) if self._int8 else (LANES, _fill)
        depth = max(size for size in range(unit, _MAX_DEPTH + 1, unit) if inputs % size == 0)
        whole, rest = divmod(outputs, LANES)
        dtype, panel = (torch.int8, (depth // GROUP, GROUP_BYTES)) if self._int8 else (matrix.dtype, (depth,))
        values = self._allocate(dtype, inputs // depth, whole + bool(rest), *panel, LANES)
        fill(values[:, :whole], matrix[: whole * LANES])
        if rest:
            fill(values[:, whole:], torch.cat([matrix[-rest:], matrix.new_zeros(LANES - rest, inputs)]))
        return QuantizedMatrix(values) if self._int8 else PackedMatrix(values)

    def _allocate(self, dtype: torch.dtype, *shape: int) -> Tensor:
        size = int(np.prod(shape)) * dtype.itemsize
        if size > len(self._free):
            self._free = torch.from_numpy(aligned_bytes(max(size, _ARENA_BYTES)))
        taken, self._free = self._free[:size], self._free[size:]
        return taken.view(dtype).view(shape)


def _fill(values: Tensor, matrix: Tensor) -> None:
    slabs, panels, depth, _ = values.shape
    parts = 2 if values.dtype == torch.bfloat16 else 1
    source = matrix.reshape(panels, parts, LANES // parts, slabs, depth)
    for part in range(parts):
        values[..., part::parts] = source[:, part].permute(2, 0, 3, 1)


def _fill_quantized(values: Tensor, matrix: Tensor) -> None:
    slabs, panels, groups = values.shape[:3]
    step = max(1, _QUANTIZED_AT_ONCE // (LANES * matrix.shape[1]))
    for start in range(0, panels, step):
        part = values[:, start : start + step]
        numbers, scales = quantize(matrix[start * LANES : (start + step) * LANES])
        _fill(part.flatten(3).view(torch.bfloat16)[..., :LANES], scales)
        part[..., _SCALE_ROWS:, :] = numbers.view(-1, LANES, slabs, groups, GROUP).permute(2, 0, 3, 4, 1)


def _alternating(lanes: NDArray[np.int64]) -> NDArray[np.int64]:
    return lanes % (LANES // 2) * 2 + lanes // (LANES // 2)


def quantize(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Returns whole numbers as [output, group, input], and bfloat16 scales as [output, group].

    A scale has so few bits that its products with them are exact in float32.
    """
    groups = matrix.float().view(len(matrix), -1, GROUP)
    exact = (groups.abs().amax(-1) / _LARGEST).clamp(min=torch.finfo(torch.float32).tiny)
    # Rounded up, so that the largest weight still fits.
    scales = ((exact.view(torch.int32) + _BFLOAT16_STEP - 1) & -_BFLOAT16_STEP).view(torch.float32)
    return (groups / scales[..., None]).round_().to(torch.int8), scales.bfloat16()
