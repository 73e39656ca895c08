"""Attention for a whole step, read straight from the pages.

PyTorch's own paged kernel (`varlen_attn`) needs pages of 256 tokens, and keys that run along their last axis, so these
are in Triton. They keep the CPU's page layout, and so a GPU worker pairs with any other.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvbaton_core.engine.builtin.config import ModelConfig
from kvbaton_core.engine.builtin.cuda.batch import PIECES, Batch, Row, Tile
from kvbaton_core.engine.builtin.kv_cache import KvCache
from kvbaton_core.engine.builtin.transformer import Rotation

_ROW_WIDTH, _TILE_WIDTH = (tl.constexpr(len(kind._fields)) for kind in (Row, Tile))
_POSITION, _TABLE, _FIRST_PARTIAL, _PARTIALS = (
    tl.constexpr(Row._fields.index(name)) for name in ("position", "table", "first_partial", "partials")
)
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that a row that has seen no key yet subtracts no infinities
# Nearly float32's own precision, on the tensor cores. "ieee" spills kilobytes of registers, which take GPU memory.
_FLOAT32 = tl.constexpr("tf32x3")
_LEAST_SIDE = 16  # of a product on the tensor cores
_KEY_TILE_BYTES = 16 << 10  # with this, a program fits the 99 KB of shared memory that the smaller GPUs have


class PagedAttention:
    """Stores a layer's KV and attends to it, in at most four launches however many sequences there are."""

    def __init__(self, config: ModelConfig, cache: KvCache, dtype: torch.dtype) -> None:
        self._config = config
        self._cache = cache
        self._group = config.heads // config.kv_heads
        self._width = max(_LEAST_SIDE, triton.next_power_of_2(config.head_dim))
        fitting_keys = _KEY_TILE_BYTES // (self._width * dtype.itemsize)
        most_keys, queries_per_key = (32, 1) if dtype == torch.float32 else (64, 2)  # float32 takes three products
        self._keys_in_tile = max(_LEAST_SIDE, min(most_keys, fitting_keys))
        # A tile's queries are its rows times the heads that share a KV head, so each key is read once for them all.
        self._short_queries = max(_LEAST_SIDE, triton.next_power_of_2(self._group))
        self._long_queries = max(self._short_queries, queries_per_key * self._keys_in_tile)
        self.short_tile_rows = self._short_queries // self._group
        self.long_tile_rows = self._long_queries // self._group
        self._shape = {"KV_HEADS": config.kv_heads, "GROUP": self._group, "DIM": config.head_dim, "WIDTH": self._width}
        self._paging = {"BLOCK": cache.block_size, "PAGE_STRIDE": cache.keys.stride(0)}

    def __call__(
        self, batch: Batch, layer: int, query: Tensor, key: Tensor, value: Tensor, rotation: Rotation
    ) -> Tensor:
        config, kv = self._config, (self._cache.keys[0, layer], self._cache.values[0, layer])
        rotated, attended = query.new_empty(query.shape), query.new_empty(query.shape)
        _rotate_and_store[len(query), config.kv_heads](
            *(query, key, value, *rotation, rotated, *kv, batch.rows, batch.pages),
            *(query.stride(0), key.stride(0), value.stride(0)),
            LARGEST=torch.finfo(kv[0].dtype).max if kv[0].dtype != key.dtype else None,
            HEADS=triton.next_power_of_2(self._group),
            **self._shape,
            **self._paging,
        )

        def attend(tiles: Tensor, queries: int, out: Tensor, log_sums: Tensor | None) -> None:
            _attend[len(tiles), config.kv_heads](
                *(rotated, *kv, batch.rows, tiles, batch.pages, out, log_sums, config.windows[layer]),
                SCALE=math.log2(math.e) / math.sqrt(config.head_dim),
                QUERIES=queries,
                KEYS=self._keys_in_tile,
                **self._shape,
                **self._paging,
                num_warps=8 if queries >= 128 else 4,
                num_stages=3,
                enable_fp_fusion=True,
            )

        partials = query.new_empty((batch.partials, config.heads, config.head_dim), dtype=torch.float32)
        log_sums = partials.new_empty((batch.partials, config.heads))
        if len(batch.short_tiles):
            attend(batch.short_tiles, self._short_queries, partials, log_sums)
        if batch.merged_rows < len(query):
            attend(batch.long_tiles, self._long_queries, attended, None)
        elif len(batch.long_tiles):
            attend(batch.long_tiles, self._long_queries, partials, log_sums)
        if batch.merged_rows:
            _merge[batch.merged_rows, config.heads](
                partials, log_sums, batch.rows, attended, config.heads, config.head_dim, self._width, PIECES
            )
        return attended.flatten(1)


