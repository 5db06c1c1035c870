"""Checking what an attack is given: shapes always, and values if they are concrete."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jreg import arrays, checks


class Threat(NamedTuple):
    x: Any  # [row, feature], as floats
    shape: tuple[int, ...]  # as it was given
    radius: Any  # [row, 1]
    bounds: tuple[Any, Any]  # [feature] each
    norm: str


def threat(x: Any, epsilon: Any, bounds: Any, name: Any) -> Threat:
    x = arrays.floats("x", x)
    if x.ndim < 2 or not x.size:
        raise ValueError(f"x must be a batch [row, ...] of one or more rows, not shape {x.shape}")
    flat, limits = x.reshape(len(x), -1), box(bounds, x.shape[1:], x.dtype)
    if not any(map(checks.is_traced, (flat, *limits))):
        inside(flat, *limits)
    return Threat(flat, x.shape, lengths("epsilon", epsilon, flat), limits, norm(name))


def norm(name: Any) -> str:
    spelt = {"inf": "inf", "linf": "inf", "2": "2", "2.0": "2", "l2": "2"}.get(str(name).lower())
    if spelt is None:
        raise ValueError(f'norm must be "inf" or "2", not {name!r}')
    return spelt


def pair(bounds: Any) -> Any:
    if not hasattr(bounds, "__len__") or len(bounds) != 2:
        raise ValueError(
            f"bounds must be (low, high), in the inputs' units, not {bounds!r}: "
            "(-inf, inf) says that there are none"
        )
    return bounds


def box(bounds: Any, shape: tuple[int, ...], dtype: Any) -> tuple[Any, Any]:
    """The least and the greatest value of each feature of a row of this shape, [feature]."""

    def spread(bound: Any) -> Any:
        xp: Any = jnp if checks.is_traced(bound) else np
        bound = xp.asarray(bound, dtype)
        if bound.shape == (math.prod(shape),):
            return bound
        try:
            return xp.broadcast_to(bound, shape).ravel()
        except ValueError:
            raise ValueError(f"bounds of shape {bound.shape} do not fit rows of {shape}") from None

    low, high = map(spread, pair(bounds))
    if not (checks.is_traced(low) or checks.is_traced(high) or (low <= high).all()):
        raise ValueError(f"bounds must be (low, high), with low at most high, not {bounds!r}")
    return low, high


def inside(x: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
    """Refuse rows [row, feature] that are not finite and within the bounds."""
    least, most = x.min(0), x.max(0)
    if (np.isfinite(least) & np.isfinite(most) & (low <= least) & (most <= high)).all():
        return
    row, feature = np.argwhere(~(np.isfinite(x) & (low <= x) & (x <= high)))[0]
    raise ValueError(
        f"row {row} of x has {x[row, feature]:.8g}, which is not a number within the bounds "
        f"{low[feature]:.8g} to {high[feature]:.8g}"
    )


def lengths(name: str, value: Any, x: Any) -> Any:
    """One length, or one for each row of x, as [row, 1]."""
    value = arrays.floats(name, value).astype(x.dtype)
    if value.shape not in ((), (len(x),)):
        raise ValueError(f"{name} must be one number, or one for each row, not shape {value.shape}")
    if checks.is_traced(value):
        return jnp.broadcast_to(value, len(x))[:, None]
    for extreme in (value.min(), value.max()):
        checks.non_negative(name, extreme)
    return np.broadcast_to(value, len(x))[:, None]


def targets(y: Any, rows: int) -> Any:
    y = y if checks.is_traced(y) else np.asarray(y)
    if y.dtype.kind in "OSUT":
        raise ValueError(f"y must hold the outputs' numbers, not {y.dtype}")
    if y.shape[:1] != (rows,):
        raise ValueError(f"y has shape {y.shape}, but x has {rows} rows")
    return y.astype(jax.dtypes.canonicalize_dtype(y.dtype))


def labels(y: Any) -> Any:
    """Labels [row], from those, a column of them, or probabilities [row, class]."""
    if y.ndim > 2:
        raise ValueError(f"y must have a label for each row, but has shape {y.shape}")
    if y.ndim == 1 or y.shape[1] == 1:
        return y.reshape(-1)
    checks.probabilities(y, sum_to_one=True)
    return y.argmax(1)
