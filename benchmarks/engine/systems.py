"""The systems under test. Each is imported only in its own process, since the peers have their own environment."""

from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name

from benchmarks.engine.workload import System

OURS, OURS_INT8 = "kvbaton", "kvbaton-int8"


@dataclass(frozen=True, slots=True)
class Entry:
    driver: str
    options: dict[str, object]
    is_peer: bool = True
    bar_for: str | None = OURS
    """The system whose targets are measured against this one."""
    by_default: bool = True

    def load(self, model: Path) -> System:
        system: System = resolve_name(f"{__package__}.{self.driver}")(model, **self.options)
        return system


SYSTEMS = {
    OURS: Entry("run_kvbaton:Kvbaton", {"kernels": True}, is_peer=False, bar_for=None),
    OURS_INT8: Entry("run_kvbaton:Kvbaton", {"kernels": True, "int8": True}, is_peer=False, bar_for=None),
    "kvbaton-int8-kv16": Entry(
        "run_kvbaton:Kvbaton", {"kernels": True, "int8": True, "kv_dtype": "float16"}, is_peer=False, bar_for=None
    ),
    "kvbaton-bf16": Entry("run_kvbaton:Kvbaton", {"kernels": True, "dtype": "bfloat16"}, is_peer=False, bar_for=None),
    "kvbaton-bf16-int8": Entry(
        "run_kvbaton:Kvbaton", {"kernels": True, "dtype": "bfloat16", "int8": True}, is_peer=False, bar_for=None
    ),
    "kvbaton-pytorch": Entry("run_kvbaton:Kvbaton", {"kernels": False}, is_peer=False, bar_for=None),
    "vllm-eager": Entry("run_vllm:Vllm", {"compiled": False}, by_default=False),
    "vllm-compiled": Entry("run_vllm:Vllm", {"compiled": True}),
    "vllm-eager-bf16": Entry("run_vllm:Vllm", {"compiled": False, "dtype": "bfloat16"}, by_default=False),
    "llama.cpp-f16": Entry("run_llama_cpp:LlamaCpp", {"int8": False, "flash_attention": False}),
    "llama.cpp-f16-flash": Entry("run_llama_cpp:LlamaCpp", {"int8": False, "flash_attention": True}),
    "llama.cpp-q8_0": Entry("run_llama_cpp:LlamaCpp", {"int8": True, "flash_attention": False}, bar_for=OURS_INT8),
    "llama.cpp-q8_0-flash": Entry("run_llama_cpp:LlamaCpp", {"int8": True, "flash_attention": True}, bar_for=OURS_INT8),
}
