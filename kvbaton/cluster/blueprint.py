"""Everything that a cluster's actors need to start, worked out and checked before any of them does."""

from collections.abc import Callable
from dataclasses import dataclass

from kvbaton.cluster import hub
from kvbaton.cluster.machine import Machine
from kvbaton.cluster.sizing import Sizing, size_workers, value_bytes
from kvbaton_core.checkpoint import Checkpoint, read_json
from kvbaton_core.engine.builtin.config import parse_config
from kvbaton_core.errors import SetupError
from kvbaton_core.settings import Settings

DEFAULT_CPU_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_GPU_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

Progress = Callable[[str], None]


@dataclass(frozen=True, slots=True)
class Blueprint:
    settings: Settings
    checkpoint: Checkpoint
    model_context: int
    sizing: Sizing


def draw_up(settings: Settings, machine: Machine, progress: Progress) -> Blueprint:
    """Downloads the model if need be, but only once it is known to run and to fit."""
    model = settings.model or (DEFAULT_GPU_MODEL if machine.gpu_memory else DEFAULT_CPU_MODEL)
    present = hub.local_folder(model)
    if not present:
        progress(f"Looking for {model} on the hub")
    folder = present or hub.download_description(model)
    if not (folder / "config.json").exists():
        raise SetupError(f"{model} has no config.json, so it is not a model in the transformers format")
    config = parse_config(read_json(folder / "config.json"))
    sizing = size_workers(settings, config, machine)
    if not present:
        size_bytes = config.parameter_count * value_bytes(config.weights_dtype)
        progress(f"Downloading {size_bytes / 1e9:.2f} GB of weights")
        folder = hub.download_weights(model, folder, size_bytes)
    progress(f"Reading {model}")
    transport = "grpc" if settings.transport == "auto" else settings.transport
    settled = settings.model_copy(update={"model": model, "transport": transport})
    return Blueprint(settled, Checkpoint.open(folder, model), config.max_context, sizing)
