"""How one worker's engine is set up, with nothing left on `auto`."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class EngineOptions:
    page_count: int
    block_size: int = 16
    step_tokens: int = 256
    device: str = "cpu"
    dtype: str = "float32"
    """Of the arithmetic and of the KV."""
    threads: int = 1
    kernels: bool = False
    """Whether the compiled CPU kernels run the model, rather than PyTorch."""
