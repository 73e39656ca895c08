"""What one device of a worker holds and does, in seconds at the device's rated speeds."""

import math
from typing import NamedTuple

from kvbaton.planner.hardware.devices import Device
from kvbaton.planner.hardware.models import BF16, MXFP4, NVFP4, ModelSpec
from kvbaton.planner.layout import Parallelism

_NETWORK_BYTES_PER_SECOND = 50e9  # a port of 400 Gb/s for each device
_STATE_FLOPS = 4  # for each byte of a recurrent layer's state, to take a prompt token in
_STEP_KERNELS = 60  # outside the layers: inputs, embeddings, logits and sampling
# About how many kernels a layer of each kind launches, with its norm, and how many of those are matrix products.
_KERNELS = {
    **dict.fromkeys(("full", "sliding"), (6, 2)),
    "latent": (11, 4),
    "indexer": (10, 2),
    "linear": (9, 2),
    "state-space": (7, 2),
    "mlp": (4, 2),
    "experts": (8, 2),
}


class MeanLengths(NamedTuple):
    """The lengths at which costs are exact. Windows, states and attention replicas make them bend in between."""

    prompt: float = 1024
    """The tokens that a request computes."""
    depth: float = 512
    """The tokens before one of those."""
    context: float = 1024
    """The tokens before a generated one."""


class Shard(NamedTuple):
    """Sums over all layers. A `read` is of weights, once a step, and a `row` is one token's arithmetic or traffic."""

    bandwidth: float
    """The device's, in bytes a second."""
    kernels: float
    replicas: float
    """Of attention, each with requests of its own."""
    mean_prompt: float
    dense_read: float
    dense_row: float
    head_read: float
    head_row: float
    hidden_row: float
    """One pass over a token's hidden state."""
    experts: float
    active_experts: float
    expert_ranks: float
    expert_read: float
    """Of this device's part of one expert."""
    expert_row: float
    expert_hidden_row: float
    has_fp4_kernel: float
    """1 if the device multiplies the experts' 4-bit weights as they are, or else 0."""
    unpacks: float
    """1 if it must widen them first."""
    prompt_attention: float
    """Of one prompt token, at the mean depth."""
    stream_read: float
    """Of one stream's KV and state, at the mean context."""
    stream_attention: float
    reduce_rounds: float
    reduce_row: float
    exchange_rounds: float
    """Of the tokens that attention replicas send to each other's experts, and get back."""
    exchange_row: float
    """For each token of the whole worker."""


def shard_of(model: ModelSpec, device: Device, parallelism: Parallelism, lengths: MeanLengths) -> Shard:
    ranks, experts, bandwidth = parallelism.tensor, model.experts, device.memory_gb_per_second * 1e9
    projections = model.attention_parameters(ranks) / device.flops(model.attention_precision.arithmetic)
    mlp = model.mlps.parameters / ranks / device.flops(model.precision.arithmetic)
    head = model.vocabulary * model.hidden / ranks
    expert = model.expert_parameters * parallelism.expert / parallelism.devices
    hidden_bytes, mixers = 2 * model.hidden, sum(each.layers for each in model.attention if each.kind != "indexer")
    sublayers = mixers + max(model.mlps.layers, experts.layers, mixers * bool(experts.layers))
    exchanges = 2 * experts.layers * (parallelism.data > 1)
    prompt_flops = stream_flops = stream_bytes = 0.0
    for each in model.attention:
        heads = each.layers * each.heads / (1 if each.kind == "indexer" else ranks)
        state_bytes, attended = each.layers * each.state_bytes / ranks, min(lengths.context, each.reads)
        prompt_flops += heads * each.prefill_flops * min(lengths.depth, each.reads) + _STATE_FLOPS * state_bytes
        stream_flops += heads * each.decode_flops * attended
        stream_bytes += each.token_bytes(ranks, model.kv_bits) * attended + 2 * state_bytes  # a state is written too
    # A token goes only to the devices that hold its experts.
    visited = min(1.0, experts.active / parallelism.expert)
    has_fp4_kernel = model.precision in (NVFP4, MXFP4) and device.fp4_tflops > 0
    return Shard(
        bandwidth=bandwidth,
        kernels=_kernels(model),
        replicas=parallelism.data,
        mean_prompt=lengths.prompt,
        dense_read=model.dense_bytes(ranks) / bandwidth,
        dense_row=2 * (projections + mlp),
        head_read=head * BF16.bytes / bandwidth,
        head_row=2 * head / device.flops("bf16"),
        hidden_row=sublayers * hidden_bytes / bandwidth,
        experts=experts.total,
        active_experts=experts.active,
        expert_ranks=parallelism.expert,
        expert_read=expert * model.precision.bytes / bandwidth,
        expert_row=2 * expert / device.flops(model.precision.arithmetic),
        expert_hidden_row=experts.layers * hidden_bytes / bandwidth,
        has_fp4_kernel=has_fp4_kernel,
        unpacks=model.precision.bytes < 1 and not has_fp4_kernel,
        prompt_attention=prompt_flops / device.flops("bf16"),
        stream_read=stream_bytes / bandwidth,
        stream_attention=stream_flops / device.flops("fp8" if model.kv_bits == 8 else "bf16"),
        reduce_rounds=sublayers * _rounds(device, ranks),
        reduce_row=sublayers * 2 * hidden_bytes * _byte_seconds(device, ranks),
        exchange_rounds=exchanges * _rounds(device, parallelism.devices),
        exchange_row=exchanges * hidden_bytes * visited * _byte_seconds(device, parallelism.devices),
    )


def _kernels(model: ModelSpec) -> int:
    layers: list[tuple[str, int]] = [("mlp", model.mlps.layers), ("experts", model.experts.layers)]
    layers += [(each.kind, each.layers) for each in model.attention]
    launched, products = (sum(count * _KERNELS[kind][side] for kind, count in layers) for side in (0, 1))
    return _STEP_KERNELS + launched + products * model.precision.block_scaled


def _rounds(device: Device, ranks: int) -> float:
    """Returns a collective's latency, in doublings of the ranks. One across fabrics counts as several."""
    return math.log2(min(ranks, device.per_fabric)) + 4 * math.log2(math.ceil(ranks / device.per_fabric))


def _byte_seconds(device: Device, ranks: int) -> float:
    """Returns the time for each byte of a message that is gathered over the ranks: within fabrics, then across them."""
    near, fabrics = min(ranks, device.per_fabric), math.ceil(ranks / device.per_fabric)
    return (1 - 1 / near) / (device.peer_gb_per_second * 1e9) + (1 - 1 / fabrics) / near / _NETWORK_BYTES_PER_SECOND
