"""Asks Ray's autoscaler for hosts, with placement groups that only a new host can satisfy.

`request_resources` would not do: a Ray has one such request, which two clusters would overwrite, and it outlives its
maker. A placement group ends when the supervisor does, or restarts. Nothing is needed to keep a host, since Ray takes
none for idle while an actor runs on it, even one that reserves nothing.
"""

import math
import time
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import ray

from kvbaton.cluster.control.assignment import Host, workers_with_own_cores
from kvbaton.cluster.control.hosts import all_live_nodes
from kvbaton.cluster.release import Release
from kvbaton.cluster.sizing.vllm import pool_arguments
from kvbaton_core.registry.interface import Role

_SLIVER = 0.001


class Request(NamedTuple):
    """The arguments of one placement group."""

    bundles: list[dict[str, float]]
    bundle_label_selector: list[dict[str, str]]
    strategy: str = "STRICT_SPREAD"


class HostRequests:
    def __init__(self, release: Release) -> None:
        self._release = release
        self._groups: list[Any] = []
        self._asked_for: tuple[Counter[Role], set[str]] | None = None
        self._asked_at = 0.0

    @property
    def waited_seconds(self) -> float | None:
        """How long hosts have been asked for since a worker last found one, or None if none are."""
        return time.monotonic() - self._asked_at if self._groups else None

    def ask(self, roles: Sequence[Role], hosts: Sequence[Host], occupied: Collection[str]) -> None:
        """Asks for room for these workers, in place of what was asked before. `occupied` are the hosts with workers.

        A host that comes and cannot be used does not renew the request, or such hosts would be launched without end.
        """
        if not (roles and self._release.settings.ray_address):
            self.withdraw()
        elif (wanted := (Counter(roles), set(occupied))) != self._asked_for:
            if not self._asked_for or wanted[1] - self._asked_for[1]:
                self._asked_at = time.monotonic()
            self.withdraw()
            for request in requests_for(self._release, roles, hosts, all_live_nodes()):
                self._groups.append(ray.util.placement_group(**request._asdict()))
            self._asked_for = wanted

    def withdraw(self) -> None:
        self._asked_for = None
        while self._groups:
            ray.util.remove_placement_group(self._groups[-1])
            self._groups.pop()


def requests_for(
    release: Release, roles: Sequence[Role], hosts: Sequence[Host], nodes: Sequence[dict[str, Any]]
) -> list[Request]:
    """Returns requests for these workers, which `hosts` have no room for. Ray grants each whole or not at all.

    The label selector keeps Ray's scheduler, and version 2 of its autoscaler, off the known hosts. Version 1 goes by
    resources alone. Workers on CPUs reserve none, so for them a request spreads over more hosts than there are.
    """
    addresses = {host.address for host in hosts}
    known = [node for node in nodes if node["NodeManagerAddress"] in addresses]
    elsewhere = {"ray.io/node-id": f"!in({','.join(sorted(node['NodeID'] for node in known))})"}
    if release.on_gpus:
        return [Request([_bundle(release, role, known)], [elsewhere]) for role in roles]
    requests = []
    for_each_host = max(1, *(workers_with_own_cores(release.settings, host.machine) for host in hosts))
    for shape, workers in Counter(tuple(_bundle(release, role, known).items()) for role in roles).items():
        alike = {node["NodeManagerAddress"] for node in known if dict(shape).keys() <= node["Resources"].keys()}
        for new in range(1, math.ceil(workers / for_each_host) + 1):
            selectors: list[dict[str, str]] = [{}] * len(alike) + [elsewhere] * new
            requests.append(Request([dict(shape)] * len(selectors), selectors))
    return requests


def _bundle(release: Release, role: Role, nodes: Sequence[dict[str, Any]]) -> dict[str, float]:
    """Returns what a worker needs of a host. A resource named like one of its pool's selectors picks the node type."""
    settings = release.settings
    need = {"GPU": pool_arguments(settings, role)["tensor_parallel_size"]} if release.on_gpus else {"memory": 1}
    marks = [name for name in getattr(settings, f"{role}_hosts") if any(name in node["Resources"] for node in nodes)]
    return need | dict.fromkeys(marks[:1], _SLIVER)
