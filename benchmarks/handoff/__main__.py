"""Measures what a hand-off costs workers on H100s, with the real workers around a stand-in device."""

import argparse
import asyncio
import json
import secrets
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from benchmarks.checkout import export_python_path
from benchmarks.handoff.cells import Pair, Sizes, Worker
from benchmarks.options import choose_output, parse_options
from kvbaton.cluster.local_ray import private_ray
from kvbaton.planner.hardware.catalog import find_model
from kvbaton_core.registry.interface import Role
from kvbaton_core.rpc.peers import Peering
from kvbaton_core.settings import Settings, TransportName
from kvbaton_core.tasks import Tasks
from router.workers.connection import WorkerConnection

FORMAT_VERSION = 1
LAYOUTS: dict[str, tuple[str, int, TransportName]] = {
    "8b-grpc": ("llama-3.1-8b", 1, "grpc"),
    "8b-ray": ("llama-3.1-8b", 1, "ray"),
    "70b-grpc": ("llama-3.1-70b", 4, "grpc"),
}
_ROWS: list[tuple[str, str, Callable[[float], str], str]] = [
    ("idle_share", "The prefill device's idle share while it exports", "{:.1%}".format, "3% at most"),
    ("p99_step_over_usual", "The p99 step while importing, over the usual", "{:.2f}x".format, "1.25x at most"),
    ("busy_over_idle_rate", "KV into a busy decode worker, over an idle one", "{:.2f}x".format, "0.9x at least"),
    ("blocking_calls_per_prompt", "Blocking calls to the ranks for each prompt", "{:g}".format, "0"),
    ("prompt_forecast_error", "The meter's median error on a prefill pass", "{:.1%}".format, "10% at most"),
    ("stream_forecast_error", "The same on a decode pass", "{:.1%}".format, "10% at most"),
    ("worst_prompt_forecast_error", "The meter's worst error on a prefill pass", "{:.1%}".format, ""),
    ("worst_step_over_usual", "The worst step while importing, over the usual", "{:.2f}x".format, ""),
    ("importing_steps", "Steps timed while importing", "{:g}".format, ""),
    ("usual_step_seconds", "The usual step, stretched", lambda seconds: f"{seconds * 1000:.0f} ms", ""),
    ("idle_bytes_per_second", "KV into an idle decode worker", lambda rate: f"{rate / 1e9:.2f} GB/s", ""),
]

Figures = dict[str, float]


def main() -> None:
    options = _parse_arguments()
    output = choose_output(options.output, "handoff.json", options.smoke)
    sizes = Sizes(options.stretch, options.tokens, options.prompts, options.repeats, options.meter_rounds)
    export_python_path()
    with tempfile.TemporaryDirectory("", "kvbaton-", "/tmp", True) as folder, private_ray(Path(folder), _secret()):
        layouts = asyncio.run(_measure_all(options.layouts, sizes))
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(json.dumps({"version": FORMAT_VERSION, "sizes": asdict(sizes), "layouts": layouts}, indent=2))
    print(
        f"\n{_render(layouts)}\n\nPasses are stretched {sizes.stretch:g} times, but for the meter's. Saved in {output}"
    )


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.handoff", description=__doc__)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--stretch", type=float, default=10, help="how many times slower than an H100 the device is")
    parser.add_argument("--tokens", type=int, default=8192, help="in each prompt that is handed off")
    parser.add_argument("--prompts", type=int, default=5, help="that queue on the prefill worker")
    parser.add_argument("--repeats", type=int, default=7, help="of a hand-off into an idle and a busy decode worker")
    parser.add_argument("--meter-rounds", type=int, default=4, help="of six prompts; the last round is scored")
    parser.add_argument("--output", type=Path)
    options = parse_options(parser, layouts=["70b-grpc"], stretch=1, tokens=256, prompts=2, repeats=1, meter_rounds=1)
    if min(options.stretch, options.tokens, options.prompts, options.repeats, options.meter_rounds) <= 0:
        parser.error("every size must be above 0")
    return options


async def _measure_all(names: list[str], sizes: Sizes) -> dict[str, Figures]:
    return {name: await _measure(name, sizes) for name in names}


async def _measure(name: str, sizes: Sizes) -> Figures:
    import ray  # which `private_ray` must be the first to do

    print(f"Measuring {name}", flush=True)
    peering, tasks = Peering(_secret()), Tasks()
    workers = await asyncio.gather(*(_start_worker(name, role, peering, tasks) for role in ("prefill", "decode")))
    pair = Pair(workers[0], workers[1], sizes)
    figures = await pair.meter_error() | await pair.export() | await pair.imports()
    await tasks.stop()
    for worker in workers:
        ray.kill(worker.actor)
    return figures


async def _start_worker(layout: str, role: Role, peering: Peering, tasks: Tasks) -> Worker:
    from benchmarks.handoff.worker import StandInWorker
    from kvbaton.cluster.actors import spawn
    from kvbaton.cluster.control.hosts import head_id
    from kvbaton.worker.server import WorkerSetup

    (model, ranks, transport), name = LAYOUTS[layout], f"{layout}-{role}"
    actor = spawn(StandInWorker, head_id(), {}, name=name)
    await actor.load.remote(
        WorkerSetup(name, role, "", Settings(transport=transport), peering), find_model(model), ranks
    )
    link = WorkerConnection(await actor.record.remote(), peering)
    tasks.start(link.run())
    while not link.connected:  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    return Worker(actor, link)


def _render(layouts: dict[str, Figures]) -> str:
    rows = [["", *layouts, "Target"], ["---"] * (len(layouts) + 2)]
    rows += [[title, *(show(each[key]) for each in layouts.values()), target] for key, title, show, target in _ROWS]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _secret() -> str:
    return secrets.token_hex(16)


if __name__ == "__main__":
    main()
