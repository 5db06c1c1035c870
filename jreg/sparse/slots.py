"""Indexing and sums over a support, in the forms that XLA turns into vector code on a CPU.

A support is `indices` and `values` [slot, row]. Rows come last, where they fill the registers.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

AT_ONCE = 4
"""Slots are read this many at a time, so their number is a multiple of it."""

CHUNKS = 16
"""`strongest` cuts the atoms into this many chunks, so their number is a multiple of it."""


def rounded(count: int) -> int:
    """The number of slots that holds `count`."""
    return count + -count % AT_ONCE


def extent(occupied: jax.Array) -> jax.Array:
    """The number of slots up to the last that any row has `occupied`."""
    return (occupied * jnp.arange(1, len(occupied) + 1, dtype=jnp.int32)[:, None]).max()


def add_up(
    term: Callable[[jax.Array], jax.Array], count: jax.Array, start: jax.Array, first: int = 0
) -> jax.Array:
    """start + Σ term(slot), from the slot `first` to at least `count` slots.

    A reduction would cover every slot, and newer XLA hands it to a library that is slow on small
    arrays. The slots are a vector because a kernel that reads a scalar counter isn't vectorised.
    """

    def add(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        slots, total = carry
        return slots + AT_ONCE, sum(map(term, jnp.unstack(slots)), total)

    slots = jnp.arange(AT_ONCE, dtype=jnp.int32) + first
    return jax.lax.while_loop(lambda carry: carry[0][0] < count, add, (slots, start))[1]


def part(array: jax.Array, index: jax.Array | int, axis: int = 0) -> jax.Array:
    """`array` at one `index` of an axis."""
    return jax.lax.dynamic_index_in_dim(array, index, axis, False, allow_negative_indices=False)


def pick(table: jax.Array, indices: Any) -> jax.Array:
    """table[indices] with no test of the bounds, so that it fuses with what follows."""
    return table.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def entries(table: jax.Array, indices: jax.Array) -> jax.Array:
    """From each row of a table [row, atom], the entries at `indices` [..., row]."""
    return pick(table.ravel(), jnp.arange(len(table), dtype=jnp.int32) * table.shape[1] + indices)


def strongest(scores: jax.Array) -> jax.Array:
    """The first atom with the largest magnitude in each row of `scores`, up to rounding.

    XLA's argmax takes one element at a time. Magnitudes order as their bits do, so with a chunk's
    number in the last four bits, a plain maximum over the chunks does most of the work in vectors.
    """
    whole = jnp.iinfo(f"int{8 * scores.dtype.itemsize}")
    bits = scores.view(whole.dtype).reshape(len(scores), CHUNKS, -1)
    countdown = CHUNKS - 1 - jnp.arange(CHUNKS, dtype=whole.dtype)
    best = (bits & (whole.max - CHUNKS + 1) | countdown[:, None]).max(1)
    lane = jax.lax.argmax(best, 1, jnp.int32)
    chunk = ~entries(best, lane) & (CHUNKS - 1)
    return chunk.astype(jnp.int32) * best.shape[1] + lane
