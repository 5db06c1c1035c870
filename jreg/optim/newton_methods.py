"""Newton's method, with the Hessian H or with its products. Both search along their direction."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.scipy.linalg import cho_solve

from jreg import checks
from jreg.optim import curvature
from jreg.optim.first_order import Number
from jreg.optim.line_search import Objective, searched


def newton(damping: Number = 1e-6) -> optax.GradientTransformationExtraArgs:
    """θ ← θ - α (H + λI)⁻¹ g, for at most 10,000 parameters of any shapes.

    λ is `damping`, or more where the matrix would not be positive definite, so saddles repel.
    Source: Nocedal and Wright 2006, section 3.4.
    """
    checks.non_negative("damping", damping)

    def direction(f: Objective, here: jax.Array, grad: jax.Array, last: Any) -> tuple[Any, Any]:
        identity = jnp.eye(len(here), dtype=here.dtype)
        damped = curvature.hessian(f, here) + damping * identity
        shift = _shift(jax.lax.stop_gradient(damped), last / 16)
        # Twice what is enough, or the step along the most negative direction could be huge.
        return cho_solve((jnp.linalg.cholesky(damped + 2 * shift * identity), True), grad), shift

    def remember(flat: jax.Array) -> jax.Array:
        curvature.check_dense("a dense Hessian", flat)
        return jnp.zeros((), flat.dtype)

    return searched(direction, remember)


def newton_cg(damping: Number = 0.0, iterations: int = 50) -> optax.GradientTransformationExtraArgs:
    """θ ← θ - α d, where conjugate gradients solve (H + λI) d = g, for parameters of any size.

    They stop at a residual of min(1/2, √‖g‖) · ‖g‖, at negative curvature, or after `iterations`
    Hessian-vector products. Source: Nocedal and Wright 2006, algorithm 7.1.
    """
    checks.non_negative("damping", damping)
    checks.count("iterations", iterations)

    def direction(f: Objective, here: jax.Array, grad: jax.Array, _: Any) -> tuple[jax.Array, Any]:
        product = jax.linearize(jax.grad(f), here)[1]
        solution = jax.lax.custom_linear_solve(
            lambda v: product(v) + damping * v,
            grad,
            lambda multiply, target: _conjugate_gradients(multiply, target, iterations),
            symmetric=True,
        )
        return solution, ()

    return searched(direction)


def _shift(matrix: jax.Array, guess: jax.Array) -> jax.Array:
    """The first τ of 0, guess, 4 · guess, ... that makes matrix + τI positive definite."""
    identity, precision = jnp.eye(len(matrix), dtype=matrix.dtype), jnp.finfo(matrix.dtype)
    size = jnp.maximum(jnp.abs(matrix).sum(1).max(), precision.eps)  # above every |eigenvalue|

    def indefinite(shift: jax.Array) -> jax.Array:
        pivots = jnp.diagonal(jnp.linalg.cholesky(matrix + shift * identity))
        return ~(pivots > 0).all() & (shift <= size) & jnp.isfinite(size)

    least = jnp.maximum(guess, precision.eps * size)
    return jax.lax.while_loop(indefinite, lambda shift: jnp.maximum(4 * shift, least), 0 * least)


class _Solve(NamedTuple):
    solution: jax.Array
    residual: jax.Array
    heading: jax.Array
    left: jax.Array  # iterations


def _conjugate_gradients(multiply: Objective, target: jax.Array, iterations: int) -> jax.Array:
    size = jnp.linalg.norm(target)
    enough = jnp.minimum(0.5, jnp.sqrt(size)) * size

    def advance(solve: _Solve) -> _Solve:
        product = multiply(solve.heading)
        squares, bend = jnp.vdot(solve.residual, solve.residual), jnp.vdot(solve.heading, product)
        # A first heading is the gradient, which is worth following whichever way the surface bends.
        usable = (bend > 0) | ((solve.left == iterations) & (bend < 0))
        length = jnp.where(usable, squares / jnp.abs(bend), 0)
        residual = solve.residual - length * product
        return _Solve(
            solve.solution + length * solve.heading,
            residual,
            residual + jnp.vdot(residual, residual) / squares * solve.heading,
            jnp.where(bend > 0, solve.left - 1, 0),
        )

    return jax.lax.while_loop(
        lambda solve: (solve.left > 0) & (jnp.linalg.norm(solve.residual) > enough),
        advance,
        _Solve(jnp.zeros_like(target), target, target, jnp.int32(iterations)),
    ).solution
