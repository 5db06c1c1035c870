"""Scores of predictions for one target, in its own units."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jreg import ensembles


class Forecast(NamedTuple):
    """`values` are probabilities [row, class], or amounts [row] with perhaps an interval."""

    values: np.ndarray
    lower: np.ndarray | None = None
    upper: np.ndarray | None = None

    @classmethod
    def joined(cls, parts: Sequence[Forecast]) -> Forecast:
        fields = zip(*parts, strict=True)
        return cls(*(np.concatenate(own) for own in fields if own[0] is not None))

    def take(self, rows: np.ndarray) -> Forecast:
        return Forecast(*(own[rows] for own in self if own is not None))


def errors(values: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Each row's log loss or squared error."""
    if values.ndim == 1:
        return np.square(values - y)
    return -np.log(np.maximum(values[np.arange(len(y)), y.astype(int)], 1e-15))


def headline(mean_error: np.ndarray, classes: bool) -> np.ndarray:
    """The log loss or the RMSE, from the mean of `errors`."""
    return mean_error if classes else np.sqrt(mean_error)


def condensed(forecast: Forecast, y: np.ndarray) -> dict[str, np.ndarray]:
    """The few numbers for each row that `scores` needs, however many classes there are."""
    values, lower, upper = forecast
    rows = {"y": y, "error": errors(values, y)}
    if values.ndim == 2:
        rows |= {"top": values.max(1), "right": values.argmax(1) == y}
        return rows | ({"second": values[:, 1]} if values.shape[1] == 2 else {})
    if lower is None or upper is None:
        return rows
    return rows | {"coverage": (lower <= y) & (y <= upper), "width": upper - lower}


def scores(rows: dict[str, np.ndarray], weight: np.ndarray) -> dict[str, float]:
    """Weighted scores from `condensed` rows. The first is the one that training lowers."""

    def mean(values: np.ndarray) -> float:
        return float(np.average(values, weights=weight))

    y, error = rows["y"], mean(rows["error"])
    if "top" not in rows:
        variance = mean(np.square(y - mean(y)))
        found = {"rmse": error**0.5, "mae": mean(np.sqrt(rows["error"]))}
        found["r2"] = 1 - error / variance if variance else np.nan
        return found | {name: mean(rows[name]) for name in ("coverage", "width") if name in rows}
    found = {"log_loss": error, "accuracy": mean(rows["right"])}
    if "second" in rows and np.ptp(y):
        found["auc"] = _area_under_curve(rows["second"], y, weight)
    gap = ensembles.calibration(rows["top"], rows["right"], weights=weight).error
    return found | {"calibration_error": gap}


def _area_under_curve(chance: np.ndarray, y: np.ndarray, weight: np.ndarray) -> float:
    """How often a row of the second class has a higher chance than one of the first."""
    place = np.unique(chance, return_inverse=True)[1]
    second, first = (np.bincount(place, weight * (y == label)) for label in (1, 0))
    return float(second @ (np.cumsum(first) - first / 2) / (second.sum() * first.sum()))
