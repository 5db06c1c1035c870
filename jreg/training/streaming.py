"""Inputs that stay in a memory-mapped file, and are read a batch at a time."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jreg import parallel

MOST_LOADED = 256 << 20  # bytes that a CPU copies into memory; an accelerator takes half of its own
_CHUNK = 1 << 20  # elements


@dataclasses.dataclass(frozen=True, eq=False)
class Streamed:
    """Some `rows` of an array, as `steps` would change them. Indexing it reads nothing."""

    source: np.ndarray
    rows: Any  # a range or an array
    steps: tuple[Callable[[np.ndarray], np.ndarray], ...] = ()

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Any) -> Streamed:
        own = self.rows if isinstance(rows, slice) else _numbers(self.rows)
        return dataclasses.replace(self, rows=own[rows])

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self._read(_numbers(self.rows)), dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self._read([0]).shape[1:]

    @property
    def dtype(self) -> np.dtype:
        return self._read([0]).dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def then(self, step: Callable[[np.ndarray], np.ndarray]) -> Streamed:
        """These rows after a function of any batch of them."""
        return dataclasses.replace(self, steps=(*self.steps, step))

    def take(self, places: np.ndarray) -> np.ndarray:
        """The rows at these `places`, which may have any shape."""
        rows, flat = self.rows, places.ravel().astype(np.int64)
        found = self._read(rows.start + rows.step * flat if isinstance(rows, range) else rows[flat])
        return found.reshape(*places.shape, *found.shape[1:])

    def reshape(self, rows: int, *shape: int) -> Streamed:
        return self.then(lambda batch: batch.reshape(len(batch), *shape))

    def astype(self, dtype: Any, copy: bool = False) -> Streamed:
        return self.then(lambda batch: batch.astype(dtype, copy=False))

    def min(self, axis: int | None = None) -> Any:
        return np.min([chunk.min(axis) for chunk in chunks(self)], 0)

    def max(self, axis: int | None = None) -> Any:
        return np.max([chunk.max(axis) for chunk in chunks(self)], 0)

    def mean(self, axis: int, dtype: Any) -> Any:
        return sum(chunk.sum(axis, dtype) for chunk in chunks(self)) / len(self)

    def _read(self, numbers: Any) -> np.ndarray:
        found = self.source[numbers]
        for step in self.steps:
            found = step(found)
        return found


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Fetcher:
    """What stands for streamed rows in a compiled program, which calls back for each batch."""

    rows: Streamed

    def take(self, places: jax.Array) -> jax.Array:
        like = jax.ShapeDtypeStruct((*places.shape, *self.rows.shape[1:]), self.rows.dtype)
        return jax.pure_callback(
            lambda places: self.rows.take(np.asarray(places)),
            like,
            places,
            vmap_method="expand_dims",
        )


def if_large(values: Any) -> Any:
    """`values` as they are, unless they are a memory-mapped array that is too large to load."""
    if not isinstance(values, np.memmap) or not values.ndim:
        return values
    most = MOST_LOADED if parallel.on_cpu() else parallel.device_memory()[0] // 2
    return Streamed(np.asarray(values), range(len(values))) if values.nbytes > most else values


def chunks(values: Any) -> Iterator[np.ndarray]:
    """An array whole, or streamed rows a few at a time."""
    if not isinstance(values, Streamed):
        return iter([values])
    step = math.ceil(_CHUNK * len(values) / values.size)
    return (np.asarray(values[first : first + step]) for first in range(0, len(values), step))


def _numbers(rows: Any) -> np.ndarray:
    return np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows
