"""Averaging the predictions of the sub-networks that dropout trains, in bounded memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jreg import checks, keys
from jreg.metrics import Link
from jreg.numerics import safe_ratio, safe_sqrt, widened

MAX_UNITS = 24  # 17 million sub-networks


class Means(NamedTuple):
    """Means over sub-networks with outputs z and predictions link(z). Each is [row, output]."""

    arithmetic: jax.Array  # E link(z)
    geometric: jax.Array  # link(E z): for a softmax or a sigmoid, the normalised geometric mean
    std: jax.Array  # of link(z)


def sampled_means(
    key: jax.Array,
    apply: Callable[[jax.Array], jax.Array],
    count: int,
    *,
    link: Link = jax.nn.softmax,
    at_once: int = 16,
) -> Means:
    """The means over `count` random sub-networks, where `apply(key)` gives one's outputs.

    `at_once` of them share a `vmap`. Sub-network i has the key `fold_in(keys.fast(key), i)`.
    Source: Srivastava et al. 2014, section 7.5.
    """
    checks.count("count", count)
    key = keys.fast(key)
    return _means(lambda i: (apply(jax.random.fold_in(key, i)), 1.0), count, link, at_once)


def exact_means(
    apply: Callable[[Any], jax.Array],
    rates: Any,
    *,
    link: Link = jax.nn.softmax,
    at_once: int = 256,
) -> Means:
    """The means over all 2ⁿ sub-networks of n units, each weighted by its probability.

    `rates` is a tree of arrays that holds each unit's rate, and `apply(masks)` gives the outputs
    for a like tree of bools. Source: Goodfellow, Bengio and Courville 2016, section 7.12.
    """
    for leaf in jax.tree.leaves(rates):
        for rate in () if checks.is_traced(leaf) else np.unique(leaf):
            checks.fraction("a dropout rate", rate)
    flat, unravel = ravel_pytree(jax.tree.map(widened, rates))
    if flat.size > MAX_UNITS:
        raise ValueError(
            f"{flat.size:,} units have too many sub-networks to enumerate, as the limit is "
            f"{MAX_UNITS} units: sample them instead"
        )

    def subnetwork(index: jax.Array) -> tuple[jax.Array, jax.Array]:
        kept = ((index >> jnp.arange(flat.size)) & 1).astype(flat.dtype)
        masks = jax.tree.map(lambda leaf: leaf > 0, unravel(kept))
        return apply(masks), jnp.where(kept > 0, 1 - flat, flat).prod()

    return _means(subnetwork, 2**flat.size, link, at_once)


def _means(
    subnetwork: Callable[[jax.Array], tuple[jax.Array, Any]], count: int, link: Link, at_once: int
) -> Means:
    """`subnetwork(i)` gives the outputs and the weight of number i."""
    checks.count("at_once", at_once)
    rounds = -(-count // at_once)
    width = -(-count // rounds)

    def measure(index: jax.Array) -> tuple[jax.Array, ...]:
        outputs, weight = subnetwork(jnp.minimum(index, count - 1))
        outputs = widened(outputs)
        if link is jax.nn.softmax and outputs.shape[-1:] in ((), (1,)):
            raise ValueError(
                "the softmax of one output is always 1: pass your loss's link as link="
            )
        return jnp.where(index < count, weight, 0).astype(outputs.dtype), outputs, link(outputs)

    def merge(turn: jax.Array, so_far: Any) -> Any:
        """Running means, and the sum of squared gaps from the last (West 1979)."""
        total, mean_output, mean, squares = so_far
        indices = turn * width + jnp.arange(width, dtype=jnp.int32)
        weights, outputs, predictions = jax.vmap(measure)(indices)
        total += weights.sum()
        shares = safe_ratio(weights, total)
        new_mean = mean + _weighted(shares, predictions - mean[None])
        gaps = jnp.square(predictions - new_mean[None])
        squares += so_far[0] * jnp.square(new_mean - mean) + _weighted(weights, gaps)
        mean_output += _weighted(shares, outputs - mean_output[None])
        return total, mean_output, new_mean, squares

    total, output, prediction = map(jnp.zeros_like, jax.eval_shape(measure, jnp.int32(0)))
    start = total, output, prediction, prediction
    total, output, prediction, squares = jax.lax.fori_loop(0, rounds, merge, start)
    return Means(prediction, link(output), safe_sqrt(squares / total))


def _weighted(weights: jax.Array, values: jax.Array) -> jax.Array:
    return (jnp.expand_dims(weights, range(1, values.ndim)) * values).sum(0)
