"""Plots that compare a run's settings."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from jreg import checks, tables
from jreg.plots import style
from jreg.plots.style import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, literal
from jreg.results import SEEDS_AND_ROWS, Results

_MOST_LEVELS = 12  # labelled on an axis
_RASTER_POINTS = 500  # more than these are drawn as an image, which keeps a page small


def ranking(summary: pd.DataFrame | Results, ax: Axes | None = None, *, top: int = 15) -> Axes:
    """The metric of a summary's `top` rows, with its 95% interval and the ensemble's."""
    table = (summary.summarize() if isinstance(summary, Results) else summary).head(top)
    ax, score = style.rows(ax, style.row_labels(table)), table.attrs["shown"]
    has_ensembles = f"ensemble_{score}" in table and table["members"].max() > 1
    rows = np.arange(len(table))
    style.intervals(ax, table, score, rows - 0.15 * has_ensembles, BLUE, "one member")
    if has_ensembles:
        style.intervals(ax, table, f"ensemble_{score}", rows + 0.15, ORANGE, "ensemble", "D")
        style.legend_above(ax)
    ax.set_xlabel(literal(tables.title(score)))
    return ax


def differences(summary: pd.DataFrame, ax: Axes | None = None, *, top: int = 15) -> Axes:
    """The paired differences of a summary, or `Run.effects`, which hold together at 95%."""
    if "verdict" not in summary:
        raise ValueError("this needs a summary with a baseline: run.summary(baseline=...)")
    table = summary[(np.arange(len(summary)) < top) | (summary["verdict"] == "baseline")]
    ax, score = style.rows(ax, style.row_labels(table)), f"{table.attrs['shown']}_diff"
    ax.axvline(0, color=GREY, linewidth=1)
    colours = {"better": GREEN, "worse": RED, "unclear": BLUE, "equivalent": PURPLE}
    colours |= {"unknown": ORANGE, "baseline": GREY}
    table = table.assign(**{score: table[score].mask(table["verdict"] == "baseline", 0)})
    for verdict, colour in colours.items():
        if (rows := np.flatnonzero(table["verdict"] == verdict)).size:
            style.intervals(ax, table.iloc[rows], score, rows, colour, verdict)
    style.legend_above(ax)
    ax.set_xlabel(literal(tables.title(score)))
    return ax


def hyperparameter(
    run: Results,
    name: str,
    ax: Axes | None = None,
    *,
    metric: str | None = None,
    intervals: str = SEEDS_AND_ROWS,
) -> Axes:
    """Each setting's validation score against one of its hyperparameters.

    If that has few values, the best setting at each has its 95% interval.
    """
    summary = run.summarize(metric=metric, intervals=intervals)
    checks.choice("name", name, summary.attrs["columns"])
    ax, score = style.axes(ax), summary.attrs["ranked_by"]
    (places, best), values = (
        _axis(ax, summary[summary.attrs["columns"][name]]),
        summary[score].to_numpy(),
    )
    failed = (summary["diverged"] > 0).to_numpy()
    sign = run.record.signs.get(score.partition("_")[2], 1)
    ends = summary[[f"{score}_low", f"{score}_high"]].iloc[best]
    beyond = ~failed & (values > style.scale_scores(ax, values[~failed], sign, ends))
    cut_short = (run.record.search or {}).get("pruned", [False] * len(summary))
    pruned, shown = np.array(cut_short)[summary["setting"]], ~failed & ~beyond

    def draw(rows: np.ndarray, heights: Any, **look: Any) -> None:
        if rows.any():
            raster = len(summary) > _RASTER_POINTS
            ax.plot(places[rows], heights[rows], ls="", ms=4, alpha=0.5, rasterized=raster, **look)

    draw(shown & pruned, values, marker="o", color=GREY, mew=0, label="pruned")
    draw(shown & ~pruned, values, marker="o", color=BLUE, mew=0, label="a setting")
    top, along = np.full(len(summary), 0.98), ax.get_xaxis_transform()
    draw(beyond, top, marker="^", color=GREY, mew=0, label="higher", transform=along)
    draw(failed, top, marker="x", color=RED, label="diverged", transform=along)
    chosen = summary.iloc[best[shown[best]]]
    error = style.get_errors(chosen, score)
    ax.errorbar(places[chosen.index], chosen[score], error, fmt="o", color=ORANGE, label="best")
    ax.set(xlabel=literal(name), ylabel=literal(tables.title(score)))
    style.legend_above(ax)
    return ax


def _axis(ax: Axes, values: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Lay out the x axis. Gives each row's place, and the first row at each labelled one."""
    numeric = values.dtype.kind in "if"
    if numeric and values.nunique() > _MOST_LEVELS:
        # Values that were drawn on a log scale have their median near the low end.
        low = values.median() < values.min() + 0.3 * (values.max() - values.min())
        ax.set_xscale("log" if low and style.widely_spread(values) else "linear")
        return values.to_numpy(), np.array([0])
    labels = np.array(tables.values(values, values.name))
    levels = pd.unique(labels[np.argsort(values.to_numpy() if numeric else labels)])
    places = pd.Index(levels).get_indexer(labels)
    ticks = range(0, len(levels), -(-len(levels) // _MOST_LEVELS))
    slanted: Any = {"rotation": 30, "ha": "right"} if sum(map(len, levels)) > 36 else {}
    ax.set_xticks(ticks, [literal(levels[tick], 20) for tick in ticks], **slanted)
    ax.set_xlim(-0.5, len(levels) - 0.5)
    return places, np.unique(places, return_index=True)[1]
