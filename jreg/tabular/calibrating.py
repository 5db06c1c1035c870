"""From members' predictions to calibrated ones, by what they predicted for held-out rows."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import optimize, special

from jreg import checks
from jreg.ensembles import combining

LEVELS = 1000  # a level is rounded up to a multiple of 1 / LEVELS
_PRIOR_ROWS = 3


class Pooled(NamedTuple):
    """An ensemble's predictions before calibration."""

    mean: np.ndarray  # [row, target, slot]
    spread: np.ndarray  # [row, target]: of the first slot, among members of one fold


def pool(teams: Iterable[tuple[Iterable[np.ndarray], Any]]) -> Pooled:
    """The weighted mean within each fold's team of members, and then the mean over the folds.

    A held-out row has one team and a new row has all, so only the spread within teams compares.
    """

    def with_square(own: np.ndarray) -> np.ndarray:
        return np.concatenate([own, np.square(own[..., :1], dtype=float)], -1)

    def with_spread(predictions: Iterable[np.ndarray], weights: Any) -> np.ndarray:
        means = combining.mean(map(with_square, predictions), weights)
        means[..., -1] = np.sqrt(np.maximum(means[..., -1] - means[..., 0] ** 2, 0))
        return means

    means = combining.mean(itertools.starmap(with_spread, teams))
    return Pooled(means[..., :-1], means[..., -1])


@dataclasses.dataclass
class Tempering:
    """p ∝ π · (q / π)^power, then (1 - floor) p + floor · π, for the classes' shares π.

    The floor is one row's worth of doubt. Source: Guo et al. 2017; Platt 1999.
    """

    power: float
    prior: list[float]
    floor: float

    @classmethod
    def of(cls, q: np.ndarray, y: np.ndarray, weight: np.ndarray, prior: np.ndarray) -> Self:
        floor, right = 1 / (len(y) + 2), (np.arange(len(y)), y.astype(int))
        evidence = _evidence(q, prior)

        def loss(log_power: float) -> float:
            log_p = special.log_softmax(np.log(prior) + np.exp(log_power) * evidence, 1)
            fit = np.average(-(1 - floor) * log_p[right] - floor * log_p @ prior, weights=weight)
            return fit + 2 * floor * log_power**2  # few rows are no reason for a large change

        found = optimize.minimize_scalar(loss, bounds=(-6, 2), options={"xatol": 1e-3})
        return cls(float(np.exp(found.x)), prior.tolist(), floor)

    def __call__(self, q: np.ndarray) -> np.ndarray:
        prior = np.array(self.prior)
        p = special.softmax(np.log(prior) + self.power * _evidence(q, prior), 1)
        return (1 - self.floor) * p + self.floor * prior


@dataclasses.dataclass
class Conformal:
    """Intervals ŷ ± k · σ, with σ = a + b · the predicted size of error + c · the members' spread.

    (a, b, c) maximise the Laplace likelihood of the n held-out errors. k is number ⌈(n + 1) level⌉
    of their sorted |error| / σ, or infinite if there is none. Source: Lei et al. 2018.
    """

    mix: list[float]
    factors: list[float]  # k for the levels 1 / LEVELS, 2 / LEVELS, ... that the rows can give

    @classmethod
    def of(
        cls, size: np.ndarray, spread: np.ndarray, error: np.ndarray, weight: np.ndarray
    ) -> Self:
        terms = np.stack([np.ones(len(size)), size, spread], 1)
        units = np.maximum(terms.mean(0), 1e-12)
        terms, error = terms / units, abs(error)
        relative = error / max(error.mean(), 1e-300)

        def loss(mix: np.ndarray) -> tuple[float, np.ndarray]:
            sigma, shares = terms @ mix, weight / weight.sum()
            slope = shares * (1 - relative / sigma) / sigma
            return shares @ (relative / sigma + np.log(sigma)), slope @ terms

        # Each term keeps a part, so that no width is 0 and none ignores its row.
        mix = optimize.minimize(loss, np.full(3, 1 / 3), jac=True, bounds=[(0.03, 10)] * 3).x
        scores = error / (terms @ mix)
        order = np.argsort(scores)
        new_row = weight @ weight / weight.sum()  # the weight to expect of it
        reached = np.cumsum(weight[order]) / (weight.sum() + new_row)
        places = np.searchsorted(reached, np.arange(1, LEVELS) / LEVELS - 1e-12)
        return cls((mix / units).tolist(), scores[order[places[places < len(order)]]].tolist())

    def __call__(self, size: np.ndarray, spread: np.ndarray, level: float) -> np.ndarray:
        """Half of each interval's width."""
        place = int(np.ceil(checked_level(level) * LEVELS - 1e-6)) - 1
        factor = self.factors[place] if place < len(self.factors) else np.inf
        return factor * (self.mix[0] + self.mix[1] * size + self.mix[2] * spread)


def checked_level(level: float) -> float:
    checks.non_negative("level", level)
    if not 1 / LEVELS <= level <= 1 - 1 / LEVELS:
        raise ValueError(f"level must be from 0.001 to 0.999, such as 0.9, not {level}")
    return level


def restored(fields: dict[str, Any]) -> Tempering | Conformal:
    return Tempering(**fields) if "power" in fields else Conformal(**fields)


def blend(predictions: np.ndarray, y: np.ndarray, weight: np.ndarray, classes: Any) -> np.ndarray:
    """The weights [setting] under which predictions [setting, row, target, slot] do best.

    They minimise the summed log loss, with an amount's errors taken as Gaussian, plus a Dirichlet
    prior that keeps them even until the rows say otherwise. Source: Wolpert 1992; Yao et al. 2018.
    """
    labelled = np.array(classes) > 0
    slots = np.where(labelled, y, 0).astype(int)[None, ..., None]
    given = np.take_along_axis(predictions, slots, -1)[..., 0].astype(float)
    shares = weight[:, None] / weight.sum()

    def loss(logits: np.ndarray) -> tuple[float, np.ndarray]:
        w = special.softmax(logits)
        mean = np.tensordot(w, given, 1)
        chance = np.where(labelled, mean, 1) + 1e-4
        variance = (shares * (mean - y) ** 2).sum(0) + 1e-12
        each = np.where(labelled, -(shares * np.log(chance)).sum(0), np.log(variance) / 2)
        slope = np.tensordot(given, shares * np.where(labelled, -1 / chance, (mean - y) / variance))
        slope -= _PRIOR_ROWS / len(y) / len(w) / w
        return each.sum() - _PRIOR_ROWS / len(y) * np.log(w).mean(), w * (slope - w @ slope)

    start = np.zeros(len(predictions))
    found = optimize.minimize(loss, start, jac=True, bounds=[(-10, 10)] * len(start), tol=1e-10)
    weights = special.softmax(found.x)
    weights[weights < 0.05 * weights.max()] = 0  # not worth their time in prediction
    return weights / weights.sum()


def _evidence(q: np.ndarray, prior: np.ndarray) -> np.ndarray:
    return np.log(q[:, : len(prior)] + 1e-30) - np.log(prior)
