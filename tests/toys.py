"""Small data and recipes that many tests share, so that they share compiled programs too."""

from pathlib import Path

import chex
import flax.linen as nn
import numpy as np

import jreg
from jreg import losses, models, optim, penalties

ROOT = Path(__file__).parent.parent


def blobs(rows, seed=0):
    """Three overlapping classes in four dimensions."""
    rng = np.random.default_rng(seed)
    y = rng.integers(3, size=rows)
    return (rng.standard_normal((rows, 4)) + 2 * np.eye(3, 4)[y]).astype(np.float32), y


X, Y = blobs(100)
VALID = blobs(50, seed=1)
SETTING = {"lr": 0.01, "dropout": 0.2, "l2": 1e-4}


def mlp(h):
    return jreg.Recipe(
        model=models.MLP(hidden=(8,), outputs=3, dropout=h["dropout"]),
        loss=losses.cross_entropy,
        optimizer=optim.adam(h["lr"]),
        penalties=[penalties.l2(h["l2"])],
    )


def settings(**swept):
    return [SETTING | values for values in jreg.grid(**swept)]


def fit(members, recipe=mlp, x=X, y=Y, **options):
    return jreg.fit(recipe, members, x, y, **{"epochs": 3, "batch_size": 32} | options)


def fit_one(x=X, y=Y, options=None, **parts):
    """One member of a linear softmax model under SGD, with some of its parts replaced."""
    linear = models.MLP(hidden=(), outputs=3)
    parts = {"model": linear, "loss": losses.cross_entropy, "optimizer": optim.sgd(0.1)} | parts
    return fit(jreg.population(), lambda h: jreg.Recipe(**parts), x, y, **options or {})


class Normalized(nn.Module):
    """Stock Flax layers with state and randomness."""

    rate: float = 0.0
    momentum: float = 0.9

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=self.momentum)(x)
        x = nn.Dropout(self.rate, deterministic=not train)(nn.relu(nn.Dense(8)(x)))
        return nn.Dense(3)(x)


def assert_close(actual, expected, tolerance=2e-5):
    chex.assert_trees_all_close(actual, expected, rtol=tolerance, atol=tolerance)


def cross_entropy(logits, y):
    logits = np.asarray(logits, np.float64)
    return np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(y)), y]
