"""Loads the settings. A flag beats a `KVBATON_*` variable, which beats the YAML file, which beats the default."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from kvbaton_core.errors import SetupError, describe, did_you_mean
from kvbaton_core.settings import ENV_PREFIX, Settings, Variables, field_name, is_from_kubernetes

_COMMAND_VARIABLES = ("KVBATON_ADDRESS", "KVBATON_CONFIG", "KVBATON_TLS")  # read by the commands, and not settings


def load_settings(config: Path | None = None, **flags: Any) -> Settings:
    """Returns the merged and validated settings. A flag that is None was not given."""
    variables = [
        name
        for name, value in os.environ.items()
        if name.startswith(ENV_PREFIX) and not is_from_kubernetes(name, value)
    ]
    known_variables = [ENV_PREFIX + name.upper() for name in Settings.model_fields]
    _check_names(variables, [*known_variables, *_COMMAND_VARIABLES], "the environment")
    from_file = _read_file(config) if config else {}
    from_flags = {name: value for name, value in flags.items() if value not in (None, (), [])}
    try:
        settings = Settings(**_merge(from_file, Variables(Settings)(), from_flags))
    except ValidationError as error:
        secret = [name for name, field in Settings.model_fields.items() if not field.repr]
        raise SetupError(f"bad setting: {describe(error, secret)}") from None
    if settings.ray_address and "cluster" not in settings.model_fields_set:  # the next command must find it again
        settings = settings.model_copy(update={"cluster": "default"})
    if settings.workers:
        if difference := settings.pool_difference():
            raise SetupError(f"bad setting: with workers, each must be able to join either pool, but {difference}")
        settings = _with_initial_pools(settings, settings.workers, "workers")
    if not settings.pools:
        raise SetupError("bad setting: prefill and decode are both 0, and a cluster needs at least one worker")
    if settings.min_workers or settings.max_workers:
        settings = _with_worker_bounds(settings)
    if settings.kv_store_size and not settings.kv_store:
        raise SetupError("bad setting: kv_store_size is set, but kv_store names no folder")
    if settings.grpc_port == settings.http_port != 0:
        raise SetupError(f"--grpc-port and --http-port are both {settings.grpc_port}, and must differ")
    return settings


def _merge(*sources: dict[str, Any]) -> dict[str, Any]:
    """Merges the sources, of which later ones win. `workers` and fixed pool sizes each override the other."""
    merged: dict[str, Any] = {}
    for source in sources:
        if fixed := [name for name in ("prefill", "decode") if name in source]:
            if "workers" in source:
                raise SetupError(f"bad setting: workers leaves the ratio to the cluster, and {fixed[0]} fixes it")
            merged.pop("workers", None)
        merged |= source
    return merged


def _with_initial_pools(settings: Settings, workers: int, name: str) -> Settings:
    _check_pool_minimums(settings, workers, name)
    return settings.model_copy(update=dict(settings.divide_workers(workers, workers // 2).items()))


def _with_worker_bounds(settings: Settings) -> Settings:
    """Fills in `min_workers` from the starting sizes, or the starting sizes from it, and checks that they agree."""
    least, most = settings.min_workers, settings.max_workers
    if not most:
        raise SetupError("bad setting: min_workers is set, but max_workers is not; scaling needs an upper limit")
    if least and least > most:
        raise SetupError(f"bad setting: min_workers ({least}) is more than max_workers ({most})")
    if not {"prefill", "decode"} & settings.model_fields_set:
        usual = min(most, max(1, settings.min_prefill + settings.min_decode))
        settings = _with_initial_pools(settings, least or usual, "min_workers" if least else "max_workers")
        if (difference := settings.pool_difference()) and least == 1 < usual:
            raise SetupError(f"bad setting: min_workers is 1, but each pool needs a worker of its own: {difference}")
    start = sum(settings.pools.values())
    if not (least or 1) <= start <= most:
        given = "workers is" if settings.workers else "prefill and decode come to"
        bound = f"more than max_workers ({most})" if start > most else f"less than min_workers ({least})"
        raise SetupError(f"bad setting: {given} {start}, which is {bound}; leave the size out to start at min_workers")
    _check_pool_minimums(settings, least or start, "min_workers")
    return settings.model_copy(update={"min_workers": least or start})


def _check_pool_minimums(settings: Settings, workers: int, name: str) -> None:
    has_minimums = {"min_prefill", "min_decode"} & settings.model_fields_set
    if has_minimums and settings.min_prefill + settings.min_decode > workers:
        minimums = f"min_prefill ({settings.min_prefill}) and min_decode ({settings.min_decode})"
        raise SetupError(f"bad setting: {minimums} come to more than {name} ({workers})")


def _read_file(path: Path) -> dict[str, Any]:
    try:
        content = path.read_bytes()  # as bytes, so that YAML itself deals with a BOM or UTF-16
        values = yaml.safe_load(content) or {}
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a key
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SetupError(f"{path} is not valid YAML{line}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise SetupError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise SetupError(f"{path} must hold lines of the form `name: value`")
    document = yaml.compose(content)  # unlike `values`, it still has both copies of a repeated key
    names = [field_name(key.value) for key, _ in document.value] if document and values else []
    _check_names(names, Settings.model_fields, str(path))
    if repeated := [name for name in names if names.count(name) > 1]:
        raise SetupError(f"{path} sets {repeated[0]} more than once")
    return {field_name(key): value for key, value in values.items() if value is not None}


def _check_names(names: Iterable[str], known: Iterable[str], source: str) -> None:
    for name in names:
        if name not in known:
            raise SetupError(f"unknown setting {name} in {source}; {did_you_mean(name, known)}")
