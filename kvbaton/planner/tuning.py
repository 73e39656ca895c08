"""The step size at which colocated workers serve most, since a baseline that is not tuned flatters splitting."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from kvbaton.planner.goodput import RESOLUTION, Result, Scenario, challenge, measure
from kvbaton.planner.layout import Layout, WorkerKind
from kvbaton.planner.space import next_chunk


def best_colocated(scenario: Scenario, workers: int, kinds: Sequence[WorkerKind]) -> Result:
    """Returns the result of the kind with the best colocated goodput. An earlier kind wins a tie."""
    first, *others = (Layout.colocated(workers, kind) for kind in kinds)
    best = measure(scenario, first, 0, long_run=False)
    for layout in others:
        if best.goodput:
            best = challenge(scenario, layout, RESOLUTION * best.goodput, long_run=False) or best
        elif (result := measure(scenario, layout, 0, long_run=False)).goodput:
            best = result
    return best


def pinnable(kind: WorkerKind) -> Iterator[WorkerKind]:
    """Yields a running worker as it is, and then with each fixed step that a pin can give it."""
    if kind.gap_growth:
        yield kind
    layouts = [Layout.colocated(1, replace(kind, gap_growth=0))]
    while layouts:
        yield layouts[0].decode_kind
        layouts = next_chunk(layouts[0], smaller=True)


def step_to_pin(kind: WorkerKind) -> int:
    """Returns the `step_tokens` for a pin. 0 leaves the workers as they are."""
    return 0 if kind.gap_growth else kind.step_tokens


def describe_steps(kind: WorkerKind) -> str:
    return f"{'paced steps of up to' if kind.gap_growth else 'steps of'} {kind.step_tokens:,} tokens"
