"""A worker's costs, from the figures of its device and its model."""

import math
from dataclasses import dataclass

from kvbaton.planner.cost import Curve, LinkCost, StepCost
from kvbaton.planner.devices import Device
from kvbaton.planner.layout import WorkerKind
from kvbaton.planner.link import assume_link
from kvbaton.planner.models import ModelSpec
from kvbaton_core.kv.format import KvFormat

_SIZES = tuple(sorted({round(2 ** (half / 2)) for half in range(33)}))
_ARITHMETIC = 0.8  # of the maker's rate, which is what large matrix products reach
_MEMORY_SHARE = 0.9  # vLLM's default
_ACTIVATION_BYTES = 1.25e9  # on each device
_BLOCK_SIZE = 16
_STEP_TOKENS = 2048
_ROW_PASSES = 24  # how often a layer reads or writes a token's hidden state, outside the matrix products
_KNEE = 3  # how sharply a product turns from waiting for memory to waiting for arithmetic


@dataclass(frozen=True, slots=True)
class Efficiency:
    """How near a serving engine comes to a device's figures. `benchmarks.planner h100 --fit` finds these."""

    attention: float = 0.53
    memory: float = 0.87
    layer_seconds: float = 59e-6
    reduce_seconds: float = 2.6e-6
    """The latency of one all-reduce, for each doubling of the ranks."""
    stream_seconds: float = 22e-6


def step_cost(model: ModelSpec, device: Device, ranks: int, efficiency: Efficiency) -> StepCost:
    flops, bandwidth = device.tflops * 1e12 * ranks, device.memory_gb_per_second * 1e9 * efficiency.memory * ranks
    layer_flops = flops * _ARITHMETIC * (2 if model.weight_bytes == 1 and device.has_fp8 else 1)
    head = model.vocabulary * model.hidden

    def seconds(tokens: int, logits: int) -> float:
        memory_bound = model.layer_parameters(model.experts_reached(tokens)) * model.weight_bytes / bandwidth
        compute_bound = 2 * tokens * model.layer_parameters(model.active_experts) / layer_flops
        state_bytes = 2 * tokens * model.hidden
        reducing = efficiency.reduce_seconds * math.log2(ranks)
        reducing += 2 * (1 - 1 / ranks) * state_bytes / (device.peer_gb_per_second * 1e9 * efficiency.memory)
        return (
            _slower(memory_bound, compute_bound)
            + _slower(2 * head / bandwidth, 2 * logits * head / (flops * _ARITHMETIC))
            + model.layers * (efficiency.layer_seconds + 2 * reducing + _ROW_PASSES * state_bytes / bandwidth)
            + logits * efficiency.stream_seconds
        )

    return StepCost(
        prompts=Curve(_SIZES, tuple(seconds(size, 1) for size in _SIZES)),
        per_pair=4 * model.layers * model.heads * model.head_size / (flops * efficiency.attention),
        streams=Curve(_SIZES, tuple(seconds(size, size) for size in _SIZES)),
        per_context_token=model.kv_bytes_per_token(ranks) / bandwidth,
    )


def worker_kind(
    model: ModelSpec, device: Device, ranks: int, link: LinkCost, efficiency: Efficiency | None = None
) -> WorkerKind | None:
    """Returns the worker, or None if the model does not fit or shard over that many ranks. `link` is each device's."""
    spare = ranks * (device.memory_gb * 1e9 * _MEMORY_SHARE - _ACTIVATION_BYTES) - model.size_bytes
    token_bytes = model.kv_bytes_per_token(ranks)
    if model.heads % ranks or (model.kv_heads % ranks and ranks % model.kv_heads) or spare < 1024 * token_bytes:
        return None
    page_bytes = _BLOCK_SIZE * token_bytes
    kv_format = KvFormat(model.name, model.name, "vllm", "bfloat16", _BLOCK_SIZE, page_bytes, device.attention, ranks)
    link, kv_format = assume_link(link, kv_format)
    return WorkerKind(
        device=device.name,
        cost=step_cost(model, device, ranks, efficiency or Efficiency()),
        link=link,
        kv_format=kv_format,
        kv_tokens=int(spare // page_bytes) * _BLOCK_SIZE,
        max_context=model.max_context,
        step_tokens=_STEP_TOKENS,
    )


def _slower(first: float, second: float) -> float:
    return float((first**_KNEE + second**_KNEE) ** (1 / _KNEE))
