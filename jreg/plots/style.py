"""What the plots share."""

import textwrap
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import rcsetup, ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
lazy from matplotlib import pyplot

from jreg import tables

# Okabe and Ito's colours, which stay apart for colour-blind readers.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY = [
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#D55E00",
    "#CC79A7",
    "#56B4E9",
]
GREY = "#777777"
COLOURS = BLUE, ORANGE, GREEN, PURPLE, RED, SKY
LINES = rcsetup.cycler(linestyle=["-", "--"]) * rcsetup.cycler(color=COLOURS)


def axes(ax: Axes | None) -> Axes:
    if ax is None:
        ax = pyplot.subplots(layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.25)
    ax.set_axisbelow(True)
    return ax


def literal(text: str, width: int = 56) -> str:
    """Users' text, of bounded size, and never read as a formula or as a hidden label."""
    lines = textwrap.fill(text, width, max_lines=3, placeholder="…").replace("$", r"\$")
    return f" {lines}" if lines.startswith("_") else lines


def row_labels(summary: pd.DataFrame) -> list[str]:
    return list(map(literal, tables.label_rows(summary, "=")))


def rows(ax: Axes | None, labels: list[str]) -> Axes:
    """Axes with a row for each label, from the top."""
    ax = axes(ax)
    ax.set_yticks(range(len(labels)), labels)
    ax.set_ylim(len(labels) - 0.5, -0.5)
    ax.locator_params("x", nbins=5)
    return ax


def get_errors(table: pd.DataFrame, score: str) -> np.ndarray:
    """How far a score's intervals reach below and above it, or 0 without one: [2, row]."""
    sides = table[score] - table[f"{score}_low"], table[f"{score}_high"] - table[score]
    return np.nan_to_num(sides).clip(0)


def intervals(
    ax: Axes, table: pd.DataFrame, score: str, rows: Any, colour: str, label: str, marker: str = "o"
) -> None:
    ax.errorbar(
        table[score], rows, xerr=get_errors(table, score), fmt=marker, color=colour, label=label
    )


def widely_spread(values: Any) -> bool:
    """Whether numbers are better seen on a log scale."""
    values = np.asarray(values, float)
    values = values[np.isfinite(values)]
    return bool(values.size and values.min() > 0 and values.max() > 10 * values.min())


def scale_scores(ax: Axes, values: Any, sign: int, ends: Any = ()) -> float:
    """Put losses on a log scale if the worst would flatten the rest, and leave out any that have
    exploded. The `ends` of the others' intervals stay in view. Returns the largest value shown."""
    values = np.asarray(values, float)
    values = values[np.isfinite(values)]
    if sign < 0 or not widely_spread(values):
        return np.inf
    least, most = values.min(), min(values.max(), 100 * np.quantile(values, 0.25))
    ax.set_yscale("log")
    ends = np.array([least, most, *(end for end in np.ravel(ends) if least / 10 < end < 10 * most)])
    ax.set_ylim(ends.min() / 1.3, ends.max() * 1.3)
    label_logs(ax.yaxis)
    return most


def label_logs(axis: Axis) -> None:
    """Plain numbers on a log scale, and enough of them if it is short."""
    low, high = axis.get_view_interval()
    if high < 1e3 * low:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(ticker.NullFormatter())


def legend(ax: Axes, **options: Any) -> None:
    ax.legend(frameon=False, fontsize="small", **options)


def legend_above(ax: Axes) -> None:
    tight = {"columnspacing": 0.8, "handlelength": 1, "handletextpad": 0.4}
    legend(ax, loc="lower left", bbox_to_anchor=(0, 1), ncols=5, **tight)


def mosaic(ax: Axes, cells: np.ndarray, shape: tuple[int, ...]) -> None:
    """Draw `cells` [down, across, ...] of values in [0, 1], as unit squares from the top left.

    They are curves if their `shape` is (feature,), and else pictures, in grey or in colour.
    """
    down, across = cells.shape[:2]
    if len(shape) == 1:
        row, column = np.nonzero(~np.isnan(cells.reshape(down, across, -1)).all(2))
        heights = row + 0.9 - 0.8 * cells[row, column].reshape(len(row), -1).T
        ax.plot(column + np.linspace(0.07, 0.93, *shape)[:, None], heights, color=BLUE, linewidth=1)
        ax.set(xlim=(0, across), ylim=(down, 0))
    else:
        height, width = shape[:2]
        framed = np.ones((down, across, height + 1, width + 1, 3))
        framed[:, :, :height, :width] = np.nan_to_num(cells, nan=1).reshape(
            down, across, height, width, -1
        )
        whole = framed.swapaxes(1, 2).reshape(down * (height + 1), -1, 3).clip(0, 1)
        aspect = (height + 1) / (width + 1)
        ax.imshow(whole, interpolation="nearest", extent=(0, across, down, 0), aspect=aspect)
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    ax.grid(False)
