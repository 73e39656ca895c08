"""A cluster with default settings, through OpenAI's client, against `SentenceTransformer.encode` in this process.

Both embed the same texts on the same cores, in turns: paragraphs and sentences of the Python reference. `encode` has
the setting that was fastest in a trial before the cluster started: a batch size, and threads or its own pool of one
process for each core. The cluster gets all texts in one request.
"""

import argparse
import json
import math
import multiprocessing
import os
import random
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any
from unittest.mock import patch

import numpy as np
import openai
import psutil

from benchmarks.checkout import ROOT
from benchmarks.options import choose_output, fetch_model, parse_options
from benchmarks.processor import cpu_name, describe_cpu, instructions

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOLERANCE = 1e-3
_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)
_QUERY = "How do I catch an exception?"
_QUERIES = 20

Embed = Callable[[list[str]], np.ndarray]
Encode = Callable[..., np.ndarray]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.embeddings", description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a hub name or a folder")
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--paragraphs", type=int, default=160, help="there are twice as many sentences")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--output", type=Path)
    options = parse_options(parser, paragraphs=4, rounds=1)
    if options.model != MODEL and not (options.output or options.smoke):
        parser.error(f"name an --output for the results of {options.model}")
    output = choose_output(options.output, "embeddings.json", options.smoke)
    os.sched_setaffinity(0, cores := sorted(os.sched_getaffinity(0))[: options.cores])
    folder, workloads = fetch_model(options.model), _workloads(options.paragraphs)

    with _peer(folder, len(cores)) as ways:
        results = {name: _best_setting(ways, texts) for name, texts in workloads.items()}
        with _cluster(folder) as embed:
            for name, texts in workloads.items():
                at_its_best = partial(ways[results[name]["way"]], batch_size=results[name]["batch_size"])
                results[name] |= _compare(embed, at_its_best, texts, options.rounds)
            latencies = _query_latencies(embed, ways["threads"], workloads["Paragraphs"])

    setup = {"model": options.model, "cpu": describe_cpu(cpu_name(), instructions()), "cores": len(cores)}
    print(f"{options.model} on {len(cores)} cores of {setup['cpu']}\n")
    _report(results, latencies)
    output.parent.mkdir(parents=True, exist_ok=True)
    saved = {"version": 1, "setup": setup | {"smoke": options.smoke}, "workloads": results, "query_ms": latencies}
    output.write_text(json.dumps(saved, indent=1) + "\n")
    if max(result["difference"] for result in results.values()) > TOLERANCE:
        raise SystemExit(f"the vectors differ by more than {TOLERANCE:g}")


def _workloads(count: int) -> dict[str, list[str]]:
    blocks = {" ".join(block.split()) for topic in topics.values() for block in topic.split("\n\n")}
    paragraphs = sorted(block for block in blocks if len(block) >= 200 and block.endswith("."))
    sentences = sorted({sentence for each in paragraphs for sentence in re.split(r"(?<=\.) (?=[A-Z])", each)})
    sample = random.Random(0).sample
    return {"Paragraphs": sample(paragraphs, count), "Sentences": sample(sentences, 2 * count)}


@contextmanager
def _peer(folder: Path, cores: int) -> Iterator[dict[str, Encode]]:
    """Yields `encode` in each of its two ways to use the cores."""
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(cores)
    model = SentenceTransformer(str(folder))
    with patch.dict(os.environ, OMP_NUM_THREADS="1"):
        pool = model.start_multi_process_pool(["cpu"] * cores)
    encode = partial(model.encode, show_progress_bar=False)

    def in_processes(texts: list[str], batch_size: int) -> np.ndarray:
        # It sorts by length only within a chunk, so its default of ten chunks for each process pads more.
        return encode(texts, batch_size=batch_size, pool=pool, chunk_size=math.ceil(len(texts) / cores))

    try:
        yield {"threads": encode, "processes": in_processes}
    finally:
        model.stop_multi_process_pool(pool)


@contextmanager
def _cluster(folder: Path) -> Iterator[Embed]:
    command = [sys.executable, "-m", "kvbaton", "serve", f"--model={folder}", "--grpc-port=0", "--http-port=0"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True) as serve:
        try:
            found = next(filter(None, (re.search(r"(http://\S+)/health", line) for line in serve.stdout or ())), None)
            if not found:
                raise SystemExit("kvbaton serve ended before it was ready")
            direct = openai.DefaultHttpxClient(trust_env=False)
            client = openai.OpenAI(base_url=f"{found[1]}/v1", api_key="none", http_client=direct)
            create = partial(client.embeddings.create, model="", extra_body={"truncate": True})  # as `encode` does
            yield lambda texts: np.array([each.embedding for each in create(input=texts).data])
        finally:
            serve.terminate()
            serve.communicate()


