"""The checks that need no process and no weights, and the release that they yield. `serve --check` stops here."""

import socket
from collections.abc import Sequence
from pathlib import Path

from kvbaton.cluster import Progress, hub
from kvbaton.cluster.control.assignment import Host, assign_hosts, suitable_hosts
from kvbaton.cluster.credentials import Credentials, read_credentials
from kvbaton.cluster.redis_server import check_redis
from kvbaton.cluster.release import Release, code_version
from kvbaton.cluster.sizing.builtin import choose_dtype
from kvbaton.cluster.sizing.defaults import check_transport, choose_transport, resolve_defaults
from kvbaton.cluster.sizing.machine import Machine
from kvbaton.cluster.sizing.tiers import check_model_for_tiers, check_store_path, with_local_store
from kvbaton.cluster.sizing.vllm import check_vllm_settings
from kvbaton_core.chat_templates import read_chat_templates
from kvbaton_core.decisions.calibration import read_calibrations
from kvbaton_core.errors import SetupError
from kvbaton_core.rpc.network import free_port
from kvbaton_core.settings import Settings


def check_settings(settings: Settings, progress: Progress) -> Release:
    if not settings.ray_address:
        return check_local_cluster(settings, Machine.probe(), progress)
    # The hosts are not asked, since Ray may not be up yet. So assume that they have everything.
    any_host = Machine(cores=1, free_memory=0, has_vllm=True, has_nixl=True)
    return prepare_release(settings, read_credentials(settings, progress), [any_host], progress)


def check_local_cluster(settings: Settings, machine: Machine, progress: Progress) -> Release:
    """Returns the release for a cluster on this machine, having checked its ports, its Redis and that it fits."""
    settings = with_local_store(settings)
    credentials = read_credentials(settings, progress)
    free_port(settings.host, settings.grpc_port, "--grpc-port")
    free_port(settings.host, settings.http_port, "--http-port")
    if settings.expect_hosts:
        raise SetupError("expect_hosts is set, but without --ray-address the cluster is this machine alone")
    if settings.redis_url:
        check_redis(settings.redis_url, settings.cluster)
    if machine.gpu_warning:
        progress(f"Warning: {machine.gpu_warning}")
    release = prepare_release(settings, credentials, [machine], progress)
    hosts = [Host("", "127.0.0.1", socket.gethostname(), machine)]
    suitable_hosts(release, hosts, "router")
    assign_hosts(release, hosts, [], [role for role, size in settings.pools.items() for _ in range(size)])
    return release


def prepare_release(
    settings: Settings, credentials: Credentials, machines: Sequence[Machine], progress: Progress
) -> Release:
    """Returns the release for these machines, with each default that depends on them filled in."""
    check_store_path(settings)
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
    check_model_for_tiers(settings, model.config)
    transport = choose_transport(settings, with_gpus or machines, model.config, progress)
    dtype = choose_dtype(settings, machines, model.config)
    settings = settings.model_copy(update={"transport": transport, "dtype": dtype})
    if settings.engine == "vllm":
        check_vllm_settings(settings)  # again, since some layouts suit only one transport
    return Release(settings, credentials, model, code_version(), bool(with_gpus), calibrations, template)
