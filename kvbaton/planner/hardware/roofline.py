"""How long a step takes: each part of it waits for the slower of memory and arithmetic."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from kvbaton.planner.cost import Curve, StepCost
from kvbaton.planner.hardware.devices import Device
from kvbaton.planner.hardware.models import ModelSpec
from kvbaton.planner.hardware.shard import MeanLengths, Shard, shard_of
from kvbaton.planner.layout import Parallelism

Values = Any
"""A number, or an array with one for each of many steps."""
_SIZES = tuple(sorted({round(2 ** (half / 2)) for half in range(41)}))
_KNEE = 3  # how sharply a product turns from waiting for memory to waiting for arithmetic


@dataclass(frozen=True, slots=True)
class Efficiency:
    """How near vLLM comes to a device's figures. `python -m benchmarks.planner fit` finds these."""

    memory: float = 0.86
    """The share of the rated bandwidth at which weights and KV are read, on a slow device."""
    bandwidth_limit: float = 35e12
    """The faster a device, the shorter its kernels, and the less of its bandwidth they reach. They tend to this."""
    arithmetic: float = 0.84
    attention: float = 0.41
    """The share of the rated arithmetic that attention reaches."""
    expert_memory: float = 0.69
    """The share of the bandwidth for experts in 8 or 16 bits. Below, for 4 bits with and without hardware support."""
    fp4_expert_memory: float = 0.99
    unpacked_expert_memory: float = 0.49
    expert_arithmetic: float = 0.42
    link: float = 0.84
    evenness: float = 1
    """The shape of the gamma distribution of the experts' popularity. The smaller, the more a few are favoured."""
    passes: float = 22
    """A sublayer's work on a token outside its matrix products, as passes over the token's hidden state."""
    kernel_seconds: float = 4.3e-6
    """What a kernel takes however little it does."""
    reduce_seconds: float = 4.1e-6
    """The latency of an all-reduce, for each doubling of the ranks."""
    exchange_seconds: float = 3.9e-6
    """The same for sending tokens to their experts, or back."""
    stream_seconds: float = 19e-6
    """Sampling and bookkeeping, for each stream in each step."""


def step_seconds(shard: Shard, efficiency: Efficiency, prompt_tokens: Values, streams: Values) -> Values:
    """Returns the time of a step, with attention at the mean lengths."""
    # Attention replicas wait for each other at every layer of experts, and none can share a request.
    own_prompt = np.maximum(prompt_tokens / shard.replicas, np.minimum(prompt_tokens, shard.mean_prompt))
    own_streams = np.maximum(streams / shard.replicas, np.minimum(streams, 1))
    rows, tokens = own_prompt + own_streams, prompt_tokens + streams
    memory = 1 / (1 / efficiency.memory + shard.bandwidth / efficiency.bandwidth_limit)
    products = _slower(shard.dense_read / memory, rows * shard.dense_row / efficiency.arithmetic)
    products += _slower(shard.head_read / memory, own_streams * shard.head_row / efficiency.arithmetic)
    stream = _slower(shard.stream_read / memory, shard.stream_attention / efficiency.attention)
    attention = own_streams * stream + own_prompt * shard.prompt_attention / efficiency.attention
    collectives = shard.reduce_rounds * efficiency.reduce_seconds + shard.exchange_rounds * efficiency.exchange_seconds
    collectives += (rows * shard.reduce_row + tokens * shard.exchange_row) / efficiency.link
    small_kernels = shard.kernels * efficiency.kernel_seconds + rows * shard.hidden_row * efficiency.passes
    host = own_streams * efficiency.stream_seconds
    return products + _experts(shard, efficiency, tokens) + attention + collectives + small_kernels + host


def step_cost(model: ModelSpec, device: Device, parallelism: Parallelism, lengths: MeanLengths) -> StepCost:
    """Returns the costs in the simulator's form, in which attention is linear: its tangent at the mean lengths."""
    sizes, efficiency, replicas = np.array(_SIZES, dtype=float), Efficiency(), parallelism.data
    shard = shard_of(model, device, parallelism, lengths)
    deeper = shard_of(model, device, parallelism, MeanLengths(lengths.prompt, lengths.depth + 1, lengths.context + 1))

    def slope(prompt_tokens: float, streams: float) -> float:
        before, after = (step_seconds(each, efficiency, prompt_tokens, streams) for each in (shard, deeper))
        return float(after - before) / (prompt_tokens + streams)

    per_pair, per_context_token = slope(replicas * lengths.prompt, 0), slope(0, replicas)
    prompts = step_seconds(shard, efficiency, sizes, 0) - sizes * lengths.depth * per_pair
    streams = step_seconds(shard, efficiency, 0, sizes) - sizes * lengths.context * per_context_token
    return StepCost(
        Curve(_SIZES, tuple(prompts.tolist())), per_pair, Curve(_SIZES, tuple(streams.tolist())), per_context_token
    )


def _experts(shard: Shard, efficiency: Efficiency, tokens: Values) -> Values:
    """Returns the time of the routed experts on the busiest device, which the others wait for."""
    share, evenness, ranks = shard.active_experts / shard.experts, efficiency.evenness, shard.expert_ranks
    idle = (1 - share) * (1 + np.maximum(tokens - 1, 0) * share / evenness) ** -evenness
    reached, rows = shard.experts * (1 - idle) / ranks, tokens * shard.active_experts / ranks
    # The largest of n samples lies about this many deviations above their mean.
    deviations = np.sqrt(np.log(ranks) * (1 - 1 / ranks))
    reached += deviations * np.sqrt(reached * idle)
    rows += deviations * np.sqrt(rows + rows**2 * ranks / (shard.experts * evenness))
    memory = np.where(shard.has_fp4_kernel, efficiency.fp4_expert_memory, efficiency.expert_memory)
    reading = reached * shard.expert_read / np.where(shard.unpacks, efficiency.unpacked_expert_memory, memory)
    computing = rows * shard.expert_row / efficiency.expert_arithmetic
    routing = rows * shard.expert_hidden_row * efficiency.passes / 2  # each copy of a token repeats about half
    return _slower(reading, computing) + routing


def _slower(first: Values, second: Values) -> Values:
    return (first**_KNEE + second**_KNEE) ** (1 / _KNEE)
