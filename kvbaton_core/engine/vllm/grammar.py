"""kvbaton's constraints in the place of vLLM's own grammars, which could not start in the middle of an answer."""

from typing import Any

import numpy as np
import torch
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.request import Request
from vllm.v1.structured_output.request import StructuredOutputRequest

from kvbaton_core.engine.grammar import Constraint

_WORD_BITS = 32


def constrain(request: Request, constraint: Constraint) -> None:
    """Attaches the constraint to the request. vLLM asks it for a mask before each draw, and feeds it each token."""
    params = StructuredOutputsParams(grammar="kvbaton")  # never compiled, since the request comes with its grammar
    request.structured_output_request = StructuredOutputRequest(params, _Grammar(constraint))


class MaskAllocator:
    """All that vLLM needs of a structured output back end that compiles nothing."""

    def __init__(self, vocab_size: int) -> None:
        self._words = -(-vocab_size // _WORD_BITS)

    def allocate_token_bitmask(self, rows: int) -> torch.Tensor:
        return torch.full((rows, self._words), -1, dtype=torch.int32)

    def destroy(self) -> None:
        """Does nothing, since it holds nothing."""


class _Grammar:
    def __init__(self, constraint: Constraint) -> None:
        self._constraint = constraint
        self.validate_tokens = constraint.acceptable
        self.rollback = constraint.rewind

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        self._constraint.advance(tokens)
        return True  # the engine reports a failure itself, with its reason

    def fill_bitmask(self, bitmask: Any, row: int) -> None:
        packed, target = np.packbits(self._constraint.allowed(), bitorder="little"), bitmask.numpy()[row].view(np.uint8)
        target[: len(packed)], target[len(packed) :] = packed, 0

    def is_terminated(self) -> bool:
        """Returns False: a stop token ends the request, so no mask is ever needed after the grammar's end."""
        return False
