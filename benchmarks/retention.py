"""The hit rate of a KV tier's retention rule against LRU's, by the tier's size: `python -m benchmarks.retention TRACE`.

It replays prompts through one `Retention` at the trace's own speed. There is no worker, so every hit is the tier's.
"""

import argparse
import math
import random
from collections.abc import Callable, Sequence
from itertools import count, islice, takewhile
from pathlib import Path
from typing import NamedTuple

from kvbaton.workloads.trace_files import read_trace
from kvbaton_core.errors import SetupError
from kvbaton_core.tiers.retention import Retention, Use

_SHARES = [2.0**-halvings for halvings in range(7, 0, -1)]  # of all the distinct blocks
_BLOCK_TOKENS = 512
_SECONDS = 3600
_AGENTS_PER_SECOND, _ONE_OFFS_PER_SECOND = 0.1, 1.0
_CALLS_AGAIN = 0.85
_CHATS_PER_SECOND, _TURNS, _TURN_SECONDS = 0.25, 4, 10
_TOOL_SECONDS = (20, 120, 600)


class Prompt(NamedTuple):
    at: float
    tokens: int
    blocks: tuple[int, ...]
    paused: bool = False


Rule = Callable[[Prompt, int, int], Use]
"""Returns the use that a prompt makes of a block, from the block's place and the number of blocks that were hits."""

LRU: dict[str, Rule] = {"LRU": lambda prompt, block, hits: Use()}
REUSE: dict[str, Rule] = {"reuse only": lambda prompt, block, hits: Use(block < hits)}
OURS: dict[str, Rule] = {"kvbaton": lambda prompt, block, hits: Use(block < hits, prompt.paused)}


def hit_rate(prompts: Sequence[Prompt], block_tokens: float, size: int, rule: Rule, scored_from: int = 0) -> float:
    """Returns the share of prompt tokens that a tier of `size` blocks has. Blocks are saved as a worker saves them."""
    retention, hit_tokens = Retention[int](size), 0.0
    for number, prompt in enumerate(prompts):
        hits = len(list(takewhile(retention.entries.__contains__, prompt.blocks)))
        hit_tokens += min(hits * block_tokens, prompt.tokens) if number >= scored_from else 0
        priority = math.inf
        for block, name in enumerate(prompt.blocks):
            priority = retention.priority_after(rule(prompt, block, hits), name, 1, prompt.at, priority)
            if name not in retention.entries and retention.size_bytes == size:
                if (victim := retention.victim(below=priority)) is None:
                    break
                retention.remove(victim)
            retention.put(name, 1, priority, "", prompt.at)
    return hit_tokens / sum(prompt.tokens for prompt in prompts[scored_from:])


def agents_and_one_offs(tool_seconds: float, seconds: float, seed: int = 0) -> list[Prompt]:
    """Returns agents, which come back with a longer prompt after each tool call, among prompts that never return."""
    source, names, prompts = random.Random(seed), count(), []

    def add(at: float, earlier: tuple[int, ...], most_new: int, paused: bool) -> tuple[int, ...]:
        blocks = earlier + tuple(islice(names, source.randint(1, most_new)))
        prompts.append(Prompt(at, len(blocks) * _BLOCK_TOKENS, blocks, paused))
        return blocks

    for _ in range(round(seconds * _ONE_OFFS_PER_SECOND)):
        add(source.uniform(0, seconds), (), 32, False)
    for _ in range(round(seconds * _AGENTS_PER_SECOND)):
        at = source.uniform(0, seconds)
        blocks = add(at, (), 32, paused := source.random() < _CALLS_AGAIN)
        while paused and (at := at + source.expovariate(1 / tool_seconds)) < seconds:
            blocks = add(at, blocks, 4, paused := source.random() < _CALLS_AGAIN)
    return sorted(prompts)


def short_chats(seconds: float) -> list[Prompt]:
    """Returns chats that end after four quick turns. Reuse is a poor sign there, since the most reused are over."""
    source, names, prompts = random.Random(0), count(), []
    for _ in range(round(seconds * _CHATS_PER_SECOND)):
        at, blocks = source.uniform(0, seconds), tuple[int, ...]()
        for _ in range(_TURNS):
            blocks += tuple(islice(names, source.randint(1, 8)))
            prompts.append(Prompt(at, len(blocks) * _BLOCK_TOKENS, blocks))
            at += source.expovariate(1 / _TURN_SECONDS)
    return sorted(prompts)


def print_table(title: str, prompts: Sequence[Prompt], block_tokens: float, rules: dict[str, Rule]) -> None:
    distinct = len({name for prompt in prompts for name in prompt.blocks})
    sizes = sorted({1 << round(math.log2(max(1, share * distinct))) for share in _SHARES})
    possible = hit_rate(prompts, block_tokens, distinct, LRU["LRU"])
    print(f"\n{title}: {len(prompts):,} requests, and {possible:.1%} of hits with no limit.\n")
    print(f"| Blocks of {block_tokens:g} tokens | {' | '.join(f'{size:,}' for size in sizes)} |")
    print("|---" * (1 + len(sizes)) + "|")
    for name, rule in rules.items():
        rates = (f"{hit_rate(prompts, block_tokens, size, rule):.1%}" for size in sizes)
        print(f"| {name} | {' | '.join(rates)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="such as the conversation trace of kvcache-ai/Mooncake")
    parser.add_argument("--seconds", type=int, default=_SECONDS, help="of synthetic traffic; 0 leaves it out")
    options = parser.parse_args()
    try:
        trace = read_trace(options.trace)
    except SetupError as error:
        raise SystemExit(str(error)) from None
    if not trace.block_tokens:
        print(f"{trace.name} names no shared prefixes, so it cannot tell one rule from another.")
    elif not trace.rate:
        print(f"{trace.name} has no times, which the rule needs.")
    else:
        prompts = [Prompt(row.at, row.input_tokens, row.blocks) for row in trace.rows]
        print_table(trace.name, prompts, trace.block_tokens, LRU | OURS)
    if options.seconds < 10:
        return
    title = f"Synthetic chats of {_TURNS} turns, {_TURN_SECONDS} s apart on average"
    print_table(title, short_chats(options.seconds), _BLOCK_TOKENS, LRU | OURS)
    for tool_seconds in _TOOL_SECONDS:
        title = f"Synthetic agents among one-off prompts, with tool calls of {tool_seconds} s on average"
        print_table(title, agents_and_one_offs(tool_seconds, options.seconds), _BLOCK_TOKENS, LRU | REUSE | OURS)


if __name__ == "__main__":
    main()
