"""From data as users hold it to what a network trains on, and back."""

import dataclasses
import math
from collections import Counter
from typing import Any, Literal

import numpy as np

from jreg.training import dataset
from jreg.training.recipe import Batch
from jreg.training.streaming import Streamed

Scaling = Literal["auto", "standard", "range", "none"]
MAX_CLASSES = 100_000
_ROWS = 4096  # converted to float64 at a time


@dataclasses.dataclass(frozen=True)
class Encoding:
    """Scales for inputs and targets, and the classes. The default changes nothing.

    Attributes:
        shape: the shape of an input row. Flat rows of the same size are reshaped to it.
        x_scale: `(shift, factor)`, as numbers or nested lists: inputs become (x - shift) · factor.
        y_scale: `(shift, unit)`: targets become (y - shift) / unit.
        classes: the labels, in the order of the outputs.
        x_columns, y_columns: the columns' names, if training had a DataFrame. Later frames are
            read by name.
    """

    shape: Any = None
    x_scale: Any = None
    y_scale: Any = None
    classes: Any = None
    x_columns: Any = None
    y_columns: Any = None

    @classmethod
    def learn(cls, x: Any, y: Any, *, classify: bool, scaling: Scaling = "auto") -> Encoding:
        """Fit an encoding to training rows, in float64.

        "standard" gives each feature mean 0 and variance 1, and "range" maps all of them together
        onto [0, 1]. "auto" is the first for tables and the second for images. A constant maps to 0.
        If y is None, targets will stay as they are.
        """
        columns = {"x_columns": _columns(x), "y_columns": _columns(y)}
        x = dataset.checked("x", x)
        if scaling == "auto":
            scaling = "standard" if x.ndim <= 2 else "range"
        x_scale = None
        if scaling != "none":
            shift, unit = _spread(x) if scaling == "standard" else _range(x)
            factor = np.divide(1, unit, out=np.zeros_like(unit), where=unit > 0)
            x_scale = shift.tolist(), factor.tolist()
        if y is None:
            return cls(x.shape[1:], x_scale, **columns)
        if classify:
            return cls(x.shape[1:], x_scale, classes=_classes(y), **columns)
        shift, unit = _spread(dataset.checked("y", y))
        y_scale = shift.tolist(), np.where(unit > 0, unit, 1).tolist()
        return cls(x.shape[1:], x_scale, y_scale, **columns)

    def named(self, x: Any, y: Any) -> Encoding:
        """This encoding, with the column names of the training rows."""
        return dataclasses.replace(
            self, x_columns=self.x_columns or _columns(x), y_columns=self.y_columns or _columns(y)
        )

    def columns(self, x: Any, name: str = "x") -> Any:
        """A DataFrame's columns in the order that training had. An array stays as it is."""
        return _by_name(name, x, self.x_columns)

    def inputs(self, x: Any, name: str = "x") -> Any:
        x = self.columns(x, name)
        if self.shape is None:
            return x
        x = self._shaped(name, dataset.checked(name, x))
        if self.x_scale is None:
            return x
        shift, factor = map(np.asarray, self.x_scale)
        if isinstance(x, Streamed):
            return x.then(lambda rows: ((rows - shift) * factor).astype(np.float32))
        scaled = np.empty(x.shape, np.float32)
        for first in range(0, len(x), _ROWS):
            scaled[first : first + _ROWS] = (x[first : first + _ROWS] - shift) * factor
        return scaled

    def traced_inputs(self, x: Any) -> Any:
        """`inputs` for a JAX array, in its own precision."""
        x = x if self.shape is None else self._shaped("x", x)
        if self.x_scale is None:
            return x
        return (x - np.asarray(self.x_scale[0])) * np.asarray(self.x_scale[1])

    def targets(self, y: Any, name: str = "y") -> Any:
        y = _by_name(name, y, self.y_columns)
        if self.y_scale is not None:
            y, shape = dataset.checked(name, y), np.shape(self.y_scale[0])
            if y.shape[1:] != shape:
                raise ValueError(f"{name} has rows of shape {y.shape[1:]}, not {shape}")
            return self.undecode(y)
        if self.classes is None:
            return y
        found, places = np.unique(_labels(name, y), return_inverse=True)
        index = {label: place for place, label in enumerate(self.classes)}
        if unknown := [label for label in found.tolist() if label not in index]:
            raise ValueError(f"{name} has labels that are not in the training rows: {unknown[:5]}")
        return np.array([index[label] for label in found.tolist()], np.int32)[places]

    def rows(self, name: str, pair: Any) -> tuple[Any, Any]:
        x, y = dataset.as_pair(name, pair)
        return self.inputs(x, f"{name} x"), self.targets(y, f"{name} y")

    def encode_batch(self, schema: dataset.Schema, name: str, rows: Any) -> Batch:
        """`(x, y)` or `(x, y, weights)`, encoded and checked against the training `schema`."""
        pair, weights = dataset.split_weights(name, rows)
        x, y = schema.rows(name, self.rows(name, pair))
        return Batch(x, y, dataset.convert_weights(f"{name} weights", weights, x), None)

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        """Outputs in the targets' own units."""
        if self.y_scale is None:
            return outputs
        return outputs * np.asarray(self.y_scale[1]) + np.asarray(self.y_scale[0])

    def undecode(self, amounts: np.ndarray) -> np.ndarray:
        """Amounts in the targets' own units, on the scale that the network has them."""
        if self.y_scale is None:
            return amounts
        return (amounts - np.asarray(self.y_scale[0])) / np.asarray(self.y_scale[1])

    def _shaped(self, name: str, x: Any) -> Any:
        shape = tuple(self.shape)
        if x.shape[1:] not in (shape, (math.prod(shape),)):
            raise ValueError(f"{name} has rows of shape {x.shape[1:]}, but training had {shape}")
        return x.reshape(len(x), *shape)


