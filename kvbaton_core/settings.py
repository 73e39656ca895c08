"""The schema of a cluster's settings. `settings_loader` reads them from flags, variables and a file."""

import contextlib
import re
import secrets
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

import yaml
from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, PrivateAttr
from pydantic_core import PydanticCustomError
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, SettingsConfigDict

from kvbaton_core.durations import parse_seconds
from kvbaton_core.registry.interface import Role

EngineName = Literal["auto", "builtin", "vllm"]
TransportName = Literal["auto", "grpc", "ray", "nixl"]
PlacementMode = Literal["auto", "split", "colocated"]
Task = Literal["generate", "embed"]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]

MOST_WORKERS = 4096  # in a pool
MOST_DRAFT_TOKENS = 16
ENV_PREFIX = "KVBATON_"
USUAL_STORE_BYTES = 100_000_000_000
_LONGEST_NAME = 256
_ORIGIN = re.compile(r"([a-z][a-z\d+.-]*)://([\w.-]+|\[[\da-f:]+\])(?::(\d{1,5}))?/?", re.ASCII)
_CHANGES_KV = re.compile("dtype|quant|scales|load_format|model_loader|model_impl|hf_config_path")  # of vLLM's arguments
# For a Service named NAME, Kubernetes sets these in every pod of its namespace.
_SERVICE_VARIABLE = re.compile(r".+_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?)")
_SERVICE_URL = re.compile(r"(tcp|udp|sctp)://\S+:\d+")
_USUAL_PORTS = {"http": 80, "https": 443}


def field_name(key: str) -> str:
    """Returns the field's name for a key, which may be spelled as its flag is."""
    return key.lower().replace("-", "_")


def is_from_kubernetes(name: str, value: str | None) -> bool:
    """Returns whether a variable describes a Service. One named kvbaton-http has KVBATON_HTTP_PORT=tcp://ADDRESS."""
    name = name.upper()
    return bool(_SERVICE_VARIABLE.fullmatch(name) or (name.endswith("_PORT") and _SERVICE_URL.fullmatch(value or "")))


def _as_arguments(given: object) -> object:
    if isinstance(given, str):
        with contextlib.suppress(yaml.YAMLError):
            given = yaml.safe_load(given)
    if not isinstance(given, dict):
        raise PydanticCustomError("mapping", "should be names with values, such as {max_num_seqs: 64}")
    return {field_name(str(name).lstrip("-")): value for name, value in given.items()}


def _as_seconds(given: object) -> object:
    if not isinstance(given, str):
        return given
    if (seconds := parse_seconds(given, default_unit="s")) is None:
        raise PydanticCustomError("time", "should be a time, such as 50ms or 2s")
    return seconds


def _as_words(given: object) -> list[str]:
    items = given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(item, str | int) and not isinstance(item, bool) for item in items):
        raise PydanticCustomError("words", "should be a word, or a list of words")
    return [word.strip() for item in items for word in str(item).split(",") if word.strip()]


def _as_names(given: object) -> list[str]:
    names = _as_words(given)
    if not names and given != []:  # such as a shell variable that was not set
        raise PydanticCustomError("names", "should not be empty")
    if not all(name.isprintable() and len(name) <= _LONGEST_NAME for name in names):
        raise PydanticCustomError("names", f"should be names of at most {_LONGEST_NAME} printable characters")
    return list(dict.fromkeys(names))


def _as_origin(given: str) -> str:
    """Returns the origin as a browser sends it: in lower case, with no closing slash and no default port."""
    if given == "*":
        return given
    if not (found := _ORIGIN.fullmatch(given.lower())) or int(found[3] or 0) > 65535:
        raise PydanticCustomError("origin", "should be * or an origin with no path, such as https://chat.example.com")
    scheme, host, port = found.groups()
    return f"{scheme}://{host}" + (f":{int(port)}" if port and int(port) != _USUAL_PORTS.get(scheme) else "")


def _as_size(given: object) -> object:
    if isinstance(given, bool):  # which would pass for a byte
        raise PydanticCustomError("size", "should be a size, such as 64MB, or be left out")
    return given


def _as_number(given: object) -> object:
    return int(given) if isinstance(given, str) and given.strip().isdecimal() else given


def _in_lower_case(given: object) -> object:
    return given.strip().lower() if isinstance(given, str) else given


def _as_tenants(given: object) -> dict[str, str]:
    groups = given.items() if isinstance(given, dict) else [("", given)]
    tenants = [(key, str(tenant)) for tenant, keys in groups for key in _as_words(keys)]
    if not tenants and given not in ({}, []):  # such as a shell variable that was not set
        raise PydanticCustomError("keys", "should not be empty")
    if len(dict(tenants)) < len(set(tenants)):
        raise PydanticCustomError("keys", "should give each key to one tenant only")
    return dict(tenants)


