"""Compiles the kernels for a GPU that is not there, with the arguments of real launches. Prints what each needs.

It is a program of its own, because a process that has imported Triton's interpreter cannot compile.
"""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from kvbaton_core.engine.builtin.cuda.attention import PagedAttention
from kvbaton_core.engine.builtin.cuda.batch import Plan
from kvbaton_core.engine.builtin.cuda.noise import DeviceNoise
from kvbaton_core.engine.builtin.kv_cache import KvCache
from kvbaton_core.engine.builtin.model import Span
from scripts.gpu_check.models import LLAMA_8B


def compile_kernels(capability, dtype, kv_dtype, **shape):
    target, kernels, launch = GPUTarget("cuda", capability, 32), [], triton.JITFunction.run
    calls = {"get_current_device": lambda: capability, "get_current_stream": lambda device: 0}
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target, **calls))
    triton.JITFunction.run = lambda *args, **kwargs: kernels.append(launch(*args, **kwargs | {"warmup": True}))

    config, dtype, device = replace(LLAMA_8B, **shape), getattr(torch, dtype), torch.device("cpu")
    attention = PagedAttention(config, KvCache(config, 4, 16, getattr(torch, kv_dtype), "cpu"), dtype)
    heads = [config.heads, config.kv_heads, config.kv_heads]
    for count in (1, 40, 2048):
        plan = Plan([Span([0] * count, 0, [0] * 128, True)], 16, attention.short_tile_rows, attention.long_tile_rows)
        qkv = torch.zeros(count, sum(heads), config.head_dim, dtype=dtype).split(heads, dim=1)
        attention(plan.to(device), 1, *qkv, [torch.zeros(count, 1, config.head_dim // 2, dtype=dtype)] * 2)
    DeviceNoise(config.vocab_size, device)([[0]])
    triton.JITFunction.run = launch
    return list(dict.fromkeys(kernels))


if __name__ == "__main__":
    for case in json.loads(sys.argv[1]):
        print(json.dumps([[kernel.name, kernel.metadata.shared] for kernel in compile_kernels(**case)]))
