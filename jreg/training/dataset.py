"""Checking users' arrays, once and outside `jit`, and putting one copy on the device."""

import hashlib
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jreg import checks, narrowing
from jreg.training import streaming
from jreg.training.recipe import Batch
from jreg.training.streaming import Streamed

_ALIGNMENT = 64  # JAX on CPU adopts memory that is aligned so, where it would otherwise copy
_CHUNK = 1 << 17  # elements checked while they are still in cache


class Schema(NamedTuple):
    """One row of the training data. Later data is checked against it."""

    x_shape: tuple[int, ...]
    x_dtype: str
    y_shape: tuple[int, ...]
    y_dtype: str

    @classmethod
    def of(cls, data: Batch) -> Schema:
        return cls(data.x.shape[1:], data.x.dtype.name, data.y.shape[1:], data.y.dtype.name)

    def inputs(self, x: Any, name: str = "x") -> np.ndarray:
        """`x`, checked. Fractions stay fractions where the training inputs were integers."""
        return _conform(name, finite_inputs(name, x), self.x_shape, self.x_dtype)

    def rows(self, name: str, pair: Any) -> tuple[np.ndarray, np.ndarray]:
        """The inputs and targets of `pair`, checked."""
        x, y = as_pair(name, pair)
        x = self.inputs(x, f"{name} x")
        return x, same_length(
            f"{name} y",
            _conform(f"{name} y", finite(f"{name} y", y), self.y_shape, self.y_dtype),
            x,
        )


def as_pair(name: str, pair: Any) -> tuple[Any, Any]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise ValueError(f"{name} must be a pair (x, y)")
    checks.check_row_order(pair[0], y=pair[1])
    return pair[0], pair[1]


def split_weights(name: str, rows: Any) -> tuple[tuple[Any, Any], Any]:
    """`(x, y)` and the weights, or None, of `(x, y)` or `(x, y, weights)`."""
    if not isinstance(rows, tuple | list) or len(rows) not in (2, 3):
        raise ValueError(f"{name} must be a pair (x, y), or (x, y, weights)")
    weights = rows[2] if len(rows) == 3 else None
    checks.check_row_order(rows[0], weights=weights)
    return (rows[0], rows[1]), weights


def convert_weights(name: str, weights: Any, x: Any) -> np.ndarray:
    """A float32 weight for each row of `x`, checked. None gives ones."""
    if weights is None:
        return np.ones(len(x), np.float32)
    weights = same_length(name, checked(name, numbers(name, weights).astype(float)), x)
    if (weights := weights.astype(np.float32)).ndim != 1 or weights.min() < 0 or not weights.any():
        raise ValueError(f"{name} needs one number per row: none negative, not all 0")
    return weights


def numbers(name: str, values: Any) -> np.ndarray:
    """`values` as a numeric array with at least one row, not copied if it is one already."""
    if hasattr(values, "toarray"):
        raise ValueError(f"{name} is a sparse matrix: pass {name}.toarray()")
    try:
        array = np.asarray(values)
        if array.dtype == object:
            array = array.astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if not any(jax.dtypes.issubdtype(array.dtype, k) for k in (np.floating, np.integer, np.bool_)):
        raise ValueError(f"{name} must hold real numbers, not {array.dtype}")
    if array.ndim == 0 or array.size == 0:
        raise ValueError(f"{name} is empty: its shape is {array.shape}")
    if np.ma.is_masked(values):
        raise ValueError(f"{name} has masked values")
    return array


