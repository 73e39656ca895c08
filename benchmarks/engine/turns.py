"""Which systems are loaded together, and how they take turns at a workload."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

from benchmarks.engine.comparison import Cells, is_plainly_slower
from benchmarks.engine.systems import OURS, OURS_INT8, SYSTEMS
from benchmarks.engine.workload import WORKLOADS

Due = dict[str, list[str]]
"""The workloads to time, by system."""


@dataclass(frozen=True, slots=True)
class Turns:
    run: str
    """When the run began."""
    prefills: int
    decodes: int
    decode_steps: int


def group(due: Due, sizes: Mapping[str, float], memory: float) -> list[Due]:
    """Returns groups of systems that fit in memory together. kvbaton joins each, unless it is left out of `due`."""
    groups = []
    for ours in (OURS, OURS_INT8):
        room = memory - sizes.get(ours, 0)
        fitted: list[Due] = [{}]
        for name in (name for name in due if due[name] and name != ours and SYSTEMS[name].ours == ours):
            if fitted[-1] and sum(sizes[each] for each in [*fitted[-1], name]) > room:
                fitted.append({})
            fitted[-1][name] = due[name]
        for number, others in enumerate(fitted):
            wanted = set(chain(*others.values(), [] if number else due.get(ours, [])))
            joining = {ours: [name for name in WORKLOADS if name in wanted]} if wanted and ours in due else {}
            groups.append(joining | others)
    return [each for each in groups if each]


def take_turns(
    measures: Mapping[str, Callable[[str, int, int], Any]], workload: str, turns: Turns, known: Cells
) -> dict[str, dict[str, Any]]:
    """Returns each system's cell. A first round warms up, and a peer stops once it is plainly slower than the best."""
    cells: dict[str, dict[str, Any]] = {name: {"run": turns.run, "rates": [], "tokens": []} for name in measures}
    ours = SYSTEMS[next(iter(measures))].ours
    running, streams = list(measures), WORKLOADS[workload]
    rounds = turns.decodes if streams else turns.prefills
    for name in running:
        measures[name](workload, 0, turns.decode_steps)
    for repeat in range(1, rounds + 1):
        # Backwards every other time, so that a machine that drifts favours none.
        for name in running[:: 1 if repeat % 2 else -1]:
            reply, cell = measures[name](workload, repeat, turns.decode_steps), cells[name]
            cell["rates"].append(reply["rate"])
            cell["tokens"] = reply["tokens"] if streams else [*cell["tokens"], reply["tokens"][0]]
        rates = ", ".join(f"{name} {cells[name]['rates'][-1]:.1f}" for name in running)
        print(f"{workload} {repeat}/{rounds}: {rates}", file=sys.stderr)
        peers = [name for name in running if SYSTEMS[name].is_peer]
        for name in peers:
            cells[name]["against"] = list(cells[ours]["rates"]) if ours in cells else []
        so_far = known | {name: {workload: cell} for name, cell in cells.items()}
        running = [name for name in running if name not in peers or not is_plainly_slower(so_far, name, workload)]
        if running == [ours] and workload in known.get(ours, {}):
            break
    return cells
