"""LoRA adapters in each of vLLM's ranks."""

from collections.abc import Iterator
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from vllm.lora.lora_model import LoRAModel
from vllm.lora.lora_weights import LoRALayerWeights

# MLA multiplies this module's weights into its attention at start-up, and decodes without calling it.
_ABSORBED = ".kv_b_proj"


def add_lora(runner: Any, lora_id: int, path: str) -> str:
    """Registers an adapter and tries it in a slot. Returns what is wrong with it, or nothing.

    vLLM's own loader passes over the modules that it cannot adapt, and would give other tokens than PEFT does.
    """
    manager = runner.lora_manager._adapter_manager
    adaptable = {part for name in manager.modules for part in manager.packed_modules.get(name, [name])}
    mapper = getattr(manager.model, "hf_to_vllm_mapper", None)
    renamer = mapper and mapper.get_rename_mapper()
    try:
        matrices, loras = load_file(path), {}
        for module in [key.removesuffix(".a") for key in matrices if key.endswith(".a")]:
            name = (renamer._map_name(f"{module}.") or "").removesuffix(".") if renamer else module
            if name not in adaptable or name.endswith(_ABSORBED):
                return f"vLLM cannot apply LoRA to {module}"
            a, b = matrices[f"{module}.a"], matrices[f"{module}.b"]
            loras[name] = LoRALayerWeights(name, rank=len(a), lora_alpha=len(a), lora_a=a, lora_b=b)
        with torch.inference_mode():
            manager.add_adapter(LoRAModel(lora_id, max(each.rank for each in loras.values()), loras))
            manager.activate_adapter(lora_id)
    except Exception as error:  # raised in one rank, it would leave the others' replies unread
        return f"vLLM cannot load it: {error!r}"
    return ""


def replace_arithmetic(runner: Any) -> None:
    """Takes vLLM's LoRA arithmetic out of the LM head, and on a CPU replaces the rest of it.

    The head's kernels take it that the logits have a row for each request. Given the fewer rows of a prompt that is
    being scored, they would read and write past the end.
    """
    for wrapper in runner.lora_manager._adapter_manager.punica_wrapper_mapping.values():
        wrapper.add_lora_logits = _add_nothing
        if runner.device.type == "cpu":
            products = _CpuProducts(wrapper)
            wrapper._apply_shrink, wrapper._apply_expand = products.shrink, products.expand
            wrapper.add_lora_embedding = _add_nothing


class _CpuProducts:
    """Multiplies run by run. vLLM's own gives a request with no adapter the last slot's, and copies for each token."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper

    def shrink(self, y: Tensor, x: Tensor, a: Tensor, scale: float) -> None:
        for slot, rows in self._runs():
            y[rows] = scale * (x[rows].to(a.dtype) @ a[slot, 0].T)

    def expand(self, y: Tensor, x: Tensor, b: Tensor, offset: int, width: int, add_inputs: bool = True) -> None:
        columns = y[:, offset : offset + width]
        if not add_inputs:
            columns.zero_()
        for slot, rows in self._runs():
            columns[rows] += x[rows].to(b.dtype) @ b[slot, 0].T

    def _runs(self) -> Iterator[tuple[int, slice]]:
        """Yields the slot and the rows of each run of tokens that have one adapter."""
        starts, lengths, slots = (each.tolist() for each in self._wrapper.prefill_metadata[:3])
        for start, length, slot in zip(starts, lengths, slots, strict=True):
            if slot >= 0:
                yield slot, slice(start, start + length)


def _add_nothing(*arguments: Any, **keywords: Any) -> None:
    """Does nothing, since an adapter that changes the embeddings or the LM head is refused."""
