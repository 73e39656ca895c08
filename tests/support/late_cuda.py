"""A stand-in for `torch.cuda` that runs queued work on CPU tensors, as late as CUDA's rules allow.

An operation runs only when some thread waits for it, so a missing wait gives wrong bytes every time. It has types and
needs torch alone, because `scripts/gpu_check --device cpu` runs on it too.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from kvbaton_core.kv.buffers import KvBytes


class LateStream:
    """A queue of work that runs in order, on whichever thread waits for it."""

    def __init__(self) -> None:
        self.finished = 0
        self.queued = 0
        self._work: deque[Callable[[], object]] = deque()
        self._lock = threading.RLock()

    def queue(self, work: Callable[[], object]) -> int:
        """Returns the count that `finished` has once this work has run."""
        with self._lock:
            self._work.append(work)
            self.queued += 1
            return self.queued

    def run_until(self, count: int) -> None:
        with self._lock, _disable_current_modes(), torch.inference_mode():
            while self.finished < count:
                work = self._work.popleft()
                self.finished += 1
                work()

    def wait_stream(self, other: "LateStream") -> None:
        self.queue(partial(other.run_until, other.queued))

    def synchronize(self) -> None:
        self.run_until(self.queued)


class LateEvent:
    """A place in a stream. As in CUDA, one that was never recorded counts as complete."""

    def __init__(self, before_wait: Callable[[], object]) -> None:
        self._before_wait = before_wait
        self._stream, self._place = LateStream(), 0
        self._reached_at: list[float] = []

    def record(self, stream: LateStream) -> None:
        self._reached_at = reached_at = []
        self._stream, self._place = stream, stream.queue(lambda: reached_at.append(time.perf_counter()))

    def query(self) -> bool:
        return self._stream.finished >= self._place

    def synchronize(self) -> None:
        self._before_wait()
        self._stream.run_until(self._place)

    def elapsed_time(self, end: "LateEvent") -> float:
        """Returns milliseconds, and raises unless both events are complete."""
        return 1000 * (end._reached_at[0] - self._reached_at[0])


class _ThreadState(threading.local):
    device: object = "cuda:0"
    stream: LateStream | None = None


class LateCuda:
    """The part of `torch.cuda` that kvbaton uses. Work is deferred inside `stream`, and runs at once outside it."""

    def __init__(self) -> None:
        self.before_wait: Callable[[], object] = lambda: None
        """Runs on a thread that is about to wait for an event, so that a test can hold it there."""
        self.devices_used: set[object] = set()
        """The devices on which CUDA would have created a context."""
        self._default = LateStream()
        self._streams = [self._default]
        self._thread = _ThreadState()
        self._pinned: list[Tensor] = []

    def Stream(self, device: torch.device, priority: int = 0) -> LateStream:
        self._streams.append(stream := LateStream())
        return stream

    def Event(self, enable_timing: bool = False, blocking: bool = False) -> LateEvent:
        return LateEvent(lambda: self.before_wait())

    def default_stream(self, device: torch.device | None = None) -> LateStream:
        return self._default

    def current_stream(self, device: torch.device | None = None) -> LateStream:
        return self._thread.stream or self._default

    def set_device(self, device: torch.device) -> None:
        self._thread.device = device

    @contextmanager
    def stream(self, stream: LateStream) -> Iterator[None]:
        stream_before, device_before = self._thread.stream, self._thread.device
        self._thread.stream = stream
        try:
            with _Deferring(stream, self._without_owner):
                yield
        finally:
            self._thread.stream = stream_before
            self.devices_used.add(device_before)  # torch selects it again on the way out

    def synchronize(self, device: torch.device | None = None) -> None:
        for stream in self._streams:
            stream.synchronize()

    def _sleep(self, cycles: int) -> None:
        """Does nothing, since no work could be any later."""

    # The rest is for tests, and is not in `torch.cuda`.

    def on_default_stream(self) -> AbstractContextManager[None]:
        return self.stream(self._default)

    def run_in_turns(self) -> None:
        """Runs all queued work, one operation from each stream at a time."""
        while busy := [stream for stream in self._streams if stream.finished < stream.queued]:
            for stream in busy:
                stream.run_until(min(stream.finished + 1, stream.queued))

    def pin(self, memory: KvBytes) -> None:
        """Has queued copies refer to this memory by address, as a GPU does, so that they keep no buffer in it alive."""
        self._pinned.append(torch.from_numpy(memory))

    def _without_owner(self, argument: object) -> object:
        for memory in self._pinned:
            if isinstance(argument, Tensor) and 0 <= (start := argument.data_ptr() - memory.data_ptr()) < len(memory):
                return memory[start : start + argument.nbytes].view(argument.dtype).view(argument.shape)
        return argument


class _Deferring(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Queues each operation that writes to a tensor."""

    def __init__(self, stream: LateStream, without_owner: Callable[[object], object]) -> None:
        self._stream = stream
        self._without_owner = without_owner

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or func is torch.ops.aten.empty.memory_format:
            return func(*args, **kwargs)
        if not func._schema.is_mutable:
            raise NotImplementedError(f"{func} makes a new tensor, and only writes to existing ones can be deferred")
        with _disable_current_modes():
            self._stream.queue(partial(func, *map(self._without_owner, args), **kwargs))
        return kwargs.get("out", args[0])

    # The base class also saves and restores process-wide flags, which two threads would leave set.
    def __enter__(self) -> None:
        torch._C._push_on_torch_dispatch_stack(self)

    def __exit__(self, *failure: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it imports it, which takes seconds
