"""Builds the model and the sampler of a GPU worker, with every kernel compiled and every graph captured."""

import numpy as np
import torch

from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.engine.builtin.config import ModelConfig
from kvbaton_core.engine.builtin.cuda.model import CudaModel
from kvbaton_core.engine.builtin.cuda.noise import DeviceNoise
from kvbaton_core.engine.builtin.cuda.sampler import DeviceSampler
from kvbaton_core.engine.builtin.cuda.sampling import Draw, draw_tokens
from kvbaton_core.engine.builtin.kv_cache import KvCache
from kvbaton_core.engine.builtin.weights import Weights
from kvbaton_core.engine.options import BuiltinOptions
from kvbaton_core.jobs import Sampling


def load_gpu_kernels(
    checkpoint: Checkpoint, config: ModelConfig, options: BuiltinOptions
) -> tuple[CudaModel, KvCache, DeviceSampler]:
    torch.set_num_threads(options.threads)
    kv_dtype = getattr(torch, options.kv_dtype or options.dtype)
    cache = KvCache(config, options.page_count, options.block_size, kv_dtype, options.device)
    torch.cuda.set_device(cache.device)  # Triton launches on the current device, wherever its tensors are
    noise = DeviceNoise(config.vocab_size, cache.device)
    # Before the weights, so that a host on which Triton cannot work does not load them twice.
    draw = Draw(0, Sampling(1, temperature=1, top_p=0.5, logprobs=1), 0, 0, np.empty(0, np.int64), [])
    draw_tokens(torch.zeros(1, config.vocab_size, device=cache.device), [draw], noise)
    weights = Weights(checkpoint.weight_files, config, getattr(torch, options.dtype), options.device)
    model = CudaModel(config, weights, cache)
    model.warm_up()
    return model, cache, DeviceSampler(noise)
