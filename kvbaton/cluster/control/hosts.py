"""Probes the hosts of a Ray cluster for their hardware, and downloads the model to them."""

import asyncio
import time
from collections.abc import Awaitable
from dataclasses import replace
from typing import Any, cast

import ray

from kvbaton.cluster import CONTROL_LABEL, Progress
from kvbaton.cluster.actors import HEAD_RESOURCE, spawn
from kvbaton.cluster.actors.host_probe import HostProbeActor
from kvbaton.cluster.control.assignment import Host
from kvbaton.cluster.journal import Following
from kvbaton.cluster.release import Release
from kvbaton.cluster.sizing.machine import Machine
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.errors import SetupError
from kvbaton_core.tasks import within

_PROBE_SECONDS = 120
_NEW_HOST_SECONDS = 30


def live_nodes() -> list[dict[str, Any]]:
    """Returns the nodes that may run workers and routers."""
    nodes = (node for node in all_live_nodes() if CONTROL_LABEL not in node["Labels"])
    return sorted(nodes, key=lambda node: node["NodeManagerAddress"])


def head_id() -> str:
    """Returns the id of Ray's head node, or if that is a control node, of the other node on its host, if any."""
    nodes = all_live_nodes()
    head = next(node for node in nodes if HEAD_RESOURCE in node["Resources"])
    if CONTROL_LABEL in head["Labels"]:
        beside = [node for node in nodes if node["NodeManagerAddress"] == head["NodeManagerAddress"] and node != head]
        head = beside[0] if len(beside) == 1 else head  # two, until Ray has noticed that one was lost in a reboot
    return str(head["NodeID"])


def all_live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]


async def probe_hosts(machines: dict[str, Machine], progress: Progress) -> list[Host]:
    """Returns the live hosts that can run kvbaton, and adds their probes to `machines`."""
    return await HostProbes(progress, machines).hosts(2 * _PROBE_SECONDS)


class HostProbes:
    """Probes each host once, so that its free memory predates any worker. A slow or broken one holds up no other."""

    def __init__(self, progress: Progress, machines: dict[str, Machine] | None = None) -> None:
        self.machines = {} if machines is None else machines
        self._progress = progress
        self._first_tried: dict[str, float] = {}
        self._latest: dict[str, tuple[float, asyncio.Task[None]]] = {}

    async def hosts(self, seconds: float | None = None) -> list[Host]:
        """Returns the live hosts that have been probed. It waits for the head, and `seconds` in all for any other."""
        seconds = seconds or _NEW_HOST_SECONDS
        nodes, head, machines = live_nodes(), head_id(), self.machines
        probes = {node["NodeID"]: self._probe_if_due(node) for node in nodes if node["NodeID"] not in machines}
        for id_, probe in probes.items():
            limit = None if id_ == head else self._first_tried[id_] + seconds - time.monotonic()
            await asyncio.wait([probe], timeout=limit)
        return [
            Host(id_, it["NodeManagerAddress"], it["NodeManagerHostname"], machines[id_], id_ == head, it["Labels"])
            for it in nodes
            if (id_ := it["NodeID"]) in machines
        ]

    def _probe_if_due(self, node: dict[str, Any]) -> asyncio.Task[None]:
        id_, now = node["NodeID"], time.monotonic()
        self._first_tried.setdefault(id_, now)
        began_at, probe = self._latest.get(id_, (now, None))
        if probe is None or (probe.done() and now - began_at > _NEW_HOST_SECONDS):
            probe = asyncio.create_task(self._probe(node))
            self._latest[id_] = now, probe
        return probe

    async def _probe(self, node: dict[str, Any]) -> None:
        probe, address = spawn(HostProbeActor, node["NodeID"]), node["NodeManagerAddress"]
        try:
            machine: Machine = await within(probe.probe.remote(), _PROBE_SECONDS)
        except (ray.exceptions.RayError, TimeoutError) as error:
            reason = str(error).strip().rpartition("\n")[2] or "it does not answer"
            self._progress(f"The host {address} is left out, since it cannot run kvbaton: {reason}")
        else:
            self.machines[node["NodeID"]] = _limit_to_ray_gpus(machine, node, self._progress)
        finally:
            ray.kill(probe)


