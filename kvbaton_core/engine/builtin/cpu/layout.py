"""The arguments of the compiled pass. Every size is a run-time value, so one compilation serves all models."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]
Shorts = NDArray[np.int16]
"""The bits of bfloat16, a type that numba lacks."""
Kv = NDArray[np.float32] | NDArray[np.uint16] | Shorts
"""The second holds the bits of float16. Each has a compilation of its own."""
Matrices = NDArray[np.void]
"""Records of the type `packing.MATRIX`."""

BLOCK_QUERIES = 48
"""Attention reads each page once for about this many queries."""
CHUNK = 64
"""The positions, or dims, in one tile of attention by dot products."""


class Parameters(NamedTuple):
    """The model's weights, each indexed by layer first. A bias or norm that the model lacks has rows of length 0."""

    attention_norm: Floats
    """Has one more row than there are layers: the final norm."""
    qkv: Matrices
    """Likewise: the last one is the head."""
    qkv_bias: Floats
    query_norm: Floats
    key_norm: Floats
    windows: Ints
    output: Matrices
    output_bias: Floats
    mlp_norm: Floats
    gate_up: Matrices
    down: Matrices
    norm_eps: float


class Pages(NamedTuple):
    """The arrays of `HostCache`."""

    keys: Kv
    values: Kv


class Adapters(NamedTuple):
    """The adapters of one pass."""

    kernel: int
    """The address of the code that applies them, or 0 if no row has one."""
    of_rows: Ints
    """Each row's index into `updates`, or -1."""
    updates: Ints
    """Each adapter's `PackedAdapter.updates`."""
    reduced: Floats
    """[row, rank]: a row's inputs times A."""


class Batch(NamedTuple):
    """One row for each token. The rows that want logits come first, so the last layer can stop after them."""

    positions: Ints
    table_starts: Ints
    """Where the pages of each row's sequence start in `page_tables`."""
    page_tables: Ints
    block_starts: Ints
    """Cuts the rows into runs of consecutive tokens that attend together."""
    logit_blocks: int
    """How many of the runs, from the first on, hold the rows that want logits."""
    cos: Floats
    sin: Floats
    logits: Floats
    adapters: Adapters


class Rounded(NamedTuple):
    """The operands of dot products."""

    rows: Shorts
    """The inputs of the next matrix product, from `round_row`."""
    attending: Shorts
    """[share, query of a block, dim or position]: the queries, and later their weights."""
    panels: Shorts
    """[share, value]: a chunk of keys or values."""


class Workspace(NamedTuple):
    hidden: Floats
    normed: Floats
    qkv: Floats
    queries: Floats
    """[KV head, row, query head of that KV head, dim], so that the queries for one page are evenly spaced."""
    attended: Floats
    gate_up: Floats
    scores: Floats
    """[share, query of a block, position]"""
    mixed: Floats
    """[share, query of a block, dim]"""
    rounded: Rounded | None
    """None for float32 arithmetic, which has a compilation of its own."""
