"""Lets a cluster's routers finish their answers before it is taken down."""

import asyncio
import contextlib
import re

import ray
from ray.exceptions import RayError

from kvbaton.cluster.control.processes import SUPERVISOR_PREFIX
from kvbaton_core.tasks import within

_PAUSE_SECONDS = 3
_CLOSE_SECONDS = 5  # for a router to end the answers that are left, and to store its counts and its logs
_ROUTER_ID = re.compile(r"r\d+-\w+")


async def drain_routers(seconds: float) -> None:
    """Closes the routers' ports, and returns when their answers are complete or have had `seconds`.

    Supervisors are paused first, or they would replace the routers. They stay, since routers send them their usage.
    """
    names = [str(name) for name in ray.util.list_named_actors()]
    supervisors = [name for name in names if name.startswith(SUPERVISOR_PREFIX)]
    await asyncio.gather(*(_call(name, "pause", _PAUSE_SECONDS) for name in supervisors))
    routers = filter(_ROUTER_ID.fullmatch, names)
    await asyncio.gather(*(_call(name, "retire", seconds + _CLOSE_SECONDS, seconds=seconds) for name in routers))


async def _call(name: str, method: str, limit: float, **arguments: float) -> None:
    with contextlib.suppress(ValueError, RayError, TimeoutError):  # it has died, hangs, or is still starting
        await within(getattr(ray.get_actor(name), method).remote(**arguments), limit)
