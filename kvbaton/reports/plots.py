"""Draws a report's plots."""

import io
import warnings

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from kvbaton.reports.report import Bars, Lines, Plot, Stacks, figure

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a5195", "#8c613c")
_MARKERS = "osD^vPX*"


def draw(plot: Plot) -> bytes:
    """Returns the plot as SVG."""
    matplotlib.rcParams.update({"text.parse_math": False, "font.size": 10, "svg.hashsalt": "kvbaton"})
    height = 3.8 if isinstance(plot, Lines) else 1.3 + (0.3 if isinstance(plot, Bars) else 0.55) * len(plot.bars)
    canvas = Figure(figsize=(8.5, height), layout="constrained")
    axes = canvas.subplots()
    axes.set_title(plot.title, loc="left", fontweight="bold")
    axes.set_xlabel(plot.x_label)
    if isinstance(plot, Lines) and plot.log_x:
        axes.set_xscale("log")
        axes.xaxis.set_minor_formatter(NullFormatter())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: figure(value)))
    axes.spines[["top", "right"]].set_visible(False)
    if isinstance(plot, Lines):
        _lines(axes, plot)
    elif isinstance(plot, Bars):
        _bars(axes, plot)
    else:
        _stacks(axes, plot)
    image = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # about letters that the font lacks, and empty legends
        if isinstance(plot, Lines):
            axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize=9)
        else:  # the bars' names take the room at the side
            canvas.legend(loc="outside lower right", ncols=5, frameon=False, fontsize=9)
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
    axes.set_ylim(plot.y_range or (0, axes.get_ylim()[1] * 1.03))
    axes.grid(alpha=0.25)


def _bars(axes: Axes, plot: Bars) -> None:
    for group in dict.fromkeys(bar.group for bar in plot.bars):
        colour = _COLOURS[plot.groups.index(group)]
        rows, bars = zip(*((row, bar) for row, bar in enumerate(plot.bars) if bar.group == group), strict=True)
        values, margins = [bar.value for bar in bars], [bar.margin for bar in bars]
        drawn = axes.barh(rows, values, height=0.65, xerr=margins, label=group, color=colour, ecolor="#444", capsize=2)
        axes.bar_label(drawn, [f"{figure(bar.value)}: {bar.remark}" for bar in bars], padding=5, fontsize=9)
    if plot.level:
        axes.axvline(plot.level[1], label=plot.level[0], color="#444", linestyle=":")
    axes.set_yticks(range(len(plot.bars)), [bar.name for bar in plot.bars], fontsize=9)
    axes.set_xlim(0, axes.get_xlim()[1] * 1.25)  # room for the remarks
    axes.set_ylim(len(plot.bars) - 0.4, -0.6)


def _stacks(axes: Axes, plot: Stacks) -> None:
    starts = [0.0] * len(plot.bars)
    for colour, part in zip(_COLOURS, next(iter(plot.bars.values()), ()), strict=False):
        if any(widths := [parts[part] for parts in plot.bars.values()]):
            axes.barh(list(plot.bars), widths, left=starts, height=0.6, label=part, color=colour)
            starts = [start + width for start, width in zip(starts, widths, strict=True)]
    axes.invert_yaxis()
