"""Finds a model's files, in a folder or on the Hugging Face hub. A model that is cached needs no network."""

import contextlib
import glob
import shutil
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kvbaton.cluster import Progress
from kvbaton_core.checkpoint import (
    EMBEDDING_FILES,
    SINGLE_WEIGHTS,
    TOKENIZER_FILES,
    WEIGHT_INDEX,
    Checkpoint,
    check_whole,
    checkpoint_task,
    indexed_weights,
    missing_file,
    read_json,
    weight_files,
)
from kvbaton_core.errors import SetupError
from kvbaton_core.settings import Task

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    WEIGHT_INDEX,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "hf_quant_config.json",  # these four are for vLLM
    "quantize_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    *TOKENIZER_FILES,
    *EMBEDDING_FILES,
]
# A cached model counts as whole without these, which an earlier release did not download.
_OTHER_TEMPLATES = ["chat_template.json", "additional_chat_templates/*.jinja"]
_QUIET_SECONDS = 15  # the longest between two lines of a download's progress


class ModelAbsentError(SetupError):
    """This machine neither has the model nor can get it, although another may."""


@dataclass(frozen=True, slots=True)
class ModelSource:
    name: str
    revision: str | None = None
    cache: str | None = None
    offline: bool = False
    token: str | None = field(default=None, repr=False)


@dataclass(frozen=True, slots=True)
class Description:
    """A model's config and size, which are enough to tell whether it fits before its weights are downloaded."""

    source: ModelSource
    """Pinned to a commit or an absolute path, so that every host gets the same files."""
    config: dict[str, Any]
    weight_bytes: int
    fingerprint: str
    """A value that changes when the weights do."""
    task: Task = "generate"
    """What the checkpoint is made for."""


def describe(source: ModelSource, progress: Progress) -> Description:
    """Returns the model's description without downloading its weights, and checks that they are accessible."""
    given = _given_folder(source)
    folder = given or _cached(source, with_weights=True) or (source.offline and _cached(source, with_weights=False))
    on_disk = bool(folder)
    if not folder:
        progress(f"Looking for {source.name} on the hub")
        folder = _download(source, _SMALL_FILES + _OTHER_TEMPLATES)
    if not (folder / "config.json").exists():
        raise SetupError(f"{source.name} has no config.json, so it is not a model in the transformers format")
    config, present = read_json(folder / "config.json"), [path.stat() for path in weight_files(folder) if path.exists()]
    size_bytes, task = sum(file.st_size for file in present), checkpoint_task(folder)
    if given:
        present += (path.stat() for pattern in EMBEDDING_FILES for path in sorted(folder.glob(pattern)))
        fingerprint = repr([config, size_bytes, [int(file.st_mtime) for file in present]])
        return Description(replace(source, name=str(given)), config, size_bytes, fingerprint, task)
    source = replace(source, revision=folder.name)
    if not on_disk:
        size_bytes = sum(file.file_size or 0 for file in _weights_on_hub(source, folder))
    return Description(source, config, size_bytes, folder.name, task)


def check_files(source: ModelSource) -> bool:
    """Raises if a file of the model is missing or cut short. Returns False if it has yet to be downloaded."""
    if folder := _given_folder(source) or _cached(source, with_weights=True):
        check_whole(folder)
    return bool(folder)


def open_checkpoint(
    source: ModelSource, name: str, progress: Progress, weights_hash: str | None = None, check: bool = False
) -> Checkpoint:
    """Downloads the model to this host and opens it. Given `weights_hash` it skips the weights, as a router may."""
    folder = _fetch(source, weights_hash is None, progress)
    if weights_hash is None:
        progress(f"Reading {name}")
        if check:
            check_whole(folder)
    return Checkpoint.open(folder, name, weights_hash)


def _fetch(source: ModelSource, with_weights: bool, progress: Progress) -> Path:
    if folder := _given_folder(source):
        return folder
    if folder := _cached(source, with_weights):
        _add_templates(replace(source, revision=folder.name), progress)
        return folder
    folder = _download(source, _SMALL_FILES + _OTHER_TEMPLATES)
    if not with_weights:
        return folder
    needed = sum(file.file_size or 0 for file in _weights_on_hub(source, folder) if file.will_download)
    if (free := shutil.disk_usage(folder).free) < needed:
        sizes = f"{needed / 1e9:.1f} GB of disk and {free / 1e9:.1f} GB is free"
        raise SetupError(f"{source.name} needs {sizes}; set model_cache to use another disk")
    progress(f"Downloading {needed / 1e9:.2f} GB of weights")
    with _reporting_download(folder.parents[1] / "blobs", needed, progress):
        return _download(source, _SMALL_FILES + _weight_patterns(folder))


def _add_templates(source: ModelSource, progress: Progress) -> None:
    """Downloads the templates that a cached model lacks. It may well have another, so a failure is only a warning."""
    try:
        _snapshot(source, _OTHER_TEMPLATES, local_files_only=True)  # checks them against the cached list of files
    except OSError:
        try:
            _download(source, _OTHER_TEMPLATES)
        except SetupError as error:
            progress(f"Warning: a chat template of {source.name} is not in the cache: {error}")


def _weight_patterns(folder: Path) -> list[str]:
    """Returns patterns for just the weights that are used. Some repositories hold a second copy under other names."""
    return [glob.escape(name) for name in (SINGLE_WEIGHTS, *indexed_weights(folder))]


