"""One picture of the results: a panel for each workload, and one for the ITL."""

import io
import math
from statistics import median

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.cluster.gap import PROMPT_TOKENS
from benchmarks.cluster.ladder import goodput
from benchmarks.cluster.results import SYSTEMS, WORKLOADS, Cell, Gap, Results
from benchmarks.options import SMOKE_NOTICE

_COLOURS = dict(zip(SYSTEMS, ("#0072b2", "#56b4e9", "#009e73", "#d55e00"), strict=True))
_LABELS = [*SYSTEMS[:-1], "vllm serve"]


def draw(results: Results) -> str:
    """Returns the plot as SVG."""
    matplotlib.rcParams.update({"font.size": 10, "svg.hashsalt": "kvbaton", "svg.fonttype": "none"})
    canvas = Figure(figsize=(9, 6), layout="constrained")
    grid = canvas.add_gridspec(3, 2)
    panels = {name: canvas.add_subplot(grid[divmod(number, 2)]) for number, name in enumerate(WORKLOADS)}
    panels["gap"] = canvas.add_subplot(grid[2, :])
    for workload in WORKLOADS:
        _goodputs(panels[workload], results.cells.get(workload, {}))
        _dress(panels[workload], workload, "goodput, requests/s (higher is better)")
    _gaps(panels["gap"], results.gaps)
    title = f"Worst inter-token latency (ITL) when a {PROMPT_TOKENS:,}-token prompt arrives"
    _dress(panels["gap"], title, "ms (lower is better)")
    key = (
        "Whiskers: the rates that met and missed the targets, or the range of the ITLs.  ◇ simulated.  ○ the usual ITL."
    )
    canvas.supxlabel(key, fontsize=9, color="#555")
    if results.setup.smoke:
        canvas.suptitle(SMOKE_NOTICE)
    image = io.StringIO()
    canvas.savefig(image, format="svg", metadata={"Date": None})
    return image.getvalue()


def _goodputs(axes: Axes, cells: dict[str, Cell]) -> None:
    for row, system in enumerate(SYSTEMS):
        if (cell := cells.get(system)) and cell.runs:
            found = goodput(cell)
            value, end = found.between or found.met, found.missed if math.isfinite(found.missed) else found.met
            label = f"{value:.2f}" if found.between else f"{value:.2f} or more" if value else f"under {end:.2f}"
            _bar(axes, row, value, (found.met, end), label, (cell.predicted, "D"))


def _gaps(axes: Axes, gaps: dict[str, list[Gap]]) -> None:
    for row, system in enumerate(SYSTEMS):
        if worst := [1000 * gap.worst for gap in gaps.get(system, [])]:
            usual = 1000 * median(gap.usual for gap in gaps[system])
            _bar(axes, row, median(worst), (min(worst), max(worst)), f"{median(worst):,.0f}", (usual, "o"))


def _bar(axes: Axes, row: int, value: float, span: tuple[float, float], label: str, mark: tuple[float, str]) -> None:
    whiskers = [[value - span[0]], [span[1] - value]]
    axes.barh(row, value, height=0.65, color=_COLOURS[SYSTEMS[row]], xerr=whiskers, capsize=3, ecolor="#222")
    axes.plot(mark[0], row, marker=mark[1], markersize=5, markerfacecolor="white", color="#222")
    axes.annotate(label, (max(span[1], mark[0]), row), (8, 0), textcoords="offset points", va="center")


def _dress(axes: Axes, title: str, unit: str) -> None:
    axes.set_title(title, loc="left", fontweight="bold", fontsize=10)
    axes.set_xlabel(unit, fontsize=9)
    axes.set_yticks(range(len(SYSTEMS)), _LABELS)
    axes.set_xlim(0, axes.get_xlim()[1] * 1.2)
    axes.set_ylim(len(SYSTEMS) - 0.4, -0.6)
    axes.spines[["top", "right"]].set_visible(False)
