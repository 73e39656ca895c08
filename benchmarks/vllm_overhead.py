"""What the router and the worker cost on top of vLLM: one colocated worker against bare `vllm serve`.

Both get the same arguments and cores. They are up at once and take turns, so that a slow minute of the machine is
shared. Run it in the environment that `make test-vllm` builds.
"""

import argparse
import asyncio
import json
import os
import random
import signal
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

import aiohttp

from benchmarks.checkout import export_python_path
from benchmarks.options import add_model_flag, choose_output, fetch_model, parse_options
from kvbaton import AsyncClient
from kvbaton_core.rpc.network import listen

FORMAT_VERSION = 1
TARGET = 0.95
WORKLOADS = {"1 stream": (1, 64, 128), "16 streams": (16, 128, 64)}  # streams, prompt tokens, answer tokens
ARGUMENTS: dict[str, Any] = {
    "dtype": "float32",
    "enforce_eager": True,
    "block_size": 32,
    "max_model_len": 2048,
    "max_num_batched_tokens": 2048,
    "kv_cache_memory_bytes": 1 << 30,
}
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # with `uni`, as in kvbaton's worker, or a scheduler spins on a core
    "HF_HUB_OFFLINE": "1",
}
_START_SECONDS = 300

RawRequest = Callable[[list[int], int], Awaitable[int]]
"""Streams a greedy answer of the given length to a prompt, and returns how many tokens came."""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vllm_overhead", description=__doc__)
    parser.add_argument("--repeats", type=int, default=7, help="of each workload, after one to warm up")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="for both engines")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--output", type=Path, help="in place of benchmarks/results/vllm_overhead.json")
    add_model_flag(parser)
    options = parse_options(parser, repeats=1)
    if min(options.repeats, options.threads) < 1:
        parser.error("--repeats and --threads must be at least 1")
    options.output = choose_output(options.output, "vllm_overhead.json", options.smoke, options.model)
    export_python_path()
    options.output.parent.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped too
    rates = asyncio.run(_measure(options))
    setup = {"model": options.model, "smoke": options.smoke, "vllm": version("vllm-cpu")}
    setup |= {"threads": options.threads, "arguments": ARGUMENTS}
    options.output.write_text(json.dumps({"format_version": FORMAT_VERSION, "setup": setup, "rates": rates}, indent=1))

    print("\nGenerated tokens per second, as median (range):")
    for workload, by_system in rates.items():
        ratio = median(by_system["kvbaton"]) / median(by_system["vllm serve"])
        cells = [f"{name} {median(each):.1f} ({min(each):.1f}-{max(each):.1f})" for name, each in by_system.items()]
        print(
            f"{workload}: {', '.join(cells)}; {ratio:.2f}x, target {TARGET}x {'met' if ratio >= TARGET else 'missed'}"
        )


async def _measure(options: argparse.Namespace) -> dict[str, dict[str, list[float]]]:
    folder = str(fetch_model(options.model))
    their_port, grpc_port, http_port = _free_ports(3)
    flags = [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in ARGUMENTS.items()
    ]
    # This is what `vllm serve` runs. The command itself looks for a package named vllm, which the CPU build is not.
    theirs = [
        "vllm.entrypoints.openai.api_server",
        "--model",
        folder,
        "--host",
        "127.0.0.1",
        "--port",
        their_port,
        "--distributed-executor-backend=uni",
        *flags,
    ]
    ours = ["kvbaton", "serve", "--model", folder, "--engine", "vllm", "--placement", "colocated", "--prefill", "0"]
    ours += ["--vllm-args", json.dumps(ARGUMENTS), "--grpc-port", grpc_port, "--http-port", http_port]

    with _running(theirs, options) as their_server, _running(ours, options) as our_server:
        async with aiohttp.ClientSession() as http, AsyncClient(f"127.0.0.1:{grpc_port}") as client:
            for server, port in ((their_server, their_port), (our_server, http_port)):
                await _wait_until_healthy(http, server, port, options.output.parent)
            systems = {"vllm serve": _over_http(http, their_port), "kvbaton": _over_grpc(client)}
            return {name: await _take_turns(systems, name, options.repeats) for name in options.workloads}


async def _take_turns(systems: dict[str, RawRequest], workload: str, repeats: int) -> dict[str, list[float]]:
    streams, prompt_tokens, answer_tokens = WORKLOADS[workload]
    rates: dict[str, list[float]] = {name: [] for name in systems}
    for repeat in range(repeats + 1):
        seeded = random.Random(f"{workload} {repeat}")  # new prompts each time, so that no cache helps
        prompts = [seeded.choices(range(100, 30_000), k=prompt_tokens) for _ in range(streams)]
        for name in sorted(systems, reverse=repeat % 2 == 1):
            began = time.perf_counter()
            counts = await asyncio.gather(*(systems[name](prompt, answer_tokens) for prompt in prompts))
            rates[name].append(sum(counts) / (time.perf_counter() - began))
        print(f"{workload} {repeat + 1}/{repeats + 1}:", *(f"{name} {each[-1]:.1f}" for name, each in rates.items()))
    return {name: each[1:] for name, each in rates.items()}


def _over_http(http: aiohttp.ClientSession, port: str) -> RawRequest:
    async def ask(prompt: list[int], max_tokens: int) -> int:
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
        body["stream_options"] = {"include_usage": True}
        async with http.post(f"http://127.0.0.1:{port}/v1/completions", json=body, raise_for_status=True) as reply:
            events = [json.loads(line[5:]) async for line in reply.content if line.startswith(b"data: {")]
        return int(events[-1]["usage"]["completion_tokens"])

    return ask


def _over_grpc(client: AsyncClient) -> RawRequest:
    async def ask(prompt: list[int], max_tokens: int) -> int:
        answer = await client.generate(prompt, max_tokens=max_tokens, temperature=0, ignore_eos=True).result()
        return answer.usage.completion_tokens

    return ask


@contextmanager
def _running(module_and_arguments: list[str], options: argparse.Namespace) -> Iterator[subprocess.Popen[bytes]]:
    threads = dict.fromkeys(("OMP_NUM_THREADS", "KVBATON_THREADS"), str(options.threads))
    with (
        options.output.with_suffix(f".{module_and_arguments[0].partition('.')[0]}.log").open("w") as log,
        subprocess.Popen(
            [sys.executable, "-m", *module_and_arguments],
            env=os.environ | _ENVIRONMENT | threads,
            stdout=log,
            stderr=log,
            start_new_session=True,
        ) as process,
    ):
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGINT)


async def _wait_until_healthy(
    http: aiohttp.ClientSession, server: subprocess.Popen[bytes], port: str, logs: Path
) -> None:
    for _ in range(_START_SECONDS):
        if server.poll() is not None:
            break
        try:
            async with http.get(f"http://127.0.0.1:{port}/health", raise_for_status=True):
                return
        except aiohttp.ClientError:
            await asyncio.sleep(1)
    raise SystemExit(f"a server did not start; the logs are in {logs}")


def _free_ports(count: int) -> list[str]:
    sockets = [listen("127.0.0.1", 0, "") for _ in range(count)]
    ports = [str(socket.getsockname()[1]) for socket in sockets]
    for socket in sockets:
        socket.close()
    return ports


if __name__ == "__main__":
    main()
