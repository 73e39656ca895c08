"""The checks that need no process and no weights, and the release that they yield."""

import math
import os
import socket
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kvbaton.cluster import Progress, hub
from kvbaton.cluster.control.assignment import Host, check_room, suitable_hosts
from kvbaton.cluster.control.lora_setting import read_lora_setting
from kvbaton.cluster.credentials import Credentials, read_credentials
from kvbaton.cluster.launch import run_folder
from kvbaton.cluster.redis_server import check_redis
from kvbaton.cluster.release import Release, code_version, naming, naming_errors
from kvbaton.cluster.sizing.builtin import choose_dtype
from kvbaton.cluster.sizing.defaults import check_transport, choose_transport, resolve_defaults
from kvbaton.cluster.sizing.machine import Machine
from kvbaton.cluster.sizing.tiers import check_model_for_tiers, check_store_path, with_local_store
from kvbaton.cluster.sizing.vllm import all_ranks, asks_for_gpus, check_vllm_settings
from kvbaton_core.chat_templates import read_chat_templates
from kvbaton_core.decisions.calibration import read_calibrations
from kvbaton_core.errors import SetupError
from kvbaton_core.rpc.network import free_port
from kvbaton_core.settings import Settings
from kvbaton_core.settings_loader import for_embedding
from kvbaton_core.sizes import size
from kvbaton_core.usage import usage_path

_TEMPORARY_BYTES, _TEMPORARY_FILES = 10_000_000, 200


def check_local_cluster(settings: Settings, machine: Machine, progress: Progress) -> Release:
    """Returns the release for a cluster on this machine, having checked its ports, its Redis and that it fits."""
    settings = with_local_paths(settings)
    credentials = read_credentials(settings, progress)
    free_port(settings.host, settings.grpc_port, "--grpc-port")
    free_port(settings.host, settings.http_port, "--http-port")
    check_one_host(settings)
    if settings.redis_url:
        check_redis(settings.redis_url, settings.cluster)
    if machine.gpu_warning:
        progress(f"Warning: {machine.gpu_warning}")
    if any(model.max_workers for model in settings.each_model) and not machine.gpu_memory:
        most = sum(model.max_workers or sum(model.pools.values()) for model in settings.each_model)
        threads = max(1, machine.cores // most)  # or the first workers would take every core
        settings = settings.changed(lambda each: each.model_copy(update={"threads": each.threads or threads}))
    release = prepare_release(settings, credentials, [machine], progress)
    check_fit(release, machine)
    return release


def with_local_paths(settings: Settings) -> Settings:
    """Returns the settings with absolute paths, since the cluster's processes have another working directory."""
    if settings.usage_file:
        path = str(usage_path(settings.usage_file, settings.cluster))
        settings = settings.changed(lambda each: each.model_copy(update={"usage_file": path}))
    return settings.changed(with_local_store)


def check_one_host(settings: Settings) -> None:
    if settings.expect_hosts:
        raise SetupError("expect_hosts is set, but without --ray-address the cluster is this machine alone")


def check_fit(release: Release, machine: Machine) -> None:
    """Raises unless the routers and all workers can run on this one machine."""
    hosts = [Host("", "127.0.0.1", socket.gethostname(), machine)]
    suitable_hosts(release, hosts, "router")
    roles = {id_: list(Counter(model.settings.pools).elements()) for id_, model in release.models.items()}
    check_room(release, hosts, [], roles)


def check_temporary_folder() -> None:
    """Raises unless Ray's and Redis's files have room. Without it they fail late, and do not say why."""
    folder = run_folder.PARENT
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"x")
        space = os.statvfs(folder)
    except OSError as error:
        raise SetupError(f"the temporary folder {folder} cannot be used: {error.strerror}") from None
    free = space.f_bavail * space.f_frsize
    if free < _TEMPORARY_BYTES:
        raise SetupError(
            f"the temporary folder {folder} is full: {size(free)} is free, and {size(_TEMPORARY_BYTES)} needed"
        )
    if space.f_files and space.f_favail < _TEMPORARY_FILES:
        raise SetupError(f"the temporary folder {folder} is full: it has inodes for {space.f_favail} more files")


def prepare_release(
    settings: Settings, credentials: Credentials, machines: Sequence[Machine], progress: Progress
) -> Release:
    """Returns the release for these machines, with each default that depends on them filled in."""
    check_store_path(settings)
    if settings.usage_file and not settings.usage_file.startswith(("/", "~/")):
        raise SetupError(f"usage_file is {settings.usage_file}, but on a deployed cluster it must start with / or ~/")
    if not settings.models:
        return _prepare_model(settings, credentials, machines, progress)
    models = []
    for model in settings.models:
        with naming_errors(model):
            models.append(_prepare_model(model, credentials, machines, naming(model, progress)))
    first, *others = _sharing_gpus(models, sum(len(machine.gpu_memory) for machine in machines))
    return replace(first, others=tuple(others))


def _sharing_gpus(models: list[Release], gpus: int) -> list[Release]:
    """Returns the models with their shares. Workers that ask for GPUs get them whole, and the others share the rest.

    A share is fixed for the release, so that no worker that restarts takes the room of a model that is down.
    """
    whole = sum(all_ranks(model.settings) for model in models if asks_for_gpus(model.settings))
    sharing = sum(all_ranks(model.settings) for model in models) - whole
    sharers = math.ceil(sharing / (gpus - whole)) if gpus > whole else 1
    return [replace(model, workers_per_gpu=1 if asks_for_gpus(model.settings) else sharers) for model in models]


def _prepare_model(
    settings: Settings, credentials: Credentials, machines: Sequence[Machine], progress: Progress
) -> Release:
    with_gpus = [machine for machine in machines if machine.gpu_memory]
    settings = resolve_defaults(settings, machines, progress)
    check_transport(settings, with_gpus or machines)
    if settings.engine == "vllm":
        check_vllm_settings(settings)
    name = str(settings.model)
    source = hub.ModelSource(name, settings.revision, settings.model_cache, settings.offline, credentials.hub_token)
    calibrations = read_calibrations(settings.calibrations)
    template = read_chat_templates(Path(settings.chat_template).expanduser()) if settings.chat_template else None
    model = hub.describe(source, progress)
    if (settings.task or model.task) == "embed":
        return Release(for_embedding(settings), credentials, model, code_version(), bool(with_gpus), calibrations)
    check_model_for_tiers(settings, model.config)
    transport = choose_transport(settings, with_gpus or machines, model.config, progress)
    dtype = choose_dtype(settings, machines, model.config)
    settings = settings.model_copy(update={"transport": transport, "dtype": dtype, "task": "generate"})
    if settings.engine == "vllm":
        check_vllm_settings(settings)  # again, since some layouts suit only one transport
    adapters = read_lora_setting(settings, model.source, progress)
    return Release(settings, credentials, model, code_version(), bool(with_gpus), calibrations, template, adapters)
