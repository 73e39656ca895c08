"""What the engine asks of a model. `TorchModel`, `KernelModel` and `CudaModel` all answer it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

if TYPE_CHECKING:
    from kvbaton_core.engine.builtin.adapters import Update

Logits: TypeAlias = Any
"""[row, token]: a float32 array, or a tensor on a GPU. Only the sampler that goes with the model reads them."""
AdapterWeights: TypeAlias = Any
"""A LoRA adapter, in the form that the model that packed it computes with."""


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
    adapter: AdapterWeights | None = None
    """A pass is fastest if the spans of one adapter are neighbours."""

    @property
    def logit_rows(self) -> int:
        return self.scored or (self.drafts + 1 if self.wants_logits else 0)


class Model(Protocol):
    def forward(self, spans: list[Span]) -> Logits:
        """Returns logits for the last `logit_rows` tokens of each span, in order. The caller may write to the rows."""

    def pack_adapter(self, updates: Iterable["Update"]) -> AdapterWeights:
        """Returns the weights for `Span.adapter`, with all compiled that they need. It may run beside `forward`."""
