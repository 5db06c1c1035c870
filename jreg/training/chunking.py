"""Running a function of a fixed number of rows on any number, in bounded memory."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jreg import blocks, parallel
from jreg.training import tracing

_MOST_CHUNKS, _MOST_ELEMENTS = 32, 1 << 22  # in one call, which is padded to its full size
_MAX_ACCELERATOR_CHUNKS = 256
_GROUP = 32  # members in one call


def on_any_rows(
    function: Callable[..., jax.Array], fixed: tuple[Any, ...], *chunks: Any
) -> Callable[..., np.ndarray]:
    """Extend `function(index, *fixed, *chunks)`, for chunk number `index`, to `(*fixed, *arrays)`.

    `fixed` and `chunks` give the arguments' shapes. Rows that fit in one chunk have a program
    of their own, which spares a small call the padding.
    """
    chunk, like = chunks[0].shape[0], jax.eval_shape(function, np.int32(0), *fixed, *chunks)
    largest = max(array.size for array in (like, *chunks))
    max_chunks = _MOST_CHUNKS if parallel.on_cpu() else _MAX_ACCELERATOR_CHUNKS
    per_call = min(max(_MOST_ELEMENTS // largest, 1), max_chunks)
    block, zero = chunk * per_call, np.int32(0)

    def run_block(fixed: Any, first: jax.Array, count: jax.Array, parts: Any) -> jax.Array:
        def one(i: jax.Array) -> jax.Array:
            return function(first + i, *fixed, *(part[i] for part in parts))

        if not parallel.on_cpu():
            return jax.vmap(one)(jnp.arange(per_call))
        empty = jnp.zeros((per_call, *like.shape), like.dtype)
        return jax.lax.fori_loop(0, count, lambda i, done: done.at[i].set(one(i)), empty)

    def run_chunk(fixed: Any, chunks: Any) -> jax.Array:
        return function(jnp.int32(0), *fixed, *chunks)

    def padded(rows: np.ndarray, size: int) -> np.ndarray:
        return blocks.padded(np.asarray(rows), size)  # which reads those that are streamed

    stacked = tracing.stacked(list(chunks), per_call)
    on_block = functools.cache(lambda: tracing.lower(run_block, fixed, zero, zero, stacked))
    on_chunk = functools.cache(lambda: tracing.lower(run_chunk, fixed, list(chunks)))

    def run(*arguments: Any) -> np.ndarray:
        given, arrays = arguments[: len(fixed)], arguments[len(fixed) :]
        if (count := len(arrays[0])) <= chunk:
            return np.array(on_chunk()(given, [padded(array, chunk) for array in arrays]))[:count]
        given, results = jax.device_put(given), []
        for start in range(0, count, block):
            rows = min(block, count - start)
            parts = [padded(array[start : start + block], block) for array in arrays]
            parts = [part.reshape(per_call, chunk, *part.shape[1:]) for part in parts]
            result = on_block()(given, np.int32(start // chunk), np.int32(-(-rows // chunk)), parts)
            results.append(np.asarray(result).reshape(block, *result.shape[2:])[:rows])
        return np.concatenate(results)

    return run


def map_chunks(function: tracing.Frozen, fixed: tuple[Any, ...], *arrays: Any) -> jax.Array:
    """`function(*fixed, *chunks)` on arrays of any number of rows, in pure, differentiable JAX."""
    row_count, chunk = len(arrays[0]), function.arguments[-1].shape[0]
    apply = functools.partial(function.call_differentiably, *fixed)
    if row_count == chunk:
        return apply(*arrays)
    rows = np.minimum(np.arange(-(-row_count // chunk) * chunk), row_count - 1).reshape(-1, chunk)
    results = jax.vmap(apply)(*(jnp.asarray(array)[rows] for array in arrays))
    return results.reshape(-1, *results.shape[2:])[:row_count]


def on_any_members(
    function: Callable[..., jax.Array], own: tuple[Any, ...], chunk: Any
) -> Callable[[Sequence[Any], np.ndarray], Iterator[np.ndarray]]:
    """Extend `function(0, *own, chunk)` to `(each member's own, rows)`, for a chunk or less.

    Small members take less time than a call does, so many of them share one.
    """
    zero, like = np.int32(0), jax.eval_shape(function, np.int32(0), *own, chunk)

    def run_group(count: jax.Array, group: Any, rows: jax.Array) -> jax.Array:
        def add(i: jax.Array, done: jax.Array) -> jax.Array:
            return done.at[i].set(function(zero, *jax.tree.map(lambda leaf: leaf[i], group), rows))

        return jax.lax.fori_loop(0, count, add, jnp.zeros((_GROUP, *like.shape), like.dtype))

    def stack(shape: Any, *leaves: Any) -> np.ndarray:
        whole = np.empty(shape.shape, shape.dtype)  # the spare places are never read
        whole[: len(leaves)] = leaves
        return whole

    shapes = tracing.stacked(own, _GROUP)
    program = tracing.lower(run_group, zero, shapes, chunk)

    def run(members: Sequence[Any], rows: np.ndarray) -> Iterator[np.ndarray]:
        whole = blocks.padded(np.asarray(rows), chunk.shape[0])
        for group in itertools.batched(members, _GROUP, strict=False):
            found = program(np.int32(len(group)), jax.tree.map(stack, shapes, *group), whole)
            yield from np.asarray(found)[: len(group), : len(rows)].copy()

    return run