def finite(name: str, values: Any) -> np.ndarray:
    """A private copy of `values` in the type that JAX will use, with every number finite."""
    source = numbers(name, values)
    dtype = _jax_dtype(source)
    memory = np.empty(source.size * dtype.itemsize + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    copy = memory[start : start + source.size * dtype.itemsize].view(dtype).reshape(source.shape)
    for rows in _chunks(source):
        copy[rows] = _converted(name, source, rows)
    _check_narrowing(name, source, dtype, copy)
    return copy


def finite_inputs(name: str, values: Any) -> Any:
    """`finite`, but inputs that are too large to load are checked, and left where they are."""
    if not isinstance(values := streaming.if_large(values), Streamed):
        return finite(name, values)
    for rows in _chunks(values) if numbers(name, values[:1]).dtype != np.uint8 else ():
        _converted(name, values, rows)
    _check_narrowing(name, values, _jax_dtype(values), values)
    return values.astype(_jax_dtype(values))


def checked(name: str, values: Any) -> Any:
    """`values`, if `finite` accepts them, but in their own type and not copied."""
    array = streaming.if_large(values)
    array = array if isinstance(array, Streamed) else numbers(name, array)
    if array.dtype.kind == "f":
        for rows in _chunks(array):
            _converted(name, array, rows)
    return array


def same_length(name: str, array: np.ndarray, x: np.ndarray) -> np.ndarray:
    if len(array) != len(x):
        raise ValueError(f"{name} has length {len(array)}, but the inputs have {len(x)} rows")
    return array


def training_rows(x: Any, y: Any, sample_weight: Any, extras: Any) -> Batch:
    """The arguments of `fit`, checked, as NumPy arrays."""
    x = finite_inputs("x", x)
    y = same_length("y", finite("y", y), x)
    weight = convert_weights("sample_weight", sample_weight, x)
    extras = jax.tree.map(
        lambda extra: same_length("extras", finite("extras", extra), x),
        extras,
        is_leaf=lambda node: isinstance(node, list),
    )
    return Batch(x, y, weight, extras)


def digest(tree: Any) -> str:
    """A hash of a tree of arrays."""
    hashed = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        leaf = leaf if isinstance(leaf, Streamed) else np.ascontiguousarray(leaf)
        hashed.update(f"{leaf.dtype}{leaf.shape}".encode())
        for chunk in streaming.chunks(leaf):
            hashed.update(np.ascontiguousarray(chunk).view(np.uint8).data)
    return hashed.hexdigest()


def digest_weights(weights: np.ndarray) -> str | None:
    """A hash of row weights, or None if they are all 1."""
    return None if (weights == 1).all() else digest(weights)


def _conform(name: str, array: Any, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    if array.shape[1:] != shape:
        raise ValueError(f"{name} has rows of shape {array.shape[1:]}, but training had {shape}")
    with np.errstate(invalid="ignore", over="ignore"):
        cast = array.astype(dtype, copy=False)
    if cast.dtype.kind not in "iub":
        _check_narrowing(name, array, cast.dtype, array)
        return cast
    return array if isinstance(array, Streamed) or (cast != array).any() else cast


def _check_narrowing(name: str, source: Any, dtype: np.dtype, similar: Any) -> None:
    """`narrowing.check_cast`, unless `similar`, which has about the same values, is small."""
    safe = narrowing.get_safe_magnitude(source.dtype, dtype)
    if safe < math.inf and max(-float(similar.min()), float(similar.max())) > safe:
        narrowing.check_cast(name, source, dtype)


def _jax_dtype(array: Any) -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("=")))


def _chunks(array: Any) -> list[slice]:
    step = math.ceil(_CHUNK * len(array) / array.size)
    return [slice(first, first + step) for first in range(0, len(array), step)]


def _converted(name: str, array: Any, rows: slice) -> np.ndarray:
    """Some rows in the type that JAX will use. A number that isn't finite in it is an error."""
    given = np.asarray(array[rows])
    with np.errstate(over="ignore"):
        kept = given.astype(_jax_dtype(given), copy=False)
    good = kept == given if kept.dtype.kind in "iu" else np.isfinite(kept)
    if not good.all():
        place = np.argwhere(~good)[0]
        fault = _fault(given[*place], kept.dtype)
        raise ValueError(f"{name} has {fault} in row {rows.start + place[0]}")
    return kept


def _fault(value: Any, dtype: np.dtype) -> str:
    if np.isnan(value):
        return "NaN"
    return "an infinite value" if np.isinf(value) else f"{value}, too large for {dtype},"
