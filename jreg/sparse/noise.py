"""How much white noise an image has."""

import math

import numpy as np
from jax.typing import ArrayLike

from jreg.sparse import patches
from jreg.sparse.images import Image

_PATCHES = 40_000
_PATCHES_PER_VALUE = 30  # fewer would spread the eigenvalues


def noise_level(image: ArrayLike) -> float:
    """The standard deviation of the white noise in an image [height, width] or [..., channel].

    Patches of a clean image span few directions, and noise fills the rest evenly. So σ² is the mean
    of the smallest eigenvalues of their covariance, as many as keep that mean at their median
    (Chen, Zhu and Heng 2015). Texture passes for noise, so this is repeated on the patches that
    vary no more than such noise could (Liu, Tanaka and Okutomi 2013).
    """
    noisy = Image(image)
    height, width, channels = noisy.pixels.shape
    size = int(np.clip(math.sqrt(height * width / channels / _PATCHES_PER_VALUE / 4), 2, 7))
    sample = patches.sample(patches.windows(noisy.pixels, size), _PATCHES, np.random.default_rng(0))
    values = sample.shape[1]
    if values == channels or len(sample) <= values:
        raise ValueError(f"{width}×{height} pixels are too few to tell their noise: give sigma")
    spreads = sample.reshape(len(sample), channels, -1).var(2, ddof=1).mean(1)

    def enough(chosen: np.ndarray) -> bool:
        return bool(chosen.sum() >= _PATCHES_PER_VALUE * values)

    # Clipped highlights, borders and fills have lost their noise.
    filled = (sample[:, 1:] == sample[:, :-1]).mean(1) > 0.9
    intact = ~filled & (((sample == 0) | (sample == 1)).mean(1) < 0.05)
    variance = _floor(sample[intact] if enough(intact) else sample)
    for _ in range(2):
        if enough(quiet := intact & (spreads < variance * (1 + 4 * math.sqrt(2 / values)))):
            variance = _floor(sample[quiet])
    return math.sqrt(variance) * noisy.scale


def _floor(sample: np.ndarray) -> float:
    spectrum = np.linalg.eigvalsh(np.cov(sample.T))
    while spectrum.mean() > np.median(spectrum):
        spectrum = spectrum[:-1]
    return max(float(spectrum.mean()), 0)
