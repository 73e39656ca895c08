"""The results as Markdown tables."""

from statistics import median
from typing import Any

from benchmarks.engine.comparison import TARGETS, Cells, best_peer, rivals
from benchmarks.engine.systems import OURS, SYSTEMS
from benchmarks.engine.workload import WORKLOADS
from benchmarks.processor import describe_cpu


def render(results: dict[str, Any]) -> str:
    cells: Cells = {name: results["cells"][name] for name in SYSTEMS if results["cells"].get(name)}
    setup = results["setup"]
    cpu = describe_cpu(setup["cpu"], setup.get("instructions", []))
    parts = [
        f"{setup['model']}, {setup['context']} tokens of context, one core of {cpu}.",
        "Tokens per second, as median (range). A peer that was plainly slower than the best stopped early:",
        _speeds(cells),
    ]
    if verdicts := [row for ours in TARGETS for workload in TARGETS[ours] if (row := _verdict(cells, ours, workload))]:
        parts.append("Ratios of rates in the same turns, as geometric mean (95% interval):")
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


def _verdict(cells: Cells, ours: str, workload: str) -> list[str] | None:
    if not (best := best_peer(cells, rivals(ours, workload), workload)):
        return None
    (peer, ratio), target = best, TARGETS[ours][workload]
    shown, result = f"{ratio.value:.2f}x", "met" if ratio.value >= target else "missed"
    if ratio.interval:
        low, high = ratio.interval
        shown += f" ({low:.2f}-{high:.2f})"
        result += ", but the target is inside the interval" * (low < target <= high)
    return [ours, workload, peer, shown, f"{target:g}x", result + " (timed in separate runs)" * (not ratio.paired)]


def table(header: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
