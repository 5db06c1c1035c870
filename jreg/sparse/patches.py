"""An image as overlapping patches, and back. All of it runs on the host."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jreg import parallel

_PATCHES_AT_ONCE = 32_768


def windows(image: np.ndarray, size: int) -> np.ndarray:
    """Every patch, as a view [top, left, ..., row, column]. None is larger than the image."""
    return sliding_window_view(image, [min(size, length) for length in image.shape[:2]], (0, 1))


def sample(view: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """`count` different patches [patch, value], or all if there are no more."""
    total = view.shape[0] * view.shape[1]
    places = np.sort(rng.choice(total, min(count, total), replace=False))
    return view[np.divmod(places, view.shape[1])].reshape(len(places), -1)


def overlay(
    estimate: Callable[..., tuple[np.ndarray, Any]], *views: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each pixel of a plane, the weighted sum of its patches' estimates, and of their weights.

    `estimate` takes patches [patch, pixel] from each of the `views`, and gives their estimates and
    weights [patch] or None. It gets strips of one size: memory is bounded, and it compiles once.
    """
    tops, lefts, height, width = views[0].shape
    rows = -(-tops // -(-tops * lefts // _PATCHES_AT_ONCE))

    def add_up(top: int) -> np.ndarray:
        first = min(top, tops - rows)  # the last strip starts early, and drops what it repeats
        values, weights = estimate(
            *(v[first : first + rows].reshape(rows * lefts, -1) for v in views)
        )
        weights = np.ones(len(values), values.dtype) if weights is None else weights
        weights = weights.reshape(rows, lefts)[top - first :]
        values = values.reshape(rows, lefts, height, width)[top - first :]
        sums = np.zeros((2, len(values) + height - 1, lefts + width - 1), values.dtype)
        for row, column in np.ndindex(height, width):
            total, weight = sums[:, row : row + len(values), column : column + lefts]
            total += weights * values[:, :, row, column]
            weight += weights
        return sums

    whole = np.zeros((2, tops + height - 1, lefts + width - 1), views[0].dtype)
    starts = range(0, tops, rows)
    for top, sums in zip(starts, parallel.spread(add_up, starts), strict=True):
        whole[:, top : top + sums.shape[1]] += sums
    return whole[0], whole[1]
