"""The steps between the products, each of which works on one token's row."""

import math

import numpy as np

from kvbaton_core.engine.builtin.cpu.jit import kernel
from kvbaton_core.engine.builtin.cpu.layout import Batch, Floats, Pages, Parameters, Workspace
from kvbaton_core.engine.builtin.cpu.support import LANES
from kvbaton_core.engine.builtin.cpu.vector import exp, lane_sum, load, scatter, splat, sqrt, store


@kernel
def normalize(out: Floats, x: Floats, start: int, weight: Floats, eps: float) -> None:
    """RMS norm of as many values from `start` on as there are weights."""
    squares = splat(0)
    for index in range(start, start + len(weight), LANES):
        squares = squares + load(x, index) * load(x, index)
    scale = splat(1) / sqrt(lane_sum(squares) / splat(len(weight)) + splat(eps))
    for index in range(0, len(weight), LANES):
        store(out, start + index, load(x, start + index) * scale * load(weight, index))


@kernel
def add_bias(x: Floats, bias: Floats) -> None:
    for index in range(0, len(bias), LANES):
        store(x, index, load(x, index) + load(bias, index))


@kernel
def activate(gate_up: Floats, size: int) -> None:
    """Replaces the gate with silu(gate) * up."""
    for index in range(0, size, LANES):
        gate = load(gate_up, index)
        store(gate_up, index, gate / (splat(1) + exp(splat(0) - gate)) * load(gate_up, size + index))


@kernel
def place_heads(model: Parameters, pages: Pages, batch: Batch, work: Workspace, layer: int, row: int) -> None:
    """Finishes a token's queries, keys and values, and puts each where attention will read it."""
    kv_heads, _, group, head_dim = work.queries.shape
    heads, block_size = kv_heads * group, pages.values.shape[3]
    qkv, position = work.qkv[row], batch.positions[row]
    page, slot = batch.page_tables[batch.table_starts[row] + position // block_size], position % block_size

    add_bias(qkv, model.qkv_bias[layer])
    for head in range(heads + kv_heads):
        norm = model.query_norm[layer] if head < heads else model.key_norm[layer]
        if len(norm):
            normalize(qkv, qkv, head * head_dim, norm, model.norm_eps)
        _rotate(qkv, head * head_dim, batch.cos[row], batch.sin[row])

    scale = splat(1 / math.sqrt(head_dim))
    for head in range(heads):
        for dim in range(0, head_dim, LANES):
            store(work.queries, head // group, row, head % group, dim, load(qkv, head * head_dim + dim) * scale)
    for head in range(kv_heads):
        key, value = (heads + head) * head_dim, (heads + kv_heads + head) * head_dim
        for dim in range(0, head_dim, LANES):
            scatter(pages.keys, page, layer, head, dim, slot, block_size, load(qkv, key + dim))
            scatter(pages.values, page, layer, head, slot, dim, 1, load(qkv, value + dim))


@kernel
def _rotate(x: Floats, start: int, cos: Floats, sin: Floats) -> None:
    for pair in range(len(cos)):
        # Unsigned indices spare numba its check for negative ones, which would keep the loop from being vectorized.
        low, high = np.uint64(start + pair), np.uint64(start + len(cos) + pair)
        x[low], x[high] = x[low] * cos[pair] - x[high] * sin[pair], x[high] * cos[pair] + x[low] * sin[pair]
