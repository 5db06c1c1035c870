"""A dictionary's atoms, side by side."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jreg.plots import style
from jreg.sparse import inputs


def atoms(dictionary: Any, ax: Axes | None = None, *, shape: tuple[int, ...] | None = None) -> Axes:
    """The atoms [atom, feature] in reading order, each scaled to its own largest value.

    They are pictures, with grey for 0, if their `shape` is (height, width) or (height, width, 3),
    and curves if it is (feature,). By default they are square pictures if they can be.
    """
    values = np.asarray(inputs.dictionary(dictionary), float)
    (count, features), side = values.shape, math.isqrt(values.shape[1])
    shape = tuple(shape or ((side, side) if side**2 == features else (features,)))
    if math.prod(shape) != features or shape[2:] not in ((), (3,)):
        raise ValueError(f"atoms of {features} features cannot be drawn in the shape {shape}")
    peaks = abs(values).max(1, keepdims=True)
    values = values / np.where(peaks, peaks, 1)
    columns = math.ceil(math.sqrt(count))
    rows, ax = math.ceil(count / columns), style.axes(ax)
    ax.set_axis_off()
    cells = np.pad((values + 1) / 2, ((0, rows * columns - count), (0, 0)), constant_values=np.nan)
    style.mosaic(ax, cells.reshape(rows, columns, features), shape)
    return ax
