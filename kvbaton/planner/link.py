"""The path that a planned worker's KV takes, and what a plan says about it."""

from dataclasses import replace
from typing import Any

from kvbaton.planner.cost import LinkCost
from kvbaton.planner.layout import WorkerKind
from kvbaton_core.kv.format import KvFormat

_HOST_BYTES_PER_SECOND = 1e9  # for each rank: about what `make bench-handoff` measures on two cores
_HOST_SPEED = f"only about {_HOST_BYTES_PER_SECOND / 1e9:g} GB/s for each rank, on two cores"


def assume_link(each_device: LinkCost, kv_format: KvFormat) -> tuple[LinkCost, KvFormat]:
    """Returns a worker's link and KV format. Under vLLM, more than host memory has carried takes the direct path."""
    if kv_format.engine == "vllm" and each_device.bytes_per_second > _HOST_BYTES_PER_SECOND:
        kv_format = replace(kv_format, direct=True)
    return LinkCost(each_device.bytes_per_second * kv_format.ranks, each_device.latency), kv_format


def link_json(kind: WorkerKind) -> dict[str, Any]:
    return {
        "gb_per_second": _device_gb_per_second(kind),
        "measured": kind.link.measured,
        "path": "device_to_device" if kind.kv_format.direct else "host_memory",
    }


def link_assumption(kind: WorkerKind) -> str | None:
    """Returns the sentence that says that the link's speed is assumed, or None if it was measured."""
    if kind.link.measured:
        return None
    return (
        f"The link speed, {_device_gb_per_second(kind):.3g} GB/s for each device, is an assumption that nothing here "
        "has measured on a GPU; `kvbaton profile` measures yours."
    )


def link_note(kind: WorkerKind) -> str:
    """Returns the sentences that say how the hand-off was simulated, and what that needs."""
    if kind.kv_format.direct:
        path = "Split layouts need `transport: nixl`, with which vLLM pulls KV device to device once a prompt is done."
    else:
        path = "In split layouts KV goes through host memory after each prefill step, while the next step runs."
    return path if kind.link.measured else f"{path} The transports through host memory have measured {_HOST_SPEED}."


def _device_gb_per_second(kind: WorkerKind) -> float:
    return kind.link.bytes_per_second / kind.devices / 1e9
