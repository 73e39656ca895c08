"""Host memory for KV in transit: a fixed ring of buffers, and a cursor over a chunk that lies in several."""

import weakref
from collections import deque
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

KvBytes = NDArray[np.uint8]

ALIGNMENT = 4096  # which direct I/O needs
_SLOTS = 16


def aligned_bytes(size: int, alignment: int = ALIGNMENT) -> KvBytes:
    """Returns zeros that cost no memory until they are written to."""
    memory = np.zeros(size + alignment, np.uint8)
    offset = -memory.ctypes.data % alignment
    return memory[offset : offset + size]


def fresh_bytes(size: int) -> KvBytes:
    return np.empty(size, np.uint8)


class BufferRing:
    """Lends out the slots of one allocation, which can be pinned and registered once, at start-up.

    A slot returns by itself once nothing refers to it, so no path can leak one or free one that is in use. Any thread
    may call it.
    """

    def __init__(self, slot_bytes: int, allocate: Callable[[int], KvBytes] = aligned_bytes) -> None:
        self.memory = allocate(_SLOTS * slot_bytes)
        self._slot_bytes = slot_bytes
        self._free = deque(range(_SLOTS))

    @property
    def in_use(self) -> int:
        return _SLOTS - len(self._free)

    def take(self, size_bytes: int) -> KvBytes:
        """Returns a buffer with stale contents. If no slot is free it is ordinary memory, so nothing ever waits."""
        if size_bytes > self._slot_bytes:
            return fresh_bytes(size_bytes)
        try:
            slot = self._free.pop()  # the newest, which may still be in the processor's cache
        except IndexError:
            return fresh_bytes(size_bytes)
        # Made from a memoryview, or NumPy would tie its slices to `memory` and let it die before them.
        data = np.frombuffer(self.memory.data, np.uint8, size_bytes, slot * self._slot_bytes)
        weakref.finalize(data, self._free.append, slot)
        return data


class Cursor:
    """Walks through several buffers as if they were one."""

    def __init__(self, buffers: Iterable[KvBytes]) -> None:
        self._ahead = deque(buffers)
        self.remaining = sum(map(len, self._ahead))

    def take(self, size_bytes: int) -> list[KvBytes]:
        """Returns views of the next bytes, or of as many as remain."""
        pieces = []
        while size_bytes and self._ahead:
            piece = self._ahead.popleft()
            if len(piece) > size_bytes:
                self._ahead.appendleft(piece[size_bytes:])
                piece = piece[:size_bytes]
            pieces.append(piece)
            size_bytes -= len(piece)
            self.remaining -= len(piece)
        return pieces
