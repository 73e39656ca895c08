"""Adds adapters' updates to the products of the compiled pass.

The pass calls this kernel by its address, so it is compiled apart, and only once there is an adapter. A thread updates
its own rows as it starts on the stage after a product, whose inputs are still intact, so adapters add no stage.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from kvbaton_core.engine.builtin.adapters import Product, Update
from kvbaton_core.engine.builtin.cpu import forward
from kvbaton_core.engine.builtin.cpu.jit import kernel
from kvbaton_core.engine.builtin.cpu.layout import Adapters, Floats, Ints, Workspace
from kvbaton_core.engine.builtin.cpu.packing import PackedMatrix, Packer, to_bfloat16
from kvbaton_core.engine.builtin.cpu.support import LANES
from kvbaton_core.engine.builtin.cpu.tile import (
    BFLOAT16,
    CACHE_LINE,
    FLOAT32,
    INPUT_BYTES,
    TILE_ROWS,
    Prefetch,
    Strided,
    Tile,
    multiply_narrow_tile,
)
from kvbaton_core.engine.builtin.cpu.vector import address

_QKV, _OUTPUT, _GATE_UP, _DOWN = map(int, Product)
_MOST_UPDATES = 3  # of one product
_FIELDS = 7
_LOOKAHEAD = 128 * CACHE_LINE
NO_ADAPTERS = Adapters(0, np.empty(0, np.int64), np.empty((0, 0, 0, 0, 0), np.int64), np.empty((0, 0), np.float32))


@dataclass(frozen=True, slots=True, eq=False)
class PackedAdapter:
    updates: Ints
    """[layer, product, update, field], with zeros where there is no update.

    The fields are the addresses of A and B, their encoding, the inputs, the rank, the outputs and the first column.
    """
    rank: int
    """The highest, padded to whole panels."""
    matrices: list[PackedMatrix]
    """They own the memory to which `updates` points."""
    kernel: int
    """The address of `add_updates`."""


def pack_adapter(updates: Iterable[Update], layers: int, bfloat16: bool, kernel: int) -> PackedAdapter:
    """Lays the matrices end to end, in the order in which a pass reads them."""
    table = np.zeros((layers, len(Product), _MOST_UPDATES, _FIELDS), np.int64)
    matrices, packer = list[PackedMatrix](), Packer()
    for update in updates:
        pair = update.a, np.pad(update.b, [(0, 0), (0, -len(update.a) % LANES)])
        a, b = (packer.pack(to_bfloat16(each) if bfloat16 else each, one_slab=True) for each in pair)
        sizes = update.a.shape[1], a.outputs, b.outputs
        records = table[update.layer, update.product]
        fields = a.values.ctypes.data, b.values.ctypes.data, BFLOAT16 if bfloat16 else FLOAT32, *sizes, update.column
        records[np.count_nonzero(records[:, 0])] = fields
        matrices += a, b
    return PackedAdapter(table, max(a.outputs for a in matrices[::2]), matrices, kernel)


def describe_adapters(of_rows: list[PackedAdapter | None]) -> Adapters:
    numbers = {adapter: number for number, adapter in enumerate(dict.fromkeys(filter(None, of_rows)))}
    return Adapters(
        kernel=next(iter(numbers)).kernel,
        of_rows=np.array([numbers[adapter] if adapter else -1 for adapter in of_rows], np.int64),
        updates=np.stack([adapter.updates for adapter in numbers]),
        reduced=np.empty((len(of_rows), max(adapter.rank for adapter in numbers)), np.float32),
    )


def add_updates(adapters: Adapters, work: Workspace, number: int, first: int, end: int) -> None:
    """Updates these rows of the outputs of the stage before `number`, if that was one of a layer's products."""
    layer, stage = (number - 1) // forward.STAGES_PER_LAYER, (number - 1) % forward.STAGES_PER_LAYER
    if stage == forward.QKV:
        product, x, out = _QKV, work.normed, work.qkv
    elif stage == forward.OUTPUT:
        product, x, out = _OUTPUT, work.attended, work.hidden
    elif stage == forward.GATE_UP:
        product, x, out = _GATE_UP, work.normed, work.gate_up
    elif stage == forward.DOWN and layer >= 0:
        product, x, out = _DOWN, work.gate_up, work.hidden
    else:
        return

    row, updates = first, adapters.updates
    while row < end:
        adapter, rows = adapters.of_rows[row], 1
        while rows < TILE_ROWS and row + rows < end and adapters.of_rows[row + rows] == adapter:
            rows += 1
        for index in range(_MOST_UPDATES if adapter >= 0 else 0):
            a, b, encoding, inputs, rank, outputs, column = updates[adapter, layer, product, index]
            reduced = _rows(adapters.reduced, row, 0)
            _multiply(reduced, _rows(x, row, 0), rows, a, encoding, inputs, rank, False)
            _multiply(_rows(out, row, column), reduced, rows, b, encoding, rank, outputs, True)
        row += rows


@kernel
def _rows(array: Floats, row: int, column: int) -> Strided:
    return Strided(address(array, row, column), array.strides[0])


@kernel
def _multiply(
    out: Strided, x: Strided, rows: int, matrix: int, encoding: int, inputs: int, outputs: int, add: bool
) -> None:
    """out = x @ matrix.T, or += if `add` is set, for the rows of one tile and a matrix of one slab."""
    input_bytes = INPUT_BYTES[encoding]
    for panel in range(outputs // LANES):
        start = matrix + panel * inputs * input_bytes
        target, right = Strided(out.address + panel * LANES * 4, out.stride), Strided(start, input_bytes)
        prefetch = Prefetch((start, start, start, start), _LOOKAHEAD, CACHE_LINE)
        multiply_narrow_tile(Tile(rows, 1, 1, inputs, target, x, right, encoding, add, prefetch))
