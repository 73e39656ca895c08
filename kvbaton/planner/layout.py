"""A kind of worker, and a cluster made of such workers."""

import math
from dataclasses import dataclass, replace
from typing import Self

from kvbaton.planner.cost import LinkCost, StepCost
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.settings import PlacementMode, Speedups

CELL_WORKERS = 24
_PLAIN = Speedups()


@dataclass(frozen=True, slots=True)
class WorkerKind:
    device: str
    cost: StepCost
    link: LinkCost
    """The link's cost in each direction."""
    kv_format: KvFormat
    kv_tokens: int
    max_context: int
    step_tokens: int
    device_price: float | None = None
    """Per hour."""
    request_seconds: float = 0.0
    """What the router adds to TTFT."""
    crowding: tuple[float, float] = (0.0, 0.0)
    """How much slower prefill and decode steps are while the other workers are busy too, as on a shared CPU."""
    max_running: int | None = None
    gap_growth: float = 0
    """The setting of that name, or 0 if prefill chunks are always of `step_tokens`."""
    speedups: Speedups = _PLAIN
    """The settings that its costs are for."""

    @property
    def name(self) -> str:
        return f"{self.device} 8-bit" if self.speedups.weight_bits else self.device

    @property
    def devices(self) -> int:
        return self.kv_format.ranks

    @property
    def context(self) -> int:
        return min(self.max_context, self.kv_tokens)

    @property
    def streams_use_budget(self) -> bool:
        """Whether decode tokens count against `step_tokens`, as in vLLM and not in the built-in engine."""
        return self.kv_format.engine == "vllm"

    @property
    def kv_bytes_per_token(self) -> float:
        return self.kv_format.page_bytes / self.kv_format.block_size


@dataclass(frozen=True, slots=True)
class Layout:
    """The size and worker kind of each pool. Colocated workers count as the decode pool."""

    prefill: int
    decode: int
    prefill_kind: WorkerKind
    decode_kind: WorkerKind
    placement: PlacementMode = "split"
    moves_roles: bool = False
    """Whether workers change role, in which case `prefill` and `decode` are the sizes at the start."""

    @classmethod
    def colocated(cls, workers: int, kind: WorkerKind) -> Self:
        return cls(0, workers, kind, kind, "colocated")

    @property
    def is_split(self) -> bool:
        return self.placement != "colocated"

    @property
    def devices(self) -> int:
        return self.prefill * self.prefill_kind.devices + self.decode * self.decode_kind.devices

    @property
    def price(self) -> float | None:
        prefill, decode = self.prefill_kind, self.decode_kind
        if prefill.device_price is None or decode.device_price is None:
            return None
        prefill_price = self.prefill * prefill.devices * prefill.device_price
        return prefill_price + self.decode * decode.devices * decode.device_price

    def resized(self, prefill: int, decode: int) -> Self:
        return replace(self, prefill=prefill, decode=decode)

    def cell(self, workers: int = CELL_WORKERS) -> tuple[Self, float]:
        """Returns a small cluster in the same proportions (a cell), and how many of those this one holds.

        Placing a request takes time for every worker, and a larger cluster needs more requests to settle. Cells that
        shared their workers would only do better, so the figure errs low.
        """
        shrink = (self.prefill + self.decode) / workers
        if shrink <= 1:
            return self, 1.0
        prefill, decode = (size and max(1, round(size / shrink)) for size in (self.prefill, self.decode))
        return self.resized(prefill, decode), min(self.prefill / prefill if prefill else math.inf, self.decode / decode)
