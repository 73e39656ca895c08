"""Workers whose costs are simple enough to work out by hand."""

from dataclasses import replace

from kvbaton.planner.cost import Curve, LinkCost, StepCost
from kvbaton.planner.layout import WorkerKind
from kvbaton_core.kv.format import KvFormat

# A prompt token takes 1 ms, and a step of streams 10 ms and 1 ms more for each. A token's KV is 1,000 bytes.
COST = StepCost(Curve((1, 1000), (0.001, 1.0)), 0, Curve((1, 101), (0.011, 0.111)), 0)
FORMAT = KvFormat("weights", "tokenizer", "builtin", "float32", 4, 4000, "plain")


def kind(**changes):
    return replace(WorkerKind("toy", COST, LinkCost(1e9), FORMAT, 40_000, 10_000, 100), **changes)