# Each of these can be written as YAML in a file, or on one line in a flag or variable.
VllmArguments = Annotated[dict[str, Any], NoDecode, BeforeValidator(_as_arguments)]
Seconds = Annotated[float, Field(ge=1e-6, le=1e7), BeforeValidator(_as_seconds)]
"""A number, or one with its unit, such as 50ms."""
WeightBits = Annotated[Literal[8], BeforeValidator(_as_number)]
KvBits = Annotated[Literal[16], BeforeValidator(_as_number)]
LogLevel = Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(_in_lower_case)]
LogFormat = Annotated[Literal["text", "json"], BeforeValidator(_in_lower_case)]
Words = Annotated[list[str], NoDecode, BeforeValidator(_as_words)]
Names = Annotated[list[str], NoDecode, BeforeValidator(_as_names)]
Origins = Annotated[list[Annotated[str, AfterValidator(_as_origin)]], NoDecode, BeforeValidator(_as_words)]
Size = Annotated[ByteSize, Field(gt=0), BeforeValidator(_as_size)]
ApiKeys = Annotated[dict[str, str], NoDecode, BeforeValidator(_as_tenants)]
"""Each key's tenant, which may be empty. It is written as keys, or as tenants with their keys."""


class Speedups(NamedTuple):
    """What one pool does to decode faster. None leaves the precision as it is."""

    draft_tokens: int = 0
    weight_bits: int | None = None
    kv_bits: int | None = None


class Variables(EnvSettingsSource):
    """The settings in the environment, but for the variables of Kubernetes that look like some."""

    def __call__(self) -> dict[str, Any]:
        self.env_vars = {name: value for name, value in self.env_vars.items() if not is_from_kubernetes(name, value)}
        return super().__call__()


