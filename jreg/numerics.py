"""Arithmetic that is safe in half precision and at singular points, in both modes of autodiff."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def widened(values: Any) -> jax.Array:
    """`values` as floats of at least 32 bits."""
    values = jnp.asarray(values)
    return values.astype(jnp.promote_types(values.dtype, jnp.float32))


def with_full_precision[**P, Result](function: Callable[P, Result]) -> Callable[P, Result]:
    """`function` with float32 matrix products. By default, accelerators keep 10 bits or fewer."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> Result:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return wrapped


def magnitude(values: jax.Array) -> jax.Array:
    """|values|, with slope 0 at 0, where JAX's own has slope 1."""
    return values * jnp.sign(values)


def safe_sqrt(values: jax.Array) -> jax.Array:
    """√values, with slope 0 at 0."""
    return jnp.where(values == 0, 0, jnp.sqrt(jnp.where(values == 0, 1, values)))


def safe_log(probabilities: jax.Array) -> jax.Array:
    """log p, finite even where p has rounded to 0."""
    return jnp.log(jnp.maximum(probabilities, jnp.finfo(probabilities.dtype).tiny))


def safe_ratio(top: jax.Array, bottom: jax.Array) -> jax.Array:
    """top / bottom, or 0 where the bottom is 0."""
    return jnp.where(bottom == 0, 0, top / jnp.where(bottom == 0, 1, bottom))


def normalized(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The rows at unit length, and their lengths. No square overflows, and zeros stay zeros."""
    peak = abs(rows).max(-1, keepdims=True)
    scaled = rows * inverse(peak)
    lengths = jnp.linalg.norm(scaled, axis=-1, keepdims=True)
    return scaled * inverse(lengths), (peak * lengths)[..., 0]


def inverse(values: jax.Array) -> jax.Array:
    """1 / values, or 0 for 0."""
    return safe_ratio(jnp.ones_like(values), values)
