"""The classes that run as Ray actors. Each is a thin shell around something that knows nothing of Ray.

They import what is heavy only as they start, since whoever holds a handle has to import the class. One release holds
handles to another's during a rollout, so the classes must stay importable under these names.
"""

import logging
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kvbaton.cluster import PACKAGE_NAMES
from kvbaton_core.errors import SetupError

_MAX_CONCURRENCY = 100_000  # so that transfers in progress never make a heartbeat wait


def spawn(actor_class: type, host_id: str, *arguments: Any, **options: Any) -> Any:
    """Starts an actor on that host and returns its handle. An actor with a `name` outlives its creator."""
    return (
        ray.remote(actor_class)
        .options(
            num_cpus=0,
            max_concurrency=_MAX_CONCURRENCY,
            lifetime="detached" if "name" in options else None,
            scheduling_strategy=NodeAffinitySchedulingStrategy(host_id, soft=False),
            **options,
        )
        .remote(*arguments)
    )


def explain(error: RayError) -> str:
    """Returns the error's cause on one line. Ray's own text has a traceback in it."""
    if isinstance(error, RayTaskError):
        return str(error.cause) if isinstance(error.cause, SetupError) else repr(error.cause)
    return str(error).strip().splitlines()[-1]


def set_up_logging(level: int = logging.WARNING) -> None:
    """Logs kvbaton's own messages from `level` up, and only errors from libraries."""
    logging.basicConfig(level=logging.ERROR, format="%(asctime)s %(levelname)s %(message)s")
    for package in PACKAGE_NAMES:
        logging.getLogger(package).setLevel(level)
