"""One release of a cluster: its code, its settings with nothing left on `auto`, its credentials and its models."""

import contextlib
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Literal

from kvbaton.cluster import PACKAGE_NAMES, Progress, hub
from kvbaton.cluster.credentials import Credentials
from kvbaton.cluster.sizing.vllm import pool_arguments
from kvbaton_core.adapters import AdapterSource
from kvbaton_core.chat_templates import ChatTemplates
from kvbaton_core.decisions.calibration import Calibration
from kvbaton_core.errors import SetupError
from kvbaton_core.registry.interface import Role
from kvbaton_core.settings import Settings

PACKAGES = [Path(__file__).parents[2] / name for name in PACKAGE_NAMES]

# A change to these replaces no process, or routers only. A setting that is in neither list replaces everything.
_FOR_THE_SUPERVISOR = {
    *("prefill", "decode", "routers", "prefill_hosts", "decode_hosts", "router_hosts"),
    *("workers", "min_workers", "max_workers", "min_prefill", "min_decode"),
    "lora",
    *("ray_address", "expect_hosts", "join_seconds", "load_stall_seconds", "drain_seconds", "redis_port"),
    *("revision", "token_source", "model_cache", "offline"),
    "usage_file",
    "chat_template",  # routers go by the file's text, and not by its path
}
_FOR_ROUTERS = {
    *("host", "grpc_port", "http_port", "api_key", "api_key_file", "allow_anonymous", "tls_cert", "tls_key"),
    *("tenant_file", "ttft"),
    *("placement", "max_requests", "max_queue_seconds", "max_tries", "recovery_seconds", "request_timeout_seconds"),
    *("calibrations", "otlp_endpoint", "served_model_name", "idle_seconds", "load_wait_seconds"),
    *("cors_origins", "stored_responses", "stored_response_seconds"),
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
    """The calibration files' contents, read where the cluster is deployed from, so that no other host needs them."""
    chat_template: ChatTemplates | None = None
    """The text of the `chat_template` file, which travels in the same way."""
    adapters: dict[str, AdapterSource] = field(default_factory=dict)
    """Those of the `lora` setting, by name. They are in no version, since workers load them as they run."""
    workers_per_gpu: int = 0
    """With several models, how many workers share a GPU with one of this model's, counting itself."""
    others: tuple["Release", ...] = ()
    """With several models, this is the first one's release, and these are the rest."""

    @property
    def models(self) -> dict[str, "Release"]:
        """Each model's release by its id, in the order of the settings."""
        return {each.settings.model_id: each for each in (self, *self.others)}

    @property
    def with_tiers(self) -> Settings:
        """The settings of a model that uses the KV tiers, if any does. An embedding model has none."""
        return next((each.settings for each in self.models.values() if each.settings.has_tiers), self.settings)

    @property
    def model_version(self) -> str:
        """A hash of what a router and its workers must agree on: the weights, and whether they embed."""
        task = "embed" if self.settings.task == "embed" else ""  # nothing otherwise, as in earlier releases
        return hashlib.sha256((self.model.fingerprint + task).encode()).hexdigest()

    def version(self, kind: Role | Literal["router"]) -> str:
        """Returns a hash of all that affects this kind of process. Workers can change pools if both have the same."""
        settings, credentials = self.settings, self.credentials
        if kind == "router":
            reloaded = [file.name for file in credentials.files]  # their contents reach routers that are running
            parts: list[object] = [settings.model_dump(exclude=_FOR_THE_SUPERVISOR), reloaded]
            parts += [self.calibrations, self.chat_template, settings.model_id]
            parts += [other.version(kind) for other in self.others]
        else:
            moves_kv = settings.engine == "builtin" or settings.placement != "colocated" or settings.has_tiers
            shared = settings.model_dump(exclude=_FOR_THE_SUPERVISOR | _FOR_ROUTERS | _FOR_ONE_POOL)
            parts = [shared, sorted(pool_arguments(settings, kind).items()), settings.speedups(kind), moves_kv]
            if settings.has_tiers:  # it names the saved KV, and one pool's part changes it for both
                parts.append(sorted(settings.precision().items()))
        return f"{self.code_version}.{_digest(repr([*parts, self.model.fingerprint, credentials.secret]).encode())}"


def naming(settings: Settings, progress: Progress, is_one_of_several: bool = True) -> Progress:
    """Returns `progress`, with the model's name before each line if the cluster has others."""
    return (lambda line: progress(f"{settings.names[0]}: {line}")) if is_one_of_several else progress


@contextlib.contextmanager
def naming_errors(settings: Settings, is_one_of_several: bool = True) -> Iterator[None]:
    """Puts the model's name before an error's message, if the cluster has others."""
    try:
        yield
    except SetupError as error:
        if is_one_of_several:
            error.args = (f"{settings.names[0]}: {error}",)
        raise


def code_version() -> str:
    paths = [path for package in PACKAGES for kind in ("*.py", "static/*") for path in sorted(package.rglob(kind))]
    sources = b"".join(path.read_bytes() for path in paths)
    return f"{version('kvbaton')}+{_digest(sources)}"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:6]