class Settings(BaseSettings):
    """docs/settings.md explains each field. None means that it is worked out from the model and the machine."""

    model_config = SettingsConfigDict(env_prefix=ENV_PREFIX, env_ignore_empty=True, frozen=True)

    _model_id: str = PrivateAttr("")

    version: int = Field(1, ge=1, le=1)
    models: Annotated[list["Settings"], NoDecode] = []
    """With several, each one's whole settings: its entry in the file, over the top level."""
    model: str | None = Field(None, min_length=1)
    revision: str | None = Field(None, min_length=1)
    token_source: str | None = Field(None, repr=False)
    model_cache: str | None = Field(None, min_length=1)
    offline: bool = False
    served_model_name: Names = []
    chat_template: str | None = Field(None, min_length=1)
    task: Task | None = None
    lora: Words = []

    prefill: int = Field(1, ge=0, le=MOST_WORKERS)
    decode: int = Field(1, ge=0, le=MOST_WORKERS)
    workers: int | None = Field(None, ge=1, le=MOST_WORKERS)
    min_workers: int | None = Field(None, ge=1, le=MOST_WORKERS)
    max_workers: int | None = Field(None, ge=1, le=MOST_WORKERS)
    min_prefill: int = Field(1, ge=0)
    min_decode: int = Field(1, ge=0)
    idle_seconds: Seconds | None = None
    routers: int = Field(1, ge=1, le=256)
    engine: EngineName = "auto"
    transport: TransportName = "auto"
    placement: PlacementMode = "auto"
    ttft: Seconds = 3  # these two suit a CPU; on GPUs, each that was not set gets a lower default
    tpot: Seconds = 0.1
    dtype: Dtype = "auto"
    calibrations: Words = []

    host: str = Field("127.0.0.1", min_length=1)
    grpc_port: int = Field(50051, ge=0, le=65535)
    http_port: int = Field(8000, ge=0, le=65535)
    api_key: ApiKeys = Field({}, repr=False)
    api_key_file: str | None = Field(None, min_length=1)
    tenant_file: str | None = Field(None, min_length=1)
    usage_file: str | None = Field(None, min_length=1)
    allow_anonymous: bool = False
    tls_cert: str | None = Field(None, min_length=1)
    tls_key: str | None = Field(None, min_length=1)
    cors_origins: Origins = []
    stored_responses: Size | None = None
    stored_response_seconds: Seconds = 86_400
    otlp_endpoint: str | None = Field(None, pattern=r"^https?://[^\s/]+\S*$", repr=False)

    log_level: LogLevel = "info"
    log_format: LogFormat = "text"
    log_dir: str | None = Field(None, min_length=1)
    log_stdout: bool = False

    ray_address: str | None = Field(None, min_length=1)
    expect_hosts: Words = []
    prefill_hosts: Words = []
    decode_hosts: Words = []
    router_hosts: Words = []
    kv_interface: str | None = Field(None, min_length=1)
    redis_url: str | None = Field(None, repr=False)
    redis_port: int = Field(6381, ge=1, le=65535)
    cluster: str = Field(default_factory=lambda: f"local-{secrets.token_hex(4)}", pattern=r"^[\w.-]+$")

    kv_cache: Size | None = None
    kv_host_cache: Size | None = None
    kv_store: str | None = Field(None, min_length=1)
    kv_store_size: Size | None = None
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
    load_wait_seconds: float = Field(900, gt=0)
    load_stall_seconds: float = Field(600, gt=0)
    join_seconds: float = Field(300, gt=0)

    @classmethod
    def settings_customise_sources(cls, settings_cls: type[BaseSettings], *_: Any, **sources: Any) -> tuple[Any, ...]:
        return sources["init_settings"], Variables(settings_cls)

    @property
    def model_id(self) -> str:
        """Tells this model's workers from those of the cluster's other models. It is never shown.

        A model keeps it through rollouts. The first that a cluster has gets the empty one, as in earlier releases.
        """
        return self._model_id

    def with_model_id(self, model_id: str) -> "Settings":
        copy = self.model_copy()
        copy._model_id = model_id
        return copy

    @property
    def names(self) -> list[str]:
        """What clients call the model. The first is the one that is listed."""
        return self.served_model_name or [self.model or ""]

    @property
    def loads_on_demand(self) -> bool:
        return self.idle_seconds is not None

    @property
    def each_model(self) -> list["Settings"]:
        return self.models or [self]

    def changed(self, change: Callable[["Settings"], "Settings"]) -> "Settings":
        """Returns the settings with the change made at the top level, and in each model's."""
        changed = change(self)
        return changed.model_copy(update={"models": list(map(change, self.models))}) if self.models else changed

    @property
    def pools(self) -> dict[Role, int]:
        """The size of each pool that has workers."""
        sizes: dict[Role, int] = {"prefill": self.prefill, "decode": self.decode}
        return {role: size for role, size in sizes.items() if size}

    @property
    def worker_bounds(self) -> tuple[int, int] | None:
        """The least and the most workers that scaling may choose, or None if the total is fixed."""
        return (self.min_workers or 1, self.max_workers) if self.max_workers else None

    @property
    def paced_growth(self) -> float:
        """How far prefill may lengthen a decode step. 0 fixes chunks at `step_tokens`, for a user who set just that."""
        return self.gap_growth or (0 if self.step_tokens else 2)

    @property
    def has_tiers(self) -> bool:
        return bool(self.kv_host_cache or self.kv_store)

    @property
    def store_bytes(self) -> int:
        return self.kv_store_size or USUAL_STORE_BYTES

    def precision(self) -> dict[str, object]:
        """Returns the settings that change KV's values but not its format, for both pools, since they trade KV."""
        found = self.model_dump(include={"dtype", "weight_bits", "decode_weight_bits"}, exclude_defaults=True)
        for group in ("vllm_args", "prefill_vllm_args", "decode_vllm_args"):
            arguments = getattr(self, group).items()
            found |= {f"{group}.{name}": value for name, value in arguments if _CHANGES_KV.search(name)}
        return found

    def vllm_arguments(self, role: Role) -> dict[str, Any]:
        """Returns the vLLM arguments that the user gave for one pool."""
        return self.vllm_args | (self.prefill_vllm_args if role == "prefill" else self.decode_vllm_args)

    def speedups(self, role: Role) -> Speedups:
        own_drafts, own_bits = (self.decode_draft_tokens, self.decode_weight_bits) if role == "decode" else (None, None)
        drafts = self.draft_tokens if own_drafts is None else own_drafts
        return Speedups(drafts, own_bits or self.weight_bits, self.kv_bits)

    def pool_difference(self) -> str | None:
        """Returns the difference in the pools' settings that keeps a worker from changing pools, or None."""
        if self.task == "embed":
            return "an embedding model has prefill workers only"
        for name in ("gpus", "vllm_args", "hosts"):
            if getattr(self, f"prefill_{name}") != getattr(self, f"decode_{name}"):
                return f"prefill_{name} and decode_{name} differ"
        for name in ("draft_tokens", "weight_bits"):
            if getattr(self.speedups("prefill"), name) != getattr(self.speedups("decode"), name):
                return f"{name} and decode_{name} differ"
        return None

    def prefill_bounds(self, workers: int) -> tuple[int, int]:
        """Returns the prefill pool's least and greatest size. With too few workers, `min_decode` is met first."""
        most = max(0, workers - self.min_decode)
        return min(self.min_prefill, most), most

    def divide_workers(self, workers: int, wanted_prefill: int) -> dict[Role, int]:
        """Returns pool sizes that add up to `workers`, with prefill as near to the wanted size as its bounds allow."""
        least, most = self.prefill_bounds(workers)
        prefill = min(max(wanted_prefill, least), most)
        return {"prefill": prefill, "decode": workers - prefill}
