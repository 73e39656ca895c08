"""Finds a model by its name: among the presets, in a file, or on the hub."""

from functools import cache
from importlib.resources import files
from pathlib import Path

import yaml

from kvbaton.planner.hardware.configs import from_config
from kvbaton.planner.hardware.models import ModelSpec, Precision
from kvbaton_core.checkpoint import read_json
from kvbaton_core.errors import SetupError, did_you_mean


@cache
def presets() -> dict[str, ModelSpec]:
    configs = yaml.safe_load(files(__package__).joinpath("presets.yaml").read_text())
    return {key: from_config(config["name"], config) for key, config in configs.items()}


def find_model(name: str, precision: Precision | None = None) -> ModelSpec:
    """Returns the model that `name` gives: a preset, a config.json, a folder that holds one, or a model on the hub.

    `precision` takes the place of what a config.json says. A preset's is known.
    """
    for key, preset in presets().items():
        if name.lower() in (key, preset.name.lower()):
            return preset
    path = Path(name).expanduser()
    if path.exists():
        file = path / "config.json" if path.is_dir() else path
        return from_config(str(file.absolute().parent), read_json(file), precision)
    if name.count("/") != 1 or name.startswith((".", "/", "~")) or name.endswith(".json"):
        forms = f"a preset ({', '.join(presets())}), a config.json, a folder or a hub name"
        raise SetupError(f"the model {name[:100]} should be {forms}; {did_you_mean(name.lower(), presets())}")
    from huggingface_hub import hf_hub_download

    try:
        return from_config(name, read_json(Path(hf_hub_download(name, "config.json"))), precision)
    except SetupError:
        raise
    except Exception as error:  # the hub's client lets the errors of its HTTP library through
        reason = str(error).strip().partition("\n")[0]
        raise SetupError(f"cannot get the config.json of {name}, so give it as a file: {reason}") from None
