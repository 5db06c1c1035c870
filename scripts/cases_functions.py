"""The cases of `benchmark_all.py` for pure functions, and the estimators that wrap them."""

import functools
from collections.abc import Callable
from typing import Any

import benchmark_attacks
import benchmark_optimizers
import benchmark_softmax
import benchmark_sparse
import benchmark_subnetworks
import flax.linen as nn
import jax
import numpy as np
import optax
import shell_peers
import spams
from scipy import ndimage
from sklearn.datasets import load_sample_image
from timing import Contenders

from jreg import dropout, estimators, losses, models, optim, parallel, sparse, tangent

KEY = jax.random.key(0)


def masks(large: bool) -> Contenders:
    x = jax.random.normal(KEY, (3000, 700) if large else (48, 100))
    layer = nn.Dropout(0.3, deterministic=False)
    ours = jax.jit(lambda key, x: dropout.inverted(key, x, 0.3))
    theirs = jax.jit(lambda key, x: layer.apply({}, x, rng=key))
    return {"jreg": lambda: ours(KEY, x), "Flax": lambda: theirs(KEY, x)}


def adam(large: bool) -> Contenders:
    widths = (500, 700, 700, 20) if large else (30, 50, 5)
    both = {"jreg": optim.adam(1e-3), "Optax": optax.adam(1e-3)}
    return {name: benchmark_optimizers.steps(one, widths) for name, one in both.items()}


def softmax(large: bool) -> Contenders:
    classes, features, rows = (120_000, 96, 192) if large else (2000, 48, 48)
    x, y, counts = benchmark_softmax.problem(classes, features, rows)
    tree, full = losses.Tree.huffman(counts), optax.softmax_cross_entropy_with_integer_labels
    timed = functools.partial(benchmark_softmax.gradients, x=x, y=y)
    return {
        "jreg": timed(models.TreeOutput(tree.nodes), losses.hierarchical(tree)),
        "Optax's full softmax": timed(nn.Dense(classes), full),
    }


def subnetworks(large: bool) -> Contenders:
    widths, rows = ((300, 400, 200, 20), 1000) if large else ((12, 40, 3), 10)
    x = np.random.default_rng(0).standard_normal((rows, widths[0]), np.float32)
    return {
        "jreg": benchmark_subnetworks.with_jreg(widths, 0.1, x, 100),
        "PyTorch": benchmark_subnetworks.with_torch(widths, 0.1, x, 100, 1000),
    }


def _planted(large: bool) -> tuple[np.ndarray, np.ndarray, float]:
    features, atoms, rows = (100, 300, 60_000) if large else (36, 80, 300)
    return *benchmark_sparse.planted(features, atoms, rows), 0.8 / features**0.5


def coding(solver: str) -> Callable[[bool], Contenders]:
    return lambda large: benchmark_sparse.coders(*_planted(large))[solver]


def sparse_estimator(large: bool) -> Contenders:
    """Both learn for 100 batches, and then give dense codes."""
    atoms, x, strength = _planted(large)
    coder = estimators.SparseCoding(len(atoms), strength=strength, iterations=100)
    options = {"lambda1": strength, "numThreads": parallel.cores()}

    def with_spams() -> np.ndarray:
        batch = min(benchmark_sparse.BATCH_SIZE, len(x))
        found = spams.trainDL(
            x.T, K=len(atoms), batchsize=batch, iter=100, verbose=False, **options
        )
        return spams.lasso(x.T, D=found, **options).T.toarray()

    return {"jreg": lambda: coder.fit_transform(x), "SPAMS": with_spams}


def noisy_image(large: bool) -> np.ndarray:
    clean = load_sample_image("flower.jpg").mean(2)[np.s_[:] if large else np.s_[150:270, 250:390]]
    return (clean + 15 * np.random.default_rng(0).standard_normal(clean.shape)).astype(np.float32)


def denoising(large: bool) -> Contenders:
    image = noisy_image(large)
    return {
        "jreg": lambda: sparse.denoise(image, 15),
        "SPAMS": lambda: shell_peers.denoised(image, 15),
    }


def pgd(convolves: bool) -> Callable[[bool], Contenders]:
    def case(large: bool) -> Contenders:
        model = benchmark_attacks.Wong() if convolves else models.MLP(hidden=(200, 100), outputs=10)
        rows = benchmark_attacks.sample(model, (20, 20, 1), 1500 if large else 30)
        return benchmark_attacks.attackers(model, *rows)

    return case


def tangent_neighbours(large: bool) -> Contenders:
    """No library has this, so the peer is the same search in NumPy, given the smoothed tangents."""
    rows, side = (12_000, 20) if large else (600, 12)
    x = ndimage.gaussian_filter(
        np.random.default_rng(0).random((rows, side, side), "f4"), (0, 1, 1)
    )
    train, test = np.split(x, [rows * 11 // 12])
    flat = x.reshape(rows, -1)
    vectors = np.asarray(tangent.orthonormal(tangent.vectors(x))).reshape(rows, 7, -1)

    def with_numpy() -> Any:
        known, found = flat[: len(train)], []
        gaps = (known**2).sum(1) - 2 * flat[len(train) :] @ known.T
        for row, near in enumerate(gaps.argpartition(100)[:, :100], len(train)):
            both = np.concatenate(
                [vectors[near], np.broadcast_to(vectors[row], (100, 7, side**2))], 1
            )
            gap = (flat[near] - flat[row])[..., None]
            along = both @ gap
            slid = np.linalg.solve(both @ both.mT + 1e-6 * np.eye(14, dtype="f4"), along)
            found.append(near[((gap**2).sum((1, 2)) - (slid * along).sum((1, 2))).argmin()])
        return found

    classifier, labels = estimators.TangentNeighbors(), np.arange(len(train)) % 10
    return {"jreg": lambda: classifier.fit(train, labels).predict(test), "NumPy": with_numpy}


CASES = {
    "`dropout.inverted`": masks,
    "`optim.adam`": adam,
    "`losses.hierarchical`": softmax,
    "`subnetworks.sample`": subnetworks,
    "`sparse.omp`": coding("OMP"),
    "`sparse.lasso`": coding("lasso"),
    "`sparse.denoise`": denoising,
    "`attacks.pgd`, MLP": pgd(convolves=False),
    "`attacks.pgd`, CNN": pgd(convolves=True),
    "`SparseCoding`": sparse_estimator,
    "`TangentNeighbors`": tangent_neighbours,
}
