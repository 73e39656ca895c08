"""Stand-ins for CUDA graphs, on CPU tensors and Triton's interpreter, and for the GPU's sampling noise.

A replay repeats the recorded operations on the tensors and numbers that they had when they were captured, so a stale
tensor or a length that was read on the host gives wrong values. It has types, because `scripts/gpu_check` uses it too.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

_NEEDS_THE_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def numpy_noise(keys: list[list[int]], size: int) -> torch.Tensor:
    rows = [np.random.Generator(np.random.PCG64(key)).standard_exponential(size, np.float32) for key in keys]
    return torch.from_numpy(np.stack(rows))


class Recording(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """The operations of PyTorch that run inside it, views aside. It refuses those that would wait for a GPU."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations: list[Callable[[], object]] = []
        self.replays = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _NEEDS_THE_HOST & set(func.tags):
            raise RuntimeError(f"{func} may need a tensor's values on the host")
        run = partial(func, *args, **kwargs or {})
        results = run()
        if "empty" in func.__name__:  # other graphs share this memory, and may have left anything in it
            self.operations.append(partial(results.fill_, torch.nan))
        elif not func.is_view:
            self.operations.append(partial(_run_into, run, results))
        return results

    def replay(self) -> None:
        self.replays += 1
        with _disable_current_modes():
            for operation in self.operations:
                operation()


def _run_into(run: Callable[[], object], results: object) -> None:
    for old, new in zip(tree_leaves(results), tree_leaves(run()), strict=True):
        old.copy_(new)


class ReplayedCuda:
    """The part of `torch.cuda` that captures graphs."""

    def __init__(self) -> None:
        self.graphs: list[Recording] = []

    def graph_pool_handle(self) -> None:
        pass

    def CUDAGraph(self) -> Recording:
        self.graphs.append(graph := Recording())
        return graph

    @contextmanager
    def graph(self, graph: Recording, pool: None, capture_error_mode: str) -> Iterator[None]:
        """Records the block's work. As in a real capture, Triton's kernels do not run."""
        from triton.runtime.interpreter import InterpretedFunction

        launch = InterpretedFunction.run

        def record(*args: object, **kwargs: object) -> None:
            graph.operations.append(partial(launch, *args, **kwargs))

        with patch.object(InterpretedFunction, "run", record), graph:
            yield
