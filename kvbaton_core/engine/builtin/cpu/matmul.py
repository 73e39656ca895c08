"""Rows of activations times a packed matrix."""

import numpy as np

from kvbaton_core.engine.builtin.cpu.dot_tile import multiply_dot_tile
from kvbaton_core.engine.builtin.cpu.jit import kernel
from kvbaton_core.engine.builtin.cpu.layout import Floats, Rounded
from kvbaton_core.engine.builtin.cpu.rounding import slab_bytes
from kvbaton_core.engine.builtin.cpu.support import LANES
from kvbaton_core.engine.builtin.cpu.team import Share, portion
from kvbaton_core.engine.builtin.cpu.tile import (
    CACHE_LINE,
    INPUT_BYTES,
    INT8,
    STREAMS,
    TILE_ROWS,
    Prefetch,
    Strided,
    Tile,
    multiply_tile,
)
from kvbaton_core.engine.builtin.cpu.vector import address

_LONE_ROW_LOOKAHEAD = 6 * CACHE_LINE
_LONE_INT8_ROW_LOOKAHEAD = 48 * CACHE_LINE  # a line takes more instructions, so the core itself sees less far ahead
_LONE_DOT_ROW_LOOKAHEAD = 32 * CACHE_LINE


@kernel
def multiply(out: Floats, x: Floats, rows: int, matrix: np.void, add: bool, share: Share) -> None:
    """out[:rows] = x[:rows] @ matrix.T, or += if `add` is set, for this share of the matrix's panels.

    A group of `STREAMS` panels stays in cache while all the rows pass over it. Meanwhile each tile fetches its part of
    the next group, so that memory and arithmetic are busy at the same time.
    """
    depth, encoding = matrix["depth"], matrix["encoding"]
    input_bytes = INPUT_BYTES[encoding]
    panel_bytes = matrix["panel_bytes"]
    first, end = portion(matrix["panels"], share)
    whole_groups, spare_panels = (end - first) // STREAMS, (end - first) % STREAMS
    # A lone row reads a whole group in one tile, as fast as memory allows. Memory is fastest in long runs, so there a
    # group takes one panel from each quarter of the share.
    group_step, spacing = (1, whole_groups) if rows == 1 else (STREAMS, 1)
    lone_lookahead = _LONE_INT8_ROW_LOOKAHEAD if encoding == INT8 else _LONE_ROW_LOOKAHEAD
    lookahead = lone_lookahead if rows == 1 else STREAMS * panel_bytes

    for slab in range(matrix["slabs"]):
        for index in range(whole_groups + (spare_panels > 0)):
            whole = index < whole_groups
            group, size = (first + index * group_step, STREAMS) if whole else (end - spare_panels, spare_panels)
            start, gap = matrix["address"] + (slab * matrix["panels"] + group) * panel_bytes, spacing * panel_bytes
            streams, fetched = (start, start + gap, start + 2 * gap, start + 3 * gap), lookahead
            for row in range(0, rows, TILE_ROWS):
                height = min(rows - row, TILE_ROWS)
                width = (STREAMS // height if height <= 2 else matrix["width"]) if whole else 1
                fetch_step = (CACHE_LINE * height - 1) // (rows * STREAMS) + 1
                fetch_bytes = panel_bytes * height * width // (rows * STREAMS)
                left = Strided(address(x, row, slab * depth), x.strides[0])
                for panel in range(0, size, width):
                    right = Strided(start + panel * panel_bytes, input_bytes)
                    target = Strided(address(out, row, (group + panel) * LANES), out.strides[0])
                    adds, prefetch = add or slab > 0, Prefetch(streams, fetched, fetch_step)
                    multiply_tile(Tile(height, width, spacing, depth, target, left, right, encoding, adds, prefetch))
                    fetched += fetch_bytes


@kernel
def multiply_by_dots(
    rounded: Rounded, out: Floats, _: Floats, rows: int, matrix: np.void, add: bool, share: Share
) -> None:
    """Does what `multiply` does, with `rounded.rows` in place of the rows that they were rounded from."""
    x, depth, encoding, panels = rounded.rows, matrix["depth"], matrix["encoding"], matrix["panels"]
    panel_bytes, left_bytes = matrix["panel_bytes"], slab_bytes(matrix)
    line_bytes = CACHE_LINE + (encoding == INT8)  # with its part of the scales
    first, end = portion(panels // STREAMS, share)
    groups, spare = end - first, panels % STREAMS if share.number == 0 else 0
    group_step, spacing = (1, groups) if rows == 1 else (STREAMS, 1)
    lookahead = _LONE_DOT_ROW_LOOKAHEAD if rows == 1 else STREAMS * panel_bytes
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    fetch_step, fetch_bytes = (line_bytes + tiles - 1) // tiles, panel_bytes // tiles

    for slab in range(matrix["slabs"]):
        for index in range(groups + spare):
            panel, width, apart = first * STREAMS + index * group_step, STREAMS, spacing
            if index >= groups:
                panel, width, apart = panels - spare + index - groups, 1, 0
            start, gap = matrix["address"] + (slab * panels + panel) * panel_bytes, apart * panel_bytes
            streams, right = (start, start + gap, start + 2 * gap, start + 3 * gap), Strided(start, panel_bytes)
            row = 0
            for tile in range(tiles):
                height = rows // tiles + (tile < rows % tiles)  # even heights, since a low tile waits on its own sums
                left = Strided(address(x, row, 0) + slab * left_bytes, x.strides[0])
                target = Strided(address(out, row, panel * LANES), out.strides[0])
                adds, prefetch = add or slab > 0, Prefetch(streams, lookahead + tile * fetch_bytes, fetch_step)
                multiply_dot_tile(Tile(height, width, apart, depth, target, left, right, encoding, adds, prefetch))
                row += height
