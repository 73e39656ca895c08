"""A private Ray on this machine, which listens on loopback and tells nobody else about itself."""

import contextlib
import functools
import logging
import os
import signal
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

_OBJECT_STORE_BYTES = 512 << 20
_VITAL_PROCESSES = ("gcs_server", "raylet")
_LAST_LINES = 15
_REAL_HOME = "_KVBATON_REAL_HOME"
ACTOR_ENVIRONMENT = {
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # or an actor that reserves no GPU could not even count them
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this is what keeps Ray on loopback
    "RAY_worker_niceness": "0",  # by default every actor yields the CPU to any other program
    "RAY_DEDUP_LOGS": "0",
    "RAY_enable_metrics_collection": "0",  # these two are for Ray's dashboard
    "RAY_task_events_report_interval_ms": "0",
    **ACTOR_ENVIRONMENT,
}


@contextlib.contextmanager
def private_ray(
    folder: Path, secret: str, gpus: int = 0, actors: int = 0, marks: Mapping[str, str] = {}, quiet: bool = False
) -> Iterator[None]:
    """Runs Ray with its files in `folder`. Call it before anything imports Ray, which reads its variables on import.

    Processes for the first `actors` are started at once, side by side. Ray's processes have `marks` in their
    environment, by which the caller then has to end them. If it is `quiet`, Ray prints no notices of lost actors.
    """
    if "ray" in sys.modules:
        raise RuntimeError("Ray was imported too early to be kept on loopback")
    os.environ.update(_ENVIRONMENT, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secret, **marks)
    import ray
    from ray._private import services
    from ray._private.node import Node

    # Ray has no switch for its autoscaler or its API server. Neither has work here, and it would wait for the second.
    Node.start_monitor = Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign, assignment]
    if marks:  # so that SIGTERM to the whole process group, as `timeout` sends it, leaves Ray up for the drain
        services.ConsolePopen = functools.partial(services.ConsolePopen, start_new_session=True)  # type: ignore[assignment, misc]
    others = set(psutil.Process().children(recursive=True))
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        with _temporary_home(folder):
            ray.init(
                address="local",
                namespace="kvbaton",
                num_cpus=actors,  # no actor reserves one, but Ray starts a process for each
                num_gpus=gpus,
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
                log_to_driver=not quiet,
                logging_level=logging.ERROR,
                _temp_dir=str(folder / "ray"),
            )
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray replaces it
        yield
    finally:
        started = set(psutil.Process().children(recursive=True)) - others
        try:
            ray.shutdown()
        finally:
            if not marks:
                _kill(started)  # Ray leaves its agents and actors to notice by themselves, some seconds later


def dead_ray_process() -> str | None:
    """Returns the name of a process that has died and that the private Ray cannot work without, or None."""
    from ray._private.worker import global_worker

    dead = [name for name, _ in node.dead_processes()] if (node := global_worker.node) else []
    return next((name for name in _VITAL_PROCESSES if name in dead), None)


def last_ray_log_lines(folder: Path) -> list[str]:
    """Returns how the logs of those processes end. They are removed with the folder."""
    lines = []
    for name in _VITAL_PROCESSES:
        for path in sorted(folder.glob(f"ray/session_latest/logs/{name}.*")):
            with contextlib.suppress(OSError), path.open(errors="replace") as file:
                lines += [f"{path.name}: {line.rstrip()}" for line in deque(file, _LAST_LINES) if line.strip()]
    return lines


@contextlib.contextmanager
def _temporary_home(folder: Path) -> Iterator[None]:
    """Makes `folder` the home and the working directory while Ray starts.

    Ray has actors import from the working directory, where a user's own `router.py` would shadow ours. And its API
    server, should a later Ray start it by other means, asks cloud metadata addresses where it is, even with usage
    statistics off, unless its home has this file.
    """
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    os.environ.update({_REAL_HOME: str(Path.home()), "HOME": str(folder)})
    try:
        with contextlib.chdir(folder):
            yield
    finally:
        restore_home()


def restore_home() -> None:
    """Restores the real home. Actors inherit the temporary one, where what they compile would be lost at exit."""
    if _REAL_HOME in os.environ:
        os.environ["HOME"] = os.environ.pop(_REAL_HOME)


def _kill(processes: set[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=3)
