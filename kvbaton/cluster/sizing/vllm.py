"""Each pool's vLLM arguments and GPUs, from the settings and the machine. It refuses what cannot work."""

from typing import Any

from kvbaton.cluster.sizing.common import GPU_SHARE, MemoryBudget, Sizing, gpu_fraction, workers_per_gpu
from kvbaton.cluster.sizing.machine import Machine
from kvbaton_core.engine.options import VllmOptions
from kvbaton_core.errors import SetupError
from kvbaton_core.kv.format import ranks_divide
from kvbaton_core.kv_config import token_kv_bytes, why_not_whole_pages
from kvbaton_core.registry.interface import Role
from kvbaton_core.settings import Settings

INSTALL_VLLM = "run `make vllm` in the checkout, or install kvbaton with its extra: pip install '.[vllm]'"
_RANK_OVERHEAD = 1_000_000_000
_CPU_KV_BYTES = 2_000_000_000
_LEAST_KV_BYTES = 100_000_000
_LEAST_BLOCK_SIZE = 16
# With no GPU, 16-bit arithmetic is slow on most processors, and compiling takes minutes for little gain.
_ON_CPU = {"dtype": "float32", "enforce_eager": True, "block_size": 32}
_LOOKUP = {"prompt_lookup_min": 2, "prompt_lookup_max": 8}
_RESERVED_ARGUMENTS = {
    "kvbaton takes it from its own model setting": ("model", "revision", "tokenizer", "skip_tokenizer_init"),
    "kvbaton sets it itself": (
        "distributed_executor_backend",
        "kv_events_config",
        "kv_offloading_size",
        "kv_transfer_config",
        "scheduler_cls",
        "worker_extension_cls",
    ),
    "a worker is split by tensor parallelism only; add workers for more": (
        "data_parallel_size",
        "decode_context_parallel_size",
        "nnodes",
        "pipeline_parallel_size",
        "prefill_context_parallel_size",
    ),
    "every request needs the model's own log probabilities, 20 at most": ("logprobs_mode", "max_logprobs"),
}


def check_vllm_settings(settings: Settings) -> None:
    """Raises if the settings set a reserved vLLM argument, or give the pools ranks that cannot pair."""
    for role in settings.pools:
        for reason, names in _RESERVED_ARGUMENTS.items():
            if taken := [name for name in names if name in settings.vllm_arguments(role)]:
                raise SetupError(f"the vLLM argument {taken[0]} cannot be set: {reason}")
    ranks = {role: _ranks(settings, role) for role in settings.pools}
    if max(ranks.values()) == 1 or settings.placement == "colocated" or len(ranks) == 1:
        return
    if (unequal := _unequal_ranks(settings)) and not ranks_divide(*ranks.values()):
        raise SetupError(f"the prefill and decode pools cannot pair: {unequal}; make one a multiple of the other")
    if unequal and settings.transport in ("grpc", "ray"):
        raise SetupError(
            f"the prefill and decode pools cannot pair over {settings.transport}: {unequal}; "
            "use --transport nixl, or give both pools as many GPUs"
        )
    if settings.transport == "ray":
        raise SetupError("the ray transport carries KV for one rank only; use --transport grpc or nixl")


def why_only_nixl(settings: Settings, config: dict[str, Any]) -> str | None:
    """Returns what keeps kvbaton's own connector from moving this KV, as far as the model's config shows it."""
    if settings.placement == "colocated":
        return None
    return _unequal_ranks(settings) or why_not_whole_pages(config, settings.vllm_arguments("decode"))


def has_several_ranks(settings: Settings) -> bool:
    return any(_ranks(settings, role) > 1 for role in settings.pools)


def asks_for_gpus(settings: Settings) -> bool:
    return bool(settings.prefill_gpus or settings.decode_gpus) or has_several_ranks(settings)


def pool_arguments(settings: Settings, role: Role) -> dict[str, Any]:
    """Returns the vLLM arguments that belong in one pool's version."""
    lora = {"enable_lora": True} if settings.lora and settings.engine == "vllm" else {}  # it is fixed at the start
    return lora | settings.vllm_arguments(role) | {"tensor_parallel_size": _ranks(settings, role)}


