"""The systems under test. Each is imported only in its own process, since the peers have their own environment."""

from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name

from benchmarks.engine.workload import KV_TOKENS, System, kv_values_per_token, weight_file_bytes
from benchmarks.processor import has_bfloat16

OURS, OURS_INT8 = "kvbaton", "kvbaton-int8"
LLAMA_CPP = "llama.cpp"

_DRIVERS = {
    OURS: "run_kvbaton:Kvbaton",
    "openvino": "run_openvino:OpenVino",
    "vllm": "run_vllm:Vllm",
    LLAMA_CPP: "run_llama_cpp:LlamaCpp",
}
_PROCESS_BYTES = 600_000_000
_BF16 = has_bfloat16()


@dataclass(frozen=True, slots=True)
class Entry:
    """One setting of one engine."""

    engine: str
    options: dict[str, object]
    by_default: bool = True
    """Whether it may be that engine's best on this processor."""

    @property
    def is_peer(self) -> bool:
        return self.engine != OURS

    @property
    def int8(self) -> bool:
        return bool(self.options.get("int8")) or self.options.get("weights") in ("int8", "Q8_0")

    @property
    def ours(self) -> str:
        """The system that it takes turns with."""
        return OURS_INT8 if self.int8 else OURS

    def load(self, model: Path) -> System:
        system: System = resolve_name(f"{__package__}.{_DRIVERS[self.engine]}")(model, **self.options)
        return system

    def memory(self, model: Path) -> float:
        """Returns about how many bytes it takes, for a checkpoint that is stored in 16 bits."""
        wide = self.options.get("dtype") == "float32"
        weights = weight_file_bytes(model) * (0.6 if self.int8 else 2 if wide else 1)
        return weights + KV_TOKENS * kv_values_per_token(model) * (4 if wide or not _BF16 else 2) + _PROCESS_BYTES


_KV16 = {"KV_CACHE_PRECISION": "bf16" if _BF16 else "f16"}

# Where the processor lacks bfloat16 it is several times slower than float32, and where it has it, twice as fast.
# OpenVINO chooses between them by itself, and keeps KV in 8 bits unless it is told otherwise.
SYSTEMS = {
    OURS: Entry(OURS, {"kernels": True}),
    OURS_INT8: Entry(OURS, {"kernels": True, "int8": True}),
    "kvbaton-float32": Entry(OURS, {"kernels": True, "dtype": "float32"}, False),
    "kvbaton-int8-kv16": Entry(OURS, {"kernels": True, "dtype": "float32", "int8": True, "kv_dtype": "float16"}, False),
    "kvbaton-bf16": Entry(OURS, {"kernels": True, "dtype": "bfloat16"}, False),
    "kvbaton-bf16-int8": Entry(OURS, {"kernels": True, "dtype": "bfloat16", "int8": True}, False),
    "kvbaton-pytorch": Entry(OURS, {"kernels": False, "dtype": "float32"}, False),
    "openvino-16": Entry("openvino", {"weights": "fp16", **_KV16}),
    "openvino-16-kv8": Entry("openvino", {"weights": "fp16"}),
    "openvino-int8": Entry("openvino", {"weights": "int8", **_KV16}),
    "openvino-int8-kv8": Entry("openvino", {"weights": "int8"}),
    "openvino-int8-f32": Entry(
        "openvino", {"weights": "int8", "INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f16"}, _BF16
    ),
    "vllm-eager": Entry("vllm", {"compiled": False, "dtype": "float32"}, not _BF16),
    "vllm-compiled": Entry("vllm", {"compiled": True, "dtype": "float32"}, not _BF16),
    "vllm-eager-bf16": Entry("vllm", {"compiled": False, "dtype": "bfloat16"}, _BF16),
    "vllm-compiled-bf16": Entry("vllm", {"compiled": True, "dtype": "bfloat16"}, _BF16),
    "llama.cpp-bf16": Entry(LLAMA_CPP, {"weights": "BF16", "flash_attention": False}, _BF16),
    "llama.cpp-bf16-flash": Entry(LLAMA_CPP, {"weights": "BF16", "flash_attention": True}, _BF16),
    "llama.cpp-f16": Entry(LLAMA_CPP, {"weights": "F16", "flash_attention": False}, not _BF16),
    "llama.cpp-f16-flash": Entry(LLAMA_CPP, {"weights": "F16", "flash_attention": True}, not _BF16),
    "llama.cpp-q8_0": Entry(LLAMA_CPP, {"weights": "Q8_0", "flash_attention": False}),
    "llama.cpp-q8_0-flash": Entry(LLAMA_CPP, {"weights": "Q8_0", "flash_attention": True}),
}
