"""Times 16 streams on 4 LoRA adapters against 16 on the base model, in one built-in engine on one core.

The workloads take turns within each round, so that all meet the same machine. Contexts are short, which is the hard
case: attention costs the same with and without an adapter.
"""

import argparse
import json
import random
import secrets
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file

from benchmarks.engine.report import spread, table
from benchmarks.engine.run_kvbaton import auto_dtype, load_kernels
from benchmarks.options import add_model_flag, fetch_model, parse_options
from benchmarks.processor import cpu_name, describe_cpu, instructions
from kvbaton_core.adapters import CONFIG_FILE, WEIGHTS_FILE, Adapter
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.engine.interface import Engine
from kvbaton_core.engine.options import BuiltinOptions
from kvbaton_core.jobs import Job, JobEvent, Sampling, Token
from kvbaton_core.tensor_files import read_header

STREAMS, ADAPTERS, TARGET = 16, 4, 0.8
_PROMPT_TOKENS, _ANSWER_TOKENS = 16, 25
_ALL = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
_BASE, _HEADLINE = "base model", "rank 16, all projections"
_KINDS = {
    _HEADLINE: (16, _ALL),
    "rank 8, q and v": (8, ("q_proj", "v_proj")),
    "rank 64, all projections": (64, _ALL),
}


class Round(NamedTuple):
    prefill: float
    decode: float
    """Both in tokens per second of this thread's time."""
    answers: list[list[int]]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.adapters", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="by default, what a worker would choose")
    parser.add_argument("--int8", action="store_true", help="give the model 8-bit weights")
    add_model_flag(parser)
    options = parse_options(parser, rounds=1)
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    checkpoint = Checkpoint.open(fetch_model(options.model))
    dtype = options.dtype or auto_dtype(checkpoint)
    engine = load_kernels(checkpoint.folder, BuiltinOptions(128, kernels=True, dtype=dtype, int8=options.int8))
    while engine.touch_pages():  # as an idle worker does
        pass
    workloads = {_BASE: [""]} | {
        name: [_add_random_adapter(engine, checkpoint, *kind, seed) for seed in range(ADAPTERS)]
        for name, kind in _KINDS.items()
    }
    rounds: dict[str, list[Round]] = {name: [] for name in workloads}
    for number in range(options.rounds):
        for name in reversed(workloads) if number % 2 else workloads:
            rounds[name].append(_run_round(engine, workloads[name]))
    if any(rounds[name][0].answers == rounds[_BASE][0].answers for name in _KINDS):
        raise SystemExit("the adapters changed no token")

    weights = " with 8-bit weights" * options.int8
    print(f"{options.model} in {dtype}{weights}, on one core of {describe_cpu(cpu_name(), instructions())}.")
    print(
        f"{STREAMS} streams on {ADAPTERS} adapters. Tokens per second of CPU time, as median (range) of the rounds:\n"
    )
    print(_report(rounds))


def _add_random_adapter(engine: Engine, checkpoint: Checkpoint, rank: int, targets: Sequence[str], seed: int) -> str:
    """Writes an adapter as PEFT would, in float32, and adds it to the engine. Returns its hash."""
    rng, tensors = np.random.default_rng(seed), {}
    for name, entry in (each for path in checkpoint.weight_files for each in read_header(path).items()):
        if name.endswith(tuple(f".{target}.weight" for target in targets)):
            module, (outputs, inputs) = f"base_model.model.{name.removesuffix('.weight')}", entry.shape
            for side, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                tensors[f"{module}.lora_{side}.weight"] = 0.02 * rng.standard_normal(shape, np.float32)
    with tempfile.TemporaryDirectory() as folder:
        config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": targets}
        Path(folder, CONFIG_FILE).write_text(json.dumps(config))
        save_file(tensors, Path(folder, WEIGHTS_FILE))
        adapter = Adapter.open("random", Path(folder), checkpoint)
        engine.add_adapter(adapter, engine.read_adapter(adapter))
    return adapter.hash


def _run_round(engine: Engine, adapters: list[str]) -> Round:
    """Runs the streams, on the adapters in turn. Decode is timed over the steps that give each of them a token."""
    for stream in range(STREAMS):
        prompt = random.Random(stream).choices(range(256), k=_PROMPT_TOKENS)
        root, adapter = secrets.token_bytes(16), adapters[stream % len(adapters)]
        engine.add(Job(str(stream), prompt, Sampling(_ANSWER_TOKENS), root, adapter=adapter))
    answers: list[list[int]] = [[] for _ in range(STREAMS)]
    prefill_seconds, decode_steps = 0.0, []
    while engine.stats().active_requests:
        events: list[JobEvent] = []
        began = time.thread_time()
        engine.step(events.extend)
        seconds, tokens = time.thread_time() - began, [each for each in events if isinstance(each, Token)]
        if not all(answers):
            prefill_seconds += seconds
        elif len(tokens) == STREAMS:
            decode_steps.append(seconds)
        for token in tokens:
            answers[int(token.job_id)].append(token.token_id)
    return Round(STREAMS * _PROMPT_TOKENS / prefill_seconds, STREAMS * len(decode_steps) / sum(decode_steps), answers)


def _report(rounds: dict[str, list[Round]]) -> str:
    def ratios(name: str, phase: str) -> list[float]:
        pairs = zip(rounds[name], rounds[_BASE], strict=True)
        return [getattr(own, phase) / getattr(base, phase) for own, base in pairs]

    def cells(name: str, phase: str) -> list[str]:
        rates, own = [getattr(each, phase) for each in rounds[name]], ratios(name, phase)
        return [spread(rates), "" if name == _BASE else f"{median(own):.2f}x ({min(own):.2f}-{max(own):.2f})"]

    rows = [[name, *cells(name, "decode"), *cells(name, "prefill")] for name in rounds]
    verdict = "met" if median(ratios(_HEADLINE, "decode")) >= TARGET else "missed"
    header = ["Adapters", "Decode", "Ratio", "Prefill", "Ratio"]
    return f"{table(header, rows)}\n\nThe target is {TARGET}x in decode ({_HEADLINE}): {verdict}."


if __name__ == "__main__":
    main()
