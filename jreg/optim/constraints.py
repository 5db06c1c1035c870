"""Transformations that follow the optimiser in a chain, and adjust where each step ends.

They act on the weights, or on the leaves that `mask` picks. Their `lr` is the optimiser's own.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jreg import checks, schedules, weights
from jreg.numerics import widened
from jreg.optim.first_order import Rate


def weight_decay(
    strength: ArrayLike, lr: Rate, *, mask: weights.Mask = None
) -> optax.GradientTransformation:
    """w ← w + step - lr · strength · w, for weights of any shape.

    `optax.chain(optim.adam(lr), optim.weight_decay(0.01, lr))` is AdamW.
    Source: Loshchilov and Hutter 2019.
    """
    checks.non_negative("weight_decay's strength", strength)
    return _adjusting(lambda path, w, step, rate: step - rate * strength * w, lr, mask)


def proximal_l1(
    strength: ArrayLike, lr: Rate, *, mask: weights.Mask = None
) -> optax.GradientTransformation:
    """w ← sign(v) · max(0, |v| - lr · strength), where v = w + step, for weights of any shape.

    Weights become exactly 0. After `sgd(lr)`, this minimises the objective plus strength · Σ |w|.
    Source: Parikh and Boyd 2014, section 7.1.
    """
    checks.non_negative("proximal_l1's strength", strength)

    def shrink(path: weights.Path, w: jax.Array, step: jax.Array, rate: jax.Array) -> jax.Array:
        new, threshold = w + step, rate * strength
        return jnp.where(jnp.abs(new) <= threshold, -w, step - threshold * jnp.sign(new))

    return _adjusting(shrink, lr, mask)


def max_norm(limit: ArrayLike, *, mask: weights.Mask = None) -> optax.GradientTransformation:
    """w ← w · min(1, limit / ‖w‖₂) after each step, where w is one unit's incoming weights.

    In a kernel [..., out], dense or convolutional, the norm is over every axis but the last. In
    an embedding [token, feature] it is over each token's vector. Use it as
    `optax.chain(optim.adam(lr), optim.max_norm(3.0))`. Source: Srivastava et al. 2014, 5.1.
    """
    checks.positive("max_norm's limit", limit)

    def project(path: weights.Path, w: jax.Array, step: jax.Array, rate: jax.Array) -> jax.Array:
        new = w + step
        squares = jnp.square(new).sum(weights.group_axes(path, w.ndim, "unit"), keepdims=True)
        outside = squares > jnp.square(limit)
        scale = jnp.where(outside, limit, 1) / jnp.sqrt(jnp.where(outside, squares, 1))
        return jnp.where(outside, new * scale - w, step)

    return _adjusting(project, 0.0, mask)


def _adjusting(
    adjust: Callable[..., jax.Array], lr: Rate, mask: weights.Mask
) -> optax.GradientTransformation:
    """Replace each chosen leaf's step with `adjust(path, w, step, rate)`."""
    schedule = schedules.as_schedule(lr)

    def init(params: Any) -> Any:
        count = jnp.zeros((), jnp.int32)
        return optax.ScaleByScheduleState(count) if callable(lr) else optax.EmptyState()

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        if params is None:
            raise ValueError("this needs the parameters: call update(grads, state, params)")
        rate = schedule(state.count) if callable(lr) else lr

        def adjust_leaf(path: weights.Path, chosen: bool, w: jax.Array, step: jax.Array) -> Any:
            return adjust(path, widened(w), step, rate).astype(step.dtype) if chosen else step

        updates = jax.tree.map_with_path(adjust_leaf, weights.chosen(params, mask), params, updates)
        return updates, jax.tree.map(optax.safe_increment, state)

    return optax.GradientTransformation(init, update)
