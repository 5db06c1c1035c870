"""Running pure functions over blocks of rows: on every core if they are concrete, and as a loop in
the caller's program under `jit` or `vmap`."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jreg import checks, parallel

_FEW_ROWS = 128


def tracing(*arguments: Any) -> bool:
    """Whether a program is being built. Under `jit`, even a constant is traced."""
    return any(map(checks.is_traced, jax.tree.leaves(arguments))) or checks.is_traced(_nothing())


@jax.jit
def _nothing() -> jax.Array:
    return jnp.zeros(())


class Compiled:
    """`jit` with a static first argument, tuned for a core of its own unless it is being traced."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._jit = functools.partial(jax.jit, function, static_argnums=0)
        self._inner = self._jit()

    @functools.cached_property
    def _outer(self) -> Any:
        return self._jit(compiler_options=parallel.compiler_options(crowded=True, short_sums=True))

    def __call__(self, *arguments: Any) -> Any:
        return (self._inner if tracing(arguments) else self._outer)(*arguments)


def rows_in_block(count: int, elements: int) -> int:
    """The size of blocks for `count` rows of so many `elements`. Few sizes make few programs."""
    budget, workers = (2**20, parallel.cores()) if parallel.on_cpu() else (2**28, 1)
    size = 1 << max(budget // elements, 1).bit_length() - 1
    while size > _FEW_ROWS and 2 * workers * size > count:
        size = max(size // 4, _FEW_ROWS)
    return size


def each(function: Callable[[Any], Any], rows: Any, size: int) -> Iterator[Any]:
    """`function` of each block of the concrete `rows`, a pytree, in order, on every core."""
    if parallel.on_cpu():
        rows = jax.tree.map(np.asarray, rows)  # a view, whose slices are views too

    def run(first: int) -> Any:
        block = jax.tree.map(lambda leaf: padded(leaf[first : first + size], size), rows)
        return jax.block_until_ready(function(block))

    starts = range(0, len(jax.tree.leaves(rows)[0]), size)
    return parallel.spread(run, starts) if parallel.on_cpu() else map(run, starts)


def mapped(function: Callable[[Any], Any], rows: Any, size: int, reads: Any = None) -> Any:
    """`function` of blocks of `rows`, with a result for each row. Both are pytrees.

    `reads` is whatever else the function uses that may be traced.
    """
    count = len(jax.tree.leaves(rows)[0])
    if tracing(rows, reads):
        found = jax.lax.map(function, stacked(rows, size))
        return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:count], found)
    wholes: list[np.ndarray] = []
    for index, block in enumerate(each(function, rows, size)):
        parts, structure = jax.tree.flatten(block)
        wholes = wholes or [zeros((count, *part.shape[1:]), part.dtype) for part in parts]
        for whole, part in zip(wholes, parts, strict=True):
            whole[index * size : (index + 1) * size] = np.asarray(part)[: count - index * size]
    return jax.tree.unflatten(structure, wholes)


def where(rows: jax.Array, these: Any, others: Any) -> Any:
    """A pytree with `rows` from `these`, and the rest from `others`."""
    return jax.tree.map(
        lambda this, other: jnp.where(rows.reshape(-1, *[1] * (other.ndim - 1)), this, other),
        these,
        others,
    )


def stacked(rows: Any, size: int) -> Any:
    """The blocks of `rows`, a pytree, on a new first axis."""
    return jax.tree.map(lambda leaf: padded(leaf, size).reshape(-1, size, *leaf.shape[1:]), rows)


def padded(rows: Any, size: int) -> Any:
    """`rows`, with zeros up to a multiple of `size`."""
    xp: Any = jnp if isinstance(rows, jax.Array) else np
    filler = xp.zeros((-len(rows) % size, *rows.shape[1:]), rows.dtype)
    return xp.concatenate([rows, filler]) if len(filler) else rows


def zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Zeros that JAX's CPU can adopt without a copy, for which they must start a cache line.

    NumPy asks the system for large pages, so they also cost a third of what XLA's own do.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    space = np.zeros(size + 64, np.uint8)
    return space[-space.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def joined(*parts: Any, rows: int | None = None) -> Any:
    """Blocks as one array, as wide as the widest. Zeros make up a number of `rows`."""
    shape = (rows or sum(map(len, parts)), *max(part.shape[1:] for part in parts))
    if isinstance(parts[0], jax.Array):
        pads = ([(0, 0)] + [(0, shape[-1] - p.shape[-1])] * (p.ndim - 1) for p in parts)
        return padded(jnp.concatenate(list(map(jnp.pad, parts, pads, strict=True))), shape[0])
    whole, first = zeros(shape, parts[0].dtype), 0
    for part in parts:
        whole[first : first + len(part), *map(slice, part.shape[1:])] = part
        first += len(part)
    return whole


def repeat[State](
    count: int, step: Callable[[Any, State], tuple[State, Any]], state: State, traced: bool
) -> tuple[State, Any]:
    """`lax.scan` of `step(turn, state)`, or the same from Python, so steps use every core."""
    if traced:
        return jax.lax.scan(lambda state, turn: step(turn, state), state, jnp.arange(count))
    return scan(step, state, range(count))


def scan[State](
    step: Callable[[Any, State], tuple[State, Any]], state: State, items: Iterable[Any]
) -> tuple[State, Any]:
    """The last state of `step(item, state)`, and its records, tuples of numbers, as vectors."""
    records: list[Any] = []
    for item in items:
        state, record = step(item, state)
        if records and not tracing(record):  # the last is ready by now, and numbers are smaller
            records[-1] = tuple(np.asarray(number)[()] for number in records[-1])
        records.append(record)
    xp: Any = jnp if tracing(records[-1]) else np
    return state, jax.device_put(tuple(map(xp.array, zip(*records, strict=True))))


def last(vector: jax.Array) -> jax.Array:
    """vector[-1], without a program for its length."""
    return vector[-1] if tracing(vector) else jax.device_put(np.asarray(vector)[-1])
