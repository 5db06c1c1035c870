"""Users' arrays as real numbers. NumPy's stay on the host."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jreg import checks


def numbers(name: str, values: Any) -> Any:
    """`values` as a real array, where it is. Nothing is copied or read, as it may be on disk."""
    if not isinstance(values, jax.Array | np.ndarray):
        traced = any(map(checks.is_traced, jax.tree.leaves(values)))
        values = jnp.asarray(values) if traced else np.asarray(values)
    if not any(jnp.issubdtype(values.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise ValueError(f"{name} must be a dense array of real numbers, not of {values.dtype}")
    if np.ma.is_masked(values):
        return values.astype(float).filled(np.nan)
    return values if isinstance(values, jax.Array) else np.asarray(values)


def precision(*arrays: Any) -> np.dtype:
    """float32, or float64 if that is enabled and given."""
    wide = any(array.dtype.name == "float64" for array in arrays)
    return jax.dtypes.canonicalize_dtype(np.float64 if wide else np.float32)


def cast(values: Any, dtype: Any) -> Any:
    """`values` as floats. Those that are too large become infinite, and are refused as such."""
    with np.errstate(over="ignore"):
        return values.astype(dtype, copy=False)


def floats(name: str, values: Any) -> Any:
    """`values` in their `precision`: traced, or else on the host, where they can be checked."""
    values = numbers(name, values)
    if checks.is_traced(values):
        return values.astype(precision(values))
    return cast(np.asarray(values), precision(values))


def finite(name: str, values: Any, item: str = "row", numbers: Any = None) -> None:
    """Refuse concrete `values` with a NaN or an infinity. `numbers` are those of their `item`s."""
    if checks.is_traced(values):
        return
    good = np.isfinite(cast(np.asarray(values), precision(values)))
    if not good.all():
        place = int(good.reshape(len(good), -1).all(1).argmin())
        raise not_finite(name, item, place if numbers is None else int(numbers[place]))


def not_finite(name: str, item: str, place: int) -> ValueError:
    return ValueError(f"{item} {place} of {name} has NaN, or a value that is infinite or too large")
