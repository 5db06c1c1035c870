"""Convolution and 2×2 max-pooling as matrix products, for CPU.

XLA's CPU convolutions are slow to differentiate, and some ten times slower again inside a loop.
Here images are [height, width, channel, row], so every copy moves long runs of memory. Each
pooling window reads one 4×4 patch, and its four outputs come from products with that patch.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

# Winograd's F(2, 3): two outputs of a 3-tap filter in four multiplications (Lavin and Gray 2016).
_FILTER = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], np.float32)
_INPUT = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]], np.float32)
_OUTPUT = np.array([[1, 1, 1, 0], [0, 1, -1, -1]], np.float32)
# With fewer input channels, the transforms cost more than they save.
_WINOGRAD_CHANNELS = 8
# A patch's 16 pixels are listed block by block; these are their row-major places.
_PIXELS = np.arange(16).reshape(2, 2, 2, 2).transpose(0, 2, 1, 3).ravel()
_KEEP_WINNERS = jax.checkpoint_policies.save_only_these_names("winner")


def convolve_and_pool(images: jax.Array, kernel: jax.Array) -> jax.Array:
    """2×2 max-pooling of a zero-padded 3×3 convolution, as `nn.Conv` then `nn.max_pool`.

    images [height, width, in, row] and kernel [3, 3, in, out] give
    [height // 2, width // 2, out, row].
    """
    _, width, channels, rows = images.shape
    multiply = (_winograd if channels >= _WINOGRAD_CHANNELS else _direct)(kernel)

    # A strip of patches fits in cache, where rebuilding it costs less than keeping it would.
    @functools.partial(jax.checkpoint, prevent_cse=False, policy=_KEEP_WINNERS)
    def strip(halves: tuple[jax.Array, jax.Array]) -> jax.Array:
        patches = jnp.stack(lax.optimization_barrier(halves)).reshape(16, channels, -1)
        return _largest(multiply(patches).reshape(4, -1, width // 2, rows))

    halves = _half_patches(images)
    return lax.map(strip, (halves[:-1], halves[1:])).transpose(0, 2, 1, 3)


def _half_patches(images: jax.Array) -> jax.Array:
    """The 2×4 patches at stride 2, as [strip, pixel, channel, patch]."""
    height, width, channels, rows = images.shape
    down, across = height // 2 + 1, width // 2 + 1
    padded = jnp.pad(images, ((1, 1 - height % 2), (1, 1 - width % 2), (0, 0), (0, 0)))
    blocks = padded.reshape(down, 2, across, 2, channels, rows).transpose(0, 1, 3, 4, 2, 5)
    return jnp.stack([blocks[..., :-1, :], blocks[..., 1:, :]], 1).reshape(down, 8, channels, -1)


def _direct(kernel: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """Patches to windows in one product, with the kernel placed at each of four corners."""
    corners = [((i, 1 - i), (j, 1 - j), (0, 0), (0, 0)) for i in (0, 1) for j in (0, 1)]
    placed = jnp.concatenate([jnp.pad(kernel, corner) for corner in corners], axis=-1)
    blocks = placed.reshape(2, 2, 2, 2, *placed.shape[2:]).transpose(5, 0, 2, 1, 3, 4)
    # The barrier keeps the transpose out of the product, where it would select a slower routine.
    filters = lax.optimization_barrier(blocks.reshape(len(blocks), -1))
    return lambda patches: filters @ patches.reshape(-1, patches.shape[-1])


def _winograd(kernel: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """The same from a quarter of the multiplications."""
    filters = (np.kron(_FILTER, _FILTER) @ kernel.reshape(9, -1)).reshape(16, *kernel.shape[2:])
    filters = lax.optimization_barrier(filters.transpose(0, 2, 1))

    def multiply(patches: jax.Array) -> jax.Array:
        inputs = jnp.matmul(np.kron(_INPUT, _INPUT)[:, _PIXELS], patches.reshape(16, -1))
        products = filters @ inputs.reshape(patches.shape)
        return jnp.matmul(np.kron(_OUTPUT, _OUTPUT), products.reshape(16, -1))

    return multiply


@jax.custom_jvp
def _largest(values: jax.Array) -> jax.Array:
    """The maximum over the first axis, with a gradient that is one pass over memory."""
    return functools.reduce(jnp.maximum, list(values))


@_largest.defjvp
def _largest_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> Any:
    (values,), (tangent,) = primals, tangents
    largest = _largest(values)
    winner = jnp.zeros(largest.shape, jnp.int32)
    for index in reversed(range(len(values))):
        winner = jnp.where(values[index] == largest, index, winner)
    places = lax.broadcasted_iota(jnp.int32, values.shape, 0)
    return largest, jnp.where(checkpoint_name(winner, "winner")[None] == places, tangent, 0).sum(0)
