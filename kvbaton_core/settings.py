"""A cluster's settings. A flag beats a `KVBATON_*` variable, which beats the YAML file, which beats the default."""

import os
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import yaml
from pydantic import ByteSize, Field, ValidationError
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict

from kvbaton_core.errors import SetupError, describe, did_you_mean
from kvbaton_core.registry.interface import Role
from kvbaton_core.setting_types import ApiKeys, KvBits, Seconds, VllmArguments, WeightBits, Words, field_name

EngineName = Literal["auto", "builtin", "vllm"]
TransportName = Literal["auto", "grpc", "ray", "nixl"]
PlacementMode = Literal["auto", "split", "colocated"]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]

MOST_WORKERS = 4096  # in a pool
MOST_DRAFT_TOKENS = 16
_ENV_PREFIX = "KVBATON_"
_COMMAND_VARIABLES = ("KVBATON_ADDRESS", "KVBATON_CONFIG", "KVBATON_TLS")  # read by the commands, and not settings


class Speedups(NamedTuple):
    """What one pool does to decode faster. None leaves the precision as it is."""

    draft_tokens: int = 0
    weight_bits: int | None = None
    kv_bits: int | None = None


class Settings(BaseSettings):
    """docs/settings.md explains each field. None means that it is worked out from the model and the machine."""

    model_config = SettingsConfigDict(env_prefix=_ENV_PREFIX, env_ignore_empty=True, frozen=True)

    version: int = Field(1, ge=1, le=1)
    model: str | None = Field(None, min_length=1)
    revision: str | None = Field(None, min_length=1)
    token_source: str | None = Field(None, repr=False)
    model_cache: str | None = Field(None, min_length=1)
    offline: bool = False

    prefill: int = Field(1, ge=0, le=MOST_WORKERS)
    decode: int = Field(1, ge=0, le=MOST_WORKERS)
    workers: int | None = Field(None, ge=1, le=MOST_WORKERS)
    min_prefill: int = Field(1, ge=0)
    min_decode: int = Field(1, ge=0)
    routers: int = Field(1, ge=1, le=256)
    engine: EngineName = "auto"
    transport: TransportName = "auto"
    placement: PlacementMode = "auto"
    ttft: Seconds = 3  # these two suit a CPU; on GPUs, the blueprint replaces each that was not set
    tpot: Seconds = 0.1
    dtype: Dtype = "auto"
    calibrations: Words = []

    host: str = Field("127.0.0.1", min_length=1)
    grpc_port: int = Field(50051, ge=0, le=65535)
    http_port: int = Field(8000, ge=0, le=65535)
    api_key: ApiKeys = Field({}, repr=False)
    api_key_file: str | None = Field(None, min_length=1)
    allow_anonymous: bool = False
    tls_cert: str | None = Field(None, min_length=1)
    tls_key: str | None = Field(None, min_length=1)
    otlp_endpoint: str | None = Field(None, pattern=r"^https?://[^\s/]+\S*$", repr=False)

    ray_address: str | None = Field(None, min_length=1)
    expect_hosts: Words = []
    prefill_hosts: Words = []
    decode_hosts: Words = []
    router_hosts: Words = []
    kv_interface: str | None = Field(None, min_length=1)
    redis_url: str | None = Field(None, repr=False)
    redis_port: int = Field(6381, ge=1, le=65535)
    cluster: str = Field(default_factory=lambda: f"local-{secrets.token_hex(4)}", pattern=r"^[\w.-]+$")

    kv_cache: ByteSize | None = Field(None, gt=0)
    block_size: int | None = Field(None, ge=1, le=4096)
    step_tokens: int | None = Field(None, ge=1)
    gap_growth: float | None = Field(None, gt=1, le=1e6)
    threads: int | None = Field(None, ge=1, le=1024)
    kernels: bool = True
    draft_tokens: int = Field(0, ge=0, le=MOST_DRAFT_TOKENS)
    decode_draft_tokens: int | None = Field(None, ge=0, le=MOST_DRAFT_TOKENS)
    weight_bits: WeightBits | None = None
    decode_weight_bits: WeightBits | None = None
    kv_bits: KvBits | None = None

    prefill_gpus: int | None = Field(None, ge=1)
    decode_gpus: int | None = Field(None, ge=1)
    vllm_args: VllmArguments = {}
    prefill_vllm_args: VllmArguments = {}
    decode_vllm_args: VllmArguments = {}

    max_requests: int = Field(1024, ge=1)
    max_queue_seconds: float = Field(60, ge=0)
    max_tries: int = Field(3, ge=1)
    recovery_seconds: float = Field(120, ge=0)
    step_timeout_seconds: float = Field(120, gt=0)
    request_timeout_seconds: float = Field(3600, gt=0)
    lease_seconds: float = Field(60, gt=0)
    drain_seconds: float = Field(30, ge=0)
    hang_seconds: float = Field(30, ge=1, le=86_400)
    load_stall_seconds: float = Field(600, gt=0)
    join_seconds: float = Field(300, gt=0)

    @property
    def pools(self) -> dict[Role, int]:
        """The size of each pool that has workers."""
        sizes: dict[Role, int] = {"prefill": self.prefill, "decode": self.decode}
        return {role: size for role, size in sizes.items() if size}

    @property
    def paced_growth(self) -> float:
        """0 leaves the chunks of a prompt at `step_tokens`, as someone who has set that alone expects."""
        return self.gap_growth or (0 if self.step_tokens else 2)

    def speedups(self, role: Role) -> Speedups:
        own_drafts, own_bits = (self.decode_draft_tokens, self.decode_weight_bits) if role == "decode" else (None, None)
        drafts = self.draft_tokens if own_drafts is None else own_drafts
        return Speedups(drafts, own_bits or self.weight_bits, self.kv_bits)

    def pool_difference(self) -> str | None:
        """What keeps a worker from changing pools."""
        for name in ("gpus", "vllm_args", "hosts"):
            if getattr(self, f"prefill_{name}") != getattr(self, f"decode_{name}"):
                return f"prefill_{name} and decode_{name} differ"
        for name in ("draft_tokens", "weight_bits"):
            if getattr(self.speedups("prefill"), name) != getattr(self.speedups("decode"), name):
                return f"{name} and decode_{name} differ"
        return None

    def prefill_bounds(self, workers: int) -> tuple[int, int]:
        """The least and most of so many workers that may read prompts. Of too few, the decode pool has first call."""
        most = max(0, workers - self.min_decode)
        return min(self.min_prefill, most), most


