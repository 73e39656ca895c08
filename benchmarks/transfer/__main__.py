"""Measures each KV transport against its bare library, and the share of a transfer that prefill hides."""

import argparse
import asyncio
import json
import secrets
import tempfile
import time
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.checkout import export_python_path
from benchmarks.options import add_model_flag, choose_output, fetch_model, parse_options
from benchmarks.transfer.pair import SENDER, Pair
from benchmarks.transfer.relay import slow_link
from kvbaton.cluster.local_ray import private_ray
from kvbaton.cluster.sizing.common import value_bytes
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.engine.builtin.config import parse_config
from kvbaton_core.engine.options import BuiltinOptions
from kvbaton_core.kv.nixl_agent import INSTALL_NIXL
from kvbaton_core.rpc.peers import Peering

FORMAT_VERSION = 1
TARGETS = {"grpc": 0.75, "ray": 0.75, "nixl": 0.5, "hidden": 0.7}
_HIDDEN_REPEATS = 3
_WARM_UPS = 2
_OPTIONS = BuiltinOptions(page_count=1_024, block_size=16, step_tokens=256, threads=1, kernels=True)
_MOST_TOKENS = 8_000  # so that each prompt fits the pages, and the model's context

Cell = dict[str, Any]


def main() -> None:
    options = _parse_arguments()
    export_python_path()
    options.output = choose_output(options.output, "transfer.json", options.smoke, options.model)
    checkpoint = Checkpoint.open(fetch_model(options.model))
    with tempfile.TemporaryDirectory("", "kvbaton-", "/tmp", True) as folder, private_ray(Path(folder), _secret()):
        cells = asyncio.run(_measure(checkpoint, options))
    print(f"\n{_render(cells)}\n\nSaved in {options.output}")


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.transfer", description=__doc__)
    parser.add_argument("--cells", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--repeats", type=int, default=9, help="of each transport, after two to warm up")
    parser.add_argument("--output", type=Path)
    parser.add_argument("--tokens", type=int, default=8_000, help="whose KV each transport moves")
    parser.add_argument("--hidden-tokens", type=int, default=1_024, help="in the prompt that hides its transfer")
    add_model_flag(parser)
    options = parse_options(parser, repeats=1, tokens=512, hidden_tokens=512)
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if any(
        tokens % _OPTIONS.block_size or not 0 < tokens <= _MOST_TOKENS
        for tokens in (options.tokens, options.hidden_tokens)
    ):
        parser.error(f"--tokens and --hidden-tokens must be multiples of {_OPTIONS.block_size}, up to {_MOST_TOKENS}")
    if "nixl" in options.cells and not find_spec("nixl"):
        parser.error(f"NIXL is not installed; leave it out of --cells, or {INSTALL_NIXL}")
    return options


async def _measure(checkpoint: Checkpoint, options: argparse.Namespace) -> dict[str, Cell]:
    from benchmarks.transfer.end import End  # it imports Ray, which `private_ray` must be the first to do
    from kvbaton.cluster.actors import spawn
    from kvbaton.cluster.control.hosts import head_id

    size_bytes = options.tokens * parse_config(checkpoint.config).kv_values_per_token * value_bytes(_OPTIONS.dtype)
    sender, receiver = (spawn(End, head_id(), size_bytes, name=name) for name in (SENDER, "receiver"))
    pair, cells = Pair(sender, receiver, peering := Peering(_secret())), {}
    await pair.on_both("load", checkpoint, _OPTIONS, peering)
    for name in options.cells:
        print(f"Measuring {name}", flush=True)
        if name == "hidden":
            cell = await _hidden_share(pair, options.hidden_tokens)
        else:
            cell = await _throughput(pair, name, options.tokens, options.repeats)
        cells[name] = cell | {"run": datetime.now(UTC).isoformat(timespec="seconds")}
        _save(cells, options.output)
    return cells


def _save(cells: dict[str, Cell], path: Path) -> None:
    """Saves the cells beside those of earlier runs."""
    earlier = json.loads(path.read_text()) if path.exists() else {}
    kept = earlier["cells"] if earlier.get("version") == FORMAT_VERSION else {}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"version": FORMAT_VERSION, "cells": kept | cells}, indent=2) + "\n")


async def _throughput(pair: Pair, transport: str, tokens: int, repeats: int) -> Cell:
    """Times the bare library and the hand-off in turns, since the machine's speed drifts."""
    await pair.use(transport, computing=False)
    offer = await getattr(pair.sender, f"serve_{transport}").remote()
    bare, ours, cores = [], [], []
    for _ in range(_WARM_UPS + repeats):
        began = time.perf_counter()
        bare.append(await getattr(pair.receiver, f"pull_{transport}").remote(offer) / (time.perf_counter() - began))
        hand_off = await pair.hand_off(tokens, overlap=False)
        ours.append(hand_off.size_bytes / hand_off.exposed_seconds)
        cores.append(hand_off.processor_seconds / hand_off.exposed_seconds)
    return {
        "bare_bytes_per_second": bare[_WARM_UPS:],
        "bytes_per_second": ours[_WARM_UPS:],
        "busy_cores": cores[_WARM_UPS:],
    }


async def _hidden_share(pair: Pair, tokens: int) -> Cell:
    await pair.use("grpc", computing=True)
    free = await pair.hand_off(tokens, overlap=True)
    async with slow_link(pair.address, rate := free.size_bytes / (free.prefill_seconds / 2)) as address:
        runs = [await pair.hand_off(tokens, overlap=True, through=address) for _ in range(_HIDDEN_REPEATS)]
    return {
        "tokens": tokens,
        "link_bytes_per_second": rate,
        "shipping_seconds": free.size_bytes / rate,
        "prefill_seconds": [run.prefill_seconds for run in runs],
        "hidden": [1 - run.exposed_seconds * rate / run.size_bytes for run in runs],
    }


def _render(cells: dict[str, Cell]) -> str:
    lines = []
    if transports := [name for name in cells if name != "hidden"]:
        lines += [
            "| Transport | Bare library, GB/s | Pages to pages, GB/s | Ratio | Target | Busy cores |",
            "|---" * 6 + "|",
        ]
    for name in transports:
        bare, ours = cells[name]["bare_bytes_per_second"], cells[name]["bytes_per_second"]
        ratio = median(ours) / median(bare)
        figures = [_spread(bare, 1e-9), _spread(ours, 1e-9), f"{ratio:.2f}x", f"{TARGETS[name]}x"]
        lines.append(f"| `{name}` | {' | '.join(figures)} | {median(cells[name]['busy_cores']):.1f} |")
    if cell := cells.get("hidden"):
        lines.append(
            f"\nAt {cell['link_bytes_per_second'] / 1e6:.0f} MB/s, the KV of {cell['tokens']:,} tokens takes "
            f"{cell['shipping_seconds']:.2f} s to ship and {median(cell['prefill_seconds']):.2f} s to compute. "
            f"The share hidden is {_spread(cell['hidden'], 1)}; the target is {TARGETS['hidden']}."
        )
    return "\n".join(lines)


def _spread(values: list[float], scale: float) -> str:
    return f"{median(values) * scale:.2f} ({min(values) * scale:.2f}-{max(values) * scale:.2f})"


def _secret() -> str:
    return secrets.token_hex(16)


if __name__ == "__main__":
    main()
