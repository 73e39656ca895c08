"""The stand-in device behind vLLM's `Executor`, so that its scheduler and kvbaton's engine are the real ones."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from vllm.platforms import current_platform
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput

from benchmarks.handoff.device import Device, sleep_until
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.engine.options import VllmOptions
from kvbaton_core.engine.vllm.engine import VllmEngine
from kvbaton_core.engine.vllm.rank import RankExtension
from kvbaton_core.engine.vllm.startup import start_engine
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.kv.staging import StagedMemory, WholePages

_KV_BYTES = 40 * 10**9  # on each rank
_HOST_BYTES = 128 << 20  # behind them: several times a processor's cache


def start_stand_in(checkpoint: Checkpoint, options: VllmOptions, device: Device) -> VllmEngine:
    """Starts kvbaton's vLLM engine on the device, with the asynchronous scheduling that a GPU gets."""
    update_config = current_platform.check_and_update_config

    def keep_async_scheduling(config: Any) -> None:
        update_config(config)
        config.scheduler_config.async_scheduling = True

    with (
        patch.object(type(current_platform), "check_and_update_config", staticmethod(keep_async_scheduling)),
        patch.object(Executor, "get_class", lambda config: _StandInExecutor),
        patch.object(_StandInExecutor, "device", device, create=True),
    ):
        engine = start_engine(checkpoint, options)
    device.pace = engine.pace
    return engine


class _FoldedPages(WholePages):
    """A GPU's cache in a little host memory, in which many pages share the same bytes."""

    def __init__(self, layers: int, layer_bytes: int) -> None:
        self._count = _HOST_BYTES // (layers * layer_bytes)
        super().__init__([torch.randint(256, (layers, self._count, layer_bytes), dtype=torch.uint8).transpose(0, 1)])

    def gather(self, pages: Sequence[int], tokens: int, flat: torch.Tensor) -> None:
        super().gather([page % self._count for page in pages], tokens, flat)

    def scatter(self, pages: Sequence[int], tokens: int, flat: torch.Tensor) -> None:
        super().scatter([page % self._count for page in pages], tokens, flat)


class _Rank(RankExtension):
    """Answers the calls that vLLM and kvbaton make to a rank as it starts."""

    def __init__(self, config: Any) -> None:
        model, parallel = config.model_config, config.parallel_config
        self._layers = model.get_num_layers(parallel)
        self._spec = FullAttentionSpec(
            block_size=config.cache_config.block_size,
            num_kv_heads=model.get_num_kv_heads(parallel),
            head_size=model.get_head_size(),
            dtype=model.dtype,
        )

    def get_kv_cache_spec(self) -> dict[str, Any]:
        return {f"layers.{layer}": self._spec for layer in range(self._layers)}

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBHNC"]

    def determine_available_memory(self) -> int:
        return _KV_BYTES

    def kvbaton_describe_pages(self, with_shapes: bool) -> str:
        return "stand-in"

    def kvbaton_open_memory(self, kv_format: KvFormat) -> StagedMemory:
        return StagedMemory(kv_format, _FoldedPages(self._layers, self._spec.page_size_bytes))

    def _skip(self, *arguments: Any) -> None:
        """There is no model to set up."""

    kvbaton_prepare = set_kv_cache_layout = initialize_from_config = update_max_model_len = _skip
    get_kv_connector_handshake_metadata = shutdown = _skip


class _Pending(Future[Any]):
    """The output of a pass, which is ready at a set time."""

    def __init__(self, output: Any, ready_at: float) -> None:
        super().__init__()
        self._ready_at = ready_at
        self.set_result(output)

    def result(self, timeout: float | None = None) -> Any:
        sleep_until(self._ready_at)
        return super().result()


class _StandInExecutor(Executor):  # type: ignore[misc]
    device: Device
    """Set on the class, since vLLM makes the instance."""

    def __init__(self, config: Any) -> None:
        self._device = self.device
        self._ranks = [_Rank(config) for _ in range(config.parallel_config.tensor_parallel_size)]
        self._prompt_lengths: dict[str, int] = {}
        super().__init__(config)

    @classmethod
    def supports_async_scheduling(cls) -> bool:
        return True

    def execute_model(self, scheduled: Any, non_block: bool = False) -> _Pending:
        for request_id in scheduled.finished_req_ids:
            self._prompt_lengths.pop(request_id, None)
        old = scheduled.scheduled_cached_reqs
        starts = dict(zip(old.req_ids, old.num_computed_tokens, strict=True))
        for new in scheduled.scheduled_new_reqs:
            starts[new.req_id], self._prompt_lengths[new.req_id] = new.num_computed_tokens, len(new.prompt_token_ids)
        work = [
            (starts[name], count, self._prompt_lengths[name]) for name, count in scheduled.num_scheduled_tokens.items()
        ]
        prompts = [(start, count) for start, count, length in work if start < length]
        contexts = [start + count for start, count, length in work if start >= length]
        names = list(scheduled.num_scheduled_tokens)
        tokens = [[0] if start + count >= length else [] for start, count, length in work]
        zeros = np.zeros((len(names), 2), int)
        logprobs = LogprobsLists(zeros, zeros.astype(float), zeros[:, 0])  # the engine's warm-up asks for them
        output = ModelRunnerOutput(names, {name: index for index, name in enumerate(names)}, tokens, logprobs)
        self._launched = _Pending(output, self._device.launch(prompts, contexts) if work else 0)
        return self._launched

    def sample_tokens(self, grammar_output: Any, non_block: bool = False) -> _Pending:
        return self._launched

    def collective_rpc(
        self,
        method: str,
        timeout: None = None,
        args: tuple[Any, ...] = (),
        kwargs: None = None,
        non_block: bool = False,
    ) -> list[Any]:
        """Calls each rank. As in vLLM, ranks in other processes answer only after the passes that were sent before."""
        if not non_block:
            self._device.blocking_calls += 1
            if self._ranks[1:]:
                sleep_until(self._device.free_at)
        return [getattr(rank, method)(*args) for rank in self._ranks]

    def _skip(self) -> None:
        """There is no model to set up."""

    _init_executor = compile_or_warm_up_model = check_health = _skip
