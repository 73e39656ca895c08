"""The sizes of a model that decide what it costs to run."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

Arithmetic = Literal["bf16", "fp8", "fp4"]
Family = Literal["dense", "experts"]


class Precision(NamedTuple):
    name: str
    bytes: float
    """Of one weight, with its share of the scales."""
    arithmetic: Arithmetic
    """The type of its matrix products, on a device that has that type."""
    block_scaled: bool = False
    """Whether a product's input is rounded block by block, in a kernel of its own."""


BF16, FP8, INT8 = Precision("bf16", 2, "bf16"), Precision("fp8", 1, "fp8"), Precision("int8", 1, "bf16")
NVFP4, MXFP4 = Precision("nvfp4", 9 / 16, "fp4"), Precision("mxfp4", 17 / 32, "fp8")
INT4, FP8_BLOCK = Precision("int4", 17 / 32, "bf16"), Precision("fp8-block", 1, "fp8", block_scaled=True)
PRECISIONS = {each.name: each for each in (BF16, FP8, FP8_BLOCK, INT8, NVFP4, MXFP4, INT4)}


@dataclass(frozen=True, slots=True)
class Attention:
    """The layers that mix tokens in one way. Sizes are for one layer."""

    kind: Literal["full", "sliding", "latent", "indexer", "linear", "state-space"]
    layers: int
    heads: int
    parameters: int
    """The parameters that ranks divide by heads."""
    copied_parameters: int = 0
    """The parameters that every rank holds."""
    kv_heads: int = 1
    kv_values: int = 0
    """What one KV head keeps for a token."""
    prefill_flops: int = 0
    """For one query and one key, in one head."""
    decode_flops: int = 0
    keeps: float = math.inf
    """The most tokens whose KV it keeps."""
    reads: float = math.inf
    """The most tokens that one token attends to."""
    state_bytes: int = 0
    """What it keeps for a request, however long."""

    def token_bytes(self, ranks: int, kv_bits: int) -> float:
        """Returns a token's KV in these layers, on one rank. With more ranks than KV heads, the heads are copied."""
        bits = 8 if self.kind == "indexer" else kv_bits
        return self.layers * math.ceil(self.kv_heads / ranks) * self.kv_values * bits / 8


class Mlps(NamedTuple):
    """The dense MLPs and shared experts, which every token uses."""

    layers: int
    parameters: int
    """Of all of them, and of the experts' routers."""
    widths: tuple[int, ...]


class Experts(NamedTuple):
    """The routed experts. A dense model has no layers of them."""

    layers: int = 0
    total: int = 1
    active: int = 1
    parameters: int = 0
    """Of one expert in one layer."""
    width: int = 0


@dataclass(frozen=True, slots=True)
class ModelSpec:
    name: str
    """The name that `kvbaton serve` takes."""
    hidden: int
    vocabulary: int
    max_context: int
    tied: bool
    attention: tuple[Attention, ...]
    mlps: Mlps
    experts: Experts
    precision: Precision = BF16
    kv_bits: int = 16

    @property
    def family(self) -> Family:
        return "experts" if self.experts.layers else "dense"

    @property
    def is_hybrid(self) -> bool:
        """Whether some layers keep a window or a state, and not a page for every token."""
        return any(each.state_bytes or each.keeps < math.inf for each in self.attention)

    @property
    def attention_precision(self) -> Precision:
        """The 4-bit checkpoints of mixtures of experts leave attention, a small part of them, in 16 bits."""
        return BF16 if self.experts.layers and self.precision.bytes < 1 else self.precision

    def attention_parameters(self, ranks: int = 1) -> float:
        """Returns the attention's parameters on one of so many ranks."""
        return sum(each.layers * (each.parameters / ranks + each.copied_parameters) for each in self.attention)

    def dense_bytes(self, ranks: int = 1) -> float:
        """Returns the weights that every token uses in the layers, on one of so many ranks."""
        attention = self.attention_parameters(ranks) * self.attention_precision.bytes
        return attention + self.mlps.parameters / ranks * self.precision.bytes

    @property
    def embedding_parameters(self) -> int:
        return self.vocabulary * self.hidden * (1 if self.tied else 2)

    @property
    def expert_parameters(self) -> int:
        """The parameters of one expert, in all layers."""
        return self.experts.layers * self.experts.parameters

    @property
    def parameters(self) -> int:
        dense = self.embedding_parameters + round(self.attention_parameters()) + self.mlps.parameters
        return dense + self.experts.total * self.expert_parameters

    @property
    def active_parameters(self) -> int:
        return self.parameters - (self.experts.total - self.experts.active) * self.expert_parameters

    @property
    def weight_bytes(self) -> float:
        return self.rank_bytes(1, 1)

    def rank_bytes(self, ranks: int, devices: int) -> float:
        """Returns the weights on one device. All the devices share the routed experts, and `ranks` of them the rest."""
        routed = self.experts.total * self.expert_parameters * self.precision.bytes / devices
        return routed + self.dense_bytes(ranks) + self.embedding_parameters * BF16.bytes / ranks

    def kv_bytes(self, tokens: float, ranks: int = 1) -> float:
        """Returns what one of so many ranks keeps for a request of this length."""
        return sum(
            each.token_bytes(ranks, self.kv_bits) * min(tokens, each.keeps) + each.layers * each.state_bytes / ranks
            for each in self.attention
        )

    def shards_over(self, ranks: int) -> bool:
        """Returns whether that many ranks can share every layer's heads evenly."""
        return all(
            each.heads % ranks == 0 and (each.kv_heads % ranks == 0 or ranks % each.kv_heads == 0)
            for each in self.attention
            if each.kind != "indexer"
        )
