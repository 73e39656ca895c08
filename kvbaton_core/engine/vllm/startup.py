"""Starts vLLM's `EngineCore` from the options, and describes its KV cache as a `KvFormat`."""

import copy
import dataclasses
import json
import logging
import operator
import os
from typing import Any

import torch
import vllm
from vllm.config import KVEventsConfig, KVTransferConfig
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor

from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.engine.grammar import GrammarCompiler
from kvbaton_core.engine.options import VllmOptions
from kvbaton_core.engine.vllm import lora, rank, scheduler
from kvbaton_core.engine.vllm.cache_layout import CacheLayout
from kvbaton_core.engine.vllm.engine import VllmEngine
from kvbaton_core.engine.vllm.images import VllmImageProcessor
from kvbaton_core.errors import SetupError, did_you_mean
from kvbaton_core.kv.direct import DirectMemory
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.kv.memory import KvMemory, NoMemory
from kvbaton_core.kv.shards import ShardedMemory

logger = logging.getLogger(__name__)


def start_engine(checkpoint: Checkpoint, options: VllmOptions) -> VllmEngine:
    if options.threads:
        torch.set_num_threads(options.threads)
    _check_names(options.arguments)
    if not current_platform.device_type:
        raise SetupError("this build of vLLM needs a GPU, and finds none; use --engine builtin")
    if current_platform.is_cpu():
        # To keep CUDA out of this process, vLLM inspects a new architecture in another, which imports all of it again.
        registry._run_in_subprocess = operator.call
        if options.arguments.get("enforce_eager"):
            _compile_nothing()
    try:
        core, image_processor = _start(checkpoint, options)
    except Exception as error:  # vLLM has no one class for a model or an argument that it refuses
        raise SetupError(f"vLLM did not start: {error}") from error
    if options.moves_kv and core.batch_queue is not None and not core.scheduler.defer_block_free:
        raise SetupError("vLLM does not defer its frees, so a pass in flight could overwrite KV that has just arrived")
    core.collective_rpc("kvbaton_prepare")
    memory = _open_memory(core, _describe(core, checkpoint, options), options)
    if options.has_tiers:
        _check_tiers(core)
        if options.direct:  # a file cannot be pulled, so the tiers copy pages as kvbaton's own connector does
            copying = dataclasses.replace(options, direct=False)
            memory.for_tiers = _open_memory(core, _describe(core, checkpoint, copying), copying)
    engine = VllmEngine(core, memory, GrammarCompiler(checkpoint), image_processor)
    engine.warm_up()
    return engine


def _check_names(arguments: dict[str, Any]) -> None:
    known = [field.name for field in dataclasses.fields(EngineArgs)]
    for name in arguments.keys() - set(known):
        raise SetupError(f"vLLM {vllm.__version__} has no argument {name}; {did_you_mean(name, known)}")


def _check_tiers(core: EngineCore) -> None:
    if not core.vllm_config.cache_config.enable_prefix_caching:
        raise SetupError("kv_host_cache and kv_store need vLLM's prefix cache, which is off")
    if reason := CacheLayout(core.scheduler.kv_cache_config).why_not_tiers():
        raise SetupError(f"kv_host_cache and kv_store cannot keep this model's KV: {reason}")


def _compile_nothing() -> None:
    """Turns torch.compile off. Even eager vLLM compiles a few helpers, and on a CPU each stalls a step meanwhile."""
    torch.compiler.set_stance("force_eager")
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # for ranks in other processes


def _start(checkpoint: Checkpoint, options: VllmOptions) -> tuple[EngineCore, VllmImageProcessor | None]:
    """Starts a vision model with its encoder if it can. If not, it serves text, unless the user asked for images."""
    config, text_only = _configure(checkpoint, options, images=False), options.arguments.get("language_model_only")
    if config.model_config.multimodal_config and not text_only:
        try:
            with_images = _configure(checkpoint, options, images=True)
            processor = VllmImageProcessor(with_images)
            core = _start_core(with_images)
            processor.fit_to(core.scheduler)
            return core, processor
        except Exception as error:
            if text_only is False:
                raise
            cause = repr(error.__cause__ or error)  # the error itself would keep the failed model in memory
            logger.warning("%s takes no images, since vLLM did not start with them: %s", checkpoint.name, cause)
        cleanup_dist_env_and_memory()
    return _start_core(config), None


def _start_core(config: Any) -> EngineCore:
    return EngineCore(config, Executor.get_class(config), log_stats=False, executor_fail_callback=_exit_on_rank_death)


