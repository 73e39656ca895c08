"""Keeps one server up at a time, so that an idle one takes nothing from the one that is being measured."""

import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from benchmarks.cluster.results import PEER, Plan, Setup
from benchmarks.cluster.servers import (
    VllmServer,
    VllmSetting,
    kvbaton_serve,
    vllm_serve,
)
from kvbaton.bench.cluster import Cluster
from kvbaton.bench.server import Server
from kvbaton.workloads.workload import Targets


class Stage:
    def __init__(self, setup: Setup, model: Path, vllm_python: Path, folder: Path) -> None:
        self._setup = setup
        self.model = model
        self._vllm_python = vllm_python
        self._folder = folder
        self._stack = AsyncExitStack()
        self._cluster: Cluster | None = None
        self._vllm: dict[int, VllmServer] = {}  # by step, and never more than one

    async def aclose(self) -> None:
        self._cluster, self._vllm = None, {}
        await self._stack.aclose()

    async def cluster(self) -> Cluster:
        if not self._cluster:
            await self.aclose()
            print("starting kvbaton", file=sys.stderr)
            self._cluster = await self._stack.enter_async_context(
                kvbaton_serve(self.model, self._folder / "kvbaton.log")
            )
        return self._cluster

    async def vllm(self, step_tokens: int) -> VllmServer:
        if step_tokens not in self._vllm:
            await self.aclose()
            print(f"starting vLLM with steps of {step_tokens}", file=sys.stderr)
            setup = self._setup
            setting = VllmSetting(step_tokens, setup.vllm_replicas, setup.vllm_compiled, setup.vllm_dtype)
            self._vllm[step_tokens] = await self._stack.enter_async_context(
                vllm_serve(self._vllm_python, self.model, setting, self._folder / "vllm.log")
            )
        return self._vllm[step_tokens]

    @asynccontextmanager
    async def serving(self, system: str, plan: Plan, targets: Targets | None = None) -> AsyncIterator[Server]:
        if system == PEER:
            yield await self.vllm(plan.step_tokens)
        else:
            cluster = await self.cluster()
            async with cluster.pinned(system, targets=targets, step_tokens=0 if plan.paced else plan.step_tokens):
                yield cluster
