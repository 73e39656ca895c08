"""Memory for chunks, used again and again: the first write to fresh memory costs several times a copy."""

import weakref
from collections import defaultdict, deque

import numpy as np

from kvbaton_core.engine.interface import KvBytes

_SMALLEST_BYTES = 1 << 16


class BufferPool:
    """A buffer returns by itself once nothing refers to it, so no path can leak one or free one that is in use.

    Any thread may call it.
    """

    def __init__(self, keep_bytes: float = 256 << 20) -> None:
        """Idle buffers beyond `keep_bytes` are freed."""
        self._keep_bytes = keep_bytes
        self._idle: dict[int, deque[KvBytes]] = defaultdict(deque)
        self._lent: dict[int, KvBytes] = {}

    @property
    def in_use(self) -> int:
        return len(self._lent)

    @property
    def idle_bytes(self) -> int:
        return sum(size * len(buffers) for size, buffers in self._idle.copy().items())

    def take(self, size_bytes: int) -> KvBytes:
        """It holds whatever its last user left there."""
        capacity = max(_SMALLEST_BYTES, 1 << (size_bytes - 1).bit_length())
        try:
            buffer = self._idle[capacity].pop()  # the newest, which may still be in the processor's cache
        except IndexError:
            buffer = np.empty(capacity, np.uint8)
        # Made from a memoryview, or NumPy would tie its slices to `buffer` and let it die before them.
        data = np.frombuffer(buffer.data, np.uint8, size_bytes)
        address = data.ctypes.data
        self._lent[address] = buffer
        weakref.finalize(data, self._give_back, address)
        return data

    def buffer_of(self, data: KvBytes) -> KvBytes | None:
        """The whole buffer that `data` is the start of, if that is one of this pool's."""
        return self._lent.get(data.ctypes.data)

    def _give_back(self, address: int) -> None:
        buffer = self._lent.pop(address)
        if self.idle_bytes + buffer.nbytes <= self._keep_bytes:
            self._idle[buffer.nbytes].append(buffer)
