"""The deploying command's side of a rollout: it starts the release's supervisor and relays its progress."""

import asyncio
import secrets
from typing import Any

import ray
from ray.exceptions import RayError

from kvbaton.cluster import Progress
from kvbaton.cluster.actors import spawn
from kvbaton.cluster.actors.registry import RegistryLocation
from kvbaton.cluster.control.files_in_force import FilesInForce
from kvbaton.cluster.control.processes import SUPERVISOR_PREFIX
from kvbaton.cluster.control.reconciler import Copies
from kvbaton.cluster.credentials import Credentials, lacks_key_file, read_credentials
from kvbaton.cluster.credentials.files import absolute
from kvbaton.cluster.journal import SILENCE_SECONDS, Following
from kvbaton.cluster.release import Release
from kvbaton.cluster.sizing.machine import Machine
from kvbaton.cluster.supervisor import Supervisor
from kvbaton_core.errors import SetupError
from kvbaton_core.settings import Settings
from kvbaton_core.tasks import within

_POLL_SECONDS = 0.2


def with_new_key_file(settings: Settings, progress: Progress) -> Credentials:
    """Makes the missing `api_key_file` and returns the credentials, unless the running cluster's keys came from it."""
    path = absolute(str(settings.api_key_file))
    is_running = any(str(name).startswith(SUPERVISOR_PREFIX) for name in ray.util.list_named_actors())
    was_in_use = f"api_key_file {path}" in FilesInForce.load(settings.cluster).contents
    if is_running and lacks_key_file(settings) and was_in_use:
        raise SetupError(f"api_key_file {path} is missing, and the running cluster has its keys; restore or rewrite it")
    return read_credentials(settings, progress)


class Rollout:
    def __init__(self, release: Release, registry: RegistryLocation, progress: Progress) -> None:
        name = SUPERVISOR_PREFIX + secrets.token_hex(3)
        self.supervisor = spawn(Supervisor, None, name, release, registry, name=name, max_restarts=-1)
        self._progress = progress

    async def take_over(self, machines: dict[str, Machine], copies: Copies) -> list[dict[str, Any]]:
        """Rolls the release out and returns its routers' facts. If interrupted, the supervisor carries on alone."""
        call = Following(self.supervisor, "take_over", machines=machines, copies=copies)
        try:
            async for line in call:
                self._progress(line)
        except SetupError:
            if call.refused:
                ray.kill(self.supervisor)
            raise
        return list(call.result)

    async def relay_events(self) -> None:
        """Shows the supervisor's events as progress, and restarts it if it hangs, until cancelled."""
        cursor = None
        while True:
            try:
                cursor, lines = await within(self.supervisor.lines_after.remote(cursor), SILENCE_SECONDS)
            except RayError:  # it is restarting
                cursor, lines = 0, []
            except TimeoutError:
                ray.kill(self.supervisor, no_restart=False)
                cursor, lines = 0, [f"The supervisor did not answer for {SILENCE_SECONDS:g} s, and is restarted"]
            for line in lines:
                self._progress(line)
            await asyncio.sleep(_POLL_SECONDS)
