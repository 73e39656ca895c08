"""Reads the adapters that the `lora` setting or the operator names, and checks their names. It needs no Ray."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from kvbaton.cluster import Progress, hub
from kvbaton.cluster.sizing.vllm import pool_arguments
from kvbaton_core.adapters import Adapter, AdapterSource, refusing, split_entry
from kvbaton_core.errors import SetupError
from kvbaton_core.settings import Settings
from router.workers.adapters import spellings

_LONGEST_NAME = 128
_NAME = re.compile(rf"\w[\w.:/@+-]{{0,{_LONGEST_NAME - 1}}}", re.ASCII)


def read_lora_setting(settings: Settings, model: hub.ModelSource, progress: Progress) -> dict[str, AdapterSource]:
    entries = [split_entry(entry) for entry in settings.lora]
    check_names([settings], [name for name, _ in entries])
    return {name: read_adapter(name, path, settings, model, progress) for name, path in entries}


def read_adapter(name: str, path: str, settings: Settings, model: hub.ModelSource, progress: Progress) -> AdapterSource:
    """Checks a folder on this host. If the model's weights are not here, its fit is left to the workers."""
    check_takes_adapters(name, settings)
    checkpoint = None
    if hub.check_files(model):
        checkpoint = hub.open_checkpoint(model, str(settings.model), progress, weights_hash="not needed")
    folder = Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 - Path's raises for an unknown user
    adapter = Adapter.open(name, folder, checkpoint)
    return AdapterSource(str(folder), adapter.hash, adapter.rank)


def check_takes_adapters(name: str, settings: Settings) -> None:
    """Raises if the model's workers could load no adapter. An idle model has none that could say so."""
    with refusing(name):
        if settings.task == "embed":
            raise SetupError(f"{settings.model} is an embedding model, and takes no adapters")
        enabled = (pool_arguments(settings, role).get("enable_lora") for role in settings.pools)
        if settings.engine == "vllm" and not all(enabled):
            raise SetupError("vLLM runs without LoRA; give the model a --lora, or set enable_lora: true in vllm_args")


def check_names(models: Iterable[Settings], names: Iterable[str]) -> None:
    """Raises unless a client could tell each of these adapters from every other, and from the models."""
    taken = {spellings(name): f"the model {name}" for model in models for name in model.names}
    for name in names:
        if not _NAME.fullmatch(name):
            allowed = f"1 to {_LONGEST_NAME} letters, digits and ._:/@+-, and start with a letter or a digit"
            raise SetupError(f"an adapter's name should be {allowed} (got {name[:_LONGEST_NAME]!r})")
        with refusing(name):
            if owner := taken.get(spellings(name)):
                raise SetupError(f"its name is taken by {owner}")
        taken[spellings(name)] = f"the adapter {name}"
