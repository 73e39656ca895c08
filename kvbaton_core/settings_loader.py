"""Loads the settings. A flag beats a `KVBATON_*` variable, which beats the YAML file, which beats the default."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from kvbaton_core.errors import SetupError, describe, did_you_mean
from kvbaton_core.settings import ENV_PREFIX, Settings, Variables, field_name, is_from_kubernetes

_COMMAND_VARIABLES = ("KVBATON_ADDRESS", "KVBATON_CONFIG", "KVBATON_TLS")  # read by the commands, and not settings
_ONLY_IN_AN_ENTRY = ("model", "revision", "served_model_name", "lora")
_IN_AN_ENTRY = {
    *_ONLY_IN_AN_ENTRY,
    *("task", "chat_template", "model_cache", "offline"),
    *("prefill", "decode", "workers", "min_workers", "max_workers", "min_prefill", "min_decode", "idle_seconds"),
    *("ttft", "tpot", "placement", "transport", "max_queue_seconds", "prefill_hosts", "decode_hosts"),
    *("engine", "dtype", "kv_cache", "block_size", "step_tokens", "gap_growth", "threads", "kernels"),
    *("draft_tokens", "decode_draft_tokens", "weight_bits", "decode_weight_bits", "kv_bits"),
    *("prefill_gpus", "decode_gpus", "vllm_args", "prefill_vllm_args", "decode_vllm_args"),
    *("step_timeout_seconds", "lease_seconds", "load_wait_seconds"),
}
_NOT_FOR_EMBEDDING = (
    *("workers", "decode_hosts", "chat_template"),
    *("kv_cache", "kv_host_cache", "kv_store", "kv_store_size"),
    *("draft_tokens", "decode_draft_tokens", "weight_bits", "decode_weight_bits", "kv_bits"),
    *("prefill_gpus", "decode_gpus", "vllm_args", "prefill_vllm_args", "decode_vllm_args"),
)
_MOST_MODELS = 64


def load_settings(config: Path | None = None, **flags: Any) -> Settings:
    """Returns the merged and validated settings. A flag that is None was not given."""
    variables = [
        name
        for name, value in os.environ.items()
        if name.startswith(ENV_PREFIX) and not is_from_kubernetes(name, value)
    ]
    known_variables = [ENV_PREFIX + name.upper() for name in Settings.model_fields]
    _check_names(variables, [*known_variables, *_COMMAND_VARIABLES], "the environment")
    from_file, from_variables = _read_file(config) if config else {}, Variables(Settings)()
    if "models" in from_variables:
        raise SetupError(f"bad setting: {ENV_PREFIX}MODELS is set, but only a settings file can list models")
    from_flags = {name: value for name, value in flags.items() if value not in (None, (), [])}
    values = _merge(from_file, from_variables, from_flags)
    entries = values.pop("models", None)
    settings = _validated(values)
    if settings.ray_address and "cluster" not in settings.model_fields_set:  # the next command must find it again
        settings = settings.model_copy(update={"cluster": "default"})
    if settings.kv_store_size and not settings.kv_store:
        raise SetupError("bad setting: kv_store_size is set, but kv_store names no folder")
    if settings.grpc_port == settings.http_port != 0:
        raise SetupError(f"--grpc-port and --http-port are both {settings.grpc_port}, and must differ")
    if entries is None:
        return _with_pools(settings, own=values)
    models = _listed_models(values | {"cluster": settings.cluster}, entries)
    return settings.model_copy(update={"models": models}) if models[1:] else models[0]


def for_embedding(settings: Settings) -> Settings:
    """Returns a model's settings with prefill workers only, and without what only generating needs."""
    if settings.lora:
        raise SetupError("bad setting: lora is set, but an embedding model takes no adapters")
    given = settings.model_dump(include={"prefill", "min_workers"} & settings.model_fields_set)
    most = settings.max_workers
    start = max(settings.workers or given.get("prefill") or 1, given.get("min_workers") or 1)
    start = min(start, most or start)
    sizes = {"prefill": start, "decode": 0, "min_decode": 0, "min_workers": given.get("min_workers", most and start)}
    unused = {name: Settings.model_fields[name].default for name in _NOT_FOR_EMBEDDING}
    fixed = {"task": "embed", "engine": "builtin", "placement": "colocated", "transport": "grpc"}
    return _with_derived(settings, sizes | unused | fixed)


def _validated(values: dict[str, Any]) -> Settings:
    try:
        return Settings(**values)
    except ValidationError as error:
        secret = [name for name, field in Settings.model_fields.items() if not field.repr]
        raise SetupError(f"bad setting: {describe(error, secret)}") from None


