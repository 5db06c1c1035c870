"""Iterations on a block whose rows end at different times. Rows come first in every array."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jreg import blocks
from jreg.sparse import slots


def iterate[State](
    step: Callable[[State], tuple[State, jax.Array]], state: State, most: int, idle: bool = False
) -> tuple[State, jax.Array]:
    """Apply `step`, which also says which rows are done, until all are, or `most` times.

    A row that is done stays as it is, so its result doesn't depend on the others. If `step` is
    `idle` on such rows anyway, that costs nothing. Also gives which rows are done.
    """

    def advance(loop: tuple[Any, ...]) -> tuple[Any, ...]:
        steps, old, done = loop
        new, ends = step(old)
        return steps + 1, new if idle else blocks.where(done, old, new), done | ends

    start = 0, state, jnp.zeros(len(jax.tree.leaves(state)[0]), bool)
    return jax.lax.while_loop(lambda loop: (loop[0] < most) & ~loop[2].all(), advance, start)[1:]


def compact(codes: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The indices and values [slot, row] of at least the `count` largest of each row's `codes`."""
    indices = jax.lax.top_k(abs(codes), slots.rounded(count))[1].T
    return indices, slots.entries(codes, indices)
