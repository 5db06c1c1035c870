"""The columns to predict: classes or amounts."""

import dataclasses
import re
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from jreg.columns import inference
from jreg.reading import cells, dates, numbers
from jreg.reading.blocks import Block, quoted

MAX_CLASSES = 1_000
TASKS = ("classification", "regression")
_FEW_VALUES = 10  # whole numbers with no more than this are classes
_CLASS_NAME = re.compile(r"(^|[\W_])(class|category|type|species|cluster)(_?id)?$", re.IGNORECASE)


@dataclasses.dataclass
class Classes:
    """`labels` are as the user wrote them, and a row's target is its place among them."""

    task: ClassVar[str] = "classification"
    name: str
    labels: list[str]

    @classmethod
    def of(cls, block: Block, name: str) -> Self:
        found = _distinct(block, name)
        keys = found.written if _typed(block, name) else found.keys
        # A blank makes a frame's whole numbers floats, which their keys undo.
        spellings = keys if block.frame[name].dtype.kind == "f" else found.written
        order = np.argsort(found.counts, kind="stable")  # so that the commonest spelling wins
        labels = {keys[at]: spellings[at] for at in order if found.texts[at]}
        if len(labels) > MAX_CLASSES:
            raise ValueError(
                f"{name!r} has {len(labels):,} classes, which is past the limit of {MAX_CLASSES:,}"
            )
        if len(labels) < 2:
            raise ValueError(f"{name!r} has only one class, {quoted(list(labels.values()))}")
        alphabetical = sorted(labels.values())
        values = pd.to_numeric(alphabetical, errors="coerce")
        return cls(name, [alphabetical[at] for at in np.argsort(values, kind="stable")])

    @property
    def classes(self) -> int:
        return len(self.labels)

    def read(self, block: Block, name: str) -> np.ndarray:
        """Each row's class, or NaN. A label that training lacked is an error."""
        found = _distinct(block, name)
        places = cells.lookup(found.keys, [cells.key(cells.tidy(label)) for label in self.labels])
        exact = pd.Index(self.labels).get_indexer(found.written)
        places = np.where(exact < 0, places, exact)
        if unknown := [found.written[at] for at in np.flatnonzero((places < 0) & found.filled)]:
            raise ValueError(
                f"column {name!r} has labels that the model was not trained on: "
                f"{quoted(sorted(unknown))}. It knows {quoted(self.labels)}"
            )
        return np.where((exact < 0) & ~found.filled, np.nan, places)[found.codes]

    def encode(self, values: np.ndarray) -> np.ndarray:
        return values

    def describe(self) -> str:
        shown = ", ".join(label[:20] for label in self.labels[:6])
        return f"{self.classes:,} classes: {shown}" + ", …" * (self.classes > 6)


@dataclasses.dataclass
class Amount:
    """The network sees (y - mean) / deviation."""

    task: ClassVar[str] = "regression"
    classes: ClassVar[int] = 0
    name: str
    mean: float
    deviation: float
    least: float
    most: float
    decimal: str | None

    @classmethod
    def of(cls, block: Block, name: str) -> Self:
        y = numbers.read(block, name)
        least, most = float(y.min()), float(y.max())
        mean, deviation = (float(y.mean()), float(y.std())) if most > least else (least, 0.0)
        return cls(name, mean, deviation, least, most, block.style.decimal or block.decimal)

    def read(self, block: Block, name: str) -> np.ndarray:
        return numbers.read(block, name, self.decimal)

    def encode(self, values: np.ndarray) -> np.ndarray:
        return (values - self.mean) / (self.deviation or 1)

    def decode(self, values: np.ndarray) -> np.ndarray:
        """An amount that was never negative in training is never predicted to be."""
        return np.maximum(self.mean + self.deviation * values, 0 if self.least >= 0 else -np.inf)

    def describe(self) -> str:
        return f"an amount, {self.least:.10g} to {self.most:.10g}"


Target = Classes | Amount
BY_TASK: dict[str, Any] = {kind.task: kind for kind in (Classes, Amount)}


def task_of(block: Block, name: str) -> str:
    """Words, codes and a few whole numbers are classes, unless those look like a score or count."""
    column = block.frame[name]
    if column.dtype.kind == "b" or _typed(block, name):
        return "classification"
    values, wrong = numbers.attempt(block, name)
    if wrong.any():
        if inference.is_mistyped(block, name, values, wrong):
            raise numbers.not_a_number(block, name, wrong, ", or give --task classification")
        if dates.are_dates(block, name):
            raise ValueError(f"{name!r} holds dates: predict a number of days instead")
        if column.nunique() > max(20, column.count() / 2):
            problem = "and hardly any value repeats: give plain numbers, or --task classification"
            raise block.fault(name, int(wrong.argmax()), f"which is not a number, {problem}")
        return "classification"
    known = values[~np.isnan(values)]
    distinct, counts = np.unique(known, return_counts=True)
    if len(distinct) <= 2 or inference.are_codes(
        cells.distinct(block.take(slice(2000)), name).texts
    ):
        return "classification"
    if len(distinct) > len(known) / 3 or (distinct % 1).any():
        return "regression"
    if _CLASS_NAME.search(name) and len(distinct) <= MAX_CLASSES:
        return "classification"
    few = len(distinct) <= _FEW_VALUES and not _is_scale(distinct, counts)
    return "classification" if few else "regression"


def _is_scale(values: np.ndarray, counts: np.ndarray) -> bool:
    """Whether five or more numbers in a row have one peak, and grow rare away from it."""
    slopes = np.diff(counts) * np.where(np.arange(len(counts) - 1) < counts.argmax(), 1, -1)
    one_peak = (slopes >= -np.sqrt(counts[1:])).all() and counts.max() > 4 * counts.min()
    return bool(len(values) >= 5 and (np.diff(values) == 1).all() and one_peak)


def is_missing(block: Block, name: str, task: str) -> np.ndarray:
    if task == "regression":
        return np.isnan(numbers.read(block, name))
    found = _distinct(block, name)
    return ~found.filled[found.codes]


def _typed(block: Block, name: str) -> bool:
    return block.frame[name].dtype == "category"


def _distinct(block: Block, name: str) -> cells.Distinct:
    """A dash or "None" is a label, unless the others are numbers or it is said to be missing."""
    if _typed(block, name):
        return cells.distinct(block, name, ("",))
    found = cells.distinct(block, name, cells.NOTHINGS)
    others = set(found.keys) - {""}
    numeric = len(others) > 1 and all(key.lstrip("-").isdecimal() for key in others)
    return found if numeric else cells.distinct(block, name, cells.BLANKS)
