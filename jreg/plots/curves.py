"""A run's history as learning curves."""

import dataclasses

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from jreg import checks, statistics, tables
from jreg.plots import style
from jreg.record import Record
from jreg.results import SEEDS_AND_ROWS, Results
from jreg.statistics import row_samples

_MOST_EPOCHS, _MOST_STOPS = 200, 30  # drawn for one setting


def learning_curves(
    run: Results,
    ax: Axes | None = None,
    *,
    score: str | None = None,
    top: int = 5,
    intervals: str = SEEDS_AND_ROWS,
) -> Axes:
    """A column of the history by epoch for the `top` settings: the mean, with its 95% band.

    A dot is a member's best epoch, and a cross is where it stopped early. From there on it counts
    at its last value, or else the curve would follow whichever members lasted. A validation
    score's band covers the seeds at each epoch, and the rows as they vary at the best epochs.
    """
    record, summary = run.record, run.summarize(intervals="seeds").head(top)
    score = score or (run.ranked_by if run.ranked_by in record.scores else "train_loss")
    checks.choice("score", score, record.scores)
    ax, members = style.axes(ax), run.members.query("status != 'diverged'")
    source = run.get_source(score, intervals)
    drawn: list[np.ndarray] = []
    bands: list[np.ndarray] = []
    for index, label in enumerate(style.row_labels(summary)):
        if len(team := members[members["setting"] == summary["setting"][index]]):
            colour = style.COLOURS[index % len(style.COLOURS)]
            values, band = _draw(ax, record, score, team, source, colour, label)
            drawn, bands = drawn + values, bands + band
    sign = record.signs.get(score.partition("_")[2], 1)
    style.scale_scores(ax, np.concatenate(drawn), sign, np.concatenate(bands))
    for area in ax.collections[-len(bands) // 2 :]:  # a band that exceeds the view is clipped
        for path in area.get_paths():
            heights = np.asarray(path.vertices)[:, 1]
            heights[:] = heights.clip(min(ax.get_ylim()), max(ax.get_ylim()))
    ax.set(xlabel="epoch", ylabel=style.literal(tables.title(score)))
    ax.locator_params("x", integer=True)
    style.legend(ax, loc="lower left", bbox_to_anchor=(0, 1))
    return ax


def _draw(
    ax: Axes,
    record: Record,
    score: str,
    team: pd.DataFrame,
    source: statistics.Source,
    colour: str,
    label: str,
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """One setting's curve, band and stopping points. Gives their values, and the band's ends."""
    values = record.history[:, record.scores.index(score)]
    last = record.epochs[team.index]
    before = np.cumsum(record.epochs)[team.index] - last - 1  # the row of an epoch 0
    epochs = np.unique(np.linspace(1, last.max(), _MOST_EPOCHS).round().astype(int))
    curves = values[before[:, None] + np.minimum(epochs, last[:, None])].astype(float)
    seeds = pd.DataFrame(curves).groupby(team["seed"].to_numpy()).mean()
    scores = statistics.Scores(seeds.to_numpy().T, bounds=row_samples.infer_bounds(curves, np.inf))
    if source.samples:
        own = source._replace(samples=source.samples.take(team.index))
        at_best = statistics.collect_scores(team, score, "setting", own)[1][[0] * len(epochs)]
        is_inside = (
            at_best.bounds[0] <= np.nanmin(curves) and np.nanmax(curves) <= at_best.bounds[1]
        )
        bounds = at_best.bounds if is_inside else scores.bounds
        scores = dataclasses.replace(at_best, values=scores.values, bounds=bounds)
    mean, *band = statistics.describe_estimate("", scores.estimate(), source.is_missing).values()
    ax.plot(epochs, mean, color=colour, label=label)
    ax.fill_between(epochs, *band, color=colour, alpha=0.15, lw=0)

    def mark(which: np.ndarray, at: np.ndarray, marker: str) -> np.ndarray:
        heights = values[before[which] + at[which]]
        ax.plot(at[which], heights, marker, color=colour, markersize=3.5, alpha=0.8)
        return heights

    some = np.arange(len(team)) < _MOST_STOPS
    stopped = some & (team["status"] == "stopped").to_numpy()
    return [mean, mark(some, team["best_epoch"].to_numpy(), "o"), mark(stopped, last, "x")], list(
        map(np.atleast_1d, band)
    )
