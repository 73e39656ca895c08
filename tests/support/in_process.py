"""A router and workers in the test's own process. They still talk through gRPC and Redis."""

import asyncio
import itertools
import secrets
import threading
import time
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

from kvbaton import AsyncClient
from kvbaton.worker.server import WorkerServer, WorkerSetup
from kvbaton_core.chat_templates import read_chat_templates
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.decisions.calibration import read_calibrations
from kvbaton_core.engine.loop import EngineLoop
from kvbaton_core.kv.grpc_transport import GrpcTransport
from kvbaton_core.registry.redis import RedisRegistry
from kvbaton_core.settings import Settings
from router.api.auth import Authenticator
from router.lifecycle.dispatcher import Dispatcher
from router.server import RouterServer, RouterSetup
from tests.support.cable import Cable
from tests.support.engines import make_engine
from tests.support.peering import ADMIN_TOKEN, PEERING, RESUME_SECRET
from tests.support.waiting import assert_idle, eventually

_SLOW_TOKEN_SECONDS = 0.0005


class GatedModel:
    """Lets a test decide when each forward pass may run."""

    def __init__(self, model):
        self.model = model
        self._has_a_pass = False
        self._passes = None  # None: any number
        self._changed = threading.Condition()

    def __getattr__(self, name):
        return getattr(self.model, name)

    @property
    def waiting(self):
        """Whether a pass is held up. One that has been allowed is not, even before its thread has woken."""
        with self._changed:
            return self._has_a_pass and self._passes == 0

    def allow(self, passes=None):
        with self._changed:
            self._passes = passes
            self._changed.notify_all()

    def forward(self, spans):
        with self._changed:
            self._has_a_pass = True
            self._changed.wait_for(lambda: self._passes != 0)
            self._has_a_pass = False
            self._passes = self._passes and self._passes - 1
        return self.model.forward(spans)


class SlowPrefill:
    """Makes prompt tokens cost time, as on a real model. The tiny one alone is too fast for a transfer to pay."""

    def __init__(self, model):
        self._model = model

    def __getattr__(self, name):
        return getattr(self._model, name)

    def forward(self, spans):
        time.sleep(_SLOW_TOKEN_SECONDS * sum(len(span.tokens) - 1 for span in spans))
        return self._model.forward(spans)


class TamperedTransport(GrpcTransport):
    """Passes each chunk through `tamper`, a coroutine function that a test may set."""

    tamper = None

    async def take(self, source, request, accept):
        chunk = await super().take(source, request, accept)
        return await self.tamper(chunk) if self.tamper else chunk


async def never_arrive(chunk):
    await asyncio.Future()


class Worker(WorkerServer):
    def __init__(self, setup, loop, registry):
        self.id = setup.id
        self.gate = loop.engine.model = GatedModel(loop.engine.model)
        self.transport = TamperedTransport(loop.engine.kv_memory, setup.peering)
        super().__init__(setup, loop, self.transport, registry)

    async def stop(self):
        await self._server.stop(grace=None)  # first, so that a held step's result never gets out
        self.gate.allow()
        await super().stop()


class Unsupervised:
    def report(self):
        return {"pools": {}, "problems": [], "events": []}


class InProcessCluster:
    def __init__(self, model, metered=False, others=None, **settings):
        """If `metered`, workers time their steps as served ones do, which `auto` needs for its forecasts.

        `others` has further models by name, each as its folder, or as that and a dict of its own settings.
        """
        self.settings = Settings(grpc_port=0, http_port=0, transport="grpc", **settings)
        self.others = {}
        for name, entry in (others or {}).items():
            folder, own = entry if isinstance(entry, tuple) else (entry, {})
            own = settings | {"model": name, "cluster": self.settings.cluster, "served_model_name": []} | own
            self.others[name] = folder, Settings(grpc_port=0, http_port=0, transport="grpc", **own).with_model_id(name)
        self.workers = []
        self.registry = RedisRegistry(self.settings.redis_url, self.settings.cluster)
        self.peering = replace(PEERING, hang_seconds=self.settings.hang_seconds)
        self._model = model
        self._metered = metered
        self._numbers = itertools.count()
        self._stack = AsyncExitStack()

    async def __aenter__(self):
        self._stack.push_async_callback(self.registry.close)
        self.router = await self.add_router()
        self.dispatcher = self.router.dispatcher
        self.client = self.client_with(next(iter(self.settings.api_key), None))
        return self

    async def __aexit__(self, *_):
        async with self._stack:
            for worker in self.workers:
                worker.gate.allow()
            await assert_idle(self.client)
            members = self.dispatcher.mirror.workers.values()
            await eventually(lambda: not any(m.prompts or m.kv_load or m.prefixes or m.adapters for m in members))

    async def add_router(self, neighbour_ports=(0, 0), tls=None):
        template = self.settings.chat_template and read_chat_templates(Path(self.settings.chat_template))
        checkpoint = Checkpoint.open(self._model, "tiny")
        dispatcher = Dispatcher(self.settings, checkpoint, self.registry, self.peering, template, RESUME_SECRET)
        for name, (folder, settings) in self.others.items():
            dispatcher.add_model(settings, Checkpoint.open(folder, name))
        access = Authenticator(self.settings.api_key, ADMIN_TOKEN)
        calibrations = read_calibrations(self.settings.calibrations)
        setup = RouterSetup(
            f"r-{secrets.token_hex(3)}", "test", access, Unsupervised(), tls, neighbour_ports, calibrations
        )
        router = RouterServer(setup, dispatcher, self.registry)
        await router.wait_for_workers({worker.id: worker.record.role for worker in self.workers})
        await router.open()
        self._stack.push_async_callback(router.stop)
        return router

    async def add_worker(self, role, model=None, cabled=(), wrap=None, of=None, **options):
        """`cabled` names those of its addresses that are reached through `worker.cable`, and `of` one of `others`."""
        folder, settings = self.others[of] if of else (self._model, self.settings)

        def load():
            engine = make_engine(model or folder, **{"step_tokens": 64} | options)
            if self._metered:
                engine.model = SlowPrefill(engine.model)
            return engine

        loop = await EngineLoop.start(load, self._metered)
        worker_id = f"w{next(self._numbers)}-{secrets.token_hex(3)}"
        worker = Worker(WorkerSetup(worker_id, role, "test", settings, self.peering), loop, self.registry)
        if wrap:
            worker.gate.model = wrap(worker.gate.model)
        if cabled:
            worker.cable = await self._stack.enter_async_context(Cable(worker.record.address))
            worker._announcer.amend(**dict.fromkeys(cabled, worker.cable.address))
        await worker.start()
        self._stack.push_async_callback(worker.stop)
        self.workers.append(worker)
        await self.router.wait_for_workers({worker.id: role})
        return worker

    def client_with(self, api_key=None, router=None):
        client = AsyncClient((router or self.router).record.grpc, api_key=api_key)
        self._stack.push_async_callback(client.close)
        return client

    async def index_catches_up(self):
        members = self.dispatcher.mirror.workers
        await eventually(lambda: all(len(members[w.id].blocks) == w.loop.stats.kv_pages_cached for w in self.workers))
