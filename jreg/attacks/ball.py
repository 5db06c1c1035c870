"""Where an attack may go: within a radius of each row, and within the bounds."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jreg.attacks import inputs
from jreg.numerics import normalized, widened


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ball:
    """Points are [row, feature], and the radius is [row, 1]."""

    center: jax.Array
    radius: jax.Array
    low: jax.Array
    high: jax.Array
    norm: str = dataclasses.field(metadata={"static": True})

    @classmethod
    def around(cls, center: jax.Array, radius: jax.Array, bounds: Any, norm: str) -> Ball:
        low, high = jnp.minimum(bounds[0][None], center), jnp.maximum(bounds[1][None], center)
        if norm == "inf":
            low = jnp.maximum(low, _shifted(center, -radius))
            high = jnp.minimum(high, _shifted(center, radius))
        return cls(center, radius, low, high, norm)

    def project(self, points: jax.Array) -> jax.Array:
        """Clipping comes first, so that no part of the radius is spent outside the bounds."""
        points = jnp.clip(points, self.low, self.high)
        if self.norm == "inf":
            return points
        unit, length = normalized(points - self.center)
        reach = self.radius * (1 - 8 * jnp.finfo(points.dtype).eps)
        pulled = jnp.clip(_shifted(self.center, reach * unit), self.low, self.high)
        return jnp.where(length[:, None] > self.radius, pulled, points)

    def step(self, points: jax.Array, gradient: jax.Array, size: jax.Array) -> jax.Array:
        return self.project(points + size * direction(gradient, self.norm))

    def random(self, keys: jax.Array) -> jax.Array:
        """A uniform draw from each row's ball, with a key for each. It may leave the bounds."""
        features, dtype = self.center.shape[1], self.center.dtype

        def draw(key: jax.Array) -> jax.Array:
            if self.norm == "inf":
                return jax.random.uniform(key, (features,), dtype, -1, 1)
            # A point on a sphere, less two of its coordinates (Voelker et al. 2017).
            return normalized(jax.random.normal(key, (features + 2,), dtype))[0][:features]

        return self.center + self.radius * jax.vmap(draw)(keys)


def direction(gradient: ArrayLike, norm: Any = "inf") -> jax.Array:
    """The steepest step of length 1 for each row of a gradient g [row, ...]: sign(g), or g / |g|.

    It is 0 where g is 0 or NaN. Source: Goodfellow, Shlens and Szegedy 2015.
    """
    gradient = widened(gradient)
    if inputs.norm(norm) == "inf":
        return jnp.where(gradient > 0, 1, jnp.where(gradient < 0, -1, jnp.zeros_like(gradient)))
    rows = jnp.nan_to_num(gradient, posinf=1e30, neginf=-1e30)
    flat = rows.reshape(len(rows), math.prod(rows.shape[1:]))
    return normalized(flat)[0].reshape(rows.shape)


def project(
    points: ArrayLike, x: ArrayLike, epsilon: ArrayLike, bounds: Any, norm: Any = "inf"
) -> jax.Array:
    """`points` [row, ...], clipped to the bounds and then drawn to within `epsilon` of `x`.

    A point that is within both already does not move.
    """
    threat, points = inputs.threat(x, epsilon, bounds, norm), widened(points)
    if points.shape != threat.shape:
        raise ValueError(f"points have shape {points.shape}, but x has {threat.shape}")
    ball = Ball.around(threat.x, threat.radius, threat.bounds, threat.norm)
    return ball.project(points.reshape(threat.x.shape)).reshape(threat.shape)


def _shifted(center: jax.Array, shift: jax.Array) -> jax.Array:
    """center + shift, rounded towards the center if it would otherwise go too far."""
    center, shift = jax.lax.stop_gradient((center, shift))
    moved = jax.lax.optimization_barrier(center + shift)  # or XLA may cancel the center
    return jnp.where(abs(moved - center) > abs(shift), jnp.nextafter(moved, center), moved)
