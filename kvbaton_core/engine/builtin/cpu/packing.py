"""Rearranges weight matrices into the order in which the matrix product reads them. No value is rounded."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvbaton_core.engine.builtin.cpu.support import LANES
from kvbaton_core.engine.builtin.cpu.tile import BFLOAT16, FLOAT16, FLOAT32
from kvbaton_core.engine.builtin.kv_cache import aligned_bytes

MATRIX = np.dtype([(field, np.int64) for field in ("address", "encoding", "slabs", "panels", "depth")])
"""A packed matrix as the kernels see it."""

_ENCODINGS = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}
_MAX_DEPTH = 1024  # a tile's rows of this many inputs stay in the first-level cache
_ARENA_BYTES = 64 << 20


@dataclass(frozen=True, slots=True)
class PackedMatrix:
    """`values` is [slab, panel, input, lane]: a slab is a range of inputs, and a panel is a vector's worth of outputs.

    In bfloat16 the two halves of a panel alternate, so that a shift widens one half and a mask the other.
    """

    values: Tensor

    @property
    def outputs(self) -> int:
        """With the zeros that fill the last panel."""
        return self.values.shape[1] * LANES

    def describe(self) -> tuple[int, ...]:
        """The fields of `MATRIX`. They hold a bare address, so this object must outlive them."""
        return (self.values.data_ptr(), _ENCODINGS[self.values.dtype], *self.values.shape[:3])

    def copy_rows(self, rows: NDArray[np.int64], out: NDArray[np.float32]) -> None:
        """Reads rows of the original matrix, which lets tied embeddings share the head's copy."""
        panels, lanes = np.divmod(rows, LANES)
        if self.values.dtype == torch.bfloat16:
            lanes = lanes % (LANES // 2) * 2 + lanes // (LANES // 2)
            bits = self.values.view(torch.uint16).numpy()[:, panels, :, lanes]
            np.left_shift(bits.reshape(out.shape), 16, out=out.view(np.uint32), dtype=np.uint32)
        else:
            out[:] = self.values.numpy()[:, panels, :, lanes].reshape(out.shape)


class Packer:
    """Lays matrices end to end in large allocations, for which NumPy asks the system for huge pages."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def pack(self, matrix: Tensor) -> PackedMatrix:
        outputs, inputs = matrix.shape
        depth = max(size for size in range(LANES, _MAX_DEPTH + 1, LANES) if inputs % size == 0)
        whole, rest = divmod(outputs, LANES)
        values = self._allocate(matrix.dtype, inputs // depth, whole + bool(rest), depth, LANES)
        _fill(values[:, :whole], matrix[: whole * LANES])
        if rest:
            _fill(values[:, whole:], torch.cat([matrix[-rest:], matrix.new_zeros(LANES - rest, inputs)]))
        return PackedMatrix(values)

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
