"""Probes this machine's cores, memory, GPUs, network interfaces and optional packages."""

import ipaddress
import math
import os
import platform
import shutil
import socket
from dataclasses import dataclass
from importlib.util import find_spec

import psutil

from kvbaton.cluster.sizing import cgroups
from kvbaton.cluster.sizing.gpus import find_gpus, triton_problem
from kvbaton_core.errors import SetupError
from kvbaton_core.rpc.network import rdma_ports
from kvbaton_core.tiers.folder import HOST_MEMORY, host_path


@dataclass(frozen=True, slots=True)
class Machine:
    cores: int
    free_memory: int
    gpu_memory: tuple[int, ...] = ()
    """The total of each GPU that torch can use."""
    has_vllm: bool = False
    interfaces: tuple[tuple[str, str], ...] = ()
    """Names with IPv4 addresses."""
    has_nixl: bool = False
    has_rdma: bool = False
    gpu_error: str = ""
    """Why torch cannot use the GPUs that nvidia-smi lists."""
    gpu_warning: str = ""
    """Why nvidia-smi is here and lists no GPU."""
    triton_problem: str = ""
    """What vLLM lacks for compiling its GPU kernels."""
    has_bfloat16: bool = False
    """Whether the processor has AMD's AVX-512 BF16. Intel's has a lower peak than its float32, and Arm's is untimed."""
    shared_memory: int = 0
    """The size of /dev/shm, used or not: in a rollout, the cluster's own tier has filled it."""
    host_tiers: tuple[str, ...] = ()
    """The clusters that have a KV tier there."""
    workers_per_gpu: int = 0
    """How many workers share each GPU, where other models' do too. Otherwise it follows from the pools."""

    @classmethod
    def probe(cls) -> "Machine":
        free_memory, gpus = _free_memory(), find_gpus()
        return cls(
            cores=_cores(),
            free_memory=free_memory,
            gpu_memory=gpus.memory,
            has_vllm=find_spec("vllm") is not None,
            interfaces=_interfaces(),
            has_nixl=find_spec("nixl") is not None,
            has_rdma=bool(rdma_ports()),
            gpu_error=gpus.error,
            gpu_warning=gpus.warning,
            triton_problem=triton_problem() if gpus.memory else "",
            has_bfloat16=_has_bfloat16(),
            shared_memory=shutil.disk_usage(HOST_MEMORY).total if HOST_MEMORY.is_dir() else 0,
            host_tiers=_host_tiers(),
        )

    def __str__(self) -> str:
        gpus = f"{len(self.gpu_memory)} x {min(self.gpu_memory) / 1e9:.0f} GB of GPU" if self.gpu_memory else "no GPU"
        return f"{self.cores} cores, {self.free_memory / 1e9:.0f} GB of free memory and {gpus}"

    def address_on(self, interface: str) -> str:
        """Returns the address on an interface, given by name or, since names vary, as a network like 10.1.0.0/16."""
        try:
            network = ipaddress.ip_network(interface, strict=False)
            found = [address for _, address in self.interfaces if ipaddress.ip_address(address) in network]
        except ValueError:
            found = [address for name, address in self.interfaces if name == interface]
        if not found:
            known = ", ".join(f"{name} ({address})" for name, address in self.interfaces)
            raise SetupError(f"kv_interface is {interface}, but the interfaces are {known}")
        return found[0]


def _has_bfloat16() -> bool:
    if platform.machine() != "x86_64" or not find_spec("llvmlite"):
        return False
    from llvmlite.binding import get_host_cpu_features  # large, and most processes only read a `Machine`

    features = get_host_cpu_features()
    return bool(features.get("avx512bf16") and features.get("sse4a"))  # only AMD has the second


def _host_tiers() -> tuple[str, ...]:
    prefix = host_path("").name
    return tuple(path.name.removeprefix(prefix) for path in HOST_MEMORY.glob(f"{prefix}*"))


def _interfaces() -> tuple[tuple[str, str], ...]:
    every = psutil.net_if_addrs().items()
    return tuple((name, each.address) for name, entries in every for each in entries if each.family == socket.AF_INET)


def _cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A second thread on one core adds no arithmetic, and one that is throttled holds up the others in each step.
    return max(1, math.floor(min(allowed, psutil.cpu_count(logical=False) or allowed, cgroups.cpu_quota())))


def _free_memory() -> int:
    return int(min(psutil.virtual_memory().available, cgroups.free_memory()))


def total_memory() -> int:
    """Returns the memory that would be free if nothing else ran here."""
    return int(min(psutil.virtual_memory().total, cgroups.memory_limit()))
