"""Fits embedding workers to the machine: device, dtype, threads and batch size. It refuses what cannot fit."""

from typing import Any

from kvbaton.cluster.sizing.common import GPU_SHARE, MemoryBudget, Sizing, gpu_fraction, value_bytes, workers_per_gpu
from kvbaton.cluster.sizing.machine import Machine
from kvbaton_core.checkpoint import stored_dtype
from kvbaton_core.embeddings.options import EmbeddingOptions
from kvbaton_core.errors import SetupError
from kvbaton_core.settings import Settings
from kvbaton_core.sizes import size

_WORKER_OVERHEAD = 700_000_000  # Python, torch and sentence-transformers
_CPU_STEP_TOKENS, _GPU_STEP_TOKENS = 512, 16_384


def size_embedding_workers(settings: Settings, config: dict[str, Any], weight_bytes: int, machine: Machine) -> Sizing:
    """`weight_bytes` is the size of the weights as they are stored."""
    workers, on_gpu, stored_as = sum(settings.pools.values()), bool(machine.gpu_memory), stored_dtype(config)
    dtype = settings.dtype if settings.dtype != "auto" else (on_gpu and stored_as) or "float32"
    copies = 2 if dtype == "float32" and not on_gpu else 1  # the second is packed for oneDNN
    step_tokens = settings.step_tokens or (_GPU_STEP_TOKENS if on_gpu else _CPU_STEP_TOKENS)
    values = copies * weight_bytes // value_bytes(stored_as or "float32") + step_tokens * _values_per_token(config)
    needed = values * value_bytes(dtype) + _WORKER_OVERHEAD
    if on_gpu:
        sharers = workers_per_gpu(settings, machine)
        budget = MemoryBudget("GPU memory", sharers, needed, 0, int(min(machine.gpu_memory) * GPU_SHARE))
    else:
        budget = MemoryBudget.of_host(settings, machine, workers, needed)
    if budget.spare < 0:
        raise SetupError(
            f"too little {budget.kind}: the embedding workers need {budget.workers} x {size(needed)}, and "
            f"{size(max(0, budget.available - budget.shared))} is available; "
            "use a smaller model, fewer workers or a lower step_tokens"
        )
    options = EmbeddingOptions(
        device="cuda" if on_gpu else "cpu",
        dtype=dtype,
        threads=settings.threads or max(1, machine.cores // workers),
        step_tokens=step_tokens,
    )
    summary = f"sentence-transformers on {options.device}, {dtype}, batches of {options.step_tokens:,} tokens"
    return Sizing(
        options, gpu_fraction(budget.workers) if on_gpu else 0, summary, _WORKER_OVERHEAD if on_gpu else needed
    )


def _values_per_token(config: dict[str, Any]) -> int:
    """Returns about the most activations that a layer holds at once, which is in a gated MLP."""
    return int(3 * (config.get("intermediate_size") or 0) + 4 * (config.get("hidden_size") or 0))
