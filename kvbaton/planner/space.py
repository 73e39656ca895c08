"""The layouts that are worth considering."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, product

from kvbaton.planner.layout import CELL_WORKERS, Layout, WorkerKind
from kvbaton_core.settings import MOST_WORKERS, Settings

_LEAST_STEP, _LEAST_SHARED_STEP, _MOST_STEP = 8, 256, 8192
_MOST_RATIOS = 1024  # that are looked at, of those that a budget allows
_USUAL_GROWTH = Settings.model_construct().paced_growth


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
    """Returns the kinds for prefill and for decode that can pass KV to each other.

    No setting rounds the weights of the prefill pool alone.
    """
    return [
        (first, second)
        for first, second in product(kinds, kinds)
        if not first.kv_format.mismatch(second.kv_format)
        and first.speedups.weight_bits in (None, second.speedups.weight_bits)
    ]


def ratios(prefill_kind: WorkerKind, decode_kind: WorkerKind, budget: Budget) -> list[Layout]:
    """Returns every way to spend the budget or, if those are many, as many as a simulated cell can tell apart."""
    most, by_decode = budget.workers(prefill_kind), {}
    for prefill in range(1, most + 1, 1 + most // _MOST_RATIOS):
        if decode := budget.workers(decode_kind, beside=Layout(prefill, 0, prefill_kind, decode_kind)):
            by_decode[decode] = Layout(prefill, decode, prefill_kind, decode_kind)  # the last has the most prefill
    if len(by_decode) < CELL_WORKERS:
        return list(by_decode.values())

    def share(layout: Layout) -> int:
        return round(CELL_WORKERS * layout.prefill / most)

    def devices_in_cells(layout: Layout) -> float:
        cell, copies = layout.cell()
        return cell.devices * copies

    return [max(alike, key=devices_in_cells) for _, alike in groupby(by_decode.values(), share)]


def paced(layout: Layout) -> Layout:
    """Returns the layout with the paced prefill chunks of a default `kvbaton serve`. A split one gets `auto` too."""
    prefill, decode = (replace(kind, gap_growth=_USUAL_GROWTH) for kind in (layout.prefill_kind, layout.decode_kind))
    return Layout(layout.prefill, layout.decode, prefill, decode, "auto" if layout.is_split else "colocated")


def spending(family: Layout, budget: Budget) -> list[Layout]:
    """Returns the layouts of the family's kinds that spend the budget."""
    if family.is_split:
        return ratios(family.prefill_kind, family.decode_kind, budget)
    return [family.resized(0, workers)] if (workers := budget.workers(family.decode_kind)) else []


def cost(layout: Layout) -> float:
    """Returns the layout's price for an hour or, with no prices, its devices."""
    return layout.price or layout.devices


def next_chunk(layout: Layout, smaller: bool) -> list[Layout]:
    """Returns the same colocated workers with the next prefill chunk size, if there is one."""
    kind = layout.decode_kind
    size = kind.step_tokens // 2 if smaller else kind.step_tokens * 4
    # vLLM's limit covers the streams too, so it cannot go as low.
    least = _LEAST_SHARED_STEP if kind.streams_use_budget else _LEAST_STEP
    is_allowed = size >= least * kind.replicas if smaller else size <= _MOST_STEP * kind.replicas
    return [Layout.colocated(layout.decode, replace(kind, step_tokens=size))] if is_allowed else []
