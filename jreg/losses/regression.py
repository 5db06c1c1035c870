"""Losses for real-valued targets."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jreg import checks
from jreg.losses.base import Loss, paired
from jreg.metrics import Metric
from jreg.numerics import magnitude, widened


def _squared(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    """Σ_j (o_j - t_j)², for outputs and targets [row, ...] of one shape; gives [row].

    [row, 1] and [row] count as one shape. Source: Hastie, Tibshirani and Friedman 2009, 10.6.
    """
    return jnp.square(_residuals(outputs, targets)).sum(-1)


def _absolute(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    """Σ_j |o_j - t_j|, with slope 0 at 0. The shapes and the source are those of `squared`."""
    return magnitude(_residuals(outputs, targets)).sum(-1)


def huber(delta: ArrayLike = 1.0) -> Loss:
    """Σ_j r_j² / 2 where |r_j| ≤ delta, and delta · (|r_j| - delta / 2) beyond, for r = o - t.

    The shapes are those of `squared`. Source: Huber 1964.
    """
    checks.positive("Huber's delta", delta)
    checks.non_negative("Huber's delta", delta)

    def loss(outputs: jax.Array, targets: jax.Array) -> jax.Array:
        return optax.huber_loss(_residuals(outputs, targets), delta=delta).sum(-1)

    return Loss(loss, metrics=errors())


def _gaussian(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    """Σ_j (log 2π + s_j + (t_j - μ_j)² · exp(-s_j)) / 2, for targets t [row, k]; gives [row].

    The outputs [row, 2k] are the k means μ, then the k log variances s. The link gives the means.
    Source: Nix and Weigend 1994.
    """
    means, log_variances = _halves(outputs)
    scaled = jnp.square(_residuals(means, targets)) * jnp.exp(-log_variances)
    return (math.log(2 * math.pi) + log_variances + scaled).sum(-1) / 2


def gaussian_moments(outputs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The means μ and the variances exp(s), each [..., k], in the outputs [..., 2k] of `gaussian`.

    Source: Nix and Weigend 1994.
    """
    means, log_variances = _halves(outputs)
    return means, jnp.exp(log_variances)


def errors(link: Callable[[jax.Array], jax.Array] | None = None) -> dict[str, Metric]:
    """The squared and absolute errors of the outputs, or of the predictions that `link` gives."""
    return {"mse": Metric(_squared, False, link), "mae": Metric(_absolute, False, link)}


def _halves(outputs: jax.Array) -> list[jax.Array]:
    outputs = widened(outputs)
    if outputs.ndim < 2 or outputs.shape[-1] % 2:
        raise ValueError(
            "the Gaussian loss needs two outputs per target, a mean and a log variance, "
            f"but the outputs have shape {outputs.shape}"
        )
    return jnp.split(outputs, 2, axis=-1)


def _means(outputs: jax.Array) -> jax.Array:
    return _halves(outputs)[0]


def _residuals(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    return jnp.subtract(*paired(outputs, targets))


squared = Loss(_squared, metrics=errors())
absolute = Loss(_absolute, metrics=errors())
gaussian = Loss(_gaussian, _means, metrics=errors(_means))
