"""Whether anything else used the cores. vLLM's two threads wait for each other, so even a little can ruin its run."""

import time
from contextlib import suppress

import psutil

_NOISY = 0.15  # cores


class Neighbours:
    """Counts from when it is made."""

    def __init__(self) -> None:
        self._began, self._used = time.monotonic(), _seconds_used_by_others()

    @property
    def cores(self) -> float:
        return max(0.0, _seconds_used_by_others() - self._used) / (time.monotonic() - self._began)


def noise_remarks(cores: float) -> list[str]:
    return [f"other programs used {cores:.2f} cores"] if cores > _NOISY else []


def _seconds_used_by_others() -> float:
    machine, benchmark = psutil.cpu_times(), psutil.Process()
    seconds = machine.user + machine.nice + machine.system + machine.steal
    for process in [benchmark, *benchmark.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            own = process.cpu_times()
            seconds -= own.user + own.system + own.children_user + own.children_system
    return float(seconds)
