"""Starts and stops the servers under test, on loopback."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import aiohttp

from kvbaton.bench.cluster import Cluster
from kvbaton.bench.openai_server import OpenAiServer
from kvbaton.connection import Connection
from kvbaton_core.errors import SetupError
from kvbaton_core.rpc.network import listen

VLLM_CONTEXT = 4096
VLLM_BLOCK = 32
VLLM_KV_BYTES = 2 << 30
_VLLM_MOST_STREAMS = 64
_VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_DP_MASTER_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # Or its worker gets a process of its own, and the scheduler's spins on the same cores while it waits.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # Planning blocks the event loop for longer than the usual 5 s, so the client would miss that a connection closed.
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "3600",
    "HF_HUB_OFFLINE": "1",
}
_START_SECONDS = 600
_STOP_SECONDS = 30


@dataclass(frozen=True, slots=True)
class VllmSetting:
    step_tokens: int
    replicas: int
    """They share the cores evenly."""
    compiled: bool = False
    dtype: str = "float32"

    @property
    def most_streams(self) -> int:
        return min(self.step_tokens, _VLLM_MOST_STREAMS)

    @property
    def flags(self) -> list[str]:
        return [
            f"--dtype={self.dtype}",
            f"--block-size={VLLM_BLOCK}",
            f"--max-model-len={VLLM_CONTEXT}",
            f"--kv-cache-memory-bytes={VLLM_KV_BYTES}",
            f"--max-num-batched-tokens={self.step_tokens}",
            f"--max-num-seqs={self.most_streams}",
            f"--data-parallel-size={self.replicas}",
            "--distributed-executor-backend=uni",
            "--enable-prompt-tokens-details",
            "--disable-uvicorn-access-log",
            *["--enforce-eager"] * (not self.compiled),
        ]


class VllmServer(OpenAiServer):
    """Prompts go as token ids, so that vLLM gets exactly what kvbaton gets."""

    def __init__(self, port: int, replica: int | None = None) -> None:
        super().__init__(f"http://127.0.0.1:{port}/v1/completions", None, None)
        self._port = port
        if replica is not None:
            self._headers["X-data-parallel-rank"] = str(replica)

    async def describe(self) -> dict[str, Any]:
        about = await super().describe()
        async with self._session.get(f"http://127.0.0.1:{self._port}/version") as reply:
            return about | {"versions": [(await reply.json())["version"]]}

    def only_replica(self, number: int) -> Self:
        return type(self)(self._port, number)

    def _body(self, prompt: list[int]) -> dict[str, Any]:
        return {"prompt": prompt, "return_token_ids": True}


@asynccontextmanager
async def vllm_serve(python: Path, model: Path, setting: VllmSetting, log: Path) -> AsyncIterator[VllmServer]:
    (port,) = _free_ports(1)
    threads = max(1, len(os.sched_getaffinity(0)) // setting.replicas)
    # This is what `vllm serve` runs. The command itself looks for a package named vllm, which the CPU build is not.
    command = [str(python), "-m", "vllm.entrypoints.openai.api_server", f"--model={model}", *setting.flags]
    command += ["--host=127.0.0.1", f"--port={port}"]
    async with (
        _running(command, _VLLM_ENVIRONMENT | {"OMP_NUM_THREADS": str(threads)}, port, log),
        VllmServer(port) as server,
    ):
        await server.describe()
        yield server


@asynccontextmanager
async def kvbaton_serve(model: Path, log: Path, **settings: object) -> AsyncIterator[Cluster]:
    """Runs kvbaton with one built-in worker in each pool."""
    grpc_port, http_port = _free_ports(2)
    settings |= {"model": model, "engine": "builtin", "grpc_port": grpc_port, "http_port": http_port}
    variables = {f"KVBATON_{name.upper()}": str(value) for name, value in settings.items()}
    async with (
        _running([sys.executable, "-m", "kvbaton", "serve"], variables, http_port, log),
        Cluster(Connection.to(f"127.0.0.1:{grpc_port}", None, False)) as cluster,
    ):
        await cluster.wait_for_pools(1, 1)
        yield cluster


@asynccontextmanager
async def _running(command: list[str], variables: dict[str, str], port: int, log: Path) -> AsyncIterator[None]:
    with log.open("a") as output:
        process = await asyncio.create_subprocess_exec(
            *command, env=os.environ | variables, stdout=output, stderr=subprocess.STDOUT, start_new_session=True
        )
    try:
        deadline = time.monotonic() + _START_SECONDS
        while not await _is_healthy(port):
            if process.returncode is not None or time.monotonic() > deadline:
                raise SetupError(f"{command[2]} did not start; its output is in {log}")
            await asyncio.sleep(0.5)
        yield
    finally:
        with suppress(ProcessLookupError, TimeoutError):
            process.terminate()
            await asyncio.wait_for(process.wait(), _STOP_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


async def _is_healthy(port: int) -> bool:
    try:
        async with aiohttp.request("GET", f"http://127.0.0.1:{port}/health") as reply:
            return reply.ok
    except aiohttp.ClientError:
        return False


def _free_ports(count: int) -> list[int]:
    sockets = [listen("127.0.0.1", 0, "") for _ in range(count)]
    ports = [socket.getsockname()[1] for socket in sockets]
    for socket in sockets:
        socket.close()
    return ports
