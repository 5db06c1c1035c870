"""The gradient of `nn.max_pool`, for CPU.

It is compiled as a serial scatter, which takes most of the time of a
small CNN. Where windows don't overlap, it is a few comparisons instead.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_LARGEST_WINDOW = 16  # each place in a window is an operation to compile


def replacement(params: Mapping[str, Any]) -> Callable[..., jax.Array] | None:
    """What computes the same as a `select_and_scatter_add` with these parameters, if anything."""
    window = tuple(params["window_dimensions"])
    disjoint = window == tuple(params["window_strides"]) and not np.any(params["padding"])
    if not disjoint or params["select_prim"] is not lax.ge_p or math.prod(window) > _LARGEST_WINDOW:
        return None
    return functools.partial(_unpool, window)


def _unpool(window: tuple[int, ...], gradient: jax.Array, inputs: jax.Array) -> jax.Array:
    """Each window's gradient at its first largest input, and 0 elsewhere."""
    covered = np.multiply(gradient.shape, window).tolist()
    # Each axis is split in two: which window, then where within it.
    split = tuple(itertools.chain(*zip(gradient.shape, window, strict=True)))
    within = tuple(range(1, len(split), 2))
    blocks = inputs[*map(slice, covered)].reshape(split)
    corners = (itertools.chain(*((slice(None), i) for i in at)) for at in np.ndindex(window))
    largest, *others = (blocks[*corner] for corner in corners)
    winner = jnp.zeros(gradient.shape, jnp.int32)
    for place, value in enumerate(others, 1):
        winner, largest = jnp.where(value > largest, place, winner), jnp.maximum(value, largest)
    winner, gradient = lax.optimization_barrier((winner, gradient))
    strides = [math.prod(window[axis + 1 :]) for axis in range(len(window))]
    offsets = [lax.broadcasted_iota(jnp.int32, split, axis) for axis in within]
    won = jnp.expand_dims(winner, within) == sum(map(jnp.multiply, offsets, strides, strict=True))
    spread = jnp.where(won, jnp.expand_dims(gradient, within), 0).reshape(covered)
    return jnp.pad(spread, [(0, gap) for gap in np.subtract(inputs.shape, covered)])
