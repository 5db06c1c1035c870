"""Masks, and the kinds of dropout that they make. Each example has a mask of its own."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jreg import checks, keys
from jreg.numerics import safe_sqrt, widened

_MASK_ELEMENTS = 1 << 20  # of DropConnect's masks at once


def mask(key: jax.Array, shape: tuple[int, ...], rate: ArrayLike) -> jax.Array:
    """Independent bools of the given shape, each true (kept) with probability 1 - rate.

    Source: Srivastava et al. 2014, section 4.
    """
    checks.fraction("a dropout rate", rate)
    # 24 bits convert to float32 exactly, so a rate of 0 keeps every unit.
    draws = jax.random.bits(keys.fast(key), shape, jnp.uint32) >> 8
    return draws.astype(jnp.int32) >= (jnp.asarray(rate, jnp.float32) * 2**24).astype(jnp.int32)


def inverted(key: jax.Array, x: jax.Array, rate: ArrayLike) -> jax.Array:
    """x · mask / (1 - rate), shaped as `x`.

    The expected value is x, so nothing is scaled at test time. Source: Srivastava et al. 2014,
    section 10.
    """
    return thinned(x, mask(key, x.shape, rate), rate)


def classic(key: jax.Array, x: jax.Array, rate: ArrayLike) -> jax.Array:
    """x · mask, shaped as `x`. At test time, use `scaled`. Source: Srivastava et al. 2014, 4."""
    return jnp.where(mask(key, x.shape, rate), x, 0)


def scaled(x: jax.Array, rate: ArrayLike) -> jax.Array:
    """x · (1 - rate), the expected value of `classic`. Source: Srivastava et al. 2014, 4."""
    checks.fraction("a dropout rate", rate)
    return x * jnp.asarray(1 - rate, jnp.result_type(x, 1.0))


def channel(key: jax.Array, x: jax.Array, rate: ArrayLike) -> jax.Array:
    """`inverted`, but with one draw for each row and channel of x [row, ..., channel].

    Source: Tompson et al. 2015.
    """
    return thinned(x, mask(key, channel_shape(x), rate), rate)


def gaussian(key: jax.Array, x: jax.Array, rate: ArrayLike) -> jax.Array:
    """x · (1 + ε √(rate / (1 - rate))), shaped as `x`, with ε standard normal.

    Its mean and variance are those of `inverted`. Source: Srivastava et al. 2014, section 10.
    """
    checks.fraction("a dropout rate", rate)
    spread = safe_sqrt(widened(rate) / (1 - rate))
    noise = jax.random.normal(keys.fast(key), x.shape, jnp.float32)
    return x * (1 + spread * noise).astype(jnp.result_type(x, 1.0))


def dropconnect(
    key: jax.Array, x: jax.Array, kernel: jax.Array, rate: ArrayLike, *, shared: bool = False
) -> jax.Array:
    """x · (kernel ∘ mask) / (1 - rate), for x [row, in] and a kernel [in, out]; gives [row, out].

    Each row masks the kernel anew, in bounded memory. If `shared`, one mask serves all rows, which
    is far quicker and regularises less. Source: Wan et al. 2013.
    """
    if x.ndim != 2 or kernel.ndim != 2 or x.shape[1] != kernel.shape[0]:
        raise ValueError(f"x must be [row, in] and kernel [in, out], not {x.shape}, {kernel.shape}")
    if shared:
        return x @ inverted(key, kernel, rate)

    @jax.checkpoint  # the gradient draws the masks again, and so keeps none
    def one_row(row: tuple[jax.Array, jax.Array]) -> jax.Array:
        return (row[1][:, None] * inverted(row[0], kernel, rate)).sum(0)

    rows = jax.random.split(keys.fast(key), len(x)), x
    return jax.lax.map(one_row, rows, batch_size=max(1, _MASK_ELEMENTS // kernel.size))


def thinned(x: jax.Array, kept: jax.Array, rate: ArrayLike) -> jax.Array:
    """x · kept / (1 - rate), for a mask that has been drawn already."""
    scale = 1 / (1 - jnp.asarray(rate, widened(x).dtype))
    return jnp.where(kept, x * scale.astype(jnp.result_type(x, 1.0)), 0)


def channel_shape(x: jax.Array) -> tuple[int, ...]:
    """The shape of the mask that `channel` draws."""
    if x.ndim < 2:
        raise ValueError(f"channel dropout needs x [row, ..., channel], not shape {x.shape}")
    return len(x), *[1] * (x.ndim - 2), x.shape[-1]
