"""A stand-in for Ray and its actors under real supervisors. A model's load ends when the test says so."""

import asyncio
import inspect
from dataclasses import asdict
from types import SimpleNamespace

import ray
from ray.exceptions import RayActorError, RayTaskError

from kvbaton.cluster import supervisor
from kvbaton.cluster.control import (
    actions,
    adapters,
    desired_state,
    files_in_force,
    host_requests,
    hosts,
    pools,
    processes,
    reconciler,
    restart_loop,
    worker_actions,
)
from kvbaton.cluster.journal import Journal
from kvbaton.cluster.sizing.machine import Machine
from kvbaton_core.errors import SetupError
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.tasks import discard

GB = 10**9


class Handle:
    """Calls its target as Ray does: errors are wrapped, and calls fail when the actor is killed."""

    def __init__(self, target):
        self.target, self.dead, self.frozen = target, asyncio.Future(), False

    def __getattr__(self, name):
        method = getattr(self.target, name)

        async def run(arguments, keywords):
            if self.frozen:
                await asyncio.Event().wait()
            try:
                result = method(*arguments, **keywords)
                return await result if inspect.isawaitable(result) else result
            except SetupError as error:
                raise RayTaskError(name, "", error) from None

        async def remote(*arguments, **keywords):
            call = asyncio.create_task(run(arguments, keywords))
            self.dead.add_done_callback(lambda _: discard(call))  # and not when the caller leaves
            await asyncio.wait([call, self.dead], return_when=asyncio.FIRST_COMPLETED)
            if self.dead.done():
                raise RayActorError(error_msg="it died")
            return call.result()

        return SimpleNamespace(remote=remote)


class Member:
    """A worker, a router or Redis."""

    def __init__(self, cluster, identity):
        self.facts, self.loaded = identity | {"state": "starting"}, asyncio.Future()
        self._cluster = cluster

    def describe(self):
        return self.facts

    async def start(self, *arguments):
        if self.facts["kind"] == "redis":
            self.facts |= {"state": "ready", "url": "redis://:{2}@{0}:{1}".format(*arguments)}
        elif self.facts["kind"] == "router":
            unreadable = [
                id_ for id_, it in arguments[0].models.items() if it.settings.model in self._cluster.unreadable
            ]
            self.facts["refused"] = dict.fromkeys(unreadable, "its tokenizer is damaged")
        else:
            if arguments[0].model in self._cluster.broken_models:
                raise SetupError("its weights are damaged")
            if self._cluster.slow_loads:
                await self.loaded
            kv_format = KvFormat("weights", "tokenizer", "vllm", "bfloat16", 16, 1, "layout")
            self.facts |= {"state": "ready", "kv_format": asdict(kv_format)}

    def open(self, **_):
        self.facts |= {"state": "ready", "grpc": "host:1", "http": "host:2"}

    def inform(self, supervisor, report):
        self._cluster.report = report
        if (in_use := self._cluster.in_use) is None:
            return self._cluster.router_reply
        return {id_: {"demand": None, "in_use": id_ in in_use} for id_ in self.facts["models"]}

    def reach(self, workers, gone):
        for worker_id in filter(self._cluster.is_cut_off, workers):
            raise SetupError(f"a router cannot reach the worker {worker_id}")

    def use_registry(self, location):
        self.registry = location

    def set_role(self, role):
        self.facts["kind"] = role

    def record(self):
        return SimpleNamespace(link_bytes_per_second=1)

    async def retire(self, seconds):
        self.facts["state"] = "draining"
        await self._cluster.drained.wait()


class Probe(Journal):
    def __init__(self, cluster, host_id):
        super().__init__()
        self._cluster, self._host_id = cluster, host_id

    def remove_host_tier(self, cluster):
        self._cluster.cleared_hosts.append(self._host_id)

    def probe(self):
        return Machine(64, 2000 * GB, (80 * GB,) * self._cluster.gpus, has_vllm=True, shared_memory=500 * GB)

    async def fetch(self, weights_hash, **_):
        if weights_hash is None:
            await self._cluster.hashed.wait()
        return SimpleNamespace(weights_hash="weights", tokenizer_hash="tokenizer")


class FakeRay:
    exceptions = ray.exceptions

    def __init__(self, monkeypatch):
        self.gpus, self.host_ids, self.frozen_hosts = 16, ["head"], set()
        self.slow_loads, self.drained, self.hashed = False, asyncio.Event(), asyncio.Event()
        self.drained.set()
        self.hashed.set()
        self.named, self.report = {}, {}
        self.router_reply, self.placement_groups, self.cleared_hosts = None, [], []
        self.broken_models, self.unreadable = set(), set()  # checkpoints that workers, and that routers, fail on
        self.in_use = None  # while it is None, routers answer as an earlier release's
        self.util = SimpleNamespace(
            list_named_actors=lambda: list(self.named),
            placement_group=self._add_placement_group,
            remove_placement_group=self.placement_groups.remove,
        )
        stored = self.stored = {}
        store = SimpleNamespace(_internal_kv_get=stored.get, _internal_kv_put=stored.__setitem__)
        for modules, name, value in (
            ((supervisor, reconciler, processes, hosts, host_requests), "ray", self),
            ((processes, hosts), "spawn", self._spawn),
            ((adapters, desired_state, files_in_force), "internal_kv", store),
            ((processes,), "_HEARTBEAT_SECONDS", 0.01),
            ((reconciler,), "_INFORM_SECONDS", 0.01),
            ((actions, pools, reconciler, worker_actions), "_POLL_SECONDS", 0.01),
            ((restart_loop,), "_TICK_SECONDS", 0.01),
            ((restart_loop,), "_MAX_DELAY_SECONDS", 0.05),
        ):
            for module in modules:
                monkeypatch.setattr(module, name, value)

    def is_cut_off(self, worker_id):
        return False

    def members(self, state, *kinds):
        found = [handle.target for handle in self.named.values() if isinstance(handle.target, Member)]
        kinds = kinds or actions.ROLES
        return [member for member in found if member.facts["state"] == state and member.facts["kind"] in kinds]

    def crash(self, member):
        self.kill(self.named[member.facts["id"]])

    def _spawn(self, actor_class, host_id, identity=None, name=None, **_):
        handle = Handle(Member(self, identity) if name else Probe(self, host_id))
        handle.frozen = host_id in self.frozen_hosts
        if name:
            self.named[name] = handle
        return handle

    def _add_placement_group(self, **arguments):
        self.placement_groups.append(arguments)
        return arguments

    # The rest is Ray's own interface.

    def kill(self, handle):
        self.named = {name: other for name, other in self.named.items() if other is not handle}
        if not handle.dead.done():
            handle.dead.set_result(None)

    def get_actor(self, name):
        if name not in self.named:
            raise ValueError(name)
        return self.named[name]

    def get_runtime_context(self):
        return SimpleNamespace(current_actor=None)

    def nodes(self):
        return [
            dict.fromkeys(("NodeID", "NodeManagerAddress", "NodeManagerHostname"), id_)
            | {"Alive": True, "Labels": {}, "Resources": {"GPU": self.gpus, f"node:__internal_{id_}__": 1}}
            for id_ in self.host_ids
        ]
