"""Reads safetensors files into NumPy arrays, with no torch."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from kvbaton_core.errors import SetupError

Stored = NDArray[Any]
"""A tensor as a file has it: in float32, in float16, or as `BFLOAT16_BITS`."""
BFLOAT16_BITS = np.dtype(np.uint16)  # NumPy has no bfloat16
DTYPES: dict[str, np.dtype] = {"F32": np.dtype(np.float32), "F16": np.dtype(np.float16), "BF16": BFLOAT16_BITS}


class TensorEntry(NamedTuple):
    """Where a tensor is in a file."""

    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def read(self) -> Stored:
        """Returns the tensor, whose dtype must be one of `DTYPES`."""
        return np.fromfile(self.path, DTYPES[self.dtype], math.prod(self.shape), offset=self.offset).reshape(self.shape)


def read_header(path: Path) -> dict[str, TensorEntry]:
    """Returns a file's tensors by name. `safetensors` checks the header, but gives NumPy no bfloat16."""
    try:
        with safe_open(path, "numpy") as checked, path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            return {
                name: TensorEntry(path, file.tell() + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
                for name in checked.offset_keys()
                for entry in [header[name]]
            }
    except (SafetensorError, OSError) as error:
        raise SetupError(f"cannot read {path}: {error}") from None


def widen(stored: Stored) -> NDArray[np.float32]:
    """Returns the same values in float32."""
    if stored.dtype == BFLOAT16_BITS:
        return np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
    return stored.astype(np.float32, copy=False)
