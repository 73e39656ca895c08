"""What this machine has to offer."""

import ipaddress
import math
import os
import shutil
import socket
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import psutil

from kvbaton_core.errors import SetupError
from kvbaton_core.network import rdma_ports

_CGROUP = Path("/sys/fs/cgroup")  # inside a container, psutil reports the host's cores and memory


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

    @classmethod
    def probe(cls) -> "Machine":
        has_vllm, has_nixl = (find_spec(package) is not None for package in ("vllm", "nixl"))
        return cls(_cores(), _free_memory(), _gpu_memory(), has_vllm, _interfaces(), has_nixl, bool(rdma_ports()))

    def __str__(self) -> str:
        gpus = f"{len(self.gpu_memory)} x {min(self.gpu_memory) / 1e9:.0f} GB of GPU" if self.gpu_memory else "no GPU"
        return f"{self.cores} cores, {self.free_memory / 1e9:.0f} GB of free memory and {gpus}"

    def address_on(self, interface: str) -> str:
        """`interface` is a name, or a network such as 10.1.0.0/16, since names may differ from host to host."""
        try:
            network = ipaddress.ip_network(interface, strict=False)
            found = [address for _, address in self.interfaces if ipaddress.ip_address(address) in network]
        except ValueError:
            found = [address for name, address in self.interfaces if name == interface]
        if not found:
            known = ", ".join(f"{name} ({address})" for name, address in self.interfaces)
            raise SetupError(f"kv_interface is {interface}, but the interfaces are {known}")
        return found[0]


def _interfaces() -> tuple[tuple[str, str], ...]:
    every = psutil.net_if_addrs().items()
    return tuple(
        (name, entry.address) for name, entries in every for entry in entries if entry.family == socket.AF_INET
    )


def _cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A second thread on one core adds no arithmetic.
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
    quota = _numbers(_CGROUP / "cpu.max")
    return min(cores, math.ceil(quota[0] / quota[1])) if len(quota) == 2 else cores


def _free_memory() -> int:
    limits = _numbers(_CGROUP / "memory.max") + _numbers(_CGROUP / "memory" / "memory.limit_in_bytes")
    return min([int(psutil.virtual_memory().available), *limits])


def _gpu_memory() -> tuple[int, ...]:
    if not shutil.which("nvidia-smi"):  # spares the seconds that importing torch takes
        return ()
    import torch

    devices = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    return tuple(torch.cuda.get_device_properties(device).total_memory for device in devices)


def _numbers(path: Path) -> list[int]:
    try:
        return [int(word) for word in path.read_text().split() if word.isdecimal()]
    except OSError:
        return []
