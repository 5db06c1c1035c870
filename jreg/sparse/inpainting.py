"""Filling in an image's missing pixels from sparse codes of the known ones."""

import math

import numpy as np
from jax.typing import ArrayLike

from jreg import checks
from jreg.sparse import inputs, patches
from jreg.sparse.dictionaries import dct
from jreg.sparse.images import Image
from jreg.sparse.orthogonal import omp

_ERROR = 0.015  # for each known pixel, as a share of the image's range


def inpaint(
    image: ArrayLike,
    mask: ArrayLike,
    *,
    patch_size: int = 8,
    dictionary: ArrayLike | None = None,
) -> np.ndarray:
    """Fill in the pixels where `mask` is false. They may hold anything, and the others are kept.

    Each patch, less its mean, is coded by `omp` on its known pixels, with up to one atom for every
    8 pixels. A pixel is the mean of its patches, weighted by (pixels known)² / (1 + atoms used).
    Holes wider than a patch are filled from the edge inwards.

    image [height, width] or [height, width, channel]; mask [height, width]; dictionary [atom,
    patch_size²], by default a `dct` of 4 atoms a pixel. Mairal, Elad and Sapiro (2008).
    """
    checks.count("patch_size", patch_size, least=2)
    damaged = Image(image, mask)
    shape = patches.windows(damaged.known, patch_size).shape[2:]
    size = math.prod(shape)
    atoms = dct(shape, 4 * size) if dictionary is None else inputs.dictionary(dictionary)
    if atoms.shape[1] != size:
        raise ValueError(f"patches of {shape} need atoms of {size} features, not {atoms.shape[1]}")
    most = min(max(size // 8, 1), len(atoms))

    def estimate(values: np.ndarray, seen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        count = seen.sum(1, values.dtype)
        means = (values * seen).sum(1, keepdims=True) / np.maximum(count, 1)[:, None]
        signals = (values - means) * (count < size)[:, None]  # whole patches need no code
        solution = omp(atoms, signals, most, error=_ERROR * np.sqrt(count), mask=seen)
        used = (np.asarray(solution.values) != 0).sum(1, values.dtype)
        return np.asarray(solution.decode(atoms)) + means, count**2 / (1 + used)

    def filled(plane: np.ndarray) -> np.ndarray:
        seen = damaged.known.copy()
        while not seen.all():
            near = _around(~seen, patch_size)
            views = (patches.windows(array[near], patch_size) for array in (plane, seen))
            total, weight = patches.overlay(estimate, *views)
            np.divide(total, weight, out=plane[near], where=~seen[near] & (weight > 0))
            seen[near] |= weight > 0
        return plane

    return damaged.restored(damaged.merged(list(map(filled, damaged.planes()))))


def _around(holes: np.ndarray, margin: int) -> slice:
    """The rows that patches over the `holes` can reach, in steps, so that programs are reused."""
    rows, step = np.flatnonzero(holes.any(1)).tolist(), 64
    first, last = max(rows[0] - margin, 0), rows[-1] + margin
    return slice(first - first % step, last + -last % step)