@triton.jit
def _rotate_and_store(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    rotated: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    pages: tl.tensor,
    query_stride: int,
    key_stride: int,
    value_stride: int,
    LARGEST: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
) -> None:
    """Rotates one row's queries and key for one KV head, and writes its key and value to their page."""
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    dim = tl.arange(0, WIDTH)
    in_head, partner = dim < DIM, (dim + DIM // 2) % DIM
    pair = row * (DIM // 2) + dim % (DIM // 2)
    cos = tl.load(cosines + pair).to(tl.float32)
    sin = tl.load(sines + pair).to(tl.float32) * tl.where(dim < DIM // 2, -1.0, 1.0)

    member = tl.arange(0, HEADS)[:, None]
    head, used = (kv_head * GROUP + member) * DIM, (member < GROUP) & in_head[None, :]
    query += row * query_stride + head
    turned = tl.load(query + dim[None, :], used) * cos[None, :] + tl.load(query + partner[None, :], used) * sin[None, :]
    tl.store(rotated + row * (KV_HEADS * GROUP * DIM) + head + dim[None, :], turned, used)

    position = tl.load(rows + row * _ROW_WIDTH + _POSITION)
    if position >= 0:
        key += row * key_stride + kv_head * DIM
        new_key = tl.load(key + dim, in_head) * cos + tl.load(key + partner, in_head) * sin
        new_value = tl.load(value + row * value_stride + kv_head * DIM + dim, in_head)
        if LARGEST is not None:
            new_key, new_value = tl.clamp(new_key, -LARGEST, LARGEST), tl.clamp(new_value, -LARGEST, LARGEST)
        page = tl.load(pages + tl.load(rows + row * _ROW_WIDTH + _TABLE) + position // BLOCK)
        place, slot = page.to(tl.int64) * PAGE_STRIDE + kv_head * (DIM * BLOCK), position % BLOCK
        tl.store(keys + place + dim * BLOCK + slot, new_key, in_head)
        tl.store(values + place + slot * DIM + dim, new_value, in_head)


@triton.jit
def _attend(
    rotated: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    tiles: tl.tensor,
    pages: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    window: int,
    SCALE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
) -> None:
    """Attends from one tile to its piece of one KV head, with a running softmax in base 2.

    With `log_sums`, the result is one of the row's partials. Without, the piece is the whole context.
    """
    tile, kv_head = tiles + tl.program_id(0) * _TILE_WIDTH, tl.program_id(1)
    first_row, row_count, piece, pieces = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)
    if row_count == 0:
        return
    start = tl.load(rows + first_row * _ROW_WIDTH + _POSITION)
    table = pages + tl.load(rows + first_row * _ROW_WIDTH + _TABLE)
    end = start + row_count

    dim, offset = tl.arange(0, WIDTH), tl.arange(0, QUERIES) // GROUP
    head = kv_head * GROUP + tl.arange(0, QUERIES) % GROUP
    in_tile, in_head = offset < row_count, dim < DIM
    used = in_tile[:, None] & in_head[None, :]
    place = (first_row + offset).to(tl.int64) * (KV_HEADS * GROUP) + head
    query = tl.load(rotated + place[:, None] * DIM + dim[None, :], used, 0.0)

    first_step, last_step = tl.maximum(0, start - window + 1) // KEYS, tl.cdiv(end, KEYS)
    steps = tl.cdiv(last_step - first_step, pieces)
    first_step += piece * steps
    best = tl.full([QUERIES], _NO_SCORE, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, WIDTH], tl.float32)
    for step in range(first_step, tl.minimum(first_step + steps, last_step)):
        position = step * KEYS + tl.arange(0, KEYS)
        page = tl.load(table + tl.minimum(position // BLOCK, (end - 1) // BLOCK))
        in_cache, slot = page.to(tl.int64) * PAGE_STRIDE + kv_head * (DIM * BLOCK), position % BLOCK
        # Slots past the end hold anything, NaN included. Their scores are replaced, and their values are not read.
        key = tl.load(keys + (in_cache + slot)[None, :] + dim[:, None] * BLOCK, in_head[:, None], 0.0)
        is_stored = (position < end)[:, None] & in_head[None, :]
        value = tl.load(values + (in_cache + slot * DIM)[:, None] + dim[None, :], is_stored, 0.0)

        scores = tl.dot(query, key.to(query.dtype), input_precision=_FLOAT32) * SCALE
        distance = (start + offset)[:, None] - position[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, kept = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        total = total * kept + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(query.dtype), value.to(query.dtype), mixed * kept[:, None], input_precision=_FLOAT32)
        best = new_best

    total = tl.maximum(total, 1.0)  # it is less only if the row saw no key in this piece
    if log_sums is not None:
        partial = tl.load(rows + (first_row + offset) * _ROW_WIDTH + _FIRST_PARTIAL, in_tile, 0) + piece
        place = partial.to(tl.int64) * (KV_HEADS * GROUP) + head
        tl.store(log_sums + place, best + tl.log2(total), in_tile)
    tl.store(out + place[:, None] * DIM + dim[None, :], mixed / total[:, None], used)


@triton.jit
def _merge(
    partials: tl.tensor,
    log_sums: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    MOST_PARTIALS: tl.constexpr,
) -> None:
    """Averages one row's partials for one head, each by its share of the softmax. A padding row gets zeros."""
    row, head = tl.program_id(0), tl.program_id(1)
    dim, piece = tl.arange(0, WIDTH), tl.arange(0, MOST_PARTIALS)
    exists = piece < tl.load(rows + row * _ROW_WIDTH + _PARTIALS)
    place = (tl.load(rows + row * _ROW_WIDTH + _FIRST_PARTIAL) + piece) * HEADS + head
    log_sum = tl.load(log_sums + place, exists, _NO_SCORE)
    shares = tl.exp2(log_sum - tl.max(log_sum, 0))
    results = tl.load(partials + place[:, None] * DIM + dim[None, :], exists[:, None] & (dim < DIM)[None, :], 0.0)
    merged = tl.sum(results * shares[:, None], 0) / tl.sum(shares, 0)
    tl.store(out + (row * HEADS + head) * DIM + dim, merged, dim < DIM)
