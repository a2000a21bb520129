"""The plots of `diagnose` and the finders."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter


def format_number(value: float) -> str:
    """Format `value` as a whole number with separators, or to three digits if it is below 100."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def plot_phases(times: Sequence[Mapping[str, float]], names: Sequence[str], title: str, ax: Axes | None) -> Axes:
    """Draw a stacked bar for each rank. A phase's position in `names` sets its colour, whichever are shown."""
    if ax is None:
        ax = plt.subplots(figsize=(8, 2 + 0.4 * len(times)), layout="constrained")[1]
    ranks, ends = [f"rank {rank}" for rank in range(len(times))], [0.0] * len(times)
    for name in times[0]:
        widths = [1e3 * own[name] for own in times]
        ax.barh(ranks, widths, left=ends, height=0.7, label=name, color=f"C{names.index(name)}")
        ends = [end + width for end, width in zip(ends, widths, strict=True)]
    ax.set(title=title, xlabel="Milliseconds in a step", xlim=(0, 1.02 * max(ends)), ylim=(len(times) - 0.4, -0.6))
    if len(times) == 1:
        ax.set_yticks([])
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize="small")
    return ax


@dataclass(frozen=True)
class Curve:
    """The speed that a finder has measured at each value of a setting."""

    title: str
    setting: str
    values: list[int]
    rates: list[float]
    suggested: int
    second_name: str  # of a second measurement, which has its own panel below
    second: list[float]
    marker: tuple[int, str] | None = None  # a value to mark with a line, and what it is


def plot_curves(curves: Sequence[Curve]) -> None:
    """Draw a column of two panels for each curve, with the suggestion marked."""
    size = (1 + 4.5 * len(curves), 5)
    grid = plt.subplots(
        2, len(curves), figsize=size, sharex="col", squeeze=False, height_ratios=[2, 1], layout="constrained"
    )[1]
    for curve, (top, bottom) in zip(curves, grid.T, strict=True):
        at = curve.values.index(curve.suggested)
        for ax, name, heights in ((top, "Items a second", curve.rates), (bottom, curve.second_name, curve.second)):
            ax.plot(curve.values, heights, ".-")
            ax.plot(curve.suggested, heights[at], "o", markersize=9, label=f"{curve.setting}={curve.suggested}")
            if curve.marker is not None:
                ax.axvline(curve.marker[0], color="grey", linestyle=":", label=curve.marker[1])
            ax.set(ylabel=name, ylim=(0, 1.12 * max(heights) or 1))
            ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: format_number(value)))
            ax.grid(alpha=0.25)
        top.set_title(curve.title)
        top.legend(loc="best")
        _doubling_axis(bottom, curve.setting, curve.values)


def _doubling_axis(ax: Axes, name: str, values: list[int]) -> None:
    """Give `ax` a base-2 logarithmic x axis that can also show 0."""
    first, last = values[0], values[-1]
    ticks = [tick for tick in (0, *(2**power for power in range(last.bit_length()))) if tick >= first]
    ticks = ticks[:: 1 + len(ticks) // 11] if len(ticks) > 1 else values
    ax.set_xscale("symlog", base=2, linthresh=1, linscale=0.5)
    ax.set_xticks(ticks, map(str, ticks), fontsize="small")
    ax.set(xlabel=name, xlim=(first / 1.25 if first else -0.3, 1.25 * last or 0.3))
    ax.minorticks_off()
