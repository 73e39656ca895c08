"""The checks of `kvbaton doctor`: of this machine where no cluster runs, and of the cluster where one does."""

import platform
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from kvbaton.cluster.redis_server import check_redis, find_redis_program, without_secrets
from kvbaton.cluster.sizing.defaults import choose_engine
from kvbaton.cluster.sizing.machine import Machine
from kvbaton.cluster.sizing.vllm import INSTALL_VLLM
from kvbaton_core.errors import SetupError
from kvbaton_core.rpc.network import free_port
from kvbaton_core.settings import Settings
from kvbaton_core.sizes import size
from router.insight.caching import tier_name
from router.insight.facts import Grade
from router.insight.models import is_unloaded

_Result = tuple[Grade, str]


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    grade: Grade
    detail: str


def check_machine(settings: Settings, machine: Machine) -> Iterator[Check]:
    checks: dict[str, Callable[[], _Result]] = {
        "engine": lambda: _engine(settings, machine),
        "devices": lambda: _devices(machine),
        "redis": lambda: _redis(settings),
        "ports": lambda: _ports(settings),
        "link": lambda: _interface(settings, machine),
    }
    for name, check in checks.items():
        try:
            yield Check(name, *check())
        except SetupError as error:
            yield Check(name, "fail", str(error))


def _engine(settings: Settings, machine: Machine) -> _Result:
    engine = choose_engine(settings.engine, machine, lambda _: None)
    try:
        found = ", ".join(f"{name} {version(name)}" for name in ("kvbaton", "torch", "ray", "numba"))
    except PackageNotFoundError as error:
        return "fail", f"{error.name} is not installed; install kvbaton again, with its dependencies"
    if machine.gpu_memory and not machine.has_vllm:
        return "warn", f"there is a GPU but no vLLM, so the built-in engine would run; {INSTALL_VLLM}"
    if engine == "vllm" and machine.triton_problem:
        return "fail", machine.triton_problem
    return "ok", f"{engine}, on Python {platform.python_version()} with {found}"


def _devices(machine: Machine) -> _Result:
    if machine.gpu_error:
        return "fail", machine.gpu_error
    if machine.gpu_warning:
        return "warn", f"{machine}: {machine.gpu_warning}"
    if not machine.gpu_memory and machine.cores < 2:
        return "warn", f"{machine}: two pools would share one core, so try --prefill 0"
    return "ok", str(machine)


def _redis(settings: Settings) -> _Result:
    if settings.redis_url:
        check_redis(settings.redis_url, settings.cluster)
        return "ok", f"{without_secrets(settings.redis_url)} takes writes"
    if program := find_redis_program():
        return "ok", f"a private one would run from {program}"
    return "warn", "neither redis-server nor valkey-server is on PATH, so only one machine can serve; run `make redis`"


def _ports(settings: Settings) -> _Result:
    grpc = free_port(settings.host, settings.grpc_port, "--grpc-port")
    http = free_port(settings.host, settings.http_port, "--http-port")
    return "ok", f"{grpc} and {http} are free on {settings.host}"


def _interface(settings: Settings, machine: Machine) -> _Result:
    way = f"KV would leave from {machine.address_on(settings.kv_interface)}; " if settings.kv_interface else ""
    return "note", f"{way}workers measure its speed, so ask again when the cluster runs"


def check_cluster(status: dict[str, Any]) -> Iterator[Check]:
    """Checks one model's workers, and what all models share."""
    routers = status["routers"]
    if is_unloaded(status):
        yield Check("devices", "ok", f"no worker is ready, since the model is {status['state']}")
    else:
        yield Check("engine", *_versions(status["workers"]))
        yield Check("devices", *_pools(status))
    if status["totals"] is None:
        yield Check("redis", "fail", "the router cannot reach the registry; requests are served, but not recorded")
    else:
        yield Check("redis", "ok", "the router reaches the registry")
    ports = ", ".join(dict.fromkeys(f"gRPC {router['grpc']}, HTTP {router['http']}" for router in routers))
    yield Check("ports", "ok", ports)
    yield Check("link", *_link(status))
    yield from (Check("tier", *_tier(tier)) for tier in status.get("tiers", ()) if not tier["problem"])
    for problem in status["problems"]:
        if "the registry cannot" not in problem:
            yield Check("cluster", "warn" if status["serving"] else "fail", problem)


def _pools(status: dict[str, Any]) -> _Result:
    workers = status["workers"]
    ready = Counter(worker["role"] for worker in workers if worker["state"] == "ready")
    down = "".join(f"; {worker['id']} is {worker['state']}" for worker in workers if worker["state"] != "ready")
    is_short = not ready or any(ready[role] < wanted for role, wanted in status["pools"].items())
    hosts = ", ".join(sorted({worker["host"] for worker in workers})) or "no host"
    pools = f"{ready['prefill']} prefill and {ready['decode']} decode workers are ready on {hosts}{down}"
    return "warn" if down or is_short else "ok", pools


def _tier(tier: dict[str, Any]) -> _Result:
    detail = f"{tier_name(tier)} holds {size(tier['used_bytes'])} of {size(tier['limit_bytes'])}"
    if not (tier["saves_failed"] or tier["restores_failed"]):
        return "ok", detail
    failures = f"{tier['saves_failed']:,} saves and {tier['restores_failed']:,} restores have failed"
    return "warn", f"{detail}; {failures}, and `kvbaton.log` on its hosts says why"


def _versions(workers: list[dict[str, Any]]) -> _Result:
    if not workers:
        return "fail", "no worker is running"
    releases = ((worker["engine"], worker["version"].rpartition(".")[0] or worker["version"]) for worker in workers)
    kinds = sorted({f"{engine}, kvbaton {release}" for engine, release in releases})
    return ("ok", kinds[0]) if len(kinds) == 1 else ("warn", f"workers differ, as in a rollout: {'; '.join(kinds)}")


def _link(status: dict[str, Any]) -> _Result:
    """Grades the KV link. A transfer hides behind prefill only if the link carries KV as fast as a worker makes it."""
    prefill, decode = ([w for w in status["workers"] if w["role"] == role] for role in ("prefill", "decode"))
    if status["placement"] == "colocated" or not (prefill and decode):
        return "note", "no request is split, so none is needed"
    measured = [worker for worker in decode if worker.get("link_bytes_per_second")]
    if not measured:
        return "note", "no decode worker has measured it yet"
    slowest = min(measured, key=lambda worker: worker["link_bytes_per_second"])
    rate = slowest["link_bytes_per_second"]
    detail = f"{rate / 1e6:,.1f} MB/s into {slowest['id']}{', the slowest' if len(measured) > 1 else ''}"
    made = max(map(_kv_bytes_per_second, prefill))
    if not made:
        return "ok", detail
    detail += f"; a prefill worker makes up to {made / 1e6:,.1f} MB/s of KV"
    return ("ok", detail) if rate >= made else ("warn", f"{detail}, so transfers lag; see kv_interface")


def _kv_bytes_per_second(worker: dict[str, Any]) -> float:
    seconds = worker["step_cost"]["per_token"]
    return float(worker["kv_format"]["page_bytes"] / worker["block_size"] / seconds) if seconds else 0
