"""The cluster's own Redis as an actor, and the client for whichever registry is in use."""

import asyncio
import pickle
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any, cast

from ray.exceptions import RayError

from kvbaton.cluster.actors.member import MemberActor
from kvbaton_core.errors import SetupError
from kvbaton_core.registry.interface import Registry, RegistryError
from kvbaton_core.tasks import within

_CALL_SECONDS = 5  # more than a call for changes waits on purpose
RegistryLocation = Any
"""A Redis URL, or the handle of an actor that is a `MemoryRegistry`.

The handle is pickled, since Ray prints an error if an actor that restarts is given a plain one.
"""


class RedisActor(MemberActor):
    """Runs a Redis server that ends with this process, so that stopping Ray stops it."""

    async def start(self, host: str, port: int, password: str) -> None:
        from kvbaton.cluster.redis_server import RedisServer, find_redis_program

        if not (program := find_redis_program()):
            raise SetupError("neither redis-server nor valkey-server is on PATH; install one, or set redis_url")
        self._stack = ExitStack()
        folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="kvbaton-redis-")))
        self._server = RedisServer(program, folder, (host, port), password)
        await asyncio.to_thread(self._stack.enter_context, self._server)
        self.facts |= {"state": "ready", "url": self._server.url}

    def failure(self) -> str | None:
        return None if self._server.running else "its process ended"

    async def drain_and_stop(self, seconds: float) -> None:
        self._stack.close()


def connect(location: RegistryLocation, cluster: str) -> Registry:
    from kvbaton_core.registry.redis import RedisRegistry

    if isinstance(location, str):
        return RedisRegistry(location, cluster)
    return cast(Registry, _ActorRegistry(pickle.loads(location)))


async def move(registry: Registry, location: str) -> None:
    """Points a Redis registry at this URL. The in-memory one has none, and stays."""
    from kvbaton_core.registry.redis import RedisRegistry

    if isinstance(registry, RedisRegistry):
        await registry.move_to(location)


class _ActorRegistry:
    """Forwards every `Registry` method to an actor."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def __getattr__(self, method: str) -> Any:
        async def call(*arguments: Any) -> Any:
            try:
                return await within(getattr(self._actor, method).remote(*arguments), _CALL_SECONDS)
            except RayError as error:
                raise RegistryError(str(error)) from None
            except TimeoutError:
                raise RegistryError(f"the in-memory registry did not answer for {_CALL_SECONDS} s") from None

        return call
