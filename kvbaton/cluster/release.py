"""One release of a cluster: its code, its settings with nothing left on `auto`, its credentials and its model."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from kvbaton.cluster import PACKAGE_NAMES, Progress, hub
from kvbaton.cluster.credentials import Credentials
from kvbaton.cluster.sizing.machine import Machine
from kvbaton.cluster.sizing.vllm import check_vllm_settings, has_several_ranks, pool_arguments, why_only_nixl
from kvbaton.reports.shared import duration
from kvbaton_core.decisions.calibration import Calibration, read_calibrations
from kvbaton_core.errors import SetupError
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.kv.nixl_agent import INSTALL_NIXL
from kvbaton_core.registry.interface import Role
from kvbaton_core.settings import EngineName, PlacementMode, Settings, TransportName

DEFAULT_CPU_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_GPU_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
# What `kvbaton plan` holds a trace to. A 70B model's step on several GPUs leaves room under it for a batch.
GPU_TARGETS = {"ttft": 2.0, "tpot": 0.05}
INSTALL_VLLM = "run `make vllm` in the checkout, or install kvbaton with its extra: pip install '.[vllm]'"
PACKAGES = [Path(__file__).parents[2] / name for name in PACKAGE_NAMES]

# A change to these replaces no process, or routers only. A setting that is in neither list replaces everything.
_FOR_THE_SUPERVISOR = {
    *("prefill", "decode", "routers", "prefill_hosts", "decode_hosts", "router_hosts"),
    *("workers", "min_prefill", "min_decode"),
    *("ray_address", "expect_hosts", "join_seconds", "load_stall_seconds", "drain_seconds", "redis_port"),
    *("revision", "token_source", "model_cache", "offline"),
}
_FOR_ROUTERS = {
    *("host", "grpc_port", "http_port", "api_key", "api_key_file", "allow_anonymous", "tls_cert", "tls_key"),
    "ttft",
    *("placement", "max_requests", "max_queue_seconds", "max_tries", "recovery_seconds", "request_timeout_seconds"),
    *("calibrations", "otlp_endpoint"),
}
_FOR_ONE_POOL = {
    *("prefill_gpus", "decode_gpus", "vllm_args", "prefill_vllm_args", "decode_vllm_args"),
    *("draft_tokens", "decode_draft_tokens", "weight_bits", "decode_weight_bits"),
}


@dataclass(frozen=True, slots=True)
class Release:
    settings: Settings
    credentials: Credentials
    model: hub.Description
    code_version: str
    on_gpus: bool
    """Whether workers keep to the hosts that have GPUs, unless the settings name hosts."""
    calibrations: tuple[Calibration, ...] = ()
    """Read once, where the cluster is deployed from, so that no other host needs the files."""

    def version(self, kind: Role | Literal["router"]) -> str:
        """Processes of one version are set up alike. So if both pools have the same, a worker can change sides."""
        settings, credentials = self.settings, self.credentials
        if kind == "router":
            tls = credentials.tls and (credentials.tls.certificates, credentials.tls.key)
            parts: list[object] = [settings.model_dump(exclude=_FOR_THE_SUPERVISOR), credentials.api_keys, tls]
            parts.append(self.calibrations)
        else:
            moves_kv = settings.engine == "builtin" or settings.placement != "colocated"
            shared = settings.model_dump(exclude=_FOR_THE_SUPERVISOR | _FOR_ROUTERS | _FOR_ONE_POOL)
            parts = [shared, sorted(pool_arguments(settings, kind).items()), settings.speedups(kind), moves_kv]
        return f"{self.code_version}.{_digest(repr([*parts, self.model.edition, credentials.secret]).encode())}"


def prepare_release(
    settings: Settings, credentials: Credentials, machines: Sequence[Machine], progress: Progress
) -> Release:
    """Returns the blueprint for these machines, with each default that depends on them filled in."""
    with_gpus = [machine for machine in machines if machine.gpu_memory]
    if with_gpus:
        settings = _with_gpu_targets(settings, progress)
    elif errors := [machine.gpu_error for machine in machines if machine.gpu_error]:
        raise SetupError(errors[0])
    model = settings.model or (DEFAULT_GPU_MODEL if with_gpus else DEFAULT_CPU_MODEL)
    engine = choose_engine(settings.engine, (with_gpus or machines)[0], progress)
    settings = settings.model_copy(update={"model": model, "engine": engine})
    check_transport(settings, with_gpus or machines)
    if engine == "vllm":
        check_vllm_settings(settings)
    source = hub.ModelSource(model, settings.revision, settings.model_cache, settings.offline, credentials.hub_token)
    calibrations = read_calibrations(settings.calibrations)
    described = hub.describe(source, progress)
    transport = choose_transport(settings, with_gpus or machines, described.config, progress)
    settings = settings.model_copy(update={"transport": transport})
    if engine == "vllm":
        check_vllm_settings(settings)  # again, since some layouts suit only one transport
    return Release(settings, credentials, described, _code_version(), bool(with_gpus), calibrations)


def _with_gpu_targets(settings: Settings, progress: Progress) -> Settings:
    """Returns the settings with a GPU's latency targets in place of those that the user has not set."""
    unset = {name: seconds for name, seconds in GPU_TARGETS.items() if name not in settings.model_fields_set}
    if unset:
        progress("On GPUs, by default, " + " and ".join(f"{name} is {duration(unset[name])}" for name in unset))
    return settings.model_copy(update=unset)