def _configure(checkpoint: Checkpoint, options: VllmOptions, images: bool) -> Any:
    defaults: dict[str, Any] = {"use_tqdm_on_load": False}
    given = copy.deepcopy(options.arguments)  # vLLM writes to some of them
    given["language_model_only"] = not images
    if images:
        defaults["mm_processor_cache_gb"] = 1  # pixels are needed only until their KV is cached
        given["limit_mm_per_prompt"] = {"video": 0, "audio": 0} | given.get("limit_mm_per_prompt", {})
    if given.get("enable_lora"):
        defaults |= lora.DEFAULT_ARGUMENTS
    if checkpoint.text_config.keys() & {"max_position_embeddings", "n_positions"}:
        defaults["max_model_len"] = -1  # as much of the model's own limit as the KV cache holds
    arguments = EngineArgs(
        **defaults | given,
        model=str(checkpoint.folder),
        skip_tokenizer_init=not images,
        distributed_executor_backend="mp" if options.ranks > 1 else "uni",
        worker_extension_cls=f"{rank.__name__}.{rank.RankExtension.__name__}",
        kv_transfer_config=_transfer_config(options) if options.moves_kv else None,
        kv_events_config=KVEventsConfig(enable_kv_cache_events=True, publisher="null"),  # the default one binds a port
    )
    config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)  # the defaults of `vllm serve`
    if (multimodal := config.model_config.multimodal_config) and not options.arguments.get("enable_mm_embeds"):
        # A KV consumer gets this turned on, and would then need the tokenizer, to size inputs that never come.
        multimodal.enable_mm_embeds = False
    is_async = config.scheduler_config.async_scheduling
    chosen = scheduler.ObservedAsyncScheduler if is_async else scheduler.ObservedScheduler
    config.scheduler_config.scheduler_cls = f"{scheduler.__name__}.{chosen.__name__}"
    return config


def _transfer_config(options: VllmOptions) -> KVTransferConfig:
    """Picks the connector. `kv_both` lets a worker change role, and turns on the deferred frees that imports need."""
    if not options.direct:
        return KVTransferConfig(
            kv_connector="KvbatonConnector", kv_connector_module_path=f"{__package__}.connector", kv_role="kv_both"
        )
    # vLLM's own check hashes the model's path, which may differ between hosts. Each ticket's `KvFormat` is checked.
    extra: dict[str, Any] = {"enforce_handshake_compat": False}
    if current_platform.is_cpu():
        extra["num_threads"] = 0  # NIXL's pool of threads would take the cores that the model needs
    return KVTransferConfig(
        kv_connector="KvbatonNixlConnector",
        kv_connector_module_path=f"{__package__}.nixl_connector",
        kv_role="kv_both",
        kv_buffer_device=current_platform.device_type,
        kv_connector_extra_config=extra,
    )


def _exit_on_rank_death() -> None:
    """Ends the process: the worker is of no more use, and routers notice an exit at once."""
    logger.error("a tensor-parallel rank has died, so its worker stops")
    logging.shutdown()  # or the line would be lost, since a thread writes it
    os._exit(1)


def _open_memory(core: EngineCore, kv_format: KvFormat, options: VllmOptions) -> KvMemory:
    if kv_format.immovable:
        return NoMemory(kv_format)
    if kv_format.direct:
        assert options.peering
        return DirectMemory(kv_format, core.scheduler.connector, options.peering, options.lease_seconds)
    if options.ranks == 1:
        memory: KvMemory = core.collective_rpc("kvbaton_open_memory", args=(kv_format,))[0]
        return memory
    assert options.peering
    addresses = core.collective_rpc("kvbaton_open_endpoint", args=(kv_format, options.peering, options.lease_seconds))
    return ShardedMemory(kv_format, addresses, options.peering)


def _describe(core: EngineCore, checkpoint: Checkpoint, options: VllmOptions) -> KvFormat:
    cache, config = CacheLayout(core.scheduler.kv_cache_config), core.vllm_config
    immovable = _why_immovable(cache, config, options)
    # With no prefix cache, vLLM gives a state one block as long as the context, and would hash in multiples of that.
    block_size = core.scheduler.hash_block_size if config.cache_config.enable_prefix_caching else min(cache.block_sizes)
    replicated = options.ranks > 1 and cache.is_replicated
    layout, sizes = "", dict[str, Any](page_bytes=0)
    if not immovable:
        layout = core.collective_rpc("kvbaton_describe_pages", args=(not options.direct,))[0]
        sizes = cache.sizes(block_size, shards=1 if replicated else options.ranks)
        if options.direct:  # a release that does not know `direct` still sees that the layouts differ
            layout = f"NIXL, {layout}, {cache.describe_groups()}"
    kv_dtype = config.cache_config.cache_dtype
    return KvFormat(
        checkpoint=checkpoint.weights_hash,
        tokenizer=checkpoint.tokenizer_hash,
        engine=f"vllm {vllm.__version__}",
        kv_dtype=str(config.model_config.dtype).removeprefix("torch.") if kv_dtype == "auto" else kv_dtype,
        block_size=block_size,
        ranks=options.ranks,
        layout=layout,
        overrides=_overrides(config),
        whole_pages=True,
        immovable=immovable,
        replicated=replicated,
        direct=options.direct,
        **sizes,
    )


def _overrides(config: Any) -> str:
    """Returns the arguments that make one checkpoint give other KV, in pages of the same shape."""
    model, speculation = config.model_config, config.speculative_config
    found = dict(model.hf_overrides or {})
    if speculation and (speculation.use_eagle() or speculation.uses_draft_model()):
        found["draft_model"] = speculation.model
    if "longrope" in str(getattr(model.hf_text_config, "rope_parameters", "")):  # it picks its factors by this
        found["max_model_len"] = model.max_model_len
    return json.dumps(found, sort_keys=True, default=str)


def _why_immovable(cache: CacheLayout, config: Any, options: VllmOptions) -> str:
    if not options.moves_kv:
        return "the worker was started for colocated placement"
    if options.direct and config.num_prefill_lookahead_tokens > 1:
        return "its draft modules read tokens past the prompt, which a prefill worker does not have"
    return cache.why_immovable(options.direct)
