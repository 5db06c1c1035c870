"""What solvers and learners accept. Shapes are always checked, and values if they are concrete."""

from typing import Any

import numpy as np

from jreg import checks
from jreg.arrays import finite, numbers


def matrix(name: str, values: Any, axes: str) -> Any:
    """`values` as a matrix that has something in it."""
    values = numbers(name, values)
    if values.ndim != 2 or 0 in values.shape:
        raise ValueError(f"{name} must have shape {axes}, with neither empty, not {values.shape}")
    return values


def dictionary(values: Any, name: str = "the dictionary") -> Any:
    values = matrix(name, values, "[atom, feature]")
    finite(name, values, "atom")
    return values


def signals(values: Any, shape: tuple[int, ...]) -> Any:
    """Signals [..., feature] for a dictionary of this shape."""
    values = numbers("signals", values)
    if values.shape[-1:] != shape[1:]:
        hint = ": should it be transposed?" if values.shape[-1:] == shape[:1] else ""
        raise ValueError(
            f"signals of shape {values.shape} are [row, feature], but the dictionary, which is "
            f"[atom, feature], has shape {shape}{hint}"
        )
    return values


def per_row(name: str, value: Any, shape: tuple[int, ...]) -> Any:
    """A setting of at least 0, given once or for each row."""
    value = numbers(name, value)
    if value.shape not in ((), shape):
        raise ValueError(f"{name} must be one number, or of shape {shape}, not {value.shape}")
    if not checks.is_traced(value) and value.size:
        checks.non_negative(name, np.min(value).item())
        checks.non_negative(name, np.max(value).item())
    return value


def n_nonzero(count: Any, atoms: int) -> int:
    checks.count("n_nonzero", count)
    if count > atoms:
        raise ValueError(f"n_nonzero is {count}, but there are only {atoms} atoms")
    return int(count)