def _listed_models(shared: dict[str, Any], entries: list[dict[str, Any]]) -> list[Settings]:
    """Returns each entry's whole settings, with an id that no other has."""
    if misplaced := [name for name in _ONLY_IN_AN_ENTRY if name in shared]:
        raise SetupError(f"bad setting: with models, {misplaced[0]} belongs in an entry, and cannot be set beside it")
    models: list[Settings] = []
    numbers: dict[str, int] = {}  # of the entry that has each name
    for number, entry in enumerate(entries, 1):
        try:
            model = _with_pools(_validated({"workers": None} | _merge(shared, entry)), own=entry)
        except SetupError as error:
            raise SetupError(f"{error}, in entry {number} of models") from None
        adapters = [adapter.partition("=")[0] for adapter in model.lora]
        for name in (name.lower().removesuffix(":latest") for name in model.names + adapters):  # as routers read them
            if numbers.setdefault(name, number) != number:
                both = f"entries {numbers[name]} and {number} of models"
                raise SetupError(f"bad setting: {both} both have the name {name}; served_model_name gives another")
        models.append(model.with_model_id(model.names[0]) if models else model)
    return models


def _with_pools(settings: Settings, own: dict[str, Any]) -> Settings:
    """Returns one model's settings with its starting sizes. `own` is what was set for it alone."""
    if settings.task == "embed":
        if "decode" in own and settings.decode:
            raise SetupError(f"bad setting: decode is {settings.decode}, but {settings.pool_difference()}")
        settings = for_embedding(settings)
    if settings.workers:
        if difference := settings.pool_difference():
            raise SetupError(f"bad setting: with workers, each must be able to join either pool, but {difference}")
        settings = _with_initial_pools(settings, settings.workers, "workers")
    if not settings.pools:
        raise SetupError("bad setting: prefill and decode are both 0, and a cluster needs at least one worker")
    return _with_worker_bounds(settings) if settings.min_workers or settings.max_workers else settings


def _with_derived(settings: Settings, values: Mapping[Any, Any]) -> Settings:
    """Returns the settings with these values, which do not count as set by the user."""
    copy = settings.model_copy(update=values)
    copy.model_fields_set.intersection_update(settings.model_fields_set)
    return copy


def _merge(*sources: dict[str, Any]) -> dict[str, Any]:
    """Merges the sources, of which later ones win. `workers` and fixed pool sizes each override the other."""
    merged: dict[str, Any] = {}
    for source in sources:
        if fixed := [name for name in ("prefill", "decode") if name in source]:
            if source.get("workers") is not None:
                raise SetupError(f"bad setting: workers leaves the ratio to the cluster, and {fixed[0]} fixes it")
            merged.pop("workers", None)
        merged |= source
    return merged


def _with_initial_pools(settings: Settings, workers: int, name: str) -> Settings:
    _check_pool_minimums(settings, workers, name)
    return _with_derived(settings, settings.divide_workers(workers, workers // 2))


def _with_worker_bounds(settings: Settings) -> Settings:
    """Fills in `min_workers` from the starting sizes, or the starting sizes from it, and checks that they agree."""
    least, most = settings.min_workers, settings.max_workers
    if not most:
        raise SetupError("bad setting: min_workers is set, but max_workers is not; scaling needs an upper limit")
    if least and least > most:
        raise SetupError(f"bad setting: min_workers ({least}) is more than max_workers ({most})")
    if not (settings.workers or settings.task == "embed" or {"prefill", "decode"} & settings.model_fields_set):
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
    return _with_derived(settings, {"min_workers": least or start})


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
    if not (document and values):
        return {}
    nodes = {field_name(key.value): node for key, node in document.value}
    settings = _read_mapping(values, document, str(path))
    if "models" in settings:
        if "models" not in nodes:
            raise SetupError(f"{path} should list models itself, and not through <<")
        settings["models"] = _read_entries(settings["models"], nodes["models"], str(path))
    return settings


def _read_entries(entries: object, node: yaml.Node, source: str) -> list[dict[str, Any]]:
    if not isinstance(entries, list) or not 0 < len(entries) <= _MOST_MODELS:
        raise SetupError(f"models in {source} should be a list of 1 to {_MOST_MODELS} entries such as `- model: NAME`")
    found = []
    for number, (entry, entry_node) in enumerate(zip(entries, node.value, strict=True), 1):
        where = f"entry {number} of models in {source}"
        values = _read_mapping(entry, entry_node, where) if isinstance(entry, dict) else {}
        if "model" not in values:
            raise SetupError(f"{where} should have a line of the form `model: NAME`")
        if shared := [name for name in values if name not in _IN_AN_ENTRY]:
            raise SetupError(f"{where} sets {shared[0]}, which all models share; set it at the top level")
        nulls = _IN_AN_ENTRY & {field_name(key) for key in entry} - values.keys()
        found.append(values | {name: None for name in nulls if Settings.model_fields[name].default is None})
    return found


def _read_mapping(values: dict[Any, Any], node: yaml.Node, source: str) -> dict[str, Any]:
    _check_names((field_name(str(key)) for key in values), Settings.model_fields, source)
    names = [field_name(key.value) for key, _ in node.value]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise SetupError(f"{source} sets {repeated[0]} more than once")
    return {field_name(key): value for key, value in values.items() if value is not None}


def _check_names(names: Iterable[str], known: Iterable[str], source: str) -> None:
    for name in names:
        if name not in known:
            raise SetupError(f"unknown setting {name} in {source}; {did_you_mean(name, known)}")
