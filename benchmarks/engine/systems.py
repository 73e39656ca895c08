"""The systems under test. Each is imported only in its own process, since the peers have their own environment."""

from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name

from benchmarks.engine.workload import System

OURS = "kvbaton"


@dataclass(frozen=True, slots=True)
class Entry:
    driver: str
    options: dict[str, bool]
    is_peer: bool = True
    sets_the_bar: bool = True
    """Whether the targets are measured against it. The others are shown as information."""
    by_default: bool = True

    def load(self, model: Path) -> System:
        system: System = resolve_name(f"{__package__}.{self.driver}")(model, **self.options)
        return system


SYSTEMS = {
    OURS: Entry("run_kvbaton:Kvbaton", {"kernels": True}, is_peer=False, sets_the_bar=False),
    "kvbaton-pytorch": Entry("run_kvbaton:Kvbaton", {"kernels": False}, is_peer=False, sets_the_bar=False),
    "vllm-eager": Entry("run_vllm:Vllm", {"compiled": False}, by_default=False),
    "vllm-compiled": Entry("run_vllm:Vllm", {"compiled": True}),
    "llama.cpp-f16": Entry("run_llama_cpp:LlamaCpp", {"int8": False, "flash_attention": False}),
    "llama.cpp-f16-flash": Entry("run_llama_cpp:LlamaCpp", {"int8": False, "flash_attention": True}),
    "llama.cpp-q8_0": Entry("run_llama_cpp:LlamaCpp", {"int8": True, "flash_attention": False}, sets_the_bar=False),
}