async def remove_host_tiers(cluster: str, nodes: list[dict[str, Any]], progress: Progress) -> None:
    """Frees the memory of a cluster's KV tier on these hosts. Its workers must have ended."""

    async def remove(node: dict[str, Any]) -> None:
        probe = spawn(HostProbeActor, node["NodeID"])
        try:
            await within(probe.remove_host_tier.remote(cluster), _PROBE_SECONDS)
        except (ray.exceptions.RayError, TimeoutError):
            progress(f"Warning: {node['NodeManagerAddress']} did not answer, and may still have KV in /dev/shm")
        finally:
            ray.kill(probe)

    await asyncio.gather(*map(remove, nodes))


def _limit_to_ray_gpus(machine: Machine, node: dict[str, Any], progress: Progress) -> Machine:
    """Returns the machine with only the GPUs that Ray was given, and reports any that will go unused."""
    offered, found = int(node["Resources"].get("GPU", 0)), len(machine.gpu_memory)
    if problem := machine.gpu_error or machine.gpu_warning:
        progress(f"Warning: {problem}")
    if offered < found:
        progress(f"Ray offers {offered} of the {found} GPUs on {node['NodeManagerAddress']}")
    if not offered:  # as with `ray start --num-gpus=0`, which asks for the CPU
        return replace(machine, gpu_memory=(), gpu_error="", triton_problem="")
    return replace(machine, gpu_memory=machine.gpu_memory[:offered])


class ModelCopies:
    """Fetches the model once for each host, however many workers wait for it."""

    def __init__(self, release: Release, progress: Progress, checks_files: bool = False) -> None:
        """With `checks_files`, a damaged copy is not hashed, so that a later try finds it repaired."""
        self.checkpoints: dict[str, Checkpoint] = {}
        self._checks_files = checks_files
        self._release = release
        self._progress = progress
        self._fetching: dict[str, asyncio.Task[Checkpoint]] = {}
        self._first: tuple[Host, Checkpoint] | None = None

    async def with_weights(self, host: Host) -> Checkpoint:
        if host.id not in self.checkpoints:
            self.checkpoints[host.id] = await self._shared_fetch(host)
        checkpoint = self.checkpoints[host.id]
        first_host, first = self._first = self._first or (host, checkpoint)
        if (checkpoint.weights_hash, checkpoint.tokenizer_hash) != (first.weights_hash, first.tokenizer_hash):
            del self.checkpoints[host.id]
            raise SetupError(f"the model's files on {host} differ from those on {first_host}")
        return checkpoint

    @property
    def weights_hash(self) -> str | None:
        """The weights' hash, once any host has them."""
        first = self._first[1] if self._first else next(iter(self.checkpoints.values()), None)
        return first.weights_hash if first else None

    async def for_router(self, host: Host, weights_hash: str) -> Checkpoint:
        return self.checkpoints.get(host.id) or await self._fetch(host, weights_hash)

    def cancel(self) -> None:
        for task in self._fetching.values():
            task.cancel()

    def _shared_fetch(self, host: Host) -> Awaitable[Checkpoint]:
        if host.id not in self._fetching:
            self._fetching[host.id] = asyncio.create_task(self._fetch(host, None))
            self._fetching[host.id].add_done_callback(lambda _: self._fetching.pop(host.id))
        return asyncio.shield(self._fetching[host.id])

    async def _fetch(self, host: Host, weights_hash: str | None) -> Checkpoint:
        probe = spawn(HostProbeActor, host.id)
        source, name = self._release.model.source, self._release.settings.model
        options = {"seconds": self._release.settings.load_stall_seconds, "check": self._checks_files}
        call = Following(probe, "fetch", source=source, name=name, weights_hash=weights_hash, **options)
        try:
            async for line in call:
                self._progress(f"{host}: {line}")
        except SetupError as error:
            raise SetupError(f"on {host}: {error}") from None
        finally:
            ray.kill(probe)
        return cast(Checkpoint, call.result)
