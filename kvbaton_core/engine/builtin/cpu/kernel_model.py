"""The Python side of the kernels: packs the weights, describes each batch and starts the threads."""

from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from itertools import accumulate
from typing import Any

import numpy as np

from kvbaton_core.engine.builtin.adapters import Update
from kvbaton_core.engine.builtin.config import ModelConfig
from kvbaton_core.engine.builtin.cpu.adapters import (
    NO_ADAPTERS,
    PackedAdapter,
    add_updates,
    describe_adapters,
    pack_adapter,
)
from kvbaton_core.engine.builtin.cpu.forward import run_pass
from kvbaton_core.engine.builtin.cpu.jit import compile_address, compile_entry
from kvbaton_core.engine.builtin.cpu.layout import (
    BLOCK_QUERIES,
    CHUNK,
    Batch,
    Floats,
    Ints,
    Pages,
    Parameters,
    Rounded,
    Shorts,
    Workspace,
)
from kvbaton_core.engine.builtin.cpu.packing import MATRIX, PackedMatrix, Packer
from kvbaton_core.engine.builtin.cpu.support import LANES
from kvbaton_core.engine.builtin.cpu.team import new_team
from kvbaton_core.engine.builtin.cpu.tile import CACHE_LINE, STREAMS
from kvbaton_core.engine.builtin.host_cache import HostCache
from kvbaton_core.engine.builtin.model import Span
from kvbaton_core.engine.builtin.weights import StoredWeights
from kvbaton_core.kv.buffers import aligned_bytes
from kvbaton_core.tensor_files import Stored, widen

_Row = tuple[int, int, int]
"""A token, its position, and the start of its page table."""
_STAGGER = STREAMS * LANES
"""Added to wide rows of outputs, or a tile's columns would fall in the same few sets of the cache in every row."""


