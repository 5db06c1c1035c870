"""The distance between two inputs that may each slide along its tangents."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jreg import arrays
from jreg.numerics import normalized
from jreg.tangent import images
from jreg.tangent.directions import orthonormal


def distance(
    a: ArrayLike,
    b: ArrayLike,
    sides: int = 2,
    *,
    smoothing: float = images.SMOOTHING,
    tangents: ArrayLike | None = None,
) -> jax.Array:
    """min |a + α Tₐ - b - β T_b| over α and β, for each pair of images: [row].

    Both are smoothed first. With one of the `sides`, only a slides, and with none this is the
    Euclidean distance. Given `tangents` [row, tangent, ...] take the place of Tₐ and T_b; a and b
    are then any rows, and are not smoothed. Source: Simard, LeCun and Denker 1993.
    """
    check_sides(sides)
    read: Any = images.checked if tangents is None else arrays.floats
    first, second = read("a", a), read("b", b)
    if first.shape != second.shape:
        raise ValueError(f"a has shape {first.shape}, but b has {second.shape}")
    gap = jnp.subtract(first, second)
    if tangents is None:
        gap = images.smoothed(gap, images.radius(smoothing))
        each = [images.vectors(side, smoothing) for side in (first, second)[:sides]]
        return _remainder(gap, jnp.concatenate(each or [jnp.zeros_like(gap)[:, None]], 1))
    given = arrays.floats("tangents", tangents)
    if given.shape[:1] + given.shape[2:] != gap.shape or not given.size:
        raise ValueError(f"tangents of shape {given.shape} do not fit rows of {gap.shape}")
    return _remainder(gap, given)


def check_sides(sides: Any) -> None:
    if not isinstance(sides, int) or sides not in (0, 1, 2):
        raise ValueError(f"sides must be 0, 1 or 2, not {sides!r}")


@jax.jit
def _remainder(gap: jax.Array, tangents: jax.Array) -> jax.Array:
    basis = jax.vmap(jax.vmap(jnp.ravel))(orthonormal(tangents))
    gap = jax.vmap(jnp.ravel)(gap)
    along = (basis * gap[:, None]).sum(2, keepdims=True)
    return normalized(gap - (along * basis).sum(1))[1]
