"""Detecting casts that lose what distinguishes one row from another."""

from typing import Any

import jax.numpy as jnp
import numpy as np

# Rounding is ordinary below this absolute error, or below this fraction of a column's range.
_TOLERANCE = 0.05
_BLOCK_ELEMENTS = 1 << 20


def get_safe_magnitude(source_dtype: Any, target_dtype: Any) -> float:
    """The magnitude up to which `check_cast` accepts every value. Infinite for a lossless cast."""
    source, target = jnp.dtype(source_dtype), jnp.dtype(target_dtype)
    if source.kind == "b" or target.kind in "bc" or source.kind == "c":
        return np.inf
    is_integer = source.kind in "iu"
    if target.kind in "iu":  # truncating floats is explicit, and so is a change of sign
        is_narrower = is_integer and target.itemsize < source.itemsize
        return float(np.iinfo(target).max) if is_narrower else np.inf
    epsilon = float(jnp.finfo(target).eps)
    if is_integer:
        return np.inf if np.iinfo(source).max <= 2 / epsilon else 2 / epsilon
    return np.inf if jnp.finfo(source).eps >= epsilon else 2 * _TOLERANCE / epsilon


def check_cast(name: str, values: Any, dtype: Any, cause: str = "") -> None:
    """Refuse to cast `values` [row, ...] to `dtype` if that would lose information.

    That is so if a value overflows, if distinct whole numbers become equal, or if a column's
    rounding error is over both 0.05 and 5% of its range. `cause` says where the cast is.
    """
    dtype, row_count = jnp.dtype(dtype), len(values)
    block_rows = max(1, _BLOCK_ELEMENTS * row_count // max(values.size, 1))
    blocks = [slice(start, start + block_rows) for start in range(0, row_count, block_rows)]

    def read(rows: slice) -> np.ndarray:
        block = np.asarray(values[rows])
        return block.reshape(len(block), -1)

    def round_trip(block: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            return block.astype(dtype).astype(np.float64)

    def make_error(problem: str) -> ValueError:
        return ValueError(
            f"{name} loses information in {dtype.name}{cause}: {problem}. Shift and scale such "
            "values first, or number identifiers from 0 and give them as integers"
        )

    error, low, high, is_whole = (
        np.zeros(1),
        np.full(1, np.inf),
        np.full(1, -np.inf),
        np.ones(1, bool),
    )
    for block in (read(rows).astype(np.float64) for rows in blocks):
        error = np.maximum(error, abs(round_trip(block) - block).max(0))
        low, high = np.minimum(low, block.min(0)), np.maximum(high, block.max(0))
        is_whole = is_whole & (block % 1 == 0).all(0)
    if (overflows := np.isinf(error) | ((error > 0) & (dtype.kind in "iu"))).any():
        column = overflows.argmax()
        raise make_error(f"{max(low[column], high[column], key=abs):.10g} is out of its range")
    if (columns := is_whole & (error > 0)).any():
        distinct = np.unique(np.concatenate([np.unique(read(rows)[:, columns]) for rows in blocks]))
        if (merged := np.flatnonzero(np.diff(round_trip(distinct)) == 0)).size:
            first, second = map(int, distinct[merged[0] :][:2].tolist())
            raise make_error(f"{first} and {second} become equal")
    if (is_imprecise := (error > _TOLERANCE * np.maximum(high - low, 1)) & (high > low)).any():
        column = is_imprecise.argmax()
        raise make_error(
            f"column {column} spans {low[column]:.12g} to {high[column]:.12g}, and is rounded by "
            f"up to {error[column]:.3g}"
        )
