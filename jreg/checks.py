"""Checks on arguments that may be traced: values are checked whenever they are concrete."""

import inspect
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np


class Notice(UserWarning):
    """Something to know before a result is trusted."""


def notice(text: str) -> None:
    """Warn, at the user's line that called jreg."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("jreg."):
        frame, level = frame.f_back, level + 1
    warnings.warn(text, Notice, stacklevel=level)


def is_traced(value: Any) -> bool:
    """Whether `value` stands for numbers that are known only when the compiled code runs."""
    return isinstance(value, jax.core.Tracer)


def non_negative(name: str, value: Any) -> None:
    """Refuse a concrete value outside [0, ∞)."""
    if not is_traced(value) and not 0 <= _number(name, value) < np.inf:
        raise ValueError(f"{name} must be finite and at least 0, not {value}")


def positive(name: str, value: Any) -> None:
    """Refuse a concrete value outside (0, ∞]."""
    if not is_traced(value) and not _number(name, value) > 0:
        raise ValueError(f"{name} must be above 0, not {value}")


def fraction(name: str, value: Any) -> None:
    """Refuse a concrete value outside [0, 1)."""
    if not is_traced(value) and not 0 <= _number(name, value) < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, not {value}")


def share(name: str, value: Any) -> None:
    """Refuse a concrete value outside [0, 1]."""
    if not is_traced(value) and not 0 <= _number(name, value) <= 1:
        raise ValueError(f"{name} must be from 0 to 1, not {value}")


def choice(name: str, value: Any, options: Collection[str]) -> None:
    """Refuse anything but one of `options`."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(options)}, not {value!r}")


def count(name: str, value: Any, least: int = 1) -> None:
    """Refuse anything but a whole number from `least` up that fits in 32 bits."""
    whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if not whole or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    if value >= 2**31:
        raise ValueError(f"{name} must be below 2**31, not {value}")


def label_per_row(outputs: tuple[int, ...], targets: tuple[int, ...]) -> None:
    """Refuse targets whose shape is not that of the outputs without their last axis."""
    if not outputs or targets != outputs[:-1]:
        raise ValueError(
            f"outputs of shape {outputs} need one label per row, of shape {outputs[:-1]}, "
            f"but a batch of targets has shape {targets}"
        )


def labels(targets: Any, classes: int) -> None:
    """Refuse concrete labels that are not among 0, 1, ..., classes - 1."""
    if is_traced(targets):
        return
    values = np.asarray(targets)
    wrong = (values < 0) | (values >= classes) | (values % 1 != 0)
    if wrong.any():
        found = ", ".join(map(str, np.unique(values[wrong])[:5]))
        raise ValueError(
            f"labels must be whole numbers from 0 to {classes - 1} for {classes} outputs, "
            f"but include {found}"
        )


def probabilities(targets: Any, sum_to_one: bool) -> None:
    """Refuse concrete targets outside [0, 1], or whose last axis should sum to 1 and doesn't."""
    if is_traced(targets):
        return
    values = np.asarray(targets)
    if (wrong := ~((values >= 0) & (values <= 1))).any():
        raise ValueError(f"targets must be from 0 to 1, but include {values[wrong][0]}")
    sums = np.atleast_1d(values.sum(-1, dtype=float) if sum_to_one else 1)
    if (wrong := abs(sums - 1) > 0.02).any():  # room for probabilities that were saved rounded
        raise ValueError(
            f"targets shaped as the outputs are probabilities, but row {wrong.argmax()} sums to "
            f"{sums[wrong][0]:.4g}; for several labels per row, use the logistic loss"
        )


def order_by_label(name: str, values: Any, labels: Sequence[Any] | None = None) -> list[Any]:
    """The values of a dict or a pandas Series in the order of `labels`, by default 0, 1, ..."""
    keys = list(values.keys())
    labels = range(len(keys)) if labels is None else labels
    if len(set(keys)) != len(keys) or set(keys) != set(labels):
        raise ValueError(
            f"{name} is matched by label, so its index must be {_abbreviate(labels)} in any order, "
            f"not {_abbreviate(keys)}. To match by position, pass an array"
        )
    by_label = dict(values.items())
    return [by_label[label] for label in labels]


def check_row_order(x: Any, **columns: Any) -> None:
    """Refuse pandas objects that index the same rows as `x` in another order."""
    for name, column in columns.items():
        if not (hasattr(x, "iloc") and hasattr(column, "iloc")) or x.index.equals(column.index):
            continue
        if len(x) == len(column) and column.index.isin(x.index).all():
            raise ValueError(
                f"{name} has the index of x in another order. Pass {name}.loc[x.index] to match "
                f"rows by label, or {name}.to_numpy() to match them by position"
            )


def _abbreviate(values: Sequence[Any]) -> str:
    return ", ".join(map(str, values[:6])) + ", ..." * (len(values) > 6)


def _number(name: str, value: Any) -> float:
    if value is None or isinstance(value, str) or np.ndim(value):
        raise ValueError(f"{name} must be a number, not {value!r}")
    return float(value)
