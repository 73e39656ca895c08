"""A kvbaton cluster, over gRPC. One connection carries everything, so a pin and the load reach the same router."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from copy import copy
from dataclasses import replace
from typing import Any, Self

import grpc

from kvbaton.bench.server import Reply, RequestFailedError
from kvbaton.calls import generate_request
from kvbaton.connection import Connection, translating_errors
from kvbaton.planner.layout import WorkerKind
from kvbaton.workloads.workload import Targets
from kvbaton_core.errors import SetupError
from kvbaton_core.stubs import admin_pb2 as pb
from kvbaton_core.stubs.admin_pb2_grpc import AdminStub
from kvbaton_core.stubs.inference_pb2_grpc import InferenceStub
from kvbaton_core.tasks import within
from router.insight.models import every_model, has_several_models, is_unloaded

_STATUS_SECONDS = 10
_SETTLE_SECONDS = 30
_LOAD_SECONDS = 600  # for its other workers, once the first is ready
_POLL_SECONDS = 0.1


class Cluster:
    """One model of a cluster, or one adapter. With no name it is the default, and cannot be pinned beside others."""

    def __init__(self, connection: Connection, model: str = "") -> None:
        self.notes: list[str] = []
        self._model = model
        self._connection = connection
        self._key_or_secret = connection.status_metadata
        self._temperature = 0

    async def __aenter__(self) -> Self:
        self._channel = self._connection.open_async()
        self._admin, self._inference = AdminStub(self._channel), InferenceStub(self._channel)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._channel.close()

    async def status(self) -> dict[str, Any]:
        with translating_errors(self._connection.address):
            request, metadata = pb.StatusRequest(model=self._model), self._key_or_secret
            reply = await self._admin.GetStatus(request, timeout=_STATUS_SECONDS, metadata=metadata)
        return dict(json.loads(reply.json))

    async def check_can_be_pinned(self) -> None:
        """Raises unless it is clear which model an experiment would change, before any time goes on it."""
        status = await self.status()
        if adapter := status.get("adapter"):
            raise SetupError(
                f"{adapter} is an adapter, which has no workers of its own; give --model {status['model']}"
            )
        if has_several_models(status) and not self._model:
            names = ", ".join(each["name"] for each in every_model(status))
            raise SetupError(f"the cluster has several models, so choose one with --model: {names}")

    async def describe(self) -> dict[str, Any]:
        status = await self.status()
        if status.get("task") == "embed":
            raise SetupError(f"{status['model']} makes embeddings, and this command measures generation")
        if is_unloaded(status):
            status = await self.load()
        if not status["serving"]:
            subject = status["model"] if has_several_models(status) else "the cluster"
            raise SetupError(f"{subject} at {self._connection.address} is not serving: {status['problems'][0]}")
        if status["active_requests"]:
            self.notes.append(f"The cluster had other traffic at the start: {status['active_requests']} open requests.")
        others = (each for each in status.get("models", ()) if each["name"] != status["model"])
        if busy := ", ".join(each["name"] for each in others if each["active_requests"]):
            self.notes.append(f"Other models had traffic at the start, which may have slowed this one: {busy}.")
        return {
            "address": self._connection.address,
            "model": status.get("adapter") or status["model"],
            "placement": status["placement"],
            "transport": status["transport"],
            "pools": ready_pools(status),
            "engines": sorted({worker["engine"] for worker in status["workers"]}),
            "versions": sorted({process["version"] for process in status["workers"] + status["routers"]}),
        }

    async def load(self) -> dict[str, Any]:
        """Has an idle model load, and returns its status once its pools are whole."""
        try:
            await self.generate([0], 1)
        except RequestFailedError as error:
            raise SetupError(f"the model was idle, and did not load: {error}") from None
        self.notes.append("The model was idle, and was loaded before it was measured.")
        deadline = time.monotonic() + _LOAD_SECONDS
        while ready_pools(status := await self.status()) != status["pools"]:
            if time.monotonic() > deadline:
                raise SetupError(f"the model was idle, and its pools are not whole after {_LOAD_SECONDS} s")
            await asyncio.sleep(_POLL_SECONDS)
        return status

    def unpredictable(self) -> Self:
        """Returns the same open cluster, asked for answers so random that speculation finds nothing to draft."""
        other = copy(self)
        other._temperature = 2
        return other

    async def generate(self, prompt: list[int], output_tokens: int, into: Reply | None = None) -> Reply:
        request = generate_request(
            prompt, self._model, {"max_tokens": output_tokens, "temperature": self._temperature, "ignore_eos": True}
        )
        call, reply = self._inference.Generate(request, metadata=self._key_or_secret), into or Reply()
        try:
            async for chunk in call:
                if chunk.token_ids:
                    reply.chunk_times.append(time.monotonic())
                    reply.token_ids += chunk.token_ids
                if chunk.HasField("timings"):
                    usage, timings = chunk.usage, chunk.timings
                    reply.output_tokens, reply.cached_tokens = usage.completion_tokens, usage.cached_tokens
                    reply.prefill, reply.transfer = timings.prompt_ms / 1000, timings.transfer_ms / 1000
                    reply.transfer_bytes, reply.split = timings.transfer_bytes, timings.placement == "split"
                    reply.restored_tokens = timings.restored_n
        except grpc.RpcError as error:
            raise RequestFailedError(f"{error.code().name}: {error.details()}") from None
        finally:
            call.cancel()
        return reply

    @asynccontextmanager
    async def pinned(
        self, placement: str, worker_ids: Sequence[str] = (), targets: Targets | None = None, step_tokens: int = 0
    ) -> AsyncIterator[None]:
        """Pins the router's placement meanwhile. The pin ends with its call, so even a killed command leaves none."""
        request = pb.PinRequest(placement=placement, worker_ids=worker_ids, step_tokens=step_tokens, model=self._model)
        if targets:
            request.ttft_seconds, request.tpot_seconds = targets.ttft, targets.tpot
        call = self._admin.Pin(request, metadata=self._connection.admin_metadata)
        try:
            with translating_errors(self._connection.address):
                await _accepted(call)
            yield
            if call.done():
                raise SetupError("the router went away during a measurement, which is therefore dropped")
        finally:
            call.cancel()

    async def scale(self, prefill: int, decode: int, show: Callable[[str], None]) -> None:
        """Resizes the pools, and returns when this router sees the new sizes."""
        await self._scale(pb.ScaleRequest(prefill=prefill, decode=decode), show)
        await self.wait_for_pools(prefill, decode)

    async def let_roles_move(self, workers: int, show: Callable[[str], None]) -> None:
        await self._scale(pb.ScaleRequest(workers=workers), show)

    async def let_scale(self, show: Callable[[str], None]) -> None:
        await self._scale(pb.ScaleRequest(automatic=True), show)

    async def _scale(self, request: pb.ScaleRequest, show: Callable[[str], None]) -> None:
        request.model = self._model
        with translating_errors(self._connection.address):
            async for progress in self._admin.Scale(request, metadata=self._connection.admin_metadata):
                show(progress.line)

    async def wait_for_pools(self, prefill: int, decode: int) -> None:
        deadline = time.monotonic() + _SETTLE_SECONDS
        while (pools := ready_pools(await self.status())) != {"prefill": prefill, "decode": decode}:
            if time.monotonic() > deadline:
                found = f"{pools['prefill']} and {pools['decode']}"
                raise SetupError(f"the pools should be {prefill} prefill and {decode} decode, but stay at {found}")
            await asyncio.sleep(_POLL_SECONDS)


async def _accepted(pin: Any) -> None:
    try:
        await within(pin.read(), _STATUS_SECONDS)
    except TimeoutError:
        raise SetupError(f"the router did not answer for {_STATUS_SECONDS} s") from None


def as_running(kind: WorkerKind, status: dict[str, Any]) -> WorkerKind:
    """Returns the kind with the running cluster's step settings, since the profiled one may have had others."""
    worker = status["workers"][0]
    return replace(kind, step_tokens=worker["step_tokens"], gap_growth=worker.get("gap_growth", 0))


def ready_pools(status: dict[str, Any]) -> dict[str, int]:
    roles = Counter(worker["role"] for worker in status["workers"] if worker["state"] == "ready")
    return {"prefill": roles["prefill"], "decode": roles["decode"]}


def checkpoint_name(status: dict[str, Any]) -> str:
    """Returns the model's own name, whatever it is served as. An earlier release has only the one."""
    return str(status.get("checkpoint", status["model"]))
