"""Keeps one server up at a time, so that an idle one takes nothing from the one that is being measured."""

import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from benchmarks.cluster.results import PEER, Plan, Setup
from benchmarks.cluster.servers import (
    VLLM_BLOCK,
    VLLM_CONTEXT,
    VLLM_KV_BYTES,
    VllmServer,
    VllmSetting,
    kvbaton_serve,
    vllm_serve,
)
from kvbaton.bench.cluster import Cluster
from kvbaton.bench.server import Server
from kvbaton.bench.step_timer import Limits, StepTimer, decode_points, prefill_points
from kvbaton.planner.profile import Profile
from kvbaton.workloads.workload import Targets
from kvbaton_core.checkpoint import read_json
from kvbaton_core.engine.builtin.config import parse_config
from kvbaton_core.kv.format import KvFormat

_PROFILED_STEP = 256
_PROFILE_ROUNDS = 2


class Stage:
    def __init__(self, setup: Setup, model: Path, vllm_python: Path, folder: Path) -> None:
        self._setup = setup
        self._model = model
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
                kvbaton_serve(self._model, self._folder / "kvbaton.log")
            )
        return self._cluster

    async def vllm(self, step_tokens: int) -> VllmServer:
        if step_tokens not in self._vllm:
            await self.aclose()
            print(f"starting vLLM with steps of {step_tokens}", file=sys.stderr)
            setting = VllmSetting(step_tokens, self._setup.vllm_replicas, self._setup.vllm_compiled)
            self._vllm[step_tokens] = await self._stack.enter_async_context(
                vllm_serve(self._vllm_python, self._model, setting, self._folder / "vllm.log")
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

    async def profile_vllm(self) -> Profile:
        """Of one replica. Its times include the way through the server, which is not told apart."""
        token_bytes = 4 * parse_config(read_json(self._model / "config.json")).kv_values_per_token
        limits = Limits(_PROFILED_STEP, VLLM_CONTEXT, VLLM_KV_BYTES // token_bytes, most_prompt=1024, most_streams=64)
        async with (await self.vllm(_PROFILED_STEP)).only_replica(0) as server:
            await server.describe()
            timer = StepTimer(server, limits, lambda _: None)
            rounds = [await timer.take_round() for _ in range(_PROFILE_ROUNDS)]
        return Profile(
            model=self._setup.model,
            device="cpu",
            kv_format=KvFormat("", "", "vllm", "float32", VLLM_BLOCK, VLLM_BLOCK * token_bytes, ""),
            kv_tokens=limits.kv_tokens,
            context_tokens=VLLM_CONTEXT,
            step_tokens=_PROFILED_STEP,
            request_ms=0,
            crowding=(0, 0),
            prefill=prefill_points(rounds),
            decode=decode_points(rounds),
            transfer=[],
        )
