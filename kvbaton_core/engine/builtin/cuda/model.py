"""Runs the transformer with paged attention, and replays a decode step as one CUDA graph."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvbaton_core.engine.builtin.adapters import Update
from kvbaton_core.engine.builtin.config import ModelConfig
from kvbaton_core.engine.builtin.cuda.attention import PagedAttention
from kvbaton_core.engine.builtin.cuda.batch import ENOUGH_TILES, SHORT_SPAN, Batch, Plan, upload
from kvbaton_core.engine.builtin.cuda.memory import GRAPH_ROWS
from kvbaton_core.engine.builtin.kv_cache import KvCache
from kvbaton_core.engine.builtin.model import Span
from kvbaton_core.engine.builtin.torch_adapters import AdaptedRows, TorchAdapter, to_tensors
from kvbaton_core.engine.builtin.transformer import Transformer
from kvbaton_core.engine.builtin.weights import Weights
from kvbaton_core.kv.format import pages_for


class CudaModel:
    """A `Model` whose logits stay on the device. `forward` only queues the pass, and never waits for it."""

    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        cache: KvCache,
        graph_rows: tuple[int, ...] = GRAPH_ROWS,
        cuda: Any = torch.cuda,
    ) -> None:
        self._cache = cache
        self._transformer = Transformer(config, weights, _fused_rms_norm)
        self._attention = PagedAttention(config, cache, self._transformer.dtype)
        most_rows = max(graph_rows, default=0)
        longest_table = min(len(cache.keys), pages_for(config.max_context, cache.block_size))
        pages = torch.zeros(most_rows * longest_table, dtype=torch.int32, device=cache.device)
        self._hidden = pages.new_empty((most_rows, config.hidden_size), dtype=self._transformer.dtype)
        self._graphs: dict[int, tuple[Any, Batch]] = {}
        # All are captured now, before the hand-off has threads or streams. They share one pool of memory, which is
        # safe since none leaves anything there, and the largest goes first so that the others fit in its blocks.
        pool = cuda.graph_pool_handle()
        for rows in sorted(graph_rows, reverse=True):
            (padding := self._plan([])).pad(rows)
            inputs, graph = replace(padding.to(cache.device), pages=pages), cuda.CUDAGraph()
            self._run(inputs)  # loading a kernel or setting up cuBLAS is not allowed during a capture
            with cuda.graph(graph, pool, capture_error_mode="thread_local"):
                self._hidden[:rows].copy_(self._run(inputs))
            self._graphs[rows] = graph, inputs

    def warm_up(self) -> None:
        """Compiles the kernels for few tiles of a prompt and for many, which no graph uses. It writes to page 0."""
        for count in (SHORT_SPAN + 1, ENOUGH_TILES * max(self._attention.long_tile_rows, SHORT_SPAN)):
            self.forward([Span([0] * count, start=0, pages=[0] * count, wants_logits=True)])

    def pack_adapter(self, updates: Iterable[Update]) -> TorchAdapter:
        return to_tensors(updates, self._transformer.dtype, self._cache.device)

    def forward(self, spans: list[Span]) -> Tensor:
        plan, device = self._plan(spans), self._cache.device
        rows = min((rows for rows in self._graphs if rows >= len(plan.rows)), default=0)
        if any(span.adapter for span in spans):  # the graphs have only the base model's products
            hidden = self._run(plan.to(device), AdaptedRows(plan.spans))
        else:
            hidden = self._replay(plan, rows) if rows and not plan.long_tiles else self._run(plan.to(device))
        return self._transformer.logits(hidden.index_select(0, upload(plan.logit_rows, device, np.int64)))

    def _plan(self, spans: list[Span]) -> Plan:
        return Plan(spans, self._cache.block_size, self._attention.short_tile_rows, self._attention.long_tile_rows)

    def _run(self, batch: Batch, adapted: AdaptedRows | None = None) -> Tensor:
        tokens, positions = batch.rows[:, 0], batch.rows[:, 1]
        return self._transformer.hidden_states(tokens, positions, partial(self._attention, batch), adapted)

    def _replay(self, plan: Plan, rows: int) -> Tensor:
        graph, inputs = self._graphs[rows]
        plan.pad(rows)
        batch = plan.to(self._cache.device)
        inputs.rows.copy_(batch.rows)
        inputs.short_tiles.copy_(batch.short_tiles)
        inputs.pages[: len(batch.pages)].copy_(batch.pages)
        graph.replay()
        return self._hidden


def _fused_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.rms_norm(x, weight.shape, weight, eps)
