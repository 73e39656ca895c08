"""Checks the built-in engine's kernels, graphs and sampler against the plain path and NumPy."""

import random
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from kvbaton_core.engine.builtin.config import ModelConfig
from kvbaton_core.engine.builtin.cuda.noise import DeviceNoise
from kvbaton_core.engine.builtin.cuda.sampling import Draw, draw_tokens
from kvbaton_core.engine.builtin.kv_cache import KvCache
from kvbaton_core.engine.builtin.model import Span
from kvbaton_core.engine.builtin.torch_model import TorchModel
from kvbaton_core.jobs import Sampling
from scripts.gpu_check.device import BLOCK_SIZE, Device
from scripts.gpu_check.lines import Line, judged
from scripts.gpu_check.models import LLAMA_8B, TINY, cuda_model, random_weights
from tests.support.replayed_cuda import numpy_noise

MOST_FLOAT32_ERROR = 1e-3
MOST_ERROR_GROWTH = 1.5
MOST_LOGPROB_ERROR = 1e-4

# Groups of seven heads, a head size that is no power of two, norms on queries and keys, and a sliding window.
_ODD = {"heads": 14, "kv_heads": 2, "head_dim": 96, "qk_norm": True, "windows": (300, 131072)}
_SAMPLINGS = [
    Sampling(1),
    Sampling(1, temperature=1.0, logprobs=5),
    Sampling(1, temperature=0.7, top_p=0.9, repetition_penalty=1.3, logit_bias={3: 4.0}),
    Sampling(1, temperature=1.5, top_k=40, min_p=0.02, presence_penalty=1.0, label_ids=(9, 2), logprobs=2),
]


def check_values(device: Device) -> Iterator[Line]:
    if device.is_gpu:
        llama = replace(LLAMA_8B, layers=2, vocab_size=4096)
        odd = replace(llama, rope_frequencies=llama.rope_frequencies[:48], **_ODD)  # type: ignore[arg-type]
        configs, steps = {"Llama": llama, "odd": odd}, mixed_steps([5000, 700, 33, 17, *range(1, 17), *[2] * 250], 2048)
    else:
        configs, steps = {"tiny": TINY}, mixed_steps([20, 3], 17)
    # Triton's interpreter has no bfloat16.
    dtypes = [torch.float32, torch.float16, *[torch.bfloat16] * device.is_gpu]
    for name, config in configs.items():
        exact = run_steps(device, config, torch.float32, steps, kernels=False)
        for dtype in dtypes:
            errors = [worst_error(run_steps(device, config, dtype, steps, kernels), exact) for kernels in (True, False)]
            yield judge_logits(f"logits, {name}, {str(dtype).removeprefix('torch.')}", *errors)
    yield check_sampler(device, LLAMA_8B.vocab_size if device.is_gpu else TINY.vocab_size, 32 if device.is_gpu else 8)


def mixed_steps(prompts: list[int], step_tokens: int) -> list[list[Span]]:
    """Returns steps on shuffled pages: the prompts in chunks, then ever fewer streams, the first with drafts."""
    rng, room = random.Random(0), 64
    sizes = [(length + room) // BLOCK_SIZE + 1 for length in prompts]
    free = rng.sample(range(sum(sizes)), sum(sizes))
    tables, computed = [[free.pop() for _ in range(size)] for size in sizes], [0] * len(prompts)

    def span(index: int, count: int, drafts: int = 0) -> Span:
        computed[index] += count
        return Span(rng.choices(range(256), k=count), computed[index] - count, tables[index], True, drafts)

    steps = []
    while any(left := [max(0, length - done) for length, done in zip(prompts, computed, strict=True)]):
        steps.append([span(index, min(step_tokens, count or 1)) for index, count in enumerate(left)])
    steps.append([span(0, 20)])
    for streams in sorted({min(len(prompts), count) for count in (1, 3, 20, 100, 250, 1000)}, reverse=True):
        steps.append([span(index, 1) for index in range(streams)])
        steps.append([span(0, 5, drafts=4), *(span(index, 1) for index in range(1, streams))])
    return steps


def run_steps(
    device: Device, config: ModelConfig, dtype: torch.dtype, steps: list[list[Span]], kernels: bool
) -> NDArray[np.float32]:

    cache = KvCache(config, sum(len(span.pages) for span in steps[0]), BLOCK_SIZE, dtype, str(device.place))
    weights = random_weights(config, dtype, device.place)
    model = cuda_model(device, config, weights, cache) if kernels else TorchModel(config, weights, cache)
    cache.halves.fill_(255)  # NaN, which spreads to the logits if a slot is used before it is written
    return np.concatenate([torch.as_tensor(model.forward(spans)).float().cpu().numpy() for spans in steps])


def worst_error(logits: NDArray[np.float32], exact: NDArray[np.float32]) -> float:
    """Returns the worst row's error, relative to its length."""
    return float(np.max(np.linalg.norm(logits - exact, axis=1) / np.linalg.norm(exact, axis=1)))


def judge_logits(name: str, error: float, plain_error: float) -> Line:
    limit = max(MOST_FLOAT32_ERROR, MOST_ERROR_GROWTH * plain_error)
    text = f"error {error:.1e} against the plain path in float32 (at most {limit:.1e})"
    return judged(error <= limit, name, f"{text}; the plain path's own is {plain_error:.1e}")


def check_sampler(device: Device, size: int, rows: int) -> Line:

    logits = 3 * torch.randn(rows, size, generator=torch.Generator().manual_seed(0))
    likeliest, allowed = logits.topk(20).indices.numpy(), np.arange(size) % 3 > 0
    draws = [
        Draw(row, replace(_SAMPLINGS[row % 4], seed=row), 0, 10, ids[::2], [*ids[1::2]], None if row % 3 else allowed)
        for row, ids in enumerate(likeliest)
    ]
    found = draw_tokens(logits.to(device.place), draws, DeviceNoise(size, device.place))
    wanted = draw_tokens(logits, draws, lambda keys: numpy_noise(keys, size))
    pairs = list(zip(found, wanted, strict=True))
    wrong = sum((ours[0], [*ours[2]]) != (theirs[0], [*theirs[2]]) for ours, theirs in pairs)
    error = np.max([abs((ours[1] or 0) - (theirs[1] or 0)) for ours, theirs in pairs])
    return judged(
        not wrong and error <= MOST_LOGPROB_ERROR,
        "sampler",
        f"{wrong} of {rows} draws differ from the CPU's with NumPy's noise; log probabilities are within {error:.0e}",
    )
