"""Rows of activations times a packed matrix."""

import numpy as np

from kvbaton_core.engine.builtin.cpu.jit import kernel
from kvbaton_core.engine.builtin.cpu.layout import Floats
from kvbaton_core.engine.builtin.cpu.support import LANES
from kvbaton_core.engine.builtin.cpu.team import Share, portion
from kvbaton_core.engine.builtin.cpu.tile import (
    CACHE_LINE,
    FLOAT32,
    STREAMS,
    TILE_ROWS,
    Prefetch,
    Strided,
    Tile,
    multiply_tile,
)
from kvbaton_core.engine.builtin.cpu.vector import address

_LONE_ROW_LOOKAHEAD = 6 * CACHE_LINE


@kernel
def multiply(out: Floats, x: Floats, rows: int, matrix: np.void, add: bool, share: Share) -> None:
    """out[:rows] = x[:rows] @ matrix.T, or += if `add` is set, for this share of the matrix's panels.

    A group of `STREAMS` panels stays in cache while all the rows pass over it. Meanwhile each tile fetches its part of
    the next group, so that memory and arithmetic are busy at the same time.
    """
    depth, encoding = matrix["depth"], matrix["encoding"]
    input_bytes = LANES * (4 if encoding == FLOAT32 else 2)
    panel_bytes = depth * input_bytes
    # A lone row reads a whole group in one tile, and the processor's own prefetcher follows that best.
    lookahead = _LONE_ROW_LOOKAHEAD if rows == 1 else STREAMS * panel_bytes
    first, end = portion(matrix["panels"], share)

    for slab in range(matrix["slabs"]):
        slab_start = matrix["address"] + slab * matrix["panels"] * panel_bytes
        for group in range(first, end, STREAMS):
            size = min(STREAMS, end - group)
            start = slab_start + group * panel_bytes
            streams, fetched = (start, start + panel_bytes, start + 2 * panel_bytes, start + 3 * panel_bytes), lookahead
            for row in range(0, rows, TILE_ROWS):
                height = min(rows - row, TILE_ROWS)
                width = STREAMS // height if height <= 2 and size == STREAMS else 1
                fetch_step = (CACHE_LINE * height - 1) // (rows * STREAMS) + 1
                fetch_bytes = panel_bytes * height * width // (rows * STREAMS)
                left = Strided(address(x, row, slab * depth), x.strides[0])
                for panel in range(0, size, width):
                    right = Strided(start + panel * panel_bytes, input_bytes)
                    target = Strided(address(out, row, (group + panel) * LANES), out.strides[0])
                    prefetch = Prefetch(streams, fetched, fetch_step)
                    multiply_tile(Tile(height, width, depth, target, left, right, encoding, add or slab > 0, prefetch))
                    fetched += fetch_bytes
