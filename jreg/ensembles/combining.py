"""From members' predictions to one.

`predictions` is a NumPy or JAX array [member, row, ...], or yields one member's at a time, so that
memory doesn't grow with their number. `weights` has a number for each, and defaults to ones.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jreg import checks


def total(predictions: Iterable[Any], weights: Any = None) -> Any:
    """Σ wᵢ pᵢ: [row, ...]."""
    return _sums(predictions, weights, lambda p: [p])[0][0]


def mean(predictions: Iterable[Any], weights: Any = None) -> Any:
    """Σ wᵢ pᵢ / Σ wᵢ: [row, ...]. Source: Breiman 1996."""
    (summed,), weight = _sums(predictions, weights, lambda p: [p])
    return summed / weight


def vote(predictions: Iterable[Any], weights: Any = None) -> Any:
    """Each class's share of the votes, Σ wᵢ [argmax pᵢ = j] / Σ wᵢ: [row, class].

    Of tied classes, the one with the largest mean prediction is raised by a rounding error, so that
    `argmax` finds it. Source: Hansen and Salamon 1990.
    """
    (votes, summed), weight = _sums(predictions, weights, lambda p: [ballot(p), p])
    tied = votes == votes.max(-1, keepdims=True)
    winner = ballot(summed.__array_namespace__().where(tied, summed, -np.inf))
    return votes / weight * (1 + 2.0**-22 * (tied.sum(-1, keepdims=True) > 1) * winner)


def ballot(prediction: Any) -> Any:
    """1 for the largest on the last axis, and 0 for the rest. NaN stays NaN."""
    chosen = prediction.argmax(-1)[..., None] == np.arange(prediction.shape[-1])
    xp = prediction.__array_namespace__()
    return xp.where(xp.isnan(prediction), prediction, chosen)


def greedy(predictions: Any, loss: Callable[[jax.Array], jax.Array], steps: int = 32) -> jax.Array:
    """Weights [member] from adding, `steps` times, the member that most lowers `loss(mean)`.

    A member may be added again. The weights are those of the best step, so on these rows their mean
    is no worse than any one member. Source: Caruana et al. 2004.
    """
    checks.count("steps", steps)
    predictions = jnp.asarray(predictions)

    def add(summed: jax.Array, size: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        losses = jax.lax.map(lambda one: loss((summed + one) / size), predictions)
        losses = jnp.where(jnp.isnan(losses), jnp.inf, losses)
        best = losses.argmin()
        return summed + predictions[best], (best, losses[best])

    sizes = jnp.arange(1, steps + 1, dtype=predictions.dtype)
    chosen, losses = jax.lax.scan(add, jnp.zeros_like(predictions[0]), sizes)[1]
    size = sizes[losses.argmin()]
    return jnp.bincount(chosen, (sizes <= size) / size, length=len(predictions))


def _sums(
    predictions: Iterable[Any], weights: Any, terms: Callable[[Any], list[Any]]
) -> tuple[list[Any], Any]:
    """The weighted sums of each member's `terms`, in float64 for NumPy, and the total weight."""
    if isinstance(predictions, jax.Array):  # one product, where a loop would be unrolled
        shares = jnp.ones(len(predictions)) if weights is None else jnp.asarray(weights, float)
        product = functools.partial(jnp.tensordot, shares, axes=1, precision="highest")
        return list(map(product, terms(predictions))), shares.sum()
    each: Iterator[Any] = itertools.repeat(1.0) if weights is None else iter(weights)
    sums: list[Any] = []
    weight = 0.0
    for prediction, own in zip(predictions, each, strict=weights is not None):
        if not sums:
            sums = [np.float64(1) * own * term for term in terms(prediction)]
        else:
            for index, term in enumerate(terms(prediction)):
                sums[index] += term if weights is None else own * term
        weight += own
    if not sums:
        raise ValueError("there are no predictions to combine")
    return sums, weight
