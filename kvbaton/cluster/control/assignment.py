"""Assigns each new worker to a host and sizes it there, as a pure function of the hosts and their workers."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kvbaton.cluster.release import Release, naming_errors
from kvbaton.cluster.sizing.builtin import size_builtin_workers
from kvbaton.cluster.sizing.common import MemoryBudget, Sizing, value_bytes
from kvbaton.cluster.sizing.embedding import size_embedding_workers
from kvbaton.cluster.sizing.machine import Machine
from kvbaton.cluster.sizing.tiers import check_tier_sizes
from kvbaton.cluster.sizing.vllm import INSTALL_VLLM, least_page_bytes, pool_arguments, size_vllm_pool
from kvbaton_core.checkpoint import stored_dtype
from kvbaton_core.engine.builtin.config import parse_config
from kvbaton_core.errors import SetupError
from kvbaton_core.registry.interface import Role
from kvbaton_core.settings import Settings

_ACCELERATOR_LABEL = "ray.io/accelerator-type"


@dataclass(frozen=True, slots=True)
class Host:
    id: str
    address: str
    name: str
    machine: Machine
    is_head: bool = True
    labels: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return self.address

    def matches(self, selector: str) -> bool:
        """Returns whether it matches the selector: an address, a host name, `accelerator=TYPE` or `LABEL=VALUE`."""
        label, is_label, value = (part.strip() for part in selector.partition("="))
        if not is_label:
            return selector in (self.address, self.name)
        return self.labels.get(_ACCELERATOR_LABEL if label == "accelerator" else label, "").lower() == value.lower()


@dataclass(frozen=True, slots=True)
class Occupant:
    host_id: str
    role: Role
    gpus: float
    leaving: bool = False
    """Whether it is being replaced: it holds memory while the new workers load, but they are sized without it."""
    model_id: str = ""
    memory: int = 0
    extra_kv: int = 0
    """Both are from its `Sizing`, and other models' workers must leave them to it."""


@dataclass(frozen=True, slots=True)
class Assignment:
    host: Host
    role: Role
    sizing: Sizing


def suits(release: Release, host: Host, kind: str) -> bool:
    """Returns whether the host may run this kind of process: prefill, decode or router."""
    if selectors := getattr(release.settings, f"{kind}_hosts"):
        return any(map(host.matches, selectors))
    return kind == "router" or bool(host.machine.gpu_memory) or not release.on_gpus


def suitable_hosts(release: Release, hosts: Sequence[Host], kind: str) -> list[Host]:
    if found := [host for host in hosts if suits(release, host, kind)]:
        return found
    selectors = getattr(release.settings, f"{kind}_hosts")
    wanted = f"matches {kind}_hosts ({', '.join(selectors)})" if selectors else f"has a GPU for a {kind} worker"
    known = ", ".join(f"{host} ({host.labels.get(_ACCELERATOR_LABEL, 'no accelerator')})" for host in hosts)
    raise SetupError(f"no host {wanted}; the hosts are {known}")


