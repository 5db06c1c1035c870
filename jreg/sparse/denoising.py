"""Denoising an image with a dictionary learned from its own patches."""

import math

import jax
import numpy as np
from jax.typing import ArrayLike

from jreg import checks
from jreg.sparse import encoding, k_svd, patches
from jreg.sparse.dictionaries import dct
from jreg.sparse.images import Image
from jreg.sparse.noise import noise_level

_TRAINING = 40_000  # patches


def denoise(
    image: ArrayLike,
    sigma: float | None = None,
    *,
    patch_size: int = 8,
    n_atoms: int = 256,
    iterations: int = 15,
    seed: int = 0,
) -> np.ndarray:
    """Remove white noise of standard deviation `sigma`, by default `noise_level(image)`.

    `ksvd` learns atoms from the noisy patches, starting from a `dct`. Each patch, less its mean, is
    coded by `omp` to an error of (√n + 1.2)σ for n pixels, which is 1.15σ a pixel at 8×8. A pixel
    is the mean of its patches' estimates and of itself, with a weight of 30/σ on a scale of 255.
    Colours are first rotated into brightness and differences, which share the dictionary.

    image [height, width] or [height, width, channel], on any scale. The result has that shape and
    scale, and is not clipped. Elad and Aharon (2006).
    """
    checks.count("patch_size", patch_size, least=2)
    checks.count("n_atoms", n_atoms)
    checks.count("iterations", iterations, least=0)
    noisy = Image(image)
    sigma = noise_level(image) if sigma is None else sigma
    checks.non_negative("sigma", sigma)
    if (sigma := float(sigma) / noisy.scale) == 0:
        return noisy.restored()
    views = [patches.windows(plane, patch_size) for plane in noisy.planes()]
    size = math.prod(views[0].shape[2:])
    coder = _Coder(views[0].shape[2:], n_atoms, (math.sqrt(size) + 1.2) * sigma)
    dictionary = coder.learn(views, iterations, seed)

    def estimate(values: np.ndarray) -> tuple[np.ndarray, None]:
        signals, means = _centred(values)
        clean, busy = np.repeat(means, size, 1), coder.busy(signals)
        if busy.any():
            clean[busy] = values[busy] - coder.residuals(dictionary, signals[busy])
        return clean, None

    mean = noisy.merged([np.divide(*patches.overlay(estimate, view)) for view in views])
    trust = 30 / (255 * sigma) * np.ptp(mean) / size
    return noisy.restored(mean + trust / (1 + trust) * (noisy.pixels - mean))


def _centred(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Patches [patch, pixel] without their means, and those means."""
    means = np.einsum("np->n", values)[:, None] / values.shape[1]
    return values - means, means


class _Coder:
    """OMP for patches of a `shape`, to an `error`, with one program for any number."""

    def __init__(self, shape: tuple[int, ...], n_atoms: int, error: float) -> None:
        self._start = jax.device_put(np.asarray(dct(shape, n_atoms), np.float32))
        count, self._error = min(max(math.prod(shape) // 2, 1), n_atoms), error
        self._method, self._settings = k_svd.ksvd_method(self._start.shape, count, error)

    def busy(self, signals: np.ndarray) -> np.ndarray:
        """Which signals need any atom. In most images, most don't."""
        return np.einsum("np,np->n", signals, signals) > self._error**2

    def residuals(self, dictionary: jax.Array, signals: np.ndarray) -> np.ndarray:
        coded = encoding.code(self._method, dictionary, signals, self._settings, usual=_TRAINING)
        return np.asarray(coded.residuals)

    def learn(self, views: list[np.ndarray], iterations: int, seed: int) -> jax.Array:
        """K-SVD on a sample of the busy patches."""
        rng = np.random.default_rng(seed)
        drawn = (_centred(patches.sample(view, 2 * _TRAINING, rng))[0] for view in views)
        signals = np.concatenate([some[self.busy(some)] for some in drawn])
        if not iterations or len(signals) < len(self._start):
            return self._start
        signals = signals[rng.permutation(len(signals))[:_TRAINING]]
        arguments = self._method, self._start, signals, self._settings, iterations
        return k_svd.learn(*arguments, usual=_TRAINING).dictionary
