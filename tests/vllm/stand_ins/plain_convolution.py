"""A vLLM worker that runs Gated DeltaNet's convolution in PyTorch, as vLLM does on processors without AVX-512 BF16.

With those instructions, vLLM 0.32 picks a C++ kernel that refuses Qwen3.5's input: "expect x to be transposed".
"""

import torch
from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    def __init__(self, *args, **kwargs):
        torch.cpu._is_avx512_bf16_supported = lambda: False
        super().__init__(*args, **kwargs)