def _given_folder(source: ModelSource) -> Path | None:
    path = Path(source.name).expanduser()
    if not path.is_dir():
        if path.exists() or path.is_absolute() or source.name.startswith("."):
            raise ModelAbsentError(f"there is no model folder at {source.name}")
        return None
    if source.revision:
        raise SetupError(f"revision is set, but {source.name} is a folder and has none")
    return path.absolute()


def _cached(source: ModelSource, with_weights: bool) -> Path | None:
    from huggingface_hub.errors import HFValidationError

    try:
        folder = Path(_snapshot(source, _SMALL_FILES, local_files_only=True))
    except HFValidationError:
        raise SetupError(f"{source.name!r} is neither a folder nor a hub name of the form owner/model") from None
    except OSError:
        return None
    return None if missing_file(folder, with_weights) else folder


def _download(source: ModelSource, patterns: list[str]) -> Path:
    with _hub_errors(source):
        return Path(_snapshot(source, patterns))


def _weights_on_hub(source: ModelSource, folder: Path) -> list[Any]:
    """Returns the hub's entries for the weights. `folder` holds the model's small files, and so its index."""
    patterns, indexed = _weight_patterns(folder), indexed_weights(folder)
    with _hub_errors(source):
        files: list[Any] = _snapshot(source, patterns, dry_run=True)
    present = {file.filename for file in files}
    if not indexed and not present:
        raise SetupError(f"{source.name} has no weights: neither {SINGLE_WEIGHTS} nor a {WEIGHT_INDEX} that names some")
    is_leftover = SINGLE_WEIGHTS in present and SINGLE_WEIGHTS not in indexed
    if not is_leftover and (lacking := set(indexed) - present):
        raise SetupError(f"{source.name} has no {min(lacking)}, which its {WEIGHT_INDEX} names")
    return files


def _snapshot(source: ModelSource, patterns: list[str], **options: Any) -> Any:
    from huggingface_hub import get_session, snapshot_download  # not at the top: workers unpickle this module's classes
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not options.get("local_files_only") and _limit_wait not in (hooks := get_session().event_hooks["request"]):
        hooks.append(_limit_wait)
    where: dict[str, Any] = {"revision": source.revision, "cache_dir": source.cache, "token": source.token}
    with disable_progress_bars():
        return snapshot_download(source.name, allow_patterns=patterns, **where | options)


def _limit_wait(request: Any) -> None:
    """Gives the request a timeout. The hub's client has one for a file, but none for the list of files."""
    from huggingface_hub.constants import HF_HUB_DOWNLOAD_TIMEOUT

    limits = request.extensions["timeout"]
    request.extensions["timeout"] = {stage: limit or HF_HUB_DOWNLOAD_TIMEOUT for stage, limit in limits.items()}


@contextlib.contextmanager
def _hub_errors(source: ModelSource) -> Iterator[None]:
    from huggingface_hub import errors

    name = source.name
    if source.offline:
        revision = f" at revision {source.revision}" if source.revision else ""
        cache = source.cache or "the usual cache"
        raise ModelAbsentError(f"offline is set, and {name}{revision} is not whole in {cache}")
    try:
        yield
    except Exception as error:  # the hub's client lets the errors of its HTTP and storage libraries through
        wrapper = isinstance(error, errors.LocalEntryNotFoundError | errors.DryRunError)
        token = "the token has no access" if source.token else "no token is set (token_source, or HF_TOKEN)"
        match cause := error.__cause__ if wrapper and error.__cause__ else error:
            case errors.GatedRepoError():
                raise ModelAbsentError(f"{name} is gated, and {token}; its terms are accepted on the hub") from None
            case errors.RevisionNotFoundError():
                raise SetupError(f"{name} has no revision {source.revision}") from None
            case errors.RepositoryNotFoundError():
                reasons = f"no such folder or hub model, or it is private and {token}"
                raise SetupError(f"unknown model {name}: {reasons}") from None
            case OSError(filename=path, strerror=problem) if path:
                raise ModelAbsentError(f"cannot keep {name} in {path}: {problem}; set model_cache") from None
        reason = f"the hub answered {cause.response.status_code}" if isinstance(cause, errors.HfHubHTTPError) else cause
        raise ModelAbsentError(f"model {name} is not a folder, and cannot be downloaded: {reason}") from None


@contextlib.contextmanager
def _reporting_download(blobs: Path, needed: int, progress: Progress) -> Iterator[None]:
    """Reports a download's progress in lines, since a progress bar could not travel from another host."""
    finished = threading.Event()
    known = set(blobs.glob("*"))

    def report() -> None:
        shown, shown_at = 0, time.monotonic()
        while not finished.wait(1):
            with contextlib.suppress(FileNotFoundError):  # a file is renamed when it is complete
                sizes = [path.stat() for path in blobs.glob("*") if path not in known]
                done = min(needed, sum(min(size.st_size, size.st_blocks * 512) for size in sizes))
                if done - shown >= needed / 10 or time.monotonic() - shown_at >= _QUIET_SECONDS:
                    progress(f"Downloaded {done / 1e9:.2f} of {needed / 1e9:.2f} GB ({done / max(1, needed):.0%})")
                    shown, shown_at = done, time.monotonic()

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        finished.set()