class KernelModel:
    """Runs one `forward` at a time. Separate instances share nothing but their machine code.

    If the cache is in bfloat16, so are the operands of every product, or in 8 bits where the weights are.
    """

    def __init__(
        self, config: ModelConfig, weights: StoredWeights, cache: HostCache, threads: int = 1, int8: bool = False
    ) -> None:
        self._config = config
        self._threads = threads
        self._dots = cache.dtype == "bfloat16"
        self._helpers = ThreadPoolExecutor(threads, "kvbaton-kernels")  # starts no thread until it is given work
        self._pages = Pages(cache.keys, cache.values)
        self._block_size = cache.block_size
        self._block_tokens = max(1, BLOCK_QUERIES * config.kv_heads // config.heads)
        self._frequencies = np.array(config.rope_frequencies, np.float32)

        # The largest tensors go first, while there is most memory free to hold one twice.
        packer = Packer(int8, self._dots)
        self._embeddings = packer.pack(weights.embeddings())
        self._head = self._embeddings if (head := weights.head()) is None else packer.pack(head)
        del head
        self._parameters, self._matrices = _load_layers(config, weights, packer, self._head)

        self._work = self._new_workspace(rows=1, context=1)
        _, batch = self._describe([Span([0], start=0, pages=[0], wants_logits=True)])
        self._run_pass = compile_entry(run_pass, (self._parameters, self._pages, batch, self._work, new_team(1)))

    def pack_adapter(self, updates: Iterable[Update]) -> PackedAdapter:
        kernel = compile_address(add_updates, (NO_ADAPTERS, self._work, 0, 0, 0))
        return pack_adapter(updates, self._config.layers, self._dots, kernel)

    def forward(self, spans: list[Span]) -> Floats:
        tokens, batch = self._describe(spans)
        context = max(span.start + len(span.tokens) for span in spans)
        rows_held, context_held = len(self._work.hidden), self._work.scores.shape[2] - LANES
        if len(tokens) > rows_held or context > context_held:
            self._work = self._new_workspace(max(len(tokens), rows_held), max(context, context_held))
        self._embeddings.copy_rows(tokens, self._work.hidden[: len(tokens)])

        arguments = (self._parameters, self._pages, batch, self._work, new_team(self._threads))
        helping = [self._helpers.submit(self._run_pass, *arguments) for _ in range(self._threads - 1)]
        self._run_pass(*arguments)
        for helper in helping:
            helper.result()
        return batch.logits[:, : self._config.vocab_size]

    def _describe(self, spans: list[Span]) -> tuple[Ints, Batch]:
        """Returns the token of each row, and the rest of what the pass needs to know about the rows."""
        tables: list[int] = []
        wanted: list[list[_Row]] = []
        others: list[list[_Row]] = []
        adapters: dict[int, PackedAdapter] = {}  # by the start of the span's page table
        for span in spans:
            if span.start < 0 or span.start + len(span.tokens) > len(span.pages) * self._block_size:
                raise ValueError(f"{len(span.tokens)} tokens from {span.start} do not fit {len(span.pages)} pages")
            rows = [(token, position, len(tables)) for position, token in enumerate(span.tokens, span.start)]
            cut = len(rows) - span.logit_rows
            others += self._blocks(rows[:cut])
            wanted += self._blocks(rows[cut:])
            if span.adapter:
                adapters[len(tables)] = span.adapter
            tables += span.pages
        blocks = wanted + others
        tokens, positions, table_starts = np.array([row for block in blocks for row in block], np.int64).T.copy()
        # Compiled code checks no bounds.
        _check_range("token", tokens.tolist(), self._config.vocab_size)
        _check_range("page", tables, len(self._pages.keys))

        # The angle is rounded to float32, as `transformers` rounds it.
        angles = (positions.astype(np.float32)[:, None] * self._frequencies).astype(np.float64)
        return tokens, Batch(
            positions=positions,
            table_starts=table_starts,
            page_tables=np.array(tables, np.int64),
            block_starts=np.array([0, *accumulate(map(len, blocks))], np.int64),
            logit_blocks=len(wanted),
            cos=np.cos(angles).astype(np.float32),
            sin=np.sin(angles).astype(np.float32),
            logits=np.empty((sum(map(len, wanted)), self._head.outputs), np.float32),
            adapters=describe_adapters(list(map(adapters.get, table_starts.tolist()))) if adapters else NO_ADAPTERS,
        )

    def _blocks(self, rows: list[_Row]) -> list[list[_Row]]:
        return [rows[start : start + self._block_tokens] for start in range(0, len(rows), self._block_tokens)]

    def _new_workspace(self, rows: int, context: int) -> Workspace:
        config = self._config
        group = config.heads // config.kv_heads
        # Rounded up so that it seldom grows, then lengthened so that its rows do not compete for one set of the cache.
        positions = max(CHUNK, 1 << (context - 1).bit_length()) + LANES
        queries, dims = self._block_tokens * group, -(-config.head_dim // CHUNK) * CHUNK
        inputs = max(config.hidden_size, config.heads * config.head_dim, config.mlp_size)
        shapes = (
            (rows, inputs + 2 * LANES),
            (self._threads, queries, positions + dims + LANES),
            (self._threads, CHUNK * dims),
        )
        return Workspace(
            hidden=_floats(rows, config.hidden_size),
            normed=_floats(rows, config.hidden_size),
            qkv=_floats(rows, (config.heads + 2 * config.kv_heads) * config.head_dim + _STAGGER),
            queries=_floats(config.kv_heads, rows, group, config.head_dim),
            attended=_floats(rows, config.heads * config.head_dim),
            gate_up=_floats(rows, 2 * config.mlp_size + _STAGGER),
            scores=_floats(self._threads, queries, positions),
            mixed=_floats(self._threads, queries, dims),
            rounded=Rounded(*map(_shorts, shapes)) if self._dots else None,
        )


def _load_layers(
    config: ModelConfig, weights: StoredWeights, packer: Packer, head: PackedMatrix
) -> tuple[Parameters, dict[str, list[PackedMatrix]]]:
    """Packs every layer. Returns the parameters, and the matrices that own the memory to which they point."""
    matrices: dict[str, list[PackedMatrix]] = defaultdict(list)
    vectors: dict[str, list[Floats]] = defaultdict(list)
    for index in range(config.layers):
        layer = weights.layer(index)
        for field in fields(layer):
            tensor: Stored | None = getattr(layer, field.name)
            if tensor is not None and tensor.ndim == 2:
                matrices[field.name].append(packer.pack(tensor))
            else:
                vectors[field.name].append(_widened(tensor))
        del layer, tensor  # or two layers would be in memory while the next is read
    matrices["qkv"].append(head)
    vectors["attention_norm"].append(_widened(weights.final_norm()))

    arrays: dict[str, Any] = {name: np.stack(rows) for name, rows in vectors.items()}
    arrays |= {name: np.array([each.describe() for each in packed], MATRIX) for name, packed in matrices.items()}
    return Parameters(windows=np.array(config.windows, np.int64), norm_eps=config.norm_eps, **arrays), matrices


def _widened(vector: Stored | None) -> Floats:
    return np.empty(0, np.float32) if vector is None else widen(vector)


def _floats(*shape: int) -> Floats:
    return aligned_bytes(4 * int(np.prod(shape)), CACHE_LINE).view(np.float32).reshape(shape)


def _shorts(shape: tuple[int, ...]) -> Shorts:
    return aligned_bytes(2 * int(np.prod(shape)), CACHE_LINE).view(np.int16).reshape(shape)


def _check_range(name: str, values: list[int], limit: int) -> None:
    for value in (min(values), max(values)):
        if not 0 <= value < limit:
            raise ValueError(f"{name} {value} is outside 0 to {limit - 1}")
