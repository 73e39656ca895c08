"""Chooses what the settings leave on `auto`, from the machines: model, engine, transport and latency targets."""

from collections.abc import Sequence
from typing import Any

from kvbaton.cluster import Progress
from kvbaton.cluster.sizing.machine import Machine
from kvbaton.cluster.sizing.vllm import INSTALL_VLLM, has_several_ranks, why_only_nixl
from kvbaton.reports.shared import duration
from kvbaton_core.errors import SetupError
from kvbaton_core.kv.nixl_agent import INSTALL_NIXL
from kvbaton_core.settings import EngineName, Settings, TransportName

DEFAULT_CPU_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_GPU_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
# What `kvbaton plan` holds a trace to. A 70B model's step on several GPUs leaves room under it for a batch.
GPU_TARGETS = {"ttft": 2.0, "tpot": 0.05}


def resolve_defaults(settings: Settings, machines: Sequence[Machine], progress: Progress) -> Settings:
    """Returns the settings with the model, engine and latency targets that suit these machines."""
    with_gpus = [machine for machine in machines if machine.gpu_memory]
    if with_gpus:
        settings = _with_gpu_targets(settings, progress)
    elif errors := [machine.gpu_error for machine in machines if machine.gpu_error]:
        raise SetupError(errors[0])
    model = settings.model or (DEFAULT_GPU_MODEL if with_gpus else DEFAULT_CPU_MODEL)
    engine = choose_engine(settings.engine, (with_gpus or machines)[0], progress)
    return settings.model_copy(update={"model": model, "engine": engine})


def _with_gpu_targets(settings: Settings, progress: Progress) -> Settings:
    """Returns the settings with a GPU's latency targets in place of those that the user has not set."""
    unset = {name: seconds for name, seconds in GPU_TARGETS.items() if name not in settings.model_fields_set}
    if unset:
        progress("On GPUs, by default, " + " and ".join(f"{name} is {duration(unset[name])}" for name in unset))
    return settings.model_copy(update=unset)


def choose_engine(wanted: EngineName, machine: Machine, progress: Progress) -> EngineName:
    if wanted == "vllm" and not machine.has_vllm:
        raise SetupError(f"vLLM is not installed; {INSTALL_VLLM}")
    if wanted != "auto":
        return wanted
    if machine.gpu_memory and not machine.has_vllm:
        progress(f"There is a GPU but no vLLM, so the built-in engine runs. To get vLLM, {INSTALL_VLLM}")
    return "vllm" if machine.gpu_memory and machine.has_vllm else "builtin"


def check_transport(settings: Settings, machines: Sequence[Machine]) -> None:
    """Refuses a transport that was asked for and cannot run. `machines` are those that may run workers."""
    if settings.transport == "ray" and settings.kv_interface:
        raise SetupError("kv_interface is set, but Ray's object store uses Ray's own address; use --transport grpc")
    if settings.transport == "nixl" and (lack := _lack_of_nixl(machines)):
        raise SetupError(f"{lack}, or use --transport auto")


def choose_transport(
    settings: Settings, machines: Sequence[Machine], config: dict[str, Any], progress: Progress
) -> TransportName:
    """Returns the transport for `auto`. Under vLLM, NIXL has no checksums, so it is used only where it is needed."""
    if settings.transport != "auto":
        return settings.transport
    why_not = _lack_of_nixl(machines)
    # Without RDMA, NIXL would use TCP, less well than gRPC and without the cluster's token.
    if (
        not why_not
        and (settings.ray_address or settings.kv_interface)
        and not all(machine.has_rdma for machine in machines)
    ):
        why_not = "not every host has RDMA; set --transport nixl to use it over TCP, on a network that you trust"
    if settings.engine != "vllm":
        if not why_not and not settings.kv_interface:
            return "nixl"
    elif need := why_only_nixl(settings, config):
        if not why_not:
            return "nixl"
        progress(f"Only NIXL can move this KV, since {need}, but {why_not}")
    # The user's choice of network, and shards, need gRPC.
    return "grpc" if settings.kv_interface or settings.ray_address or has_several_ranks(settings) else "ray"


def _lack_of_nixl(machines: Sequence[Machine]) -> str | None:
    lacking = sum(not machine.has_nixl for machine in machines)
    where = f" on {lacking} of the {len(machines)} hosts" if machines[1:] else ""
    return f"NIXL is not installed{where}; {INSTALL_NIXL}" if lacking else None
