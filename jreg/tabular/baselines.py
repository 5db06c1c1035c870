"""What a constant and a linear model predict for the same held-out rows."""

from typing import Any

import numpy as np
from scipy import optimize, sparse, special

from jreg.columns.schema import Layout
from jreg.tabular.held_out import HeldOut
from jreg.tabular.scores import errors

_STRENGTHS = [0.1, 3.0, 100.0]
_MOST_ROWS, _MOST_WORK = 100_000, 2e7  # the second is rows × inputs × classes


def constant(held: HeldOut, at: int) -> np.ndarray:
    """The training rows' mean of target number `at`, or their shares of its classes."""
    rows, classes = held.rows, held.rows.schema.targets[at].classes
    parts = []
    for fold, picked in enumerate(held.picked):
        own = held.folds.training(fold)
        y, weight = rows.y[own, at], rows.weight[own]
        if classes:
            counts = np.bincount(y.astype(int), weight, classes) + 1 / classes
        value = counts / counts.sum() if classes else np.average(y, weights=weight)
        parts.append(np.broadcast_to(value, (len(picked), *np.shape(value))))
    return np.concatenate(parts)


def linear(held: HeldOut, at: int) -> np.ndarray:
    """Ridge or logistic regression on the scaled and one-hot inputs.

    Its penalty is the best of a few on the first fold. It trains on a sample of a large table.
    """
    rows, target = held.rows, held.rows.schema.targets[at]
    most = int(np.clip(_MOST_WORK / rows.x.shape[1] / max(target.classes, 1), 5000, _MOST_ROWS))
    strengths, parts = _STRENGTHS, []
    for fold, picked in enumerate(held.picked):
        own = np.random.default_rng(0).permutation(held.folds.training(fold))[:most]
        x, new = (_design(rows.x[some], rows.schema.layout) for some in (own, picked))
        fits = {
            strength: fitted(x, rows.y[own, at], rows.weight[own], new, target.classes, strength)
            for strength in strengths
        }
        best = min(fits, key=lambda s: errors(fits[s], rows.y[picked, at]) @ rows.weight[picked])
        strengths = [best]
        parts.append(fits[best])
    return np.concatenate(parts)


def fitted(
    x: Any, y: np.ndarray, weight: np.ndarray, new: Any, classes: int, strength: float
) -> np.ndarray:
    """Predictions for `new` of the W and b that minimise Σ weight · loss + strength · |W|² / 2.

    The loss is half the squared error or, with `classes`, the log loss. Loading scikit-learn for
    this would add a tenth to the time that a small table takes.
    """
    mean, deviation = (0, 1) if classes else (y.mean(), y.std() or 1)
    goal = np.eye(classes)[y.astype(int)] if classes else ((y - mean) / deviation)[:, None]
    shares, strength = weight[:, None] / weight.sum(), strength / weight.sum()

    def outputs(flat: np.ndarray, x: Any) -> tuple[np.ndarray, np.ndarray]:
        w = flat.reshape(-1, goal.shape[1])
        return x @ w[1:] + w[0], w[1:]

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        z, w = outputs(flat, x)
        log_p = special.log_softmax(z, 1) if classes else z
        miss = (np.exp(log_p) if classes else z) - goal
        loss = np.sum(shares * (-goal * log_p if classes else miss**2 / 2))
        slope = np.vstack([(shares * miss).sum(0), x.T @ (shares * miss) + strength * w])
        return loss + strength * np.sum(w**2) / 2, slope.ravel()

    start, options = np.zeros((1 + x.shape[1]) * goal.shape[1]), {"maxiter": 300, "ftol": 1e-6}
    found = optimize.minimize(objective, start, method="L-BFGS-B", jac=True, options=options)
    z = outputs(found.x, new)[0]
    return special.softmax(z, 1) if classes else mean + deviation * z[:, 0]


def _design(x: np.ndarray, layout: Layout) -> Any:
    start = 2 * layout.amounts + layout.flags
    parts = [x[:, layout.amounts : start].astype(float)]
    for width, size in (*((1, levels) for levels in layout.levels), *layout.bags):
        tokens, start = x[:, start : start + width].astype(int), start + width
        row, place = np.nonzero(tokens >= 0)
        ones = np.ones(len(row))
        parts.append(sparse.csr_array((ones, (row, tokens[row, place])), (len(x), size)))
    return (
        sparse.hstack([sparse.csr_array(part) for part in parts], "csr") if parts[1:] else parts[0]
    )
