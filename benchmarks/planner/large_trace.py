"""How long a large trace takes to read, and how much memory."""

import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benchmarks.options import SMOKE_HELP, SMOKE_NOTICE
from kvbaton.cli.traffic import USUAL_FLAGS, read_traffic

_ROWS, _SMOKE_ROWS = 27_000_000, 20_000
_ROWS_AT_ONCE = 1_000_000
_START, _WEEK = datetime(2024, 5, 10, tzinfo=UTC), timedelta(days=7)


def large_trace(
    rows: Annotated[int | None, typer.Option(min=2, help=f"Default: {_ROWS:,}.")] = None,
    smoke: Annotated[bool, typer.Option("--smoke", help=SMOKE_HELP)] = False,
) -> None:
    """Generates a week of requests in the format of Azure's 2024 traces, and reads it as `--trace` does."""
    if smoke:
        print(SMOKE_NOTICE, flush=True)
    # A new process for each, so that the peak is that of reading alone.
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory(prefix="kvbaton-trace-") as folder, fresh:
        path = Path(folder) / "week.csv"
        fresh.submit(write_week, path, rows or (_SMOKE_ROWS if smoke else _ROWS)).result()
        print(f"{path.stat().st_size / 1e6:,.0f} MB of CSV. {fresh.submit(_read, path).result()}")


def write_week(path: Path, rows: int) -> None:
    import polars as pl

    random, microseconds_a_row = np.random.default_rng(0), _WEEK / timedelta(microseconds=1) / rows
    with path.open("wb") as file:
        for first in range(0, rows, _ROWS_AT_ONCE):
            count = min(_ROWS_AT_ONCE, rows - first)
            # On a grid of 10 µs, so that some times are whole seconds, which Azure writes with no fraction.
            offsets = (np.sort(random.uniform(first, first + count, count)) * microseconds_a_row).round(-1)
            moments = pl.Series(offsets.astype("timedelta64[us]")) + _START
            columns = {
                "TIMESTAMP": moments.dt.strftime("%F %T%.6f%:z").str.replace(".000000", "", literal=True),
                "ContextTokens": random.lognormal(7, 1, count).astype(int) + 1,
                "GeneratedTokens": random.lognormal(4, 1, count).astype(int) + 1,
            }
            pl.DataFrame(columns).write_csv(file, include_header=not first)


def _read(path: Path) -> str:
    began, worked = time.perf_counter(), time.process_time()
    summary = read_traffic(USUAL_FLAGS | {"trace": path}).summary
    seconds, processor_seconds = time.perf_counter() - began, time.process_time() - worked
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return (
        f"Read {summary['requests']:,} requests at {summary['rate_rps']:.3g} req/s in {seconds:.1f} s "
        f"({processor_seconds:.1f} s of processor time), with {peak_bytes / 1e9:.2f} GB of memory at the peak."
    )
