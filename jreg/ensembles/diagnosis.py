"""What more members gain on some labelled rows, and how far their predictions can be trusted."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jreg.ensembles import combining, measures
from jreg.ensembles.measures import Calibration
from jreg.training.prediction import Trained

_SIZES, _SUBSETS = 12, 16
_BINS, _LEAST_IN_BIN = 15, 20  # smaller bins would show their own noise as a gap


class Diagnosis(NamedTuple):
    """What `Ensemble.diagnose` and `Run.diagnose` return.

    Attributes:
        curve: a row per `size`, with the mean scores of sub-ensembles of that many members, their
            `squared_error`, and beside it the `expected_error` v / k + (k - 1) c / k.
        variance, covariance: v and c, as `error_moments` gives them.
        calibration: that of the whole ensemble; None if it gives scores, not probabilities.
        rows: how many were used.
        stage: which they were, if that is known: "test", "valid", "valid_rows" or "train_rows".
    """

    curve: pd.DataFrame
    variance: float
    covariance: float
    calibration: Calibration | None
    rows: int
    stage: str = ""

    @property
    def correlation(self) -> float:
        """c / v. At 0, k members have 1 / k of one's squared error; at 1, they gain nothing."""
        return self.covariance / self.variance if self.variance else math.nan


class Block(NamedTuple):
    """Some of the rows."""

    predictions: np.ndarray  # [member, row, ...]
    combined: np.ndarray  # the whole ensemble's
    y: np.ndarray
    weight: np.ndarray


def diagnose(blocks: Iterable[Block], judge: Trained, combine: Callable[..., Any]) -> Diagnosis:
    """`judge` gives the scores, and `combine` makes a sub-ensemble's predictions."""
    if not judge.network.predicts_targets:
        raise ValueError("a diagnosis needs a prediction for each target, or for each class")
    kind, curves, masses, pairs = judge.network.kind, [], [], []
    for block in blocks:
        curves.append(_curve(block, judge, combine))
        masses.append(block.weight.sum(dtype=float))
        predicted, observed = block.combined, _targets(block)
        if kind == "classes":  # the top class's probability, and whether it is right
            top = predicted.argmax(-1)[..., None]
            predicted, observed = (np.take_along_axis(a, top, -1) for a in (predicted, observed))
        pairs.append((predicted, observed, block.weight))
    curve = curves[0].copy()
    curve[:] = np.average(curves, 0, masses)
    if len(curves) > 1:  # a dataset metric is not the mean of its values on blocks of rows
        curve = curve.drop(columns=list(judge.network.dataset_scores), errors="ignore")
    v, c = map(float, (curve.pop("v").iloc[0], curve.pop("c").iloc[0]))
    curve["expected_error"] = measures.expected_error(v, c, curve.index)
    predicted, observed, weight = map(np.concatenate, zip(*pairs, strict=True))
    calibration = None
    if kind != "scores":
        bins = min(max(predicted.size // _LEAST_IN_BIN, 1), _BINS)
        calibration = measures.calibration(predicted, observed, bins, weight)
    return Diagnosis(curve.reset_index(names="size"), v, c, calibration, len(weight))


def _curve(block: Block, judge: Trained, combine: Callable[..., Any]) -> pd.DataFrame:
    """Means over runs of neighbours in a shuffled ring, so that all members count about equally."""
    predictions, count, targets = block.predictions, len(block.predictions), _targets(block)
    # Scores are not on the targets' scale, so their errors are those of their votes.
    errable = combining.ballot(predictions) if judge.network.kind == "scores" else predictions
    v, c = measures.error_moments(errable, targets, block.weight)
    ring, rows = np.random.default_rng(0).permutation(count), {}
    sizes = np.arange(count) + 1 if count <= _SIZES else np.geomspace(1, count, _SIZES).round()
    for size in np.unique(sizes).astype(int).tolist():
        subsets = 1 if size == count else min(count, _SUBSETS, math.ceil(_SUBSETS**2 / size))
        scores = []
        for start in np.arange(subsets) * count // subsets:
            chosen = ring.take(start + np.arange(size), mode="wrap")
            together = combine(predictions[member] for member in chosen)
            mean = combining.mean(errable[member] for member in chosen)
            error = measures.error_moments(mean[None], targets, block.weight)[0]
            scores.append(
                judge.score(together, block.y, True, block.weight) | {"squared_error": error}
            )
        rows[size] = {name: np.mean([score[name] for score in scores]) for name in scores[0]}
    return pd.DataFrame.from_dict(rows, "index").assign(v=v, c=c)


def _targets(block: Block) -> np.ndarray:
    """The targets in the shape of the predictions. Labels become one-hot."""
    y, shape = block.y, block.combined.shape
    return y.reshape(shape) if y.size == math.prod(shape) else y[..., None] == np.arange(shape[-1])
