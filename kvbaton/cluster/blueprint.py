"""Everything that a cluster's actors need to start, worked out and checked before any of them does."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from kvbaton.cluster import hub
from kvbaton.cluster.builtin_sizing import size_builtin_workers
from kvbaton.cluster.machine import Machine
from kvbaton.cluster.sizing import Sizing, value_bytes
from kvbaton.cluster.vllm_sizing import check_vllm_settings, size_vllm_pool
from kvbaton_core.checkpoint import Checkpoint, read_json
from kvbaton_core.engine.builtin.config import parse_config
from kvbaton_core.errors import SetupError
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.registry.interface import Role
from kvbaton_core.settings import EngineName, PlacementMode, Settings

DEFAULT_CPU_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_GPU_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

_INSTALL_VLLM = "run `make vllm` in the checkout, or install kvbaton with its extra: pip install '.[vllm]'"

Progress = Callable[[str], None]


@dataclass(frozen=True, slots=True)
class Blueprint:
    settings: Settings
    checkpoint: Checkpoint
    pools: dict[Role, Sizing]


def draw_up(settings: Settings, machine: Machine, progress: Progress) -> Blueprint:
    model = settings.model or (DEFAULT_GPU_MODEL if machine.gpu_memory else DEFAULT_CPU_MODEL)
    engine = choose_engine(settings.engine, machine, progress)
    transport = "grpc" if settings.transport == "auto" else settings.transport
    settings = settings.model_copy(update={"model": model, "engine": engine, "transport": transport})
    return (_for_vllm if engine == "vllm" else _for_builtin)(model, settings, machine, progress)


def choose_engine(wanted: EngineName, machine: Machine, progress: Progress) -> EngineName:
    has_vllm = find_spec("vllm") is not None
    if wanted == "vllm" and not has_vllm:
        raise SetupError(f"vLLM is not installed; {_INSTALL_VLLM}")
    if wanted != "auto":
        return wanted
    if machine.gpu_memory and not has_vllm:
        progress(f"There is a GPU but no vLLM, so the plain built-in engine runs. To get vLLM, {_INSTALL_VLLM}")
    return "vllm" if machine.gpu_memory and has_vllm else "builtin"


def check_pairing(formats: dict[Role, KvFormat], mode: PlacementMode, progress: Progress) -> None:
    """The one check that has to wait for the workers, since only a loaded engine knows its format."""
    if mode == "colocated" or len(formats) < 2 or not (reason := formats["prefill"].mismatch(formats["decode"])):
        return
    if mode == "auto" and formats["prefill"].immovable:  # no mistake in the settings, so there is nothing to mend
        progress(f"No request will be split, since {reason}")
    else:
        raise SetupError(f"the prefill and decode pools cannot pair: {reason}; --placement colocated needs no pairs")


def _for_builtin(model: str, settings: Settings, machine: Machine, progress: Progress) -> Blueprint:
    """Downloads the weights only once they are known to run and to fit."""
    folder = _describe(model, progress)
    config = parse_config(read_json(folder / "config.json"))
    sizing = size_builtin_workers(settings, config, machine)
    checkpoint = _open(model, folder, config.parameter_count * value_bytes(config.weights_dtype), progress)
    return Blueprint(settings, checkpoint, dict.fromkeys(settings.pools, sizing))


def _for_vllm(model: str, settings: Settings, machine: Machine, progress: Progress) -> Blueprint:
    check_vllm_settings(settings, machine)
    checkpoint = _open(model, _describe(model, progress), None, progress)
    stored_as = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype") or "float32"
    weight_bytes = sum(path.stat().st_size for path in checkpoint.weight_files) * 2 // value_bytes(stored_as)
    pools = {role: size_vllm_pool(settings, role, weight_bytes, machine) for role in settings.pools}
    return Blueprint(settings, checkpoint, pools)


def _describe(model: str, progress: Progress) -> Path:
    """A folder that has at least the model's config."""
    folder = hub.local_folder(model)
    if folder is None:
        progress(f"Looking for {model} on the hub")
        folder = hub.download_description(model)
    if not (folder / "config.json").exists():
        raise SetupError(f"{model} has no config.json, so it is not a model in the transformers format")
    return folder


def _open(model: str, folder: Path, size_bytes: int | None, progress: Progress) -> Checkpoint:
    if hub.local_folder(model) is None:
        progress(f"Downloading {size_bytes / 1e9:.2f} GB of weights" if size_bytes else "Downloading the weights")
        folder = hub.download_weights(model, folder, size_bytes or 0)
    progress(f"Reading {model}")
    return Checkpoint.open(folder, model)
