"""What processor a benchmark runs on. The peers' environment imports this, so it uses only the standard library."""

import platform
from pathlib import Path

_INSTRUCTIONS = {
    "avx2": "AVX2",
    "avx_vnni": "AVX-VNNI",
    "avx512f": "AVX-512",
    "avx512_bf16": "AVX-512 BF16",
    "avx512_vnni": "AVX-512 VNNI",
    "avx512_fp16": "AVX-512 FP16",
    "amx_bf16": "AMX BF16",
    "amx_int8": "AMX INT8",
    "asimd": "NEON",
    "asimddp": "NEON dot product",
    "i8mm": "NEON I8MM",
    "bf16": "NEON BF16",
    "sve": "SVE",
}
"""By Linux's name for each."""


def cpu_name() -> str:
    return _field("model name") or platform.machine()


def instructions() -> list[str]:
    """Returns the instruction sets that bear on a model's arithmetic."""
    flags = _field("flags", "Features").split()
    return [name for flag, name in _INSTRUCTIONS.items() if flag in flags]


def has_bfloat16() -> bool:
    return any(name.endswith("BF16") for name in instructions())


def describe_cpu(name: str, instructions: list[str]) -> str:
    return f"{name} ({', '.join(instructions)})" if instructions else name


def _field(*names: str) -> str:
    fields = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    return next((value.strip() for name, _, value in fields if name.strip() in names), "")
