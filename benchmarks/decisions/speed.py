"""A decision against generating the same answer as JSON, for short states and a cached question.

Start `kvbaton serve` first. All sides get the question first and the state last, and take turns on states that the
cluster has not seen. The JSON is held to a schema. It has the answer alone, or also a confidence, as a decision does.
"""

import argparse
import asyncio
import json
import random
import statistics
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from benchmarks.options import parse_options
from kvbaton import AsyncClient, Usage

TARGET = 3.0
_CLIENTS = 16
_THINGS = ("card", "refund", "transfer", "invoice", "parcel", "password", "order", "statement")
_TROUBLES = ("has not come", "was wrong", "was refused", "cost too much", "went missing", "is fine now")

RawRequest = Callable[[str], Awaitable[Usage]]


@dataclass(frozen=True, slots=True)
class _Case:
    question: dict[str, Any]
    in_words: str
    answer_schema: dict[str, Any]


_TEAMS = ["billing", "shipping", "security", "other"]
_LEVELS = ["later", "soon", "now"]
_CASES = (
    _Case(
        {"type": "noul", "instructions": "Is the customer unhappy?"},
        "Is the customer unhappy?\nAnswer true or false",
        {"type": "boolean"},
    ),
    _Case(
        {"type": "choice", "instructions": "Which team should answer?", "criteria": dict.fromkeys(_TEAMS)},
        f"Which team should answer?\nAnswer with one of {', '.join(_TEAMS)}",
        {"enum": _TEAMS},
    ),
    _Case(
        {"type": "score", "instructions": "When must we answer?", "criteria": _LEVELS},
        "When must we answer?\nAnswer 0 for later, 1 for soon or 2 for now",
        {"enum": [0, 1, 2]},
    ),
)


def _new_state() -> str:
    return f"{random.randrange(10, 100)} days ago my {random.choice(_THINGS)} {random.choice(_TROUBLES)}."


def _sides(client: AsyncClient, case: _Case) -> dict[str, RawRequest]:
    async def decide(state: str) -> Usage:
        return (await client.decide(state, {"benchmark": case.question})).usage

    async def generate(fields: dict[str, Any], state: str) -> Usage:
        schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
        prompt = f"{case.in_words}, as JSON with {' and '.join(map(json.dumps, fields))}.\n\nText: {state}"
        answer = await client.chat(prompt, json_schema=schema, temperature=0, max_tokens=64).result()
        json.loads(answer.text)
        return answer.usage

    bare = {"answer": case.answer_schema}
    confidence = {"confidence": {"enum": [tenths / 10 for tenths in range(1, 10)]}}
    return {
        "decision": decide,
        "JSON, answer alone": partial(generate, bare),
        "JSON with confidence": partial(generate, bare | confidence),
    }


async def _per_second(ask: RawRequest, requests: int) -> float:
    turns, began = iter(range(requests)), time.perf_counter()

    async def keep_asking() -> None:
        for _ in turns:
            await ask(_new_state())

    await asyncio.gather(*(keep_asking() for _ in range(_CLIENTS)))
    return requests / (time.perf_counter() - began)


async def _compare(client: AsyncClient, case: _Case, options: argparse.Namespace) -> None:
    sides = _sides(client, case)
    for ask in sides.values():
        await _per_second(ask, 4)  # caches the question and the grammar
    timed: dict[str, list[tuple[float, Usage]]] = {name: [] for name in sides}
    for _ in range(options.rounds):
        state = _new_state()
        for name, ask in sides.items():
            began = time.perf_counter()
            usage = await ask(state)
            timed[name].append((time.perf_counter() - began, usage))
    medians = {name: statistics.median(seconds for seconds, _ in runs) for name, runs in timed.items()}
    for name, runs in timed.items():
        computed = statistics.mean(usage.prompt_tokens - usage.cached_tokens for _, usage in runs)
        generated = statistics.mean(usage.completion_tokens for _, usage in runs)
        rate = await _per_second(sides[name], options.requests)
        ratio = medians[name] / medians["decision"]
        verdict = f"; {ratio:.1f}x as long, target {TARGET:g}x {'met' if ratio >= TARGET else 'missed'}"
        print(
            f"{case.question['type']:6} {name:20} {computed:2.0f} tokens computed, {generated:2.0f} generated; "
            f"{rate:4.1f}/s with {_CLIENTS} clients; alone {medians[name] * 1000:3.0f} ms"
            f"{verdict if name != 'decision' else ''}"
        )


async def _measure(options: argparse.Namespace) -> None:
    async with AsyncClient(options.address) as client:
        for case in _CASES:
            await _compare(client, case, options)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decisions.speed", description=__doc__)
    parser.add_argument("--address", help="the router's gRPC HOST:PORT")
    parser.add_argument("--rounds", type=int, default=15, help="lone requests on each side, for latency")
    parser.add_argument("--requests", type=int, default=48, help="on each side, for throughput")
    asyncio.run(_measure(parse_options(parser, rounds=1, requests=2)))


if __name__ == "__main__":
    main()
