"""Deploys a cluster on an existing Ray, and takes it down. The cluster outlives the command that deploys it."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import tempfile
import time
from collections.abc import Iterator

import ray

from kvbaton.cluster import Progress
from kvbaton.cluster.control.adapters import forget_adapters
from kvbaton.cluster.control.desired_state import DesiredState
from kvbaton.cluster.control.hosts import live_nodes, probe_hosts, remove_host_tiers
from kvbaton.cluster.control.processes import SUPERVISOR_PREFIX
from kvbaton.cluster.credentials import read_credentials
from kvbaton.cluster.launch.local import OnReady
from kvbaton.cluster.launch.logs import logged, open_log_folder
from kvbaton.cluster.launch.preflight import prepare_release
from kvbaton.cluster.launch.rollout import Rollout, with_new_key_file
from kvbaton.cluster.launch.stopping import drain_routers
from kvbaton.cluster.local_ray import ACTOR_ENVIRONMENT
from kvbaton.cluster.redis_server import check_redis
from kvbaton.cluster.release import PACKAGES
from kvbaton.cluster.sizing.machine import Machine
from kvbaton_core.errors import SetupError
from kvbaton_core.logs import start_logging
from kvbaton_core.rpc.network import split_address
from kvbaton_core.settings import Settings

_QUIET_SECONDS = 15
_CONNECT_SECONDS = 5
_END_SECONDS = 60
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


def deploy(settings: Settings, show: Progress, on_ready: OnReady) -> None:
    """Starts the cluster, or rolls this code and these settings out over the one that runs."""
    credentials = read_credentials(settings, show, make_key=False)
    if settings.redis_url:
        check_redis(settings.redis_url, settings.cluster)
    start_logging(open_log_folder(settings, show), "serve")
    progress = logged(show)
    with _connected(settings):
        if settings.api_key_file and not credentials.has_key_file:
            credentials = with_new_key_file(settings, progress)
        _wait_for_hosts(settings, progress)
        machines: dict[str, Machine] = {}
        hosts = asyncio.run(probe_hosts(machines, progress))
        left_out = [node["NodeManagerAddress"] for node in live_nodes() if node["NodeID"] not in machines]
        if left_out and (settings.expect_hosts or not any(host.is_head for host in hosts)):
            raise SetupError(f"kvbaton does not run on {', '.join(left_out)}")
        for host in hosts:
            progress(f"{host} has {host.machine}")
        settings = DesiredState.load(settings.cluster).with_running_ids(settings)
        release = prepare_release(settings, credentials, list(machines.values()), progress)
        rollout = Rollout(release, settings.redis_url, show)
        routers = asyncio.run(rollout.take_over(machines, {}))
        if not settings.kv_host_cache:  # an earlier release may have had it
            with_tier = {id_ for id_, machine in machines.items() if settings.cluster in machine.host_tiers}
            nodes = [node for node in live_nodes() if node["NodeID"] in with_tier]
            asyncio.run(remove_host_tiers(settings.cluster, nodes, progress))
        on_ready(release, routers)


def take_down(settings: Settings, progress: Progress) -> int:
    """Lets open answers finish, ends the cluster's processes and frees its hosts' KV tiers. Returns how many it had."""
    with _connected(settings):
        DesiredState.forget(settings.cluster)
        forget_adapters(settings.cluster)
        asyncio.run(drain_routers(settings.drain_seconds))
        ended = _end_actors(SUPERVISOR_PREFIX) | _end_actors()  # in case one was not paused, and replaces the rest
        asyncio.run(remove_host_tiers(settings.cluster, live_nodes(), progress))
        return len(ended)


def _end_actors(prefix: str = "") -> set[str]:
    """Kills the actors whose names begin so, and returns their names once they are gone."""
    ended, deadline = set[str](), time.monotonic() + _END_SECONDS
    while names := [name for name in map(str, ray.util.list_named_actors()) if name.startswith(prefix)]:
        if time.monotonic() > deadline:
            raise SetupError(f"Ray did not end {', '.join(names)} within {_END_SECONDS} s")
        for name in names:
            with contextlib.suppress(ValueError):
                ray.kill(ray.get_actor(name))
        ended.update(names)
        time.sleep(0.2)
    return ended


@contextlib.contextmanager
def _connected(settings: Settings) -> Iterator[None]:
    """Joins Ray, which carries this code to the hosts, so two releases can run side by side."""
    address = str(settings.ray_address)
    _check_address(address)
    environment = {
        "py_modules": [str(package) for package in PACKAGES],
        "excludes": ["__pycache__"],
        "env_vars": ACTOR_ENVIRONMENT | {"GRPC_VERBOSITY": "ERROR"},
    }
    os.environ["RAY_RUNTIME_ENV_IGNORE_GITIGNORE"] = "1"
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        # Ray has actors import from the working directory too, where other code could shadow what is shipped.
        with tempfile.TemporaryDirectory() as empty, contextlib.chdir(empty):
            ray.init(
                address,
                namespace=f"kvbaton-{settings.cluster}",
                runtime_env=environment,
                log_to_driver=False,
                logging_level=logging.ERROR,
            )
    except Exception as error:  # Ray has no one class for a cluster that is missing, foreign or of another version
        raise SetupError(f"cannot join Ray at {address}: {error}") from None
    signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own prints a stack trace
    try:
        yield
    finally:
        ray.shutdown()


def _check_address(address: str) -> None:
    """Raises if nothing answers there. Ray would retry for minutes, and would start a new cluster for `local`."""
    if address == "auto":
        return
    if not (host_and_port := split_address(address)):
        expected = "auto or the head's HOST:PORT, run on one of its hosts"
        raise SetupError(f"--ray-address should be {expected} (got {address})")
    try:
        with socket.create_connection(host_and_port, _CONNECT_SECONDS) as head:
            head.sendall(_HTTP2_PREFACE)
            head.recv(1)  # the system accepts connections even for a process that hangs
    except OSError as error:
        raise SetupError(f"cannot join Ray at {address}: {error.strerror or error}") from None


def _wait_for_hosts(settings: Settings, progress: Progress) -> None:
    deadline, said_at = time.monotonic() + settings.join_seconds, float("-inf")
    while missing := _missing_hosts(settings.expect_hosts):
        if time.monotonic() > deadline:
            raise SetupError(
                f"{missing} did not join Ray within {settings.join_seconds:g} s (join_seconds); "
                "on the head, /tmp/ray/session_latest/logs/monitor.* may say why"
            )
        if time.monotonic() - said_at > _QUIET_SECONDS:
            progress(f"Waiting for {missing} to join Ray")
            said_at = time.monotonic()
        time.sleep(0.2)


def _missing_hosts(expected: list[str]) -> str:
    """Returns the hosts that have not joined, as text. `expected` holds addresses and names, or one number."""
    nodes = live_nodes()
    if len(expected) == 1 and expected[0].isdecimal():
        return f"{lacking} of {expected[0]} hosts" if (lacking := int(expected[0]) - len(nodes)) > 0 else ""
    present = {node[key] for node in nodes for key in ("NodeManagerAddress", "NodeManagerHostname")}
    return ", ".join(host for host in expected if host not in present and _resolve(host) not in present)


def _resolve(host: str) -> str:
    try:
        return socket.gethostbyname(host)
    except (OSError, UnicodeError):
        return host
