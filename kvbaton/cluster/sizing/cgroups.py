"""The CPU and memory limits of this process's control groups, in version 1 or 2. psutil reports only the host's.

A limit may be on the process's own group or on any above it, such as a pod's or a systemd slice's. None is infinity.
"""

import math
from pathlib import Path

PROCESS = Path("/proc/self")
_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")
_MEMORY_USED = ("memory.current", "memory.usage_in_bytes")


def cpu_quota() -> float:
    """Returns how many cores' time the process may use."""
    quotas = [_numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for group in _groups("cpu")]
    return min((quota[0] / quota[1] for quota in quotas if len(quota) == 2), default=math.inf)


def memory_limit() -> float:
    return min(map(_memory_limit, _groups("memory")), default=math.inf)


def free_memory() -> float:
    """Returns the bytes that are left under the limits. Cached files count as free, as they do on a host."""
    return max(0, min((_memory_limit(group) - _memory_held(group) for group in _groups("memory")), default=math.inf))


def _memory_limit(group: Path) -> float:
    return min(_numbers(group, *_MEMORY_LIMITS), default=math.inf)


def _memory_held(group: Path) -> int:
    counts = dict(line.split() for line in _lines(group / "memory.stat"))
    # Version 1 counts the groups below this one only under the longer names.
    cached = sum(int(counts.get(f"total_{name}", counts.get(name, 0))) for name in ("active_file", "inactive_file"))
    return max(0, sum(_numbers(group, *_MEMORY_USED)) - cached)


def _groups(controller: str) -> list[Path]:
    """Returns the folders of the process's group and of those above it, wherever the controller may be mounted."""
    memberships = [line.split(":", 2) for line in _lines(PROCESS / "cgroup")]
    paths = {name: Path(path) for _, names, path in memberships for name in names.split(",")}  # "" is version 2
    groups = []
    for line in _lines(PROCESS / "mountinfo"):
        _, _, _, root, mount_point, *_, kind, _, options = line.split(" ")
        if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
            own = paths.get("" if kind == "cgroup2" else controller, Path(root))
            # In a container, the mount's root may be the container's group and not the host's.
            below = own.relative_to(root) if own.is_relative_to(root) else Path()
            groups += [mount_point / path for path in (below, *below.parents)]
    return groups


def _numbers(group: Path, *names: str) -> list[int]:
    """Returns the numbers in those of the files that exist. No limit is written as `max` or -1, which are left out."""
    return [int(word) for name in names for line in _lines(group / name) for word in line.split() if word.isdecimal()]


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").splitlines()
    except OSError:
        return []
