"""The kinds of worker that a model and a device allow."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kvbaton.planner.cost import LinkCost
from kvbaton.planner.hardware.devices import Device
from kvbaton.planner.hardware.models import ModelSpec
from kvbaton.planner.hardware.roofline import step_cost
from kvbaton.planner.hardware.shard import MeanLengths
from kvbaton.planner.layout import ErrorBand, Parallelism, WorkerKind
from kvbaton.planner.link import assume_link
from kvbaton_core.kv.format import KvFormat

ERROR_BANDS = {"dense": ErrorBand(0.11, 0.22), "experts": ErrorBand(0.17, 0.22)}
"""From `python -m benchmarks.planner fit`. No split run of a dense model is public, so that band is the experts'."""
MEASURED_DEVICES = ("h100", "h200", "b200", "b300", "gb200", "gb300")
_MEMORY_SHARE = 0.9  # a little under vLLM's default, so capacity errs low
_ACTIVATION_BYTES = 1.25e9  # on each device
_BLOCK_SIZE = 16
_SCALE_BLOCK = 128
_STEP_TOKENS = 2048
_LEAST_CONTEXT = 1024
_USUAL_LENGTHS = MeanLengths()


def parallelisms(model: ModelSpec, sizes: Sequence[int]) -> Iterator[Parallelism]:
    """Yields the ways to spread the model over each number of devices."""
    for size in sizes:
        yield Parallelism(size)
        if model.experts.layers and size > 1:
            yield Parallelism(size, expert=size)
            yield Parallelism(data=size, expert=size)


def kv_budget(model: ModelSpec, device: Device, parallelism: Parallelism) -> float:
    """Returns the bytes that each device has left for KV."""
    weights = model.rank_bytes(parallelism.tensor, parallelism.devices)
    return device.memory_gb * 1e9 * _MEMORY_SHARE - _ACTIVATION_BYTES - weights


def divides(model: ModelSpec, parallelism: Parallelism) -> bool:
    """Returns whether the devices can share the model's heads and experts evenly."""
    has_experts_enough = model.experts.total % parallelism.expert == 0
    return (
        model.shards_over(parallelism.tensor) and has_experts_enough and parallelism.devices % parallelism.expert == 0
    )


def worker_kind(
    model: ModelSpec, device: Device, parallelism: Parallelism, link: LinkCost, lengths: MeanLengths = _USUAL_LENGTHS
) -> WorkerKind | None:
    """Returns the worker, or None if the model does not fit or divide in that way. `link` is each device's.

    The simulator's pages are all of one size, so a window or a state is spread over the tokens of the mean context.
    """
    ranks, budget = parallelism.tensor, kv_budget(model, device, parallelism)
    if not divides(model, parallelism) or budget < model.kv_bytes(_LEAST_CONTEXT, ranks):
        return None
    token_bytes = model.kv_bytes(lengths.context, ranks) / lengths.context
    kv_format = KvFormat(
        *(model.name, model.name, "vllm", "fp8" if model.kv_bits == 8 else "bfloat16"),
        block_size=_BLOCK_SIZE,
        page_bytes=math.ceil(_BLOCK_SIZE * token_bytes * ranks),
        layout=device.attention,
        ranks=parallelism.devices,
        window_tokens=max((int(each.keeps) for each in model.attention if each.keeps < math.inf), default=0),
        state_bytes=sum(each.layers * each.state_bytes for each in model.attention),
    )
    link, kv_format = assume_link(link, kv_format)
    # An attention replica takes a whole prompt in a step, since the others cannot help it.
    step_tokens = _STEP_TOKENS if parallelism.data == 1 else parallelism.data * max(_STEP_TOKENS, round(lengths.prompt))
    return WorkerKind(
        device=device.name,
        cost=step_cost(model, device, parallelism, lengths),
        link=link,
        kv_format=replace(kv_format, direct=kv_format.direct or model.is_hybrid),
        kv_tokens=parallelism.data * int(budget / token_bytes / _BLOCK_SIZE) * _BLOCK_SIZE,
        max_context=_longest_request(model, ranks, budget),
        step_tokens=step_tokens,
        replicas=parallelism.data,
        expert_ranks=parallelism.expert,
        copies_kv_heads=any(1 < ranks > each.kv_heads for each in model.attention if each.kind in ("full", "sliding")),
        unservable=_why_unservable(model, device, parallelism),
        error_band=ERROR_BANDS[model.family],
    )


def _longest_request(model: ModelSpec, ranks: int, budget: float) -> int:
    return bisect_right(range(1, model.max_context + 1), budget, key=lambda tokens: model.kv_bytes(tokens, ranks))


def _why_unservable(model: ModelSpec, device: Device, parallelism: Parallelism) -> str | None:
    if parallelism.data > 1:
        return "kvbaton has no data-parallel attention"
    if parallelism.devices > device.per_host:
        return f"a worker must fit on one host, of {device.per_host} devices"
    if parallelism.expert not in (1, parallelism.devices):
        return "vLLM spreads experts over all of a worker's devices, or none"
    sliced = model.mlps.widths if parallelism.expert > 1 else (*model.mlps.widths, model.experts.width)
    if model.precision.block_scaled and any(width % (_SCALE_BLOCK * parallelism.tensor) for width in sliced):
        return f"vLLM may refuse weights whose blocks of {_SCALE_BLOCK} the ranks cannot share whole"
    return None
