"""Measures the bandwidth at which KV has been arriving."""

import time
from collections import deque

_CHUNKS_KEPT = 32
_LEAST_BYTES = 512 << 10  # a smaller chunk's time is mostly that of the call, and says little about the link


class LinkMeter:
    """Divides the bytes of the last chunks by the time in which at least one of them was in flight."""

    def __init__(self) -> None:
        self._transfers: deque[tuple[float, float, int]] = deque(maxlen=_CHUNKS_KEPT)

    @property
    def bytes_per_second(self) -> float:
        """The measured bandwidth, or 0 until there is a measurement."""
        seconds, counted_to = 0.0, float("-inf")
        for began, ended, _ in sorted(self._transfers):
            seconds += max(0.0, ended - max(began, counted_to))
            counted_to = max(counted_to, ended)
        return sum(size for *_, size in self._transfers) / seconds if seconds else 0.0

    @property
    def idle_seconds(self) -> float:
        return time.monotonic() - self._transfers[-1][1] if self._transfers else float("inf")

    def note(self, size_bytes: int, began: float, ended: float) -> None:
        if size_bytes >= _LEAST_BYTES:
            self._transfers.append((began, ended, size_bytes))

    def restart(self, size_bytes: int, began: float, ended: float) -> None:
        """Replaces all measurements with this one."""
        self._transfers.clear()
        self._transfers.append((began, ended, size_bytes))
