"""Methods that learn the curvature from each step s and the change y that it made to the gradient.

Both search along their direction. Where sᵀy < 0, y is mirrored along s, so they always descend.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jreg import checks
from jreg.numerics import safe_ratio
from jreg.optim import curvature
from jreg.optim.line_search import Objective, searched


class _Estimate(NamedTuple):
    inverse: jax.Array  # of the Hessian; 0 until a step has shown its scale
    params: jax.Array
    grad: jax.Array


def bfgs() -> optax.GradientTransformationExtraArgs:
    """θ ← θ - α B g; B ← (I - ρ s yᵀ) B (I - ρ y sᵀ) + ρ s sᵀ, with ρ = 1 / sᵀy.

    For at most 10,000 parameters of any shapes. B starts as I · sᵀy / yᵀy.
    Source: Nocedal and Wright 2006, algorithm 6.1.
    """

    def remember(flat: jax.Array) -> _Estimate:
        curvature.check_dense("BFGS's matrix", flat)
        return _Estimate(jnp.zeros((flat.size, flat.size), flat.dtype), flat, jnp.zeros_like(flat))

    def direction(
        f: Objective, here: jax.Array, grad: jax.Array, last: _Estimate
    ) -> tuple[jax.Array, _Estimate]:
        s = here - last.params
        y = _mirrored(grad - last.grad, s)
        # The update is the same for any multiple of the pair, so it is made with sᵀy = 1.
        scale = jax.lax.rsqrt(jnp.where(s @ y > 0, s @ y, jnp.inf))
        s, y = scale * s, scale * y
        first = jnp.where(last.inverse[0, 0] == 0, safe_ratio(s @ y, y @ y), 0)
        moved = last.inverse @ y + first * y
        half = (1 + y @ moved) / 2 * s - moved
        inverse = last.inverse + first * jnp.eye(len(s)) + jnp.outer(half, s) + jnp.outer(s, half)
        cautious = grad * jax.lax.rsqrt(jnp.maximum(grad @ grad, 1))
        ascent = jnp.where(inverse[0, 0] == 0, cautious, inverse @ grad)
        # An estimate that rounding has spoilt is begun again.
        sound = (ascent @ grad > 0) & jnp.isfinite(ascent @ grad)
        return ascent, _Estimate(jnp.where(sound, inverse, 0).astype(here.dtype), here, grad)

    return searched(direction, remember)


def lbfgs(memory: int = 10) -> optax.GradientTransformationExtraArgs:
    """θ ← θ - α B g, where B is what `bfgs` would make of the last `memory` steps.

    For parameters of any size. The direction is Optax's `scale_by_lbfgs`.
    Source: Liu and Nocedal 1989.
    """
    checks.count("memory", memory)
    two_loops = optax.scale_by_lbfgs(memory)

    def direction(f: Objective, here: jax.Array, grad: jax.Array, last: Any) -> tuple[Any, Any]:
        y = _mirrored(grad - last.updates, here - last.params)
        weights = jnp.where(jnp.isfinite(last.weights_memory), last.weights_memory, 0)
        return two_loops.update(grad, last._replace(updates=grad - y, weights_memory=weights), here)

    return searched(direction, two_loops.init)


def _mirrored(y: jax.Array, s: jax.Array) -> jax.Array:
    return y - 2 * safe_ratio(jnp.minimum(s @ y, 0), s @ s) * s
