"""Whether the kernels can run a model on this machine, answered without importing them."""

import os
import platform
import sys
from importlib.util import find_spec

from kvbaton_core.engine.builtin.config import ModelConfig

LANES = 16
"""The float32 values in one vector: a cache line. LLVM splits it into as many registers as the processor needs."""
GROUP = 32
"""The 8-bit weights that share a scale."""
GROUP_BYTES = GROUP + 2
DOT_GROUP = 128
"""The same for dot products, and for their activations, since a sum must be scaled where its group ends."""
KV_DTYPES = {"float32": ("float32", "float16"), "bfloat16": ("bfloat16",)}
"""The dtypes that the kernels compute in, each with those in which it can keep KV."""

_SYSTEMS = ("linux", "darwin")
_MACHINES = ("x86_64", "aarch64", "arm64")


def why_not_kernels(config: ModelConfig, block_size: int, int8: bool = False) -> str | None:
    """Returns a short phrase that says why the kernels cannot run the model, or None if they can."""
    sizes = {
        "hidden size": config.hidden_size,
        "MLP size": config.mlp_size,
        "head size": config.head_dim,
        "block size": block_size,
    }
    for name, size in sizes.items():
        if size % LANES:
            return f"the {name} {size} is not a multiple of {LANES}"
    inputs = (config.hidden_size, config.mlp_size, config.heads * config.head_dim)
    if int8 and (uneven := [size for size in inputs if size % GROUP]):
        return f"a matrix has {uneven[0]} inputs, which is not a multiple of {GROUP}"
    if sys.platform not in _SYSTEMS or platform.machine() not in _MACHINES:
        return f"{sys.platform} on {platform.machine()} is not supported"
    if find_spec("numba") is None:
        return "numba is not installed"
    if os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("", "0"):
        return "NUMBA_DISABLE_JIT is set"
    return None