def size_vllm_pool(settings: Settings, role: Role, weight_bytes: int, machine: Machine) -> Sizing:
    """Returns the options and GPUs for each vLLM worker of a pool. `weight_bytes` is for 16-bit weights."""
    ranks, gpus = _ranks(settings, role), 0.0
    memory, extra_kv = ranks * _RANK_OVERHEAD, 0
    if getattr(settings, f"{role}_gpus") and not machine.gpu_memory:
        raise SetupError(f"{role}_gpus is set, but torch finds no GPU")
    needed, workers = all_ranks(settings), sum(settings.pools.values())
    if machine.gpu_memory and needed > max(len(machine.gpu_memory), workers):
        raise SetupError(f"the workers need {needed} GPUs, and the machine has {len(machine.gpu_memory)}")
    speedups = settings.speedups(role)
    if speedups.weight_bits and not machine.gpu_memory:
        raise SetupError("vLLM rounds weights to 8 bits only on a GPU; use --engine builtin or a quantized checkpoint")
    # The method that drafts on the host turns asynchronous scheduling off.
    drafting = {"method": "ngram_gpu" if machine.gpu_memory else "ngram", **_LOOKUP}
    shared = {
        "speculative_config": speedups.draft_tokens and drafting | {"num_speculative_tokens": speedups.draft_tokens},
        "quantization": speedups.weight_bits and "fp8",
        "dtype": None if settings.dtype == "auto" else settings.dtype,
        "enable_lora": bool(settings.lora),
        "block_size": settings.block_size,
        "max_num_batched_tokens": settings.step_tokens,
        "kv_cache_memory_bytes": settings.kv_cache and settings.kv_cache // ranks,
    }
    arguments = {name: value for name, value in shared.items() if value} | settings.vllm_arguments(role)
    if not machine.gpu_memory:
        arguments = _ON_CPU | arguments
        weights = weight_bytes * (2 if arguments["dtype"] == "float32" else 1)
        kv_bytes = _cpu_kv_bytes(settings, arguments, weights // ranks, machine)
        needed_kv = kv_bytes if "kv_cache_memory_bytes" in arguments else _LEAST_KV_BYTES
        memory, extra_kv = memory + weights + ranks * needed_kv, ranks * (kv_bytes - needed_kv)
        arguments = {"kv_cache_memory_bytes": kv_bytes} | arguments
    elif (sharers := workers_per_gpu(settings, machine)) > 1:
        arguments, gpus = {"gpu_memory_utilization": GPU_SHARE / sharers} | arguments, gpu_fraction(sharers)
    else:
        gpus = ranks  # they go to one actor, so Ray finds them all on one host
    if machine.gpu_memory:
        _check_gpu_fit(role, arguments, weight_bytes, ranks, machine)
        MemoryBudget.of_host(settings, machine, needed, _RANK_OVERHEAD).check_tier(kv_bytes=0)
    if speedups.kv_bits and arguments.get("dtype") in ("float32", "float"):
        raise SetupError("vLLM has no 16-bit KV beside float32 arithmetic; add --dtype bfloat16, or drop --kv-bits")
    options = VllmOptions(
        arguments | {"tensor_parallel_size": ranks},
        threads=settings.threads or (None if gpus else max(1, machine.cores // all_ranks(settings))),
        on_gpu=bool(gpus),
        moves_kv=settings.placement != "colocated" or settings.has_tiers,
        direct=settings.transport == "nixl",
        has_tiers=settings.has_tiers,
        lease_seconds=settings.lease_seconds,
    )
    device = f"{gpus:g} GPU{'s' * (gpus > 1)}" if gpus else "the CPU" + f", in {ranks} ranks" * (ranks > 1)
    return Sizing(options, gpus, f"vLLM on {device}", memory, extra_kv)


def least_page_bytes(settings: Settings, role: Role, config: dict[str, Any]) -> int:
    """Returns the least that a page can take. vLLM settles its size only as it loads."""
    arguments = settings.vllm_arguments(role)
    dtype = arguments.get("kv_cache_dtype") or arguments.get("dtype") or settings.dtype
    return (settings.block_size or _LEAST_BLOCK_SIZE) * token_kv_bytes(config, str(dtype))


def _check_gpu_fit(role: Role, arguments: dict[str, Any], weight_bytes: int, ranks: int, machine: Machine) -> None:
    """Raises if the weights are sure not to fit. vLLM checks exactly, but only after they are downloaded."""
    if arguments.get("cpu_offload_gb"):
        return
    scale = 0.25 if arguments.get("quantization") else 2 if arguments.get("dtype") == "float32" else 1
    share = arguments.get("gpu_memory_utilization")
    available = min(machine.gpu_memory) * ranks * (share if isinstance(share, float) else 1)
    if (needed := weight_bytes * scale) > available:
        raise SetupError(
            f"too little GPU memory: a {role} worker's weights take {needed / 1e9:.1f} GB, and it gets "
            f"{available / 1e9:.1f} GB; raise {role}_gpus, or use a smaller or quantized model"
        )


def _ranks(settings: Settings, role: Role) -> int:
    gpus = getattr(settings, f"{role}_gpus")
    ranks = settings.vllm_arguments(role).get("tensor_parallel_size", gpus or 1)
    if not isinstance(ranks, int) or ranks < 1:
        raise SetupError(f"tensor_parallel_size should be a whole number from 1 up (got {ranks!r})")
    if gpus not in (None, ranks):
        raise SetupError(f"{role}_gpus is {gpus} but tensor_parallel_size is {ranks}; set only one of them")
    return ranks


def _unequal_ranks(settings: Settings) -> str | None:
    prefill, decode = _ranks(settings, "prefill"), _ranks(settings, "decode")
    return f"ranks differs ({prefill} and {decode})" if prefill != decode else None


def all_ranks(settings: Settings) -> int:
    """Returns the number of ranks in all workers together."""
    return sum(size * _ranks(settings, role) for role, size in settings.pools.items())


def _cpu_kv_bytes(settings: Settings, arguments: dict[str, Any], weights: int, machine: Machine) -> int:
    """Returns each rank's KV cache size on a CPU. By default, each would take most of the machine's memory."""
    budget = MemoryBudget.of_host(settings, machine, all_ranks(settings), weights + _RANK_OVERHEAD)
    kv_bytes = arguments.get("kv_cache_memory_bytes") or max(_LEAST_KV_BYTES, min(_CPU_KV_BYTES, budget.spare // 2))
    if not isinstance(kv_bytes, int):
        raise SetupError(f"kv_cache_memory_bytes should be a whole number (got {kv_bytes!r}); kv_cache takes units")
    budget.check(weights, kv_bytes)
    return kv_bytes
