"""How one worker's engine is set up, with nothing left on `auto`."""

from dataclasses import dataclass
from typing import Any

from kvbaton_core.rpc.peers import Peering


@dataclass(frozen=True, slots=True)
class BuiltinOptions:
    page_count: int
    block_size: int = 16
    step_tokens: int = 256
    device: str = "cpu"
    dtype: str = "float32"
    """The dtype of the arithmetic, and of the KV unless `kv_dtype` is set."""
    threads: int = 1
    kernels: bool = False
    """Whether compiled kernels, for the CPU or the GPU, run the model, rather than plain PyTorch."""
    kv_dtype: str = ""
    int8: bool = False
    """Whether the weights are rounded to 8 bits as they load. It needs the kernels."""
    draft_tokens: int = 0
    """The most draft tokens that a step verifies for one stream."""


@dataclass(frozen=True, slots=True)
class VllmOptions:
    arguments: dict[str, Any]
    """For vLLM's `EngineArgs`."""
    threads: int | None = 1
    """Per rank. None leaves it to vLLM, which on a GPU loads with many and serves with one."""
    on_gpu: bool = False
    moves_kv: bool = True
    direct: bool = False
    """Whether KV goes through vLLM's NIXL connector, rather than kvbaton's own."""
    has_tiers: bool = False
    lease_seconds: float = 60
    peering: Peering | None = None
    """For the endpoints of several ranks, and for NIXL."""

    @property
    def ranks(self) -> int:
        return int(self.arguments.get("tensor_parallel_size", 1))
