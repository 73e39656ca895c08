"""Makes up each request's prompt, so that requests share just the prefixes that the workload says."""

import random
import secrets
from collections.abc import Sequence

from kvbaton.workloads.workload import Request, names_its_answer


class Prompts:
    """Makes prompts of token ids below 256, which suits any vocabulary.

    Each instance makes prompts that no server has seen, so its run starts as if every cache had been emptied.
    """

    def __init__(self, block_tokens: float | None) -> None:
        self._block_tokens = block_tokens or 0.0
        self._salt = secrets.token_hex(8)
        self._settled: dict[int, Sequence[int] | None] = {}  # None stands for a block's made-up tokens

    def make(self, request: Request) -> list[int]:
        prompt: list[int] = []
        for index, name in enumerate(request.blocks):
            if len(prompt) >= request.input_tokens:
                break
            size = self._start(index + 1) - len(prompt)
            prompt += self._settled.get(name) or random.Random(f"{self._salt} {name}").randbytes(size)
            if len(prompt) <= request.input_tokens:
                self._settled.setdefault(name, None)
        prompt += secrets.token_bytes(max(0, request.input_tokens - len(prompt)))
        return prompt[: request.input_tokens]

    def note_answer(self, request: Request, tokens: list[int]) -> None:
        """Remembers a prompt and its answer for the next turn to repeat, unless that turn has been sent."""
        if names_its_answer(request, self._block_tokens):
            for index, name in enumerate(request.blocks):
                if self._start(index + 1) <= len(tokens):
                    self._settled.setdefault(name, tokens[self._start(index) : self._start(index + 1)])

    def _start(self, index: int) -> int:
        return int(index * self._block_tokens)
