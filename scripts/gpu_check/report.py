"""Runs the checks that were asked for, and prints their lines."""

import argparse
import asyncio
import os
import re
import sys
import time
from collections.abc import AsyncIterator, Sequence
from importlib.util import find_spec

import torch

from scripts.gpu_check.copies import check_copies
from scripts.gpu_check.device import Device
from scripts.gpu_check.lines import Line, failure
from scripts.gpu_check.order import check_order
from scripts.gpu_check.split import check_split
from scripts.gpu_check.timing import check_timing

CHECKS = ("copies", "order", "timing", "values", "steps", "split")


async def check_engine(device: Device, part: str) -> AsyncIterator[Line]:
    """Runs a check of the built-in engine, if the packages that it needs beyond torch and numpy are here."""
    lacking = [package for package in ("triton", "safetensors", "grpc") if not find_spec(package)]
    if not device.is_gpu and os.environ.get("TRITON_INTERPRET") != "1":
        lacking.append("TRITON_INTERPRET=1")
    if lacking:
        yield Line("skipped", f"engine {part}", f"they need {', '.join(lacking)}")
        return
    from scripts.gpu_check.steps import check_steps
    from scripts.gpu_check.values import check_values

    for line in {"values": check_values, "steps": check_steps}[part](device):
        yield line


async def report(device: Device, only: Sequence[str] | None, transports: Sequence[str]) -> bool:
    """Prints each line as soon as it is known, and returns whether none failed."""
    checks = {
        "copies": check_copies(device),
        "order": check_order(device),
        "timing": check_timing(device),
        "values": check_engine(device, "values"),
        "steps": check_engine(device, "steps"),
        "split": check_split(device, transports),
    }
    verdicts, began = list[str](), time.monotonic()

    def show(line: Line) -> None:
        verdicts.append(line.verdict)
        print(f"{line.verdict:8} {line.name:27} {line.text}", flush=True)

    print(f"kvbaton gpu-check, with torch {torch.__version__} on {device.describe()}\n", flush=True)
    for name in filter(lambda name: not only or name in only, checks):
        try:
            async for line in checks[name]:
                show(line)
            device.release_memory()
        except Exception as error:
            show(failure(name, error))
    counts = ", ".join(f"{verdicts.count(verdict)} {verdict.lower()}" for verdict in ("ok", "FAILED", "skipped"))
    print(f"\n{counts}, in {time.monotonic() - began:.0f} s")
    return "FAILED" not in verdicts


def main() -> None:
    parser = argparse.ArgumentParser("gpu-check", description="Checks kvbaton's engine and KV hand-off on a GPU.")
    parser.add_argument("--device", default="cuda:0", help="cuda:N, or cpu to try the script itself (default: cuda:0)")
    parser.add_argument("--only", action="append", choices=CHECKS, help="repeatable")
    parser.add_argument("--transport", action="append", choices=["grpc", "ray", "nixl"], help="default: grpc and nixl")
    options = parser.parse_args()
    if not (wanted := re.fullmatch(r"cpu|cuda(?::(0|[1-9]\d*))?", options.device)):
        parser.error(f"--device must be cpu, cuda or cuda:N, and not {options.device}")
    if options.device != "cpu":
        if not torch.cuda.is_available():
            sys.exit(f"gpu-check found no GPU: torch {torch.__version__} sees no CUDA device")
        if int(wanted[1] or 0) >= (count := torch.cuda.device_count()):
            sys.exit(f"gpu-check found no {options.device}: the last GPU is cuda:{count - 1}")
    passed = asyncio.run(report(Device(options.device), options.only, options.transport or ["grpc", "nixl"]))
    sys.exit(0 if passed else 1)
