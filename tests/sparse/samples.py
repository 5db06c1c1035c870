"""Problems of one shape, so that the tests share their compiled programs."""

import numpy as np

ATOMS, FEATURES, ROWS = 50, 20, 40


def unit(rows):
    return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32)


def planted(seed, rows, noise=0.0):
    """A dictionary, and signals of three of its atoms each (Aharon, Elad and Bruckstein 2006)."""
    rng = np.random.default_rng(seed)
    dictionary, codes = unit(rng.uniform(-1, 1, (ATOMS, FEATURES))), np.zeros((rows, ATOMS))
    for code in codes:
        code[rng.choice(ATOMS, 3, replace=False)] = rng.standard_normal(3)
    signals = codes @ dictionary
    signals += noise * signals.std() * rng.standard_normal(signals.shape)
    return dictionary, signals.astype(np.float32)


D, SPARSE = planted(0, ROWS)
X = np.random.default_rng(1).standard_normal((ROWS, FEATURES), np.float32)
LENGTHS = np.exp(np.random.default_rng(2).uniform(-1, 1, (ATOMS, 1))).astype(np.float32)


def embedded(atoms, signal):
    """A tiny problem in the usual shape, with zeros for the other atoms and features."""
    dictionary, signals = np.zeros_like(D), np.zeros_like(X)
    dictionary[: len(atoms), : len(signal)], signals[0, : len(signal)] = atoms, signal
    return dictionary, signals


def objective(dictionary, signals, codes, strength):
    codes = np.asarray(codes, float)
    return ((signals - codes @ dictionary) ** 2).sum(1) / 2 + strength * abs(codes).sum(1)
