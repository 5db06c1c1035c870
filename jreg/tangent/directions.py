"""Tangents from functions: of a transformation, and of what an encoder is sensitive to."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jreg import arrays, blocks, checks, keys
from jreg.closures import Closure
from jreg.numerics import normalized, safe_sqrt, widened, with_full_precision

_SPARE = 6  # directions beyond those wanted, which hasten the rest
_NOVEL = 1e-4  # the least share of a vector's length that must be new


class Singular(NamedTuple):
    vectors: jax.Array  # [row, count, ...], orthonormal; 0 beyond the Jacobian's rank
    values: jax.Array  # [row, count], falling


def of(transformation: Callable[..., jax.Array], x: ArrayLike, at: ArrayLike = 0.0) -> jax.Array:
    """∂ transformation(x, θ) / ∂θ at θ = `at`, by `jvp`: [row, parameter, ...].

    `at` is a number or a vector, at which the transformation leaves the batch x as it is.
    Source: Simard et al. 1992.
    """
    x, at = widened(x), widened(at)

    def along(direction: jax.Array) -> jax.Array:
        return jax.jvp(lambda theta: transformation(x, theta), (at,), (direction,))[1]

    basis = jnp.eye(at.size, dtype=at.dtype).reshape(-1, *at.shape)
    return jax.vmap(along, out_axes=1)(basis)


@jax.jit
def orthonormal(tangents: jax.Array) -> jax.Array:
    """Each row's tangents [row, tangent, ...] at unit length and at right angles, by Gram-Schmidt.

    One that is 0, or that the earlier ones span, becomes 0.
    """
    rows, count, *shape = tangents.shape
    unit = normalized(widened(tangents).reshape(rows, count, math.prod(shape)))[0]

    def add(index: jax.Array, basis: jax.Array) -> jax.Array:
        vector = unit[:, index, None]
        for _ in range(2):  # the second pass removes what rounding left
            vector -= ((basis * vector).sum(2, keepdims=True) * basis).sum(1, keepdims=True)
        vector, length = normalized(vector[:, 0])
        return basis.at[:, index].set(jnp.where(length[:, None] > _NOVEL, vector, 0))

    return jax.lax.fori_loop(0, count, add, jnp.zeros_like(unit)).reshape(tangents.shape)


def singular(
    key: Any, encode: Callable[[jax.Array], jax.Array], x: ArrayLike, count: int, steps: int = 8
) -> Singular:
    """For each row of x, the `count` leading right singular vectors of the Jacobian J of `encode`.

    They come from `steps` of subspace iteration, V ← orthonormal(JᵀJ V), so J is never formed.
    Sources: Rifai et al. 2011; Halko, Martinsson and Tropp 2011.
    """
    x = arrays.floats("x", x)
    if x.ndim < 2 or not x.size:
        raise ValueError(f"x must be a batch [row, ...] of one or more rows, not shape {x.shape}")
    arrays.finite("x", x)
    checks.count("count", count)
    checks.count("steps", steps)
    if count > (features := x[0].size):
        raise ValueError(f"count is {count}, but a row has only {features} features")
    start = jax.random.normal(
        keys.fast(key), (min(count + _SPARE, features), *x.shape[1:]), x.dtype
    )

    @with_full_precision
    def squared(rows: jax.Array, basis: jax.Array) -> jax.Array:
        push = jax.linearize(encode, rows)[1]
        pull = jax.linear_transpose(push, rows)
        return jax.vmap(lambda vector: pull(push(vector))[0], 1, 1)(basis)

    size = min(len(x), max(2**18 // start.size, 1))
    like = (jax.ShapeDtypeStruct((size, *shape), x.dtype) for shape in (x.shape[1:], start.shape))
    model = jax.device_put(Closure.trace(squared, *like))

    def solve(rows: jax.Array) -> Singular:
        return _iterated((count, steps), model, start, rows)

    return jax.device_put(blocks.mapped(solve, x, size, (model, start)))


@blocks.Compiled
@with_full_precision
def _iterated(sizes: tuple[int, int], squared: Closure, start: jax.Array, x: jax.Array) -> Singular:
    def step(_: Any, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        basis = orthonormal(state[1])
        return basis, squared(x, basis)

    count, steps = sizes
    first = jnp.broadcast_to(start, (len(x), *start.shape))
    state = jax.lax.fori_loop(0, steps + 1, step, (first, first))
    basis, image = (part.reshape(len(x), len(start), -1) for part in state)
    # One at a time: a batched LAPACK call waits for threads that other blocks are using.
    squares, mixes = jax.lax.map(jnp.linalg.eigh, basis @ image.mT)
    vectors = (mixes.mT[:, : -count - 1 : -1] @ basis).reshape(len(x), count, *x.shape[1:])
    return Singular(vectors, safe_sqrt(jnp.maximum(squares[:, : -count - 1 : -1], 0)))
