"""What this machine has to offer."""

import math
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")  # inside a container, psutil reports the host's cores and memory


@dataclass(frozen=True, slots=True)
class Machine:
    cores: int
    free_memory: int
    gpu_memory: tuple[int, ...] = ()
    """The total of each GPU that torch can use."""

    @classmethod
    def probe(cls) -> "Machine":
        return cls(_cores(), _free_memory(), _gpu_memory())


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
