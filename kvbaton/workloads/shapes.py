"""Synthetic traffic: lengths drawn from distributions, arriving at random."""

import math
import random
import re
from collections import deque
from dataclasses import dataclass
from itertools import accumulate, islice
from itertools import count as counter
from typing import Literal, Self

from kvbaton.workloads.workload import MOST_TOKENS, Request, Targets
from kvbaton_core.errors import SetupError

BURSTINESS = {"poisson": 1.0, "bursty": 3.0, "even": 0.0}
"""The coefficient of variation of the gaps between arrivals."""
TURN_SECONDS = 10.0  # the least between two turns of a conversation


@dataclass(frozen=True, slots=True)
class Lengths:
    mean: float
    kind: Literal["fixed", "uniform", "exponential", "lognormal"] = "fixed"
    spread: float = 0.0
    """Half the range of a uniform distribution, or a lognormal's sigma."""

    @classmethod
    def parse(cls, text: str, flag: str) -> Self:
        number, plain = r"(\d+(?:\.\d+)?)", text.strip().lower()
        if plain.isdecimal():
            lengths = cls(float(plain))
        elif (found := re.fullmatch(r"(\d+) ?- ?(\d+)", plain)) and 0 < float(found[1]) <= float(found[2]):
            low, high = map(float, found.groups())
            lengths = cls((low + high) / 2, "uniform", (high - low) / 2)
        elif found := re.fullmatch(f"exponential:{number}", plain):
            lengths = cls(float(found[1]), "exponential")
        elif (found := re.fullmatch(f"lognormal:{number}:{number}", plain)) and float(found[2]) <= 3:
            lengths = cls(float(found[1]), "lognormal", float(found[2]))
        else:
            forms = "256, 100-400, exponential:MEAN or lognormal:MEAN:SIGMA with a sigma of 3 at most"
            raise SetupError(f"{flag} should be a length such as {forms} (got {text[:40]!r})")
        if not 1 <= lengths.mean <= MOST_TOKENS:
            raise SetupError(f"{flag} should be from 1 to {MOST_TOKENS:,} tokens (got {text[:40]})")
        return lengths

    def draw(self, source: random.Random) -> int:
        match self.kind:
            case "fixed":
                tokens = self.mean
            case "uniform":
                tokens = source.randint(round(self.mean - self.spread), round(self.mean + self.spread))
            case "exponential":
                tokens = source.expovariate(1 / self.mean)
            case "lognormal":
                tokens = source.lognormvariate(math.log(self.mean) - self.spread**2 / 2, self.spread)
        return min(max(1, round(tokens)), MOST_TOKENS)


@dataclass(frozen=True, slots=True)
class Synthetic:
    name: str
    input: Lengths
    """The length of each message, without the shared prefix or the earlier turns."""
    output: Lengths
    shared_tokens: int = 0
    turns: int = 1
    burstiness: float = 1.0
    turn_spread: int = 0
    """A conversation has up to this many turns more or fewer, so that those that start together do not end together."""
    block_size: int = 16
    """The tokens that one block name stands for. Long contexts need larger blocks to be cheap to generate."""

    @property
    def block_tokens(self) -> float | None:
        return self.block_size if self.shared_tokens or self.turns > 1 else None

    def requests(self, count: int, rate: float, seed: int = 0) -> list[Request]:
        """Draws requests. Each continues the longest-paused conversation, if it has paused enough, or starts one."""
        source, turn_source = random.Random(f"lengths {seed}"), random.Random(f"turns {seed}")
        opening = Request(0, self.shared_tokens, 0, tuple(range(self.shared_tokens // self.block_size)))
        names = counter(len(opening.blocks))
        paused: deque[tuple[Request, int]] = deque()  # each conversation's last request, and its turns left
        requests = []
        for at in arrival_times(count, rate, self.burstiness, seed):
            if paused and at - paused[0][0].at >= TURN_SECONDS:
                last, turns_left = paused.popleft()
            else:
                last, turns_left = opening, self.turns + turn_source.randint(-self.turn_spread, self.turn_spread)
            prompt, answer = last.input_tokens + last.output_tokens + self.input.draw(source), self.output.draw(source)
            blocks = last.blocks
            if turns_left > 1:
                blocks += tuple(islice(names, (prompt + answer) // self.block_size - len(blocks)))
                paused.append((Request(at, prompt, answer, blocks), turns_left - 1))
            requests.append(Request(at, prompt, answer, blocks))
        return requests


def arrival_times(count: int, rate: float, burstiness: float, seed: int) -> list[float]:
    """Returns arrival times with gamma gaps, stretched so that even a short run has exactly the rate that it claims."""
    source = random.Random(f"arrivals {seed}")
    gaps = [source.gammavariate(burstiness**-2, 1) if burstiness else 1.0 for _ in range(count)]
    stretch = count / rate / (sum(gaps) or 1)
    return [at * stretch for at in accumulate(gaps[:-1], initial=0.0)]


SHAPES = {
    "chat": Synthetic("chat", Lengths(256), Lengths(64)),
    "documents": Synthetic("documents", Lengths(1024), Lengths(32)),
    "writing": Synthetic("writing", Lengths(32), Lengths(256)),
    "turns": Synthetic("turns", Lengths(48), Lengths(48), shared_tokens=512, turns=4),
    "retrieval": Synthetic("retrieval", Lengths(12_000), Lengths(256)),
    "agents": Synthetic(
        "agents",
        Lengths(1200, "lognormal", 1.0),
        Lengths(150, "lognormal", 0.5),
        shared_tokens=8192,
        turns=16,
        turn_spread=8,
        block_size=128,
    ),
}
USUAL_TARGETS = {
    "chat": Targets(3, 0.1),
    "documents": Targets(10, 0.1),
    "writing": Targets(1, 0.1),
    "turns": Targets(2, 0.1),
    "retrieval": Targets(10, 0.1),
    "agents": Targets(5, 0.04),
}
