"""The results as Markdown tables."""

from statistics import median
from typing import Any

from benchmarks.engine.systems import OURS, OURS_INT8, SYSTEMS
from benchmarks.engine.workload import WORKLOADS

TARGETS = {"prefill": 1.15, "decode-1": 1.4, "decode-8": 1.7, "decode-16": 1.7}
"""How many times faster than the best 16- or 32-bit peer the kernels should be."""
INT8_TARGET = 1.4
"""Likewise with 8-bit weights, for one stream, against the best 8-bit peer."""

Cells = dict[str, dict[str, Any]]
"""By system, then by workload."""


def render(results: dict[str, Any]) -> str:
    cells: Cells = {name: results["cells"][name] for name in SYSTEMS if results["cells"].get(name)}
    setup = results["setup"]
    parts = [
        f"{setup['model']}, {setup['context']} tokens of context, one core of {setup['cpu']}.",
        "Tokens per second, as median (range):",
        _speeds(cells),
    ]
    targets = [
        *((OURS, workload, target) for workload, target in TARGETS.items()),
        (OURS_INT8, "decode-1", INT8_TARGET),
    ]
    if verdicts := [row for target in targets if (row := _verdict(cells, *target))]:
        parts.append(table(["System", "Workload", "Best peer", "Ratio", "Target", "Result"], verdicts))
    if about := results["systems"].get(OURS):
        peak, weights, kv = (about[f"{key}_bytes"] / 1e6 for key in ("peak_rss", "weight_file", "kv_used"))
        parts.append(
            f"Peak memory of {OURS}: {peak:.0f} MB, of which {weights:.0f} are weights, {kv:.0f} are KV "
            f"and {peak - weights - kv:.0f} are everything else."
        )
    return "\n\n".join(parts)


def _speeds(cells: Cells) -> str:
    rows = [
        [
            name,
            *(spread(row[workload]["rates"]) if workload in row else "" for workload in WORKLOADS),
            _agreement(row, cells.get(OURS, {})),
        ]
        for name, row in cells.items()
    ]
    return table(["System", *WORKLOADS, f"Same tokens as {OURS}"], rows)


def spread(rates: list[float]) -> str:
    return f"{median(rates):.1f} ({min(rates):.1f}-{max(rates):.1f})"


def _agreement(theirs: dict[str, Any], ours: dict[str, Any]) -> str:
    """Shows that the systems did the same work. In 16 or 8 bits a near tie may fall the other way."""
    same = [
        one == other
        for workload in theirs.keys() & ours.keys()
        for one, other in zip(theirs[workload]["tokens"], ours[workload]["tokens"], strict=False)
    ]
    return f"{sum(same)} of {len(same)}" if same else ""


def _verdict(cells: Cells, ours: str, workload: str, target: float) -> list[str] | None:
    measured = {name: row[workload] for name, row in cells.items() if workload in row}
    peers = [name for name in measured if SYSTEMS[name].bar_for == ours]
    if ours not in measured or not peers:
        return None
    best = max(peers, key=lambda name: median(measured[name]["rates"]))
    ratio = median(measured[ours]["rates"]) / median(measured[best]["rates"])
    result = "met" if ratio >= target else "missed"
    if measured[ours]["run"] != measured[best]["run"]:
        result += " (timed in separate runs)"
    return [ours, workload, best, f"{ratio:.2f}x", f"{target}x", result]


def table(header: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
