"""Draws a report's plots."""

import io
import warnings

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from kvbaton.reports.report import Lines, Stacks, figure

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a5195", "#8c613c")
_MARKERS = "osD^vPX*"


def draw(plot: Lines | Stacks) -> bytes:
    """Returns the plot as SVG."""
    matplotlib.rcParams.update({"text.parse_math": False, "font.size": 10, "svg.hashsalt": "kvbaton"})
    height = 3.8 if isinstance(plot, Lines) else 1.6 + 0.45 * len(plot.bars)
    canvas = Figure(figsize=(8.5, height), layout="constrained")
    axes = canvas.subplots()
    axes.set_title(plot.title, loc="left", fontweight="bold")
    axes.set_xlabel(plot.x_label)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: figure(value)))
    axes.spines[["top", "right"]].set_visible(False)
    if isinstance(plot, Lines):
        _lines(axes, plot)
    else:
        _stacks(axes, plot)
    image = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # about letters that the font lacks, and empty legends
        axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize=9)
        canvas.savefig(image, format="svg", metadata={"Date": None})
    return image.getvalue()


def _lines(axes: Axes, plot: Lines) -> None:
    number = -1
    for series in plot.series:
        number = (number + (not series.predicted)) % len(_COLOURS)
        axes.errorbar(
            [x for x, _ in series.points],
            [y for _, y in series.points],
            yerr=series.margins,
            label=series.name,
            color=_COLOURS[number],
            marker=_MARKERS[number] if len(series.points) < 40 else "",
            markersize=5,
            markerfacecolor="white" if series.predicted else None,
            linestyle="none" if not series.joined else "--" if series.predicted else "-",
            capsize=3,
        )
    if plot.level:
        axes.axhline(plot.level[1], label=plot.level[0], color="#444", linestyle=":")
    if plot.whole_x:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: figure(value)))
    axes.set_ylabel(plot.y_label)
    axes.set_ylim(0, axes.get_ylim()[1] * 1.03)
    axes.grid(alpha=0.25)


def _stacks(axes: Axes, plot: Stacks) -> None:
    starts = [0.0] * len(plot.bars)
    for colour, part in zip(_COLOURS, next(iter(plot.bars.values()), ()), strict=False):
        if any(widths := [parts[part] for parts in plot.bars.values()]):
            axes.barh(list(plot.bars), widths, left=starts, height=0.6, label=part, color=colour)
            starts = [start + width for start, width in zip(starts, widths, strict=True)]
    axes.invert_yaxis()
