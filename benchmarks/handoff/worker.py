"""A real worker on the stand-in device, as a Ray actor."""

import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.handoff.device import Device, Pass
from kvbaton.cluster.actors.worker import WorkerActor
from kvbaton.planner.hardware.devices import find_device
from kvbaton.planner.hardware.models import ModelSpec
from kvbaton.planner.hardware.roofline import step_cost
from kvbaton.planner.hardware.shard import MeanLengths
from kvbaton.planner.layout import Parallelism
from kvbaton.worker.server import WorkerServer, WorkerSetup
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.engine.interface import Engine
from kvbaton_core.engine.loop import EngineLoop
from kvbaton_core.engine.options import VllmOptions
from kvbaton_core.engine.vllm.factory import prepare_environment
from kvbaton_core.kv.factory import load_transport
from kvbaton_core.registry.memory import MemoryRegistry

GPU = "h100"
STEP_TOKENS = 8192  # vLLM's default on an H100
_ARGUMENTS = {"dtype": "bfloat16", "block_size": 16, "max_num_batched_tokens": STEP_TOKENS, "max_num_seqs": 1024}


class StandInWorker(WorkerActor):
    async def load(self, setup: WorkerSetup, model: ModelSpec, ranks: int) -> None:
        self._device = Device(step_cost(model, find_device(GPU), Parallelism(ranks), MeanLengths()))
        options = VllmOptions(
            _ARGUMENTS | {"tensor_parallel_size": ranks, "enforce_eager": True}, peering=setup.peering
        )

        def load_engine() -> Engine:
            prepare_environment(options)
            from benchmarks.handoff.executor import start_stand_in  # it imports vLLM

            with tempfile.TemporaryDirectory() as folder:
                return start_stand_in(_without_weights(model, Path(folder)), options, self._device)

        loop = await EngineLoop.start(load_engine, metered=True)
        transport = load_transport(setup.settings.transport, loop.engine.kv_memory, setup.peering)
        self._server = WorkerServer(setup, loop, transport, MemoryRegistry())
        await self._server.start()

    async def restart_device(self, stretch: float) -> None:
        """Sets the device's speed, and forgets what it has done."""
        self._device.stretch, self._device.passes, self._device.blocking_calls = stretch, [], 0

    async def device_log(self) -> tuple[list[Pass], int]:
        """Returns the passes, and the number of blocking calls to the ranks."""
        return self._device.passes, self._device.blocking_calls


def _without_weights(model: ModelSpec, folder: Path) -> Checkpoint:
    (attention,) = model.attention
    config: dict[str, Any] = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": attention.layers,
        "hidden_size": model.hidden,
        "num_attention_heads": attention.heads,
        "num_key_value_heads": attention.kv_heads,
        "intermediate_size": model.mlps.widths[0],
        "vocab_size": model.vocabulary,
        "max_position_embeddings": model.max_context,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text("{}")  # only grammars need one
    return Checkpoint.open(folder, model.name, weights_hash=model.name)
