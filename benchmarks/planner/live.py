"""Profiles a running cluster, then compares a sweep's medians with the simulator's for the same arrivals."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

_RESULTS = Path(__file__).parents[1] / "results" / "planner"


def live(
    rate: Annotated[list[float], typer.Option(help="Requests a second. Repeatable.")],
    address: str = "127.0.0.1:50051",
    duration: str = "60s",
    prompt: int = 256,
    answer: int = 64,
    seed: int = 0,
    out: Path = _RESULTS,
) -> None:
    """Against `kvbaton serve` with one worker in each pool, split and colocated."""
    # Loose targets, so that the sweep skips no rate. They do not change what is sent.
    flags = [f"--rate={each}" for each in rate] + ["--repeats=1", "--ttft=60s", "--tpot=1s", "--json"]
    flags += [
        f"--address={address}",
        f"--duration={duration}",
        f"--input={prompt}",
        f"--output={answer}",
        f"--seed={seed}",
        f"--out={out}",
    ]
    done = subprocess.run([sys.executable, "-m", "kvbaton", "sweep", *flags], check=True, stdout=subprocess.PIPE)
    for run in json.loads(done.stdout)["runs"]:
        cells = [f"{run['layout']:<12} {run['rate_rps']:g} req/s, {run['measured']['requests']} requests"]
        for name, key in (("first token", "ttft_ms"), ("per token", "tpot_ms")):
            real, ours = run["measured"][key]["p50"], run["predicted"][key]["p50"]
            cells.append(f"{name} {real:,.1f} ms, simulated {ours:,.1f} ({ours / real - 1:+.1%})")
        print("; ".join(cells) + "; the load generator was saturated" * run["generator"]["saturated"])
