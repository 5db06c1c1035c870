"""Compiled programs that score rows and add the scores up by block, so that no row's is kept."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jreg import keys, parallel
from jreg.training import tracing
from jreg.training.network import Network

_MAX_CHUNKS, _MAX_ELEMENTS = 128, 1 << 22  # of a slab


class Slab(NamedTuple):
    """Rows that are on the device together, padded to `get_slab_size`."""

    x: Any
    y: Any
    weight: Any
    block: Any
    first_chunk: Any  # its position among all the rows, for the keys of a random model


def get_slab_size(network: Network) -> int:
    inputs = network.forward(network.schema.x_dtype).arguments[-1]
    largest = max(inputs.size, network.outputs.size, network.predictions.size)
    return network.chunk * min(max(_MAX_ELEMENTS // largest, 1), _MAX_CHUNKS)


def get_member_program(network: Network, slab: Slab, block_count: int) -> tracing.Program:
    """`(floats, variables, slab, rows, row_count, total)` to `(sums, total)`.

    It scores the first `row_count` of `rows`, which index the slab. `sums` is [block, score], and
    the predictions are added to `total` [row, ...], which is used up.
    """
    forward, link = network.forward(slab.x.dtype), network.trace_link()
    score, examine = network.score(slab.y.dtype), network.examine(slab.x.dtype, slab.y.dtype)

    def score_member(
        floats: Any, variables: Any, slab: Slab, rows: Any, count: Any, total: Any
    ) -> Any:
        def score_chunk(index: jax.Array, own_rows: jax.Array) -> tuple[jax.Array, jax.Array]:
            x, y = (_take(array, own_rows) for array in (slab.x, slab.y))
            words = jax.random.key_data(keys.key(slab.first_chunk + index))
            outputs = forward(floats, variables, words, x)
            scores = (
                examine(floats, variables, words, x, y) if examine else score(floats, outputs, y)
            )
            return scores, link(floats, outputs).astype(total.dtype)

        return _sum_chunks(score_chunk, network.chunk, block_count, slab, rows, count, total)

    rows = jax.ShapeDtypeStruct(slab.weight.shape, np.int32)
    arguments = network.structure.floats, network.variables, slab, rows, np.int32(0)
    lower = functools.partial(
        tracing.lower, score_member, *arguments, get_total(network, slab), donate=(5,), crowded=True
    )
    key = get_member_program, forward, link, score, examine, tracing.signature(slab), block_count
    return tracing.remember(key, lower)


def get_ensemble_program(network: Network, slab: Slab, block_count: int) -> tracing.Program:
    """`(floats, slab, row_count, total, member_count)` to the sums of the mean prediction."""
    score = network.score(slab.y.dtype, linked=True)

    def score_ensemble(floats: Any, slab: Slab, count: Any, total: Any, member_count: Any) -> Any:
        def score_chunk(index: jax.Array, rows: jax.Array) -> tuple[jax.Array, None]:
            mean = (_take(total, rows) / member_count).astype(network.predictions.dtype)
            return score(floats, mean, _take(slab.y, rows)), None

        rows = jnp.arange(len(total), dtype=jnp.int32)
        return _sum_chunks(score_chunk, network.chunk, block_count, slab, rows, count, None)[0]

    arguments = network.structure.floats, slab, np.int32(0), get_total(network, slab), np.float32(0)
    lower = functools.partial(tracing.lower, score_ensemble, *arguments, crowded=True)
    return tracing.remember(
        (get_ensemble_program, score, tracing.signature(slab), block_count), lower
    )


def get_total(network: Network, slab: Slab) -> jax.ShapeDtypeStruct:
    """The shape of the sum of members' predictions on a slab."""
    dtype = jnp.promote_types(network.predictions.dtype, jnp.float32)
    return jax.ShapeDtypeStruct((*slab.weight.shape, *network.predictions.shape[1:]), dtype)


def _sum_chunks(
    score_chunk: Callable[..., Any],
    chunk: int,
    block_count: int,
    slab: Slab,
    rows: jax.Array,
    row_count: jax.Array,
    total: Any,
) -> tuple[jax.Array, Any]:
    def compute(index: jax.Array) -> tuple[jax.Array, jax.Array, Any]:
        positions = index * chunk + jnp.arange(chunk, dtype=jnp.int32)
        own_rows = _take(rows, jnp.minimum(positions, row_count - 1))
        scores, predictions = score_chunk(index, own_rows)
        weight = jnp.where(positions < row_count, _take(slab.weight, own_rows), 0)[:, None]
        return jnp.where(weight > 0, weight * scores, 0), _take(slab.block, own_rows), predictions

    def add_chunk(index: jax.Array, carry: Any) -> Any:
        (sums, total), (terms, blocks, predictions) = carry, compute(index)
        sums = sums.at[blocks].add(terms, mode="promise_in_bounds")
        return sums, None if total is None else total.at[index].add(predictions)

    sums = jnp.zeros((block_count, jax.eval_shape(compute, jnp.int32(0))[0].shape[1]), jnp.float32)
    chunked = None if total is None else total.reshape(-1, chunk, *total.shape[1:])
    if parallel.on_cpu():
        sums, chunked = jax.lax.fori_loop(0, -(-row_count // chunk), add_chunk, (sums, chunked))
    else:
        terms, blocks, predictions = jax.vmap(compute)(
            jnp.arange(len(rows) // chunk, dtype=jnp.int32)
        )
        sums, chunked = (
            sums.at[blocks].add(terms),
            None if chunked is None else chunked + predictions,
        )
    return sums, None if chunked is None else chunked.reshape(total.shape)


def _take(array: jax.Array, rows: jax.Array) -> jax.Array:
    return array.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)
