"""Times the built-in engine's steps, beside the limits that the device's bandwidth and arithmetic set."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from kvbaton_core.engine.builtin.config import ModelConfig
from kvbaton_core.engine.builtin.cuda.memory import GRAPH_ROWS, SAMPLED_ROWS, working_bytes
from kvbaton_core.engine.builtin.cuda.noise import DeviceNoise
from kvbaton_core.engine.builtin.cuda.sampling import Draw, draw_tokens
from kvbaton_core.engine.builtin.kv_cache import KvCache
from kvbaton_core.engine.builtin.model import Span
from kvbaton_core.engine.builtin.torch_model import TorchModel
from kvbaton_core.jobs import Sampling
from scripts.gpu_check.device import BLOCK_SIZE, GIB, Device
from scripts.gpu_check.lines import Line, judged
from scripts.gpu_check.models import LLAMA_1B, LLAMA_8B, TINY, cuda_model, random_weights

# Streams and their context, and then a prompt's chunk and the tokens before it.
GPU_DECODES = [(1, 512), (8, 512), (64, 512), (256, 512), (1, 4096), (32, 4096), (1, 100_000)]
GPU_PREFILLS = [(2048, 0), (2048, 8192), (2048, 98_000), (64, 98_000)]
CPU_DECODES, CPU_PREFILLS = [(2, 40)], [(32, 16)]
_KV_TOKENS = 140_000
_SAMPLINGS = Sampling(1), Sampling(1, temperature=1.0, top_p=0.95)


def check_steps(device: Device) -> Iterator[Line]:

    name, config, dtype, kv_tokens = "a tiny model", TINY, torch.float32, 256
    if device.is_gpu:
        free_bytes, _ = torch.cuda.mem_get_info(device.place)
        if free_bytes < 10 * GIB:
            yield Line("skipped", "engine steps", f"they need 10 GiB free, and there are {free_bytes / GIB:.1f}")
            return
        name, config = ("Llama 8B", LLAMA_8B) if free_bytes > 36 * GIB else ("Llama 1B", LLAMA_1B)
        dtype, kv_tokens = torch.bfloat16, _KV_TOKENS
    median = partial(median_seconds, device)
    bandwidth, flops = measure_limits(device, dtype)
    yield Line("info", "device limits", f"{bandwidth / 1e9:,.0f} GB/s and {flops / 1e12:.1f} TFLOP/s; steps of {name}")

    cache = KvCache(config, kv_tokens // BLOCK_SIZE, BLOCK_SIZE, dtype, str(device.place))
    cache.halves.view(dtype).normal_()  # a GPU multiplies zeros faster
    weights, pages = random_weights(config, dtype, device.place), np.random.default_rng(0).permutation(len(cache.keys))
    device.release_memory()
    model, noise = cuda_model(device, config, weights, cache), DeviceNoise(config.vocab_size, device.place)

    def step(spans: list[Span], sampling: Sampling = _SAMPLINGS[0]) -> None:
        logits = model.forward(spans)
        draws = [Draw(row, sampling, row, 0, np.empty(0, np.int64), []) for row in range(len(spans))]
        for start in range(0, len(draws), SAMPLED_ROWS):
            draw_tokens(logits, draws[start : start + SAMPLED_ROWS], noise)

    for streams, context in GPU_DECODES if device.is_gpu else CPU_DECODES:
        spans = [Span([1], context - 1, table.tolist(), True) for table in np.array_split(pages, streams)]
        greedy, top_p = (median(partial(step, spans, sampling)) for sampling in _SAMPLINGS)
        limit = decode_bytes(config, streams * context, dtype.itemsize) / bandwidth
        text = f"{_beside(greedy, limit, 'bandwidth')}; {1000 * top_p:.1f} ms with top-p"
        yield Line("info", f"decode, {streams} x {context:,}", text)
    prefills = GPU_PREFILLS if device.is_gpu else CPU_PREFILLS
    chunks = [[Span([1] * count, start, pages.tolist(), True)] for count, start in prefills]
    times = [median(partial(step, spans), repeats=3) for spans in chunks]
    if device.is_gpu:
        yield judge_memory(config, dtype.itemsize, free_bytes - torch.cuda.mem_get_info(device.place)[0], kv_tokens)

    plain = TorchModel(config, weights, cache)
    for (count, start), spans, seconds in zip(prefills, chunks, times, strict=True):
        text = _beside(seconds, prefill_flops(config, count, start) / flops, "arithmetic")
        plain_seconds = median(partial(plain.forward, spans), repeats=3)
        yield Line("info", f"prefill, {count:,} at {start:,}", f"{text}; plain path {1000 * plain_seconds:.1f} ms")


def median_seconds(device: Device, run: Callable[[], object], repeats: int = 15) -> float:
    """Returns the time on the host's clock, so that launches count. A first run, which may compile, is left out."""
    times = []
    for _ in range(1 + (repeats if device.is_gpu else 1)):
        began = time.perf_counter()
        run()
        device.cuda.synchronize(device.place)
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def measure_limits(device: Device, dtype: torch.dtype) -> tuple[float, float]:
    """Returns the bytes that a copy reads and writes in a second, and the operations of a large matrix product."""
    size, side = (2 * GIB, 8192) if device.is_gpu else (1 << 20, 64)
    source, target = torch.ones((2, size), dtype=torch.uint8, device=device.place)
    matrix = torch.randn(side, side, dtype=dtype, device=device.place)
    copy_seconds = median_seconds(device, lambda: target.copy_(source))
    return 2 * size / copy_seconds, 2 * side**3 / median_seconds(device, lambda: matrix @ matrix)


def decode_bytes(config: ModelConfig, context: int, value_bytes: int) -> int:
    """Returns what a step must read: every weight but the embeddings, and the KV of all its streams."""
    weights = config.parameter_count - config.vocab_size * config.hidden_size
    return value_bytes * (weights + context * config.kv_values_per_token)


def prefill_flops(config: ModelConfig, count: int, start: int) -> float:
    weights = config.parameter_count - 2 * config.vocab_size * config.hidden_size
    return 2 * count * (weights + (start + count / 2) * 2 * config.layers * config.heads * config.head_dim)


def judge_memory(config: ModelConfig, value_bytes: int, used_bytes: int, kv_tokens: int) -> Line:
    """Judges what the steps took of the GPU's memory, beyond weights and KV, against what sizing sets aside."""
    working = used_bytes - value_bytes * (config.parameter_count + kv_tokens * config.kv_values_per_token)
    limit = working_bytes(config, value_bytes, GPU_PREFILLS[0][0])
    text = f"{working / 1e9:.2f} GB with {len(GRAPH_ROWS)} graphs (at most the {limit / 1e9:.2f} GB that is set aside)"
    return judged(working <= limit, "working memory", text)


def _beside(seconds: float, limit: float, kind: str) -> str:
    return f"{1000 * seconds:.1f} ms, {seconds / limit:.2f}x the {kind} limit of {1000 * limit:.1f} ms"
