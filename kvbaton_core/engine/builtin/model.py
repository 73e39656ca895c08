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


class Model(Protocol):
    def forward(self, spans: list[Span]) -> NDArray[np.float32]:
        """One row of logits for the last token of each span that wants them. The caller may write to the rows."""
