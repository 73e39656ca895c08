"""What is timed. Every system goes through these same functions."""

import json
import random
import time
from pathlib import Path
from typing import Protocol

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 512
DECODE_STEPS = 16
MAX_STREAMS = 16
STREAM_TOKENS = CONTEXT + 256
"""The longest that a stream may become."""
KV_TOKENS = MAX_STREAMS * (CONTEXT + 64)
"""The KV that a system sets aside. Early streams run on past `CONTEXT` while later prompts are computed."""

WORKLOADS = {"prefill": 0, "decode-1": 1, "decode-8": 8, "decode-16": MAX_STREAMS}
"""How many streams each one decodes."""


class System(Protocol):
    """An engine that decodes greedily, never stops by itself, and may keep the KV of a stream's earlier prompt."""

    def start(self, stream: int, prompt: list[int], max_tokens: int) -> None: ...

    def step(self) -> list[tuple[int, int]]:
        """Runs one pass, and returns each new token as (stream, token)."""

    def stop_all(self) -> None: ...

    def describe(self) -> dict[str, object]:
        """Versions and settings, for the results file."""


def weight_file_bytes(model: Path) -> int:
    return sum(path.stat().st_size for path in model.glob("*.safetensors"))


def kv_values_per_token(model: Path) -> int:
    config = json.loads((model / "config.json").read_bytes())
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    return int(2 * config["num_hidden_layers"] * config["num_key_value_heads"] * head_dim)


def prompt_for(stream: int) -> list[int]:
    """A random phrase, so that no two streams share a prefix, repeated, so that the answer depends on attention."""
    phrase = random.Random(stream).choices(range(100, 30_000), k=100)
    return [phrase[position % len(phrase)] for position in range(CONTEXT)]


def time_prefill(system: System, stream: int) -> tuple[float, list[int]]:
    """Prompt tokens per second, from handing over a new prompt to getting its first token; and that token."""
    prompt = prompt_for(stream)
    began = time.perf_counter()
    system.start(stream, prompt, max_tokens=1)
    while not (produced := system.step()):
        pass
    seconds = time.perf_counter() - began
    system.stop_all()
    return CONTEXT / seconds, [token for _, token in produced]


def time_decode(system: System, streams: int, steps: int = DECODE_STEPS) -> tuple[float, list[int]]:
    """Tokens per second over all streams, once each has its first token; and the tokens of the first stream.

    The steps end by `CONTEXT` rather than start there: llama.cpp rounds a context up to a multiple of 256, and would
    be charged for 768.
    """
    tokens: list[list[int]] = [[] for _ in range(streams)]

    def step() -> int:
        produced = system.step()
        for stream, token in produced:
            tokens[stream].append(token)
        return len(produced)

    for stream in range(streams):
        system.start(stream, prompt_for(stream)[: CONTEXT - DECODE_STEPS], max_tokens=STREAM_TOKENS - CONTEXT)
    while not all(tokens):
        step()
    count, began = 0, time.perf_counter()
    while count < streams * steps:
        count += step()
    seconds = time.perf_counter() - began
    system.stop_all()
    return count / seconds, tokens[0][: steps + 1]
