"""From options to a running `EngineCore`, and from what that turned out to be to a `KvFormat`."""

import dataclasses
import json
import logging
import os
from typing import Any

import torch
import vllm
from vllm.config import KVEventsConfig, KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import FullAttentionSpec, MLAAttentionSpec, SlidingWindowSpec, iter_layer_specs

from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.engine.grammar import GrammarCompiler
from kvbaton_core.engine.options import VllmOptions
from kvbaton_core.engine.vllm import connector, rank, scheduler
from kvbaton_core.engine.vllm.engine import VllmEngine
from kvbaton_core.errors import SetupError, did_you_mean
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.kv.memory import KvMemory, NoMemory
from kvbaton_core.kv.shards import ShardedMemory

logger = logging.getLogger(__name__)


def start_engine(checkpoint: Checkpoint, options: VllmOptions) -> VllmEngine:
    torch.set_num_threads(options.threads)
    _check_names(options.arguments)
    if not current_platform.device_type:
        raise SetupError("this build of vLLM needs a GPU, and finds none; use --engine builtin")
    if current_platform.is_cpu() and options.arguments.get("enforce_eager"):
        _compile_nothing()
    try:
        core = _start_core(checkpoint, options)
    except Exception as error:  # vLLM has no one class for a model or an argument that it refuses
        raise SetupError(f"vLLM did not start: {error}") from error
    core.collective_rpc("kvbaton_prepare")
    memory = _open_memory(core, _describe(core, checkpoint, options), options)
    engine = VllmEngine(core, memory, GrammarCompiler(checkpoint))
    engine.warm_up()
    return engine


def _check_names(arguments: dict[str, Any]) -> None:
    known = [field.name for field in dataclasses.fields(EngineArgs)]
    for name in arguments.keys() - set(known):
        raise SetupError(f"vLLM {vllm.__version__} has no argument {name}; {did_you_mean(name, known)}")


def _compile_nothing() -> None:
    """Even in eager mode vLLM compiles a few helpers, and on a CPU each holds up a step while a C++ compiler runs."""
    torch.compiler.set_stance("force_eager")
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # for ranks in other processes


def _start_core(checkpoint: Checkpoint, options: VllmOptions) -> EngineCore:
    transfer = KVTransferConfig(
        kv_connector=connector.KvbatonConnector.__name__,
        kv_connector_module_path=connector.__name__,
        kv_role="kv_both",
    )
    defaults: dict[str, Any] = {"language_model_only": True, "use_tqdm_on_load": False}
    if checkpoint.text_config.keys() & {"max_position_embeddings", "n_positions"}:
        defaults["max_model_len"] = -1  # as much of the model's own limit as the KV cache holds
    arguments = EngineArgs(
        **defaults | options.arguments,
        model=str(checkpoint.folder),
        skip_tokenizer_init=True,
        distributed_executor_backend="mp" if options.ranks > 1 else "uni",
        worker_extension_cls=f"{rank.__name__}.{rank.RankExtension.__name__}",
        kv_transfer_config=transfer if options.moves_kv else None,
        kv_events_config=KVEventsConfig(enable_kv_cache_events=True, publisher="null"),  # the default one binds a port
    )
    config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)  # the defaults of `vllm serve`
    is_async = config.scheduler_config.async_scheduling
    chosen = scheduler.ObservedAsyncScheduler if is_async else scheduler.ObservedScheduler
    config.scheduler_config.scheduler_cls = f"{scheduler.__name__}.{chosen.__name__}"
    return EngineCore(config, Executor.get_class(config), log_stats=False, executor_fail_callback=_die_with_the_rank)


def _die_with_the_rank() -> None:
    """The worker is of no more use, and routers notice at once when its process ends."""
    logger.error("a tensor-parallel rank has died, so its worker stops")
    os._exit(1)


def _open_memory(core: EngineCore, kv_format: KvFormat, options: VllmOptions) -> KvMemory:
    if kv_format.immovable:
        return NoMemory(kv_format)
    if options.ranks == 1:
        memory: KvMemory = core.collective_rpc("kvbaton_open_memory", args=(kv_format,))[0]
        return memory
    assert options.peering
    addresses = core.collective_rpc("kvbaton_open_endpoint", args=(kv_format, options.peering, options.lease_seconds))
    return ShardedMemory(kv_format, addresses, options.peering)


def _describe(core: EngineCore, checkpoint: Checkpoint, options: VllmOptions) -> KvFormat:
    cache, config = core.scheduler.kv_cache_config, core.vllm_config
    specs = [spec for group in cache.kv_cache_groups for spec in iter_layer_specs(group.kv_cache_spec)]
    immovable = _why_immovable(cache, specs) if options.moves_kv else "the worker was started for colocated placement"
    layout, shard_bytes = "", 0
    if not immovable:
        layout, shard_bytes = core.collective_rpc("kvbaton_describe_pages")[0]
    replicated = options.ranks > 1 and all(isinstance(spec, MLAAttentionSpec) for spec in specs)
    kv_dtype = config.cache_config.cache_dtype
    return KvFormat(
        checkpoint=checkpoint.weights_hash,
        tokenizer=checkpoint.tokenizer_hash,
        engine=f"vllm {vllm.__version__}",
        kv_dtype=str(config.model_config.dtype).removeprefix("torch.") if kv_dtype == "auto" else kv_dtype,
        block_size=core.scheduler.hash_block_size,
        ranks=options.ranks,
        page_bytes=shard_bytes * (1 if replicated else options.ranks),
        layout=layout,
        overrides=_overrides(config),
        whole_pages=True,
        immovable=immovable,
        replicated=replicated,
    )


def _overrides(config: Any) -> str:
    """The arguments that make one checkpoint give other KV, in pages of the same shape."""
    model, speculation = config.model_config, config.speculative_config
    found = dict(model.hf_overrides or {})
    if speculation and (speculation.use_eagle() or speculation.uses_draft_model()):
        found["draft_model"] = speculation.model
    if "longrope" in str(getattr(model.hf_text_config, "rope_parameters", "")):  # it picks its factors by this
        found["max_model_len"] = model.max_model_len
    return json.dumps(found, sort_keys=True, default=str)


def _why_immovable(cache: Any, specs: list[Any]) -> str:
    """The connector moves a cache in which one list of pages holds every layer of every token."""
    others = sorted({type(spec).__name__ for spec in specs if not isinstance(spec, FullAttentionSpec)})
    if others == [SlidingWindowSpec.__name__]:
        remedy = "disable_sliding_window lets it move, but cuts the context to the window"
        if any(isinstance(spec, FullAttentionSpec) for spec in specs):
            remedy = "disable_hybrid_kv_cache_manager lets it move, for more KV memory"
        return f"its sliding-window layers drop old pages (the vLLM argument {remedy})"
    if others:
        return f"its cache is of the kind {', '.join(others)}"
    if len(cache.kv_cache_groups) != 1:
        return f"its layers have {len(cache.kv_cache_groups)} separate page tables"
    if cache.needs_kv_cache_zeroing:
        return "its layers keep KV in different precisions"
    if not cache.kv_cache_layout.startswith(("LB", "BL")):
        return f"a page is not contiguous in the layout {cache.kv_cache_layout}"
    return ""
