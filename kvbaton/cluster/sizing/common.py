"""The memory and GPU arithmetic that sizing shares between the engines."""

import math
from dataclasses import dataclass

from kvbaton.cluster.sizing.machine import Machine
from kvbaton_core.embeddings.options import EmbeddingOptions
from kvbaton_core.engine.options import BuiltinOptions, VllmOptions
from kvbaton_core.errors import SetupError
from kvbaton_core.settings import Settings
from kvbaton_core.sizes import size

_CLUSTER_OVERHEAD = 1_000_000_000  # Ray, the router and this process
GPU_SHARE = 0.85  # the rest is for CUDA itself, and for activations that were not foreseen


@dataclass(frozen=True, slots=True)
class Sizing:
    """The engine options and GPU share of each worker in one pool."""

    options: BuiltinOptions | VllmOptions | EmbeddingOptions
    gpus_per_worker: float
    summary: str
    memory: int = 0
    """The least of the host's memory that one worker needs."""
    extra_kv: int = 0
    """What its KV cache takes of that memory beyond the least, because there was room."""


def value_bytes(dtype: str) -> int:
    return 4 if dtype == "float32" else 2


def workers_per_gpu(settings: Settings, machine: Machine) -> int:
    return machine.workers_per_gpu or math.ceil(sum(settings.pools.values()) / len(machine.gpu_memory))


def gpu_fraction(sharers: int) -> float:
    """Returns each worker's share of a GPU, rounded down to Ray's ten-thousandths so that the last one fits."""
    return math.floor(10_000 / sharers) / 10_000


@dataclass(frozen=True, slots=True)
class MemoryBudget:
    """One memory, and the workers that share it."""

    kind: str
    workers: int
    per_worker: int
    shared: int
    available: int
    tier: int = 0
    """The size of the KV tier in this memory."""

    @classmethod
    def of_host(cls, settings: Settings, machine: Machine, workers: int, per_worker: int) -> "MemoryBudget":
        return cls("memory", workers, per_worker, _CLUSTER_OVERHEAD, machine.free_memory, settings.kv_host_cache or 0)

    @property
    def spare(self) -> int:
        """The bytes that each worker could spend on KV."""
        return (self.available - self.shared - self.tier) // self.workers - self.per_worker

    def check(self, weights: int, kv_bytes: int) -> None:
        if (needed := self._needed(kv_bytes)) > self.available:
            raise SetupError(
                f"too little {self.kind}: {needed / 1e9:.1f} GB is needed ({self.workers} x {weights / 1e9:.1f} GB of "
                f"weights, {self.workers} x {kv_bytes / 1e9:.1f} GB of KV cache) and {self.available / 1e9:.1f} GB is "
                "available; use a smaller model, fewer workers or a smaller --kv-cache"
            )
        self.check_tier(kv_bytes)

    def check_tier(self, kv_bytes: int) -> None:
        if self.tier > (left := max(0, self.available - self._needed(kv_bytes))):
            raise SetupError(
                f"too little memory: kv_host_cache is {size(self.tier)}, and the workers leave {size(left)} of the "
                f"{size(self.available)} that is available; lower it, or use kv_store"
            )

    def _needed(self, kv_bytes: int) -> int:
        return self.shared + self.workers * (self.per_worker + kv_bytes)
