"""The classes that run as Ray actors. Each is a thin shell around something that knows nothing of Ray.

They import what is heavy only as they start, since whoever spawns one has to import the class.

In a rollout, two releases call each other's actors, so methods and their parameters keep their names and order. Such
calls pass arguments by keyword: where Ray cannot unpickle an older actor's class, its stand-in takes no others.
"""

import inspect
import logging
import os
import socket
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kvbaton.cluster.local_ray import restore_home
from kvbaton_core.logs import LogSetup, current_setup, start_logging
from kvbaton_core.logs.output import keep_output

logger = logging.getLogger(__name__)
HEAD_RESOURCE = "node:__internal_head__"
_MAX_CONCURRENCY = 100_000  # so that transfers in progress never make a heartbeat wait
# Ray logs a traceback each time it makes that stand-in. An actor that really fails to load raises an error as well.
logging.getLogger("ray._private.function_manager").addFilter(lambda record: "load actor class" not in record.msg)


def spawn(actor_class: type, host_id: str | None, *arguments: Any, **options: Any) -> Any:
    """Starts an actor on that host and returns its handle. A named one outlives its creator, and logs as it does.

    With no host it runs on Ray's head, and so can restart on a later one.
    """
    options["lifetime"] = "detached" if "name" in options else None
    if host_id:
        options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(host_id, soft=False)
    else:
        options["resources"] = {HEAD_RESOURCE: 0.001}
    proxy: Any = ray.remote(_proxy_class(actor_class))
    configured = proxy.options(num_cpus=0, max_concurrency=_MAX_CONCURRENCY, **options)
    return configured.remote(_prepare, current_setup(), options.get("name"), actor_class, *arguments)


def _prepare(logs: LogSetup | None, name: str | None) -> None:
    """Readies an actor's process, before its class is constructed."""
    restore_home()
    if logs and name:
        keep_output(logs, name)
        start_logging(logs, name)
        logger.info("Logging as process %d on %s", os.getpid(), socket.gethostname())


def _proxy_class(actor_class: type) -> type:
    """Returns a class that forwards the same public methods, and whose pickle names no module of kvbaton.

    Whoever gets a handle unpickles the actor's class, and another release lacks some of our modules and methods.
    """

    def construct(self: Any, prepare: Any, logs: Any, name: Any, target_class: type, *arguments: Any) -> None:
        prepare(logs, name)
        self.target = target_class(*arguments)

    def forwarder(name: str) -> Any:
        async def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
            result = getattr(self.target, name)(*arguments, **keywords)
            return await result if inspect.isawaitable(result) else result

        return forward

    public = [name for name, _ in inspect.getmembers(actor_class, inspect.isfunction) if not name.startswith("_")]
    return type(actor_class.__name__, (), {"__init__": construct} | {name: forwarder(name) for name in public})
