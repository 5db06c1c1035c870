"""Robust summaries of runs, and one comparison over several data sets.

Source: Agarwal et al. 2021, "Deep reinforcement learning at the edge of the statistical precipice".
"""

from collections.abc import Callable, Sequence

import numpy as np

from jreg.statistics.intervals import Scores


def compute_interquartile_mean(values: np.ndarray) -> np.ndarray:
    """The mean of the n values on the last axis, without the ⌊n / 4⌋ at each end and any NaN."""
    ordered, count = np.sort(values, -1), (~np.isnan(values)).sum(-1, keepdims=True)
    positions = np.arange(values.shape[-1])
    is_kept = (positions >= count // 4) & (positions < count - count // 4)
    with np.errstate(invalid="ignore"):
        return ordered.sum(-1, where=is_kept) / is_kept.sum(-1)


def compute_improvement(values: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """P(X > Y) + P(X = Y) / 2 over all pairs of X in values [..., run] and Y in `reference`.

    NaN is left out. This is Mann and Whitney's U over the number of pairs.
    """
    ordered, is_known = np.sort(reference[~np.isnan(reference)]), ~np.isnan(values)
    ranks = np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")
    with np.errstate(invalid="ignore"):
        return ranks.sum(-1, where=is_known) / (2 * len(ordered) * is_known.sum(-1))


AGGREGATES: dict[str, Callable[[Sequence[np.ndarray]], np.ndarray]] = {
    "iqm": lambda runs: compute_interquartile_mean(np.concatenate(runs, -1)),
    "mean": lambda runs: np.mean([own.mean(-1) for own in runs], 0),
    "median": lambda runs: np.median([own.mean(-1) for own in runs], 0),
}
"""From each data set's scores [..., seed] to one: the IQM of all runs, or a centre of the means."""


def resample_runs(rng: np.random.Generator, scores: Scores, count: int) -> np.ndarray:
    """Bootstrap replicates [replicate, group, seed] of one data set, which is one stratum.

    All groups get the same draw of seeds. With `deviations`, they also get the same draw of the
    rows' effect, and the seeds' spread is scaled from the plug-in variance to the unbiased one.
    """
    seed_count = scores.values.shape[1]
    drawn = scores.values[:, rng.integers(seed_count, size=(count, seed_count))].swapaxes(0, 1)
    if scores.deviations is None or scores.design is None:
        return drawn
    mean = scores.values.mean(1)[:, None]
    # A Student factor on each source allows for the error in its estimated variance.
    seed_scale, row_scale = (
        np.sqrt(freedom / rng.chisquare(freedom, (count, 1, 1)))
        for freedom in (max(seed_count - 1, 1), scores.design.degrees_of_freedom)
    )
    shift = drawn.mean(2, keepdims=True) - mean
    drawn = drawn + shift * (seed_scale * np.sqrt(seed_count / max(seed_count - 1, 1)) - 1)
    by_row = scores.deviations.mean(1) * np.sqrt(scores.design.inflation)
    effects = rng.standard_normal((count, by_row.shape[1])) @ by_row.T
    return np.clip(drawn + row_scale * effects[..., None], *scores.bounds)