def _columns(table: Any) -> list[str] | None:
    names = _get_column_labels(table)
    return None if names is None else list(map(str, names))


def _get_column_labels(table: Any) -> Any:
    is_arrow = hasattr(type(table), "column_names")  # whose `columns` are the arrays
    return table.column_names if is_arrow else getattr(table, "columns", None)


def _by_name(name: str, table: Any, wanted: list[str] | None) -> Any:
    """The `wanted` columns of a DataFrame, in that order. An array stays as it is."""
    found = _columns(table)
    if wanted is None or found is None or found == wanted:
        return table
    counts = Counter(found)
    if unclear := [column for column in wanted if counts[column] != 1]:
        raise ValueError(f"{name} needs exactly one column named {unclear[0]!r}, as training had")
    labels = dict(zip(found, _get_column_labels(table), strict=True))
    selected = [labels[column] for column in wanted]
    return table.select(selected) if hasattr(type(table), "column_names") else table[selected]


def _spread(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and standard deviation, which is exactly 0 if it is constant."""
    mean = values.mean(0, dtype=np.float64)
    starts = range(0, len(values), _ROWS)
    squares = sum(np.square(values[first : first + _ROWS] - mean).sum(0) for first in starts)
    return mean, np.where(values.max(0) > values.min(0), np.sqrt(squares / len(values)), 0)


def _range(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    least = np.asarray(values.min(), np.float64)
    return least, np.asarray(float(values.max()) - least)


def _labels(name: str, y: Any) -> np.ndarray:
    labels = np.asarray(y)
    labels = labels.astype(str) if labels.dtype.kind in "SUT" else dataset.checked(name, labels)
    if labels.shape[1:] not in ((), (1,)):
        raise ValueError(f"{name} must be one label per row, but has shape {labels.shape}")
    return labels.ravel()


def _classes(y: Any) -> list[Any]:
    classes = np.unique(_labels("y", y))
    if classes.dtype.kind == "f":
        if (classes % 1).any():
            raise ValueError("y has fractions, so it does not hold classes: is this regression?")
        classes = classes.astype(np.int64)
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise ValueError(f"classification needs 2 to {MAX_CLASSES:,} classes: y has {len(classes)}")
    return classes.tolist()