def choose_engine(wanted: EngineName, machine: Machine, progress: Progress) -> EngineName:
    if wanted == "vllm" and not machine.has_vllm:
        raise SetupError(f"vLLM is not installed; {INSTALL_VLLM}")
    if wanted != "auto":
        return wanted
    if machine.gpu_memory and not machine.has_vllm:
        progress(f"There is a GPU but no vLLM, so the plain built-in engine runs. To get vLLM, {INSTALL_VLLM}")
    return "vllm" if machine.gpu_memory and machine.has_vllm else "builtin"


def check_transport(settings: Settings, machines: Sequence[Machine]) -> None:
    """Refuses a transport that was asked for and cannot run. `machines` are those that may run workers."""
    if settings.transport == "ray" and settings.kv_interface:
        raise SetupError("kv_interface is set, but Ray's object store uses Ray's own address; use --transport grpc")
    if settings.transport == "nixl" and (lack := _lack_of_nixl(machines)):
        raise SetupError(f"{lack}, or use --transport auto")


def choose_transport(
    settings: Settings, machines: Sequence[Machine], config: dict[str, Any], progress: Progress
) -> TransportName:
    """Returns the transport for `auto`. Under vLLM, NIXL has no checksums, so it is used only where it is needed."""
    if settings.transport != "auto":
        return settings.transport
    why_not = _lack_of_nixl(machines)
    # Without RDMA, NIXL would use TCP, less well than gRPC and without the cluster's token.
    if (
        not why_not
        and (settings.ray_address or settings.kv_interface)
        and not all(machine.has_rdma for machine in machines)
    ):
        why_not = "not every host has RDMA; set --transport nixl to use it over TCP, on a network that you trust"
    if settings.engine != "vllm":
        if not why_not and not settings.kv_interface:
            return "nixl"
    elif need := why_only_nixl(settings, config):
        if not why_not:
            return "nixl"
        progress(f"Only NIXL can move this KV, since {need}, but {why_not}")
    # The user's choice of network, and shards, need gRPC.
    return "grpc" if settings.kv_interface or settings.ray_address or has_several_ranks(settings) else "ray"


def _lack_of_nixl(machines: Sequence[Machine]) -> str | None:
    lacking = sum(not machine.has_nixl for machine in machines)
    where = f" on {lacking} of the {len(machines)} hosts" if machines[1:] else ""
    return f"NIXL is not installed{where}; {INSTALL_NIXL}" if lacking else None


def check_pairing(formats: dict[Role, KvFormat], mode: PlacementMode, progress: Progress) -> None:
    """The one check that has to wait for the workers, since only a loaded engine knows its format."""
    if mode == "colocated" or len(formats) < 2 or not (reason := formats["prefill"].mismatch(formats["decode"])):
        return
    if mode == "auto" and formats["prefill"].immovable:  # no mistake in the settings, so there is nothing to mend
        progress(f"No request will be split, since {reason}")
    else:
        raise SetupError(f"the prefill and decode pools cannot pair: {reason}; --placement colocated needs no pairs")


def _code_version() -> str:
    paths = [path for package in PACKAGES for kind in ("*.py", "static/*") for path in sorted(package.rglob(kind))]
    sources = b"".join(path.read_bytes() for path in paths)
    return f"{version('kvbaton')}+{_digest(sources)}"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:6]
