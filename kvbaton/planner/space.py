"""The layouts that are worth considering."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

from kvbaton.planner.layout import CELL_WORKERS, Layout, WorkerKind
from kvbaton_core.settings import MOST_WORKERS

_LEAST_STEP, _LEAST_SHARED_STEP, _MOST_STEP = 8, 256, 8192


@dataclass(frozen=True, slots=True)
class Budget:
    devices: int | None = None
    price: float | None = None
    """Per hour."""

    def workers(self, kind: WorkerKind, beside: Layout | None = None) -> int:
        """Returns how many workers of the kind the budget pays for, after those in `beside`."""
        most: float = MOST_WORKERS
        if self.devices is not None:
            most = min(most, (self.devices - (beside.devices if beside else 0)) / kind.devices)
        if self.price is not None and kind.device_price:
            spent = (beside and beside.price) or 0.0
            most = min(most, (self.price - spent) / (kind.devices * kind.device_price))
        return max(0, math.floor(most + 1e-9))


def pairs(kinds: Sequence[WorkerKind]) -> list[tuple[WorkerKind, WorkerKind]]:
    """Returns the kinds of one size that can pass KV to each other.

    No setting rounds the weights of the prefill pool alone.
    """
    return [
        (first, second)
        for first, second in product(kinds, kinds)
        if first.devices == second.devices
        and not first.kv_format.mismatch(second.kv_format)
        and first.speedups.weight_bits in (None, second.speedups.weight_bits)
    ]


def ratios(prefill_kind: WorkerKind, decode_kind: WorkerKind, budget: Budget) -> list[Layout]:
    """Returns every way to spend the budget or, if those are many, as many as a simulated cell can tell apart."""
    layouts = []
    for prefill in range(1, budget.workers(prefill_kind) + 1):
        alone = Layout(prefill, 0, prefill_kind, decode_kind)
        if decode := budget.workers(decode_kind, beside=alone):
            layouts.append(alone.resized(prefill, decode))
    if len(layouts) < CELL_WORKERS:
        return layouts
    nearest: dict[tuple[int, int], tuple[float, Layout]] = {}
    for layout in layouts:
        cell, copies = layout.cell()
        if copies > nearest.get((cell.prefill, cell.decode), (0, None))[0]:
            nearest[cell.prefill, cell.decode] = copies, layout
    return sorted((layout for _, layout in nearest.values()), key=lambda layout: layout.prefill)


def next_chunk(layout: Layout, smaller: bool) -> list[Layout]:
    """Returns the same colocated workers with the next prefill chunk size, if there is one."""
    kind = layout.decode_kind
    size = kind.step_tokens // 2 if smaller else kind.step_tokens * 4
    # vLLM's limit covers the streams too, so it cannot go as low.
    least = _LEAST_SHARED_STEP if kind.streams_use_budget else _LEAST_STEP
    return [Layout.colocated(layout.decode, replace(kind, step_tokens=size))] if least <= size <= _MOST_STEP else []
