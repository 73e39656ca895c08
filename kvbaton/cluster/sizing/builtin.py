"""Fits built-in workers to the machine: device, dtype, threads and KV budget. It refuses what cannot fit."""

from collections.abc import Sequence
from typing import Any

from kvbaton.cluster.sizing.common import GPU_SHARE, MemoryBudget, Sizing, gpu_fraction, value_bytes, workers_per_gpu
from kvbaton.cluster.sizing.machine import Machine
from kvbaton.cluster.sizing.tiers import check_tier_sizes
from kvbaton_core.engine.builtin.config import ModelConfig, parse_config
from kvbaton_core.engine.builtin.cpu.support import GROUP, GROUP_BYTES, KV_DTYPES, why_not_kernels
from kvbaton_core.engine.builtin.cuda.memory import working_bytes
from kvbaton_core.engine.options import BuiltinOptions
from kvbaton_core.errors import SetupError
from kvbaton_core.registry.interface import Role
from kvbaton_core.settings import Dtype, Settings

_WORKER_OVERHEAD = 500_000_000  # Python, torch and a step's activations
_BLOCK_SIZE = 16
_CPU_KV_TOKENS = 32_768
_LEAST_KV_TOKENS = 1_024
_VLLM_SETTINGS = ("prefill_gpus", "decode_gpus", "vllm_args", "prefill_vllm_args", "decode_vllm_args")


def choose_dtype(settings: Settings, machines: Sequence[Machine], raw_config: dict[str, Any]) -> Dtype:
    """Returns bfloat16 for `auto` where the CPU kernels gain by it, and otherwise the setting as it is.

    The choice holds for the whole cluster, since workers pair only if their KV has one dtype. Weights that were stored
    more finely are not rounded unless the user asks.
    """
    on_kernels = settings.engine == "builtin" and settings.kernels and not any(each.gpu_memory for each in machines)
    if settings.dtype != "auto" or not on_kernels or not all(each.has_bfloat16 for each in machines):
        return settings.dtype
    config = parse_config(raw_config)
    suits = config.weights_dtype == "bfloat16" and not why_not_kernels(config, settings.block_size or _BLOCK_SIZE)
    return "bfloat16" if suits else "auto"


def size_builtin_workers(settings: Settings, config: ModelConfig, machine: Machine, role: Role = "decode") -> Sizing:
    if given := [name for name in _VLLM_SETTINGS if getattr(settings, name)]:
        raise SetupError(f"{given[0]} is set, but the engine is builtin; add --engine vllm")
    workers, on_gpu = sum(settings.pools.values()), bool(machine.gpu_memory)
    block_size = settings.block_size or _BLOCK_SIZE
    dtype = settings.dtype if settings.dtype != "auto" else config.weights_dtype if on_gpu else "float32"
    wants_kernels = settings.kernels and (on_gpu or dtype in KV_DTYPES)
    problem = machine.triton_problem.replace("vLLM", "the engine") if on_gpu else why_not_kernels(config, block_size)
    unavailable_reason = problem if wants_kernels else None
    kernels = wants_kernels and not unavailable_reason
    speedups = settings.speedups(role)
    if speedups.weight_bits and (reason := _why_not_int8(settings, config, on_gpu, dtype, block_size)):
        raise SetupError(f"the built-in engine has 8-bit weights only in its CPU kernels, but {reason}")
    as_stored = kernels and not on_gpu and dtype == "float32"
    weights = _mean_weight_bytes(settings, config, config.weights_dtype if as_stored else dtype)
    kv_dtype = "float16" if speedups.kv_bits and dtype == "float32" else ""
    token_bytes = config.kv_values_per_token * value_bytes(kv_dtype or dtype)
    step_tokens = settings.step_tokens or (2048 if on_gpu else 256)

    page_bytes = block_size * token_bytes
    check_tier_sizes(settings, page_bytes, machine)

    if on_gpu:
        MemoryBudget.of_host(settings, machine, workers, _WORKER_OVERHEAD).check_tier(kv_bytes=0)
        sharers, memory = workers_per_gpu(settings, machine), min(machine.gpu_memory)
        working = working_bytes(config, value_bytes(dtype), step_tokens) if kernels else 0
        available = min(int(memory * GPU_SHARE), memory - sharers * working)
        budget = MemoryBudget("GPU memory", sharers, weights, 0, available)
        default_kv = budget.spare
    else:
        budget = MemoryBudget.of_host(settings, machine, workers, weights + _WORKER_OVERHEAD)
        default_kv = min(_CPU_KV_TOKENS * token_bytes, budget.spare // 2)
    least_kv = max(block_size, min(_LEAST_KV_TOKENS, config.max_context)) * token_bytes
    kv_bytes = settings.kv_cache or max(default_kv, least_kv)
    budget.check(weights, kv_bytes)

    if kv_bytes < page_bytes:
        raise SetupError(f"kv_cache is {kv_bytes:d} bytes, but one page takes {page_bytes}; write a size such as 2GB")
    options = BuiltinOptions(
        page_count=kv_bytes // page_bytes,
        block_size=block_size,
        step_tokens=step_tokens,
        device="cuda" if on_gpu else "cpu",
        dtype=dtype,
        threads=settings.threads or max(1, machine.cores // workers),
        kernels=kernels,
        kv_dtype=kv_dtype,
        int8=bool(speedups.weight_bits),
        draft_tokens=speedups.draft_tokens,
    )
    summary = _summary(options, unavailable_reason)
    if on_gpu:
        return Sizing(options, gpu_fraction(budget.workers), summary, _WORKER_OVERHEAD)
    needed_kv = settings.kv_cache or least_kv
    return Sizing(options, 0, summary, budget.per_worker + needed_kv, kv_bytes - needed_kv)


def _why_not_int8(settings: Settings, config: ModelConfig, on_gpu: bool, dtype: str, block_size: int) -> str | None:
    if on_gpu:
        return "this machine has a GPU; use --engine vllm"
    if not settings.kernels:
        return "kernels is false"
    if dtype not in KV_DTYPES:
        return f"those need the dtype {' or '.join(KV_DTYPES)}, not {dtype}"
    return why_not_kernels(config, block_size, int8=True)


def _mean_weight_bytes(settings: Settings, config: ModelConfig, dtype: str) -> int:
    """Returns the mean size of a worker's weights over both pools, since they share one memory."""
    sizes = [
        size * (GROUP_BYTES / GROUP if settings.speedups(role).weight_bits else value_bytes(dtype))
        for role, size in settings.pools.items()
    ]
    return int(config.parameter_count * sum(sizes) / sum(settings.pools.values()))


def _summary(options: BuiltinOptions, why_no_kernels: str | None) -> str:
    kernels = "CPU kernels" if options.device == "cpu" else "GPU kernels"
    runs_on = kernels if options.kernels else f"PyTorch on {options.device}"
    if why_no_kernels:
        runs_on += f" (no kernels: {why_no_kernels})"
    weights = "8-bit weights" if options.int8 else ""
    drafts = f"drafts of up to {options.draft_tokens} tokens" if options.draft_tokens else ""
    kv_cache = f"{options.kv_dtype} KV for {options.page_count * options.block_size:,} tokens".lstrip()
    return ", ".join(filter(None, [runs_on, options.dtype, weights, drafts, kv_cache]))
