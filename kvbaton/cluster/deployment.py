"""A router and its workers as actors, on a Ray that is already up."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from kvbaton.cluster.actors import RouterActor, WorkerActor
from kvbaton.cluster.blueprint import Blueprint, Progress
from kvbaton.cluster.worker import new_worker_id
from kvbaton_core.errors import SetupError
from kvbaton_core.registry.interface import Role
from kvbaton_core.registry.memory import MemoryRegistry
from router.server import RouterAddresses

_POLL_SECONDS = 0.2  # Python handles a signal only between calls into Ray
_CONNECT_SECONDS = 60
_STOP_SECONDS = 3


class Deployment:
    def __init__(self) -> None:
        self._actors: dict[str, Any] = {}  # by what the user is told they are
        self._registry_actor: Any = None

    def start(self, blueprint: Blueprint, redis_url: str | None, progress: Progress) -> RouterAddresses:
        """Returns when every worker is warm and the router has reached it. With no URL the registry is in memory."""
        if redis_url is None:
            self._registry_actor = _spawn(MemoryRegistry)
        registry = redis_url or self._registry_actor
        router = self._actors["router"] = _spawn(RouterActor)
        addresses = router.start.remote(blueprint, registry)
        starting = {addresses: "router"}

        pools: dict[Role, int] = {"prefill": blueprint.settings.prefill, "decode": blueprint.settings.decode}
        roles = [role for role, size in pools.items() for _ in range(size)]
        worker_ids = [new_worker_id(number) for number in range(len(roles))]
        for worker_id, role in zip(worker_ids, roles, strict=True):
            label = f"{role} worker {worker_id}"
            worker = self._actors[label] = _spawn(WorkerActor, worker_id, blueprint.sizing.gpus_per_worker)
            starting[worker.start.remote(worker_id, role, blueprint, registry)] = label

        for call, label in _as_completed(starting):
            with _starting(label):
                ray.get(call)
            progress(f"Started the {label}")
        reached = router.wait_for_workers.remote(worker_ids)
        if not ray.wait([reached], timeout=_CONNECT_SECONDS)[0]:
            raise SetupError(f"the router did not find the workers in the registry within {_CONNECT_SECONDS} s")
        with _starting("router"):
            ray.get(reached)
        result: RouterAddresses = ray.get(addresses)
        return result

    def watch(self, progress: Progress) -> None:
        """Blocks for as long as the cluster can serve."""
        failures = {actor.wait_for_failure.remote(): label for label, actor in self._actors.items()}
        for _, label in _as_completed(failures):
            ray.kill(self._actors.pop(label))
            if label == "router" or len(self._actors) == 1:
                raise SetupError(f"the {label} died, and the cluster cannot serve without it")
            progress(f"The {label} died; the other workers take over its requests")

    def stop(self) -> None:
        for actor in self._actors.values():  # the router is first, so that it sees no worker go
            ray.wait([actor.stop.remote()], timeout=_STOP_SECONDS)
        for actor in filter(None, [*self._actors.values(), self._registry_actor]):
            ray.kill(actor)


def _spawn(actor_class: type, name: str | None = None, gpus: float = 0) -> Any:
    return ray.remote(actor_class).options(name=name, num_cpus=0, num_gpus=gpus).remote()


def _as_completed(calls: dict[Any, str]) -> Iterator[tuple[Any, str]]:
    pending = list(calls)
    while pending:
        done, pending = ray.wait(pending, timeout=_POLL_SECONDS)
        yield from ((call, calls[call]) for call in done)


@contextmanager
def _starting(label: str) -> Iterator[None]:
    try:
        yield
    except RayTaskError as error:
        if isinstance(error.cause, SetupError):
            raise SetupError(str(error.cause)) from None
        raise SetupError(f"the {label} did not start: {error.cause!r}") from error
    except RayError as error:
        raise SetupError(f"the {label} did not start: {str(error).strip().splitlines()[-1]}") from error
