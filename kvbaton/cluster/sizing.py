"""Fits the workers to the machine: device, dtype, threads and KV budget. It refuses a cluster that cannot fit."""

import math
from dataclasses import dataclass

from kvbaton.cluster.machine import Machine
from kvbaton_core.engine.builtin.config import ModelConfig
from kvbaton_core.engine.builtin.cpu.support import why_not_kernels
from kvbaton_core.engine.options import EngineOptions
from kvbaton_core.errors import SetupError
from kvbaton_core.settings import Settings

_WORKER_OVERHEAD = 500_000_000  # Python, torch and a step's activations
_CLUSTER_OVERHEAD = 1_200_000_000  # Ray, the router and this process
_GPU_SHARE = 0.85  # the rest is for activations and CUDA itself
_CPU_KV_TOKENS = 32_768
_LEAST_KV_TOKENS = 1_024


@dataclass(frozen=True, slots=True)
class Sizing:
    options: EngineOptions
    gpus_per_worker: float
    why_not_kernels: str | None
    """Set when a CPU runs the slower PyTorch path without having been asked to."""


def value_bytes(dtype: str) -> int:
    return 4 if dtype == "float32" else 2


def size_workers(settings: Settings, config: ModelConfig, machine: Machine) -> Sizing:
    workers, gpus = settings.prefill + settings.decode, len(machine.gpu_memory)
    dtype = settings.dtype if settings.dtype != "auto" else config.weights_dtype if gpus else "float32"
    wants_kernels = settings.kernels and not gpus and dtype == "float32"
    obstacle = why_not_kernels(config, settings.block_size) if wants_kernels else None
    kernels = wants_kernels and obstacle is None
    weights = config.parameter_count * value_bytes(config.weights_dtype if kernels else dtype)
    token_bytes = config.kv_values_per_token * value_bytes(dtype)

    if gpus:
        sharers = math.ceil(workers / gpus)
        budget = _Budget("GPU memory", sharers, weights, 0, int(min(machine.gpu_memory) * _GPU_SHARE))
        default_kv = budget.spare
    else:
        sharers = workers
        budget = _Budget("memory", workers, weights + _WORKER_OVERHEAD, _CLUSTER_OVERHEAD, machine.free_memory)
        default_kv = min(_CPU_KV_TOKENS * token_bytes, budget.spare // 2)
    least_kv = max(settings.block_size, min(_LEAST_KV_TOKENS, config.max_context)) * token_bytes
    kv_bytes = settings.kv_cache or max(default_kv, least_kv)
    budget.check(weights, kv_bytes)

    page_bytes = settings.block_size * token_bytes
    if kv_bytes < page_bytes:
        raise SetupError(f"kv_cache is {kv_bytes:d} bytes, but one page takes {page_bytes}; write a size such as 2GB")
    options = EngineOptions(
        page_count=kv_bytes // page_bytes,
        block_size=settings.block_size,
        step_tokens=settings.step_tokens or (2048 if gpus else 256),
        device="cuda" if gpus else "cpu",
        dtype=dtype,
        threads=settings.threads or max(1, machine.cores // workers),
        kernels=kernels,
    )
    # Ray counts in ten-thousandths, and rounding up would leave the last worker without room.
    return Sizing(options, math.floor(10_000 / sharers) / 10_000 if gpus else 0, obstacle)


@dataclass(frozen=True, slots=True)
class _Budget:
    """One memory, and the workers that share it."""

    kind: str
    workers: int
    per_worker: int
    shared: int
    available: int

    @property
    def spare(self) -> int:
        """What each worker could spend on KV."""
        return (self.available - self.shared) // self.workers - self.per_worker

    def check(self, weights: int, kv_bytes: int) -> None:
        if kv_bytes > self.spare:
            needed = self.shared + self.workers * (self.per_worker + kv_bytes)
            raise SetupError(
                f"too little {self.kind}: {needed / 1e9:.1f} GB is needed ({self.workers} x {weights / 1e9:.1f} GB of "
                f"weights, {self.workers} x {kv_bytes / 1e9:.1f} GB of KV cache) and {self.available / 1e9:.1f} GB is "
                "available; use a smaller model, fewer workers or a smaller --kv-cache"
            )