def workers_with_own_cores(settings: Settings, machine: Machine) -> int:
    """Returns how many workers a host's CPU runs at full speed. With `threads` unset, the first takes every core."""
    return max(1, machine.cores // (settings.threads or machine.cores))


def in_order_of_placing(release: Release) -> list[Release]:
    """Returns the models, with those first whose workers take the most GPUs, since small ones leave only gaps."""

    def most_ranks(model: Release) -> int:
        return max(int(pool_arguments(model.settings, role)["tensor_parallel_size"]) for role in model.settings.pools)

    return sorted(release.models.values(), key=most_ranks, reverse=True)


def check_room(
    release: Release, hosts: Sequence[Host], occupants: Sequence[Occupant], roles: Mapping[str, Sequence[Role]]
) -> None:
    """Raises unless the new workers of all models fit at once. `roles` are by model id."""
    occupants = list(occupants)
    for model in in_order_of_placing(release):
        id_ = model.settings.model_id
        with naming_errors(model.settings, bool(release.others)):
            for each in assign_hosts(model, hosts, occupants, roles[id_]):
                gpus, memory = each.sizing.gpus_per_worker, each.sizing.memory
                occupants.append(Occupant(each.host.id, each.role, gpus, model_id=id_, memory=memory))


def check_gpu_shares(release: Release, hosts: Sequence[Host]) -> None:
    """Raises if a model's share of a GPU has become too small. Its workers could run on, but never start again."""

    def refusal(model: Release, role: Role) -> SetupError | None:
        try:
            assign_hosts(model, hosts, [], [role])
        except SetupError as error:
            return error
        return None

    for model in release.models.values():
        for role in model.settings.pools if model.workers_per_gpu > 1 else ():
            # If a whole GPU is too small as well, the model is idle and its hosts have been released.
            if (error := refusal(model, role)) and not refusal(replace(model, workers_per_gpu=1), role):
                cause = f"with these models, {model.workers_per_gpu} workers share a GPU"
                raise SetupError(f"{model.settings.names[0]}: {error} ({cause})")


def assign_hosts(
    release: Release,
    hosts: Sequence[Host],
    occupants: Sequence[Occupant],
    roles: Sequence[Role],
    own_cores: bool = False,
) -> list[Assignment]:
    """Spreads new workers over the hosts, using the head last. If one does not fit, the error says what is short.

    Workers beyond `min_workers` are packed instead, so that hosts can empty. With `own_cores`, they may not
    share another's cores, which would add no capacity.
    """
    choices = {role: suitable_hosts(release, hosts, role) for role in roles}
    new_roles: dict[str, list[Role]] = {host.id: [] for host in hosts}
    assignments: dict[str, list[Assignment]] = {}
    staying = Counter(occupant.host_id for occupant in occupants if not occupant.leaving)
    own = sum(not occupant.leaving and occupant.model_id == release.settings.model_id for occupant in occupants)

    def workers_on(host: Host) -> int:
        return staying[host.id] + len(new_roles[host.id])

    def has_cores(host: Host) -> bool:
        return bool(host.machine.gpu_memory) or workers_on(host) < workers_with_own_cores(
            release.settings, host.machine
        )

    def crowding(host: Host) -> tuple[float, bool, str]:
        return (workers_on(host) + 1) / (len(host.machine.gpu_memory) or 1), host.is_head, host.address

    def packing(host: Host) -> tuple[Any, ...]:
        """Puts the head first, since it is never released, and then the fullest."""
        return (0, not host.is_head, -workers_on(host), host.address) if has_cores(host) else (1, *crowding(host))

    def urgency(role: Role) -> tuple[int, int]:
        """Puts the pool with fewer hosts first, and else that of larger workers, since small ones leave only gaps."""
        return len(choices[role]), -pool_arguments(release.settings, role)["tensor_parallel_size"]

    for placed, role in enumerate(sorted(roles, key=urgency)):
        refusals = []
        is_extra = own + placed >= (release.settings.min_workers or math.inf)
        for host in sorted(choices[role], key=packing if is_extra else crowding):
            present = [occupant for occupant in occupants if occupant.host_id == host.id]
            try:
                if own_cores and is_extra and not has_cores(host):
                    raise SetupError(f"its {host.machine.cores} cores are taken by other workers (threads)")
                assignments[host.id] = _assign_to(release, host, present, [*new_roles[host.id], role])
            except SetupError as error:
                where = f"no host has room for a {role} worker; on {host}: " if hosts[1:] else ""
                refusals.append(f"{where}{error}")
            else:
                new_roles[host.id].append(role)
                break
        else:
            raise SetupError(refusals[0])
    by_host = [assignment for on_host in assignments.values() for assignment in on_host]
    return sorted(by_host, key=lambda assignment: roles.index(assignment.role))


def _assign_to(release: Release, host: Host, present: list[Occupant], roles: list[Role]) -> list[Assignment]:
    if host.machine.gpu_error:
        raise SetupError(host.machine.gpu_error)
    if interface := release.settings.kv_interface:
        host.machine.address_on(interface)  # raises if the host lacks it
    own = [occupant for occupant in present if occupant.model_id == release.settings.model_id]
    others = [occupant for occupant in present if occupant not in own]
    final_roles = [occupant.role for occupant in own if not occupant.leaving] + roles
    taken = sum(occupant.memory + occupant.extra_kv for occupant in others)
    left = replace(host.machine, free_memory=host.machine.free_memory - taken, workers_per_gpu=release.workers_per_gpu)
    try:
        machine = _share(release, left, final_roles, others) if others else left
        assignments = [Assignment(host, role, _size(release, machine, role, final_roles)) for role in roles]
        if not host.machine.gpu_memory:  # raises unless the old and the new workers fit in memory together
            _size(release, left, roles[0], [occupant.role for occupant in own] + roles)
    except SetupError as error:
        if others and str(error).startswith("too little memory"):
            raise SetupError(f"{error} (other models' workers take {taken / 1e9:.1f} GB)") from None
        raise
    free = len(host.machine.gpu_memory) - sum(occupant.gpus for occupant in present)
    if (needed := sum(assignment.sizing.gpus_per_worker for assignment in assignments)) > free + 1e-6:
        raise SetupError(f"{needed:g} more GPUs are needed, and {free:.2g} of {len(host.machine.gpu_memory)} are free")
    return assignments


def _share(release: Release, machine: Machine, roles: list[Role], others: list[Occupant]) -> Machine:
    """Returns the machine with only these workers' part of its cores and spare memory, beside the `others`."""
    own, least = len(roles), _size(release, machine, roles[-1], roles).memory
    spare = own * max(0, MemoryBudget.of_host(release.settings, machine, own, least).spare)
    workers, extra_kv = own + len(others), sum(occupant.extra_kv for occupant in others)
    still_theirs = max(0, (spare + extra_kv) * len(others) // workers - extra_kv)
    return replace(
        machine, cores=max(1, machine.cores * own // workers), free_memory=machine.free_memory - still_theirs
    )


def _size(release: Release, machine: Machine, role: Role, roles_on_host: list[Role]) -> Sizing:
    settings = release.settings.model_copy(update={pool: roles_on_host.count(pool) for pool in ("prefill", "decode")})
    config = release.model.config
    if settings.task == "embed":
        return size_embedding_workers(settings, config, release.model.weight_bytes, machine)
    if settings.engine == "builtin":
        return size_builtin_workers(settings, parse_config(config), machine, role)
    if not machine.has_vllm:
        raise SetupError(f"vLLM is not installed; {INSTALL_VLLM}")
    if machine.triton_problem:
        raise SetupError(machine.triton_problem)
    check_tier_sizes(settings, least_page_bytes(settings, role, config), machine)
    stored_as = stored_dtype(config) or "float32"
    return size_vllm_pool(settings, role, release.model.weight_bytes * 2 // value_bytes(stored_as), machine)
