"""Builds a warmed-up built-in engine from a checkpoint."""

import gc
import logging
from typing import TYPE_CHECKING

from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.engine.builtin.config import ModelConfig, parse_config
from kvbaton_core.engine.builtin.cpu.support import KV_DTYPES, why_not_kernels
from kvbaton_core.engine.builtin.engine import BuiltinEngine
from kvbaton_core.engine.builtin.host_cache import LAYOUT, HostCache
from kvbaton_core.engine.builtin.model import Model, Span
from kvbaton_core.engine.builtin.picks import HostSampler, Sampler
from kvbaton_core.engine.builtin.weights import StoredWeights, Weights
from kvbaton_core.engine.grammar import GrammarCompiler
from kvbaton_core.engine.options import BuiltinOptions
from kvbaton_core.errors import SetupError
from kvbaton_core.kv.format import KvFormat

if TYPE_CHECKING:
    from kvbaton_core.engine.builtin.kv_cache import KvCache

logger = logging.getLogger(__name__)


def load_engine(checkpoint: Checkpoint, options: BuiltinOptions) -> BuiltinEngine:
    config = parse_config(checkpoint.config)
    kv_dtype = options.kv_dtype or options.dtype
    model, cache, sampler = _load_model(checkpoint, config, options)
    # The first request should not pay for set-up.
    sampler.sample(model.forward([Span([0], start=0, pages=[0], wants_logits=True)]), [])
    kv_format = KvFormat(
        checkpoint=checkpoint.weights_hash,
        tokenizer=checkpoint.tokenizer_hash,
        engine="builtin",
        layout=LAYOUT,
        kv_dtype=kv_dtype,
        block_size=options.block_size,
        page_bytes=cache.token_bytes * options.block_size,
    )
    return BuiltinEngine(model, cache, kv_format, config, options, GrammarCompiler(checkpoint), sampler)


def _load_model(
    checkpoint: Checkpoint, config: ModelConfig, options: BuiltinOptions
) -> "tuple[Model, HostCache | KvCache, Sampler]":
    if options.kernels and options.device != "cpu" and not options.int8:
        try:
            from kvbaton_core.engine.builtin.cuda.factory import load_gpu_kernels  # Triton may fail to import

            return load_gpu_kernels(checkpoint, config, options)
        except SetupError:
            raise
        except Exception as error:
            logger.warning("the GPU kernels cannot be used, so the slower PyTorch path runs the model: %s", str(error))
        gc.collect()  # the GPU has no room for two caches
    elif options.kernels or options.int8:
        try:
            return *_load_kernels(checkpoint, config, options), HostSampler()
        except (SetupError, MemoryError):
            raise  # PyTorch would fare no better
        except Exception as error:
            if options.int8:
                raise SetupError(f"8-bit weights need the CPU kernels, which cannot be used: {error}") from error
            logger.warning("the CPU kernels cannot be used, so the slower PyTorch path runs the model: %s", error)
    return *_load_torch(checkpoint, config, options), HostSampler()


def _load_torch(checkpoint: Checkpoint, config: ModelConfig, options: BuiltinOptions) -> "tuple[Model, KvCache]":
    import torch  # takes seconds, and the CPU kernels do without it

    from kvbaton_core.engine.builtin.kv_cache import KvCache
    from kvbaton_core.engine.builtin.torch_model import TorchModel

    torch.set_num_threads(options.threads)
    kv_dtype = getattr(torch, options.kv_dtype or options.dtype)
    cache = KvCache(config, options.page_count, options.block_size, kv_dtype, options.device)
    weights = Weights(checkpoint.weight_files, config, getattr(torch, options.dtype), options.device)
    return TorchModel(config, weights, cache), cache


def _load_kernels(checkpoint: Checkpoint, config: ModelConfig, options: BuiltinOptions) -> tuple[Model, HostCache]:
    if options.device != "cpu" or options.dtype not in KV_DTYPES:
        raise ValueError(
            f"they compute in {' or '.join(KV_DTYPES)} on a CPU, not in {options.dtype} on {options.device}"
        )
    if (options.kv_dtype or options.dtype) not in KV_DTYPES[options.dtype]:
        raise ValueError(f"they keep no KV in {options.kv_dtype} beside {options.dtype} arithmetic")
    if reason := why_not_kernels(config, options.block_size, options.int8):
        raise ValueError(reason)
    from kvbaton_core.engine.builtin.cpu.kernel_model import KernelModel  # numba may fail to import

    cache = HostCache(config, options.page_count, options.block_size, options.kv_dtype or options.dtype)
    weights = StoredWeights(checkpoint.weight_files, config)
    return KernelModel(config, weights, cache, options.threads, options.int8), cache