def load_settings(config: Path | None = None, **flags: Any) -> Settings:
    """A flag that is None was not given."""
    variables = [name for name in os.environ if name.startswith(_ENV_PREFIX) and name not in _COMMAND_VARIABLES]
    known_variables = [_ENV_PREFIX + name.upper() for name in Settings.model_fields]
    _check_names(variables, [*known_variables, *_COMMAND_VARIABLES], "the environment")
    from_file = _read_file(config) if config else {}
    from_flags = {name: value for name, value in flags.items() if value not in (None, (), [])}
    try:
        settings = Settings(**_merge(from_file, EnvSettingsSource(Settings)(), from_flags))
    except ValidationError as error:
        secret = [name for name, field in Settings.model_fields.items() if not field.repr]
        raise SetupError(f"bad setting: {describe(error, secret)}") from None
    if settings.ray_address and "cluster" not in settings.model_fields_set:  # the next command must find it again
        settings = settings.model_copy(update={"cluster": "default"})
    if settings.workers:
        settings = _with_first_pools(settings, settings.workers)
    if not settings.pools:
        raise SetupError("bad setting: prefill and decode are both 0, and a cluster needs at least one worker")
    if settings.grpc_port == settings.http_port != 0:
        raise SetupError(f"--grpc-port and --http-port are both {settings.grpc_port}, and must differ")
    return settings


def _merge(*sources: dict[str, Any]) -> dict[str, Any]:
    """`workers` and a fixed ratio are two answers to one question, so either replaces the other."""
    merged: dict[str, Any] = {}
    for source in sources:
        if fixed := [name for name in ("prefill", "decode") if name in source]:
            if "workers" in source:
                raise SetupError(f"bad setting: workers leaves the ratio to the cluster, and {fixed[0]} fixes it")
            merged.pop("workers", None)
        merged |= source
    return merged


def _with_first_pools(settings: Settings, workers: int) -> Settings:
    if difference := settings.pool_difference():
        raise SetupError(f"bad setting: with workers, any worker must be able to join either pool, but {difference}")
    has_bounds = {"min_prefill", "min_decode"} & settings.model_fields_set
    if has_bounds and settings.min_prefill + settings.min_decode > workers:
        bounds = f"min_prefill ({settings.min_prefill}) and min_decode ({settings.min_decode})"
        raise SetupError(f"bad setting: {bounds} come to more than workers ({workers})")
    least, most = settings.prefill_bounds(workers)
    prefill = min(max(workers // 2, least), most)
    return settings.model_copy(update={"prefill": prefill, "decode": workers - prefill})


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
