"""What an ensemble's predictions say of it: NumPy functions of arrays."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from jreg import checks
from jreg.ensembles.combining import mean


class Entropy(NamedTuple):
    """In nats, for each row: total = noise + disagreement."""

    total: np.ndarray
    noise: np.ndarray
    disagreement: np.ndarray


class Calibration(NamedTuple):
    """Each bin's `rows` and `predicted` and `observed` means; and their mean gap."""

    table: pd.DataFrame
    error: float


def entropy(probabilities: Iterable[Any], weights: Any = None) -> Entropy:
    """H(mean p) = mean H(p) + the mutual information, for probabilities [member, row, ..., class].

    The first part is noise, which every member sees. The second is their disagreement, which more
    data would lower. Source: Depeweg et al. 2018.
    """

    def with_entropy(p: Any) -> np.ndarray:
        p = np.asarray(p, np.float64)
        if not (p >= 0).all():
            raise ValueError("entropy needs probabilities, but some are negative or NaN")
        return np.concatenate([p, special.entr(p).sum(-1, keepdims=True)], -1)

    means = mean(map(with_entropy, probabilities), weights)
    total, noise = special.entr(means[..., :-1]).sum(-1), means[..., -1]
    return Entropy(total, noise, np.maximum(total - noise, 0))


def error_moments(predictions: Any, targets: Any, weights: Any = None) -> tuple[float, float]:
    """v = E[eᵢ²] and c = E[eᵢ eⱼ], i ≠ j, for e = predictions [member, row, ...] - targets.

    Errors are summed over outputs, and averaged over members and over rows, which may have
    `weights`. c / v is their correlation. c is NaN for one member.
    Source: Goodfellow, Bengio and Courville 2016, section 7.11.
    """
    predictions, k = np.asarray(predictions), len(predictions)
    if np.shape(targets) != predictions.shape[1:]:
        raise ValueError(f"targets must have shape {predictions.shape[1:]}: {np.shape(targets)}")

    def squared(prediction: np.ndarray) -> float:
        errors = np.subtract(prediction, targets, dtype=np.float64).reshape(len(targets), -1)
        return float(np.average(np.square(errors).sum(1), weights=weights))

    v = float(np.mean([squared(prediction) for prediction in predictions]))
    return v, (k * squared(mean(predictions)) - v) / (k - 1) if k > 1 else np.nan


def expected_error(v: float, c: float, size: Any) -> Any:
    """v / k + (k - 1) c / k: the squared error of the mean of k = `size` members."""
    k = np.asarray(size)
    return np.where(k > 1, v / k + (k - 1) * c / k, v)


def calibration(predicted: Any, observed: Any, bins: int = 15, weights: Any = None) -> Calibration:
    """Σ_b n_b / n · |mean predicted - mean observed|, over bins that hold equally many predictions.

    Give class probabilities [row, class] with labels [row], to compare the top class's probability
    with how often it is right; or give any two arrays of one shape. Equal predictions share a bin.
    Sources: Guo et al. 2017; Nguyen and O'Connor 2015.
    """
    checks.count("bins", bins)
    predicted, observed = np.asarray(predicted, np.float64), np.asarray(observed)
    if observed.shape != predicted.shape:
        checks.label_per_row(predicted.shape, observed.shape)
        checks.labels(observed, predicted.shape[-1])
        predicted, observed = predicted.max(-1), predicted.argmax(-1) == observed
    weights = np.ones(len(predicted)) if weights is None else np.asarray(weights, np.float64)
    weights, predicted = np.repeat(weights, predicted[0].size), predicted.ravel()
    edges = np.quantile(predicted, np.arange(1, bins) / bins)
    place = np.unique(np.searchsorted(edges, predicted), return_inverse=True)[1]
    mass = np.bincount(place, weights)
    means = [np.bincount(place, weights * v) / mass for v in (predicted, observed.ravel())]
    table = pd.DataFrame({"rows": np.bincount(place), "predicted": means[0], "observed": means[1]})
    return Calibration(table, float(np.average(abs(means[0] - means[1]), weights=mass)))
