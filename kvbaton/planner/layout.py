"""A kind of worker, and a cluster made of such workers."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple, Self

from kvbaton.planner.cost import LinkCost, StepCost
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.settings import PlacementMode, Speedups

CELL_WORKERS = 24
_PLAIN = Speedups()


@dataclass(frozen=True, slots=True)
class Tiers:
    """The KV tiers under the workers' caches. A size of 0 leaves one out, and it is false if it has neither."""

    host_bytes: int = 0
    """On each host."""
    store_bytes: int = 0
    host_bytes_per_second: float = 4e9
    """For each device: four threads that copy and check about 1 GB/s each."""
    store_bytes_per_second: float = 10e9
    """For all the workers together: a few NVMe drives, or a file system on a link of 100 Gb/s."""
    devices_per_host: int = 8

    def __bool__(self) -> bool:
        return bool(self.host_bytes or self.store_bytes)


class Parallelism(NamedTuple):
    """How a worker spreads the model over its devices."""

    tensor: int = 1
    data: int = 1
    """Replicas of attention, which share the experts."""
    expert: int = 1
    """The groups of devices that hold different experts."""

    @property
    def devices(self) -> int:
        return self.tensor * self.data

    def __str__(self) -> str:
        return " ".join(f"{name}{size}" for name, size in zip(("TP", "DP", "EP"), self, strict=True) if size > 1)


class ErrorBand(NamedTuple):
    """The relative error in TPOT that two in three measured runs stayed within, on models that were not fitted."""

    colocated: float
    split: float


_NO_TIERS = Tiers()
_PROFILED = ErrorBand(0.1, 0.1)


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
    tiers: Tiers = _NO_TIERS
    """The same for every kind in a layout."""
    replicas: int = 1
    """Of attention. They are simulated as one worker, with one pool of pages."""
    expert_ranks: int = 1
    copies_kv_heads: bool = False
    """Whether it has more ranks than the model has KV heads. MLA does not count."""
    unservable: str | None = None
    """Why `kvbaton serve` cannot run such a worker."""
    error_band: ErrorBand = _PROFILED

    @property
    def name(self) -> str:
        return f"{self.device} 8-bit" if self.speedups.weight_bits else self.device

    @property
    def devices(self) -> int:
        return self.kv_format.ranks

    @property
    def parallelism(self) -> Parallelism:
        return Parallelism(self.devices // self.replicas, self.replicas, self.expert_ranks)

    @property
    def context(self) -> int:
        return min(self.max_context, self.kv_tokens)

    @property
    def streams_use_budget(self) -> bool:
        """Whether decode tokens count against `step_tokens`, as in vLLM and not in the built-in engine."""
        return self.kv_format.engine == "vllm"

    @property
    def can_save(self) -> bool:
        """Whether tiers can keep its KV: it must be movable, and all in pages of full attention."""
        return self.kv_format.page_bytes > 1 and not (self.kv_format.window_tokens or self.kv_format.state_bytes)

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
    def workers(self) -> int:
        return self.prefill + self.decode

    @property
    def is_uniform(self) -> bool:
        """Whether its settings let a worker change pools. Those of a split layout leave drafts to the decode pool."""
        kind = self.decode_kind
        has_own_drafts = self.is_split and kind.speedups.draft_tokens and not kind.kv_format.state_bytes
        return self.prefill_kind == kind and not has_own_drafts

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

    @property
    def tiers(self) -> Tiers:
        return self.decode_kind.tiers

    @property
    def hosts(self) -> int:
        """The hosts that the workers fill. A worker that fits on one is never spread over two."""
        per_host = self.tiers.devices_per_host

        def share(kind: WorkerKind) -> Fraction:
            fitting = per_host // kind.devices
            return Fraction(1, fitting) if fitting else Fraction(math.ceil(kind.devices / per_host))

        return math.ceil(self.prefill * share(self.prefill_kind) + self.decode * share(self.decode_kind))

    @property
    def unservable(self) -> str | None:
        """Why `kvbaton serve` cannot run this layout, or None if it can."""
        prefill, decode = self.prefill_kind, self.decode_kind
        if prefill.copies_kv_heads and decode.devices < prefill.devices:
            return "vLLM cannot pull KV into fewer ranks from a worker with more ranks than KV heads"
        has_copies = prefill.copies_kv_heads or decode.copies_kv_heads
        if decode.kv_format.state_bytes and has_copies and prefill.devices != decode.devices:
            return "vLLM fits a page to a rank's state, so with more ranks than KV heads the pools' pages differ"
        return (
            prefill.unservable
            or decode.unservable
            or (prefill.kv_format.mismatch(decode.kv_format) if self.is_split else None)
        )

    @property
    def error(self) -> float:
        """The error band of its predictions, as a share."""
        band = self.decode_kind.error_band
        return band.split if self.is_split else band.colocated

    def with_tiers(self, tiers: Tiers) -> Self:
        prefill_kind, decode_kind = (replace(kind, tiers=tiers) for kind in (self.prefill_kind, self.decode_kind))
        return replace(self, prefill_kind=prefill_kind, decode_kind=decode_kind)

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
        # The smaller pool shrinks to whole workers, as far as that leaves the other at most three times the size.
        fewest = min(self.prefill or self.decode, self.decode)
        shrink = max(fewest / max(1, round(fewest / shrink)), shrink / 3)
        prefill, decode = (size and max(1, round(size / shrink)) for size in (self.prefill, self.decode))
        copies = min(self.prefill / prefill if prefill else math.inf, self.decode / decode)
        cell, tiers = self.resized(prefill, decode), self.tiers
        if tiers.store_bytes:
            size, speed = math.ceil(tiers.store_bytes / copies), tiers.store_bytes_per_second / copies
            cell = cell.with_tiers(replace(tiers, store_bytes=size, store_bytes_per_second=speed))
        return cell, copies