def _best_setting(ways: dict[str, Encode], texts: list[str]) -> dict[str, Any]:
    for encode in ways.values():
        encode(texts, batch_size=8)
    seconds, way, size = min(
        (_time(partial(encode, texts, batch_size=size))["seconds"], way, size)
        for way, encode in ways.items()
        for size in _BATCH_SIZES
    )
    return {"way": way, "batch_size": size, "trial_seconds": seconds}


def _compare(embed: Embed, encode: Embed, texts: list[str], rounds: int) -> dict[str, Any]:
    difference = float(np.abs(embed(texts) - encode(texts)).max())  # which also warms both up
    sides = {"kvbaton": partial(embed, texts), "encode": partial(encode, texts)}
    runs = [{name: _time(sides[name]) for name in sorted(sides, reverse=turn % 2 == 1)} for turn in range(rounds)]
    return {"texts": len(texts), "difference": difference, "runs": runs}


def _time(work: Callable[[], object]) -> dict[str, float]:
    """Returns the time that the work takes, and the CPU time that this process and the cluster use meanwhile."""
    pool = {each.pid for each in multiprocessing.active_children()}
    cluster = [each for each in psutil.Process().children(recursive=True) if each.pid not in pool]

    def clocks() -> np.ndarray:
        return np.array([time.perf_counter(), time.process_time(), sum(sum(each.cpu_times()[:2]) for each in cluster)])

    before = clocks()
    work()
    return dict(zip(("seconds", "own_cpu", "cluster_cpu"), (clocks() - before).tolist(), strict=True))


def _query_latencies(embed: Embed, encode: Embed, bulk: list[str]) -> dict[str, float]:
    def milliseconds(side: Embed) -> float:
        began = time.perf_counter()
        side([_QUERY])
        return 1000 * (time.perf_counter() - began)

    alone = {"encode": encode, "kvbaton": embed}
    times = {name: [milliseconds(side) for _ in range(_QUERIES)] for name, side in alone.items()}
    with ThreadPoolExecutor() as threads:
        job, beside = threads.submit(embed, 2 * bulk), [milliseconds(embed)]
        while not job.done():
            beside.append(milliseconds(embed))
        job.result()
    return {name: statistics.median(each) for name, each in (times | {"kvbaton beside a bulk request": beside}).items()}


def _report(results: dict[str, dict[str, Any]], latencies: dict[str, float]) -> None:
    def spread(values: list[float], digits: int) -> str:
        return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"

    print("| Texts a second: median (range) | kvbaton | `encode` | Its setting | Ratio | Largest difference | Target |")
    print("|---|---|---|---|---|---|---|")
    for name, result in results.items():
        ours, theirs = (
            [result["texts"] / run[side]["seconds"] for run in result["runs"]] for side in ("kvbaton", "encode")
        )
        ratios = [own / peers for own, peers in zip(ours, theirs, strict=True)]
        is_met = statistics.median(ratios) >= 1 and result["difference"] <= TOLERANCE
        cells = spread(ours, 1), spread(theirs, 1), f"{result['way']}, batch {result['batch_size']}", spread(ratios, 2)
        print(
            f"| {name} | {' | '.join(map(str, cells))} | {result['difference']:.0e} | {'met' if is_met else 'missed'} |"
        )
    peer_runs = [run["encode"] for result in results.values() for run in result["runs"]]
    idle = sum(run["cluster_cpu"] for run in peer_runs) / sum(run["seconds"] for run in peer_runs)
    print(
        f"\nThe target is a ratio of 1, within {TOLERANCE:g}. The idle cluster took {idle:.0%} of a core from `encode`."
    )
    alone = " and ".join(f"{result['texts'] / result['trial_seconds']:.1f}" for result in results.values())
    print(f"In its best trial, with no cluster beside it, `encode` did {alone} texts a second.")
    print("One short query, in median ms: " + ", ".join(f"{name} {each:.0f}" for name, each in latencies.items()) + ".")


if __name__ == "__main__":
    main()
