"""A whole cluster on this machine, from the first check to the last process."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from kvbaton.cluster.blueprint import Progress, draw_up
from kvbaton.cluster.local_ray import private_ray
from kvbaton.cluster.local_redis import check_redis, find_redis_program, private_redis, without_secrets
from kvbaton.cluster.machine import Machine
from kvbaton_core.errors import SetupError
from kvbaton_core.network import listen
from kvbaton_core.settings import Settings
from router.server import RouterAddresses


def run_local_cluster(settings: Settings, progress: Progress, on_ready: Callable[[RouterAddresses], None]) -> None:
    """Ends only by an exception, such as KeyboardInterrupt, and leaves nothing behind when it does."""
    _check_ports(settings)
    if settings.redis_url:
        check_redis(settings.redis_url, settings.cluster)
    machine = Machine.probe()
    blueprint = draw_up(settings, machine, progress)
    with ExitStack() as stack:
        # Not under $TMPDIR: on macOS that is too long a path for Ray's sockets.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory("", "kvbaton-", "/tmp", True)))
        redis_url = _find_registry(settings, folder, stack, progress)
        progress("Starting Ray")
        stack.enter_context(private_ray(folder, len(machine.gpu_memory)))
        from kvbaton.cluster.deployment import Deployment  # imports Ray, which `private_ray` must do first

        deployment = Deployment()
        for role, size in settings.pools.items():
            progress(f"Loading {size} {role} worker{'s' * (size > 1)}: {blueprint.pools[role].summary}")
        addresses = deployment.start(blueprint, redis_url, progress)
        stack.callback(deployment.stop)
        on_ready(addresses)
        deployment.watch(progress)


def _check_ports(settings: Settings) -> None:
    if settings.grpc_port == settings.http_port != 0:
        raise SetupError(f"--grpc-port and --http-port are both {settings.grpc_port}, and must differ")
    listen(settings.host, settings.grpc_port, "--grpc-port").close()
    listen(settings.host, settings.http_port, "--http-port").close()


def _find_registry(settings: Settings, folder: Path, stack: ExitStack, progress: Progress) -> str | None:
    if settings.redis_url:
        progress(f"Using Redis at {without_secrets(settings.redis_url)}")
        return settings.redis_url
    if program := find_redis_program():
        url = stack.enter_context(private_redis(program, folder))
        progress(f"Started a private {Path(program).name} at {url}")
        return url
    progress("Using the in-memory registry, since neither redis-server nor valkey-server is on PATH")
    return None
