"""What the engine asks of a model. `TorchModel` and `KernelModel` both answer it."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class Span:
    """Consecutive tokens of one sequence. The KV of everything before them is in `pages`, and theirs goes there."""

    tokens: list[int]
    start: int
    pages: list[int]
    wants_logits: bool
    drafts: int = 0
    """How many of the last tokens are drafts. Logits are then wanted for each, and for the token before them."""
    scored: int = 0
    """How many of the last tokens need logits for the sake of a prompt's log probabilities."""

    @property
    def logit_rows(self) -> int:
        return self.scored or (self.drafts + 1 if self.wants_logits else 0)


class Model(Protocol):
    def forward(self, spans: list[Span]) -> NDArray[np.float32]:
        """Returns logits for the last `logit_rows` tokens of each span, in order. The caller may write to the rows."""
