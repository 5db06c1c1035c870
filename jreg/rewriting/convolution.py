"""Convolutions and their gradients, in the one form that XLA runs quickly on CPU.

Only images [row, ..., channel] with kernels [..., in, out] reach the fast routine. XLA transposes
others to that form, but not inside a loop, where they are some ten times slower.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_LONGEST_PATCH = 64
_LARGEST_WINDOW = 25  # each place in a window is an operation to compile


def replacement(params: Mapping[str, Any]) -> Callable[..., jax.Array] | None:
    """What computes the same as a `conv_general_dilated` with these parameters, if anything."""
    plain = params["feature_group_count"] == params["batch_group_count"] == 1
    if not plain or params["preferred_element_type"] or len(params["padding"]) not in (1, 2):
        return None
    return functools.partial(_reordered, params)


def _reordered(params: Mapping[str, Any], x: jax.Array, kernel: jax.Array) -> jax.Array:
    (row, channel, *space), (out, into, *window), result = params["dimension_numbers"]
    x, kernel = x.transpose(row, *space, channel), kernel.transpose(*window, into, out)
    strides, gaps = params["window_strides"], params["lhs_dilation"]
    convolve = functools.partial(_convolve, precision=params["precision"])
    if max(gaps) > 1 and max(*strides, *params["rhs_dilation"]) == 1:
        found = _by_phase(convolve, x, kernel, params["padding"], gaps)
    else:
        found = convolve(x, kernel, strides, params["padding"], gaps, params["rhs_dilation"])
    return found.transpose(np.argsort([result[0], *result[2:], result[1]]))


def _convolve(
    x: jax.Array,
    kernel: jax.Array,
    strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    gaps: Sequence[int],
    spacing: Sequence[int],
    precision: Any,
) -> jax.Array:
    """With few channels on one side, shifted copies and one matrix product are quickest."""
    *window, channels, outputs = kernel.shape
    edges = [(*ends, gap - 1) for ends, gap in zip(padding, gaps, strict=True)]
    padded = jax.eval_shape(lambda x: _padded(x, edges), x).shape[1:-1]
    sizes = (padded - np.multiply(np.subtract(window, 1), spacing) - 1) // strides + 1
    product = functools.partial(jnp.matmul, precision=precision)
    if outputs < channels and max(*strides, *gaps) == 1 and _few(window, outputs):
        flat = lax.optimization_barrier(jnp.moveaxis(kernel, -2, 0)).reshape(channels, -1)
        each = jnp.split(_padded(product(x, flat), edges), math.prod(window), -1)
        views = _views(window, spacing, sizes, strides)
        return functools.reduce(
            jnp.add, (part[view] for part, view in zip(each, views, strict=True))
        )
    if _few(window, channels):
        patches = _patches(_padded(x, edges), _views(window, spacing, sizes, strides))
        return product(patches.T, kernel.reshape(-1, outputs)).reshape(len(x), *sizes, outputs)
    if _few(sizes, len(x)):  # a kernel's gradient: the same patches, with the roles exchanged
        swapped = _padded(x.swapaxes(0, -1), edges)
        patches = _patches(swapped, _views(sizes, strides, window, spacing))
        found = product(patches, jnp.moveaxis(kernel, -2, 0).reshape(-1, outputs))
        return jnp.moveaxis(found.reshape(*sizes, len(x), outputs), -2, 0)
    space = "HW"[: len(window)]
    form = f"N{space}C", f"{space}IO", f"N{space}C"
    # The barriers keep the compiler from folding the transposes back in.
    x, kernel = lax.optimization_barrier((x, kernel))
    return lax.optimization_barrier(
        lax.conv_general_dilated(
            x, kernel, strides, padding, gaps, spacing, form, precision=precision
        )
    )


def _few(window: Any, channels: int) -> bool:
    return math.prod(window) <= min(_LARGEST_WINDOW, _LONGEST_PATCH / channels)


def _views(window: Any, spacing: Any, sizes: Any, strides: Any) -> list[tuple[slice, ...]]:
    """For each place in a window, the index of what it meets at all the `sizes` of positions."""
    reach = np.multiply(np.subtract(sizes, 1), strides) + 1
    starts = (np.multiply(place, spacing) for place in np.ndindex(*window))
    return [
        (slice(None), *map(slice, start, start + reach, strides, strict=True)) for start in starts
    ]


def _patches(x: jax.Array, views: Sequence[tuple[slice, ...]]) -> jax.Array:
    """[place × channel, row × position]."""
    planes = jnp.stack([jnp.moveaxis(x[view], -1, 0) for view in views])
    return planes.reshape(len(views) * x.shape[-1], -1)


def _by_phase(
    convolve: Any, x: jax.Array, kernel: jax.Array, padding: Any, gaps: Sequence[int]
) -> jax.Array:
    """A convolution of x spread out with zeros, as the gradient of a strided one is.

    Each output meets only one tap in every `gap`. So each phase of the taps makes channels of its
    own in an ordinary convolution, and those are then interleaved.
    """
    *window, channels, outputs = kernel.shape
    axes, taps = len(window), -(np.negative(window) // gaps)
    kernel = jnp.pad(kernel, [(extra, 0) for extra in taps * gaps - window] + [(0, 0)] * 2)
    kernel = kernel.reshape(*itertools.chain(*zip(taps, gaps, strict=True)), channels, outputs)
    along, phases = range(0, 2 * axes, 2), range(1, 2 * axes, 2)
    kernel = jnp.flip(kernel, phases).transpose(*along, 2 * axes, *phases, 2 * axes + 1)
    # How far the outputs reach past those that any tap makes. What they leave out is not computed.
    beyond = np.array(padding) + 1 - np.column_stack([window, taps * gaps])
    skipped, ones = np.maximum(-beyond, 0) // np.array(gaps)[:, None], (1,) * axes
    inner = list(map(tuple, (taps[:, None] - 1 - skipped).tolist()))
    found = convolve(x, kernel.reshape(*taps, channels, -1), ones, inner, ones, ones)
    rows, *sizes, _ = found.shape
    pairs = itertools.chain(*((1 + axis, 1 + axes + axis) for axis in range(axes)))
    found = found.reshape(rows, *sizes, *gaps, outputs).transpose(0, *pairs, 1 + 2 * axes)
    found = found.reshape(rows, *np.multiply(sizes, gaps), outputs)
    return _padded(found, [(*ends, 0) for ends in beyond + skipped * np.array(gaps)[:, None]])


def _padded(x: jax.Array, space: Sequence[tuple[Any, ...]]) -> jax.Array:
    return lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *space, (0, 0, 0)])
