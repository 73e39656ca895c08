"""LoRA adapters in the built-in engine: their weights by layer, and which job runs with which."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from kvbaton_core.engine.builtin.config import ModelConfig
from kvbaton_core.engine.builtin.model import AdapterWeights
from kvbaton_core.engine.interface import adapter_refusal
from kvbaton_core.errors import SetupError
from kvbaton_core.jobs import Job, JobEvent

if TYPE_CHECKING:  # `make gpu-check` has only torch and NumPy
    from kvbaton_core.adapters import Adapter

_MODULE = re.compile(r"model\.layers\.(?P<layer>0|[1-9]\d*)\.(?P<projection>.+)")


class Product(IntEnum):
    """A layer's matrix products, in the order in which they run. Projections with the same input share one."""

    QKV = 0
    OUTPUT = 1
    GATE_UP = 2
    DOWN = 3


@dataclass(frozen=True, slots=True)
class Update:
    """What an adapter adds to one projection: `x @ a.T @ b.T`, to the outputs of its product from `column` on."""

    layer: int
    product: Product
    column: int
    a: NDArray[np.float32]
    b: NDArray[np.float32]
    """Already multiplied by the scale."""


def read_updates(adapter: "Adapter", config: ModelConfig) -> Iterator[Update]:
    """Yields the adapter's updates in the order in which a pass uses them. Raises if one does not fit the model."""
    projections, places = _projections(config), {}
    for name, module in adapter.modules.items():
        found = _MODULE.fullmatch(name)
        if not found or found["projection"] not in projections or int(found["layer"]) >= config.layers:
            raise SetupError(f"it adapts {name}, which is not a projection of one of the model's layers")
        product, column, shape = projections[found["projection"]]
        if module.shape != shape:  # the CPU kernels check no bounds
            raise SetupError(f"it is for a {name} of shape {module.shape}, and the model's is {shape}")
        places[int(found["layer"]), product, column] = module
    for place, module in sorted(places.items()):
        a, b = module.read()
        yield Update(*place, a, b * np.float32(module.scale))


def _projections(config: ModelConfig) -> dict[str, tuple[Product, int, tuple[int, int]]]:
    """Returns each projection's product, its first column there, and its [outputs, inputs]."""
    hidden, mlp = config.hidden_size, config.mlp_size
    query, kv = config.heads * config.head_dim, config.kv_heads * config.head_dim
    return {
        "self_attn.q_proj": (Product.QKV, 0, (query, hidden)),
        "self_attn.k_proj": (Product.QKV, query, (kv, hidden)),
        "self_attn.v_proj": (Product.QKV, query + kv, (kv, hidden)),
        "self_attn.o_proj": (Product.OUTPUT, 0, (hidden, query)),
        "mlp.gate_proj": (Product.GATE_UP, 0, (mlp, hidden)),
        "mlp.up_proj": (Product.GATE_UP, mlp, (mlp, hidden)),
        "mlp.down_proj": (Product.DOWN, 0, (hidden, mlp)),
    }


class AdapterTable:
    """Holds adapters' weights. A job keeps a reference of its own, so a removed adapter is freed with its last job."""

    def __init__(self) -> None:
        self.by_hash: dict[str, AdapterWeights] = {}
        self.by_job: dict[str, AdapterWeights] = {}
        self._refusals: list[JobEvent] = []

    def hold(self, job: Job) -> bool:
        """Ties the job to its adapter, if it names one. Returns False if that is not loaded."""
        if job.adapter in self.by_hash:
            self.by_job[job.id] = self.by_hash[job.adapter]
        return not job.adapter or job.adapter in self.by_hash

    def admit(self, job: Job) -> bool:
        """Does what `hold` does, and keeps a refusal for the next step if that fails."""
        if not (held := self.hold(job)):
            self._refusals.append(adapter_refusal(job))
        return held

    def take_refusals(self) -> list[JobEvent]:
        refusals, self._refusals = self._refusals, []
        return refusals

    def drop_ended(self, has_job: Callable[[str], bool]) -> None:
        self.by_job = {job_id: weights for job_id, weights in self.by_job.items() if has_job(job_id)}
