"""Penalties on how quickly a model changes around its inputs. Means over rows are weighted."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jreg import attacks, checks
from jreg.attacks import inputs
from jreg.attacks.subject import by_class
from jreg.defences.units import Units, checked_by
from jreg.numerics import magnitude, normalized, widened
from jreg.penalties.base import Penalty, extra, row_mean, scaled

_PROBE = 0.01  # of the radius: far enough to outlast rounding, and near enough to be linear


def input_gradient(strength: ArrayLike, *, power: int = 2) -> Penalty:
    """strength · mean_rows Σ |∂ loss / ∂ x|^power, for x as the model sees it, without dropout.

    With a `power` of 1 and a strength of ε, it is what an L∞ attack would add to first order.
    Sources: Drucker and LeCun 1992; Ross and Doshi-Velez 2018.
    """
    if power not in (1, 2):
        raise ValueError(f"power must be 1 or 2, not {power!r}")

    def terms(context: Any) -> Iterator[jax.Array]:
        x, y = widened(context.batch.x), context.batch.y
        slope = jax.grad(lambda x: context.loss(context.apply(x), y).sum())(x)
        yield row_mean(context, magnitude(slope) if power == 1 else slope**2)

    return scaled("input_gradient", strength, terms)


def virtual_adversarial(
    strength: ArrayLike,
    epsilon: ArrayLike,
    *,
    unlabelled: str | None = None,
    draws: int = 4,
    steps: int = 1,
    norm: Any = "2",
    scale: Any = None,
) -> Penalty:
    """strength · mean_rows KL(p(x) ‖ p(x + r)), for the r of length ε that changes p the most.

    p is the softmax of the outputs, and p(x) is held fixed. r comes from `steps` of power
    iteration, and needs no label. `unlabelled` names an entry of `extras` that `dealt` made: each
    row of a batch then brings so many `draws` from its share. Source: Miyato et al. 2019.
    """
    checks.non_negative("epsilon", epsilon)
    checks.count("draws", draws)
    checks.count("steps", steps)
    norm, units = inputs.norm(norm), Units(scale)

    def terms(context: Any) -> Iterator[jax.Array]:
        drawing, starting = jax.random.split(context.key)
        x = widened(units.raw(context.batch.x))
        rows, shape = len(x), x.shape[1:]
        if unlabelled is not None:
            pool = extra(context, unlabelled)
            chosen = jax.random.randint(drawing, (rows, draws), 0, pool.shape[1])
            drawn = pool[jnp.arange(rows)[:, None], chosen]
            x = jnp.concatenate([x[:, None], drawn], 1).reshape(-1, *shape)

        def log_p(x: jax.Array) -> jax.Array:
            outputs = widened(context.apply(units.scaled(x)))
            return jax.nn.log_softmax(by_class(outputs.reshape(len(x), -1), len(x)))

        fixed = jax.lax.stop_gradient(log_p(x))

        def divergence(shift: Any) -> jax.Array:
            return (jnp.exp(fixed) * (fixed - log_p(x + shift))).sum(1)

        slope = jax.random.normal(starting, x.shape, x.dtype)
        for _ in range(steps):
            probe = _PROBE * epsilon * normalized(slope.reshape(len(x), -1))[0].reshape(x.shape)
            slope = jax.lax.stop_gradient(jax.grad(lambda r: divergence(r).sum())(probe))
        each = divergence(epsilon * attacks.direction(slope, norm))
        yield row_mean(context, each.reshape(rows, -1).mean(1))

    def check(x: Any, y: Any, scale: Any) -> None:
        units.check("virtual_adversarial", x, scale)

    return checked_by(scaled("virtual_adversarial", strength, terms), "virtual_adversarial", check)


def dealt(unlabelled: Any, rows: int) -> np.ndarray:
    """Unlabelled raw rows [n, ...] dealt out among so many labelled `rows`: [row, share, ...].

    The first of them go round again, to make the shares equal.
    """
    checks.count("rows", rows)
    unlabelled = np.asarray(unlabelled)
    if unlabelled.ndim < 2 or not len(unlabelled):
        raise ValueError(f"unlabelled must be a batch [row, ...], not shape {unlabelled.shape}")
    places = np.arange(-(-len(unlabelled) // rows) * rows).reshape(-1, rows).T
    return unlabelled[places % len(unlabelled)]
