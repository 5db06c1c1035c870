"""Random keys that cost almost nothing to draw from, and a shuffle that needs no sort.

On CPU, JAX's default generator takes half the training time of a small network with dropout.
These keys work with `jax.random`, but each number is an integer hash of its position, which
XLA fuses into the operation that uses it. The hash is Wellons's `triple32`, with the two words
of the key added between its rounds. It is not cryptographic.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl
from jax.typing import ArrayLike

_GOLDEN = np.uint32(0x9E3779B9)
_SHUFFLE_ROUNDS = 32


def _hash(first: Any, second: Any, counter: Any) -> jax.Array:
    bits = counter + first
    bits = (bits ^ (bits >> 17)) * np.uint32(0xED5AD4BB) + second
    bits = (bits ^ (bits >> 11)) * np.uint32(0xAC4C1B51)
    bits = (bits ^ (bits >> 15)) * np.uint32(0x31848BAB)
    return bits ^ (bits >> 14)


def _derive(words: jax.Array, counter: jax.Array, purpose: int) -> jax.Array:
    """New keys [..., 2]. Each word of each depends on both words of the old key."""
    shape = (*counter.shape, 2)
    lane = jax.lax.broadcasted_iota(np.uint32, shape, counter.ndim) + np.uint32(2 * purpose)
    first, second = words[0] + lane * _GOLDEN, words[1] ^ (lane * _GOLDEN)
    return _hash(second, first, _hash(first, second, counter[..., None]))


def _positions(shape: tuple[int, ...]) -> jax.Array:
    return jax.lax.iota(np.uint32, math.prod(shape)).reshape(shape)


def _seed(seed: jax.Array) -> jax.Array:
    return _derive(jnp.full(2, _GOLDEN), seed.astype(np.uint32), 1)


def _split(words: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return _derive(words, _positions(shape), 2)


def _fold_in(words: jax.Array, data: ArrayLike) -> jax.Array:
    return _derive(words, jnp.asarray(data, np.uint32), 3)


def _bits(words: jax.Array, width: int, shape: tuple[int, ...]) -> jax.Array:
    bits = _hash(words[0], words[1], _positions(shape)).astype(f"uint{width}")
    if width == 64:
        return bits << 32 | _bits(_derive(words, jnp.uint32(0), 4), 32, shape).astype(bits.dtype)
    return bits


_IMPL: Any = define_prng_impl(
    key_shape=(2,),
    seed=_seed,
    split=_split,
    random_bits=_bits,
    fold_in=_fold_in,
    name="jreg_hash",
    tag="hash",
)


def key(seed: ArrayLike) -> jax.Array:
    """A hashing key from a 32-bit seed, for every `jax.random` function but `poisson`."""
    return jax.random.key(seed, impl=_IMPL)


def wrap(words: jax.Array) -> jax.Array:
    """The hashing key whose `jax.random.key_data` is `words`, two uint32."""
    return jax.random.wrap_key_data(words, impl=_IMPL)


def fast(any_key: jax.Array) -> jax.Array:
    """A hashing key that is a function of `any_key`, whatever its generator."""
    if any_key.dtype == jax.random.key_dtype(_IMPL):
        return any_key
    return wrap(jax.random.bits(any_key, (2,), np.uint32))


def shuffle(key: jax.Array, positions: jax.Array, size: ArrayLike) -> jax.Array:
    """Map `positions` through a random permutation of 0, ..., size - 1. `size` may be traced.

    Each round pairs p with (k - p) mod size for a random k, and swaps each pair on a coin toss:
    the swap-or-not shuffle (Hoang, Morris and Rogaway 2012). The result is shaped as `positions`.
    """
    size = jnp.asarray(size, np.uint32)
    draws = jax.random.bits(key, (_SHUFFLE_ROUNDS, 3), np.uint32)

    def swap(here: jax.Array, draw: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        pivot, words = draw
        there = jnp.where(here > pivot, pivot + size, pivot) - here
        toss = _hash(words[0], words[1], jnp.maximum(here, there)) >> 31
        return jnp.where(toss == 1, there, here), None

    return jax.lax.scan(swap, positions.astype(np.uint32), (draws[:, 0] % size, draws[:, 1:]))[0]


def is_key(array: Any) -> bool:
    """Whether an array, or its shape and dtype, is of typed random keys."""
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
