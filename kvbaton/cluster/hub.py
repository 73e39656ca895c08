"""Finds a model's files, in a folder or on the Hugging Face hub. A model that is cached needs no network."""

import gc
import shutil
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)
from huggingface_hub.utils.tqdm import disable_progress_bars

from kvbaton_core.checkpoint import TOKENIZER_FILES, missing_file
from kvbaton_core.errors import SetupError

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "hf_quant_config.json",  # these four are for vLLM
    "quantize_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    *TOKENIZER_FILES,
]
_WEIGHT_FILES = ["model.safetensors", "model-*.safetensors"]  # some repositories hold a second copy under other names


def local_folder(model: str) -> Path | None:
    """The model's folder, if it is one or the whole model is in the hub's cache."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path.resolve()
    if path.exists() or path.is_absolute() or model.startswith("."):
        raise SetupError(f"there is no model folder at {model}")
    try:
        cached = Path(snapshot_download(model, allow_patterns=_SMALL_FILES + _WEIGHT_FILES, local_files_only=True))
    except HFValidationError:
        raise SetupError(f"{model!r} is neither a folder nor a hub name of the form owner/model") from None
    except OSError:
        return None
    return None if missing_file(cached) else cached


def download_description(model: str) -> Path:
    """Everything but the weights, which is enough to tell whether they are worth downloading."""
    with disable_progress_bars():
        return _download(model, _SMALL_FILES)


def download_weights(model: str, folder: Path, size_bytes: int) -> Path:
    present = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    if (free := shutil.disk_usage(folder).free) < size_bytes - present:
        sizes = f"{size_bytes / 1e9:.1f} GB of disk and {free / 1e9:.1f} GB is free"
        raise SetupError(f"{model} needs {sizes}; set HF_HOME to use another disk")
    folder = _download(model, _SMALL_FILES + _WEIGHT_FILES)
    gc.collect()  # the hub leaves its progress bars open, and they would garble the lines that follow
    return folder


def _download(model: str, patterns: list[str]) -> Path:
    try:
        return Path(snapshot_download(model, allow_patterns=patterns))
    except GatedRepoError:
        raise SetupError(f"{model} is gated: accept its terms on the hub, and set HF_TOKEN") from None
    except RepositoryNotFoundError:
        raise SetupError(f"unknown model {model}: no such folder or hub model (a private one needs HF_TOKEN)") from None
    except Exception as error:  # the hub's client lets the errors of its HTTP and storage libraries through
        cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) and error.__cause__ else error
        reason = f"the hub answered {cause.response.status_code}" if isinstance(cause, HfHubHTTPError) else cause
        raise SetupError(f"model {model} is not a folder, and cannot be downloaded: {reason}") from None
