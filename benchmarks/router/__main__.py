"""Measures the router on one core, against workers that only wait. Each cell starts its own processes."""

import argparse
import json
import os
import resource
import tempfile
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import uvloop

from benchmarks.checkout import export_python_path
from benchmarks.options import add_model_flag, choose_output, parse_options
from benchmarks.router import placing, short_requests, streams
from benchmarks.router.report import render
from benchmarks.router.rig import Site, Sizes
from kvbaton.cluster import hub
from kvbaton.cluster.redis_server import RedisServer, find_redis_program
from router.interpreter import calm_collector

FORMAT_VERSION = 1
CELLS: dict[str, Callable[[Site], Coroutine[Any, Any, Any]]] = {
    "first-token": short_requests.first_token,
    "http": partial(streams.climb, api="http"),
    "grpc": partial(streams.climb, api="grpc"),
    "memory": short_requests.memory,
    "scale-out": streams.scale_out,
    "placement": placing.placement,
}
_SMOKE_SIZES = Sizes(
    streams=100,
    settle_seconds=0.1,
    window_seconds=0.5,
    router_counts=(1, 2),
    first_tokens=10,
    memory_requests=100,
    placement_pool=2,
    placements=10,
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.router", description=__doc__)
    parser.add_argument("--cells", nargs="+", choices=CELLS, default=list(CELLS))
    parser.add_argument("--output", type=Path, help="in place of benchmarks/results/router.json; keeps other cells")
    add_model_flag(parser)
    options = parse_options(parser)
    options.output = choose_output(options.output, "router.json", options.smoke, options.model)
    export_python_path()
    if not hasattr(os, "sched_setaffinity") or len(cores := sorted(os.sched_getaffinity(0))) < 2:
        parser.error("this benchmark needs Linux and two cores, to give the router one of its own")
    if not (redis_program := find_redis_program()):
        parser.error("this benchmark needs redis-server or valkey-server")
    os.sched_setaffinity(0, cores[:-1])
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", TOKENIZERS_PARALLELISM="false", GRPC_VERBOSITY="ERROR")
    calm_collector()  # or the clients' own pauses would count in the ITL
    checkpoint = hub.open_checkpoint(hub.ModelSource(options.model), options.model, print, weights_hash="none")
    sizes = _SMOKE_SIZES if options.smoke else Sizes()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, RedisServer(redis_program, Path(folder)) as redis:
        for cell in options.cells:
            figures = uvloop.run(CELLS[cell](Site(checkpoint, redis.url, cores[-1], sizes)))
            print(*render(cell, figures, sizes), sep="\n", flush=True)
            _save(cell, {"model": options.model, "smoke": options.smoke, "figures": figures}, options.output)
    print(f"Saved in {options.output}")


def _save(cell: str, measured: dict[str, Any], path: Path) -> None:
    saved = json.loads(path.read_text()) if path.exists() else {}
    cells = saved["cells"] if saved.get("version") == FORMAT_VERSION else {}
    cells[cell] = {"run": datetime.now(UTC).isoformat(timespec="seconds")} | measured
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"version": FORMAT_VERSION, "cells": cells}, indent=1))


if __name__ == "__main__":
    main()
