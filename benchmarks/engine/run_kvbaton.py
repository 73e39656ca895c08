"""kvbaton's built-in engine, driven as a worker drives it."""

from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.engine.workload import MAX_STREAMS, STREAM_TOKENS
from kvbaton.cluster.sizing.builtin import choose_dtype
from kvbaton.cluster.sizing.machine import Machine
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.engine.builtin.engine import BuiltinEngine
from kvbaton_core.engine.builtin.factory import load_engine
from kvbaton_core.engine.builtin.torch_model import TorchModel
from kvbaton_core.engine.options import BuiltinOptions
from kvbaton_core.jobs import Job, JobEvent, Sampling, Token
from kvbaton_core.settings import Settings

_BLOCK_SIZE = 16


def load_kernels(model: Path, options: BuiltinOptions) -> BuiltinEngine:
    """With no falling back to PyTorch, if the options ask for the kernels."""
    engine = load_engine(Checkpoint.open(model), options)
    if options.kernels and isinstance(engine.model, TorchModel):
        raise RuntimeError("the kernels did not load")
    return engine


def auto_dtype(checkpoint: Checkpoint) -> str:
    """Returns what `dtype: auto` comes to on this machine's processor."""
    machine = replace(Machine.probe(), gpu_memory=())
    chosen = choose_dtype(Settings.model_construct(engine="builtin"), [machine], checkpoint.config)
    return "float32" if chosen == "auto" else chosen


class Kvbaton:
    def __init__(self, model: Path, **options: Any) -> None:
        self._checkpoint = Checkpoint.open(model)
        options.setdefault("dtype", auto_dtype(self._checkpoint))
        self._options = BuiltinOptions(MAX_STREAMS * STREAM_TOKENS // _BLOCK_SIZE, _BLOCK_SIZE, **options)
        self._engine = load_kernels(model, self._options)

    def start(self, stream: int, prompt: list[int], max_tokens: int) -> None:
        self._engine.add(Job(str(stream), prompt, Sampling(max_tokens)))

    def step(self) -> list[tuple[int, int]]:
        events: list[JobEvent] = []
        self._engine.step(events.extend)
        return [(int(event.job_id), event.token_id) for event in events if isinstance(event, Token)]

    def stop_all(self) -> None:
        for stream in range(MAX_STREAMS):
            self._engine.abort(str(stream))
        while self._engine.touch_pages():  # as a worker does between requests
            pass

    def describe(self) -> dict[str, object]:
        written_pages = max(self._engine.stats().kv_pages_cached, self._engine.touched_pages)
        return {
            "versions": {name: version(name) for name in ("kvbaton", "numba", "torch")},
            "settings": repr(self._options),
            "weight_file_bytes": sum(path.stat().st_size for path in self._checkpoint.weight_files),
            # A page takes no memory until it is first written to.
            "kv_used_bytes": written_pages * self._engine.kv_format.page_bytes,
        }
