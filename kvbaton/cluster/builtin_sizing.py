"""Fits built-in workers to the machine: device, dtype, threads and KV budget. It refuses what cannot fit."""

from kvbaton.cluster.machine import Machine
from kvbaton.cluster.sizing import (
    CLUSTER_OVERHEAD,
    GPU_SHARE,
    MemoryBudget,
    Sizing,
    gpu_fraction,
    value_bytes,
    workers_per_gpu,
)
from kvbaton_core.engine.builtin.config import ModelConfig
from kvbaton_core.engine.builtin.cpu.support import why_not_kernels
from kvbaton_core.engine.options import BuiltinOptions
from kvbaton_core.errors import SetupError
from kvbaton_core.settings import Settings

_WORKER_OVERHEAD = 500_000_000  # Python, torch and a step's activations
_BLOCK_SIZE = 16
_CPU_KV_TOKENS = 32_768
_LEAST_KV_TOKENS = 1_024
_VLLM_SETTINGS = ("prefill_gpus", "decode_gpus", "vllm_args", "prefill_vllm_args", "decode_vllm_args")


def size_builtin_workers(settings: Settings, config: ModelConfig, machine: Machine) -> Sizing:
    if given := [name for name in _VLLM_SETTINGS if getattr(settings, name)]:
        raise SetupError(f"{given[0]} is set, but the engine is builtin; add --engine vllm")
    workers, on_gpu, block_size = (
        sum(settings.pools.values()),
        bool(machine.gpu_memory),
        settings.block_size or _BLOCK_SIZE,
    )
    dtype = settings.dtype if settings.dtype != "auto" else config.weights_dtype if on_gpu else "float32"
    wants_kernels = settings.kernels and not on_gpu and dtype == "float32"
    obstacle = why_not_kernels(config, block_size) if wants_kernels else None
    kernels = wants_kernels and obstacle is None
    weights = config.parameter_count * value_bytes(config.weights_dtype if kernels else dtype)
    token_bytes = config.kv_values_per_token * value_bytes(dtype)

    if on_gpu:
        available = int(min(machine.gpu_memory) * GPU_SHARE)
        budget = MemoryBudget("GPU memory", workers_per_gpu(settings, machine), weights, 0, available)
        default_kv = budget.spare
    else:
        budget = MemoryBudget("memory", workers, weights + _WORKER_OVERHEAD, CLUSTER_OVERHEAD, machine.free_memory)
        default_kv = min(_CPU_KV_TOKENS * token_bytes, budget.spare // 2)
    least_kv = max(block_size, min(_LEAST_KV_TOKENS, config.max_context)) * token_bytes
    kv_bytes = settings.kv_cache or max(default_kv, least_kv)
    budget.check(weights, kv_bytes)

    page_bytes = block_size * token_bytes
    if kv_bytes < page_bytes:
        raise SetupError(f"kv_cache is {kv_bytes:d} bytes, but one page takes {page_bytes}; write a size such as 2GB")
    options = BuiltinOptions(
        page_count=kv_bytes // page_bytes,
        block_size=block_size,
        step_tokens=settings.step_tokens or (2048 if on_gpu else 256),
        device="cuda" if on_gpu else "cpu",
        dtype=dtype,
        threads=settings.threads or max(1, machine.cores // workers),
        kernels=kernels,
    )
    return Sizing(options, gpu_fraction(budget.workers) if on_gpu else 0, _summary(options, obstacle))


def _summary(options: BuiltinOptions, why_no_kernels: str | None) -> str:
    runs_on = "CPU kernels" if options.kernels else f"PyTorch on {options.device}"
    if why_no_kernels:
        runs_on += f" (no kernels: {why_no_kernels})"
    return f"{runs_on}, {options.dtype}, KV for {options.page_count * options.block_size:,} tokens"
